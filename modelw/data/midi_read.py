"""A MIDI file parser that is as forgiving as players are. mido refuses many files that play well."""

from __future__ import annotations

import bisect
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from modelw.data.midi_playing import CONTROLLERS, Controls, Keyboard, Part
from modelw.data.song import (
    COMMON_TIME,
    DEFAULT_BPM,
    DRUM_CHANNEL,
    DRUMS,
    MAX_NOTES,
    MAX_QUARTERS,
    Metre,
    Note,
    Origin,
    Song,
    Unusable,
)

SUFFIXES = (".mid", ".midi")
MAX_BYTES = 16 * 2**20

# The upper half of a status byte; the lower half is the channel.
NOTE_OFF = 0x80
NOTE_ON = 0x90
CONTROLLER = 0xB0
PROGRAM = 0xC0
PRESSURE = 0xD0
SYSTEM = 0xF0
SYSTEM_DATA_BYTES = {0xF1: 1, 0xF2: 2, 0xF3: 1}
_SYSEX = (0xF0, 0xF7)

# A meta event's status byte, and the types of them that matter here.
META = 0xFF
DEVICE_NAME = 0x09  # names a port, where the file does not number them
PORT = 0x21
END_OF_TRACK = 0x2F
SET_TEMPO = 0x51
TIME_SIGNATURE = 0x58

FIRST_PORT = b"\0"

_ProgramChange = tuple[int, int, int]  # tick, track, program


@dataclass
class _Track:
    """A track's events are kept until its port is known, which it may name after them."""

    number: int
    last_tick: int
    port: bytes = b""
    keyboard: Keyboard = field(default_factory=Keyboard)
    programs: list[tuple[int, int, int]] = field(default_factory=list)  # tick, channel, program
    controllers: list[tuple[int, int, int, int]] = field(default_factory=list)  # tick, channel, controller, value
    sysex: list[tuple[int, bytes]] = field(default_factory=list)  # tick, body


@dataclass
class _Events:
    """The events of all tracks. Program changes are kept by port and channel, and tempos and metres by tick."""

    as_played: bool
    tracks: list[_Track] = field(default_factory=list)
    controls: Controls = field(default_factory=Controls)
    programs: dict[Part, list[_ProgramChange]] = field(default_factory=lambda: defaultdict(list))
    tempos: dict[int, float] = field(default_factory=lambda: {0: DEFAULT_BPM})
    metres: dict[int, Metre] = field(default_factory=lambda: {0: COMMON_TIME})
    warnings: list[str] = field(default_factory=list)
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
            self.warnings.append("an impossible tempo or metre is ignored")
        self.count_event()

    def add_metre(self, tick: int, body: bytes) -> None:
        """The body starts with the number of beats, then the beat's unit as a power of two."""
        if len(body) >= 2 and body[0] > 0 and body[1] <= 6:
            self.metres[tick] = (body[0], 2 ** body[1])
        else:
            self.warnings.append("an impossible tempo or metre is ignored")
        self.count_event()

    def route(self) -> None:
        """Sends each track's changes to its port. One that names none is on the first, or on the only one in use."""
        in_use = {track.port or FIRST_PORT for track in self.tracks if track.keyboard.events}
        default_port = in_use.pop() if len(in_use) == 1 else FIRST_PORT
        for track in self.tracks:
            track.port = track.port or default_port
            for tick, channel, program in track.programs:
                self.programs[track.port, channel].append((tick, track.number, program))
                self.controls.add_program((track.port, channel), tick, program)
            for tick, channel, controller, value in track.controllers:
                self.controls.add_controller((track.port, channel), tick, controller, value)
            for tick, body in track.sysex:
                self.controls.add_sysex(track.port, tick, body)
        for changes in self.programs.values():
            changes.sort(key=lambda change: change[:2])
        self.controls.sort()

    def program_at(self, part: Part, tick: int, track: int) -> int:
        """The latest program that any track set on this port's channel, or 0."""
        changes = self.programs[part]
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
    """Notes a tempo, metre, port or sysex, and skips anything else. Returns the offset of the track's next event."""
    if status != META and status not in _SYSEX:
        return offset + SYSTEM_DATA_BYTES.get(status, 0)
    track = found.tracks[-1]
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
    elif meta_type == PORT and length:
        track.port = data[offset : offset + 1]
    elif meta_type == DEVICE_NAME:
        track.port = track.port or data[offset:end]
    elif meta_type is None and found.as_played:
        track.sysex.append((tick, data[offset:end]))
        found.count_event()
    return end


def _read_track(data: bytes, number: int, tick: int, found: _Events) -> int:
    """Adds a track that starts at `tick` to `found`, up to any damage. Returns its last tick."""
    track = _Track(number, last_tick=tick)
    found.tracks.append(track)
    programs: dict[int, int] = {}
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
                if kind == PROGRAM and (found.as_played or channel != DRUM_CHANNEL):
                    programs[channel] = value
                    track.programs.append((tick, channel, value))
                    found.count_event()
                continue

            # Messages with two: a pitch and a velocity, or a controller and its value. Velocity 0 is a note-off.
            first = min(data[offset], 127)
            second = min(data[offset + 1], 127)
            offset += 2
            if kind == NOTE_ON and second:
                track.keyboard.press(tick, (channel, first), velocity=second, program=programs.get(channel))
                found.count_event()
            elif kind in (NOTE_ON, NOTE_OFF):
                track.keyboard.release(tick, (channel, first))
            elif kind == CONTROLLER and found.as_played and first in CONTROLLERS:
                track.controllers.append((tick, channel, first, second))
                found.count_event()
    except (IndexError, ValueError) as error:
        cause = "is cut short" if isinstance(error, IndexError) else f"has {error}"
        found.warnings.append(f"track {number + 1} {cause}; the events before that are kept")
    track.last_tick = tick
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


def _notes(found: _Events, division: float) -> tuple[list[tuple[Note, Part]], list[Origin]]:
    """Each note with its program, now that all tracks' changes are known, and its part; and each note's origin."""
    notes = []
    origins = []
    for track in found.tracks:
        if found.as_played:
            pairs = track.keyboard.played_pairs(track.last_tick, division)
        else:
            pairs = track.keyboard.plain_pairs(track.last_tick)
        for (start, (channel, pitch), velocity, program), end in pairs:
            part = (track.port, channel)
            is_drums = found.controls.is_drums(part, start) if found.as_played else channel == DRUM_CHANNEL
            if is_drums:
                program = DRUMS
            elif program is None:
                program = found.program_at(part, start, track.number)
            notes.append((Note(start, end, pitch, velocity, program), part))
            origins.append(Origin(track.number, channel, end))
    return notes, origins


def _sustained(notes: list[tuple[Note, Part]], found: _Events) -> list[Note]:
    """The sustain pedal holds a pitched note until it is lifted, or until the key is struck again."""
    last_tick = max((track.last_tick for track in found.tracks), default=0)
    strikes: dict[tuple[Part, int], list[int]] = defaultdict(list)
    for note, part in notes:
        strikes[part, note.pitch].append(note.start)
    for ticks in strikes.values():
        ticks.sort()
        ticks.append(last_tick + 1)

    result = []
    for note, part in notes:
        damped = found.controls.damped_at(part, note.end, last_tick)
        if damped > note.end and note.program != DRUMS:
            ticks = strikes[part, note.pitch]
            next_strike = ticks[bisect.bisect_right(ticks, note.start)]
            note = note._replace(end=max(note.end, min(damped, next_strike)))
        result.append(note)
    return result


def parse_midi(data: bytes, as_played: bool = True) -> Song:
    """Notes come track by track. One without a program of its own track takes the latest on its port's channel.

    Without `as_played` the notes are pretty_midi's: no pedal, drums only on channel 10, and no legato repeats.
    """
    header = data.find(b"MThd", 0, 1024)  # after a RIFF or MacBinary wrapper, if there is one
    if header < 0 or len(data) < header + 14:
        raise Unusable("not a MIDI file (no MThd header)" if data else "the file is empty")
    file_format, _, division = struct.unpack_from(">HHh", data, header + 8)

    # Tracks play at the same time, except in format 2, where each starts at the end of the one before.
    found = _Events(as_played)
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

    # The notes.
    found.route()
    placed, origins = _notes(found, division)
    notes = _sustained(placed, found) if as_played else [note for note, _ in placed]
    max_tick = int(MAX_QUARTERS * division)
    if any(note.start > max_tick for note in notes):
        raise Unusable(f"a note starts past the limit of {MAX_QUARTERS:,} quarter notes")
    placed.sort(key=lambda item: item[0].start)
    return Song(
        notes=[note if note.end <= max_tick else note._replace(end=max_tick) for note in notes],
        tempos=tempos,
        metres=sorted(found.metres.items()),
        division=division,
        warnings=list(dict.fromkeys(found.warnings))[:5],
        channels={channel: note.program for note, (_, channel) in placed},
        origins=origins,
        ports=[track.port for track in found.tracks],
        has_ports=any(track.port != FIRST_PORT for track in found.tracks),
    )


def read_midi(path: Path, as_played: bool = True) -> Song:
    """Raises Unusable, with the reason."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Unusable(f"over the limit of {MAX_BYTES // 2**20} MiB")
        if not path.is_file():  # opening a pipe would wait for ever
            raise Unusable("not a regular file")
        return parse_midi(path.read_bytes(), as_played)
    except OSError as error:
        raise Unusable(error.strerror) from None
