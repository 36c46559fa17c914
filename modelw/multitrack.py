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

from modelw.encoding import TEMPO_CHANGE, Bar, Encoding, Event, label_blocks
from modelw.labels import Labels, first_program, key_of, mood_of, most_played, style_of
from modelw.song import COMMON_TIME, DEFAULT_BPM, DIVISION, DRUMS, MAX_BARS, Metre, Note, Song, Unusable

SLOTS = 24  # a thirty-second note is 3 slots, a sixteenth triplet 4
SLOT_TICKS, SHORTEST_BAR, LONGEST_BAR = DIVISION // SLOTS, SLOTS // 8, 12 * SLOTS
UNITS = (1, 2, 4, 8, 16, 32)
BPMS = range(20, 321)
# In slots: exact up to two quarters, then ever coarser up to sixteen bars of 4/4.
DURATIONS = [*range(1, 48), *range(48, 96, 3), *range(96, 192, 6), *range(192, 384, 12), *range(384, 1537, 48)]
DURATION_EDGES = [(short + long) / 2 for short, long in itertools.pairwise(DURATIONS)]


def bar_slots(metre: Metre) -> int:
    return 4 * SLOTS * metre[0] // metre[1]


METRES = [(beats, unit) for unit in UNITS for beats in range(1, 33) if bar_slots((beats, unit)) <= LONGEST_BAR]


def _fitting(slots: int, unit: int) -> Metre:
    """The metre of a bar of `slots`, in `unit`s if it can be; if no metre is that long, of its first part."""
    exact = [metre for metre in METRES if bar_slots(metre) == slots]
    return min(exact, key=lambda metre: (metre[1] < unit, metre[1]), default=(min(slots, LONGEST_BAR) // SLOTS, 4))


def _bar_lines(changes: dict[int, Metre]) -> Iterator[tuple[int, Metre]]:
    """Each bar's first slot and metre, without end. A bar that a change cuts short gets a metre of its own."""
    for (start, metre), end in zip(changes.items(), [*list(changes)[1:], math.inf]):
        whole = max(1, round(bar_slots(metre) / SHORTEST_BAR)) * SHORTEST_BAR
        while start < end:
            left = int(min(whole, end - start))
            while left:
                part = metre if metre in METRES and left == whole else _fitting(left, metre[1])
                yield start, part
                start, left = start + bar_slots(part), left - bar_slots(part)


class Multitrack(Encoding):
    name, slots, pitches = "multitrack-v1", SLOTS, range(128)

    def __init__(self) -> None:
        time = {"BAR": [None], "METRE": METRES, "POS": range(LONGEST_BAR)}
        notes = {"PROGRAM": range(128), "PITCH": self.pitches, "DRUM": range(128), "VEL": range(32), "DUR": DURATIONS}
        super().__init__({"TEMPO": BPMS, **label_blocks(), **time, **notes})  # type: ignore[dict-item]

    @property
    def config(self) -> dict[str, Any]:
        return {"encoding": self.name}

    def tempo_id(self, bpm: float) -> int:
        return self.ids["TEMPO", min(max(round(bpm), BPMS[0]), BPMS[-1])]

    def bpm(self, tempo_id: int) -> float:
        return self.meanings[tempo_id][1]

    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        return most_played(event.program for bar in bars for event in bar.events if event.program != TEMPO_CHANGE)

    def labels(self, song: Song, name: str) -> Labels:
        return Labels(mood=mood_of(name), style=style_of(name), key=key_of(song.notes))

    def bars(self, song: Song) -> list[Bar]:
        if not song.notes:
            return []
        scale = SLOTS / song.division
        events = []
        for start, end, pitch, velocity, program in song.notes:
            duration = bisect.bisect(DURATION_EDGES, (end - start) * scale)
            events.append(Event(int(start * scale + 0.5), program, pitch, velocity // 4, duration))
        last = max(event.slot for event in events)
        if any(round(bpm) not in BPMS for _, bpm in song.tempos):
            song.remarks.append(f"a tempo is clipped to {BPMS[0]}..{BPMS[-1]} BPM")
        tempos = {int(tick * scale + 0.5): int(self.bpm(self.tempo_id(bpm))) for tick, bpm in song.tempos}
        for (_, before), (slot, bpm) in itertools.pairwise(tempos.items()):
            if bpm != before:
                events.append(Event(slot, TEMPO_CHANGE, bpm))
        events.sort(reverse=True)

        bars: list[Bar] = []
        bpm = tempos[0]
        changes = {round(tick * scale / SHORTEST_BAR) * SHORTEST_BAR: metre for tick, metre in song.metres}
        for start, metre in itertools.takewhile(lambda line: line[0] <= last, _bar_lines(changes)):
            if len(bars) == MAX_BARS:
                raise Unusable(f"over the limit of {MAX_BARS:,} bars")
            bars.append(bar := Bar(metre, tempos.get(start, bpm), []))
            end = start + bar_slots(metre)
            while events and events[-1].slot < end:
                event = events.pop()
                bar.events.append(Event(event.slot - start, *event[1:]))
                bpm = event.pitch if event.program == TEMPO_CHANGE else bpm
        return bars

    def spell(self, events: Sequence[Event]) -> list[int]:
        ids, durations, result = self.ids, self.block("DUR"), []
        now = playing = None
        for slot, program, pitch, velocity, duration in events:
            if slot != now:
                result.append(ids["POS", now := slot])
            if program == TEMPO_CHANGE:
                result.append(ids["TEMPO", pitch])
                continue
            if program not in (DRUMS, playing):
                result.append(ids["PROGRAM", playing := program])
            result += [ids["DRUM" if program == DRUMS else "PITCH", pitch], ids["VEL", velocity], durations[duration]]
        return result

    def decode(self, ids: Sequence[int]) -> Song:
        notes: list[Note] = []
        tempos, metres = {0: DEFAULT_BPM}, {0: COMMON_TIME}
        metre, begun, start, slot, program, before = COMMON_TIME, False, 0, 0, 0, ""
        for kind, value in self.known(ids):
            tick = (start + slot) * SLOT_TICKS
            if kind == "BAR":
                start, slot, begun = start + begun * bar_slots(metre), 0, True
            elif kind == "METRE" and before == "BAR":
                metres[tick] = metre = value
            elif kind == "POS":
                slot = min(value, bar_slots(metre) - 1)
            elif kind == "TEMPO":
                tempos[tick] = value
            elif kind == "INST" and not begun:
                program = first_program(value.lower())
            elif kind == "PROGRAM":
                program = value
            elif kind in ("PITCH", "DRUM"):
                notes.append(Note(tick, tick + DIVISION, value, 80, DRUMS if kind == "DRUM" else program))
            elif kind == "VEL" and before in ("PITCH", "DRUM"):
                notes[-1] = notes[-1]._replace(velocity=4 * value + 2)
            elif kind == "DUR" and before in ("PITCH", "DRUM", "VEL"):
                notes[-1] = notes[-1]._replace(end=notes[-1].start + value * SLOT_TICKS)
            else:
                kind = "stray"
            before = kind
        return Song(notes, sorted(tempos.items()), sorted(metres.items()))
