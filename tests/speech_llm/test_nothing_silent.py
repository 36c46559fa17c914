"""Recordings and transcripts as people save them, other tokenizers, nonsense values, and our own advice."""

import io
import json
import os
import re
import shutil
import subprocess
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from common.cli.errors import Halt, UserError
from common.data import audio
from speech_llm import export, generate, prepare, train
from speech_llm.compat.config import PRESETS, read_config
from speech_llm.data import cache
from speech_llm.data.sampler import BucketSampler
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import read_tokenizer
from speech_llm.infer.loading import find_setup
from speech_llm.models.s3 import _load_s3
from tests.speech_llm.helpers import corpus_of, flags
from tests.support import ROOT, losses

NOISE = 0.3 * np.random.default_rng(0).uniform(-1, 1, 48000)
FADING = np.concatenate([NOISE[:24000], np.zeros(24000)])


def encoded(wave, file_format, rate=24000, **options):
    file = io.BytesIO()
    soundfile.write(file, wave, rate, format=file_format, **options)
    return file.getvalue()


def is_whole(data):
    with audio.opened("clip", data) as sound:
        return audio.is_whole(sound)


@pytest.mark.parametrize("file_format", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "OGG", "MP3"])
def test_a_cut_file_is_not_whole(file_format):
    data = encoded(np.tile(NOISE, 2), file_format)
    assert is_whole(data)
    assert not is_whole(data[: len(data) * 3 // 4])


def test_a_wav_from_a_pipe_is_whole():
    data = encoded(NOISE, "WAV")
    assert is_whole(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])


@pytest.mark.parametrize("rate", [22050, 44100])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize("wave", [FADING, FADING[::-1], np.stack([FADING, NOISE], 1)], ids=["loud", "quiet", "stereo"])
def test_an_mp3_without_a_length_header_is_used_whole(wave, mode, rate):
    data = encoded(wave, "MP3", rate, bitrate_mode=mode, compression_level=0.5)
    bare = data[data.index(data[:2], 4) :]
    for variant in (bare, b"ID3\3\0\0\0\0\1\0" + bytes(128) + bare + b"TAG" + bytes(125)):
        with audio.opened("clip", variant) as sound:
            assert audio.is_whole(sound)
            assert len(wave) <= sound.frames <= len(wave) + 3 * 1152
    assert not is_whole(bare[:-10])


def test_transcripts_and_lists_as_people_save_them(data, tmp_path):
    clean = corpus_of(data / "corpus", data / "qwen", tmp_path / "cache").fingerprint
    folder = shutil.copytree(data / "corpus", tmp_path / "corpus")
    texts = sorted(folder.glob("*.txt"))
    for path, suffix in zip(texts, [".TXT", ".normalized.txt", ".lab", ".wav.txt"]):
        path.rename(path.with_suffix(suffix))
    texts[-1].write_text(f"\ufeff\r\n\ufeff{texts[-1].read_text()}")
    (tmp_path / "a.list").write_text("".join(f"{folder}\\{path.name}\r\n" for path in sorted(folder.glob("*.wav"))))
    for source in (folder, tmp_path / "a.list"):
        assert corpus_of(source, data / "qwen", tmp_path / "cache").fingerprint == clean


def test_what_a_list_holds_in_vain_is_named(tmp_path, capfd):
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"wav": "a.wav", "text": "hello"}]}))
    list(expand(str(tmp_path / "a.json"), "--data"))
    assert "not used: text (1 entries)" in capfd.readouterr().err


def test_a_shard_is_indexed_a_few_rows_at_a_time(data, tmp_path, monkeypatch, capfd):
    clip = encoded(NOISE, "WAV")
    rows = [{"audio_data": clip, "text": "abc", "speech_token": [row], "emotion": 1} for row in range(10)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "shard")
    monkeypatch.setattr(cache, "BUFFER_BYTES", 2 * len(clip))
    corpus = corpus_of(tmp_path / "shard", data / "qwen", tmp_path / "cache")
    assert max(len(chunk) for chunk in corpus.table["audio"].chunks) == 2
    assert [(corpus[row]["speech"], corpus[row]["audio"]) for row in range(10)] == [([row], clip) for row in range(10)]
    assert "emotion (1)" in capfd.readouterr().err


def test_an_onnx_file_is_judged_by_its_own_name_and_content(tmp_path):
    class Version2(types.SimpleNamespace):
        def __init__(self, name):
            self.init_from_onnx = lambda path: None

    path = tmp_path / "env3" / "speech_tokenizer_v2.onnx"
    path.parent.mkdir()
    path.write_bytes(b"weights")
    s3 = types.SimpleNamespace(S3TokenizerV2=Version2)
    assert isinstance(_load_s3(s3, str(path)), Version2)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        _load_s3(s3, str(path))


def test_a_model_keeps_its_tokenizer(data, trained, tmp_path, capfd):
    other = shutil.copytree(data / "qwen", tmp_path / "qwen")
    next_id = read_tokenizer(other).token_to_id("<|endofprompt|>")
    first_id = min(next_id, read_tokenizer(other).token_to_id("<|endoftext|>"))
    (other / "added_tokens.json").write_text(json.dumps({"<new>": first_id}))
    assert read_tokenizer(other).token_to_id("<new>") == first_id
    find_setup(trained, data / "qwen", None)
    with pytest.raises(UserError, match="has another tokenizer"):
        find_setup(trained, other, None)
    more = ["--qwen_pretrain_path", str(other), "--pretrained_model", str(trained / "init.pt"), "--max_epoch=1"]
    train.main([*flags(data, tmp_path / "run"), *more])
    assert "another tokenizer" in "".join(capfd.readouterr())
    assert find_setup(tmp_path / "run", None, None).tokenizer.token_to_id("<|endoftext|>") == first_id


@pytest.mark.parametrize("line", ["fmin: -1", "fmax: -1", "fmax: 1e12", "n_fft: 1e12", "speaker_blocks: 1e12"])
def test_nonsense_values_are_refused(tmp_path, line):
    key = line.split(":")[0]
    text, count = re.subn(rf"\b{key}: [\d.]+", line, (PRESETS / "tiny.yaml").read_text())
    assert count
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=key):
        read_config(str(tmp_path / "a.yaml"))


def test_an_epsilon_of_0_is_refused(data, tmp_path):
    with pytest.raises(UserError, match="--eps is 0"):
        train.main([*flags(data, tmp_path), "--eps", "0"])


def test_outputs_are_what_their_names_say(trained, tmp_path):
    with pytest.raises(UserError, match="a.wav needs sound, but this model has CosyVoice2"):
        generate.main(["--checkpoint", str(trained), "--text", "a", "--output", str(tmp_path / "a.wav")])
    with pytest.raises(UserError, match="a.safetensors must end in .pt"):
        export.main(["--checkpoint", str(trained), "--output", str(tmp_path / "a.safetensors")])
    weights = torch.load(trained / "init.pt")
    weights["llm_decoder.weight"][0, 0] = torch.nan
    torch.save(weights, tmp_path / "nan.pt")
    with pytest.raises(UserError, match="llm_decoder.weight is not finite"):
        export.main(["--checkpoint", str(tmp_path / "nan.pt"), "--output", str(tmp_path / "out")])


def test_the_advice_after_running_out_of_memory_goes_on(data, trained, tmp_path, monkeypatch):
    def exhausted_in_the_second_epoch(sampler, part):
        if part[0] == 1 and sampler.pieces == 1:
            raise torch.cuda.OutOfMemoryError
        return load(sampler, part)

    load = BucketSampler.load
    monkeypatch.setattr(BucketSampler, "load", exhausted_in_the_second_epoch)
    command = [*flags(data, tmp_path), "--accum_grad", "2"]
    with pytest.raises(Halt, match="out of memory") as error:
        train.main(command)
    train.main([*command, *re.search(r"--batch_pieces \d+", str(error.value))[0].split()])
    assert "Resuming from" in (tmp_path / "train.log").read_text()
    assert losses(tmp_path) == pytest.approx(losses(trained), rel=1e-4)


@pytest.mark.parametrize(("mode", "workers"), [("single", 4), ("multi", 24)])
def test_the_launch_script_keeps_the_originals_settings(tmp_path, mode, workers):
    (tmp_path / "llm.pt").touch()
    env = {"PATH": os.environ["PATH"], "PYTHON": "echo", "NUM_GPUS": "2", "PRETRAINED_DIR": str(tmp_path)}
    line = subprocess.check_output(["bash", ROOT / "scripts/train_speech.sh", mode], env=env, cwd=tmp_path, text=True)
    for flag in ("config config.yaml", "cv_data data/val.list", f"num_workers {workers}", "pretrained_model"):
        assert f"--{flag} " in line


def test_a_crop_of_a_gsm_wav_is_read():
    data = encoded(NOISE[:16000], "WAV", 8000, subtype="GSM610")
    whole = soundfile.read(io.BytesIO(data), 16000, dtype="float32")[0]
    with audio.opened("clip", data) as sound:
        assert audio.is_whole(sound) and audio.read(sound, 8000, 5000, 100).tolist() == whole[5000:5100].tolist()


def test_a_presets_filter_may_not_drop_most_of_a_corpus_but_the_users_own_may(data, tmp_path):
    folder = shutil.copytree(data / "corpus", tmp_path / "corpus")
    for path in sorted(folder.glob("*.txt"))[:12]:
        path.write_text("a" * 201)
    command = ["--data", str(folder), "--output_dir", str(tmp_path), "--qwen_pretrain_path", str(data / "qwen")]
    with pytest.raises(UserError, match="12 of 23 utterances.*more than 200 text tokens"):
        prepare.main([*command, "--config=tiny"])
    prepare.main([*command, "--config", str(shutil.copy(PRESETS / "tiny.yaml", tmp_path))])
