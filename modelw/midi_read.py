"""Reading MIDI files as players do. mido refuses many that play well, so the bytes are walked here."""

from __future__ import annotations

import bisect
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from modelw.song import (
    COMMON_TIME,
    DEFAULT_BPM,
    DRUM_CHANNEL,
    DRUMS,
    MAX_NOTES,
    MAX_QUARTERS,
    Metre,
    Note,
    Song,
    Unusable,
)

SUFFIXES = (".mid", ".midi")
MAX_BYTES = 16 * 2**20
NOTE_OFF, NOTE_ON, PROGRAM, PRESSURE, SYSTEM = 0x80, 0x90, 0xC0, 0xD0, 0xF0
META, END_OF_TRACK, SET_TEMPO, TIME_SIGNATURE = 0xFF, 0x2F, 0x51, 0x58
SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}


@dataclass
class _Events:
    """What the tracks hold. A note's program is None until its own track has set one."""

    notes: list[tuple[int, int, int, int, int | None, int, int]] = field(default_factory=list)  # ..., channel, track
    programs: dict[int, list[tuple[int, int, int]]] = field(default_factory=lambda: defaultdict(list))
    tempos: dict[int, float] = field(default_factory=lambda: {0: DEFAULT_BPM})
    metres: dict[int, Metre] = field(default_factory=lambda: {0: COMMON_TIME})
    remarks: list[str] = field(default_factory=list)
    count: int = 0

    def counted(self) -> None:
        self.count += 1
        if self.count > MAX_NOTES:
            raise Unusable(f"over the limit of {MAX_NOTES:,} notes and changes")

    def meta(self, tick: int, kind: int, body: bytes) -> None:
        if kind == SET_TEMPO and (microseconds := int.from_bytes(body[:3], "big")):
            self.tempos[tick] = 6e7 / microseconds
        elif kind == TIME_SIGNATURE and len(body) >= 2 and body[0] and body[1] <= 6:
            self.metres[tick] = (body[0], 2 ** body[1])
        elif kind in (SET_TEMPO, TIME_SIGNATURE):
            self.remarks.append("an impossible tempo or metre is ignored")
        self.counted()


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A variable-length quantity, and the place after it."""
    value = 0
    for place in range(at, at + 4):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    raise ValueError("a time or length of over four bytes")


def _read_track(data: bytes, track: int, tick: int, found: _Events) -> int:
    """Adds a track that starts at `tick` to `found`, as far as it is whole. Returns its last tick."""
    sounding: dict[tuple[int, int], list[tuple[int, int, int | None]]] = {}
    programs: dict[int, int] = {DRUM_CHANNEL: DRUMS}
    at = running = 0
    try:
        while at < len(data):
            delta, at = (data[at], at + 1) if data[at] < 0x80 else _number(data, at)
            tick += delta
            status, at = (data[at], at + 1) if data[at] >= 0x80 else (running, at)
            kind, channel = status & 0xF0, status & 0x0F
            if kind == SYSTEM:
                if status not in (META, 0xF0, 0xF7):
                    at += SYSTEM_DATA_BYTES.get(status, 0)
                    continue
                meta = data[at] if status == META else None
                length, at = _number(data, at + (status == META))
                if at + length > len(data):
                    raise IndexError
                if meta == END_OF_TRACK:
                    break
                if meta in (SET_TEMPO, TIME_SIGNATURE):
                    found.meta(tick, meta, data[at : at + length])
                at += length
                continue
            if not status:
                raise ValueError("data without a status byte")
            running, first = status, min(data[at], 127)
            if kind in (PROGRAM, PRESSURE):
                at += 1
                if kind == PROGRAM and channel != DRUM_CHANNEL:
                    programs[channel] = first
                    found.programs[channel].append((tick, track, first))
                    found.counted()
                continue
            second, at = min(data[at + 1], 127), at + 2
            if kind == NOTE_ON and second:
                sounding.setdefault((channel, first), []).append((tick, second, programs.get(channel)))
                found.counted()
            elif kind in (NOTE_ON, NOTE_OFF) and (held := sounding.pop((channel, first), None)):
                # A note struck again on this very tick goes on, if there is an older one for the note-off to end.
                if held[0][0] < tick == held[-1][0]:
                    sounding[channel, first] = [note for note in held if note[0] == tick]
                    held = [note for note in held if note[0] < tick]
                found.notes += [(start, tick, first, *rest, channel, track) for start, *rest in held]  # type: ignore[misc]
    except (IndexError, ValueError) as error:
        cause = "is cut short" if isinstance(error, IndexError) else f"has {error}"
        found.remarks.append(f"track {track + 1} {cause}; the events before that are kept")
    for (channel, pitch), held in sounding.items():
        found.notes += [(start, tick, pitch, velocity, program, channel, track) for start, velocity, program in held]
    return tick


def _tracks(data: bytes, at: int) -> Iterator[bytes]:
    """Each track's bytes. Counts and lengths are often wrong, so a length holds only if a chunk or the end follows."""
    at = data.find(b"MTrk", at)
    while at >= 0:
        end = at + 8 + int.from_bytes(data[at + 4 : at + 8], "big")
        if end != len(data) and data[end : end + 4] != b"MTrk":
            following = data.find(b"MTrk", at + 8)
            end = following if following >= 0 else len(data)
        yield data[at + 8 : end]
        at = data.find(b"MTrk", end)


def parse_midi(data: bytes) -> Song:
    """Notes come track by track. One without a program of its own track takes the latest on its channel."""
    head = data.find(b"MThd", 0, 1024)  # after a RIFF or MacBinary wrapper, if there is one
    if head < 0 or len(data) < head + 14:
        raise Unusable("not a MIDI file (no MThd header)" if data else "the file is empty")
    form, _, division = struct.unpack_from(">HHh", data, head + 8)
    found, tick = _Events(), 0
    for track, body in enumerate(_tracks(data, head + 14)):
        tick = _read_track(body, track, tick if form == 2 else 0, found)  # format 2: patterns, one after the other
        found.counted()
    tempos = sorted(found.tempos.items())
    tempos = [change for change, before in zip(tempos, [(0, 0.0), *tempos]) if change[1] != before[1]]
    if division < 0:  # SMPTE: ticks are real time, which tempo changes do not bend
        frames = -(division >> 8)
        division, tempos = (29.97 if frames == 29 else frames) * (division & 0xFF) * 60 / tempos[0][1], tempos[:1]
    if not division:
        raise Unusable("its time division is 0")

    for changes in found.programs.values():
        changes.sort(key=lambda change: change[:2])
    notes, last = [], int(MAX_QUARTERS * division)
    for start, end, pitch, velocity, program, channel, track in found.notes:
        if start > last:
            raise Unusable(f"a note starts past the limit of {MAX_QUARTERS:,} quarter notes")
        if program is None:
            before = bisect.bisect(found.programs[channel], (start, track), key=lambda change: change[:2])
            program = found.programs[channel][before - 1][2] if before else 0
        notes.append(Note(start, min(end, last), pitch, velocity, program))
    remarks = list(dict.fromkeys(found.remarks))[:5]
    return Song(notes, tempos, sorted(found.metres.items()), division, remarks=remarks)


def read_midi(path: Path) -> Song:
    """Raises Unusable, with the reason."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Unusable(f"over the limit of {MAX_BYTES // 2**20} MiB")
        if not path.is_file():  # opening a pipe would wait for ever
            raise Unusable("not a regular file")
        return parse_midi(path.read_bytes())
    except OSError as error:
        raise Unusable(error.strerror) from None
