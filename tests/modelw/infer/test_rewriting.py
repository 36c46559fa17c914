"""Rewriting bars of the user's piece: what the model reads, what the file keeps, takes, and the piano roll."""

import random
from collections import Counter
from pathlib import Path

import mido
import pytest

from common.cli.errors import UserError
from common.models.fused_decoder import FusedDecoder
from modelw import trainer
from modelw.compat.checkpoint import Checkpoint
from modelw.data.encoding import SEP
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.labels import Labels
from modelw.data.midi_append import open_to_append
from modelw.data.midi_read import read_midi
from modelw.data.midi_rewrite import Gap, write_rewritten
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.decoding import Request
from modelw.infer.piano_roll import piano_roll
from modelw.infer.prompts import Prompt
from tests.effects import record_inputs
from tests.modelw.infer.test_musician import BAR, PIECE, events, write
from tests.modelw.infer.walks import walk
from tests.modelw.tiny import flags, midi_bytes
from tests.support import losses, reference

ENCODING = Infill()
FOLLOWING = ENCODING.ids["FOLLOWING", None]
# A note a bar, whose pitch is 60 and the bar's number. From bar 2 on it is in 3/4.
STEPS = Song(
    [Note(start, start + 240, 61 + bar, 64, 0) for bar, start in enumerate([0, 1920, 3360, 4800, 6240])],
    metres=[(0, (4, 4)), (1920, (3, 4))],
)


def outline(ids):
    """The bars, metres, gaps and pitches after the header."""
    names = {token: name.strip("<>") for name, token in ENCODING.vocabulary.items()}
    body = [names[token] for token in ids[ids.index(SEP) + 1 :]]
    return " ".join(name.removeprefix("PITCH_") for name in body if not name.startswith(("POS", "PROG", "VEL", "DUR")))


def test_the_new_encoding_keeps_the_old_ids():
    assert ENCODING.meanings[:1324] == Multitrack().meanings and len(ENCODING) == 1333


def test_a_reordered_window_starts_with_its_last_bars_and_counts_down_to_them():
    window = ENCODING.encode(STEPS, Labels())
    assert {outline(ENCODING.reordered(window, 99, random.Random(seed))) for seed in range(8)} == {
        "FOLLOWING BAR METRE_3/4 65 BAR GAP_4 61 BAR GAP_3 METRE_3/4 62 BAR GAP_2 63 BAR GAP_1 64 BAR",
        "FOLLOWING BAR METRE_3/4 64 BAR 65 BAR GAP_3 61 BAR GAP_2 METRE_3/4 62 BAR GAP_1 63 BAR",
    }
    for limit in range(len(window), len(window) + 8):
        assert all(len(ENCODING.reordered(window, limit, random.Random(seed))) <= limit for seed in range(4))


def test_the_model_reads_a_gap_as_it_trained_on_one():
    form = Prompt(continue_from=Path("a.mid"), rewrite="2-3").form(ENCODING, STEPS)
    contexts = []
    walk(ENCODING, Request(Labels(120, "piano"), 0, STEPS, form), window=2048, contexts=contexts)
    assert outline(contexts[0]) == "FOLLOWING BAR METRE_3/4 64 BAR 65 BAR GAP_3 61 BAR GAP_2 METRE_3/4"
    assert outline(contexts[-1]).startswith(outline(contexts[0])) and "BAR GAP_1" in outline(contexts[-1])

    for window in (32, 48):  # where little fits, the following bars stay as long as they can
        contexts = []
        walk(ENCODING, Request(Labels(120, "piano"), 0, STEPS, form), window=window, contexts=contexts)
        assert all(FOLLOWING in context for context in contexts)


def train(songs, folder, *more):
    trainer.main([str(word) for word in (*flags(songs, folder), "--encoding=multitrack-v2", "--n_layers=1", *more)])
    return folder


@pytest.fixture(scope="module")
def infilling(songs, tmp_path_factory):
    return train(songs, tmp_path_factory.mktemp("infilling") / "run", "--max_seq_len=160")


@pytest.mark.parametrize(("share", "fewest", "most"), [(0, 0, 0), (0.5, 4, 12), (1, 16, 16)])
def test_a_share_of_the_training_windows_is_reordered(songs, tmp_path, share, fewest, most):
    sizes = ("--max_steps=1", "--batch_size=1", "--gradient_accumulation_steps=16", "--max_seq_len=512")
    inputs = record_inputs(FusedDecoder, train, songs, tmp_path / "run", *sizes, "--infill_share", share)
    assert fewest <= sum(FOLLOWING in batch["ids"] for batch in inputs.training) <= most
    assert inputs.validation and not any(FOLLOWING in batch["ids"] for batch in inputs.validation)


def test_such_a_run_resumes_exactly_and_records_its_instruments(songs, infilling, tmp_path):
    resumed = train(songs, tmp_path / "run", "--max_seq_len=160", "--resume", infilling / "checkpoint_step3.pt")
    assert losses(resumed) == losses(infilling)[3:]
    programs = Checkpoint(resumed).programs
    assert programs[0] == DRUMS and {33} < set(programs[1:]) <= {0, 24, 33, 40, 80}


@pytest.fixture
def piece(tmp_path):
    (tmp_path / "piece.mid").write_bytes(PIECE)
    return tmp_path / "piece.mid"


def test_a_rewrite_changes_only_the_notes_of_its_bars_and_tracks(infilling, piece, tmp_path, capfd):
    output = write(infilling, tmp_path / "a.mid", "--piece", piece, "--rewrite=2-3", "--tracks=guitar")
    assert events(piece) - events(output) == {(1, 289, b"\x93\x40\x40"): 1, (1, 625, b"\x83\x40\x00"): 1}
    added = events(output) - events(piece)
    assert {(track, data[0]) for track, _, data in added} == {(1, 0x93), (1, 0x83)}
    assert all(BAR <= tick <= 3 * BAR for _, tick, _ in added)
    err = capfd.readouterr().err
    assert "acoustic_guitar_steel: the model never trained on this instrument" in err and "does not see" not in err


@pytest.mark.parametrize("model", ["multitrack-v1", "original"])
def test_an_older_model_rewrites_from_the_left_and_says_so(trained, songs, tmp_path, capfd, model):
    checkpoint = trained if model == "multitrack-v1" else reference("modelw") / "checkpoint"
    source = songs / "sad_001.mid"
    output = write(checkpoint, tmp_path / "a.mid", "--piece", source, "--rewrite=3", "--density=2")
    assert f"{model} does not see what follows bar 3" in capfd.readouterr().err
    changed = (events(source) - events(output)) + (events(output) - events(source))
    assert all(2 * 1920 <= tick <= 3 * 1920 for _, tick, _ in changed)
    new = Counter(note.program for note in read_midi(output).notes if note.start // 1920 == 2)
    assert set(new.values()) == {2} and set(new) == {note.program for note in read_midi(source).notes}


def rewritten(tmp_path, track, new, programs=(0,), form=1):
    """Bar 2 of a piece of three, at 96 ticks a quarter. Returns its notes afterwards."""
    (tmp_path / "piece.mid").write_bytes(midi_bytes(track + "8600 9f3040 10 8f3000", form=form))
    song = read_midi(tmp_path / "piece.mid")
    write_rewritten(open_to_append(tmp_path / "piece.mid"), song, Gap.of(song, 2, 1, programs), new, tmp_path / "a.mid")
    assert mido.MidiFile(tmp_path / "a.mid").type == form
    return sorted(read_midi(tmp_path / "a.mid").notes)[:-1]


def test_a_note_off_that_a_kept_note_shares_stays(tmp_path):
    assert rewritten(tmp_path, "00 903c40 8310 903c41 60 803c00", [], form=0) == [Note(0, 496, 60, 64, 0)]


def test_new_notes_keep_clear_of_one_held_into_the_gap_and_of_an_early_next_bar(tmp_path):
    new = [Note(400, 420, 60, 90, 0), Note(500, 520, 60, 90, 0), Note(700, 768, 62, 90, 0)]
    assert rewritten(tmp_path, "00 903c40 8340 803c00 823f 903e40 10 803e00", new) == [
        Note(0, 448, 60, 64, 0),
        Note(500, 520, 60, 90, 0),
        Note(700, 767, 62, 90, 0),
        Note(767, 783, 62, 64, 0),
    ]


def test_a_new_note_has_its_own_sound_where_the_channel_changes_program(tmp_path):
    track = "00 c028 8300 903c40 10 803c00 10 c049 10 903e40 10 803e00 8100 904040 10 804000"
    assert rewritten(tmp_path, track, [Note(500, 520, 70, 90, 40)], programs=(40,)) == [
        Note(432, 448, 62, 64, 73),
        Note(500, 520, 70, 90, 40),
        Note(576, 592, 64, 64, 73),
    ]


def test_takes_are_the_songs_of_consecutive_seeds(infilling, piece, tmp_path):
    asked = ("--piece", piece, "--rewrite=2", "--density=3")
    write(infilling, tmp_path / "out/a.mid", *asked, "--takes=3")
    takes = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert sorted(takes) == ["a.take1.mid", "a.take2.mid", "a.take3.mid"] and len(set(takes.values())) == 3
    assert takes["a.take3.mid"] == write(infilling, tmp_path / "b.mid", *asked, "--seed=3").read_bytes()
    with pytest.raises(UserError, match="a.take1.mid exists"):
        write(infilling, tmp_path / "out/a.mid", *asked, "--takes=2")


def test_mistakes_are_named_before_anything_is_written(infilling, piece, tmp_path):
    for asked, message in [
        (["--rewrite=2"], "need a MIDI file"),
        (["--piece", piece, "--tracks=flute"], "needs --rewrite"),
        (["--piece", piece, "--rewrite=3-2"], "such as 5-6"),
        (["--piece", piece, "--rewrite=0"], "from 1"),
        (["--piece", piece, "--rewrite=4-5"], "has 4 bars"),
        (["--piece", piece, "--rewrite=2", "--bars=2"], "--bars cannot go with it"),
        (["--piece", piece, "--rewrite=2", "--tracks=bass"], r"has only acoustic_guitar_steel \(25\), flute"),
    ]:
        with pytest.raises(UserError, match=message):
            write(infilling, tmp_path / "out/a.mid", *asked)
    assert not (tmp_path / "out").exists()


def test_the_piano_roll_has_bars_beats_names_and_marks():
    new = Note(1920, 2400, 48, 64, 42)
    song = Song(
        [Note(0, 480, 72, 64, 40), Note(0, 480, 50, 64, 42), new, Note(0, 10, 38, 64, DRUMS)], metres=STEPS.metres
    )
    figure = piano_roll(song, [new])
    pitched, drums = figure.axes
    assert [text.get_text() for text in figure.legends[0].texts] == ["drums", "violin", "cello", "new notes"]
    assert [(label.get_position()[0], label.get_text()) for label in drums.get_xticklabels()] == [
        (0, "1\n4/4"),
        (4, "2\n3/4"),
    ]
    assert [label.get_text() for label in drums.get_yticklabels()] == ["snare"]
    bar_lines, beats, *notes = pitched.collections
    assert [[line[0, 0] for line in lines.get_segments()] for lines in (bar_lines, beats)] == [
        [0, 4, 7],
        [1, 2, 3, 5, 6],
    ]
    drawn = {one.get_label(): one for one in notes if one.get_paths()}
    assert list(drawn) == ["violin", "cello", "cello, new"]
    assert drawn["cello, new"].get_paths()[0].get_extents().bounds == pytest.approx((4, 47.55, 1, 0.9))
    assert tuple(drawn["cello, new"].get_edgecolor()[0]) == (0, 0, 0, 1)
    assert tuple(drawn["violin"].get_facecolor()[0]) != tuple(drawn["cello"].get_facecolor()[0])
