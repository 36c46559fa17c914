"""The labels that a song is conditioned on, and how they are inferred from a file's name and notes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from modelw.data.song import DRUMS, Note

TONICS = ("c", "c#", "d", "d#", "e", "f", "f#", "g", "g#", "a", "a#", "b")
_WORDS = {
    "instrument": "piano chromatic organ guitar bass strings ensemble brass reed pipe synth_lead synth_pad synth_fx "
    "ethnic percussive sfx drums",
    "mood": "happy sad energetic calm dark bright aggressive peaceful mysterious romantic epic playful melancholic "
    "triumphant tense dreamy",
    "style": "trap reggaeton house techno edm hiphop lofi ambient pop rnb drill cinematic",
    "key": " ".join(f"{tonic}_{mode}" for tonic in TONICS for mode in ("major", "minor")),
    "role": "drums bass lead pad fx chords melody",
    "section": "intro verse chorus bridge drop breakdown outro",
}
CHOICES = {kind: tuple(words.split()) for kind, words in _WORDS.items()}  # in the order of the header and of the ids
FAMILIES = CHOICES["instrument"]  # General MIDI's groups of eight programs, then drums
MOOD_HINTS = {
    "happy": "happy joy bright cheerful fun",
    "sad": "sad melancholy sorrow grief cry",
    "energetic": "energetic fast upbeat dance party",
    "calm": "calm peaceful relax gentle soft",
    "dark": "dark evil sinister ominous doom",
    "epic": "epic grand heroic battle war",
    "romantic": "love romantic heart passion",
    "mysterious": "mystery mysterious secret enigma",
}
HINT_ENDINGS = ("", "s", "ful", "fully", "ness", "ing", "ed", "ly", "er", "est")
WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also within CamelCase
# Krumhansl and Kessler's (1982) weights of the twelve degrees, in major and in minor.
KEY_PROFILES = (
    (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88),
    (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17),
)


@dataclass(frozen=True)
class Labels:
    """The tempo in BPM; the rest are words of CHOICES."""

    tempo: float | None = None
    instrument: str | None = None
    mood: str | None = None
    style: str | None = None
    key: str | None = None
    role: str | None = None
    section: str | None = None


def _key_label(text: str) -> str | None:
    match = re.fullmatch(r"([a-g])([#b]?)[\s_-]*(major|maj|minor|min|m|)", text)
    if not match:
        return None
    letter, accidental, mode = match.groups()
    semitone = TONICS.index(letter) + {"#": 1, "b": -1, "": 0}[accidental]
    tonic = TONICS[semitone % 12]
    return f"{tonic}_minor" if mode in ("minor", "min", "m") else f"{tonic}_major"


def label(kind: str, text: str) -> str | None:
    """The choice that `text` spells, as in "Hip-Hop", "Bb minor", "F#m" or the section "verse_A"; else None."""
    text = text.strip().lower().replace("♯", "#").replace("♭", "b")
    if kind == "key":
        return _key_label(text)
    words = re.findall("[a-z]+", text.replace("&", "n"))
    if kind == "section":
        words = words[:1]
    letters = "".join(words)
    for choice in CHOICES[kind]:
        if choice.replace("_", "") == letters:
            return choice
    return None


def family(program: int) -> str:
    """The instrument label of a General MIDI program."""
    return "drums" if program == DRUMS else FAMILIES[program // 8]


def first_program(instrument: str) -> int:
    return DRUMS if instrument == "drums" else 8 * FAMILIES.index(instrument)


def most_played(programs: Iterable[int]) -> str | None:
    """The pitched family with the most notes; drums only when they play alone."""
    counts = Counter(map(family, programs))
    if not counts:
        return None
    pitched = [name for name in counts if name != "drums"]
    return max(pitched, key=lambda name: counts[name], default="drums")


def mood_of(name: str) -> str | None:
    """The first mood with a hint among the words of the file's name, as it is or with a usual ending."""
    words = {word.lower() for word in WORD.findall(PurePath(name).stem)}
    for mood, hints in MOOD_HINTS.items():
        if any(hint + ending in words for hint in hints.split() for ending in HINT_ENDINGS):
            return mood
    return None


def mood_by_substring(name: str) -> str | None:
    """MODEL-W's rule: the first mood with a hint anywhere in the file's name, so that a funeral is fun."""
    stem = PurePath(name).stem.lower()
    for mood, hints in MOOD_HINTS.items():
        if any(hint in stem for hint in hints.split()):
            return mood
    return None


def style_of(name: str) -> str | None:
    """The style that a folder, or a whole word of the path, names. The innermost counts."""
    for part in reversed(PurePath(name).with_suffix("").parts):
        for text in (part, *re.findall("[A-Za-z]+", part)):
            style = label("style", text)
            if style:
                return style
    return None


def key_of(notes: Sequence[Note]) -> str | None:
    """The key whose profile correlates best with the pitched notes. Key signatures are too often left at C major."""
    pitch_classes = [note.pitch % 12 for note in notes if note.program != DRUMS]
    counts = np.bincount(pitch_classes or [0], minlength=12)
    if np.count_nonzero(counts) < 3:
        return None
    profiles = np.array([np.roll(profile, tonic) for tonic in range(12) for profile in KEY_PROFILES])
    centred = profiles - profiles.mean(axis=1, keepdims=True)
    correlations = centred @ counts / profiles.std(axis=1)  # up to a factor that all keys share
    return CHOICES["key"][int(correlations.round(6).argmax())]
