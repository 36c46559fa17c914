"""The PyTorch reference of every kernel: its definition, its test oracle, and the path without Triton.

Each computes in fp32 and rounds once. `to` is the form of a result that feeds a matmul.
Given `into`, a parameter's gradient is added to it, and `into` is returned in its place.
N tokens, D width, F hidden width, H query heads, G key/value heads, K head size, V vocabulary.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.operand import (
    FP8,
    FP8_MAX,
    FP8_MAX_RECIPROCAL,
    MX_BLOCK,
    SMALLEST_NORMAL,
    SMALLEST_PEAK,
    Blocks,
    Form,
    Operand,
    Pair,
    paired,
    plain_exponents,
)
from quintet_kernels.rows import Rope

ARGMAX_BLOCK = 128


def _to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize(x: Tensor, to: Form) -> Operand:
    if isinstance(to, Blocks):
        plain = _in_blocks(x) if Blocks.ROWS in to else None
        transposed = _in_blocks(x.T) if Blocks.COLUMNS in to else None
        return paired(plain, transposed)
    if to != FP8:
        return Operand(x.to(to))
    x = x.float()
    scale = x.abs().amax(1).clamp_min(SMALLEST_PEAK) * FP8_MAX_RECIPROCAL
    return Operand(_to_fp8(x * scale.reciprocal()[:, None]), scale)


def transpose(x: Tensor, factor: Tensor | None = None) -> Tensor:
    """x.T as FP8, each row of x first multiplied by its factor."""
    return _to_fp8(x.float() if factor is None else x.float() * factor[:, None]).T


def quantize_weight(weight: Tensor) -> tuple[Operand, Operand]:
    """FP8 with one scale, and its transpose: FP8 tensor cores want the summed axis contiguous on both sides."""
    scale = torch.linalg.vector_norm(weight, float("inf")).float().clamp_min(SMALLEST_PEAK) * FP8_MAX_RECIPROCAL
    data = _to_fp8(weight.float() * scale.reciprocal())
    return Operand(data, scale), Operand(data.T, scale)


def transpose_pair(dy: Operand, x: Operand) -> tuple[Operand, Operand]:
    """The operands of a weight's gradient dy.T @ x.

    Both row scales lie along the summed axis, so their product is folded into x, relative to its largest.
    """
    assert dy.scale is not None and x.scale is not None
    joint = dy.scale * x.scale
    largest = joint.max().clamp_min(SMALLEST_NORMAL)
    return Operand(dy.data.T), Operand(transpose(x.data, joint / largest), largest)


def _finish(matmul: Tensor, bias: Tensor | None, dtype: torch.dtype, into: Tensor | None) -> Tensor:
    matmul = matmul if bias is None else matmul + bias
    return matmul.to(dtype) if into is None else into.add_(matmul)


def gemm(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    """a @ b.T + bias of FP8 operands, as `dtype` or added into the fp32 `into`. `b` has one scale."""
    return _finish(a.values() @ b.values().T, bias, dtype, into)


def _in_blocks(x: Tensor) -> Operand:
    """E4M3 with a power of two for each 32 values of a row. It is rounded up: rounding down clips the largest."""
    blocks = F.pad(x.float(), (0, -x.shape[1] % MX_BLOCK)).unflatten(1, (-1, MX_BLOCK))
    scale_bits = (blocks.abs().amax(2) * FP8_MAX_RECIPROCAL).view(torch.int32)
    exponent = ((scale_bits + 0x7FFFFF) >> 23).clamp(1, 253)  # any mantissa but zero carries into the exponent
    data = _to_fp8(blocks * torch.exp2(127.0 - exponent)[..., None])
    return Operand(data.flatten(1)[:, : x.shape[1]], exponent.to(torch.uint8))


def mx_values(x: Operand) -> Tensor:
    scale = torch.exp2(plain_exponents(x).float() - 127).repeat_interleave(MX_BLOCK, 1)
    return x.data.float() * scale[:, : x.data.shape[1]]


def mx_gemm(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None, into: Tensor | None = None
) -> Tensor:
    """`gemm` for MXFP8 operands."""
    return _finish(mx_values(a) @ mx_values(b).T, bias, dtype, into)


def add_matmul(a: Tensor, b: Tensor, into: Tensor | None) -> Tensor:
    """a @ b of plain matrices, rounded to their type, then as fp32 or added into the fp32 `into`.

    `addmm_` would save a pass, but it sums in another order than autograd, through which DDP's last micro-batch goes.
    """
    return _finish(a @ b, None, torch.float32, into)


def _gradients(vectors: Pair, into: Pair | None) -> Pair:
    return vectors if into is None else [store.add_(vector) for store, vector in zip(into, vectors)]


def _rstd(x: Tensor, eps: float) -> Tensor:
    """1 / the root mean square of the last axis. The norm reads x once, and writes no squares."""
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return torch.rsqrt(mean_square + eps)


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = _rstd(x, eps)
    return x * rstd, rstd


def _through_norm(dunit: Tensor, unit: Tensor, rstd: Tensor) -> Tensor:
    """Overwrites `dunit`."""
    along_unit = (dunit * unit).mean(-1, keepdim=True)
    return dunit.addcmul_(unit, along_unit, value=-1).mul_(rstd)


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, to: Form) -> tuple[Tensor, Operand]:
    """The fp32 residual x + branch, and its RMSNorm."""
    total = x if branch is None else x + branch
    unit, _ = _normalise(total, eps)
    return total, quantize(unit.mul_(weight), to)


def norm_backward(
    dnormed: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    weight: Tensor,
    eps: float,
    to: Form,
    branch: Form,
    into: Tensor | None = None,
) -> tuple[Tensor, Operand, Tensor, Operand]:
    """Gradients of the residual, of the branch (as `branch`) and of the weight; then the norm again (as `to`)."""
    dnormed = dnormed.float()
    unit, rstd = _normalise(total, eps)
    dweight = (dnormed * unit).sum(0)
    if into is not None:
        dweight = into.add_(dweight)
    dx = _through_norm(dnormed * weight, unit, rstd)
    if dtotal is not None:
        dx += dtotal
    return dx, quantize(dx, branch), dweight, quantize(unit.mul_(weight), to)


def add_layer_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The fp32 residual x + branch, and its LayerNorm in fp32 and as `dtype`."""
    total = x if branch is None else x + branch
    normed = F.layer_norm(total, weight.shape, weight, bias, eps)
    return total, normed, normed.to(dtype, copy=True)


def layer_norm_backward(
    dwide: Tensor, dnarrow: Tensor, total: Tensor, weight: Tensor, eps: float, into: Pair | None = None
) -> tuple[Tensor, ...]:
    """Gradients of x, the branch, the weight and the bias, from those of the norm's two copies."""
    dnormed = dwide + dnarrow
    unit, rstd = _normalise(total - total.mean(-1, keepdim=True), eps)
    dcentred = _through_norm(dnormed * weight, unit, rstd)
    dx = dcentred - dcentred.mean(-1, keepdim=True)
    dweight, dbias = _gradients([(dnormed * unit).sum(0), dnormed.sum(0)], into)
    return dx, dx.to(dnarrow.dtype, copy=True), dweight, dbias


def swiglu(gate_up: Tensor, to: Form) -> Operand:
    """silu(gate) * up, [N, 2F] -> [N, F]."""
    gate, up = gate_up.float().chunk(2, 1)
    return quantize(F.silu(gate).mul_(up), to)


def swiglu_backward(dact: Tensor, gate_up: Tensor, to: Form, again: Form) -> tuple[Operand, Operand]:
    """The gradient of gate_up (as `to`), then the activation (as `again`)."""
    gate, up = gate_up.float().chunk(2, 1)
    dact = dact.float()
    silu = F.silu(gate)
    dgate_up = gate.new_empty(gate_up.shape)
    dgate, dup = dgate_up.chunk(2, 1)
    torch.mul(dact, silu, out=dup)
    torch.mul(dact, up, out=dgate)
    torch.ops.aten.silu_backward.grad_input(dgate, gate, grad_input=dgate)  # times the slope of silu at `gate`
    return quantize(dgate_up, to), quantize(silu.mul_(up), again)


def _qk_heads(qkv: Tensor, rope: Rope) -> Tensor:
    """A view of q and k, [N, H + G, K]."""
    heads = qkv.unflatten(1, (rope.heads + 2 * rope.kv_heads, -1))
    return heads[:, : -rope.kv_heads]


def _turn(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    """Each pair (a, b) of a head's two halves becomes (a cos - b sin, b cos + a sin)."""
    a, b = x.chunk(2, 2)
    out_a, out_b = out.chunk(2, 2)
    torch.mul(a, cos[:, None], out=out_a).addcmul_(b, sin[:, None], value=-1)
    torch.mul(b, cos[:, None], out=out_b).addcmul_(a, sin[:, None])


def _with_v_of(qkv: Tensor, rope: Rope) -> Tensor:
    """An fp32 tensor of qkv's shape, with its v. q and k are still to be written."""
    v_width = 2 * rope.cos.shape[1] * rope.kv_heads
    out = qkv.new_empty(qkv.shape, dtype=torch.float32)
    out[:, -v_width:] = qkv[:, -v_width:]
    return out


def gain_gradients(by_head: Tensor, rope: Rope, into: Pair | None) -> Pair:
    """From each head's share [H + G, K], the gradients of q's and k's gain."""
    return _gradients(torch.stack([by_head[: rope.heads].sum(0), by_head[rope.heads :].sum(0)]), into)


def gains_by_head(gains: Pair, rope: Rope) -> Tensor:
    return torch.cat([gains[0].expand(rope.heads, -1), gains[1].expand(rope.kv_heads, -1)])


def rotate(qkv: Tensor, rope: Rope, gains: Pair | None, eps: float) -> Tensor:
    """RoPE on q and k of [N, (H + 2G) K], after a norm of each head if q's and k's `gains` are given.

    Without gains the kernel overwrites `qkv`.
    """
    qk = _qk_heads(qkv, rope)
    if gains is not None:
        unit, _ = _normalise(qk.float(), eps)
        qk = unit.mul_(gains_by_head(gains, rope))
    rotated = _with_v_of(qkv, rope)
    _turn(qk, rope.cos, rope.sin, _qk_heads(rotated, rope))
    return rotated.to(qkv.dtype)


def rotate_backward(
    dout: Tensor, qkv: Tensor | None, rope: Rope, gains: Pair | None, eps: float, to: Form, into: Pair | None = None
) -> tuple[Operand, Pair | None]:
    """Gradients of qkv and of the gains. `qkv` is needed only with gains."""
    dqkv = _with_v_of(dout, rope)
    dqk = _qk_heads(dqkv, rope)
    _turn(_qk_heads(dout, rope), rope.cos, -rope.sin, dqk)
    dgains = None
    if gains is not None and qkv is not None:
        unit, rstd = _normalise(_qk_heads(qkv, rope).float(), eps)
        dgains = gain_gradients((dqk * unit).sum(0), rope, into)
        _through_norm(dqk.mul_(gains_by_head(gains, rope)), unit, rstd)
    return quantize(dqkv, to), dgains


def argmax(x: Tensor) -> Tensor:
    """x.argmax(1). On a CPU that is ten times slower than amax, so amax first finds the block that holds it."""
    blocks = x.shape[1] // ARGMAX_BLOCK
    if x.device.type != "cpu" or blocks < 2:
        return x.argmax(1)
    whole = blocks * ARGMAX_BLOCK
    peaks = x[:, :whole].unflatten(1, (blocks, ARGMAX_BLOCK)).amax(2)
    best_block = torch.cat([peaks, x[:, whole:]], 1).argmax(1).clamp_max(blocks)  # the rest is a last, short block
    start = best_block * ARGMAX_BLOCK
    columns = (start[:, None] + torch.arange(ARGMAX_BLOCK, device="cpu")).clamp_max(x.shape[1] - 1)
    return start + x.gather(1, columns).argmax(1)


def _zero_rows_(x: Tensor, which: Tensor) -> None:
    """A CPU can pick the rows, which saves a pass over x. On a GPU, picking them would make the host wait."""
    if x.device.type == "cpu":
        x.index_fill_(0, which.nonzero()[:, 0], 0)
    else:
        x.masked_fill_(which[:, None], 0)


def cross_entropy_(
    logits: Tensor, targets: Tensor, classes: int, smoothing: float, grad: bool
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy and whether its arg-max is right; with `grad`, the logits become their gradient.

    Columns from `classes` on are padding, a negative target is ignored, and `smoothing` is shared by the other classes.
    """
    ignored = targets < 0
    at = targets.clamp_min(0)[:, None]
    x = logits[:, :classes].float().contiguous()  # in fp32 without padding, the logits themselves
    best = argmax(x)[:, None]
    peak = x.gather(1, best)
    other = smoothing / max(classes - 1, 1)
    wanted = (1 - smoothing - other) * x.gather(1, at)  # the logits, weighted by the target distribution
    if smoothing:
        wanted += other * x.sum(1, keepdim=True)

    # The log-sum-exp is any logit less its log-probability. The largest one's probability cannot underflow.
    p = torch.softmax(x, 1, out=x) if grad else x.softmax(1)
    losses = (peak - wanted) - p.gather(1, best).log()
    if grad:
        if smoothing:
            p.sub_(other)
        p.scatter_add_(1, at, torch.full_like(losses, smoothing + other - 1))
        _zero_rows_(p, ignored)
        logits[:, :classes] = p
        logits[:, classes:] = 0
    return losses[:, 0].masked_fill(ignored, 0), (best[:, 0] == targets).float()
