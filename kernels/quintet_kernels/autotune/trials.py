"""One trial: a candidate must agree with the reference op, is then timed, and must repeat its result.

N tokens, H query heads, G key/value heads, K head size.
"""

from __future__ import annotations

import copy
import importlib
import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import choices, reference
from quintet_kernels.attention import attention
from quintet_kernels.autotune.candidates import Entry, trial_lengths
from quintet_kernels.autotune.comparison import row_error, whole_error
from quintet_kernels.autotune.row_inputs import RowInputs
from quintet_kernels.choices import REFERENCE, TRITON, Kernel
from quintet_kernels.matmul import add_matmul, fp8_matmul
from quintet_kernels.operand import FP8, MX_BLOCK, Blocks, Operand, tiled_exponents
from quintet_kernels.plan import Plan
from quintet_kernels.rows import Rows
from quintet_kernels.shapes import AttentionShape, Shapes

SAMPLES = 5
CALLS_A_SAMPLE = 8
ROW_LIMIT_FACTOR = 3  # the worst row may have this many times the error that a whole result may
REPEATS = 2  # calls after the timed ones, whose results are compared with the first call's
# The worst row's change from one call to another. Our kernels may only add the fp32 parts of a split sum in another
# order. flash and cuDNN add up dq with atomics, which can change the last bit of any 16-bit value.
REPEAT_LIMIT = 1e-5
VENDOR_REPEAT_LIMIT = 0.01
# The second set of operands has a mean, in standard deviations. It makes terms count that cancel on random data.
MEAN = 1.0
FAST_SUM_OFFSET = 128  # what that mean adds, at most, to a sum that may stay in Hopper's accumulator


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
    error: float | None = None  # relative L2, against the reference
    milliseconds: float | None = None
    failure: str = ""  # why the candidate is dropped
    crashed: bool = False  # it broke the CUDA context, killed its process or hung
    transient: bool = False  # another start may find otherwise
    unfinished: bool = False  # it ran out of time or of memory, which need not be the kernel's fault


class Prepared(NamedTuple):
    """An op with its operands. `run` starts from the same values each time, also where a kernel overwrites them."""

    run: Callable[[], list[Tensor]]  # the candidate's results
    reference_op: Callable[[], list[Tensor]]  # what they should be
    call: Callable[[], object]  # what is timed


def _values(result: Any) -> Iterator[Tensor]:
    """The matrices in what a row kernel returns, in fp32."""
    if isinstance(result, Operand):
        is_mx = result.scale is not None and result.scale.dtype == torch.uint8
        yield reference.mx_values(result) if is_mx else result.values()
        yield from _values(result.turned)
    elif isinstance(result, Tensor):
        yield result.float()
    elif result is not None:
        for part in result:
            yield from _values(part)


def _prepare_row(trial: Trial, plan: Plan, mean: float) -> Prepared:
    op = trial.entry.op
    calls = getattr(RowInputs(plan, trial.shapes, trial.entry.tokens, trial.device, mean), op)()
    kernel = getattr(plan.ops, op)

    def results(function: Callable[..., Any]) -> list[Tensor]:
        found: list[Tensor] = []
        for call in calls:
            arguments = copy.deepcopy(call)  # some kernels overwrite an argument
            found += _values(function(*arguments))
            if op == "cross_entropy_":
                found.append(arguments[0])
        return found

    timed_arguments = copy.deepcopy(calls[0])
    return Prepared(lambda: results(kernel), lambda: results(getattr(reference, op)), lambda: kernel(*timed_arguments))


def operand_mean(role: str, terms: int) -> float:
    """The mean of an FP8 matmul's second set of operands.

    Hopper's accumulator cuts each term toward zero. At a mean of 1, a sum is 0.1% off after 512 terms without a
    promotion to fp32, and 1.2% after 2,048. A weight's gradient must be promoted, so it gets that mean. The other two
    matmuls may keep the fast sums, so their mean shrinks as the sum grows, and they err no more than without it.
    """
    if role == choices.WEIGHT_GRAD:
        return MEAN
    return min(MEAN, math.sqrt(FAST_SUM_OFFSET / terms))


def _in_uneven_blocks(x: Tensor) -> Operand:
    """MXFP8 whose blocks differ in size. On plain random data most have one scale, and a wrong index would not show."""
    exponents = torch.randint(4, (len(x), math.ceil(x.shape[1] / MX_BLOCK)), device=x.device)
    factors = torch.exp2(exponents.to(x.dtype)).repeat_interleave(MX_BLOCK, 1)
    return reference.quantize(x * factors[:, : x.shape[1]], Blocks.ROWS)


def _fp8_operands(plan: Plan, role: str, left: Tensor, right: Tensor) -> tuple[Operand, Operand]:
    """[m, k] and [n, k], laid out as our row kernels would hand them over."""
    aligned = importlib.import_module("quintet_kernels.gpu.tma").aligned
    if plan.fp8 == "mx":
        a = _in_uneven_blocks(left)
        b = _in_uneven_blocks(right)
        return Operand(aligned(a.data), tiled_exponents(a)), Operand(aligned(b.data), tiled_exponents(b))
    a = Operand(left.to(FP8)) if role == choices.WEIGHT_GRAD else reference.quantize(left, FP8)
    scale = torch.full((), 0.75, device=right.device)
    return Operand(aligned(a.data), a.scale), Operand(aligned(right.to(FP8)), scale)


def _random(rows: int, width: int, mean: float, trial: Trial) -> Tensor:
    return torch.randn(rows, width, device=trial.device, dtype=trial.plan.dtype).add_(mean)


def _prepare_sum(matmul: Callable[..., Tensor], expected: Tensor) -> Prepared:
    """For a weight's gradient. `matmul(into)` makes a new one in the first micro-batch, and adds to it after that."""
    timed_into = torch.zeros_like(expected)
    return Prepared(
        run=lambda: [matmul(None), matmul(-3 * expected)],
        reference_op=lambda: [expected, -2 * expected],
        call=lambda: matmul(timed_into),
    )


def _prepare_matmul(trial: Trial, plan: Plan, mean: float) -> Prepared:
    role = trial.entry.kind
    linear = trial.entry.linear
    assert linear
    tokens = trial.entry.tokens
    m, n, k = {
        choices.OUTPUT: (tokens, linear.outputs, linear.inputs),
        choices.INPUT_GRAD: (tokens, linear.inputs, linear.outputs),
        choices.WEIGHT_GRAD: (linear.outputs, linear.inputs, tokens),
    }[role]
    mean = min(mean, operand_mean(role, k))
    a, b = _fp8_operands(plan, role, _random(m, k, mean, trial), _random(n, k, mean, trial))
    gemm = fp8_matmul(plan, role, linear.outputs, linear.inputs)
    reference_op = reference.mx_gemm if plan.fp8 == "mx" else reference.gemm
    if role == choices.WEIGHT_GRAD:
        return _prepare_sum(lambda into: gemm(a, b, torch.float32, None, into), reference_op(a, b, torch.float32))
    bias = None
    if role == choices.OUTPUT and linear.bias:
        bias = torch.randn(n, device=trial.device) * math.sqrt(k)  # as large as the sums, so that its loss would show

    def run() -> list[Tensor]:
        return [gemm(a, b, plan.dtype, bias)]

    return Prepared(run, lambda: [reference_op(a, b, torch.float32, bias)], run)


def _prepare_add_matmul(trial: Trial, plan: Plan, mean: float) -> Prepared:
    linear = trial.entry.linear
    assert linear
    dy = _random(trial.entry.tokens, linear.outputs, mean, trial)
    x = _random(trial.entry.tokens, linear.inputs, mean, trial)
    return _prepare_sum(lambda into: add_matmul(plan, dy.T, x, into), dy.T.float() @ x.float())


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


def _in_even_rows(results: list[Tensor], rows: Rows, shape: AttentionShape) -> list[Tensor]:
    """Causal attention's results, with each token's row divided by the size that it has on random data.

    Query i averages i values, so its output and dq go as sqrt(1 / i). Key i of T gets a share 1 / j from each later
    query j, so dk and dv go as sqrt(1 / i - 1 / T). The last of 4,096 keys then has 1 / 200 of the usual size, and
    its loss would not show beside the other rows.
    """
    if not shape.causal:
        return results
    place = rows.positions.float()[:, None] + 1
    lengths = rows.starts.diff().repeat_interleave(rows.starts.diff(), output_size=len(place))[:, None]
    query_size = place.rsqrt()
    key_size = ((lengths + 1 - place) / (place * lengths)).sqrt()
    return [result / size for result, size in zip(results, (query_size, query_size, key_size, key_size))]


def _prepare_dropout(shape: AttentionShape, plan: Plan, device: torch.device) -> Prepared:
    """Each kernel draws its own mask. With equal scores and one-hot values it is the output, if no row is past K."""
    size = shape.head_size
    rows = Rows.of([size, size - 3] if shape.ragged else [size, size]).to(device)
    qkv, dout = _attention_inputs(shape, sum(rows.lengths), plan.dtype, device)

    def candidate(x: Tensor) -> Tensor:
        torch.manual_seed(1)
        return attention(x, rows, shape.heads, shape.kv_heads, plan, shape.causal, shape.dropout)

    def run() -> list[Tensor]:
        return _both_ways(candidate, qkv, dout, shape)

    def reference_op() -> list[Tensor]:
        probe = torch.zeros_like(qkv)
        one_hot = F.one_hot(rows.positions.long(), size)
        probe[:, (shape.heads + shape.kv_heads) * size :] = one_hot.repeat(1, shape.kv_heads)
        kept = _both_ways(candidate, probe, dout, shape)[0].unflatten(1, (shape.heads, size)) > 0
        return _both_ways(lambda x: _attention_with_mask(x, kept, rows, shape), qkv.float(), dout, shape)

    return Prepared(run, reference_op, run)


def _prepare_attention(trial: Trial, plan: Plan, mean: float) -> Prepared:
    assert not mean
    shape = trial.entry.attention
    assert shape
    rows = Rows.of(trial_lengths(shape)).to(trial.device)
    qkv, dout = _attention_inputs(shape, trial.entry.tokens, plan.dtype, trial.device)

    def attend(x: Tensor, under: Plan, dropout: float) -> list[Tensor]:
        def op(leaf: Tensor) -> Tensor:
            return attention(leaf, rows, shape.heads, shape.kv_heads, under, shape.causal, dropout)

        return _both_ways(op, x, dout, shape)

    with_dropout = _prepare_dropout(shape, plan, trial.device) if shape.dropout else None

    def run() -> list[Tensor]:
        results = _in_even_rows(attend(qkv, plan, 0.0), rows, shape)
        return results + with_dropout.run() if with_dropout else results

    def reference_op() -> list[Tensor]:
        results = _in_even_rows(attend(qkv.float(), Plan(), 0.0), rows, shape)
        return results + with_dropout.reference_op() if with_dropout else results

    return Prepared(run, reference_op, lambda: attend(qkv, plan, shape.dropout))


def _prepare(trial: Trial, mean: float) -> Prepared:
    plan = replace(trial.plan, choices={trial.entry.op: trial.kernel})
    by_kind = {"row": _prepare_row, "attention": _prepare_attention, "add_product": _prepare_add_matmul}
    return by_kind.get(trial.entry.kind, _prepare_matmul)(trial, plan, mean)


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


def _compare(found: list[Tensor], expected: list[Tensor], limit: float) -> Outcome:
    error = whole_error(found, expected)
    if not math.isfinite(error):
        return Outcome(failure="its result is not finite")
    if error > limit:
        return Outcome(error, failure=f"it differs from its reference by {error:.2g} (limit {limit:g})")
    worst = row_error(found, expected)
    row_limit = ROW_LIMIT_FACTOR * limit
    if worst > row_limit:
        return Outcome(error, failure=f"its worst row or column is off by {worst:.2g} (limit {row_limit:g})")
    return Outcome(error)


def _check_and_time(trial: Trial) -> Outcome:
    """On random operands without a mean: the comparison with the reference, the timing, and then the repeated calls."""
    run, reference_op, call = _prepare(trial, mean=0.0)
    first = run()
    outcome = _compare(first, reference_op(), trial.entry.limit)
    if outcome.failure:
        return outcome
    elapsed = milliseconds(call, trial.device) if trial.timed else None
    limit = REPEAT_LIMIT if trial.kernel.name == TRITON.name else VENDOR_REPEAT_LIMIT
    for _ in range(REPEATS):
        change = row_error(run(), first)
        if not change <= limit:
            return replace(outcome, failure=f"a later call differs from its first by {change:.2g} (limit {limit:g})")
    return replace(outcome, milliseconds=elapsed)


def _all_checks(trial: Trial) -> Outcome:
    outcome = _check_and_time(trial)
    # Attention gets no mean. With one, dq is a small difference of large terms, and 16 bits alone pass the limit.
    if outcome.failure or trial.entry.kind == "attention":
        return outcome
    run, reference_op, _ = _prepare(trial, MEAN)
    with_mean = _compare(run(), reference_op(), trial.entry.limit)
    if with_mean.failure:
        return replace(with_mean, failure=f"on operands with a mean, {with_mean.failure}")
    return outcome


def run_trial(trial: Trial) -> Outcome:
    assert trial.kernel != REFERENCE
    try:
        with torch.random.fork_rng([trial.device] if trial.device.type == "cuda" else []), torch.enable_grad():
            # Each trial has operands of its own, or memory that a kernel fails to write could hold the right
            # result of the candidate before it.
            torch.manual_seed(zlib.crc32(f"{trial.entry.op} {trial.kernel}".encode()))
            return _all_checks(trial)
    except Exception as failure:  # a kernel may fail to compile, to launch or to run, each in its own way
        crashed = context_is_broken(trial.device)
        no_memory = isinstance(failure, torch.cuda.OutOfMemoryError)
        transient = crashed or no_memory or isinstance(failure, OSError)
        return Outcome(failure=describe_failure(failure), crashed=crashed, transient=transient, unfinished=no_memory)
