"""One instrument's new notes, and when its limits let it play or make it play. Times are in slots."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from modelw.data.encoding import Encoding, Event
from modelw.data.song import DRUMS, Metre
from modelw.infer.controls import Density, PartLimits
from modelw.infer.harmony import CHROMATIC, PitchClasses


class Held(NamedTuple):
    """A note of the user's piece that still sounds in the new bars."""

    end: int  # from the start of the first new bar
    pitch: int


@functools.lru_cache(256)
def spread(count: int, metre: Metre, length: int) -> tuple[int, ...]:
    """`count` slots, evenly through a bar of `length`, on its beats or on their coarsest division that has enough."""
    beats, unit = metre
    beat = length // beats
    steps = [beat // parts for parts in (1, 2, 4, 8) if beat % parts == 0]
    if unit >= 8 and beats % 3 == 0:  # as in 6/8, whose beat is three eighths
        steps.insert(0, 3 * beat)
    count = min(count, length)
    step = next((step for step in steps if length // step >= count), 1)
    return tuple(index * length // count // step * step for index in range(count))


@functools.lru_cache(1024)
def _pitches(lowest: int, stop: int, classes: PitchClasses) -> frozenset[int]:
    return frozenset(pitch for pitch in range(lowest, stop) if pitch % 12 in classes)


class Part:
    """A part that `must_play` comes in during its first bar, and again after each bar of rest.

    With `throughout` and no density of its own, it has a note for every two quarters of each bar.
    """

    def __init__(
        self,
        encoding: Encoding,
        program: int,
        limits: PartLimits,
        *,
        must_play: bool = False,
        throughout: bool = False,
        held: Sequence[Held] = (),
    ) -> None:
        self.encoding = encoding
        self.program = program
        self.limits = limits
        self.range = range(
            max(limits.pitches.start, encoding.pitches.start), min(limits.pitches.stop, encoding.pitches.stop)
        )
        self.must_play = must_play
        self.throughout = throughout
        self.held = held
        self.notes: list[Event] = []  # their slots count from the start of the first new bar
        self.sounding: list[int] = []  # indices of notes, the oldest first
        self.bar_start = 0
        self.bar_length = 0
        self.count = 0  # of notes in this bar
        self.deadlines: Sequence[int] = ()  # the slots by which this bar's first, second, ... note must start
        self.rested = True  # through the bar before this one

    def _end(self, note: Event) -> int:
        return note.slot + self.encoding.durations[note.duration]

    def start_bar(self, start: int, metre: Metre, length: int, opens_song: bool) -> None:
        """It is called again if the bar then gets another metre."""
        if start != self.bar_start:
            self.rested = all(self._end(self.notes[index]) <= self.bar_start for index in self.sounding)
        self.bar_start = start
        self.bar_length = length
        self.count = 0
        least = self.density.least
        if self.throughout and not self.limits.density:
            least = math.ceil(length / (2 * self.encoding.slots))
        self.deadlines = spread(least, metre, length)
        if self.must_play and self.rested and not least:
            self.deadlines = [0 if opens_song else spread(2, metre, length)[-1]]

    @property
    def density(self) -> Density:
        return self.limits.density or Density(0, 10**9)

    @property
    def has_entered(self) -> bool:
        return self.must_play or bool(self.notes)

    def _held_at(self, slot: int) -> list[int]:
        return [note.pitch for note in self.held if note.end > self.bar_start + slot]

    def struck_at(self, slot: int) -> list[int]:
        """The pitches of the new notes that start at this slot."""
        notes = (self.notes[index] for index in self.sounding)
        return [note.pitch for note in notes if note.slot == self.bar_start + slot]

    def pitches(self, slot: int, classes: PitchClasses) -> frozenset[int]:
        """The pitches that a note may have."""
        pitches = _pitches(self.range.start, self.range.stop, CHROMATIC if self.program == DRUMS else classes)
        return pitches.difference(self._held_at(slot), self.struck_at(slot))

    def has_room(self, slot: int) -> bool:
        """Whether the polyphony and the density allow a note."""
        if not self.has_entered and self.deadlines and slot:  # it could no longer spread its notes over the bar
            return False
        if not self.notes and not self.held:  # as most of the 129 parts of a song without a band
            return True
        if len(self._held_at(slot)) + len(self.struck_at(slot)) >= self.limits.polyphony:
            return False
        if self.notes and 0 < self.bar_start + slot - self.notes[-1].slot < self.encoding.durations[0]:
            return False  # no duration could end the last note by then

        # Half of the notes are kept for the bar's second half, or a busy model would leave that empty.
        most = self.density.most
        if 2 * slot < self.bar_length and not self.is_due(slot):
            most = math.ceil(most / 2)
        return self.count < most

    @property
    def deadline(self) -> int | None:
        """The slot by which the next note must start."""
        return self.deadlines[self.count] if self.has_entered and self.count < len(self.deadlines) else None

    def is_due(self, slot: int) -> bool:
        return self.deadline is not None and self.deadline <= slot

    def play(self, note: Event) -> None:
        """Adds a note of this bar. As on a real instrument, it ends the oldest one if there would be too many."""
        now = self.bar_start + note.slot
        self.sounding = [index for index in self.sounding if self._end(self.notes[index]) > now]
        same_pitch = [index for index in self.sounding if self.notes[index].pitch == note.pitch]
        is_full = len(self.sounding) + len(self._held_at(note.slot)) >= self.limits.polyphony
        if same_pitch or is_full:
            index = (same_pitch or self.sounding)[0]
            duration = bisect.bisect_right(self.encoding.durations, now - self.notes[index].slot) - 1
            self.notes[index] = self.notes[index]._replace(duration=duration)
            self.sounding.remove(index)
        self.sounding.append(len(self.notes))
        self.notes.append(note._replace(slot=now))
        self.count += 1
