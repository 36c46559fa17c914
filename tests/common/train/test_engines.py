"""The same global batch gives the same run, however it is spread."""

import json

import pytest

from tests.support import Ranks, losses, run, torchrun_envs

TOY = "tests.common.toy"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    run(TOY, "--out", out)
    return out


def assert_same_run(out, expected, tolerance=2e-5):
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(out, key) == pytest.approx(losses(expected, key), rel=tolerance), key


def test_the_toy_learns(alone):
    assert len(losses(alone)) == 6 and losses(alone)[-1] < losses(alone)[0] - 0.5


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--batch 3 --accumulation 2 --workers 2"),
        (1, "--recompute"),
        (2, "--accumulation 3"),
        (3, "--batch 2 --accumulation 1"),
        (2, "--accumulation 3 --recompute"),
        (2, "--accumulation 3 --engine fsdp"),
        (3, "--accumulation 2 --engine fsdp --recompute"),
    ],
)
def test_any_split_gives_the_same_run(alone, tmp_path, ranks, flags):
    run(TOY, "--out", tmp_path, *flags.split(), ranks=ranks)
    assert_same_run(tmp_path, alone)


def test_sharding_within_nodes_gives_the_same_run(tmp_path):
    run(TOY, "--out", tmp_path / "one", "--accumulation", 4)
    flags = ["--out", tmp_path / "four", "--accumulation", 1, "--engine", "hsdp"]
    result = Ranks(TOY, flags, torchrun_envs(4, per_node=2)).wait()
    assert result.codes == [0] * 4, result.text
    assert_same_run(tmp_path / "four", tmp_path / "one")


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_fp8_agrees_between_one_process_and_each_engine(tmp_path, engine):
    """FSDP2 never caches weights or adds in place, so this also checks both savings against a run without them."""
    flags = ["--precision", "fp8", "--steps", 3]
    run(TOY, "--out", tmp_path / "one", *flags)
    run(TOY, "--out", tmp_path / "two", *flags, "--accumulation", 3, "--engine", engine, ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-3)


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (3, ""), (2, "--engine fsdp"), (4, "")])
def test_resuming_on_other_ranks_keeps_the_global_batch(alone, tmp_path, ranks, flags):
    run(TOY, "--out", tmp_path, "--accumulation", 3, "--steps", 2, "--engine", "fsdp", ranks=2)
    result = run(TOY, "--out", tmp_path, "--accumulation", 3, *flags.split(), ranks=ranks)
    assert ("Keeping the global batch" in result.out) == (ranks != 2)
    assert_same_run(tmp_path, alone)


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 2), ("fsdp", 2), ("fsdp", 4)])
def test_ddp_syncs_once_a_step_and_fsdp_divides_the_state(tmp_path, engine, ranks):
    run("tests.common.probe", "--out", tmp_path, "--engine", engine, "--steps", 3, "--accumulation", 3, ranks=ranks)
    rank = json.loads((tmp_path / "rank0.json").read_text())
    assert rank["held"] == pytest.approx(16 * rank["parameters"] / (ranks if engine == "fsdp" else 1), rel=0.02)
    assert rank["synced"] == (3 * rank["parameters"] if engine == "ddp" else 0)
