"""A MIDI file parser that is as forgiving as players are. mido refuses many files that play well."""

from __future__ import annotations

import bisect
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from modelw.data.song import (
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

# The upper half of a status byte; the lower half is the channel.
NOTE_OFF = 0x80
NOTE_ON = 0x90
PROGRAM = 0xC0
PRESSURE = 0xD0
SYSTEM = 0xF0
SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}
_SYSEX = (0xF0, 0xF7)

# A meta event's status byte, and the types of them that matter here.
META = 0xFF
END_OF_TRACK = 0x2F
SET_TEMPO = 0x51
TIME_SIGNATURE = 0x58

# Plain tuples, as there is one for each note. A program is None until the note's own track has set one.
_Sounding = tuple[int, int, int | None]  # start, velocity, program
_RawNote = tuple[int, int, int, int, int | None, int, int]  # start, end, pitch, velocity, program, channel, track
_ProgramChange = tuple[int, int, int]  # tick, track, program


@dataclass
class _Events:
    """What the tracks hold. Program changes are kept by channel, and tempos and metres by tick."""

    notes: list[_RawNote] = field(default_factory=list)
    programs: dict[int, list[_ProgramChange]] = field(default_factory=lambda: defaultdict(list))
    tempos: dict[int, float] = field(default_factory=lambda: {0: DEFAULT_BPM})
    metres: dict[int, Metre] = field(default_factory=lambda: {0: COMMON_TIME})
    remarks: list[str] = field(default_factory=list)
    count: int = 0

    def count_event(self) -> None:
        self.count += 1
        if self.count > MAX_NOTES:
            raise Unusable(f"over the limit of {MAX_NOTES:,} notes and changes")

    def add_tempo(self, tick: int, body: bytes) -> None:
        microseconds_per_quarter = int.from_bytes(body[:3], "big")
        if microseconds_per_quarter:
            self.tempos[tick] = 6e7 / microseconds_per_quarter
        else:
            self.remarks.append("an impossible tempo or metre is ignored")
        self.count_event()

    def add_metre(self, tick: int, body: bytes) -> None:
        """The body starts with the number of beats, then the beat's unit as a power of two."""
        if len(body) >= 2 and body[0] > 0 and body[1] <= 6:
            self.metres[tick] = (body[0], 2 ** body[1])
        else:
            self.remarks.append("an impossible tempo or metre is ignored")
        self.count_event()

    def program_at(self, channel: int, tick: int, track: int) -> int:
        """The latest program that any track set on the channel, or 0. The changes must have been sorted."""
        changes = self.programs[channel]
        earlier = bisect.bisect(changes, (tick, track), key=lambda change: change[:2])
        if not earlier:
            return 0
        _, _, program = changes[earlier - 1]
        return program


def _variable_length(data: bytes, offset: int) -> tuple[int, int]:
    """A variable-length quantity, seven bits to a byte, and the offset after it."""
    value = 0
    for index in range(offset, offset + 4):
        value = (value << 7) | (data[index] & 0x7F)
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError("a time or length of over four bytes")


def _read_system_event(data: bytes, offset: int, status: int, tick: int, found: _Events) -> int:
    """Notes a tempo or a metre, and skips anything else. Returns the offset of the track's next event."""
    if status != META and status not in _SYSEX:
        return offset + SYSTEM_DATA_BYTES.get(status, 0)
    meta_type = None
    if status == META:
        meta_type = data[offset]
        offset += 1
    length, offset = _variable_length(data, offset)
    end = offset + length
    if end > len(data):
        raise IndexError
    if meta_type == END_OF_TRACK:
        return len(data)
    if meta_type == SET_TEMPO:
        found.add_tempo(tick, data[offset:end])
    elif meta_type == TIME_SIGNATURE:
        found.add_metre(tick, data[offset:end])
    return end


def _read_track(data: bytes, track: int, tick: int, found: _Events) -> int:
    """Adds a track that starts at `tick` to `found`, up to any damage. Returns its last tick."""
    sounding: dict[tuple[int, int], list[_Sounding]] = {}  # by channel and pitch, oldest first
    programs: dict[int, int] = {DRUM_CHANNEL: DRUMS}
    offset = 0
    running_status = 0
    try:
        while offset < len(data):
            # The time since the last event, which mostly fits in one byte.
            if data[offset] < 0x80:
                tick += data[offset]
                offset += 1
            else:
                delta, offset = _variable_length(data, offset)
                tick += delta

            # The status byte, which may be left out if it repeats the last channel message's.
            if data[offset] >= 0x80:
                status = data[offset]
                offset += 1
            elif running_status:
                status = running_status
            else:
                raise ValueError("data without a status byte")
            kind = status & 0xF0
            if kind == SYSTEM:
                offset = _read_system_event(data, offset, status, tick, found)
                continue
            running_status = status
            channel = status & 0x0F

            # Messages with one data byte.
            if kind in (PROGRAM, PRESSURE):
                value = min(data[offset], 127)
                offset += 1
                if kind == PROGRAM and channel != DRUM_CHANNEL:
                    programs[channel] = value
                    found.programs[channel].append((tick, track, value))
                    found.count_event()
                continue

            # Messages with two, of which only notes matter. A note-on with velocity 0 is a note-off.
            pitch = min(data[offset], 127)
            velocity = min(data[offset + 1], 127)
            offset += 2
            if kind == NOTE_ON and velocity:
                sounding.setdefault((channel, pitch), []).append((tick, velocity, programs.get(channel)))
                found.count_event()
            elif kind in (NOTE_ON, NOTE_OFF) and (channel, pitch) in sounding:
                held = sounding.pop((channel, pitch))
                oldest_start = held[0][0]
                newest_start = held[-1][0]
                # A note struck again on this very tick goes on, if there is an older one for the note-off to end.
                if oldest_start < tick and newest_start == tick:
                    sounding[channel, pitch] = [note for note in held if note[0] == tick]
                    held = [note for note in held if note[0] < tick]
                for start, velocity, program in held:
                    found.notes.append((start, tick, pitch, velocity, program, channel, track))
    except (IndexError, ValueError) as error:
        cause = "is cut short" if isinstance(error, IndexError) else f"has {error}"
        found.remarks.append(f"track {track + 1} {cause}; the events before that are kept")

    # Notes without a note-off end with the track.
    for (channel, pitch), held in sounding.items():
        for start, velocity, program in held:
            found.notes.append((start, tick, pitch, velocity, program, channel, track))
    return tick


def _tracks(data: bytes, offset: int) -> Iterator[bytes]:
    """Each track's bytes. Stated lengths are often wrong, so one is trusted only if a track or the end follows."""
    header = data.find(b"MTrk", offset)
    while header >= 0:
        start = header + 8
        end = start + int.from_bytes(data[header + 4 : start], "big")
        if end != len(data) and data[end : end + 4] != b"MTrk":
            next_header = data.find(b"MTrk", start)
            end = next_header if next_header >= 0 else len(data)
        yield data[start:end]
        header = data.find(b"MTrk", end)


def _tempo_changes(tempos: dict[int, float]) -> list[tuple[int, float]]:
    """In order of time, without those that repeat the tempo before them."""
    changes: list[tuple[int, float]] = []
    for tick, bpm in sorted(tempos.items()):
        if not changes or bpm != changes[-1][1]:
            changes.append((tick, bpm))
    return changes


def _smpte_ticks_per_quarter(division: int, bpm: float) -> float:
    """An SMPTE division has minus the frames a second in its upper byte, and the ticks a frame in its lower."""
    frames_per_second: float = -(division >> 8)
    if frames_per_second == 29:
        frames_per_second = 29.97
    ticks_per_frame = division & 0xFF
    return frames_per_second * ticks_per_frame * 60 / bpm


def parse_midi(data: bytes) -> Song:
    """Notes come track by track. One without a program of its own track takes the latest on its channel."""
    header = data.find(b"MThd", 0, 1024)  # after a RIFF or MacBinary wrapper, if there is one
    if header < 0 or len(data) < header + 14:
        raise Unusable("not a MIDI file (no MThd header)" if data else "the file is empty")
    file_format, _, division = struct.unpack_from(">HHh", data, header + 8)

    # Tracks play at the same time, except in format 2, where each starts at the end of the one before.
    found = _Events()
    last_tick = 0
    for track, body in enumerate(_tracks(data, header + 14)):
        first_tick = last_tick if file_format == 2 else 0
        last_tick = _read_track(body, track, first_tick, found)
        found.count_event()

    # The time base.
    tempos = _tempo_changes(found.tempos)
    if division < 0:  # SMPTE: ticks are real time, which tempo changes do not bend
        tempos = tempos[:1]
        division = _smpte_ticks_per_quarter(division, bpm=tempos[0][1])
    if not division:
        raise Unusable("its time division is 0")

    # Each note gets its program, now that all tracks' changes are known.
    for changes in found.programs.values():
        changes.sort(key=lambda change: change[:2])
    max_tick = int(MAX_QUARTERS * division)
    notes = []
    for start, end, pitch, velocity, program, channel, track in found.notes:
        if start > max_tick:
            raise Unusable(f"a note starts past the limit of {MAX_QUARTERS:,} quarter notes")
        if program is None:
            program = found.program_at(channel, start, track)
        notes.append(Note(start, min(end, max_tick), pitch, velocity, program))
    remarks = list(dict.fromkeys(found.remarks))[:5]
    return Song(notes, tempos=tempos, metres=sorted(found.metres.items()), division=division, remarks=remarks)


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
