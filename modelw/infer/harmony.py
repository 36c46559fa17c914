"""Reads the names of pitches, scales and chords. Scales and chords are sets of pitch classes, with C as 0."""

from __future__ import annotations

import re

from common.cli.errors import UserError, nearest
from modelw.data.labels import TONICS

PitchClasses = frozenset[int]

CHROMATIC: PitchClasses = frozenset(range(12))
# Semitones above the tonic, or above the root.
SCALES = {
    "major": (0, 2, 4, 5, 7, 9, 11),
    "minor": (0, 2, 3, 5, 7, 8, 10),
    "harmonic_minor": (0, 2, 3, 5, 7, 8, 11),
    "melodic_minor": (0, 2, 3, 5, 7, 9, 11),
    "dorian": (0, 2, 3, 5, 7, 9, 10),
    "phrygian": (0, 1, 3, 5, 7, 8, 10),
    "lydian": (0, 2, 4, 6, 7, 9, 11),
    "mixolydian": (0, 2, 4, 5, 7, 9, 10),
    "locrian": (0, 1, 3, 5, 6, 8, 10),
    "major_pentatonic": (0, 2, 4, 7, 9),
    "minor_pentatonic": (0, 3, 5, 7, 10),
    "blues": (0, 3, 5, 6, 7, 10),
    "whole_tone": (0, 2, 4, 6, 8, 10),
}
SCALE_ALIASES = {
    **dict.fromkeys(("", "maj", "ionian"), "major"),
    **dict.fromkeys(("m", "min", "aeolian", "natural_minor"), "minor"),
    "pentatonic": "major_pentatonic",
}
CHORDS = {
    "": (0, 4, 7),
    "m": (0, 3, 7),
    "5": (0, 7),
    "6": (0, 4, 7, 9),
    "m6": (0, 3, 7, 9),
    "7": (0, 4, 7, 10),
    "maj7": (0, 4, 7, 11),
    "m7": (0, 3, 7, 10),
    "mmaj7": (0, 3, 7, 11),
    "9": (0, 2, 4, 7, 10),
    "maj9": (0, 2, 4, 7, 11),
    "m9": (0, 2, 3, 7, 10),
    "add9": (0, 2, 4, 7),
    "dim": (0, 3, 6),
    "dim7": (0, 3, 6, 9),
    "m7b5": (0, 3, 6, 10),
    "aug": (0, 4, 8),
    "sus2": (0, 2, 7),
    "sus4": (0, 5, 7),
    "7sus4": (0, 5, 7, 10),
}
CHORD_ALIASES = {"maj": "", "M": "", "min": "m", "-": "m", "M7": "maj7", "min7": "m7", "+": "aug", "sus": "sus4"}
NO_CHORD = ("N.C.", "NC")
NOTE = "[A-Ga-g][#b♯♭]?"
PITCH = f"{NOTE}(?:-1|[0-9])|[0-9]{{1,3}}"


def _semitones(note: str) -> int:
    """Above the C of the note's octave, so that Cb is -1."""
    return TONICS.index(note[0].lower()) + {"": 0, "#": 1, "♯": 1, "b": -1, "♭": -1}[note[1:]]


def read_pitch(text: str) -> int:
    """A text that matches PITCH: a MIDI number, or a name such as F#3. Middle C is C4, and 60."""
    match = re.fullmatch(f"({NOTE})(.+)", text)
    return 12 * (int(match[2]) + 1) + _semitones(match[1]) if match else int(text)


def _scale_name(text: str) -> str:
    name = re.sub(r"[\s_-]+", "_", text.lower()).strip("_")
    return SCALE_ALIASES.get(name, name)


def read_scale(text: str, key: str | None = None) -> PitchClasses:
    """A scale such as "D dorian". One without a tonic takes that of `key`, a label such as "f#_minor"."""
    text = text.strip()
    if text.lower() in ("off", "none", "chromatic"):
        return CHROMATIC
    if text and _scale_name(text) in SCALES:
        if not key:
            raise UserError(f"--scale {text} needs a tonic, as in 'D {text}', or a --key.")
        text = f"{key.partition('_')[0]} {text}"
    match = re.fullmatch(f"({NOTE})(.*)", text)
    if not match or _scale_name(match[2]) not in SCALES:
        raise UserError(f"--scale {text} must be off, or a tonic and one of {', '.join(SCALES)}.")
    return frozenset((_semitones(match[1]) + step) % 12 for step in SCALES[_scale_name(match[2])])


def read_chord(text: str) -> PitchClasses:
    """A chord such as F#m7. The bass note of one such as C/B is one more of its notes."""
    if text.upper() in NO_CHORD:
        return CHROMATIC
    match = re.fullmatch(f"({NOTE})([^/]*)(?:/({NOTE}))?", text)
    if not match:
        raise UserError(f"--chords: {text!r} is no chord. Write them as in 'Am F C G7'.")
    root, quality, bass = match.groups()
    quality = CHORD_ALIASES.get(quality, quality)
    if quality not in CHORDS:
        raise UserError(f"--chords: {text!r} is no chord.{nearest(text, [root + known for known in CHORDS])}")
    notes = [_semitones(root) + step for step in CHORDS[quality]]
    if bass:
        notes.append(_semitones(bass))
    return frozenset(note % 12 for note in notes)
