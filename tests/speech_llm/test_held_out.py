"""No recording of the validation set trains, under any name or in any lossless format."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from common.cli.errors import UserError
from scripts.demos.speech_llm_data import write_corpus
from speech_llm import prepare, train
from speech_llm.models.model import SpeechModel
from tests.effects import record_inputs
from tests.speech_llm.helpers import flags
from tests.support import ROOT, losses


def prepared(source, folder, *more):
    prepare.main([str(word) for word in ("--config=tiny", "--data", source, "--output_dir", folder, *more)])
    return [set((folder / name).read_text().splitlines()) for name in ("train.list", "cv.list")]


def texts_of_a_run(data, folder, *more):
    """The texts that one epoch trains on, and those that it validates on."""
    one_by_one = ("--max_epoch", 1, "--batch_type", "static", "--batch_size", 1, "--save_per_step", 0)
    words = [str(word) for word in (*flags(data, folder), *one_by_one, "--report_to", "none", *more)]
    inputs = record_inputs(SpeechModel, train.main, words)
    return [{tuple(batch["text"].tolist()) for batch in batches} for batches in (inputs.training, inputs.validation)]


def test_copies_of_validation_clips_are_left_out_of_training(data, tmp_path):
    (tmp_path / "cv").mkdir()
    for number, path in enumerate(sorted((data / "corpus").glob("*.wav"))[:3]):
        soundfile.write(tmp_path / f"cv/{number}.flac", *soundfile.read(path, dtype="int16"))
        shutil.copy(path.with_suffix(".txt"), tmp_path / f"cv/{number}.txt")
        shutil.copy(path.with_name(f"{path.stem}_fsq.pt"), tmp_path / f"cv/{number}_fsq.pt")
    trained, validated = texts_of_a_run(data, tmp_path / "run", "--cv_data", tmp_path / "cv")
    assert (len(trained), len(validated), len(trained | validated)) == (20, 3, 23)


def test_one_shard_for_both_sets_is_split_by_rows(data, tmp_path):
    clips = sorted((data / "corpus").glob("*.wav"))
    columns = {
        "audio_data": [clip.read_bytes() for clip in clips],
        "text": [clip.with_suffix(".txt").read_text() for clip in clips],
        "speech_token": [torch.load(clip.with_name(f"{clip.stem}_fsq.pt")).tolist() for clip in clips],
    }
    pq.write_table(pa.table(columns), tmp_path / "one.tar")
    assert prepared(tmp_path / "one.tar", tmp_path) == [{str(tmp_path / "one.tar")}] * 2
    lists = ("--train_data", tmp_path / "train.list", "--cv_data", tmp_path / "cv.list")
    trained, validated = texts_of_a_run(data, tmp_path / "run", *lists)
    assert validated and trained.isdisjoint(validated) and len(trained | validated) == 23


def test_a_corpus_that_grows_keeps_its_split(tmp_path):
    write_corpus(tmp_path / "corpus", 30)
    before = prepared(tmp_path / "corpus", tmp_path / "a", "--cv_share=0.2")
    write_corpus(tmp_path / "corpus", 45)
    after = prepared(tmp_path / "corpus", tmp_path / "b", "--cv_share=0.2")
    assert 2 <= len(before[1]) <= 12 and before[0] < after[0] and before[1] <= after[1]


def test_a_stored_run_keeps_its_sets_and_goes_on_only_with_data_that_is_read_anew(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/speech_llm/stored/stopped", tmp_path / "case")
    monkeypatch.chdir(folder)
    command = " ".join(json.loads((folder / "case.json").read_text())["command"]).split()[1:]
    for suffix in (".wav", "_fsq.pt", ".txt"):
        shutil.copy(f"corpus/low_0{suffix}", f"corpus/low_9{suffix}")
    with pytest.raises(UserError, match="train_data was 5 utterances"):
        train.main(command)
    (folder / "corpus/low_9.txt").rename(folder / "corpus/low_9.lab")  # which that release did not find
    for epochs in ("1", "2"):
        train.main([*command, "--max_epoch", epochs])
    log = (folder / "run/train.log").read_text()
    assert log.count("under a corrected reading") == 1 and "keeps the sets that it began with" in log
    assert len(losses(folder / "run", "val_loss")) == 2
