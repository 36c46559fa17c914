"""Batched sampling, and the commands that write and score songs."""

import json
import re
import shutil

import mido
import pytest
import torch
from PIL import Image

from common.cli.errors import UserError
from common.models.fused_decoder import FusedDecoder
from modelw.compat.checkpoint import Checkpoint, decoder_config
from modelw.data.encoding import EOS
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels, family
from modelw.data.midi_read import read_midi
from modelw.data.song import DRUMS, Note, Song
from modelw.data.tokenizer import read_tokenizer, write_tokenizer
from modelw.infer.decoding import Composer, Request
from modelw.infer.form import Form
from modelw.infer.prompts import Decoding, Prompt
from modelw.infer.quality import Limits, score
from modelw.infer.writer import Writer
from modelw.settings import Shape
from tests.modelw.infer.walks import walk
from tests.support import reference, run

both = pytest.mark.parametrize("encoding", [Multitrack(), Original()], ids=lambda encoding: encoding.name)
LOOSE = ["--max_length", "120", "--min_notes", "3", "--min_pitches", "1", "--min_bars", "1", "--seed", "1"]


def composer(encoding, window=256, **how):
    model = FusedDecoder(decoder_config(Shape(32, 2, 2, 64, init_std=0.2), len(encoding))).eval()
    return Composer(model, encoding, window, Decoding(**how))


@both
def test_a_song_does_not_depend_on_its_batch(encoding):
    opening = Song([Note(0, 480, 60, 64, 0), Note(2000, 2400, 64, 64, 0)])
    requests = [Request(Labels(90, "bass"), 1), Request(Labels(140, "piano", "sad", "pop"), 2, opening)]
    sampler = composer(encoding, max_length=60)
    assert sampler.compose(requests) == [sampler.compose([request])[0] for request in requests]


def assert_logits_of_whole_passes(sampler, request, logits):
    """Replays the `logits` that the engine gave, to learn what the model was to read before each."""
    given, contexts = list(logits), []
    walk(sampler.encoding, request, iter(given).__next__, sampler.window, contexts, **vars(sampler.decoding))
    for context, row in zip(contexts, given, strict=True):
        torch.testing.assert_close(row, sampler.model(torch.tensor([context]))[0, -1], atol=1e-4, rtol=0)


@both
def test_the_cache_gives_the_logits_of_a_whole_pass_past_the_window_too(encoding, monkeypatch):
    sampler = composer(encoding, window=48, max_length=150, min_length=150)
    choose, logits = Writer.choose, []
    monkeypatch.setattr(Writer, "choose", lambda writer, row: choose(writer, logits.append(row.clone()) or row))
    request = Request(Labels(120, "piano"), 0)
    [piece] = sampler.compose([request])
    assert 120 < len(piece.ids) <= 150 and piece.ids.count(EOS) == 1
    assert_logits_of_whole_passes(sampler, request, logits)


def test_so_it_does_where_the_pieces_notes_are_put_in(monkeypatch):
    sampler = composer(Infill(), window=64)
    choose, logits = Writer.choose, []
    monkeypatch.setattr(Writer, "choose", lambda writer, row: choose(writer, logits.append(row.clone()) or row))
    song = Song([Note(480 * beat, 480 * beat + 480, 60, 64, one) for beat in range(16) for one in (0, 33, 48)])
    form = Form((frozenset({33}),), all_play=True, bars=2, from_bar=2, rewrites=True)
    request = Request(Labels(120, "piano"), 0, song, form)
    sampler.compose([request])
    assert_logits_of_whole_passes(sampler, request, logits)


def test_generate_then_score(trained, tmp_path):
    for _ in range(2):
        run("modelw.generate", trained, "--output_dir", tmp_path, "--num_samples=3", "--batch_size=2", *LOOSE)
    metadata = json.loads((tmp_path / "metadata.json").read_text())
    assert [entry["id"] for entry in metadata["samples"]] == list(range(6)) and metadata["stats"]["passed_quality"] == 3
    assert len({path.read_bytes() for path in (tmp_path / "midi").iterdir()}) == 6
    for entry in metadata["samples"]:
        name, prompt = f"gen_{entry['id']:08}", entry["prompt"]
        saved = json.loads((tmp_path / "tokens" / f"{name}.json").read_text())
        assert (len(saved["tokens"]), saved["prompt"]) == (entry["length"], prompt)
        messages = list(mido.MidiFile(tmp_path / "midi" / f"{name}.mid"))
        assert next(m.tempo for m in messages if m.type == "set_tempo") == mido.bpm2tempo(prompt["tempo"])
        assert prompt["instrument"] in [family(m.program) for m in messages if m.type == "program_change"]

    (tmp_path / "midi" / "broken.mid").write_text("x")
    shutil.rmtree(tmp_path / "tokens")
    typed = re.sub(r'"tempo": (\d+)', r'"tempo": "\1"', json.dumps(metadata))
    (tmp_path / "metadata.json").write_text(typed, encoding="utf-8-sig")
    report = json.loads(run("modelw.evaluate", tmp_path / "midi", "--min-notes", "1", cwd=tmp_path).out)
    assert report == json.loads((tmp_path / "midi_quality_results.json").read_text())
    assert (report["summary"]["valid_files"], report["files"][0]["error"]) == (6, "parse_error")
    assert [record["prompt"] for record in report["files"][1:]] == [entry["prompt"] for entry in metadata["samples"]]


def test_a_model_that_never_passes_is_given_up(trained, tmp_path):
    flags = ["--model_path", trained, "--output_dir", tmp_path, "--num_samples=1", "--max_length=32"]
    assert "0 of 10 songs are kept" in run("modelw.generate", *flags, status=1).err


def test_api_continues_a_song_and_draws_it(trained, songs, tmp_path):
    flags = [
        "--continue_from",
        songs / "sad_001.mid",
        "--output",
        tmp_path / "a.mid",
        "--max_length=40",
        "--piano_roll",
    ]
    run("modelw.api", trained / "best_model.pt", *flags, "--seed=0")
    given, longer = read_midi(songs / "sad_001.mid"), read_midi(tmp_path / "a.mid")
    kept = [note for note in longer.notes if note.start < 6 * 1920]
    assert sorted(note[:3] for note in kept) == sorted(note[:3] for note in given.notes)
    assert len(longer.notes) > len(kept) and longer.bpm == given.bpm
    with Image.open(tmp_path / "a.png") as image:
        assert len(image.getcolors(2**24)) > 3


def test_api_with_the_originals_checkpoint(tmp_path):
    flags = ["--instrument", "guitar", "--max_length=100", "--device=cpu", "--tempo=120", "--seed=0"]
    assert "becomes 117.42" in run("modelw.api", reference("modelw") / "checkpoint", *flags, cwd=tmp_path).err
    assert {note.program for note in read_midi(tmp_path / "output.mid").notes} == {24}


def test_mistakes(tmp_path):
    with pytest.raises(UserError, match="Did you mean guitar"):
        Prompt(instrument="gitar")
    torch.save({"weights": 1}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="not a modelw checkpoint"):
        Checkpoint(tmp_path / "a.pt")
    write_tokenizer(Original(), tmp_path)
    for config, words in [
        ({"velocity_bins": 16}, "only 32 is implemented"),
        ({"use_key_condition": False}, "vocab.json: <ROLE_DRUMS> is 107"),
        ({"encoding": "multitrack-v9"}, "does not know"),
    ]:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        with pytest.raises(UserError, match=words):
            read_tokenizer(tmp_path)


def test_scores_of_a_drum_loop_without_a_prompt():
    record = score(Song([Note(480 * n, 480 * n + 960, 36, 64, DRUMS) for n in range(8)]), {}, Limits())
    assert record["hard_failures"] == ["too_few_notes", "too_short", "low_pitch_diversity", "too_many_overlaps"]
    assert (record["prompt_match_score"], record["accepted"]) == (None, False)
    weighted = 0.14 * 1 + 0.14 * 1 + 0.10 * 0.05 + 0.12 * (1 - 0.05 / 0.45) / 2 + 0.10 * 0.5
    assert record["composite_score"] == pytest.approx(weighted / 0.70, abs=1e-4)
