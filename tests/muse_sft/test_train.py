"""The training command: launchers, resuming, outputs and flags."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.cli.errors import UserError
from common.models.model_folder import checkpoints_in, versions_in
from common.resume.state import NONE_YET
from muse_sft import evaluate, recipe
from muse_sft.compat.flags import lowest_engine
from muse_sft.settings import read_flags
from tests.muse_sft.helpers import MODEL, QUICK, SAMPLES, call, chat, logged, newest, train, weights, write_rows
from tests.support import ROOT, free_port, losses, run
from tests.trackers import StandIns

HALF = ("--gradient_accumulation_steps", 2)
BARE = ["--model", "m", "--dataset", "d.jsonl"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(output := tmp_path_factory.mktemp("unbroken"), "--report_to", "tensorboard")
    return newest(output)


def interrupt(output, after, number, *flags, ranks=1, status=75):
    words = [after, int(number), *QUICK, "--output_dir", output, *flags]
    return run("tests.muse_sft.interrupted", *words, ranks=ranks, status=status)


def assert_close(folder, unbroken):
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(folder, key) == pytest.approx(losses(unbroken, key), abs=1e-5)


def assert_same_weights(folder, unbroken):
    torch.testing.assert_close(weights(folder / "checkpoint-6"), weights(unbroken / "checkpoint-6"), atol=0, rtol=0)


def test_the_run_folder(unbroken):
    assert list(checkpoints_in(unbroken).values()) == [3, 6]
    assert json.loads((unbroken / "args.json").read_text())["adam_beta2"] == 0.95
    state = json.loads((unbroken / "checkpoint-6" / "trainer_state.json").read_text())
    assert (state["global_step"], state["epoch"], state["max_steps"], state["best_global_step"]) == (6, 2, 6, 6)
    assert [row["step"] for row in state["log_history"]] == [1, 2, 3, 3, 4, 5, 6, 6]
    (last,) = logged(unbroken, "last_model_checkpoint")
    assert last["best_model_checkpoint"] == str(unbroken / "checkpoint-6") and last["train_dataset"].endswith("size=10")
    events = EventAccumulator(str(unbroken / "runs")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(losses(unbroken))
    tags = events.Tags()["scalars"]
    assert {"train/token_acc", "train/epoch", "eval/loss", "eval/steps_per_second", "train/train_loss"} <= set(tags)
    assert {path.stem for path in (unbroken / "images").iterdir()} == {tag.replace("/", "_") for tag in tags}
    dropped = [json.loads(line) for line in (unbroken / "dropped_rows.jsonl").read_text().splitlines()]
    assert [(row["line"], row["reason"]) for row in dropped] == [(n, "longer than --max_length 163") for n in (5, 2)]


def test_evaluate_repeats_the_last_validation(unbroken, capsys):
    call(evaluate, "--model", unbroken.parent, "--dataset", SAMPLES / "val.jsonl", "--batch_size", 3)
    result, wanted = json.loads(capsys.readouterr().out), logged(unbroken, "eval_loss")[-1]
    assert result["rows"] == 4  # the length limit is the checkpoint's
    for key in ("eval_loss", "eval_token_acc"):
        assert result[key] == pytest.approx(wanted[key], abs=1e-5)


@pytest.mark.parametrize(("nodes", "workers"), [(1, 2), (2, 1)])
def test_the_launch_script_under_arnold_equals_one_rank(nodes, workers, unbroken, tmp_path):
    output = tmp_path / "출력 폴더"
    env = {
        **os.environ,
        "PYTHON": sys.executable,
        "ARNOLD_WORKER_GPU": str(workers),
        "ARNOLD_WORKER_NUM": str(nodes),
        "ARNOLD_WORKER_0_HOST": "127.0.0.1",
        "ARNOLD_WORKER_0_PORT": f"{free_port()},1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": str(workers),
    }
    words = [ROOT / "scripts" / "train_muse.sh", *QUICK, *HALF, "--warmup_ratio", 0, "--output_dir", output]
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
    command = ["bash", *map(str, words), "--dataloader_num_workers", "32"]
    scripts = [subprocess.Popen(command, env=env | {"ARNOLD_ID": str(node)}, **how) for node in range(nodes)]
    texts = [script.communicate(timeout=600)[0] for script in scripts]
    assert [script.returncode for script in scripts] == [0] * nodes, texts
    assert "Launcher: Arnold; 2 x " in (output / "train_node_0.log").read_text()
    (folder,) = versions_in(output)
    assert_close(folder, unbroken)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_fsdp_with_activation_checkpointing_equals_one_rank(kernels, unbroken, tmp_path):
    sizes = ("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 1, "--per_device_eval_batch_size", 3)
    how = ("--deepspeed", "zero3_offload", "--gradient_checkpointing", "true", "--kernels", kernels)
    result = train(tmp_path, *sizes, *how, ranks=2)
    assert "engine fsdp" in result.out and "activation checkpointing" in result.out
    assert_close(newest(tmp_path), unbroken)


def test_a_rerun_goes_on_bit_for_bit_even_with_only_the_model_saved(unbroken, tmp_path):
    flags = ("--save_only_model", "true", "--logging_steps", 3)
    interrupt(tmp_path, 1, signal.SIGTERM, *flags)  # between two log lines
    interrupt(tmp_path, 3, signal.SIGKILL, *flags, status=-signal.SIGKILL)
    assert "Resuming from" in train(tmp_path, *flags, "--dataset_num_proc", 2).out
    (folder,) = versions_in(tmp_path)
    assert_same_weights(folder, unbroken)
    wanted = losses(unbroken)
    assert losses(folder) == wanted and not (folder / "checkpoint-6" / "optimizer.pt").exists()
    means = [wanted[0], sum(wanted[1:3]) / 2, sum(wanted[3:]) / 3]
    assert [row["loss"] for row in logged(folder, "loss")] == pytest.approx(means, abs=1e-7)
    assert f"{tmp_path}/v1-" in train(tmp_path, *flags, "--dry_run").out  # it is finished


def test_other_arguments_start_a_new_version_and_other_ranks_do_not(unbroken, tmp_path):
    interrupt(tmp_path, 1, signal.SIGUSR1, *HALF, ranks=2)
    result = train(tmp_path, *HALF, "--weight_decay", 0, "--dry_run")
    assert f"{tmp_path}/v1-" in result.out and "differs in weight_decay" in result.err
    assert "Keeping the global batch" in train(tmp_path, *HALF).out
    (folder,) = versions_in(tmp_path)
    assert_close(folder, unbroken)


def test_changed_data_is_not_resumed(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "a")] * 12)
    interrupt(tmp_path, 1, signal.SIGINT, "--dataset", data)
    write_rows(data, [chat("q", "b")] * 12)
    assert "dataset_checksums was" in train(tmp_path, "--dataset", data, status=2).err


def test_a_kill_within_the_first_save_starts_again(unbroken, tmp_path):
    flags = ("--save_only_model", "true", "--add_version", "false")
    interrupt(tmp_path, 2, signal.SIGTERM, *flags)
    shutil.rmtree(tmp_path / "resume" / "step-3")
    (tmp_path / NONE_YET).touch()
    train(tmp_path, *flags)
    assert_same_weights(tmp_path, unbroken)
    assert len(logged(tmp_path, "loss")) == 6


def test_resuming_from_a_checkpoint(unbroken, tmp_path):
    train(tmp_path, "--resume_from_checkpoint", unbroken / "checkpoint-3")
    assert_same_weights(newest(tmp_path), unbroken)
    alone = shutil.copytree(unbroken / "checkpoint-3", tmp_path / "alone")  # as swift leaves it: no resume state
    train(tmp_path, "--resume_from_checkpoint", alone)
    assert_same_weights(newest(tmp_path), unbroken)
    (alone / "optimizer.pt").unlink()
    assert "has no optimizer.pt" in train(tmp_path, "--resume_from_checkpoint", alone, status=2).err
    train(tmp_path, "--resume_from_checkpoint", alone, "--resume_only_model", "true")
    ours, wanted = losses(newest(tmp_path)), losses(unbroken)[3:]
    assert ours[0] == wanted[0] and ours[1] != wanted[1] and len(ours) == 3


def test_pruning_keeps_the_best_and_the_last(tmp_path):
    (mine := tmp_path / "checkpoint-mine").mkdir()
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "<AUDIO_1>" * 30)] * 4)
    val = write_rows(tmp_path / "b.jsonl", [chat("q", "<AUDIO_2>" * 90)])  # gets ever less likely
    saving = ("--save_strategy", "steps", "--save_steps", 0.25, "--save_total_limit", 2, "--add_version", "false")
    train(tmp_path, "--dataset", data, "--val_dataset", val, "--max_steps", 8, *saving)
    found = losses(tmp_path, "val_loss")
    best = 2 + 2 * found.index(min(found))
    assert best < 6 and list(checkpoints_in(tmp_path).values()) == [best, 8] and mine.exists()


def test_rows_without_labels_add_nothing_and_a_split_is_saved(tmp_path):
    rows = [chat("q", "a"), chat("only a question"), chat("r", "b")]
    flags = ("--max_steps", 2, "--add_version", "false", "--val_dataset")
    for name, some in (("with", rows), ("without", rows[::2])):
        data = write_rows(tmp_path / f"{name}.jsonl", some)
        val = write_rows(tmp_path / f"val_{name}.jsonl", [{"system": "s", **row} for row in some])
        train(tmp_path / name, "--dataset", data, *flags, val)
    assert_close(tmp_path / "with", tmp_path / "without")
    own = ("--model", MODEL, "--dataset", data, "--output_dir", tmp_path, "--report_to", "none", "--max_steps", 1)
    run("muse_sft.train", *own, "--split_dataset_ratio", 0.01)
    assert json.loads((newest(tmp_path) / "val_dataset.jsonl").read_text()) in rows[::2]


def test_a_dry_run_plans_and_writes_nothing(tmp_path):
    result = train(tmp_path / "out", "--dry_run", "--plan_for", "8xH100", "--deepspeed", "zero3", "--attn_impl", "sdpa")
    for line in ("Parameters: 69,760", "Effective batch: 32 rows", "engine ddp", "--attn_impl has no effect"):
        assert line in result.out
    assert not (tmp_path / "out").exists()


def test_all_ranks_name_bad_data(tmp_path):
    assert train(tmp_path, "--max_length", 5, ranks=2, status=2).err.count("has no row that can be used") == 2
    assert not versions_in(tmp_path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--train_type vera", "--train_type vera is not implemented"),
        ("--learning_rat 1", "Did you mean --learning_rate"),
        ("--loss_scale last_rond", "Did you mean last_round"),
        ("--quant_bits 4", "--quant_bits 4 is not implemented"),
        ("--save_steps -1", "--save_steps is -1"),
        ("--bf16 true --fp16 true", "Choose one"),
    ],
)
def test_refused_flags(words, message):
    with pytest.raises(UserError, match=message):
        read_flags(None, [*BARE, *words.split()])


def test_a_config_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "model: m\ndataset: [a.jsonl, b.csv]\nlearning_rate: 5e-4\nsave_strategy: no\nwarmup_steps: 9\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr: 1e-4}\n"
    )
    flags = read_flags(None, ["--config", str(path), "--warmup_steps", "2"])
    assert flags.data.dataset == ("a.jsonl", "b.csv") and flags.train.eval_strategy == "no"
    assert [recipe.lr_schedule(flags.train, 6)(step) for step in (1, 2, 4, 6)] == pytest.approx(
        [2.5e-4, 5e-4, 3e-4, 1e-4]
    )
    path.write_text("model: m\nwarmup_step: 1\n")
    with pytest.raises(UserError, match="a.yaml:2: unknown key warmup_step. Did you mean warmup_steps"):
        read_flags(None, ["--config", str(path)])


@pytest.mark.parametrize(
    ("kind", "lrs"), [("linear", [0, 1, 0.75, 0]), ("constant", [1, 1, 1, 1]), ("constant_with_warmup", [0, 1, 1, 1])]
)
def test_schedules(kind, lrs):
    flags = read_flags(None, [*BARE, "--lr_scheduler_type", kind, "--warmup_ratio", "0.2", "--learning_rate", "1"])
    assert [recipe.lr_schedule(flags.train, 6)(step) for step in (0, 2, 3, 6)] == lrs


def test_deepspeed_sets_the_lowest_engine(tmp_path):
    (path := tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}}'
    )
    names = ("zero0", "zero1", "zero2", "zero3", "zero3_offload", str(path))
    assert [lowest_engine(name) for name in names] == ["ddp", "zero1", "zero1", "ddp", "fsdp", "ddp"]
    path.write_text('{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}')
    assert lowest_engine(str(path)) == "fsdp"


def test_help_does_not_import_torch():
    commands = ", ".join(
        f"muse_sft.{name}" for name in ("train", "inspect", "add_tokens", "generate", "codes", "evaluate")
    )
    subprocess.run([sys.executable, "-c", f"import sys, {commands}; assert 'torch' not in sys.modules"], check=True)


def test_other_validation_data_gets_its_own_best_and_the_resumed_checkpoint_stays(tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    out = tmp_path / "run"
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "<AUDIO_1>" * 30)] * 4)
    harder = write_rows(tmp_path / "b.jsonl", [chat("q", "<AUDIO_2>" * 90)])
    saving = ("--dataset", data, "--save_total_limit", 1, "--add_version", "false", "--report_to", "wandb", "comet")
    easy = write_rows(tmp_path / "c.jsonl", [chat("q", "<AUDIO_1>" * 29)])
    train(out, *saving, "--val_dataset", easy, "--max_steps", 2)
    resuming = ("--resume_from_checkpoint", out / "checkpoint-2", "--max_steps", 4)
    result = train(out, *saving, *resuming, "--val_dataset", harder)
    found = losses(out, "val_loss")
    best = 3 + found[2:].index(min(found[2:]))
    assert min(found[2:]) > min(found[:2]) and "best checkpoint is chosen anew" in result.out
    assert set(checkpoints_in(out).values()) == {2, best, 4}
    (kept,) = out.glob("superseded/*/checkpoint-2")
    torch.testing.assert_close(weights(kept), weights(out / "checkpoint-2"), atol=0, rtol=0)
    assert json.loads((out / "checkpoint-4" / "trainer_state.json").read_text())["best_global_step"] == best
    assert {"train/loss", "eval/loss"} <= libraries.tags("wandb") == libraries.tags("comet_ml")
