"""MODEL-W's 434 tokens: `BAR (POS PITCH VEL DUR)*` in 4/4, at one tempo, with all instruments merged.

Its checkpoints learned this arithmetic, with its floors and its detour through seconds, so it is kept as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from modelw.data.encoding import PREFIXES, UNPITCHED, Bar, Encoding, Event, label_blocks
from modelw.data.labels import Labels, family, first_program, mood_by_substring
from modelw.data.song import COMMON_TIME, DEFAULT_BPM, DIVISION, DRUMS, MAX_BARS, Note, Song, Unusable

SWITCHES = {f"use_{kind}_condition": prefix for kind, prefix in {"tempo": "TEMPO", **PREFIXES}.items()}
BINS = {
    "pitch_range": [21, 109],
    "velocity_bins": 32,
    "duration_bins": 64,
    "position_resolution": 32,
    "tempo_bins": 32,
    "tempo_range": [40, 240],
}
CUTS = {"max_bars": 256, "max_seq_len": 2048}  # where MODEL-W stops reading a song; we do not
TEMPOS = [40 + 200 * index / 31 for index in range(32)]
BAR_TICKS = 4 * DIVISION
SLOT_TICKS = DIVISION // 32
DURATION_TICKS = DIVISION // 8


class Original(Encoding):
    name = "original"
    slots = 32
    pitches = range(21, 109)
    durations = range(2, 256, 4)  # the middles of the bins

    def __init__(self, off: Collection[str] = ()) -> None:
        """`off` are the keys of SWITCHES whose blocks the vocabulary lacks."""
        self.off = off
        conditions = {"TEMPO": [int(bpm) for bpm in TEMPOS], **label_blocks()}
        blocks: dict[str, Sequence[Any]] = {
            **{prefix: conditions[prefix] for switch, prefix in SWITCHES.items() if switch not in off},
            "BAR": [None],
            "POS": range(128),
            "PITCH": self.pitches,
            "VEL": range(32),
            "DUR": range(64),
        }
        super().__init__(blocks)

    @property
    def config(self) -> dict[str, Any]:
        switches = {switch: switch not in self.off for switch in SWITCHES}
        return {**BINS, **CUTS, **switches}

    def tempo_id(self, bpm: float) -> int:
        clipped = min(max(bpm, 40), 240)
        index = int(31 * (clipped - 40) / 200 + 1e-9)  # the margin keeps a bin's own tempo in that bin
        return self.block("TEMPO")[index]

    def bpm(self, tempo_id: int) -> float:
        return TEMPOS[self.block("TEMPO").index(tempo_id)]

    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        """The family of the first pitched note in the file."""
        for note in song.notes:
            if note.program != DRUMS:
                return family(note.program)
        return family(DRUMS)

    def labels(self, song: Song, name: str) -> Labels:
        return Labels(mood=mood_by_substring(name))

    def bars(self, song: Song) -> list[Bar]:
        # Quantise each note, by way of seconds, to ticks at the song's first tempo.
        seconds = song.clock()
        ticks_per_second = 8 * song.bpm  # DIVISION / 60 s
        timed = []
        for note in song.notes:
            if note.program != DRUMS and note.pitch not in self.pitches:
                continue
            if song.on_grid:
                start = note.start * SLOT_TICKS
                end = note.end * SLOT_TICKS
            else:
                start = int(seconds(note.start) * ticks_per_second)
                end = int(seconds(note.end) * ticks_per_second)
            slot = start % BAR_TICKS // SLOT_TICKS
            pitch = min(max(note.pitch, self.pitches[0]), self.pitches[-1])
            duration = min((end - start) // DURATION_TICKS, 63)
            timed.append((start, Event(slot, note.program, pitch, note.velocity // 4, duration)))
        lost = len(song.notes) - len(timed)
        if lost:
            song.warnings.append(f"{lost} notes outside the original encoding's pitches 21..108 are left out")
        if not timed:
            return []

        # Move the events into bars.
        timed.sort(key=lambda pair: (pair[0], pair[1].pitch))
        last_start, _ = timed[-1]
        count = last_start // BAR_TICKS + 1
        if count > MAX_BARS:
            raise Unusable(f"over the limit of {MAX_BARS:,} bars")
        bars = [Bar(COMMON_TIME, song.bpm, []) for _ in range(count)]
        for start, event in timed:
            bars[start // BAR_TICKS].events.append(event)
        return bars

    def spell(self, events: Sequence[Event]) -> list[int]:
        ids = self.ids
        result = []
        for slot, program, pitch, velocity, duration in events:
            pitch_id = ids["PITCH", pitch]
            if program == DRUMS:
                pitch_id |= UNPITCHED
            result += [ids["POS", slot], pitch_id, ids["VEL", velocity], ids["DUR", duration]]
        return result

    def decode(self, ids: Sequence[int]) -> Song:
        notes: list[Note] = []
        bpm = None
        program = None
        bar = -1
        slot = 0
        previous_kind = ""
        for kind, value in self.known(ids):
            if kind == "TEMPO" and bpm is None:
                bpm = self.bpm(self.ids[kind, value])
            elif kind == "INST" and program is None:
                program = first_program(value.lower())
            elif kind == "BAR":
                bar += 1
                slot = 0
            elif kind == "POS":
                slot = value
            elif kind == "PITCH":
                # A quarter note of middling velocity, until its VEL and DUR follow. Each gives the middle of its bin.
                start = max(bar, 0) * BAR_TICKS + slot * SLOT_TICKS
                notes.append(Note(start=start, end=start + DIVISION, pitch=value, velocity=80, program=program or 0))
            elif kind == "VEL" and previous_kind == "PITCH":
                notes[-1] = notes[-1]._replace(velocity=4 * value + 2)
            elif kind == "DUR" and previous_kind in ("PITCH", "VEL"):
                length = value * DURATION_TICKS + DURATION_TICKS // 2
                notes[-1] = notes[-1]._replace(end=notes[-1].start + length)
            else:
                kind = "stray"
            previous_kind = kind
        return Song(notes, tempos=[(0, bpm or DEFAULT_BPM)])
