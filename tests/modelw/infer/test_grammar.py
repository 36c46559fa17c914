"""Every walk through the grammar is a valid song, and a forbidden token's probability goes where it should."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from common.infer.sampling import Sampling
from modelw.data.encoding import EOS, SEP, Bar, Event
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import FAMILIES, Labels, family
from modelw.data.midi_read import read_midi
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.controls import Controls
from modelw.infer.decoding import Request
from modelw.infer.form import Form, leader, read_band
from modelw.infer.grammar import PASS, Grammar
from modelw.infer.instruments import stand_ins
from modelw.infer.part import Part
from modelw.infer.writer import Context, Writer
from tests.modelw.infer.walks import walk

ENCODING = Multitrack()
both = pytest.mark.parametrize("encoding", [ENCODING, Original()], ids=lambda encoding: encoding.name)


def grammar_after(*tokens, programs=(0,), metre=(4, 4), bars=None, given=(), encoding=ENCODING, **controls):
    form = Form(bars=bars, adds=bool(given), rules=Controls(**controls).rules(None, None))
    parts = {program: Part(encoding, program, form.rules.limits(program)) for program in programs}
    grammar = Grammar(encoding, form, parts, metre, given=given)
    for token in tokens:
        grammar.advance(encoding.ids[token])
    return grammar


def weights(grammar, wishes):
    """The weights above 0 for a model that has these probabilities."""
    encoding = grammar.encoding
    probabilities = np.zeros(len(encoding))
    probabilities[[encoding.ids[token] for token in wishes]] = list(wishes.values())
    found = grammar.weights(probabilities)
    return {encoding.meanings[token]: round(found[token], 6) for token in np.flatnonzero(found > 1e-6)}


def note_at(slot, program=0):
    return [("POS", slot), ("PROGRAM", program), ("PITCH", 60), ("VEL", 20), ("DUR", 6)]


BAR = ("BAR", None)


def test_a_forbidden_way_of_moving_on_gives_no_more_notes():
    wishes = {("POS", 12): 0.6, ("POS", 93): 0.1, BAR: 0.2, ("PITCH", 64): 0.1}
    assert weights(grammar_after(*note_at(84)), wishes) == {("POS", 93): 0.3, BAR: 0.6, ("PITCH", 64): 0.1}
    assert weights(grammar_after(*note_at(90)), wishes) == {("POS", 93): 0.1, BAR: 0.8, ("PITCH", 64): 0.1}


def test_the_same_holds_in_the_original_encoding_where_a_position_may_repeat():
    grammar = grammar_after(("POS", 120), ("PITCH", 60), ("VEL", 20), ("DUR", 1), encoding=Original())
    assert weights(grammar, {("POS", 8): 0.7, ("POS", 120): 0.1, BAR: 0.2}) == {("POS", 120): 0.1, BAR: 0.9}


def test_a_position_past_the_bar_and_an_early_end_become_a_bar_line():
    wishes = {("POS", 72): 0.5, ("EOS", None): 0.2, ("POS", 66): 0.2, ("PITCH", 64): 0.1}
    found = weights(grammar_after(*note_at(60), metre=(3, 4), bars=4), wishes)
    assert found == {BAR: 0.7, ("POS", 66): 0.2, ("PITCH", 64): 0.1}


def test_time_stops_where_a_note_is_due():
    wishes = {("POS", 12): 0.1, ("POS", 72): 0.5, BAR: 0.4}
    assert weights(grammar_after(*note_at(0), density="2-8"), wishes) == {("POS", 12): 0.1, ("POS", 48): 0.9}


def test_a_pitch_moves_by_octaves_into_range_and_a_scale_changes_no_density():
    grammar = grammar_after(*note_at(0), range="C4-B4", scale="C major")
    wishes = {("PITCH", 40): 0.2, ("PITCH", 67): 0.1, ("PITCH", 61): 0.3, ("PITCH", 60): 0.1, ("POS", 24): 0.3}
    assert weights(grammar, wishes) == {("PITCH", 64): 0.4, ("PITCH", 67): 0.2, ("POS", 24): 0.3}


def test_a_duration_that_is_too_long_becomes_the_longest():
    grammar = grammar_after(*note_at(72)[:-1], bars=1)
    assert weights(grammar, {("DUR", 12): 0.25, ("DUR", 96): 0.75}) == {("DUR", 12): 0.25, ("DUR", 24): 0.75}


def test_an_instrument_outside_the_band_gives_way_to_players_who_are_silent_at_this_onset():
    wishes = {("PROGRAM", 80): 0.6, ("PROGRAM", 40): 0.1, ("PITCH", 64): 0.1, ("POS", 24): 0.2}
    found = weights(grammar_after(*note_at(0), programs=(0, 40, 42)), wishes)
    assert found == {("PROGRAM", 40): 0.4, ("PROGRAM", 42): 0.3, ("PITCH", 64): 0.1, ("POS", 24): 0.2}


def test_an_added_note_is_decided_in_training_order_and_pitched_after_the_whole_chord():
    chord = [Event(0, 24, 52, 20, 5), Event(0, 48, 67, 20, 5)]
    grammar = grammar_after(("POS", 0), programs=(33,), given=[Bar((4, 4), 120, chord)])
    assert grammar.bar_ids() == ENCODING.spell(chord[:1])
    wishes = {("PROGRAM", 33): 0.3, ("PROGRAM", 48): 0.5, ("POS", 24): 0.2}
    assert weights(grammar, wishes) == {("PROGRAM", 33): 0.3, ENCODING.meanings[PASS]: 0.7}
    grammar.advance(ENCODING.ids["PROGRAM", 33])
    assert grammar.bar_ids() == [*ENCODING.spell(chord), ENCODING.ids["PROGRAM", 33]]


def test_the_repetition_penalty_changes_which_drum_comes_and_not_whether_one_does():
    kick, snare = ENCODING.ids["DRUM", 36], ENCODING.ids["DRUM", 38]
    logits = torch.full((len(ENCODING),), -50.0)
    logits[[kick, snare, ENCODING.bar]] = float(np.log(4))
    writer = Writer(grammar_after(), Context([]), 64, Sampling(repetition_penalty=2), random.Random(0))
    writer.seen[0, [kick, ENCODING.bar]] = True
    assert writer._probabilities(logits)[[kick, snare, ENCODING.bar]] == pytest.approx([2 / 9, 4 / 9, 1 / 3])


@both
@pytest.mark.parametrize("mode", ["lead", "solo"])
def test_every_walk_is_a_valid_song(encoding, mode):
    for seed, instrument in enumerate(FAMILIES):
        request = Request(Labels(100, instrument), seed)
        piece = walk(encoding, request, instruments=mode, max_length=70, min_length=70)
        song = encoding.decode(piece.ids)
        assert song.notes == piece.notes and song.notes and song.bpm == encoding.bpm(encoding.tempo_id(100))
        assert len(piece.ids) <= 70 and piece.ids.count(EOS) == 1
        assert [note.start for note in song.notes] == sorted(note.start for note in song.notes)
        assert len({(note.start, note.pitch, note.program) for note in song.notes}) == len(song.notes)
        families = [family(note.program) for note in song.notes]
        assert set(families[: 1 if mode == "lead" else None]) == {instrument}
        assert families.count(instrument) >= sum(name not in (instrument, "drums") for name in families)


@both
def test_the_grammar_allows_real_songs(encoding, songs):
    for path in sorted(songs.iterdir())[:2]:
        song = read_midi(path)
        song.notes = [note for note in song.notes if note.program != 33]  # the original would merge bass and kick
        ids = encoding.encode(song, Labels())
        programs = {note.program for note in song.notes} if encoding is ENCODING else {0}
        grammar = grammar_after(programs=programs, encoding=encoding, range="any")
        for token in ids[ids.index(SEP) + 2 :]:
            assert grammar.weights(np.ones(len(encoding)) / len(encoding))[token], encoding.meanings[token]
            grammar.advance(token)
        assert grammar.done and grammar.notes == len(song.notes)


@pytest.mark.parametrize("mode", ["lead", "solo", "free"])
@pytest.mark.parametrize("band", ["violin,cello,drums", "drums", "flute", "drums,bass,piano", "guitar,guitar"])
def test_every_walk_keeps_to_the_band_the_bars_and_the_metre(band, mode):
    players = read_band(band)
    form = Form(players, all_play=True, bars=4, metre=(3, 8))
    for seed in range(3):
        piece = walk(ENCODING, Request(Labels(100, leader(players)), seed, form=form), instruments=mode)
        song = ENCODING.decode(piece.ids)
        programs = {note.program for note in song.notes}
        playing = [player for player in players if mode != "solo" or family(min(player)) == leader(players)]
        assert len(programs) == len(playing) and all(programs & player for player in playing)
        for program in programs:  # nobody rests for two bars
            own = [note for note in song.notes if note.program == program]
            assert all(any(n.start < 720 * (bar + 2) and n.end > 720 * bar for n in own) for bar in range(3))
        assert [bar.metre for bar in ENCODING.bars(song)] == [(3, 8)] * 4
        assert max(note.end for note in song.notes) <= 4 * 720


def test_a_stand_in_is_of_the_family_or_of_a_like_range():
    trained = [DRUMS, 30, 33, 81, 45, 44]
    assert stand_ins({40, 42, 58, 30, DRUMS}, trained) == {40: 45, 42: 44, 58: 33}
    assert stand_ins({40}, None) == stand_ins({40, 30}, [30]) == {}


def test_the_model_reads_and_writes_a_stand_in_and_the_song_has_the_named_instrument():
    piece = Song([Note(0, 480, 72, 64, 73)])
    request = Request(Labels(120, "strings"), 0, piece, Form(read_band("violin"), all_play=True, bars=2))
    contexts = []
    result = walk(ENCODING, request, contexts=contexts, programs=[33, 30, 80])
    read = {ENCODING.meanings[token] for context in contexts for token in context}
    assert {value for kind, value in read if kind == "PROGRAM"} == {30, 80}
    assert {note.program for note in result.notes} == {40} and all(55 <= note.pitch <= 96 for note in result.notes)
    assert ENCODING.decode(result.ids).notes == [Note(0, 480, 72, 66, 73), *result.notes]


def test_a_family_is_played_by_a_program_that_the_model_knows_and_a_piano_is_a_piano():
    form = Form(read_band("piano,bass,organ"), all_play=True, bars=1)
    request = Request(Labels(120, "piano"), 0, form=form)
    assert {note.program for note in walk(ENCODING, request, programs=[4, 38, 22]).notes} == {0, 38, 16}
    alone = walk(ENCODING, replace(request, form=Form(bars=1)), instruments="solo")
    assert {note.program for note in alone.notes} == {0}
