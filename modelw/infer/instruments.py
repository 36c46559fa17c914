"""What General MIDI's instruments can play, and which one stands in for one that a model never trained on."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from modelw.data.labels import family
from modelw.data.song import DRUMS

# The lowest and highest usual pitch by program, a family of eight to each string.
_RANGES = (
    "21-108 21-108 21-108 21-108 28-103 28-103 41-89 36-96",  # piano
    "60-108 72-108 60-84 53-89 48-84 65-96 60-77 60-84",  # chromatic percussion
    "36-96 36-96 36-96 21-108 36-96 53-89 60-84 53-89",  # organ
    "40-84 40-84 40-86 40-86 40-86 40-86 40-86 40-86",  # guitar
    "28-55 28-55 28-55 28-55 28-55 28-55 28-55 28-55",  # bass
    "55-96 48-84 36-72 28-55 28-96 28-96 23-103 36-57",  # strings
    "28-96 28-96 36-96 36-96 48-79 48-79 48-84 48-72",  # ensemble
    "58-94 34-75 29-55 58-82 41-77 36-96 36-96 36-96",  # brass
    "54-87 49-80 42-75 37-68 58-91 52-81 34-72 50-91",  # reed
    "74-108 60-96 60-96 60-96 60-96 55-84 60-96 60-84",  # pipe
    "21-108 21-108 36-96 36-96 36-96 36-96 36-96 21-108",  # synth lead
    "36-96 36-96 36-96 36-96 36-96 36-96 36-96 36-96",  # synth pad
    "36-96 36-96 36-96 36-96 36-96 36-96 36-96 36-96",  # synth effects
    "48-77 48-84 50-79 55-84 48-79 36-77 55-96 48-72",  # ethnic
    "72-84 60-72 52-76 36-84 36-84 36-84 36-84 36-84",  # percussive
    "36-84 36-84 36-84 36-84 36-84 36-84 36-84 36-84",  # sound effects
)
RANGES = {
    program: range(int(text.split("-")[0]), int(text.split("-")[1]) + 1)
    for program, text in enumerate(" ".join(_RANGES).split())
}
RANGES[DRUMS] = range(35, 82)  # the keys of General MIDI's drum kit

# The most notes that sound at once.
POLYPHONY = {
    **dict.fromkeys(range(DRUMS, 128), 10),
    **dict.fromkeys(range(24, 32), 6),  # guitars
    **dict.fromkeys([*range(40, 44), 47, 110], 2),  # bowed strings, timpani and the fiddle
    **dict.fromkeys([*range(32, 40), *range(56, 61), *range(64, 80), 111], 1),  # basses and wind instruments
}
COMMON_PROGRAMS = 12  # a stand-in from another family is one of the data's most used


def _middle(program: int) -> float:
    return (RANGES[program].start + RANGES[program].stop) / 2


def stand_ins(programs: Collection[int], trained: Sequence[int] | None) -> dict[int, int]:
    """For each pitched program that is not `trained`, one that is, and that nobody else plays.

    It is the most used of the same family, or else a common one of a like range. `trained` has the most used first.
    """
    if trained is None:
        return {}
    free = [program for program in trained if program != DRUMS and program not in programs]
    chosen = {}
    for program in sorted(set(programs) - {DRUMS, *trained}):
        if not free:
            break
        relatives = [other for other in free if family(other) == family(program)]
        nearest = min(free[:COMMON_PROGRAMS], key=lambda other: abs(_middle(other) - _middle(program)))
        chosen[program] = relatives[0] if relatives else nearest
        free.remove(chosen[program])
    return chosen
