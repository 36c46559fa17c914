"""The loop seen from inside one process."""

import sys

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from common import plot
from common.cli.errors import DryRunDone, Halt, UserError
from common.io.process_map import ordered_map
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from common.train.engine import Engine
from common.train.loop import Trainer
from common.train.optim import LossScale
from quintet_kernels import Plan, reference
from tests.common import toy
from tests.support import rows

# Ops whose result the host needs, so that on a GPU it would wait for the device.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "repeat_interleave.Tensor")


def train(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["toy", *map(str, flags)])
    toy.main()


@pytest.mark.parametrize("fp8", [None, "rows", "mx"])
def test_forward_and_backward_never_ask_the_device_for_a_value(fp8):
    """Meta tensors have no values, so any op that needs one raises."""
    with torch.device("meta"):
        model = FusedDecoder(DecoderConfig(31, 32, 2, 2, 1, 16, 48, qk_norm=True), Plan(torch.bfloat16, fp8=fp8))
    inputs = {name: x.to("meta") for name, x in toy.Counting(9, 3, 1).load([1, 2, 3]).inputs.items()}
    model.to("meta")(**inputs)[0].backward()
    assert all(param.grad is not None for param in model.parameters())


def test_a_step_waits_for_the_device_once(tmp_path, monkeypatch):
    waits, step, totals = [], Trainer.train_step, Engine.all_reduce

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            waits.extend(name for name in WAITING if name in str(op))
            return op(*args, **(kwargs or {}))

    def watched(*args):
        with Watch():
            return step(*args)

    # Only a CPU picks the rows. The test above takes the other devices' branch.
    monkeypatch.setattr(reference, "_zero_rows_", lambda x, which: x.masked_fill_(which[:, None], 0))
    monkeypatch.setattr(Trainer, "train_step", watched)
    monkeypatch.setattr(Engine, "all_reduce", lambda *args: waits.append("totals") or totals(*args))
    train(monkeypatch, "--out", tmp_path, "--steps", 2, "--accumulation", 2, "--precision", "fp8")
    assert waits == ["totals"] * 2


def test_running_out_of_memory_names_the_flags_that_help(tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(FusedDecoder, "forward", exhausted)
    with pytest.raises(Halt, match="out of memory.*--batch 2 --accumulation 12; or --recompute true"):
        train(monkeypatch, "--out", tmp_path, "--batch", 4)


def test_metrics_follow_the_contract_and_can_be_plotted_while_live(tmp_path, monkeypatch):
    train(monkeypatch, "--out", tmp_path, "--steps", 3)
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3] and len(rows(tmp_path, "val_loss")) == 2
    assert all(row[key] > 0 for row in rows(tmp_path) for key in ("loss", "lr", "grad_norm", "tokens_per_s"))
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    plot.main([str(tmp_path), str(tmp_path / "metrics.jsonl"), "--output", str(tmp_path / "a.png")])
    assert len(Image.open(tmp_path / "a.png").getcolors(2**24)) > 50
    with pytest.raises(UserError, match="Did you mean grad_norm"):
        plot.main([str(tmp_path), "--keys", "gradnorm"])


def test_the_loss_scale_halves_on_overflow_and_doubles_after_its_window():
    scale, history = LossScale(4, least=2, window=2), []
    for finite in (False, False, True, True):
        history.append((scale.update(finite), scale.value))
    assert history == [(True, 2), (False, 2), (False, 2), (False, 4)]


def test_ordered_map_keeps_order_and_reads_only_a_little_ahead():
    source = iter(range(1000))
    results = ordered_map(lambda x: x * x, source, 2, chunk=3)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9] and next(source) < 30
    results.close()


def test_a_dry_run_raises_a_system_exit_of_its_own_with_status_0(tmp_path, monkeypatch):
    with pytest.raises(SystemExit) as raised:
        train(monkeypatch, "--out", tmp_path / "run", "--dry_run")
    assert raised.type is DryRunDone
    assert raised.value.code == 0
    assert not (tmp_path / "run").exists()
