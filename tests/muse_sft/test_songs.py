"""From recordings to rows, and from a model to a wav, with a tiny random Mimi."""

import json
import shutil
import sys

import pytest
import soundfile
import torch

from common.cli.errors import UserError
from common.data.token_files import Origin, read_wave, save_tokens
from common.models.mimi import Mimi
from muse_sft import codes, prepare
from muse_sft.data.music import codes_in
from tests.muse_sft.songs import with_mucodec_codes, write_recording
from tests.tiny_mimi import write_mimi

FRAME = 1920  # samples
BOOKS = 2


def call(command, *flags):
    command.main([str(flag) for flag in flags])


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
    train, val = (
        {int(row["recording"][:-4]) for row in read_rows(tmp_path / name)} for name in ("train.jsonl", "val.jsonl")
    )
    assert train and val
    assert not {(number + 12) % 24 for number in val if number < 24} & train
    assert not {number % 24 for number in val} & {number % 24 for number in train}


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
