"""MODEL-W's quality scores of a song, each from 0 to 1. Times are seconds, and bars are 4/4 at the first tempo."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.cli.flags import option
from modelw.data.labels import TONICS
from modelw.data.song import DRUMS, MAX_BARS, Song, Unusable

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
    """Limits for a folder of MIDI files."""

    min_notes: int = option(20, "The fewest notes.", least=0)
    max_notes: int = option(2000, "The most notes.", least=0)
    min_duration_seconds: float = option(5.0, "The shortest song.", least=0)
    acceptance_threshold: float = option(0.75, "The lowest composite score that is accepted.", least=0, most=1)


def _near(x: float, ideal: float) -> float:
    """1 at the ideal, falling linearly to 0 at zero and at twice the ideal."""
    return max(0.0, 1 - abs(x - ideal) / ideal)


def _clip01(x: float) -> float:
    return min(1.0, max(0.0, x))


def _similarity(a: np.ndarray, b: np.ndarray) -> float:
    """Cosine similarity, mapped to 0..1."""
    if not a.any() or not b.any():
        return 0.5
    cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    return (1 + cosine) / 2


class _Notes:
    """A song's notes as arrays, in order of time, with a method for each score."""

    def __init__(self, song: Song) -> None:
        seconds = song.clock()
        notes = sorted(song.notes, key=lambda note: (note.start, note.pitch))
        self.start = np.array([seconds(note.start) for note in notes])
        self.end = np.array([seconds(note.end) for note in notes])
        self.length = self.end - self.start
        self.pitch = np.array([note.pitch for note in notes])
        self.velocity = np.array([note.velocity for note in notes])
        self.drum = np.array([note.program == DRUMS for note in notes])
        self.tempo = song.bpm
        self.bar = 240 / song.bpm  # in seconds
        self.duration = float(self.end.max())
        if self.duration / self.bar > MAX_BARS:
            raise Unusable(f"over the limit of {MAX_BARS:,} bars")

    def failures(self, limits: Limits) -> list[str]:
        """The names of the hard checks that the song fails."""
        repeats = 0  # notes that follow another of their pitch
        overlaps = 0  # those of them that start before it has ended
        for pitch in np.unique(self.pitch):
            next_starts = self.start[self.pitch == pitch][1:]
            ends = self.end[self.pitch == pitch][:-1]
            repeats += len(next_starts)
            overlaps += int(np.count_nonzero(next_starts < ends))
        failed = {
            "too_few_notes": len(self.pitch) < limits.min_notes,
            "too_many_notes": len(self.pitch) > limits.max_notes,
            "too_short": self.duration < limits.min_duration_seconds,
            "low_pitch_diversity": len(np.unique(self.pitch)) < 3,
            "too_many_overlaps": overlaps > 0.15 * repeats,
        }
        return [name for name, fails in failed.items() if fails]

    def key(self) -> tuple[str | None, float]:
        """The scale that holds the largest share of the pitched notes, and that share."""
        pitches = self.pitch[~self.drum]
        if not len(pitches):
            return None, 1.0
        shares = {}
        for tonic, name in enumerate(TONICS):
            for mode, degrees in SCALES.items():
                in_scale = np.isin((pitches - tonic) % 12, degrees)
                shares[f"{name.upper()} {mode}"] = float(in_scale.mean())
        return max(shares.items(), key=lambda item: item[1])

    def rhythm(self) -> float:
        """The closeness of the onsets to a grid of sixteenths."""
        grid = 15 / self.tempo
        error = np.abs(self.start - np.round(self.start / grid) * grid)
        tolerance = min(0.04, 0.35 * grid)
        return 0.7 * np.mean(error <= tolerance) + 0.3 * _clip01(1 - error.mean() / tolerance)

    def expressiveness(self) -> float:
        """Highest where the velocities have a standard deviation of 18."""
        if len(self.velocity) < 2:
            return 0.0
        std = self.velocity.std()
        if std < 3:
            return 0.05
        if std < 8:
            return std / 8
        if std <= 28:
            return _near(std, 18)
        return _clip01(1 - (std - 28) / 40)

    def repetition(self) -> float:
        """Highest where the commonest bar, and the number of different bars, are each 45% of all bars."""
        bars = defaultdict(list)
        for start, pitch, drum in zip(self.start, self.pitch, self.drum):
            bar, offset = divmod(start, self.bar)
            sixteenth = round(offset / (self.bar / 16))
            bars[bar].append((sixteenth, pitch if drum else pitch % 12))
        if len(bars) < 2:
            return 0.5
        patterns = Counter(tuple(sorted(notes)[:64]) for notes in bars.values())
        commonest_share = max(patterns.values()) / len(bars)
        distinct_share = len(patterns) / len(bars)
        return (_near(commonest_share, 0.45) + _near(distinct_share, 0.45)) / 2

    def coherence(self) -> float:
        """The likeness of neighbouring sections of four bars, with some credit for variety over the whole song."""
        count = math.ceil(self.duration / (4 * self.bar))
        if count < 2:
            return 0.5
        section = np.minimum(self.start // (4 * self.bar), count - 1).astype(int)
        sizes = np.bincount(section, minlength=count)

        # A section's features are its notes a bar, and their mean pitch, velocity and length.
        columns = [sizes / 4]
        for values in (self.pitch / 127, self.velocity / 127, self.length / self.bar):
            sums = np.bincount(section, weights=values, minlength=count)
            columns.append(sums / np.maximum(sizes, 1))
        features = np.stack(columns, axis=1)
        similarities = [_similarity(a, b) for a, b in itertools.pairwise(features)]
        variety = features.std(axis=0).mean()
        return 0.65 * float(np.mean(similarities)) + 0.35 * _near(variety, 0.18)

    def role(self, instrument: str) -> float:
        """The fit of the register and the notes' lengths to the instrument."""
        pitch = self.pitch.mean()
        if "drum" in instrument:
            in_kit = np.mean((self.pitch >= 35) & (self.pitch <= 81))  # General MIDI's percussion keys
            short = np.mean(self.length <= 0.35)
            return float(0.6 * in_kit + 0.4 * short)
        if "bass" in instrument:
            return _clip01(1 - (pitch - 55) / 24)
        if "pad" in instrument or "strings" in instrument:
            return float(np.mean(self.length >= 0.35))
        if any(word in instrument for word in ("lead", "guitar", "piano")) and not 55 <= pitch <= 90:
            return _clip01(1 - abs(pitch - 72) / 36)
        return 1.0

    def mood(self, mood: str, minor: bool) -> float:
        """The fit of the tempo, mode, register, loudness and density to the mood."""
        tempo = self.tempo
        pitch = self.pitch.mean()
        velocity = self.velocity.mean()
        density = len(self.pitch) / max(1, self.duration)
        scores = {
            "energetic": _clip01(tempo / 320 + density / 20),
            "calm": _clip01(1 - tempo / 150),
            "dark": (0.65 if minor else 0.0) + 0.35 * _clip01(1 - pitch / 84),
            "bright": pitch / 168 + 0.5 * _clip01(velocity / 110),
            "happy": (0.0 if minor else 0.7) + 0.3 * _clip01(velocity / 110),
            "sad": (0.7 if minor else 0.0) + 0.3 * _clip01(1 - tempo / 160),
            "epic": 0.4 * _clip01(density / 9) + 0.6 * _clip01(velocity / 100),
            "mysterious": (0.5 if minor else 0.0) + 0.5 * _clip01(1 - tempo / 150),
            "aggressive": 0.6 * _clip01(velocity / 115) + 0.4 * _clip01(tempo / 170),
            "playful": 0.5 * _clip01(tempo / 150) + pitch / 180,
        }
        return scores.get(mood, 0.5)


def score(song: Song, prompt: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """All scores of a song, which must have notes. A score is None if the prompt lacks what it would compare with."""
    notes = _Notes(song)
    failures = notes.failures(limits)
    key, adherence = notes.key()

    # How well the song matches each part of the prompt.
    matches = []
    role = None
    if prompt.get("instrument"):
        role = notes.role(str(prompt["instrument"]).lower())
        matches.append(role)
    if prompt.get("tempo"):
        matches.append(_clip01(1 - abs(prompt["tempo"] - notes.tempo) / 20))
    if prompt.get("mood"):
        minor = key is not None and "minor" in key
        matches.append(notes.mood(str(prompt["mood"]).lower(), minor))

    scores = {
        "hard_validity_score": 0.0 if failures else 1.0,
        "key_scale_adherence": adherence,
        "rhythm_grid_accuracy": notes.rhythm(),
        "velocity_expressiveness": notes.expressiveness(),
        "repetition_variation_balance": notes.repetition(),
        "section_coherence": notes.coherence(),
        "track_role_integrity": role,
        "prompt_match_score": sum(matches) / len(matches) if matches else None,
    }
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
