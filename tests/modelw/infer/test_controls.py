"""Ranges, polyphony, density, scales and chords hold for every note, whatever the model wishes."""

from collections import Counter
from pathlib import Path

import pytest

from common.cli.errors import UserError
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.controls import Controls
from modelw.infer.decoding import Request
from modelw.infer.harmony import read_chord, read_pitch, read_scale
from modelw.infer.part import spread
from modelw.infer.prompts import Prompt
from tests.modelw.infer.walks import sounding, walk

ENCODING = Multitrack()
CHORDS = [{9, 0, 4}, {5, 9, 0}, {0, 4, 7}, {7, 11, 2}]
PIECE = Song([Note(480 * beat, 480 * beat + 400, 60 + beat % 5, 64, one) for beat in range(24) for one in (24, 73)])
FILE = Path("piece.mid")


def new_notes(prompt, controls, seed, encoding=ENCODING, piece=PIECE, **how):
    piece = piece if prompt.continue_from else None
    request = Request(prompt.over(Labels(120, "guitar")), seed, piece, prompt.form(encoding, piece, controls))
    return walk(encoding, request, **how).notes


def test_names():
    assert [read_pitch(text) for text in ("C4", "a0", "F#3", "Bb2", "C-1", "Cb4", "61")] == [60, 21, 54, 46, 0, 59, 61]
    assert read_scale("D dorian") == read_scale("Am") == read_scale("c_major") == {0, 2, 4, 5, 7, 9, 11}
    assert read_scale("blues", "a_minor") == read_scale("A Blues") == {9, 0, 2, 3, 4, 7}
    assert read_scale("Bb harmonic-minor") == {10, 0, 1, 3, 5, 6, 9}
    chords = [read_chord(text) for text in ("F#m7", "Bb", "bm", "CM7", "C/B", "Bm7b5")]
    assert chords == [{6, 9, 1, 4}, {10, 2, 5}, {11, 2, 6}, {0, 4, 7, 11}, {0, 4, 7, 11}, {11, 2, 5, 9}]


def test_notes_fall_due_on_beats():
    assert spread(2, (4, 4), 96) == (0, 48)
    assert spread(2, (3, 4), 72) == (0, 24)
    assert spread(2, (6, 8), 72) == (0, 36)
    assert spread(5, (4, 4), 96) == (0, 12, 36, 48, 72)


@pytest.mark.parametrize(
    ("encoding", "prompt", "programs", "bars"),
    [
        (ENCODING, Prompt(band="24,33,drums", bars=4, metre="4/4"), {24, 33, DRUMS}, range(4)),
        (ENCODING, Prompt(continue_from=FILE, band="24,73", bars=2, metre="4/4"), {24, 73}, range(6, 8)),
        (ENCODING, Prompt(continue_from=FILE, add_track="33,0", from_bar=4), {0, 33}, range(3, 6)),
        (ENCODING, Prompt(continue_from=FILE, rewrite="2-4", tracks="guitar"), {24}, range(1, 4)),
        (Original(), Prompt(bars=3), {24}, range(3)),
        (Original(), Prompt(continue_from=FILE, rewrite="2-3", tracks="24,73"), {24, 73}, range(1, 3)),
    ],
    ids=["band", "continued", "added", "rewritten", "original", "original rewritten"],
)
@pytest.mark.parametrize(("polyphony", "least", "most"), [(1, 5, 5), (3, 2, 9)])
def test_every_note_meets_every_control(encoding, prompt, programs, bars, polyphony, least, most):
    controls = Controls("G2-E4", str(polyphony), f"{least}-{most}", chords="Am F C G")
    for seed in range(3):
        notes = new_notes(prompt, controls, seed, encoding)
        assert {note.program for note in notes} == programs
        for program in programs:
            own = [note for note in notes if note.program == program]
            by_bar = Counter(note.start // 1920 for note in own)
            assert sorted(by_bar) == list(bars) and all(least <= count <= most for count in by_bar.values())
            assert max(sounding(own, note.start) for note in own) <= polyphony
        for note in notes:
            if note.program != DRUMS:
                bar = note.start // 1920
                assert 43 <= note.pitch <= 64 and note.pitch % 12 in CHORDS[(bar - bars[0]) % 4]
                assert note.start < note.end <= 1920 * (bar + 1)


def test_a_density_holds_for_each_instrument_that_the_model_brings_in_and_in_a_last_bar():
    for seed in range(4):
        notes = new_notes(Prompt(metre="4/4"), Controls(density="3"), seed, max_length=250, min_length=250)
        counts = Counter((note.program, note.start // 1920) for note in notes)
        assert set(counts.values()) == {3}


def test_half_of_the_notes_are_kept_for_the_second_half_of_a_bar():
    for seed in range(4):
        notes = new_notes(Prompt(band="piano", bars=2, metre="4/4"), Controls(density="0-6"), seed)
        assert max(Counter(note.start // 1920 for note in notes if note.start % 1920 < 960).values()) <= 3


def test_the_defaults_are_each_instruments_own_and_a_name_beats_a_plain_value():
    notes = []
    for seed in range(4):
        notes += new_notes(Prompt(band="violin,33,drums", bars=2), Controls(), seed)
        bass = new_notes(Prompt(band="33", bars=2), Controls(), seed)
        assert max(sounding(bass, note.start) for note in bass) == 1
    for program, lowest, highest in [(40, 55, 96), (33, 28, 55), (DRUMS, 35, 81)]:
        assert all(lowest <= note.pitch <= highest for note in notes if note.program == program)
    rules = Controls(range="33=30-40,bass=20-50,any", max_polyphony="bass=2,4").rules(None, None)
    assert [rules.limits(one)[:2] for one in (33, 34, 0)] == [(range(30, 41), 2), (range(20, 51), 2), (range(128), 4)]
    assert rules.limits(DRUMS).pitches == range(35, 82)
    played = [Note(0, 480, pitch, 64, 73) for pitch in (50, 55, 59)]
    assert Controls().rules(None, None).limits(73, played)[:2] == (range(50, 97), 3)


@pytest.mark.parametrize(
    ("controls", "classes"),
    [
        (Controls(), {9, 11, 0, 2, 4, 5, 7}),
        (Controls(scale="off"), set(range(12))),
        (Controls(scale="minor_pentatonic"), {9, 0, 2, 4, 7}),
        (Controls(chords="E7"), {4, 8, 11, 2}),
        (Controls(chords="E7", scale="A minor"), {4, 11, 2}),
    ],
)
def test_a_key_implies_its_scale_unless_that_is_set_or_there_are_chords(controls, classes):
    dense = Controls(density="32", scale=controls.scale, chords=controls.chords)
    notes = new_notes(Prompt(band="piano", bars=3, metre="4/4", key="A minor"), dense, 0)
    assert {note.pitch % 12 for note in notes} == classes


def test_two_chords_share_a_bar():
    notes = new_notes(Prompt(band="piano", bars=1, metre="4/4"), Controls(density="16", chords="C, F#"), 0)
    assert {note.pitch % 12 for note in notes if note.start < 960} == {0, 4, 7}
    assert {note.pitch % 12 for note in notes if note.end > 960} == {6, 10, 1}


def test_each_added_part_plays_throughout():
    for seed in range(4):
        notes = new_notes(Prompt(continue_from=FILE, add_track="33,drums"), Controls(), seed)
        counts = Counter((note.program, note.start // 1920) for note in notes)
        assert all(counts[program, bar] >= 2 for program in (33, DRUMS) for bar in range(6))


def test_a_note_that_is_held_into_a_gap_counts_towards_the_polyphony():
    piece = Song([Note(0, 2880, 72, 64, 73), Note(3000, 3100, 74, 64, 73), Note(3840, 3900, 76, 64, 73)])
    for seed in range(4):
        notes = new_notes(Prompt(continue_from=FILE, rewrite="2", tracks="flute"), Controls(), seed, piece=piece)
        assert min(note.start for note in notes) == 2880 and max(note.end for note in notes) <= 3840


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"range": "C5-C4"}, "from low to high"),
        ({"range": "60-128"}, "within 0-127"),
        ({"range": "flute=60-70"}, "no new note is for flute"),
        ({"range": "basss=30-40"}, "Did you mean bass"),
        ({"range": "C#4-D4", "chords": "D C"}, "leaves violin no pitch"),
        ({"max_polyphony": "0"}, "from 1 to 32"),
        ({"density": "0"}, "the most must be 1 or more"),
        ({"density": "8-4"}, "such as 8 or 4-12"),
        ({"density": "33"}, "may be up to 32"),
        ({"scale": "H major"}, "a tonic and one of"),
        ({"scale": "dorian"}, "needs a tonic"),
        ({"chords": "Am Fmaj77"}, "is no chord.*Fmaj7"),
        ({"chords": " "}, "needs 1 to 4 chords a bar"),
        ({"chords": "C F#5", "scale": "C major"}, "bar 2 has no note in --scale"),
    ],
)
def test_mistakes(flags, message):
    with pytest.raises(UserError, match=message):
        Prompt(band="violin").form(ENCODING, None, Controls(**flags))
