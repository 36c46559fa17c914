"""The default encoding. It keeps programs, drums, triplets, and changes of tempo and metre.

    bar   = BAR [METRE] (POS event+)*
    event = TEMPO | DRUM VEL DUR | [PROGRAM] PITCH VEL DUR

METRE and TEMPO hold until the next one; a PROGRAM holds until the next one or the end of its bar.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from modelw.data.encoding import TEMPO_CHANGE, Bar, Encoding, Event, label_blocks
from modelw.data.labels import Labels, first_program, key_of, mood_by_substring, mood_of, most_played, style_of
from modelw.data.song import COMMON_TIME, DEFAULT_BPM, DIVISION, DRUMS, MAX_BARS, Metre, Note, Song, Unusable

SLOTS = 24  # time steps to a quarter note: a thirty-second note is 3 slots, a sixteenth triplet 4
SLOT_TICKS = DIVISION // SLOTS
SHORTEST_BAR = SLOTS // 8  # in slots
LONGEST_BAR = 12 * SLOTS
UNITS = (1, 2, 4, 8, 16, 32)
BPMS = range(20, 321)
# In slots: exact up to two quarters, then ever coarser up to sixteen bars of 4/4.
DURATIONS = [*range(1, 48), *range(48, 96, 3), *range(96, 192, 6), *range(192, 384, 12), *range(384, 1537, 48)]
DURATION_EDGES = [(short + long) / 2 for short, long in itertools.pairwise(DURATIONS)]


def bar_slots(metre: Metre) -> int:
    beats, unit = metre
    return 4 * SLOTS * beats // unit


METRES = [(beats, unit) for unit in UNITS for beats in range(1, 33) if bar_slots((beats, unit)) <= LONGEST_BAR]


def _fitting_metre(slots: int, unit: int) -> Metre:
    """A metre for a bar of `slots`, in `unit` or else the nearest finer one. Failing that, one for its first part."""
    exact = [metre for metre in METRES if bar_slots(metre) == slots]  # from the coarsest unit to the finest
    for metre in exact:
        if metre[1] >= unit:
            return metre
    if exact:
        return exact[0]
    whole_quarters = min(slots, LONGEST_BAR) // SLOTS
    return (whole_quarters, 4)


def _bar_lines(changes: dict[int, Metre]) -> Iterator[tuple[int, Metre]]:
    """Each bar's first slot and metre, without end. `changes` holds the song's metres by slot.

    A bar that a change cuts short, or whose metre has no token, becomes one or more bars of metres that have one.
    """
    ends = [*list(changes)[1:], math.inf]
    for (start, metre), end in zip(changes.items(), ends):
        full_length = max(1, round(bar_slots(metre) / SHORTEST_BAR)) * SHORTEST_BAR
        while start < end:
            remaining = int(min(full_length, end - start))
            while remaining:
                fits = metre in METRES and remaining == full_length
                part = metre if fits else _fitting_metre(remaining, unit=metre[1])
                yield start, part
                start += bar_slots(part)
                remaining -= bar_slots(part)


class Multitrack(Encoding):
    name = "multitrack-v1"
    slots = SLOTS
    pitches = range(128)
    durations = DURATIONS

    def __init__(self, as_played: bool = True) -> None:
        self.as_played = as_played
        super().__init__(self.token_blocks())

    def token_blocks(self) -> dict[str, Sequence[Any]]:
        return {
            "TEMPO": BPMS,
            **label_blocks(),
            "BAR": [None],
            "METRE": METRES,
            "POS": range(LONGEST_BAR),
            "PROGRAM": range(128),
            "PITCH": self.pitches,
            "DRUM": range(128),
            "VEL": range(32),
            "DUR": DURATIONS,
        }

    @property
    def config(self) -> dict[str, Any]:
        return {"encoding": self.name}

    def tempo_id(self, bpm: float) -> int:
        clipped = min(max(round(bpm), BPMS[0]), BPMS[-1])
        return self.ids["TEMPO", clipped]

    def bpm(self, tempo_id: int) -> float:
        return self.meanings[tempo_id][1]

    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        return most_played(event.program for bar in bars for event in bar.events if event.program != TEMPO_CHANGE)

    def labels(self, song: Song, name: str) -> Labels:
        mood = mood_of(name) if self.as_played else mood_by_substring(name)
        return Labels(mood=mood, style=style_of(name), key=key_of(song.notes))

    def bars(self, song: Song) -> list[Bar]:
        if not song.notes:
            return []
        slots_per_tick = SLOTS / song.division

        # Quantise the notes. Until they are in their bars, slots count from the start of the song.
        events = []
        for start, end, pitch, velocity, program in song.notes:
            slot = int(start * slots_per_tick + 0.5)
            duration = bisect.bisect(DURATION_EDGES, (end - start) * slots_per_tick)
            events.append(Event(slot, program, pitch, velocity // 4, duration))
        last_slot = max(event.slot for event in events)

        # Quantise the tempos. The first goes in the header, and each change is an event.
        if any(round(bpm) not in BPMS for _, bpm in song.tempos):
            song.warnings.append(f"a tempo is clipped to {BPMS[0]}..{BPMS[-1]} BPM")
        tempos = {}
        for tick, bpm in song.tempos:
            tempos[int(tick * slots_per_tick + 0.5)] = int(self.bpm(self.tempo_id(bpm)))
        for (_, previous_bpm), (slot, bpm) in itertools.pairwise(tempos.items()):
            if bpm != previous_bpm:
                events.append(Event(slot, program=TEMPO_CHANGE, pitch=bpm))

        # Move the events into bars.
        events.sort(reverse=True)  # so that `pop` gives the earliest
        metres = {round(tick * slots_per_tick / SHORTEST_BAR) * SHORTEST_BAR: metre for tick, metre in song.metres}
        bars: list[Bar] = []
        bpm = tempos[0]
        for start, metre in _bar_lines(metres):
            if start > last_slot:
                break
            if len(bars) == MAX_BARS:
                raise Unusable(f"over the limit of {MAX_BARS:,} bars")
            bar = Bar(metre, bpm=tempos.get(start, bpm), events=[])
            bars.append(bar)
            end = start + bar_slots(metre)
            while events and events[-1].slot < end:
                slot, program, pitch, velocity, duration = events.pop()
                bar.events.append(Event(slot - start, program, pitch, velocity, duration))
                if program == TEMPO_CHANGE:
                    bpm = pitch
        return bars

    def spell(self, events: Sequence[Event]) -> list[int]:
        ids = self.ids
        duration_ids = self.block("DUR")
        result = []
        current_slot = None
        current_program = None
        for slot, program, pitch, velocity, duration in events:
            if slot != current_slot:
                result.append(ids["POS", slot])
                current_slot = slot
            if program == TEMPO_CHANGE:
                result.append(ids["TEMPO", pitch])
                continue
            if program not in (DRUMS, current_program):
                result.append(ids["PROGRAM", program])
                current_program = program
            kind = "DRUM" if program == DRUMS else "PITCH"
            result += [ids[kind, pitch], ids["VEL", velocity], duration_ids[duration]]
        return result

    def decode(self, ids: Sequence[int]) -> Song:
        notes: list[Note] = []
        tempos = {0: DEFAULT_BPM}
        metres = {0: COMMON_TIME}
        metre = COMMON_TIME
        in_header = True  # until the first BAR
        bar_start = 0  # in slots
        slot = 0
        program = 0
        previous_kind = ""
        for kind, value in self.known(ids):
            tick = (bar_start + slot) * SLOT_TICKS
            if kind == "BAR":
                if not in_header:
                    bar_start += bar_slots(metre)
                in_header = False
                slot = 0
            elif kind == "METRE" and previous_kind == "BAR":
                metre = value
                metres[tick] = metre
            elif kind == "POS":
                slot = min(value, bar_slots(metre) - 1)
            elif kind == "TEMPO":
                tempos[tick] = value
            elif kind == "INST" and in_header:
                program = first_program(value.lower())
            elif kind == "PROGRAM":
                program = value
            elif kind in ("PITCH", "DRUM"):
                # A quarter note of middling velocity, until its VEL and DUR follow.
                note_program = DRUMS if kind == "DRUM" else program
                notes.append(Note(start=tick, end=tick + DIVISION, pitch=value, velocity=80, program=note_program))
            elif kind == "VEL" and previous_kind in ("PITCH", "DRUM"):
                notes[-1] = notes[-1]._replace(velocity=4 * value + 2)  # the middle of its bin
            elif kind == "DUR" and previous_kind in ("PITCH", "DRUM", "VEL"):
                notes[-1] = notes[-1]._replace(end=notes[-1].start + value * SLOT_TICKS)
            else:
                kind = "stray"
            previous_kind = kind
        return Song(notes, tempos=sorted(tempos.items()), metres=sorted(metres.items()))
