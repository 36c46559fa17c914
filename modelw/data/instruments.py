"""General MIDI's instruments by name."""

from __future__ import annotations

import re

from common.cli.errors import UserError, nearest
from modelw.data.labels import FAMILIES, family
from modelw.data.song import DRUMS

# By program number from 0, a family of eight to each string.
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
