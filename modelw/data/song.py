"""A song as notes in ticks, between MIDI files and tokens."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

DRUMS = -1  # the program of drum parts, such as channel 10
DRUM_CHANNEL = 9
DIVISION = 480  # ticks a quarter note in what we write
DEFAULT_BPM = 120.0
COMMON_TIME = (4, 4)
MAX_NOTES = 500_000
MAX_QUARTERS = 40_000
MAX_BARS = 20_000

Metre = tuple[int, int]  # a time signature: the beats in a bar, and the beat's unit


class Unusable(Exception):
    """A file cannot be used, for the reason given. Building a corpus reports the file and skips it."""


class Undecodable(Unusable):
    """A session is not text in the encoding that it was read in."""


class Note(NamedTuple):
    start: int
    end: int
    pitch: int
    velocity: int
    program: int


class Origin(NamedTuple):
    """Where a note stands in its file."""

    track: int
    channel: int
    released: int  # the tick of its note-off; the pedal may hold it longer


@dataclass
class Song:
    """`tempos` (in BPM) and `metres` are sorted, start at tick 0, and have one entry a tick."""

    notes: list[Note]
    tempos: list[tuple[int, float]] = field(default_factory=lambda: [(0, DEFAULT_BPM)])
    metres: list[tuple[int, Metre]] = field(default_factory=lambda: [(0, COMMON_TIME)])
    division: float = DIVISION  # ticks a quarter note
    on_grid: bool = False  # its ticks are already an encoding's slots
    warnings: list[str] = field(default_factory=list)  # what had to be mended or left out
    channels: dict[int, int] = field(default_factory=dict, compare=False)  # of a file: each one's last program
    origins: list[Origin] = field(default_factory=list, compare=False)  # of a file: each note's
    ports: list[bytes] = field(default_factory=list, compare=False)  # of a file: each track's
    has_ports: bool = field(default=False, compare=False)  # its file has tracks beyond the first MIDI port

    def onsets(self) -> bytes:
        """The notes' pitches and times from the first note, which tell a song whatever its file's form."""
        first = min((note.start for note in self.notes), default=0)
        onsets = {(round(24 * (note.start - first) / self.division), note.pitch) for note in self.notes}
        return repr(sorted(onsets)).encode()

    @property
    def bpm(self) -> float:
        return self.tempos[0][1]

    def clock(self) -> Callable[[int], float]:
        """A function from a tick to seconds."""
        change_ticks = [tick for tick, _ in self.tempos]
        seconds_per_tick = [60.0 / (bpm * self.division) for _, bpm in self.tempos]
        change_seconds = [0.0]
        for begin, end, tick_length in zip(change_ticks, change_ticks[1:], seconds_per_tick):
            change_seconds.append(change_seconds[-1] + tick_length * (end - begin))

        def seconds(tick: int) -> float:
            latest = bisect.bisect_right(change_ticks, tick) - 1
            return change_seconds[latest] + seconds_per_tick[latest] * (tick - change_ticks[latest])

        return seconds
