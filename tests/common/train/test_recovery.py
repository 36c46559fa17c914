"""No run is lost: resuming, signals, damage, failed saves and divergence."""

import errno
import json
import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from common.cli.errors import DryRunDone, UserError
from common.resume.state import PARTS, read_state, saved_states
from tests.common.train.test_effects import train
from tests.support import ROOT, losses, rows, run, start, wait_for

TOY = "tests.common.toy"
NOISY = ["--dropout", 0.2, "--accumulation", 3]


def newest(folder):
    return read_state(list(saved_states(folder))[-1])


def assert_identical(folder, expected):
    assert losses(folder) == losses(expected) and losses(folder, "val_loss") == losses(expected, "val_loss")
    found, wanted = newest(folder), newest(expected)
    assert (found.step, found.updates, found.position) == (wanted.step, wanted.updates, wanted.position)
    assert all(
        torch.equal(getattr(found, part)[name], x) for part in PARTS for name, x in getattr(wanted, part).items()
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shelved(folder):
    return sorted(
        path.name for path in folder.glob("superseded/*/**/*") if path.name[-3:] == ".pt" or "step-" in path.name
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    run(TOY, "--out", out, *NOISY)
    return out


@pytest.fixture
def done(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.fixture(scope="module")
def whole_pair(tmp_path_factory):
    out = tmp_path_factory.mktemp("pair")
    run(TOY, "--out", out, *NOISY, ranks=2)
    return out


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_rank_saves_all_and_the_rerun_is_exact(whole_pair, tmp_path, name):
    stopped = run(TOY, "--out", tmp_path, *NOISY, "--signal_at", 3, int(signal.Signals[name]), ranks=2, status=75)
    assert f"Stopped by {name}; step 3 is saved. Run the same command" in stopped.err
    assert "after step 3" in run(TOY, "--out", tmp_path, *NOISY, "--workers", 1, ranks=2).out
    assert_identical(tmp_path, whole_pair)


@pytest.mark.parametrize("flags", ["--engine fsdp", "--precision fp16", "--precision fp8"])
def test_resuming_is_exact_in_each_mode(tmp_path, flags):
    for name, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        run(TOY, "--out", tmp_path / name, *NOISY, "--steps", steps, *flags.split(), ranks=2)
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_a_dead_rank_ends_the_others_and_loses_only_unsaved_steps(whole_pair, tmp_path):
    result = start(TOY, "--out", tmp_path, *NOISY, "--signal_at", 4, 9, ranks=2).wait()
    assert result.codes == [1, -9] and "lost a peer" in result.err and "Traceback" not in result.err
    assert "lost a peer" in (tmp_path / "train.log").read_text() and ".cc:" not in result.err
    assert "after step 2" in run(TOY, "--out", tmp_path, *NOISY, ranks=2).out
    assert_identical(tmp_path, whole_pair)


def test_slurms_warning_requeues_and_the_restart_ignores_fresh(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.calls"\n')
    scontrol.chmod(0o755)
    env, flags = (
        {"SLURM_JOB_ID": "77", "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        ["--out", tmp_path / "run", "--fresh"],
    )
    assert "is requeued" in run(TOY, *flags, "--signal_at", 1, int(signal.SIGUSR1), env=env, ranks=2, status=75).err
    assert (tmp_path / "scontrol.calls").read_text() == "requeue 77\n"
    assert "after step 1" in run(TOY, *flags, env={**env, "SLURM_RESTART_COUNT": "1"}).out


def test_the_timer_saves_states_and_two_are_kept(tmp_path):
    result = start(TOY, "--out", tmp_path, "--save_every", 99, "--state_minutes", 0, "--signal_at", 6, 9).wait()
    assert result.codes == [-9] and 4 in saved_states(tmp_path).values() and not list(tmp_path.glob("*.pt"))
    run(TOY, "--out", tmp_path, "--save_every", 99, "--state_minutes", 0)
    assert list(saved_states(tmp_path).values()) == [5, 6]


def test_a_finished_run_has_nothing_left_to_do(done, whole):
    assert "Nothing is left to do" in run(TOY, "--out", done, *NOISY).out
    assert_identical(done, whole)


@pytest.mark.parametrize("file", ["rank-0-000.safetensors", "state.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_a_damaged_state_is_named_and_the_one_before_is_used(done, whole, file, harm):
    path = done / "resume/step-6" / file
    data = bytearray(path.read_bytes())
    data[data.index(b'"position": ') + 12 if file == "state.json" else -5] ^= 1
    path.unlink() if harm == "delete" else path.write_bytes(data if harm == "flip" else data[:-40])
    result = run(TOY, "--out", done, *NOISY)
    assert "step-6 is damaged" in result.out and "after step 4" in result.out and "step-6" in shelved(done)
    assert_identical(done, whole)


def test_without_states_the_newest_whole_checkpoint_is_used(done, whole):
    shutil.rmtree(done / "resume")
    (done / "6.pt").write_bytes(b"cut")
    result = run(TOY, "--out", done, *NOISY)
    assert "6.pt" in result.out and "4.pt, after step 4" in result.out
    assert_identical(done, whole)


def test_a_kill_between_the_first_checkpoint_and_its_state_starts_again(whole, tmp_path):
    assert start(TOY, "--out", tmp_path, *NOISY, "--signal_at", 1, 9).wait().codes == [-9]
    shutil.copy(whole / "2.pt", tmp_path)
    assert "Resuming" not in run(TOY, "--out", tmp_path, *NOISY).out and shelved(tmp_path) == ["2.pt"]
    assert_identical(tmp_path, whole)


def test_a_newer_format_is_refused_not_skipped(done):
    path = done / "resume/step-6/state.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))
    assert "from a newer Quintet" in run(TOY, "--out", done, *NOISY, status=2).err


def test_a_stored_state_of_format_1_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/common/stored/format-1", tmp_path / "old")
    for name in ("old", "new"):
        result = run(TOY, "--out", tmp_path / name, "--width", 4, "--steps", 4)
        assert ("after step 2" in result.out) == (name == "old")
    assert losses(tmp_path / "old") == pytest.approx(losses(tmp_path / "new")[2:], rel=1e-4)


def test_going_back_shelves_what_came_later_and_happens_once(done, whole):
    flags = ["--out", done, *NOISY, "--resume", done / "2.pt"]
    assert "after step 2" in run(TOY, *flags, "--signal_at", 3, 15, status=75).out
    assert shelved(done) == ["4.pt", "6.pt", "step-4", "step-6"] and [row["step"] for row in rows(done)] == [1, 2, 3]
    assert losses(next(done.glob("superseded/*"))) == losses(whole)
    (done / "2.pt").unlink()  # as pruning might
    assert "after step 3" in run(TOY, *flags).out
    assert_identical(done, whole)


def test_fresh_shelves_everything_and_leaves_other_files(done, whole):
    (done / "6_backup.pt").write_text("mine")
    run(TOY, "--out", done, *NOISY, "--fresh")
    assert shelved(done) == ["2.pt", "4.pt", "6.pt", "step-4", "step-6"] and (done / "6_backup.pt").exists()
    assert_identical(done, whole)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 48", "width was 32 and is now 48"),
        ("--samples 21", "samples was 20 and is now 21"),
        ("--resume nowhere.pt", "nowhere.pt does not exist"),
        ("--fresh --plan_for 8xH100", "only with --dry_run"),
    ],
)
def test_a_refused_start_moves_nothing(done, flags, message):
    before = contents(done)
    assert message in run(TOY, "--out", done, *NOISY, *flags.split(), status=2).err
    assert {name for name, data in contents(done).items() if before.pop(name, None) != data} <= {".lock", "train.log"}
    assert not before


def test_a_changed_rate_length_or_batch_is_applied_and_logged(done):
    result = run(TOY, "--out", done, *NOISY, "--steps", 7, "--lr", 0.001, "--accumulation", 2)
    assert "lr was 0.01 and is now 0.001" in result.out and "steps was 6 and is now 7" in result.out
    assert "global batch from 3 to 2" in result.out and 0.00099 < rows(done)[-1]["lr"] < 0.001


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    first = start(TOY, "--out", tmp_path, "--steps", 10**6)
    try:
        wait_for((tmp_path / "metrics.jsonl").exists)
        assert "in use by a live run" in run(TOY, "--out", tmp_path, "--fresh", status=2).err
    finally:
        os.kill(first.processes[0].pid, signal.SIGTERM)
    assert first.wait().codes == [75]


@pytest.mark.parametrize("step", [4, 6])
def test_a_failed_save_ends_all_ranks_and_leaves_the_last_one_whole(whole_pair, tmp_path, step):
    result = run(TOY, "--out", tmp_path, *NOISY, "--full_disk_at", step, ranks=2, status=1)
    assert f"saving step {step} failed" in result.err and "No space left" in result.err
    assert newest(tmp_path).step == step - 2 and not list(tmp_path.glob(f"*{step}.pt"))
    run(TOY, "--out", tmp_path, *NOISY, ranks=2)
    assert_identical(tmp_path, whole_pair)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_one_ranks_nan_skips_the_update_on_all(tmp_path, engine):
    run(TOY, "--out", tmp_path, "--nan_at", 2, "--steps", 3, "--save_every", 1, "--engine", engine, ranks=2)
    one, two, three = (torch.load(tmp_path / f"{step}.pt") for step in (1, 2, 3))
    assert all(torch.equal(two["weights"][name], x) for name, x in one["weights"].items())
    assert [row.get("skipped") for row in rows(tmp_path)] == [None, 1, None] and three["updates"] == 2
    assert rows(tmp_path)[1]["loss"] is None and rows(tmp_path)[2]["grad_norm"] > 0


def test_several_nans_in_a_row_stop_the_run(tmp_path):
    result = run(TOY, "--out", tmp_path, "--nan_at", 3, 4, "--max_bad_steps", 2, ranks=2, status=3)
    assert "2 steps in a row were not finite" in result.err and newest(tmp_path).step == 2


def test_fp16_back_offs_do_not_count_above_the_lowest_scale(tmp_path):
    flags = ["--precision", "fp16", "--max_bad_steps", 2, "--steps", 40, "--save_every", 99, "--accumulation", 1]
    result = run(TOY, "--out", tmp_path, *flags, "--nan_at", *range(1, 40), status=3)
    assert "up to step 22" in result.err  # 20 halvings from 2^16 to 2^-4, then the two that count


def test_the_state_is_safe_first_on_a_signal_and_a_kill_then_loses_no_checkpoint(whole, tmp_path):
    assert start(TOY, "--out", tmp_path, *NOISY, "--signal_at", 4, 15, "--killed_at", 4).wait().codes == [-9]
    assert newest(tmp_path).step == 4 and not (tmp_path / "4.pt").exists()
    assert "after step 4" in run(TOY, "--out", tmp_path, *NOISY).out
    assert_identical(tmp_path, whole)
    found = torch.load(tmp_path / "4.pt")["weights"]
    assert all(torch.equal(found[name], x) for name, x in torch.load(whole / "4.pt")["weights"].items())


def test_break_loses_no_checkpoint(tmp_path):
    run(TOY, "--out", tmp_path, "--break_at", 4, ranks=2)
    assert (tmp_path / "4.pt").exists() and newest(tmp_path).step == 4


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    result = run(TOY, "--out", tmp_path, "--steps", 2, "--nan_weight_at", 2, ranks=2, status=3)
    assert "is not finite, so that step is not saved" in result.err
    assert not saved_states(tmp_path) and not list(tmp_path.glob("*.pt"))


def test_a_checkpoint_that_is_not_finite_is_not_resumed(done, tmp_path):
    saved = torch.load(done / "6.pt")
    saved["weights"]["norm.weight"][3] = -torch.inf
    torch.save(saved, tmp_path / "bad.pt")
    result = run(TOY, "--out", tmp_path / "new", "--resume", tmp_path / "bad.pt", status=2)
    assert "not finite, as in norm.weight" in result.err


def test_a_run_whose_last_step_is_not_finite_fails(tmp_path):
    assert "the last step, 3, was not finite" in run(TOY, "--out", tmp_path, "--steps", 3, "--nan_at", 3, status=3).err


def test_the_advice_after_a_divergence_leads_to_before_the_loss_rose(tmp_path):
    flags = ["--out", tmp_path, "--steps", 12, "--save_every", 1]
    run(TOY, *flags, "--steps", 3)
    for _ in range(2):  # the second time, the checkpoint is the one that the run already descends from
        advice = run(TOY, *flags, "--lr", 30, "--nan_at", *range(7, 12), status=3).err
        assert not (tmp_path / "8.pt").exists()
        followed = re.search(r"add `(.*)`", advice)[1].split() + re.findall("--fresh", advice)
        assert "3.pt, after step 3" in run(TOY, *flags, *followed, "--steps", 3).out
    run(TOY, *flags, *followed[:2], "--steps", 6)
    assert max(losses(tmp_path)) < 4


@pytest.mark.parametrize("name", ["2.pt", "6.pt"])  # the first one's resume state is pruned
def test_a_checkpoint_of_any_age_gets_the_same_checks_and_advice_that_works(done, tmp_path, name):
    flags = [*NOISY, "--samples", 21, "--steps", 7, "--lr", 0.001]
    refusal = run(TOY, "--out", done, *flags, "--resume", done / name, status=2).err
    assert "samples was 20 and is now 21" in refusal
    followed = re.search(r"another output folder and add `(.*)`", refusal)[1].split()
    assert followed == ["--resume", str(done / name)]
    notices = run(TOY, "--out", tmp_path / "new", *flags, *followed, "--accumulation", 2).out
    assert "samples was 20 and is now 21" in notices and "global batch from 3 to 2" in notices
    assert re.search(r"The lr jumps from 0\.0(1|099\d) to 0\.00(1|099\d) at step", notices)


def test_an_unchanged_schedule_has_no_jump(done):
    assert "jumps" not in run(TOY, "--out", done, *NOISY, "--resume", done / "2.pt", "--steps", 3).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 1e12", "samples a step"),
        ("--accumulation 1e12", "samples a step"),
        ("--width 1e12", "for its hidden_size, over the limit"),
        ("--width 100000 --batch 100000", "needs about"),
        ("--lr 1e12", "the learning rate reaches 1e+12"),
        ("--peer_seconds 1e30", "--peer_seconds is 1e+30"),
    ],
)
def test_absurd_values_are_refused(tmp_path, flags, message):
    assert message in run(TOY, "--out", tmp_path, *flags.split(), status=2).err


def test_a_dry_run_plans_for_other_devices_and_writes_nothing(tmp_path):
    result = run(TOY, "--out", tmp_path / "run", "--dry_run", "--plan_for", "8xH100")
    for fact in (
        "8 x H100",
        "Triton kernels, bf16",
        "Effective batch: 48 rows",
        "Parameters: 16,512",
        "Estimated memory",
    ):
        assert fact in result.out
    assert not (tmp_path / "run").exists()


def test_a_dry_run_is_in_order_only_if_memory_and_disk_are(tmp_path, monkeypatch, capsys):
    def dry_run(*flags):
        with pytest.raises(DryRunDone):
            train(tmp_path, "--dry_run", *flags)
        return capsys.readouterr().out

    assert "all is in order" in dry_run()
    with pytest.raises(UserError, match="and T4 has 14 GiB"):
        dry_run("--width", 2**17, "--batch", 2**12, "--plan_for", "T4")
    with pytest.raises(UserError, match="uses no GPU"):
        dry_run("--width", 2**17, "--batch", 2**17)

    saves = 12 * 16_512 * 4  # bytes a parameter x parameters x (a checkpoint, two states, and one being written)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=saves))
    assert "all is in order" in dry_run()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=saves - 1))
    with pytest.raises(UserError, match="does not fit on the disk"):
        dry_run()
    assert "but this machine's disk is too small" in dry_run("--plan_for", "8xH100")


def test_another_programs_files_and_a_fresh_runs_settings_are_kept(tmp_path):
    names = ("settings.json", "kernels.json", "metrics.jsonl")
    for name in names:
        (tmp_path / name).write_text("mine")
    train(tmp_path, "--steps", 1)
    assert [path.read_text() for name in names for path in tmp_path.glob(f"superseded/*/{name}")] == ["mine"] * 3
    settings = (tmp_path / "settings.json").read_text()
    train(tmp_path, "--steps", 2, "--fresh")
    assert {path.read_text() for path in tmp_path.glob("superseded/*/settings.json")} == {"mine", settings}


def test_a_mount_that_refuses_modes_and_syncs_of_folders_trains(tmp_path, monkeypatch):
    def refuse(number):
        raise OSError(number, os.strerror(number))

    fsync = os.fsync
    monkeypatch.setattr(Path, "chmod", lambda *_: refuse(errno.EPERM))
    monkeypatch.setattr(os, "fsync", lambda file: refuse(errno.EINVAL) if os.path.isdir(file) else fsync(file))
    train(tmp_path, "--steps", 2)
    assert list(saved_states(tmp_path).values()) == [2]
