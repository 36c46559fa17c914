"""Which ops a model has under a plan, and the kernels that may run each."""

from __future__ import annotations

import importlib
from dataclasses import dataclass

import torch

from quintet_kernels import choices
from quintet_kernels.attention import KERNEL_HEAD_SIZES, default_attention, flash_takes
from quintet_kernels.choices import ADDMM, CUDNN, CUDNN_PADDED, FLASH, SCALED_MM, TRITON, Kernel, Tile
from quintet_kernels.matmul import default_matmul
from quintet_kernels.plan import AMPERE, Plan
from quintet_kernels.shapes import AttentionShape, LinearShape, Shapes

MAX_TOKENS = 65536  # a larger micro-batch is timed with fewer sequences: by then each kernel fills the GPU
ROW_TOKENS = 1024  # of a row kernel's trial. Its binary does not depend on their number
# Relative L2 errors against the reference. A matmul gets the same operands, so only its sums differ: an H200 gave
# 3.5e-3. Where a kernel writes FP8, a last-bit difference can move a value by a whole step.
MATMUL_LIMIT = 0.01
LIMIT = 0.02
FP8_LIMIT = 0.06


@dataclass(frozen=True)
class Entry:
    """One op with its candidates."""

    op: str  # its key in `Plan.choices`
    kind: str  # "row", "attention", "add_product", or one of a linear layer's three roles
    candidates: tuple[Kernel, ...]  # the table's default comes first
    limit: float
    tokens: int
    linear: LinearShape | None = None
    attention: AttentionShape | None = None

    @property
    def is_fp8_matmul(self) -> bool:
        return self.kind in (choices.OUTPUT, choices.INPUT_GRAD, choices.WEIGHT_GRAD)


def trial_lengths(shape: AttentionShape) -> tuple[int, ...]:
    """The rows of a trial. Ragged ones are of two odd lengths, around the typical one."""
    rows = max(1, min(shape.rows, MAX_TOKENS // shape.length))
    if not shape.ragged:
        return (shape.length,) * rows
    if rows == 1:
        return (shape.length | 1,)
    short = (shape.length * 3 // 4) | 1
    long = (shape.length * 5 // 4) | 1
    return tuple(short if row % 2 else long for row in range(rows))


def _default_first(default: Kernel, candidates: list[Kernel]) -> tuple[Kernel, ...]:
    return tuple(sorted(dict.fromkeys(candidates), key=lambda kernel: kernel.name != default.name))


def _our_attention(head_size: int, arch: int, device: torch.device) -> list[Kernel]:
    tiles = importlib.import_module("quintet_kernels.gpu.tiles")
    options = [tiles.attention_tiles(head_size, device), *tiles.other_attention_tiles(head_size, arch, device)]
    return [Kernel(TRITON.name, option) for option in options]


def _attention_entry(plan: Plan, shape: AttentionShape, arch: int, device: torch.device) -> Entry:
    candidates = []
    if plan.triton and shape.head_size in KERNEL_HEAD_SIZES:
        candidates += _our_attention(shape.head_size, arch, device)
    if flash_takes(shape.head_size):
        candidates.append(FLASH)
        if not shape.dropout and not shape.ragged:
            candidates.append(CUDNN)
        elif not shape.dropout and shape.causal:
            candidates.append(CUDNN_PADDED)
    lengths = trial_lengths(shape)
    default = default_attention(plan, shape.head_size, lengths, shape.dropout)
    op = choices.ATTENTION if shape.backward else choices.ATTENTION_WITHOUT_GRAD
    return Entry(op, "attention", _default_first(default, candidates), LIMIT, sum(lengths), attention=shape)


def _matmul_entry(plan: Plan, role: str, linear: LinearShape, tokens: int, arch: int, device: torch.device) -> Entry:
    tiles = importlib.import_module("quintet_kernels.gpu.tiles")
    matmul = "mx_gemm" if plan.fp8 == "mx" else "gemm"
    dtype = torch.float32 if role == choices.WEIGHT_GRAD else plan.dtype
    terms = {choices.OUTPUT: linear.inputs, choices.INPUT_GRAD: linear.outputs, choices.WEIGHT_GRAD: tokens}[role]
    options: list[Tile] = [tiles.matmul_tile(matmul, dtype, device, terms)]
    options += tiles.other_matmul_tiles(matmul, dtype, arch, terms)
    ours = [Kernel(TRITON.name, (tile,)) for tile in options]
    candidates = _default_first(default_matmul(plan), [*ours, SCALED_MM])
    op = choices.matmul_op(role, linear.outputs, linear.inputs)
    return Entry(op, role, candidates, MATMUL_LIMIT, tokens, linear=linear)


def _row_entries(plan: Plan, shapes: Shapes) -> list[Entry]:
    if shapes.intermediate_size:
        forward = ["add_norm", "rotate", "swiglu"]
        backward = ["norm_backward", "rotate_backward", "swiglu_backward"]
    else:
        forward = ["add_layer_norm"]
        backward = ["layer_norm_backward"]
    ops = forward + backward if shapes.backward else forward
    if shapes.classes:
        ops.append("cross_entropy_")
    if plan.fp8:
        ops.append("quantize")
    if plan.fp8 == "rows":
        ops.append("quantize_weight")
    if plan.fp8 == "rows" and shapes.backward:
        ops.append("transpose_pair")

    never_fp8 = ("rotate", "cross_entropy_", "add_layer_norm", "layer_norm_backward")
    tokens = min(shapes.tokens, ROW_TOKENS)
    if shapes.attentions[0].ragged:
        tokens |= 1  # Triton compiles another binary for sizes that 16 divides
    return [Entry(op, "row", (TRITON,), FP8_LIMIT if plan.fp8 and op not in never_fp8 else LIMIT, tokens) for op in ops]


def entries(plan: Plan, shapes: Shapes, arch: int, device: torch.device) -> list[Entry]:
    """The ops that have a kernel other than their reference. Those that take most of a step's time come first."""
    found = []
    tokens = sum(trial_lengths(shapes.attentions[0]))
    if arch >= AMPERE and plan.dtype != torch.float32:
        found += [_attention_entry(plan, shape, arch, device) for shape in shapes.attentions]
    if plan.fp8 and plan.triton:
        roles = (choices.OUTPUT, choices.INPUT_GRAD, choices.WEIGHT_GRAD) if shapes.backward else (choices.OUTPUT,)
        for linear in shapes.linears:
            found += [_matmul_entry(plan, role, linear, tokens, arch, device) for role in roles]
    if plan.triton:
        found += _row_entries(plan, shapes)
    if plan.chosen(choices.ADD_MATMUL) == ADDMM and shapes.backward:
        found.append(Entry(choices.ADD_MATMUL, "add_product", (ADDMM,), MATMUL_LIMIT, tokens, shapes.linears[0]))

    # Layers of one shape share their choice. One with a bias stands for them, as it tries more of the kernel.
    by_op: dict[str, Entry] = {}
    for entry in found:
        if entry.op not in by_op or (entry.linear and entry.linear.bias):
            by_op[entry.op] = entry
    return [entry for entry in by_op.values() if entry.candidates]
