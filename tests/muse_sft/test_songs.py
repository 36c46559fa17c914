"""From recordings to rows, and from a model to a wav, with a tiny random Mimi."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import soundfile
import torch

from common.cli.errors import UserError
from common.data.token_files import Origin, read_wave, save_tokens
from common.infer.sampling import Sampler, Sampling
from common.models.mimi import Mimi
from common.models.model_folder import open_model
from muse_sft import add_tokens, codes, generate, merge, prepare, train
from muse_sft.data.codec_record import CodecRecord, record_of_model
from muse_sft.data.lyrics import read_lyrics
from muse_sft.data.music import codes_in, section_faults, section_requests
from muse_sft.infer.prompts import Prompter
from muse_sft.infer.singing import SectionForm
from scripts.demos.muse_sft_data import write_stock_model
from tests.muse_sft.helpers import MODEL, call
from tests.muse_sft.songs import with_mucodec_codes, write_recording
from tests.support import ROOT
from tests.tiny_mimi import write_mimi

FRAME = 1920  # samples
BOOKS = 2


def read_rows(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def replies(row):
    return [codes_in(message["content"]) for message in row["messages"][1::2]]


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    return write_mimi(tmp_path_factory.mktemp("mimi"))


@pytest.fixture(scope="module")
def codec(mimi):
    return Mimi(str(mimi), BOOKS, torch.device("cpu"))


def preparing(folder, mimi):
    places = ("--data", folder / "songs", "--output_dir", folder / "rows")
    return (*places, "--codec_model", mimi, "--codebooks", BOOKS, "--style", "pop", "--overwrite")


@pytest.fixture(scope="module")
def prepared(mimi, tmp_path_factory):
    folder = tmp_path_factory.mktemp("songs")
    for number in range(4):
        write_recording(folder / f"songs/{number}.wav", 0.8, number, f"[00:00.20][Verse]{number}\n[00:00.56][Outro]")
    call(prepare, *preparing(folder, mimi))
    return folder


def test_a_section_has_the_frames_of_its_times(prepared, codec):
    rows = read_rows(prepared / "rows/train.jsonl", prepared / "rows/val.jsonl")
    assert len(rows) == 4 and len(list(prepared.glob("songs/*"))) == 8
    for row in rows:
        tokens = codec.encode([read_wave(str(prepared / "songs" / row["recording"]), codec)])[0].tolist()
        assert replies(row) == [tokens[: 2 * BOOKS], tokens[2 * BOOKS : 7 * BOOKS], tokens[7 * BOOKS :]]
        assert row["audio_codec"]["checksum"] == codec.checksum and row["audio_codec"]["codes_per_second"] == 25


def test_prepare_encodes_only_what_is_new_and_names_what_it_skips(mimi, tmp_path, capfd):
    for number in range(4):
        write_recording(tmp_path / f"songs/{number}.wav", 0.5, number)
    call(prepare, *preparing(tmp_path, mimi))
    write_recording(tmp_path / "songs/1.wav", 0.5, 11)
    (tmp_path / "songs/2.lrc").write_text("[00:09.00]late")
    capfd.readouterr()
    call(prepare, *preparing(tmp_path, mimi))
    out, err = capfd.readouterr()
    assert "Made 1 token files" in err and "lasts 0.56 s, but its [Verse 1] starts at 9 s" in err
    assert json.loads(out)["skipped"] == 1 and json.loads(out)["hours"] == pytest.approx(3 * 0.56 / 3600)


def test_takes_and_copies_of_a_song_stay_on_one_side(tmp_path):
    flags = with_mucodec_codes(tmp_path, 24)
    for number in range(12):
        (tmp_path / f"songs/{number + 12}.lrc").write_text(f"[00:00.40]Word, {number}!")  # a second take
        for suffix in (".wav", ".pt"):
            shutil.copy(tmp_path / f"songs/{number}{suffix}", tmp_path / f"songs/{number + 24}{suffix}")
        (tmp_path / f"songs/{number + 24}.lrc").write_text(f"[00:00.40]other words {number}")
    call(prepare, *flags, tmp_path, "--val_share", 0.3)
    trained, val = (
        {int(row["recording"][:-4]) for row in read_rows(tmp_path / name)} for name in ("train.jsonl", "val.jsonl")
    )
    assert trained and val
    assert not {(number + 12) % 24 for number in val if number < 24} & trained
    assert not {number % 24 for number in val} & {number % 24 for number in trained}


def test_mucodecs_codes_are_cut_at_25_a_second(tmp_path):
    call(prepare, *with_mucodec_codes(tmp_path, 1), tmp_path, "--phonemes=true")
    [row] = read_rows(tmp_path / "train.jsonl")
    assert replies(row) == [list(range(5)), list(range(5, 25))]
    assert row["messages"][2]["content"] == "[Verse][desc:][lyrics:\nword 0][phoneme:\nW ER D sp Z IH R OW sp]"


def test_codes_writes_a_rows_sound_and_knows_its_seconds(prepared, codec, tmp_path, capfd):
    rows = prepared / "rows/val.jsonl"
    call(codes, "--input_path", rows, "--output_dir", tmp_path, "--format", "wav")
    assert json.loads(capfd.readouterr().out.splitlines()[0])["seconds"] == 0.8
    expected = codec.decode(sum(replies(read_rows(rows)[0]), [])).clamp(-1, 1)
    wave = torch.from_numpy(soundfile.read(tmp_path / "val_000000.wav", dtype="float32")[0])
    torch.testing.assert_close(wave, expected, atol=2**-14, rtol=0)

    call(prepare, *with_mucodec_codes(tmp_path), tmp_path)
    with pytest.raises(UserError, match="scripts/mucodec_wavs.py"):
        call(codes, "--input_path", tmp_path / "train.jsonl", "--output_dir", tmp_path, "--format", "wav")


def training(model, rows, output):
    flags = ("--max_steps", 1, "--gradient_accumulation_steps", 1, "--report_to", "none", "--dataloader_num_workers", 0)
    return ("--model", model, "--dataset", rows, "--output_dir", output, *flags)


@pytest.fixture(scope="module")
def singer(prepared):
    """A run of one step, whose model is still all but random."""
    write_stock_model(prepared / "stock")
    call(add_tokens, "--model", prepared / "stock", "--output_dir", prepared / "music", "--codebook_size", 2048 * BOOKS)
    call(train, *training(prepared / "music", prepared / "rows/train.jsonl", prepared / "run"))
    return prepared / "run"


def test_a_model_records_its_codec_and_refuses_another(prepared, singer, mimi, codec, tmp_path):
    record = CodecRecord("mimi", BOOKS, str(mimi), codec.checksum, phonemes=False)
    assert record_of_model(open_model(str(singer))) == record
    rows = prepared / "rows/train.jsonl"
    call(train, *training(prepared / "music", rows, tmp_path / "lora"), "--train_type", "lora")
    call(merge, "--adapters", tmp_path / "lora", "--output_dir", tmp_path / "merged")
    assert record_of_model(open_model(str(tmp_path / "merged"))) == record

    call(prepare, *with_mucodec_codes(tmp_path), tmp_path)
    with pytest.raises(UserError, match="has the codes of mucodec.*those of mimi2"):
        call(train, *training(singer, tmp_path / "train.jsonl", tmp_path / "other"), "--dry_run")
    with pytest.raises(UserError, match="add_tokens --codebook_size 4096"):
        call(train, *training(prepared / "stock", rows, tmp_path / "other"), "--dry_run")


def test_lyrics_become_a_wav_of_well_formed_sections(singer, codec, tmp_path, capfd):
    (tmp_path / "a.txt").write_text("[Verse]\nla la\n[Outro]\n")
    song = ("--model", singer, "--lyrics", tmp_path / "a.txt", "--style", "pop", "--max_new_tokens", 12)
    call(generate, *song, "--output", tmp_path / "a.pt")
    capfd.readouterr()
    call(generate, *song, "--output", tmp_path / "a.wav")
    out, err = capfd.readouterr()
    tokens = torch.load(tmp_path / "a.pt")[0, 0].tolist()
    assert tokens and [token // 2048 for token in tokens] == [0, 1] * (len(tokens) // 2)
    wave = torch.from_numpy(soundfile.read(tmp_path / "a.wav", dtype="float32")[0])
    torch.testing.assert_close(wave, codec.decode(tokens).clamp(-1, 1), atol=2**-14, rtol=0)
    assert json.loads(out)["seconds"] == len(wave) / 24000 and "was closed at --max_new_tokens" in err

    # The same requests in a file give the same song.
    requests = section_requests("pop", read_lyrics(tmp_path / "a.txt"), False, "a")
    messages = [{"role": role, "content": text} for text in requests for role in ("user", "assistant")]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    places = ("--input_path", tmp_path / "a.jsonl", "--output_dir", tmp_path, "--log_path", tmp_path / "a.log")
    call(generate, "--model", singer, *places, "--max_new_tokens", 12)
    [row] = read_rows(tmp_path / "generate_multi_run.jsonl")
    assert sum(replies(row), []) == tokens
    assert not any(section_faults(message["content"]) for message in row["messages"][1::2])
    with pytest.raises(UserError, match="--well_formed was True"):
        call(generate, "--model", singer, *places, "--max_new_tokens", 12, "--well_formed", "false")

    for flags, message in [
        ((*song, "--output", tmp_path / "a.wav"), "add --overwrite"),
        ((*song, "--output", tmp_path / "a.mp3"), "must end in .wav"),
        ((*song, "--output", tmp_path / "b.wav", "--prompt", "a"), "--prompt does not go with --lyrics"),
        ((*song, "--output", tmp_path / "b.wav", "--model", MODEL, "--phonemes=false"), "scripts/mucodec_wavs.py"),
        (("--model", singer, *places, "--style", "pop"), "--style needs --lyrics"),
    ]:
        with pytest.raises(UserError, match=message):
            call(generate, *flags)


@pytest.mark.parametrize("ending", ["[EOA]", "<|im_end|>"])
def test_the_form_leaves_the_model_its_chance_to_end(singer, ending):
    """A model that ends at each token with a chance of a fifth, in either way, gets the expected length."""
    model = open_model(str(singer))
    form = SectionForm(Prompter.of(model), record_of_model(model))
    token = model.tokenizer().token_to_id
    rows = 400
    logits = torch.full((rows, form.vocab_size), -50.0)
    logits[:, [token("[SOA]"), token("<AUDIO_0>"), token("<AUDIO_2048>")]] = torch.tensor(0.8).log()
    logits[:, token(ending)] = torch.tensor(0.2).log()
    sampler = Sampler(Sampling(top_k=4), rows, form.stop_ids, form.automaton(), torch.device("cpu"))
    steps = [sampler(torch.arange(rows), logits, torch.rand(rows, 1), None) for _ in range(30)]
    frames = []
    for ids in torch.stack(steps, 1).tolist():
        reply = form.reply(list(itertools.takewhile(lambda one: one not in form.stop_ids, ids)))
        assert not section_faults(reply)
        frames.append(len(codes_in(reply)) / BOOKS)
    assert sum(frames) / rows == pytest.approx(0.8**2 / (1 - 0.8**2), abs=0.35)  # 1.8; 4 if masked inside a frame


@pytest.mark.slow
def test_the_demos_songs_have_the_style_that_was_asked_for(tmp_path):
    env = {**os.environ, "PYTHON": sys.executable, "QUINTET_NO_VENV": "1"}
    out = subprocess.check_output(["bash", ROOT / "scripts/demo.sh", "muse_sft", tmp_path], env=env, text=True)
    [result] = [json.loads(line) for line in out.splitlines() if '"loud_chorus"' in line]
    assert result["style"] >= 0.8 and list(tmp_path.glob("*/song.wav"))


MUCODEC = """
import os, torch
class MuCodec:
    def __init__(self, model_path, layer_num, load_main_model=True, device="cuda:0"):
        assert os.path.exists("muq_dev/muq.pt") and model_path.endswith("ckpt/mucodec.pt") and layer_num == 7
    def code2sound(self, codes, prompt=None, duration=40.96, guidance_scale=1.5, num_steps=20):
        return torch.full((2, 1920 * codes.shape[2]), num_steps / 100)
"""


def test_the_mucodec_script_against_a_stand_in(tmp_path, monkeypatch, capfd):
    from scripts import mucodec_wavs

    def refusal():
        with pytest.raises(SystemExit):
            mucodec_wavs.main()
        monkeypatch.chdir(tmp_path)
        return capfd.readouterr().err

    call(prepare, *with_mucodec_codes(tmp_path, 1), tmp_path)
    call(codes, "--input_path", tmp_path / "train.jsonl", "--output_dir", tmp_path / "codes")
    (tmp_path / "MuCodec").mkdir()
    (tmp_path / "MuCodec/generate.py").write_text(MUCODEC)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", "--mucodec=MuCodec", "--codes=codes", "--output_dir=wavs"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "lacks ckpt/mucodec.pt, muq_dev/muq.pt" in refusal()
    for name in mucodec_wavs.WEIGHTS:
        (tmp_path / "MuCodec" / name).parent.mkdir()
        (tmp_path / "MuCodec" / name).touch()
    mucodec_wavs.main()
    del sys.modules["generate"]
    wave, rate = soundfile.read(tmp_path / "wavs/train_000000.wav")
    assert (wave.shape, rate, wave.max()) == ((48000, 2), 48000, 0.5)
    monkeypatch.chdir(tmp_path)
    assert "add --overwrite" in refusal()
    save_tokens(tmp_path / "codes/a.pt", torch.zeros(1, 1, 8).long(), Origin("", "", "mimi8"))
    assert "holds the codes of mimi8" in refusal()
