"""The trainer as a command."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import modelw
from common.cli.errors import UserError
from common.models.fused_decoder import FusedDecoder
from common.models.reference import Decoder
from modelw.compat.checkpoint import Checkpoint, decoder_config
from modelw.settings import Settings
from modelw.trainer import parser
from tests.modelw.data.test_data import session
from tests.modelw.tiny import SCHEDULE, train
from tests.support import ROOT, losses, reference, rows, run

YAML = """
model: {size: tiny, name: mine, d_model: 64, max_seq_len: 100, vocab_size: 512}
data:
  max_seq_len: 8192
  augmentation: {pitch_range: [-2, 3]}
training:
  learning_rate: 1e-4
  batch_size: 7
  warmup_step: 5
"""


def weights(folder, step=6):
    return torch.load(folder / f"checkpoint_step{step}.pt", weights_only=True)["model_state_dict"]


def assert_same_run(ours, theirs):
    assert losses(ours) == losses(theirs) and losses(ours, "val_loss") == losses(theirs, "val_loss")
    torch.testing.assert_close(weights(ours), weights(theirs), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        *[("tiny", 25_392_640), ("small", 85_287_168), ("base", 85_287_168)],
        *[("medium", 201_772_032), ("large", 302_435_328), ("xl", 906_736_128)],
    ],
)
def test_sizes(size, count):
    with torch.device("meta"):
        model = FusedDecoder(decoder_config(Settings(parser().read(["--model-size", size])).shape, 434))
    assert sum(param.numel() for param in model.parameters()) == count


def test_flag_then_yaml_then_default(tmp_path):
    (path := tmp_path / "a.yaml").write_text(YAML)
    s = Settings(parser().read([f"--config_file={path}", "--batch-size", "3"]))
    assert (s.train.batch_size, s.train.learning_rate, s.train.max_steps) == (3, 1e-4, 100000)
    assert (s.shape.d_model, s.shape.n_layers, s.data.max_seq_len, s.augmentation.pitch_range) == (64, 8, 8192, (-2, 3))
    assert len(s.warnings) == 3 and f"{path}:9: warmup_step is not used. Did you mean warmup_steps?" in s.warnings
    assert Settings(parser().read([f"--config_file={path}", "--model_size=large"])).shape.d_model == 1024


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("--model_size=bsae", "Did you mean base"),
        ("--config=cpuu", "Did you mean cpu"),
        ("--max_step=3", "Did you mean --max_steps"),
        ("--n_heads=5", "even head size"),
        ("--pitch_range 3 1", "lower value must come first"),
    ],
)
def test_mistakes(argv, words):
    with pytest.raises(UserError, match=words):
        Settings(parser().read(argv.split()))


def test_help_needs_no_torch():
    code = "import sys, modelw.trainer, modelw.prepare, modelw.generate, modelw.api, modelw.evaluate; "
    assert subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"]).returncode == 0


def test_outputs(trained):
    assert [row["step"] for row in rows(trained, "val_loss")] == [2, 4, 6]
    assert losses(trained)[-1] < losses(trained)[0] - 0.5
    best = Checkpoint(trained)
    assert best.saved["encoding"] == "multitrack-v1" and best.saved["best_val_loss"] == min(losses(trained, "val_loss"))
    assert (trained / "checkpoint_step3.pt").exists()
    assert modelw.load(trained)(torch.ones(2, 5, dtype=torch.long)).shape == (2, 5, len(best.encoding))
    report = json.loads(run("modelw.evaluate", trained).out)
    assert report["val_loss"] == pytest.approx(best.saved["best_val_loss"], rel=1e-5)


def test_a_signal_loses_nothing(songs, trained, tmp_path):
    train(songs, tmp_path / "run", module="tests.modelw.interrupted", status=75)
    assert len(losses(tmp_path / "run")) == 5
    train(shutil.copytree(songs, tmp_path / "moved"), tmp_path / "run", "--num_workers=1")
    assert_same_run(tmp_path / "run", trained)


def test_a_checkpoint_alone_resumes_exactly(songs, trained, tmp_path):
    alone = shutil.copy(trained / "checkpoint_step3.pt", tmp_path)
    places = ["--data_dir", songs, "--checkpoint_dir", tmp_path / "run", "--cache_dir", tmp_path]
    run("modelw.trainer", *SCHEDULE, *places, "--resume", alone)  # the shape and the rate come from the file
    torch.testing.assert_close(weights(tmp_path / "run"), weights(trained), atol=0, rtol=0)


def test_going_back_keeps_what_came_later(songs, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    train(songs, folder, "--resume", folder / "checkpoint_step3.pt")
    assert_same_run(folder, trained)
    assert list(folder.glob("superseded/*/best_model.pt"))


def test_two_ranks_and_fsdp_equal_one(songs, tmp_path):
    train(songs, tmp_path / "one", "--dropout=0")
    for engine in ("ddp", "fsdp"):
        train(songs, tmp_path / engine, "--dropout=0", "--gradient_accumulation_steps=1", "--engine", engine, ranks=2)
        for key in ("loss", "val_loss"):
            assert losses(tmp_path / engine, key) == pytest.approx(losses(tmp_path / "one", key), abs=1e-4)


def test_another_model_or_data_set_is_refused(songs, trained, tmp_path):
    folder, fewer = shutil.copytree(trained, tmp_path / "run"), shutil.copytree(songs, tmp_path / "fewer")
    (fewer / "happy_000.mid").unlink()
    assert "n_heads was 2 and is now 4" in train(songs, folder, "--n_heads=4", status=2).err
    assert "data was 12 midi files" in train(fewer, folder, status=2).err
    train(songs, folder, "--fresh", "--encoding=original", "--tie_weights=false", "--max_steps=1")
    assert len(Checkpoint(folder).encoding) == 434 and list(folder.glob("superseded/*/tokenizer/vocab.json"))
    assert not torch.equal((model := modelw.load(folder)).head.weight, model.embedding.weight)


def test_the_originals_folder_goes_on_and_keeps_its_best_model(songs, tmp_path):
    folder = shutil.copytree(reference("modelw") / "checkpoint", tmp_path / "run", copy_function=shutil.copyfile)
    for place in (folder, folder / "tokenizer"):
        place.chmod(0o755)
    before, done = (folder / "best_model.pt").read_bytes(), Checkpoint(folder).saved["global_step"]
    places = ["--data_dir", songs, "--checkpoint_dir", folder, "--cache_dir", tmp_path]
    run("modelw.trainer", *SCHEDULE, *places, "--max_steps", done + 2)
    assert [row["step"] for row in rows(folder)] == [done + 1, done + 2]
    assert (folder / f"checkpoint_step{done}.pt").read_bytes() == before
    assert Checkpoint(folder).encoding.name == "original"


def test_a_dry_run_writes_nothing(songs, tmp_path):
    out = train(songs, tmp_path / "run", "--dry_run", "--cache_dir", tmp_path / "run" / "cache").out
    assert "Effective batch: 4 windows" in out and not list(tmp_path.iterdir())


def test_one_song_and_one_session_train_without_validation(songs, tmp_path):
    shutil.copy(songs / "happy_000.mid", tmp_path)
    (tmp_path / "sessions").mkdir()
    (tmp_path / "sessions" / "a.json").write_text(json.dumps(session()))
    result = train(tmp_path, tmp_path / "run", "--session_dir", tmp_path / "sessions", "--min_seq_len=0")
    assert "nothing is validated" in result.out and "sessions: 1 files, 0 skipped" in result.out
    assert Checkpoint(tmp_path / "run" / "best_model.pt").saved["global_step"] == 6
    assert "nothing to train on" in train(tmp_path, tmp_path / "other", "--min_seq_len=9999", status=2).err


def test_early_stopping_stays_stopped(songs, tmp_path):
    frozen = [
        "--learning_rate=1e-12",
        "--init_std=0",
        "--eval_every=1",
        "--early_stopping",
        "--early_stopping_patience=2",
    ]
    for _ in range(2):
        assert "Stopping early" in train(songs, tmp_path / "run", *frozen).out
        assert len(losses(tmp_path / "run")) == 3 and (tmp_path / "run" / "checkpoint_step3.pt").exists()


def test_the_launch_script(songs, tmp_path):
    places = {"DATA_DIR": songs, "CHECKPOINT_DIR": tmp_path / "a run", "CACHE_DIR": tmp_path / "a cache"}
    env = {**os.environ, **places, "PYTHON": sys.executable, "NUM_GPUS": "1", "WANDB_PROJECT": "mine"}
    command = ["bash", ROOT / "scripts" / "train_lambda.sh", "cpu", "2", "3", "--max_seq_len=64"]
    subprocess.run(command, env={**env, "WANDB_MODE": "disabled"}, cwd=tmp_path, check=True)
    settings = json.loads((tmp_path / "a run" / "settings.json").read_text())
    assert [settings[key] for key in ("d_model", "batch_size", "wandb_project")] == [96, 2, "mine"]
    assert len(losses(tmp_path / "a run")) == 3 and list(tmp_path.glob("a cache/modelw/midi-*"))


def test_other_held_out_files_get_their_own_best(songs, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(folder / "resume")  # a run from a checkpoint may change its split
    out = train(songs, folder, "--train_split=0.5", "--max_steps=7").out
    assert "best checkpoint is chosen anew" in out
    assert Checkpoint(folder).saved["best_val_loss"] == losses(folder, "val_loss")[-1]


def test_load_gives_a_plain_module_that_hooks_and_export_work_on(trained):
    model = modelw.load(trained)
    ids = torch.arange(10).view(2, 5)
    seen = []
    hook = model.layers[0].down.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    logits = model(ids)
    hook.remove()
    assert type(model) is Decoder and seen == [(2, 5, 32)]
    torch.testing.assert_close(torch.export.export(model, (ids,)).module()(ids), logits)


@pytest.mark.parametrize(
    ("kernels", "engine", "ranks"),
    [
        ("plain", "ddp", 1),
        pytest.param("plain", "fsdp", 2, marks=pytest.mark.exhaustive),
        pytest.param("plain", "zero1", 2, marks=pytest.mark.exhaustive),
        pytest.param("compile", "ddp", 1, marks=pytest.mark.slow),
    ],
)
def test_the_plain_model_trains_to_the_fused_models_losses(songs, tmp_path, kernels, engine, ranks):
    train(songs, tmp_path / "fused", "--dropout=0")
    how = ["--kernels", kernels, "--engine", engine, "--gradient_accumulation_steps", 2 // ranks]
    train(songs, tmp_path / "plain", "--dropout=0", *how, ranks=ranks)
    for key in ("loss", "val_loss"):
        assert losses(tmp_path / "plain", key) == pytest.approx(losses(tmp_path / "fused", key), abs=1e-4)
