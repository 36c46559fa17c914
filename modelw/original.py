"""MODEL-W's 434 tokens: `BAR (POS PITCH VEL DUR)*` in 4/4, at one tempo, with all instruments merged.

Its checkpoints learned this arithmetic, with its floors and its detour through seconds, so it is kept as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from modelw.encoding import PREFIXES, UNPITCHED, Bar, Encoding, Event, label_blocks
from modelw.labels import Labels, family, first_program, mood_of
from modelw.song import COMMON_TIME, DEFAULT_BPM, DIVISION, DRUMS, MAX_BARS, Note, Song, Unusable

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
BAR_TICKS, SLOT_TICKS, DURATION_TICKS = 4 * DIVISION, DIVISION // 32, DIVISION // 8


class Original(Encoding):
    name, slots, pitches = "original", 32, range(21, 109)

    def __init__(self, off: Collection[str] = ()) -> None:
        """`off` are the keys of SWITCHES whose blocks the vocabulary lacks."""
        self.off = off
        blocks = {"TEMPO": [int(bpm) for bpm in TEMPOS], **label_blocks()}
        blocks = {prefix: blocks[prefix] for switch, prefix in SWITCHES.items() if switch not in off}
        notes = {"POS": range(128), "PITCH": self.pitches, "VEL": range(32), "DUR": range(64)}
        super().__init__({**blocks, "BAR": [None], **notes})

    @property
    def config(self) -> dict[str, Any]:
        return {**BINS, **CUTS, **{switch: switch not in self.off for switch in SWITCHES}}

    def tempo_id(self, bpm: float) -> int:
        return self.block("TEMPO")[int(31 * (min(max(bpm, 40), 240) - 40) / 200 + 1e-9)]

    def bpm(self, tempo_id: int) -> float:
        return TEMPOS[self.block("TEMPO").index(tempo_id)]

    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        return family(next((note.program for note in song.notes if note.program != DRUMS), DRUMS))

    def labels(self, song: Song, name: str) -> Labels:
        return Labels(mood=mood_of(name))

    def bars(self, song: Song) -> list[Bar]:
        seconds, rate, timed = song.clock(), 8 * song.bpm, []
        for note in song.notes:
            if note.program != DRUMS and note.pitch not in self.pitches:
                continue
            if song.on_grid:
                start, end = note.start * SLOT_TICKS, note.end * SLOT_TICKS
            else:
                start, end = int(seconds(note.start) * rate), int(seconds(note.end) * rate)
            pitch = min(max(note.pitch, self.pitches[0]), self.pitches[-1])
            length = min((end - start) // DURATION_TICKS, 63)
            timed.append(
                (start, Event(start % BAR_TICKS // SLOT_TICKS, note.program, pitch, note.velocity // 4, length))
            )
        if lost := len(song.notes) - len(timed):
            song.remarks.append(f"{lost} notes outside the original encoding's pitches 21..108 are left out")
        timed.sort(key=lambda pair: (pair[0], pair[1].pitch))
        if (count := timed[-1][0] // BAR_TICKS + 1 if timed else 0) > MAX_BARS:
            raise Unusable(f"over the limit of {MAX_BARS:,} bars")
        bars = [Bar(COMMON_TIME, song.bpm, []) for _ in range(count)]
        for start, event in timed:
            bars[start // BAR_TICKS].events.append(event)
        return bars

    def spell(self, events: Sequence[Event]) -> list[int]:
        ids, result = self.ids, []
        for slot, program, pitch, velocity, duration in events:
            mark = UNPITCHED * (program == DRUMS)
            result += [ids["POS", slot], ids["PITCH", pitch] | mark, ids["VEL", velocity], ids["DUR", duration]]
        return result

    def decode(self, ids: Sequence[int]) -> Song:
        notes: list[Note] = []
        bpm, program, bar, slot, before = None, None, -1, 0, ""
        for kind, value in self.known(ids):
            if kind == "TEMPO" and bpm is None:
                bpm = self.bpm(self.ids[kind, value])
            elif kind == "INST" and program is None:
                program = first_program(value.lower())
            elif kind == "BAR":
                bar, slot = bar + 1, 0
            elif kind == "POS":
                slot = value
            elif kind == "PITCH":
                start = max(bar, 0) * BAR_TICKS + slot * SLOT_TICKS
                notes.append(Note(start, start + DIVISION, value, 80, program or 0))
            elif kind == "VEL" and before == "PITCH":
                notes[-1] = notes[-1]._replace(velocity=4 * value + 2)
            elif kind == "DUR" and before in ("PITCH", "VEL"):
                notes[-1] = notes[-1]._replace(end=notes[-1].start + value * DURATION_TICKS + DURATION_TICKS // 2)
            else:
                kind = "stray"
            before = kind
        return Song(notes, [(0, bpm or DEFAULT_BPM)])
