"""The start-up check drops each planted fault, and nothing that a correct kernel does on a GPU."""

from dataclasses import replace

import pytest
import torch

from common.models.cost import kernel_shapes
from quintet_kernels import Plan, vendor
from quintet_kernels.autotune.candidates import entries
from quintet_kernels.autotune.trials import Trial, run_trial
from quintet_kernels.choices import Kernel
from quintet_kernels.gpu import tiles
from tests.kernels import accumulator
from tests.kernels.faults import (
    BATCH,
    CHECKS,
    FAULTS,
    NARROW,
    ONE_ROW,
    WEIGHT_GRAD,
    Fault,
    hopper_sums,
    no_fault,
    outcome_of,
)
from tests.kernels.oracle import BF16

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_is_dropped_by_its_check(device, fault):
    outcome = outcome_of(fault, device)
    assert outcome.failure.startswith(CHECKS[fault.check]) and outcome.milliseconds is None


@pytest.mark.parametrize("fault", [one for one in FAULTS if one.check == "repeat"], ids=lambda fault: fault.name)
def test_a_fault_that_begins_while_it_is_timed_is_dropped(device, fault):
    outcome = outcome_of(fault, device, timed=True)
    assert outcome.failure.startswith(CHECKS["repeat"]) and outcome.milliseconds is None


@pytest.mark.parametrize("fault", {(one.op, one.shapes): one for one in FAULTS}.values(), ids=lambda fault: fault.op)
@pytest.mark.exhaustive
def test_the_stand_in_without_its_fault_is_correct(device, fault):
    outcome = outcome_of(fault._replace(faulty=no_fault), device, timed=True)
    assert not outcome.failure and outcome.milliseconds > 0


def assert_sound(device, op, shapes, kernel):
    assert not outcome_of(Fault("", "", op, shapes, kernel), device).failure


@pytest.mark.parametrize(
    ("rows", "every"),
    [(4, 128), (4, 512), pytest.param(16, 128, marks=exhaustive), pytest.param(16, 512, marks=exhaustive)],
)
def test_a_promoted_weight_gradient_is_correct_on_hopper(device, rows, every):
    assert_sound(device, WEIGHT_GRAD, kernel_shapes(NARROW, rows, 4096, varlen=False), hopper_sums(every))


@pytest.mark.parametrize("terms", [128, 2560, 6912, pytest.param(28672, marks=exhaustive)])
def test_the_fast_sums_of_an_output_and_an_input_gradient_are_correct_on_hopper(device, terms):
    shapes = kernel_shapes(replace(NARROW, intermediate_size=terms), 1, 32, varlen=False)
    assert_sound(device, f"output 32x{terms}", shapes, hopper_sums(None))
    assert_sound(device, f"input_grad {2 * terms}x32", shapes, hopper_sums(None))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the accumulator is the interpreter's model of it")
@pytest.mark.parametrize("name", ["triton", "scaled_mm"])
def test_the_real_weight_gradients_pass_on_hopper_only_because_they_are_promoted(device, monkeypatch, name):
    monkeypatch.setattr(accumulator, "enabled", True)
    plan = Plan(BF16, True, "rows")
    shapes = kernel_shapes(NARROW, 1, 8192, varlen=False)
    (entry,) = [entry for entry in entries(plan, shapes, 89, device) if entry.op == WEIGHT_GRAD]
    kernel = Kernel(name, ((32, 32, 256, 2, 4, 1),) if name == "triton" else ())
    trial = Trial(plan, shapes, entry, kernel, device, timed=False)
    assert not run_trial(trial).failure

    for module in (tiles, vendor):
        monkeypatch.setattr(module, "needs_promotion", lambda terms, dtype: False)
    assert run_trial(trial).failure.startswith(CHECKS["mean"])


def test_a_split_sum_may_add_its_parts_in_any_order(device):
    def in_any_order(correct, call, a, b, dtype, bias, into):
        into = torch.zeros(len(a.data), len(b.data)) if into is None else into
        for part in torch.randperm(8).tolist():
            terms = slice(2048 * part, 2048 * (part + 1))
            correct(a._replace(data=a.data[:, terms]), b._replace(data=b.data[:, terms]), dtype, bias, into)
        return into

    assert_sound(device, WEIGHT_GRAD, BATCH, in_any_order)


def test_a_vendors_attention_may_change_the_last_bit_of_its_gradient(device):
    def with_atomics(correct, call, qkv, *rest):
        qkv = qkv.view_as(qkv)
        qkv.register_hook(lambda grad: (grad.view(torch.int16) ^ (torch.rand(grad.shape) < 0.5)).view(grad.dtype))
        return correct(qkv, *rest)

    assert_sound(device, "attention", ONE_ROW, with_atomics)
