"""How the notes of some songs are spread in time and pitch, to hold generated songs against the training set."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelw.data.encoding import TEMPO_CHANGE, Bar
from modelw.data.encoding_multitrack import DURATIONS, SLOTS, Multitrack, bar_slots
from modelw.data.labels import TONICS, key_of
from modelw.data.song import DRUMS, Song

SIXTEENTH = SLOTS // 4
DENSITIES = (1, 2, 4, 8, 16, 32, 64)  # each bin's least notes
LENGTHS = (0, 0.125, 0.25, 0.5, 1, 2, 4, 8)  # each bin's least quarter notes
KINDS = ("onset", "density", "pitch_class", "duration")


def _bin(value: float, edges: Sequence[float]) -> float:
    return edges[bisect.bisect_right(edges, value) - 1]


@dataclass
class Distributions:
    """Counts of the notes by their sixteenth in the bar (from 1), of an instrument's bars by their notes, and of the
    pitched notes by their semitones above the song's tonic and by their length in quarter notes."""

    counts: dict[str, Counter[float]] = field(default_factory=lambda: {kind: Counter() for kind in KINDS})
    in_last_sixteenth: int = 0
    most_at_one_onset: int = 0  # of one instrument

    @staticmethod
    def of(songs: Iterable[Song]) -> Distributions:
        result = Distributions()
        encoding = Multitrack()
        for song in songs:
            key = key_of(song.notes)
            for bar in encoding.bars(song):
                result.add(bar, TONICS.index(key.partition("_")[0]) if key else None)
        return result

    def add(self, bar: Bar, tonic: int | None = None) -> None:
        notes = [event for event in bar.events if event.program != TEMPO_CHANGE]
        pitched = [note for note in notes if note.program != DRUMS]
        self.counts["onset"].update(note.slot // SIXTEENTH + 1 for note in notes)
        by_program = Counter(note.program for note in notes)
        self.counts["density"].update(_bin(count, DENSITIES) for count in by_program.values())
        self.counts["duration"].update(_bin(DURATIONS[note.duration] / SLOTS, LENGTHS) for note in pitched)
        if tonic is not None:
            self.counts["pitch_class"].update((note.pitch - tonic) % 12 for note in pitched)
        self.in_last_sixteenth += sum(note.slot >= bar_slots(bar.metre) - SIXTEENTH for note in notes)
        chords = Counter((note.slot, note.program) for note in notes)
        self.most_at_one_onset = max([self.most_at_one_onset, *chords.values()])

    def shares(self, kind: str) -> dict[float, float]:
        counts = self.counts[kind]
        return {value: count / counts.total() for value, count in sorted(counts.items())}

    def summary(self) -> dict[str, Any]:
        notes = self.counts["onset"].total()
        return {
            "notes": notes,
            "share_in_last_sixteenth": round(self.in_last_sixteenth / notes, 4) if notes else None,
            "most_at_one_onset": self.most_at_one_onset,
        }


def compare(generated: Distributions, training: Distributions) -> dict[str, Any]:
    """Both sets' histograms, and their total variation distance: 0 if they are alike, and 1 if they share nothing."""
    sets = {"generated": generated, "training": training}
    report: dict[str, Any] = {"distance": {}}
    for kind in KINDS:
        ours = generated.shares(kind)
        theirs = training.shares(kind)
        overlap = sum(min(share, theirs.get(value, 0)) for value, share in ours.items())
        report["distance"][kind] = round(abs(1 - overlap), 4) if ours and theirs else None
    for name, one in sets.items():
        histograms = {kind: {f"{x:g}": round(share, 4) for x, share in one.shares(kind).items()} for kind in KINDS}
        report[name] = {**one.summary(), **histograms}
    return report
