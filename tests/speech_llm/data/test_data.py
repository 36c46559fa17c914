import json
import random
import shutil
import sys
import types
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from common.cli.errors import UserError
from common.data import audio
from common.data.sampler import steps_from
from scripts.demos import speech_llm_data
from speech_llm import prepare
from speech_llm.compat.config import PRESETS, read_config
from speech_llm.data.mels import reference_mels
from speech_llm.data.sampler import BucketSampler, load_micro_batch
from speech_llm.data.sources import recording
from speech_llm.recipe import lr_schedule
from tests.speech_llm.helpers import corpus_of, flags
from tests.support import losses, run, shared

HPARAMS = read_config("tiny").hparams


def edited(tmp_path, *changes):
    text = (PRESETS / "config.yaml").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "edited.yaml").write_text(text)
    return read_config(str(tmp_path / "edited.yaml"))


def test_a_config_is_data(tmp_path):
    more = f"a: {{b: [3, 2500]}}\nflow: !apply:os.mkdir ['{tmp_path}/made']\nhift: !ref <nowhere>\ntrain_conf:"
    hparams = edited(tmp_path, ("train_conf:", more), ("5000", "!ref <a[b][1]> * 2 + <a[b][0]>"), ("1986", "7")).hparams
    assert (hparams.batching.max_frames_in_batch, hparams.train.lr, hparams.train.seed) == (5003, 5e-5, 7)
    assert not (tmp_path / "made").exists() and read_config("config_hf").hparams.lm.mix_ratio == (3, 10)


def test_a_stock_config_has_stocks_schedule_and_frames(tmp_path):
    stock = (("    use_speaker_encoder: True\n", ""), ("individual_file_opener", "parquet_opener"))
    constant, warm = edited(tmp_path, *stock).hparams, edited(tmp_path, *stock, ("constantlr", "warmuplr")).hparams
    assert (lr_schedule(constant)(0), constant.frames_per_token) == (5e-5, 2)
    assert [lr_schedule(warm)(done) for done in (0, 499, 1999)] == pytest.approx([1e-7, 5e-5, 2.5e-5])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sample_rate: 24000", "sample_rate: !ref <sample_rate>", "circle"),
        ("5000", "!ref <sample_rat>", "Did you mean sample_rate"),
        ("5000", "!ref 9 ** 9 ** 9", "cannot be calculated"),
        ("5000", "!include:other.yaml", "is not read"),
        ("llm.Qwen2LM", "llm.CosyVoice3LM", "CosyVoice3LM"),
        ("processor.sort", "processor.sorted", "Did you mean sort"),
        ("lsm_weight", "lsm_wieght", r"yaml:\d+: unknown key lsm_wieght"),
        ("[5, 15]", "[5]", "2 values"),
    ],
)
def test_config_faults(old, new, message, tmp_path):
    with pytest.raises(UserError, match=message):
        edited(tmp_path, (old, new))


@pytest.mark.parametrize("rate", [16000, 22050, 24000, 44100])
def test_a_crop_is_a_slice_of_the_whole(rate, tmp_path):
    speech_llm_data.write_hum(tmp_path / "a.flac", "low", 0.51, 0, rate)
    rng = random.Random(rate)
    with audio.opened(tmp_path / "a.flac") as sound:
        whole = audio.read(sound, 24000)
        for start in (0, len(whole) - 999, *rng.sample(range(len(whole) - 999), 5)):
            torch.testing.assert_close(audio.read(sound, 24000, start, 999), whole[start : start + 999])
        mels = reference_mels(sound, replace(HPARAMS.crop, num_crops=20), HPARAMS.mel, rng)
    assert {10, 11, 12, 13, 14, 15} >= {mel.shape[1] for mel in mels} > {mels[0].shape[1]}


def test_all_kinds_of_source_give_the_same_batch(data, tmp_path, monkeypatch):
    clips = [recording(str(path)) for path in sorted((data / "corpus").glob("*.wav"))]
    (tmp_path / "a.txt").write_bytes(("\ufeff# clips\r\n\r\n" + "".join(f"{c.wav} \r\n" for c in clips)).encode())
    (tmp_path / "a.json").write_text(json.dumps({"data": [clip._asdict() for clip in clips]}))
    columns = {
        "audio_data": [(data / clip.wav).read_bytes() for clip in clips],
        "text": [(data / clip.text_path).read_text() for clip in clips],
        "speech_token": [torch.load(clip.token_path).tolist() for clip in clips],
    }
    pq.write_table(pa.table(columns), tmp_path / "parquet_000000000.tar")
    monkeypatch.setenv("HOME", str(tmp_path))
    found = []
    for source in (data / "corpus", "~/a.txt", "~/a.json", "~/parquet_000000000.tar"):
        (tmp_path / "data.list").write_text(f"{source}\n\n", encoding="utf-8")
        corpus = corpus_of(tmp_path / "data.list", data / "qwen", tmp_path / "cache")
        inputs = load_micro_batch(corpus, HPARAMS, (0, range(23))).inputs
        found.append((corpus.fingerprint, *(inputs[name].tolist() for name in ("order", "targets", "mels"))))
    assert found == [found[0]] * 4


def test_skips_are_counted_and_the_index_follows_changes(data, tmp_path, monkeypatch):
    folder = shutil.copytree(data / "corpus", tmp_path / "my.wav files")
    stems = [path.with_suffix("") for path in sorted(folder.glob("*.wav"))]
    assert len(corpus_of(folder, data / "qwen", tmp_path / "cache")) == 23
    with monkeypatch.context() as patch:
        patch.setattr(audio, "opened", None)
        assert len(corpus_of(folder, data / "qwen", tmp_path / "cache")) == 23
    stems[0].with_suffix(".wav").write_bytes(b"not audio")
    stems[1].with_suffix(".txt").unlink()
    stems[2].with_suffix(".txt").write_bytes("é".encode("latin-1"))
    stems[3].with_suffix(".txt").write_text("a" * 201)
    torch.save([1, 64], f"{stems[4]}_fsq.pt")
    torch.save(torch.rand(5), f"{stems[5]}_fsq.pt")
    speech_llm_data.write_hum(stems[6].with_suffix(".wav"), "low", 0.1, 0)
    speech_llm_data.write_hum(stems[7].with_suffix(".wav"), "low", 1, 0, 8000)
    soundfile.write(stems[8].with_suffix(".wav"), np.full(24000, np.nan), 24000, "FLOAT")
    (tmp_path / "data.list").write_text(f"{folder}\n{stems[9]}.wav\n")
    corpus = corpus_of(tmp_path / "data.list", data / "qwen", tmp_path / "cache")
    assert len(corpus) == 14 and {reason: rows.tolist() for reason, rows in corpus.skipped.items()} == {
        "unreadable audio": [0, 8],
        "no transcript": [1],
        "a transcript in another encoding": [2],
        "more than 200 text tokens": [3],
        "a speech token not below speech_token_size (64)": [4],
        "unreadable speech tokens": [5],
        "shorter than 0.2 s": [6],
        "sampled below 16000 Hz": [7],
        "listed again": [23],
    }


@pytest.mark.parametrize(("text", "message"), [("", "no usable"), ("absent", "list:1: absent"), ("a.list", "circle")])
def test_list_faults(text, message, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.list").write_text(text)
    with pytest.raises(UserError, match=message):
        corpus_of("a.list", data / "qwen", tmp_path / "cache").report("a.list")


def test_an_empty_source_among_others_is_named(data, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.list").write_text(f"{data / 'corpus'}\n{tmp_path / 'empty'}\n", encoding="utf-8")
    assert len(corpus_of(tmp_path / "a.list", data / "qwen", tmp_path / "cache")) == 23
    assert f"a.list:2: {tmp_path / 'empty'} holds no recordings" in capsys.readouterr().err


class Lengths(list):
    lengths = property(np.array)


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_holds_each_utterance_once_within_the_limit(seed):
    rng = random.Random(seed)
    corpus = Lengths([400, *(rng.randint(5, 60) for _ in range(rng.randint(50, 300)))])
    orders = []
    for per_step in (1, 3):
        sampler, epochs = BucketSampler(corpus, HPARAMS, per_step), [[], [], []]
        for _, draw in zip(range(sampler.steps_left(0)), steps_from(sampler, 0)):
            epochs[draw.epoch] += [numbers for _, numbers in draw.micro_batches]
        assert draw.ends_epoch and sampler.steps_left(draw.position) == 0 and epochs[0] != epochs[1]
        for batches in epochs:
            assert sorted(sum(batches, [])) == list(range(len(corpus)))
            assert all(batch == [0] or 3 * corpus.lengths[batch].max() * len(batch) <= 1000 for batch in batches)
        orders.append(epochs)
    assert orders[0] == orders[1]


@pytest.fixture
def s3(monkeypatch):
    """A stand-in for s3tokenizer, whose tokens count upwards at 25 a second."""

    class Model(torch.nn.Module):
        def quantize(self, mels, lengths):
            return torch.arange(mels.shape[2] // 4).repeat(len(mels), 1).int() % 64, lengths // 4

    def padding(mels):
        padded = torch.nn.utils.rnn.pad_sequence([mel.T for mel in mels], batch_first=True).transpose(1, 2)
        return padded, torch.tensor([mel.shape[1] for mel in mels])

    parts = {"load_model": lambda name: Model(), "log_mel_spectrogram": lambda x: torch.zeros(128, len(x) // 160)}
    monkeypatch.setitem(sys.modules, "s3tokenizer", types.SimpleNamespace(padding=padding, **parts))


def prepared(source, folder, *more):
    prepare.main(["--data", str(source), "--output_dir", str(folder), "--config", "tiny", "--overwrite", *more])
    return json.loads((folder / "report.json").read_text())


def test_prepare_makes_only_missing_tokens_and_splits(data, tmp_path, s3, monkeypatch):
    folder = shutil.copytree(data / "corpus", tmp_path / "corpus")
    count = len(torch.load(missing := folder / "low_00000_fsq.pt"))
    missing.unlink()
    assert prepared(folder, tmp_path / "out")["problems"] == {"no speech tokens": 1}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="pip install"):
        patch.setitem(sys.modules, "s3tokenizer", None)
        prepared(folder, tmp_path / "out", "--make_tokens")
    report = prepared(folder, tmp_path / "out", "--make_tokens", "--cv_share", "0.2")
    assert (report["usable"], report["speakers"], report["not_25_tokens_a_second"]) == (23, 2, 0)
    assert torch.load(missing).tolist() == list(range(count))
    assert torch.load(folder / "high_00001_fsq.pt").tolist() == speech_llm_data.tokens_of(
        speech_llm_data.sentences(2)[1], "high"
    )
    train, cv = ((tmp_path / "out" / name).read_text().splitlines() for name in ("train.list", "cv.list"))
    assert 1 <= len(cv) <= 9 and len({*train, *cv}) == len(train) + len(cv) == 23


def test_real_recordings(data, tmp_path, s3):
    folder = tmp_path / "clips"
    folder.mkdir()
    for path in shared("data", "speech", "clips").iterdir():
        shutil.copyfile(path, folder / path.name)
    with pytest.raises(UserError, match="Skipped 33: no speech tokens"):
        prepared(folder, tmp_path)
    report = prepared(folder, tmp_path, "--make_tokens", "--cv_share", "0.1")
    assert (report["usable"], report["speakers"], round(report["hours"] * 3600)) == (33, 3, 87)
    lists = ("--train_data", tmp_path / "train.list", "--cv_data", tmp_path / "cv.list", "--max_frames_in_batch", 600)
    run("speech_llm.train", *flags(data, tmp_path / "run"), *lists, "--save_per_step", 0)
    print(found := losses(tmp_path / "run"), losses(tmp_path / "run", "val_loss"))
    assert found[-1] < found[0] - 1


def test_an_index_that_was_cut_short_is_made_again(data, tmp_path):
    whole = corpus_of(data / "corpus", data / "qwen", tmp_path).fingerprint
    [index] = tmp_path.glob("*.arrow")
    index.write_bytes(index.read_bytes()[:100])
    (tmp_path / ".partial-of-a-killed-run").touch()
    assert corpus_of(data / "corpus", data / "qwen", tmp_path).fingerprint == whole
    assert not list(tmp_path.glob(".partial-*"))
