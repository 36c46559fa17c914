"""The q/k norm and RoPE in one kernel. A program holds one token's heads as two [heads, K / 2] halves, a and b.

(a, b) becomes (a cos - b sin, b cos + a sin). The gradient turns the other way, and leaves as a matmul's operand.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from quintet_kernels.gpu.rowwise import arguments, finished, new_operand, shrink_for, sum_partials, summing_programs
from quintet_kernels.gpu.tiles import next_power_of_2
from quintet_kernels.operand import Form, Operand, Pair
from quintet_kernels.rows import Rope


@triton.jit
def _halves(X, at, mask, HALF: tl.constexpr):
    return tl.load(X + at, mask, 0.0).to(tl.float32), tl.load(X + at + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _angles(Cos, Sin, row, i, HALF: tl.constexpr):
    return tl.load(Cos + row * HALF + i, i < HALF, 0.0), tl.load(Sin + row * HALF + i, i < HALF, 0.0)


@triton.jit
def _gains(QGain, KGain, is_query, i, HALF: tl.constexpr):
    q_a, q_b = _halves(QGain, i, i < HALF, HALF)
    k_a, k_b = _halves(KGain, i, i < HALF, HALF)
    return tl.where(is_query, q_a, k_a), tl.where(is_query, q_b, k_b)


@triton.jit
def _store_head_sums(Out, a, b, heads, HALF: tl.constexpr):
    i = tl.arange(0, a.shape[1])
    tl.store(Out + i, tl.sum(tl.where(heads, a, 0.0), 0), i < HALF)
    tl.store(Out + HALF + i, tl.sum(tl.where(heads, b, 0.0), 0), i < HALF)


@triton.jit
def _unit(a, b, eps, HALF: tl.constexpr):
    rstd = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
    return a * rstd, b * rstd, rstd


@triton.jit
def _rotate(
    X, Out, Cos, Sin, QGain, KGain, eps,
    H: tl.constexpr, G: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    at = (row * (H + 2 * G) + head) * 2 * HALF + i
    turned = (head < H + G) & (i < HALF)
    moved = turned if QGain is None else (head < H + 2 * G) & (i < HALF)  # in place, v can stay where it is
    raw_a, raw_b = _halves(X, at, moved, HALF)
    a = raw_a
    b = raw_b
    if QGain is not None:
        a, b, _ = _unit(a, b, eps, HALF)
        gain_a, gain_b = _gains(QGain, KGain, head < H, i, HALF)
        a = a * gain_a
        b = b * gain_b
    cos, sin = _angles(Cos, Sin, row, i, HALF)
    tl.store(Out + at, tl.where(turned, a * cos - b * sin, raw_a).to(Out.dtype.element_ty), moved)
    tl.store(Out + at + HALF, tl.where(turned, b * cos + a * sin, raw_b).to(Out.dtype.element_ty), moved)


@triton.jit(do_not_specialize=["count"])
def _rotate_backward(
    DOut, X, Cos, Sin, QGain, KGain, Partial, Grad, Scales, stride, count, eps,
    H: tl.constexpr, G: tl.constexpr, HALF: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):
    head = tl.arange(0, HEADS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    cols = head * 2 * HALF + i
    turned = (head < H + G) & (i < HALF)
    live = (head < H + 2 * G) & (i < HALF)
    dgain_a = tl.zeros((HEADS, BLOCK), tl.float32)
    dgain_b = tl.zeros((HEADS, BLOCK), tl.float32)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        at = row * (H + 2 * G) * 2 * HALF + cols
        raw_a, raw_b = _halves(DOut, at, live, HALF)
        cos, sin = _angles(Cos, Sin, row, i, HALF)
        da = raw_a * cos + raw_b * sin
        db = raw_b * cos - raw_a * sin
        if QGain is not None:
            a, b = _halves(X, at, turned, HALF)
            a, b, rstd = _unit(a, b, eps, HALF)
            dgain_a += da * a
            dgain_b += db * b
            gain_a, gain_b = _gains(QGain, KGain, head < H, i, HALF)
            da = da * gain_a
            db = db * gain_b
            along = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
            da = rstd * (da - a * along)
            db = rstd * (db - b * along)
        da = tl.where(turned, da, raw_a)
        db = tl.where(turned, db, raw_b)
        if Scales is not None:
            shrink = shrink_for(Scales, row, tl.maximum(tl.abs(da), tl.abs(db)))
            da = da * shrink
            db = db * shrink
        tl.store(Grad + row * stride + cols, da.to(Grad.dtype.element_ty), live)
        tl.store(Grad + row * stride + cols + HALF, db.to(Grad.dtype.element_ty), live)
    if QGain is not None:
        Mine = Partial + tl.program_id(0) * 4 * HALF
        _store_head_sums(Mine, dgain_a, dgain_b, head < H, HALF)
        _store_head_sums(Mine + 2 * HALF, dgain_a, dgain_b, (head >= H) & (head < H + G), HALF)


def _sizes(rope: Rope) -> dict[str, Any]:
    half = rope.cos.shape[1]
    heads = next_power_of_2(rope.heads + 2 * rope.kv_heads)
    block = next_power_of_2(half)
    counts = {"H": rope.heads, "G": rope.kv_heads, "HALF": half, "HEADS": heads, "BLOCK": block}
    return {**counts, "num_warps": 8 if heads * block >= 2048 else 4}


def _tables(rope: Rope, gains: Pair | None) -> list[Tensor | None]:
    """Cos, Sin, QGain and KGain."""
    q_gain, k_gain = (None, None) if gains is None else gains
    return [None if x is None else x.contiguous() for x in (rope.cos, rope.sin, q_gain, k_gain)]


def rotate(qkv: Tensor, rope: Rope, gains: Pair | None, eps: float) -> Tensor:
    qkv = qkv.contiguous()
    out = qkv if gains is None else torch.empty_like(qkv)
    _rotate[(len(qkv),)](qkv, out, *_tables(rope, gains), eps, **_sizes(rope))
    return out


def rotate_backward(
    dout: Tensor, qkv: Tensor | None, rope: Rope, gains: Pair | None, eps: float, to: Form, into: Pair | None = None
) -> tuple[Operand, Pair | None]:
    grad = new_operand(dout, dout.shape[1], to)
    programs = len(dout) if gains is None else summing_programs(dout)
    partial = None if gains is None else gains[0].new_empty(programs, 2, len(gains[0]))
    inputs = (dout.contiguous(), None if qkv is None else qkv.contiguous(), *_tables(rope, gains))
    _rotate_backward[(programs,)](*inputs, partial, *arguments(grad), len(dout), eps, **_sizes(rope))
    return finished(grad, to), None if partial is None else sum_partials(partial, into)
