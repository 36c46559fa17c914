"""The labels that a song is conditioned on, their inference from a file's name and notes, and instruments' names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from common.cli.errors import UserError, nearest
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
# General MIDI's instruments by program number from 0, a family of eight to each string.
_BY_FAMILY = (
    "acoustic_grand_piano bright_acoustic_piano electric_grand_piano honky_tonk_piano electric_piano_1 "
    "electric_piano_2 harpsichord clavinet",
    "celesta glockenspiel music_box vibraphone marimba xylophone tubular_bells dulcimer",
    "drawbar_organ percussive_organ rock_organ church_organ reed_organ accordion harmonica tango_accordion",
    "acoustic_guitar_nylon acoustic_guitar_steel electric_guitar_jazz electric_guitar_clean electric_guitar_muted "
    "overdriven_guitar distortion_guitar guitar_harmonics",
    "acoustic_bass electric_bass_finger electric_bass_pick fretless_bass slap_bass_1 slap_bass_2 synth_bass_1 "
    "synth_bass_2",
    "violin viola cello contrabass tremolo_strings pizzicato_strings orchestral_harp timpani",
    "string_ensemble_1 string_ensemble_2 synth_strings_1 synth_strings_2 choir_aahs voice_oohs synth_voice "
    "orchestra_hit",
    "trumpet trombone tuba muted_trumpet french_horn brass_section synth_brass_1 synth_brass_2",
    "soprano_sax alto_sax tenor_sax baritone_sax oboe english_horn bassoon clarinet",
    "piccolo flute recorder pan_flute blown_bottle shakuhachi whistle ocarina",
    "lead_1_square lead_2_sawtooth lead_3_calliope lead_4_chiff lead_5_charang lead_6_voice lead_7_fifths "
    "lead_8_bass_lead",
    "pad_1_new_age pad_2_warm pad_3_polysynth pad_4_choir pad_5_bowed pad_6_metallic pad_7_halo pad_8_sweep",
    "fx_1_rain fx_2_soundtrack fx_3_crystal fx_4_atmosphere fx_5_brightness fx_6_goblins fx_7_echoes fx_8_sci_fi",
    "sitar banjo shamisen koto kalimba bagpipe fiddle shanai",
    "tinkle_bell agogo steel_drums woodblock taiko_drum melodic_tom synth_drum reverse_cymbal",
    "guitar_fret_noise breath_noise seashore bird_tweet telephone_ring helicopter applause gunshot",
)
NAMES = " ".join(_BY_FAMILY).split()
EVERYDAY_NAMES = {"harp": 46, "double_bass": 43, "horn": 60, "sax": 65, "saxophone": 65, "choir": 52, "clavi": 7}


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


def name_of(program: int) -> str:
    return "drums" if program == DRUMS else NAMES[program]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def programs_named(text: str, flag: str) -> frozenset[int]:
    """The program of a name or number, or all those of a family such as `bass`."""
    text = text.strip()
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        if not 0 <= int(text) < len(NAMES):
            raise UserError(f"{flag} {text}: programs count from 0 to 127, so that the violin is 40.")
        return frozenset({int(text)})
    known = {name: {program} for program, name in enumerate(NAMES)}
    known |= {name: {program} for name, program in EVERYDAY_NAMES.items()}
    for name in FAMILIES:
        known[name] = {program for program in range(DRUMS, len(NAMES)) if family(program) == name}
    for name, programs in known.items():
        if _letters(name) == _letters(text):
            return frozenset(programs)
    similar = [name for name in known if _letters(text) and _letters(text) in _letters(name)]
    hint = nearest(text.lower(), similar or known)
    raise UserError(f"{flag}: {text!r} is no General MIDI instrument, family or number.{hint}")
