"""The same global batch gives the same run, however it is spread."""

import copy
import json

import pytest
import safetensors.torch
import torch

from common.models import lora
from common.models.config import DecoderConfig
from common.resume.state import PARTS, as_pieces, read_state
from common.train import sharding
from quintet_kernels import Plan
from tests.effects import last_state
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


@pytest.mark.parametrize(("ranks", "flags"), [(1, ""), (4, "")])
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


def run_on(out, engine, ranks, *flags):
    """hsdp gets two nodes where the ranks divide by two."""
    per_node = ranks // 2 if engine == "hsdp" and ranks % 2 == 0 else ranks
    flags = ["--out", out, "--engine", engine, "--accumulation", 12 // ranks, "--save_every", 100, *flags]
    result = Ranks(TOY, flags, torchrun_envs(ranks, per_node)).wait()
    assert result.codes == [0] * ranks and "Warning" not in result.err, result.text


RELAYS = {
    "quick": [("zero1", 2), ("fsdp", 3), ("ddp", 2), ("zero1", 1)],
    "all": [(engine, ranks) for ranks in (3, 2, 1) for engine in ("hsdp", "zero1", "fsdp", "ddp")] + [("hsdp", 4)] * 2,
}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("relay", ["quick", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_engines_take_over_each_others_states(tmp_path, optimizer, relay):
    """Each leg is one step, so a slot that was lost on the way shows in the next step's weights."""
    legs = RELAYS[relay]
    run_on(tmp_path / "alone", "ddp", 1, "--optimizer", optimizer, "--steps", len(legs))
    for step, (engine, ranks) in enumerate(legs, 1):
        run_on(tmp_path / "relay", engine, ranks, "--optimizer", optimizer, "--steps", step)
    assert losses(tmp_path / "relay") == pytest.approx(losses(tmp_path / "alone"), rel=2e-5)
    expected = as_pieces(last_state(tmp_path / "alone"))
    found = as_pieces(last_state(tmp_path / "relay"))
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (found[key] - tensor).norm() <= 1e-3 * tensor.norm(), key


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_zero1_has_ddps_bits_and_each_rank_holds_and_saves_its_share(tmp_path, optimizer):
    for engine in ("ddp", "zero1"):
        flags = ["--engine", engine, "--optimizer", optimizer, "--steps", 2, "--accumulation", 2]
        run("tests.common.probe", "--out", tmp_path / engine, *flags, ranks=2)
    ddp = as_pieces(last_state(tmp_path / "ddp"))
    zero1 = as_pieces(last_state(tmp_path / "zero1"))
    assert ddp.keys() == zero1.keys() and all(torch.equal(zero1[key], tensor) for key, tensor in ddp.items())
    gathered = torch.load(tmp_path / "zero1" / "2.pt", weights_only=True)
    saved = read_state(tmp_path / "zero1" / "resume" / "step-2")
    for part in PARTS[:3] if optimizer == "adamw" else PARTS[:1]:
        assert all(torch.equal(gathered[part][name], x) for name, x in getattr(saved, part).items())

    total = sum(tensor.nbytes for tensor in zero1.values())
    largest = max(tensor.nbytes for tensor in zero1.values())  # tensors are dealt out whole
    for rank in range(2):
        sizes = json.loads((tmp_path / "zero1" / f"rank{rank}.json").read_text())
        slots = total - 4 * sizes["parameters"]
        assert sizes["held"] == pytest.approx(8 * sizes["parameters"] + slots / 2, rel=0.02)
        assert sizes["synced"] == 2 * sizes["parameters"]
        pieces = safetensors.torch.load_file(tmp_path / f"zero1/resume/step-2/rank-{rank}-000.safetensors")
        assert sum(tensor.nbytes for tensor in pieces.values()) == pytest.approx(total / 2, abs=largest)


def test_a_model_that_is_built_in_shards_has_the_weights_of_one_built_whole(tmp_path):
    flags = ["--steps", 1, "--lr", 0]
    run_on(tmp_path / "whole", "ddp", 1, *flags)
    run_on(tmp_path / "shards", "fsdp", 3, *flags, "--precision", "bf16")
    weights = last_state(tmp_path / "shards").weights
    assert all(torch.equal(weights[name], x) for name, x in last_state(tmp_path / "whole").weights.items())
    for key in ("loss", "grad_norm"):  # the blocks were gathered in bf16
        assert losses(tmp_path / "shards", key) == pytest.approx(losses(tmp_path / "whole", key), rel=0.01)


def test_adapters_are_drawn_beside_a_loaded_base_as_in_a_model_built_whole():
    config = DecoderConfig(31, hidden_size=32, layers=2, heads=2, kv_heads=1, head_size=16, intermediate_size=48)
    spec = lora.Lora(lora.find_modules(config, ["all-linear"], ""), rank=3)
    torch.manual_seed(1)
    whole = lora.adapted(config, spec, Plan(), False)
    model = copy.deepcopy(whole)
    for param in model.parameters():
        param.data.fill_(7)
    base = {name for name, param in model.named_parameters() if not param.requires_grad}

    torch.manual_seed(1)
    sharding.initialize_weights(model, loaded=base)
    for name, param in model.named_parameters():
        expected = torch.full_like(param, 7) if name in base else whole.get_parameter(name)
        assert torch.equal(param, expected), name


def test_without_a_shared_folder_rank_0_saves_for_all(tmp_path):
    envs = torchrun_envs(2)
    flags = ["--out", "run", "--engine", "zero1", "--optimizer", "muon", "--steps", 2]
    for rank in range(2):
        (tmp_path / f"node{rank}").mkdir()
    nodes = [Ranks(TOY, flags, [envs[rank]], cwd=tmp_path / f"node{rank}") for rank in range(2)]
    results = [node.wait() for node in nodes]
    assert [result.codes for result in results] == [[0], [0]] and "rank 0 saves for all" in results[0].out
    state = last_state(tmp_path / "node0" / "run")
    assert {*state.momentum, *state.exp_avg} == state.weights.keys() and not list((tmp_path / "node1").iterdir())
