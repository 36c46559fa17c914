"""MODEL-W's quality scores of a song, each from 0 to 1. Times are seconds, and bars are 4/4 at the first tempo."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.config import option
from modelw.labels import TONICS
from modelw.song import DRUMS, MAX_BARS, Song, Unusable

WEIGHTS = {
    "hard_validity_score": 0.10,
    "key_scale_adherence": 0.14,
    "rhythm_grid_accuracy": 0.14,
    "velocity_expressiveness": 0.10,
    "repetition_variation_balance": 0.12,
    "section_coherence": 0.10,
    "track_role_integrity": 0.08,
    "prompt_match_score": 0.22,
}
SCALES = {"major": (0, 2, 4, 5, 7, 9, 11), "minor": (0, 2, 3, 5, 7, 8, 10)}


@dataclass(frozen=True)
class Limits:
    """What a scored file must have."""

    min_notes: int = option(20, "The fewest notes.", least=0)
    max_notes: int = option(2000, "The most notes.", least=0)
    min_duration_seconds: float = option(5.0, "The shortest song.", least=0)
    acceptance_threshold: float = option(0.75, "The lowest composite score that is accepted.", least=0, most=1)


def _near(x: float, ideal: float) -> float:
    return max(0.0, 1 - abs(x - ideal) / ideal)


def _unit(x: float) -> float:
    return min(1.0, max(0.0, x))


class _Notes:
    """A song's notes as columns, in order of time."""

    def __init__(self, song: Song) -> None:
        seconds, notes = song.clock(), sorted(song.notes, key=lambda note: (note.start, note.pitch))
        self.start, self.end = (np.array([seconds(note[edge]) for note in notes]) for edge in (0, 1))
        self.pitch, self.velocity, program = np.array([note[2:] for note in notes]).T
        self.drum, self.length = program == DRUMS, self.end - self.start
        self.tempo, self.bar, self.duration = song.bpm, 240 / song.bpm, float(self.end.max())
        if self.duration / self.bar > MAX_BARS:
            raise Unusable(f"over the limit of {MAX_BARS:,} bars")

    def failures(self, limits: Limits) -> list[str]:
        overlaps = [
            later < end
            for pitch in np.unique(self.pitch)
            for end, later in zip(self.end[self.pitch == pitch], self.start[self.pitch == pitch][1:])
        ]
        failed = {
            "too_few_notes": len(self.pitch) < limits.min_notes,
            "too_many_notes": len(self.pitch) > limits.max_notes,
            "too_short": self.duration < limits.min_duration_seconds,
            "low_pitch_diversity": len(np.unique(self.pitch)) < 3,
            "too_many_overlaps": sum(overlaps) > 0.15 * len(overlaps),
        }
        return [name for name, fails in failed.items() if fails]

    def key(self) -> tuple[str | None, float]:
        if not len(pitches := self.pitch[~self.drum]):
            return None, 1.0
        shares = {
            f"{name.upper()} {mode}": float(np.isin((pitches - tonic) % 12, degrees).mean())
            for tonic, name in enumerate(TONICS)
            for mode, degrees in SCALES.items()
        }
        return max(shares.items(), key=lambda item: item[1])

    def rhythm(self) -> float:
        grid = 15 / self.tempo
        off, tolerance = np.abs(self.start - np.round(self.start / grid) * grid), min(0.04, 0.35 * grid)
        return 0.7 * np.mean(off <= tolerance) + 0.3 * _unit(1 - off.mean() / tolerance)

    def expressiveness(self) -> float:
        if len(self.velocity) < 2:
            return 0.0
        if (spread := self.velocity.std()) < 8:
            return 0.05 if spread < 3 else spread / 8
        return _near(spread, 18) if spread <= 28 else _unit(1 - (spread - 28) / 40)

    def repetition(self) -> float:
        bars = defaultdict(list)
        for start, pitch, drum in zip(self.start, self.pitch, self.drum):
            bar, within = divmod(start, self.bar)
            bars[bar].append((round(within / (self.bar / 16)), pitch if drum else pitch % 12))
        if len(bars) < 2:
            return 0.5
        kinds = Counter(tuple(sorted(notes)[:64]) for notes in bars.values())
        return (_near(max(kinds.values()) / len(bars), 0.45) + _near(len(kinds) / len(bars), 0.45)) / 2

    def coherence(self) -> float:
        if (count := math.ceil(self.duration / (4 * self.bar))) < 2:
            return 0.5
        window = np.minimum(self.start // (4 * self.bar), count - 1).astype(int)
        sizes = np.bincount(window, minlength=count)
        columns = (self.pitch / 127, self.velocity / 127, self.length / self.bar)
        means = [np.bincount(window, column, count) / np.maximum(sizes, 1) for column in columns]
        features = np.stack([sizes / 4, *means], 1)
        likeness = [
            (1 + a @ b / (np.linalg.norm(a) * np.linalg.norm(b))) / 2 if a.any() and b.any() else 0.5
            for a, b in itertools.pairwise(features)
        ]
        return 0.65 * float(np.mean(likeness)) + 0.35 * _near(features.std(0).mean(), 0.18)

    def role(self, instrument: str) -> float:
        pitch = self.pitch.mean()
        if "drum" in instrument:
            return float(0.6 * np.mean((self.pitch >= 35) & (self.pitch <= 81)) + 0.4 * np.mean(self.length <= 0.35))
        if "bass" in instrument:
            return _unit(1 - (pitch - 55) / 24)
        if "pad" in instrument or "strings" in instrument:
            return float(np.mean(self.length >= 0.35))
        if any(word in instrument for word in ("lead", "guitar", "piano")) and not 55 <= pitch <= 90:
            return _unit(1 - abs(pitch - 72) / 36)
        return 1.0

    def mood(self, mood: str, minor: bool) -> float:
        tempo, pitch, velocity = self.tempo, self.pitch.mean(), self.velocity.mean()
        density = len(self.pitch) / max(1, self.duration)
        return {
            "energetic": _unit(tempo / 320 + density / 20),
            "calm": _unit(1 - tempo / 150),
            "dark": 0.65 * minor + 0.35 * _unit(1 - pitch / 84),
            "bright": pitch / 168 + 0.5 * _unit(velocity / 110),
            "happy": 0.7 * (not minor) + 0.3 * _unit(velocity / 110),
            "sad": 0.7 * minor + 0.3 * _unit(1 - tempo / 160),
            "epic": 0.4 * _unit(density / 9) + 0.6 * _unit(velocity / 100),
            "mysterious": 0.5 * minor + 0.5 * _unit(1 - tempo / 150),
            "aggressive": 0.6 * _unit(velocity / 115) + 0.4 * _unit(tempo / 170),
            "playful": 0.5 * _unit(tempo / 150) + pitch / 180,
        }.get(mood, 0.5)


def score(song: Song, prompt: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """The record of a song that has notes. A score that needs a part of the prompt is None without it."""
    notes = _Notes(song)
    failures, (key, adherence) = notes.failures(limits), notes.key()
    role = notes.role(str(prompt["instrument"]).lower()) if prompt.get("instrument") else None
    matches = [] if role is None else [role]
    if prompt.get("tempo"):
        matches.append(_unit(1 - abs(prompt["tempo"] - notes.tempo) / 20))
    if prompt.get("mood"):
        matches.append(notes.mood(str(prompt["mood"]).lower(), "minor" in (key or "")))
    values = [float(not failures), adherence, notes.rhythm(), notes.expressiveness(), notes.repetition()]
    scores = dict(zip(WEIGHTS, [*values, notes.coherence(), role, sum(matches) / len(matches) if matches else None]))
    present = {name: value for name, value in scores.items() if value is not None}
    composite = float(np.average(list(present.values()), weights=[WEIGHTS[name] for name in present]))
    return {
        "note_count": len(song.notes),
        "duration_seconds": round(notes.duration, 3),
        "estimated_tempo": round(notes.tempo, 2),
        "estimated_key": key,
        **{name: None if value is None else round(float(value), 4) for name, value in scores.items()},
        "composite_score": round(composite, 4),
        "accepted": composite >= limits.acceptance_threshold and not failures,
        "hard_failures": failures,
    }
