"""Faults of the kinds that Triton's interpreter hides, planted in stand-ins for the kernels.

The stand-ins are PyTorch, so that a trial can have a real micro-batch's tokens. Each fault is a function of the correct
stand-in and its arguments. `python -m tests.kernels.faults` prints what the start-up check says of each.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from common.models.config import DecoderConfig
from common.models.cost import kernel_shapes
from quintet_kernels import Plan, Shapes, gpu, reference
from quintet_kernels.attention import WITH_TORCHS_BACKWARD
from quintet_kernels.autotune.candidates import entries
from quintet_kernels.autotune.trials import Trial, run_trial
from quintet_kernels.choices import FLASH, TRITON
from quintet_kernels.operand import plain_exponents
from tests.kernels import accumulator
from tests.kernels.oracle import BF16

NARROW = DecoderConfig(1000, 32, 1, 2, 1, 16, 48)
BATCH = kernel_shapes(NARROW, 4, 4096, varlen=False)  # the 2.39B model's 16,384 tokens
ONE_ROW = kernel_shapes(NARROW, 1, 4096, varlen=False)
PACKED = kernel_shapes(NARROW, 2, 2048)
WIDE = kernel_shapes(replace(NARROW, hidden_size=2560, intermediate_size=6912), 1, 1024, varlen=False)
MANY_OUTPUTS = kernel_shapes(replace(NARROW, intermediate_size=6912), 1, 256, varlen=False)
LAYER_NORM = replace(WIDE, intermediate_size=0, hidden_size=4096)

# How the failure of each check begins.
CHECKS = {
    "whole": "it differs from its reference",
    "finite": "its result is not finite",
    "worst row": "its worst row or column is off",
    "repeat": "a later call differs from its first",
    "mean": "on operands with a mean",
}


class Fault(NamedTuple):
    name: str
    check: str  # which catches it
    op: str
    shapes: Shapes
    faulty: Callable
    recipe: str | None = "rows"


def gemm(a, b, dtype, bias=None, into=None, **_):
    reference_op = reference.mx_gemm if b.scale.dtype == torch.uint8 else reference.gemm
    return reference_op(a, b, dtype, bias, into)


def outcome_of(fault, device, timed=False):
    """The trial of the fault's op, with the faulty stand-in as the candidate."""
    plan = Plan(BF16, True, fault.recipe)
    (entry,) = [entry for entry in entries(plan, fault.shapes, 89, device) if entry.op == fault.op]
    calls = itertools.count(1)

    def planted_in(correct):
        return lambda *arguments, **_: fault.faulty(correct, next(calls), *arguments)

    if entry.kind == "attention":
        patch = mock.patch.dict(WITH_TORCHS_BACKWARD, {FLASH: planted_in(WITH_TORCHS_BACKWARD[FLASH])})
    elif entry.kind == "row":
        patch = mock.patch.object(gpu, fault.op, planted_in(getattr(reference, fault.op)))
    else:
        patch = mock.patch.object(gpu, "mx_gemm" if fault.recipe == "mx" else "gemm", planted_in(gemm))
    with patch:
        kernel = FLASH if entry.kind == "attention" else TRITON
        return run_trial(Trial(plan, fault.shapes, entry, kernel, device, timed))


def no_fault(correct, call, *arguments):
    return correct(*arguments)


def filled(where, value=0.0, when=lambda call: True):
    """The first result has `value` at `where`, in the calls that `when` picks."""

    def faulty(correct, call, *arguments):
        result = correct(*arguments)
        if when(call):
            tree_leaves(result)[0][where] = value
        return result

    return faulty


def gradient_filled(where, when=lambda call: True):
    """Attention's gradient [tokens, dq | dk | dv] is zero at `where`."""

    def zeroed(grad):
        grad = grad.clone()
        grad[where] = 0
        return grad

    def faulty(correct, call, qkv, *rest):
        qkv = qkv.view_as(qkv)
        if when(call):
            qkv.register_hook(zeroed)
        return correct(qkv, *rest)

    return faulty


def reads_one_stage_too_early(correct, call, a, b, *rest):
    """From the third call on, one tile reads eight of its 16,384 terms before they have arrived."""
    if call >= 3:
        a = a._replace(data=a.data.clone())
        a.data[:16, 4096:4104] = a.data[:16, :8]
    return correct(a, b, *rest)


def keeps_its_first_scale(scales, correct, call, a, b, *rest):
    if call == 1:
        scales[:] = [a.scale]
    return correct(a._replace(scale=scales[0]), b, *rest)


def adds_to_an_uncleared_buffer(buffers, correct, call, a, b, dtype, bias, into):
    """The parts of a split sum are added into a buffer that is zero only the first time."""
    if into is not None:
        return correct(a, b, dtype, bias, into)
    if call == 1:
        buffers[:] = [torch.zeros(len(a.data), len(b.data))]
    return correct(a, b, dtype, bias, buffers[0]).clone()


def takes_the_scales_of_the_block_before(correct, call, a, b, *rest):
    """In the last block of the last eight rows."""
    exponents = plain_exponents(a).clone()
    exponents[-8:, -1] = exponents[-8:, -2]
    return correct(a._replace(scale=exponents), b, *rest)


def hopper_sums(every, parts=1):
    """The matmul in Hopper's accumulator, cut into `parts`, and promoted to fp32 after `every` terms."""

    def faulty(correct, call, a, b, dtype, bias=None, into=None):
        terms = every or math.ceil(a.data.shape[1] / parts)
        matmul = accumulator.matmul(a.data.cpu(), b.data.cpu(), terms).to(a.data.device) * b.scale
        if a.scale is not None:
            matmul *= a.scale[:, None]
        return matmul.to(dtype) if into is None else into.add_(matmul)

    return faulty


def last_query_sees_the_next_row(correct, call, qkv, rows, *rest):
    """The first row's last token is taken for the second row's first."""
    lengths = (rows.lengths[0] - 1, rows.lengths[1] + 1)
    moved = correct(qkv, type(rows).of(lengths).to(qkv.device), *rest)
    out = correct(qkv, rows, *rest).clone()
    out[lengths[0]] = moved[lengths[0]]
    return out


def last_rows_have_the_scale_before(correct, call, *arguments):
    result = correct(*arguments)
    result.scale[-4:] = result.scale[-5:-1].clone()
    return result


def last_token_is_not_transposed(correct, call, dy, x):
    dy_transposed, x_transposed = correct(dy, x)
    x_transposed.data[:, -1] = 0
    return dy_transposed, x_transposed


def row_sum_is_read_before_it_is_written(correct, call, dnormed, dtotal, total, weight, eps, to, branch, *into):
    """The norm's gradient lacks its term along the input, which is a sum over the row."""
    _, _, dweight, again = correct(dnormed, dtotal, total, weight, eps, to, branch, *into)
    dx = dnormed.float() * weight * (total.square().mean(1, keepdim=True) + eps).rsqrt()
    if dtotal is not None:
        dx += dtotal
    return dx, reference.quantize(dx, branch), dweight, again


def variance_counts_the_padding(correct, call, x, branch, weight, bias, eps, dtype):
    """512 columns past the row's end are read as zeros, and are centred with the rest."""
    total = x if branch is None else x + branch
    mean = total.mean(1, keepdim=True)
    variance = total.var(1, correction=0, keepdim=True) + mean.square() * 512 / total.shape[1]
    normed = (total - mean) * (variance + eps).rsqrt() * weight + bias
    return total, normed, normed.to(dtype)


OUTPUT = "output 64x32"
WEIGHT_GRAD = "weight_grad 32x32"
DK_AND_DV = slice(32, None)
FAULTS = [
    # A tail's mask.
    Fault("a matmul's last row of 16,384 is zero", "worst row", OUTPUT, BATCH, filled(-1)),
    Fault("a matmul's last column of 13,824 is zero", "worst row", "output 13824x32", MANY_OUTPUTS, filled((..., -1))),
    Fault(
        "dk and dv are zero for the last 256 of 4,096 tokens",
        "whole",
        "attention",
        ONE_ROW,
        gradient_filled((slice(-256, None), DK_AND_DV)),
    ),
    Fault("dk and dv are zero for the last token", "worst row", "attention", BATCH, gradient_filled((-1, DK_AND_DV))),
    Fault("dq is zero for the last token", "worst row", "attention", BATCH, gradient_filled((-1, slice(32)))),
    Fault("a row's last query falls into the next row", "whole", "attention", PACKED, last_query_sees_the_next_row),
    Fault("SwiGLU's last row of 1,024 is zero", "worst row", "swiglu", WIDE, filled(-1)),
    Fault("a transpose loses its last token", "worst row", "transpose_pair", BATCH, last_token_is_not_transposed),
    Fault("LayerNorm's variance counts the padding", "mean", "add_layer_norm", LAYER_NORM, variance_counts_the_padding),
    # A missing barrier.
    Fault("a matmul is NaN from its second call on", "repeat", OUTPUT, BATCH, filled(..., math.nan, lambda n: n > 1)),
    Fault("one value of a matmul is NaN", "finite", OUTPUT, BATCH, filled((9000, 7), math.nan)),
    Fault("a weight gradient reads a stage too early", "repeat", WEIGHT_GRAD, BATCH, reads_one_stage_too_early),
    Fault(
        "attention loses one token's dq in every second call",
        "repeat",
        "attention",
        ONE_ROW,
        gradient_filled((3000, slice(32)), lambda call: call % 2 == 0),
    ),
    Fault("RoPE loses a value in later calls", "repeat", "rotate", BATCH, filled((500, 3), 0.0, lambda n: n > 1)),
    Fault(
        "RMSNorm's backward reads its row sum too early",
        "mean",
        "norm_backward",
        replace(WIDE, hidden_size=4096),
        row_sum_is_read_before_it_is_written,
    ),
    # A stale buffer.
    Fault(
        "a split sum's buffer is not cleared", "repeat", WEIGHT_GRAD, BATCH, partial(adds_to_an_uncleared_buffer, [])
    ),
    Fault("a matmul keeps its first call's scales", "mean", OUTPUT, BATCH, partial(keeps_its_first_scale, [])),
    # A scale that is off by one.
    Fault(
        "MXFP8's last scale is off by one block in 8 rows",
        "worst row",
        "input_grad 1024x32",
        kernel_shapes(replace(NARROW, intermediate_size=512), 2, 4096, varlen=False),
        takes_the_scales_of_the_block_before,
        "mx",
    ),
    Fault("SwiGLU's last scales are off by one row", "worst row", "swiglu", PACKED, last_rows_have_the_scale_before),
    # Hopper's accumulator.
    Fault("a weight gradient is not promoted", "mean", WEIGHT_GRAD, BATCH, hopper_sums(None)),
    Fault("a weight gradient is split in 8, but not promoted", "mean", WEIGHT_GRAD, BATCH, hopper_sums(None, parts=8)),
]


if __name__ == "__main__":
    gpu.tiles.describe = lambda device: (90, 2)
    for fault in FAULTS:
        print(f"{fault.name:55}{outcome_of(fault, torch.device('cpu')).failure or 'NOT CAUGHT'}", flush=True)
