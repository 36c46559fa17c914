"""The flags that every new note obeys: a range, a polyphony and a density for each instrument, a scale, and chords."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from common.cli.errors import UserError
from common.cli.flags import option
from modelw.data.labels import name_of, programs_named
from modelw.data.song import DRUMS, Note
from modelw.infer.harmony import CHROMATIC, PITCH, PitchClasses, read_chord, read_pitch, read_scale
from modelw.infer.instruments import POLYPHONY, RANGES

MAX_POLYPHONY = 32
MAX_LEAST_NOTES = 32  # the highest lower bound of --density
MAX_CHORDS_IN_A_BAR = 4
PITCHED = frozenset(range(128))
EVERYONE = PITCHED | {DRUMS}

T = TypeVar("T")
ByInstrument = tuple[tuple[frozenset[int], T], ...]  # programs and their value; a later entry wins


class Density(NamedTuple):
    """One instrument's notes in a bar."""

    least: int
    most: int


class PartLimits(NamedTuple):
    pitches: range
    polyphony: int
    density: Density | None


def most_sounding(notes: Collection[Note]) -> int:
    """The most notes that sound at once."""
    changes = sorted([(note.start, 1) for note in notes] + [(max(note.end, note.start + 1), -1) for note in notes])
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _value_for(program: int, values: ByInstrument[T]) -> T | None:
    return next((value for programs, value in reversed(values) if program in programs), None)


@dataclass(frozen=True)
class Rules:
    """The values of the flags in `Controls`."""

    ranges: ByInstrument[range] = ()
    polyphonies: ByInstrument[int] = ()
    densities: ByInstrument[Density] = ()
    harmony: tuple[tuple[PitchClasses, ...], ...] = (
        (CHROMATIC,),
    )  # what may sound in each part of each bar; it repeats

    def limits(self, program: int, played: Sequence[Note] = ()) -> PartLimits:
        """The defaults are the instrument's usual limits, widened to what it has `played` in the user's piece."""
        pitches = [RANGES[program][0], RANGES[program][-1], *(note.pitch for note in played)]
        polyphony = min(max(POLYPHONY[program], most_sounding(played)), MAX_POLYPHONY)
        return PartLimits(
            pitches=_value_for(program, self.ranges) or range(min(pitches), max(pitches) + 1),
            polyphony=_value_for(program, self.polyphonies) or polyphony,
            density=_value_for(program, self.densities),
        )

    def harmony_at(self, bar: int, slot: int, bar_length: int) -> tuple[PitchClasses, int | None]:
        """The pitch classes at this slot of a new bar, and the slot by which a note must end, if the chords change."""
        chords = self.harmony[bar % len(self.harmony)]
        index = slot * len(chords) // bar_length
        if len(self.harmony) == len(chords) == 1:
            return chords[0], None
        return chords[index], -(-(index + 1) * bar_length // len(chords))


def _read_range(text: str) -> range:
    if text.lower() == "any":
        return range(128)
    match = re.fullmatch(rf"({PITCH})\s*[-:]\s*({PITCH})", text)
    if not match or not 0 <= read_pitch(match[1]) <= read_pitch(match[2]) < 128:
        raise UserError(f"--range {text} must be such as E1-G3 or 28-55, from low to high, within 0-127; or any.")
    return range(read_pitch(match[1]), read_pitch(match[2]) + 1)


def _read_polyphony(text: str) -> int:
    if not re.fullmatch("[0-9]{1,2}", text) or not 1 <= int(text) <= MAX_POLYPHONY:
        raise UserError(f"--max_polyphony {text} must be a number of notes from 1 to {MAX_POLYPHONY}.")
    return int(text)


def _read_density(text: str) -> Density:
    match = re.fullmatch(r"([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?", text)
    density = Density(int(match[1]), int(match[2] or match[1])) if match else None
    if not density or not max(density.least, 1) <= density.most or density.least > MAX_LEAST_NOTES:
        raise UserError(
            f"--density {text} must be the notes in a bar, such as 8 or 4-12. "
            f"The least may be up to {MAX_LEAST_NOTES}, and the most must be 1 or more."
        )
    return density


def _by_instrument(
    text: str | None, flag: str, read: Callable[[str], T], unnamed: frozenset[int], band: Collection[int] | None
) -> ByInstrument[T]:
    """Reads a list such as "4,bass=1". A value without a name is for `unnamed`. The narrowest name wins."""
    values = []
    for item in [] if text is None else text.split(","):
        name, _, value = item.rpartition("=")
        programs = programs_named(name, flag) if name else unnamed
        if name and band is not None and programs.isdisjoint(band):
            raise UserError(f"{flag} {item.strip()}: no new note is for {name.strip()}, so this would have no effect.")
        values.append((programs, read(value.strip())))
    return tuple(sorted(values, key=lambda pair: -len(pair[0])))


@dataclass(frozen=True)
class Controls:
    """What every new note keeps to. The first three take one value, or one for each instrument, as in 4,bass=1."""

    range: str | None = option(
        None, "Such as C3-C6, bass=28-55 or any; C4 is 60. Default: each instrument's usual range.", value="LOW-HIGH"
    )
    max_polyphony: str | None = option(
        None, "An instrument's most notes at once. Default: its usual number, such as 1 for a flute.", value="NOTES"
    )
    density: str | None = option(None, "An instrument's notes in each bar, such as 8 or 4-12.", value="NOTES")
    scale: str | None = option(None, "Such as 'D dorian', or off. Default: that of --key, unless there are --chords.")
    chords: str | None = option(None, "One for each new bar, repeated, as in 'Am F C G'. C,G shares a bar.")

    def __post_init__(self) -> None:
        self.rules(key="c_major", band=None)

    def _harmony(self, key: str | None) -> tuple[tuple[PitchClasses, ...], ...]:
        scale = CHROMATIC
        if self.scale is not None:
            scale = read_scale(self.scale, key)
        elif key and self.chords is None:
            scale = read_scale(key)
        if self.chords is None:
            return ((scale,),)

        bars = [bar.split(",") for bar in re.sub(r"\s*,\s*", ",", self.chords).replace("|", " ").split()]
        if not bars or max(map(len, bars)) > MAX_CHORDS_IN_A_BAR:
            raise UserError(f"--chords needs 1 to {MAX_CHORDS_IN_A_BAR} chords a bar, with spaces between the bars.")
        return tuple(tuple(read_chord(chord) & scale for chord in bar) for bar in bars)

    def rules(self, key: str | None, band: Collection[int] | None) -> Rules:
        """`key` is the label of --key. `band` has the programs that may get new notes, if those are fixed."""
        return Rules(
            ranges=_by_instrument(self.range, "--range", _read_range, PITCHED, band),
            polyphonies=_by_instrument(self.max_polyphony, "--max_polyphony", _read_polyphony, EVERYONE, band),
            densities=_by_instrument(self.density, "--density", _read_density, EVERYONE, band),
            harmony=self._harmony(key),
        )


def require_playable(rules: Rules, programs: Collection[int], encodable: range) -> None:
    """Refuses rules that leave one of the programs no pitch in some bar."""
    for number, chords in enumerate(rules.harmony, 1):
        if not all(chords):
            raise UserError(f"--chords: a chord of bar {number} has no note in --scale.")
    harmonies = {chord for chords in rules.harmony for chord in chords}
    for program in sorted(programs):
        pitches = {pitch % 12 for pitch in rules.limits(program).pitches if pitch in encodable}
        if any(pitches.isdisjoint(classes) for classes in ([CHROMATIC] if program == DRUMS else harmonies)):
            raise UserError(
                f"--range leaves {name_of(program)} no pitch that is in the scale, in each chord, and among this "
                f"model's {encodable[0]}-{encodable[-1]}. Widen it."
            )
