"""One trial: a candidate runs its op beside the twin, and is timed only if they agree.

N tokens, H query heads, G key/value heads, K head size.
"""

from __future__ import annotations

import copy
import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import choices, twins
from quintet_kernels.attention import attention
from quintet_kernels.choices import TWIN, Kernel
from quintet_kernels.operand import FP8, Blocks, Operand, tiled_exponents
from quintet_kernels.plan import Plan
from quintet_kernels.products import add_product, fp8_product
from quintet_kernels.race.entries import Entry, trial_lengths
from quintet_kernels.race.row_inputs import RowInputs
from quintet_kernels.rows import Rows
from quintet_kernels.shapes import AttentionShape, Shapes

SAMPLES = 5
CALLS_A_SAMPLE = 8


@dataclass(frozen=True)
class Trial:
    plan: Plan
    shapes: Shapes
    entry: Entry
    kernel: Kernel
    device: torch.device
    timed: bool


@dataclass(frozen=True)
class Outcome:
    error: float | None = None  # relative L2, against the twin
    milliseconds: float | None = None
    failure: str = ""  # why the candidate is dropped
    crashed: bool = False  # it broke the CUDA context, killed its process or hung
    transient: bool = False  # another start may find otherwise


class Prepared(NamedTuple):
    pairs: list[tuple[Tensor, Tensor]]  # each of the candidate's results with the twin's
    call: Callable[[], object]  # what is timed


def _values(result: Any) -> Iterator[Tensor]:
    """The matrices in what a row kernel returns, in fp32."""
    if isinstance(result, Operand):
        is_mx = result.scale is not None and result.scale.dtype == torch.uint8
        yield twins.mx_values(result) if is_mx else result.values()
        yield from _values(result.turned)
    elif isinstance(result, Tensor):
        yield result.float()
    elif result is not None:
        for part in result:
            yield from _values(part)


def _prepare_row(trial: Trial, plan: Plan) -> Prepared:
    op = trial.entry.op
    calls = getattr(RowInputs(plan, trial.shapes, trial.entry.tokens, trial.device), op)()
    kernel = getattr(plan.ops, op)
    pairs: list[tuple[Tensor, Tensor]] = []
    for call in calls:
        ours = copy.deepcopy(call)  # some kernels overwrite an argument
        theirs = copy.deepcopy(call)
        pairs += zip(_values(kernel(*ours)), _values(getattr(twins, op)(*theirs)), strict=True)
        if op == "cross_entropy_":
            pairs.append((ours[0], theirs[0]))
    return Prepared(pairs, lambda: kernel(*calls[0]))


def _fp8_operands(plan: Plan, role: str, m: int, n: int, k: int, device: torch.device) -> tuple[Operand, Operand]:
    """[m, k] and [n, k], laid out as our row kernels would hand them over."""
    aligned = importlib.import_module("quintet_kernels.gpu.tma").aligned
    left = torch.randn(m, k, device=device, dtype=plan.dtype)
    right = torch.randn(n, k, device=device, dtype=plan.dtype)
    if plan.fp8 == "mx":
        a = twins.quantize(left, Blocks.ROWS)
        b = twins.quantize(right, Blocks.ROWS)
        return Operand(aligned(a.data), tiled_exponents(a)), Operand(aligned(b.data), tiled_exponents(b))
    a = Operand(left.to(FP8)) if role == choices.WEIGHT_GRAD else twins.quantize(left, FP8)
    return Operand(aligned(a.data), a.scale), Operand(aligned(right.to(FP8)), torch.full((), 0.75, device=device))


def _sum_pairs(product: Callable[..., Tensor], expected: Tensor) -> Prepared:
    """For a weight's gradient. `product(into)` makes a new one in the first micro-batch, and adds to it after that."""
    into = -3 * expected
    pairs = [(product(None), expected), (product(into).clone(), -2 * expected)]
    return Prepared(pairs, lambda: product(into))


def _prepare_product(trial: Trial, plan: Plan) -> Prepared:
    role = trial.entry.kind
    linear = trial.entry.linear
    assert linear
    tokens = trial.entry.tokens
    m, n, k = {
        choices.OUTPUT: (tokens, linear.outputs, linear.inputs),
        choices.INPUT_GRAD: (tokens, linear.inputs, linear.outputs),
        choices.WEIGHT_GRAD: (linear.outputs, linear.inputs, tokens),
    }[role]
    a, b = _fp8_operands(plan, role, m, n, k, trial.device)
    gemm = fp8_product(plan, role, linear.outputs, linear.inputs)
    twin = twins.mx_gemm if plan.fp8 == "mx" else twins.gemm
    if role == choices.WEIGHT_GRAD:
        return _sum_pairs(lambda into: gemm(a, b, torch.float32, None, into), twin(a, b, torch.float32))
    bias = None
    if role == choices.OUTPUT and linear.bias:
        bias = torch.randn(n, device=trial.device) * math.sqrt(k)  # as large as the sums, so that its loss would show
    pairs = [(gemm(a, b, plan.dtype, bias), twin(a, b, torch.float32, bias))]
    return Prepared(pairs, lambda: gemm(a, b, plan.dtype, bias))


def _prepare_add_product(trial: Trial, plan: Plan) -> Prepared:
    linear = trial.entry.linear
    assert linear
    dy = torch.randn(trial.entry.tokens, linear.outputs, device=trial.device, dtype=plan.dtype)
    x = torch.randn(trial.entry.tokens, linear.inputs, device=trial.device, dtype=plan.dtype)
    return _sum_pairs(lambda into: add_product(plan, dy.T, x, into), dy.T.float() @ x.float())


def _both_ways(op: Callable[[Tensor], Tensor], qkv: Tensor, dout: Tensor, shape: AttentionShape) -> list[Tensor]:
    """Attention's output and, if it trains, dq, dk and dv."""
    qkv = qkv.detach().requires_grad_(shape.backward)
    out = op(qkv)
    if not shape.backward:
        return [out]
    (dqkv,) = torch.autograd.grad(out, qkv, dout.to(out.dtype))
    widths = [count * shape.head_size for count in (shape.heads, shape.kv_heads, shape.kv_heads)]
    return [out.detach(), *dqkv.split(widths, 1)]


def _attention_inputs(shape: AttentionShape, tokens: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """qkv, and the gradient of the output."""
    counts = (shape.heads + 2 * shape.kv_heads, shape.heads)
    return [torch.randn(tokens, count * shape.head_size, device=device, dtype=dtype) for count in counts]


def _attention_with_mask(qkv: Tensor, kept: Tensor, rows: Rows, shape: AttentionShape) -> Tensor:
    """The definition of attention with dropout, given the mask `kept` [N, H, keys]."""
    outputs = []
    for row, mask in zip(qkv.split(list(rows.lengths)), kept.split(list(rows.lengths))):
        by_head = row.unflatten(1, (-1, shape.head_size)).transpose(0, 1)  # [H + 2G, T, K]
        q, k, v = by_head.split([shape.heads, shape.kv_heads, shape.kv_heads])
        k = k.repeat_interleave(shape.heads // shape.kv_heads, 0)
        v = v.repeat_interleave(shape.heads // shape.kv_heads, 0)
        scores = q @ k.mT / math.sqrt(shape.head_size)
        if shape.causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(1)
        p = torch.where(mask.transpose(0, 1)[:, :, : len(row)], scores.softmax(2) / (1 - shape.dropout), 0.0)
        outputs.append((p @ v).transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _dropout_pairs(shape: AttentionShape, plan: Plan, device: torch.device) -> Iterable[tuple[Tensor, Tensor]]:
    """Each kernel draws its own mask. With equal scores and one-hot values it is the output, if no row is past K."""
    size = shape.head_size
    rows = Rows.of([size, size - 3] if shape.ragged else [size, size]).to(device)
    qkv, dout = _attention_inputs(shape, sum(rows.lengths), plan.dtype, device)

    def candidate(x: Tensor) -> Tensor:
        torch.manual_seed(1)
        return attention(x, rows, shape.heads, shape.kv_heads, plan, shape.causal, shape.dropout)

    probe = torch.zeros_like(qkv)
    one_hot = F.one_hot(rows.positions.long(), size)
    probe[:, (shape.heads + shape.kv_heads) * size :] = one_hot.repeat(1, shape.kv_heads)
    kept = _both_ways(candidate, probe, dout, shape)[0].unflatten(1, (shape.heads, size)) > 0
    expected = _both_ways(lambda x: _attention_with_mask(x, kept, rows, shape), qkv.float(), dout, shape)
    return zip(_both_ways(candidate, qkv, dout, shape), expected)


def _prepare_attention(trial: Trial, plan: Plan) -> Prepared:
    shape = trial.entry.attention
    assert shape
    rows = Rows.of(trial_lengths(shape)).to(trial.device)
    qkv, dout = _attention_inputs(shape, trial.entry.tokens, plan.dtype, trial.device)

    def run(x: Tensor, under: Plan, dropout: float) -> list[Tensor]:
        def op(leaf: Tensor) -> Tensor:
            return attention(leaf, rows, shape.heads, shape.kv_heads, under, shape.causal, dropout)

        return _both_ways(op, x, dout, shape)

    pairs = list(zip(run(qkv, plan, 0.0), run(qkv.float(), Plan(), 0.0)))
    if shape.dropout:
        pairs += _dropout_pairs(shape, plan, trial.device)
    return Prepared(pairs, lambda: run(qkv, plan, shape.dropout))


def _worst_error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    errors = []
    for found, expected in pairs:
        if found.shape != expected.shape:
            raise ValueError(f"its result is {list(found.shape)}, and the twin's {list(expected.shape)}")
        errors.append((found.float() - expected).norm() / expected.float().norm().clamp_min(1e-30))
    return float(torch.stack(errors).max())  # NaN if any is


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median time of a call among others back to back, as in training: a slow launch counts too."""
    if device.type != "cuda":
        begun = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - begun)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    for mark in marks:  # the calls before the first mark wake the GPU's clocks
        for _ in range(CALLS_A_SAMPLE):
            call()
        mark.record()
    torch.cuda.synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in zip(marks, marks[1:])) / CALLS_A_SAMPLE


def context_is_broken(device: torch.device) -> bool:
    """After a kernel faults, every later use of the GPU in that process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def describe_failure(error: BaseException) -> str:
    """One line. CUDA's errors give their cause first, and Triton's compiler gives it last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    cause = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    return f"{type(error).__name__}: {cause[:300]}"


def run_trial(trial: Trial) -> Outcome:
    entry = trial.entry
    assert trial.kernel != TWIN
    plan = replace(trial.plan, choices={entry.op: trial.kernel})
    by_kind = {"row": _prepare_row, "attention": _prepare_attention, "add_product": _prepare_add_product}
    prepare = by_kind.get(entry.kind, _prepare_product)
    try:
        with torch.random.fork_rng([trial.device] if trial.device.type == "cuda" else []), torch.enable_grad():
            torch.manual_seed(0)
            pairs, call = prepare(trial, plan)
            error = _worst_error(pairs)
            if not math.isfinite(error):
                return Outcome(failure="its result is not finite")
            if error > entry.limit:
                return Outcome(error, failure=f"it differs from its twin by {error:.2g} (limit {entry.limit:g})")
            return Outcome(error, milliseconds(call, trial.device) if trial.timed else None)
    except Exception as failure:  # a kernel may fail to compile, to launch or to run, each in its own way
        crashed = context_is_broken(trial.device)
        transient = crashed or isinstance(failure, (torch.cuda.OutOfMemoryError, OSError))
        return Outcome(failure=describe_failure(failure), crashed=crashed, transient=transient)
