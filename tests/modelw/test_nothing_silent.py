"""What the commands keep, say and refuse."""

import json
import os
import re
import shutil
import subprocess

import mido
import pytest
import torch

from common.cli.errors import Halt, UserError
from modelw import api, evaluate, trainer
from modelw.compat.checkpoint import Checkpoint
from modelw.data.encoding_original import Original
from modelw.data.midi_read import read_midi
from modelw.data.sampler import WindowSampler
from modelw.data.tokenizer import write_tokenizer
from modelw.recipe import train
from modelw.settings import Settings
from tests.modelw.tiny import flags, midi_bytes
from tests.support import ROOT, losses

PIECE = midi_bytes(
    "00 ff030141 00 c318 00 b30a20 00 933c40 30 e30050 30 833c00 00 b3407f 8300 933e40 60 833e00", form=0
)
SHORT = ["--max_length=80", "--min_length=40", "--seed=1"]


def words(*values):
    return [str(value) for value in values]


def test_a_continued_piece_keeps_every_event(trained, tmp_path):
    piece = tmp_path / "piece.mid"
    piece.write_bytes(PIECE)
    api.main(words(trained, *SHORT, "--continue_from", piece, "--output", tmp_path / "out.mid"))
    own, *added = mido.MidiFile(tmp_path / "out.mid").tracks
    given = mido.MidiFile(piece).tracks[0]
    assert own[: len(given) - 1] == given[:-1]
    new_notes = read_midi(tmp_path / "out.mid").notes[2:]
    assert new_notes and min(note.start for note in new_notes) >= 2 * 4 * 96
    assert all(message.channel != 3 or message.program == 24 for message in changes_of(added))


def changes_of(tracks):
    return [message for track in tracks for message in track if message.type == "program_change"]


def test_a_piece_that_cannot_be_kept_is_named(trained, tmp_path, capfd):
    (tmp_path / "cut.mid").write_bytes(PIECE[:-6])
    api.main(words(trained, *SHORT, "--continue_from", tmp_path / "cut.mid", "--output", tmp_path / "out.mid"))
    assert "without controllers, bends or names" in capfd.readouterr().err
    assert len(read_midi(tmp_path / "out.mid").notes) > 2


def test_an_output_is_named_after_its_content(trained, songs, tmp_path):
    with pytest.raises(UserError, match="x.mp3 must end in .mid"):
        api.main(words(trained, "--output", tmp_path / "x.mp3"))
    with pytest.raises(UserError, match="x.csv must end in .json"):
        evaluate.main(words(songs, "--output", tmp_path / "x.csv"))
    assert not list(tmp_path.iterdir())


def test_untrained_labels_are_named(trained, tmp_path, capfd):
    known = Checkpoint(trained).labels["instrument"][0]
    api.main(words(trained, *SHORT, "--role=bass", "--instrument", known, "--output", tmp_path / "a.mid"))
    assert re.findall(r"--(\w+) \w+: the model never trained", capfd.readouterr().err) == ["role"]


def test_another_tokenizer_is_refused(trained, tmp_path):
    write_tokenizer(Original(), tmp_path)
    for command in (api, evaluate):
        with pytest.raises(UserError, match="is another tokenizer"):
            command.main(words(trained, "--tokenizer_path", tmp_path))


@pytest.mark.parametrize("flag", ["d_model", "d_ff", "n_layers", "batch_size", "gradient_accumulation_steps"])
def test_absurd_sizes_are_refused(flag):
    with pytest.raises(UserError, match=f"{flag} is .*(at most|over the limit)"):
        trainer.main([f"--{flag}=1e12"])


@pytest.fixture
def released_run(tmp_path, monkeypatch):
    """The flags of a run that an earlier release stopped at position 16. A quarter of its samples are sessions."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/modelw/stored/stopped", tmp_path / "case"))
    case = json.loads((tmp_path / "case/case.json").read_text())
    return " ".join(case["command"]).split()[1:]


def test_a_run_of_the_release_keeps_its_reading(released_run, tmp_path, capfd):
    trainer.main(released_run)
    assert "".join(capfd.readouterr()).count("goes on reading MIDI as it began") == 1
    assert not Checkpoint(tmp_path / "case/run/checkpoint_step8.pt").encoding.as_played
    trainer.main([*released_run, "--resume=run", "--checkpoint_dir=new", "--midi_reading=played", "--max_steps=9"])
    assert Checkpoint(tmp_path / "case/new/checkpoint_step9.pt").encoding.as_played


def test_a_changed_blend_neither_skips_nor_repeats_a_sample(released_run):
    picks = []
    for ratio, steps in (("0.75", 6), ("0.75", 7), ("0.5", 9)):
        more = [f"--session_blend_ratio={ratio}", f"--max_steps={steps}"]
        for step in train(Settings(trainer.parser().read([*released_run, *more]))):
            picks += [pick for part in step.indices.micro_batches for pick in part]
    assert [count for source, count in picks if source == 0] == list(range(12, 12 + 3 + 4))
    assert [count for source, count in picks if source == 1] == list(range(4, 4 + 9 + 4))


def test_the_advice_after_running_out_of_memory_goes_on(songs, tmp_path, monkeypatch):
    def command(name):
        return words(*flags(songs, tmp_path / name), "--dropout=0")

    def exhausted_in_step_5(sampler, part):
        if part[0][1] >= 16 and len(part) > 1:
            raise torch.cuda.OutOfMemoryError
        return load(sampler, part)

    trainer.main(command("whole"))
    load = WindowSampler.load
    monkeypatch.setattr(WindowSampler, "load", exhausted_in_step_5)
    with pytest.raises(Halt, match="out of memory") as error:
        trainer.main(command("run"))
    advice = re.search(r"--batch_size \d+ --gradient_accumulation_steps \d+", str(error.value))[0]
    trainer.main([*command("run"), *advice.split()])
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)
    assert "Resuming from" in (tmp_path / "run/train.log").read_text()


def test_the_launch_script_finds_the_originals_folders(tmp_path):
    home = tmp_path / "home"
    (home / "data/lakh_midi").mkdir(parents=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHON": "echo", "NUM_GPUS": "1"}

    def launched(*more):
        command = ["bash", ROOT / "scripts/train_lambda.sh", "base", *more]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    assert f"--data_dir={home}/data/lakh_midi --checkpoint_dir={home}/checkpoints" in launched()
    assert str(home) not in launched("--config", "own.yaml")
