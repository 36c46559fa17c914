"""The twins of the norm, SwiGLU and RoPE as formulas, which torch.compile fuses into a loop each: `--kernels compile`.

The twins save passes by working in place, and that keeps the compiler from fusing them. The signatures are theirs.
N tokens, H query heads, G key/value heads, K head size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import twins
from quintet_kernels.operand import FP8, Blocks, Form, Operand, Pair
from quintet_kernels.rows import Rope
from quintet_kernels.twins import quantize

__all__ = ["add_norm", "norm_backward", "rotate", "rotate_backward", "swiglu", "swiglu_backward"]

# Every binary is made for this many tokens, whichever batch comes first. Else a resumed run could sum in another order.
USUAL_TOKENS = 2048


def _compiled(by_token: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles a formula for any number of tokens. Its first `by_token` arguments have a row for each, or are None."""

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(formula, dynamic=False)

        @functools.wraps(formula)
        def run(*arguments: Any) -> Any:
            plain = [x.detach().contiguous() if isinstance(x, Tensor) else x for x in arguments]
            for x in plain[:by_token]:
                if x is not None and len(x) > 1:
                    torch._dynamo.mark_dynamic(x, 0, hint_override=USUAL_TOKENS)
            with torch.no_grad():
                return compiled(*plain)

        return run

    return decorate


def _written_as(to: Form) -> torch.dtype:
    """A formula rounds to 16 bits itself. FP8 is left to `quantize`."""
    return torch.float32 if isinstance(to, Blocks) or to == FP8 else to


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * rstd, rstd


def _through_norm(dunit: Tensor, unit: Tensor, rstd: Tensor) -> Tensor:
    return rstd * (dunit - unit * (dunit * unit).mean(-1, keepdim=True))


@_compiled(by_token=2)
def _add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    total = x if branch is None else x + branch
    unit, _ = _normalise(total, eps)
    return total, (unit * weight).to(dtype)


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, to: Form) -> tuple[Tensor, Operand]:
    total, normed = _add_norm(x, branch, weight, eps, _written_as(to))
    return total, quantize(normed, to)


@_compiled(by_token=3)
def _norm_backward(
    dnormed: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    unit, rstd = _normalise(total, eps)
    dx = _through_norm(dnormed * weight, unit, rstd)
    if dtotal is not None:
        dx = dx + dtotal
    return dx, (dnormed * unit).sum(0), (unit * weight).to(dtype)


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
    dx, dweight, normed = _norm_backward(dnormed, dtotal, total, weight, eps, _written_as(to))
    return dx, quantize(dx, branch), dweight if into is None else into.add_(dweight), quantize(normed, to)


@_compiled(by_token=1)
def _swiglu(gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    gate, up = gate_up.float().chunk(2, 1)
    return (F.silu(gate) * up).to(dtype)


def swiglu(gate_up: Tensor, to: Form) -> Operand:
    return quantize(_swiglu(gate_up, _written_as(to)), to)


@_compiled(by_token=2)
def _swiglu_backward(dact: Tensor, gate_up: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    gate, up = gate_up.float().chunk(2, 1)
    sigmoid = torch.sigmoid(gate)
    silu = gate * sigmoid
    dgate = dact * up * (sigmoid + silu * (1 - sigmoid))
    dup = dact * silu
    return torch.cat([dgate.to(dtype), dup.to(dtype)], 1), (silu * up).to(dtype)


def swiglu_backward(dact: Tensor, gate_up: Tensor, to: Form, again: Form) -> tuple[Operand, Operand]:
    dtype = _written_as(to) if to == again else torch.float32
    dgate_up, activation = _swiglu_backward(dact, gate_up, dtype)
    return quantize(dgate_up, to), quantize(activation, again)


def _split(qkv: Tensor, head_size: int, kv_heads: int) -> tuple[Tensor, ...]:
    """q and k as fp32 [N, H + G, K], and v as [N, G, K]."""
    heads = qkv.float().unflatten(1, (-1, head_size))
    return heads[:, :-kv_heads], heads[:, -kv_heads:]


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, 2)
    return torch.cat([a * cos[:, None] - b * sin[:, None], b * cos[:, None] + a * sin[:, None]], 2)


@_compiled(by_token=3)
def _rotate(qkv: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, kv_heads: int, eps: float) -> Tensor:
    qk, v = _split(qkv, 2 * cos.shape[1], kv_heads)
    if gains is not None:
        unit, _ = _normalise(qk, eps)
        qk = unit * gains
    return torch.cat([_turned(qk, cos, sin), v], 1).flatten(1).to(qkv.dtype)


def rotate(qkv: Tensor, rope: Rope, gains: Pair | None, eps: float) -> Tensor:
    by_head = None if gains is None else twins.gains_by_head(gains, rope)
    return _rotate(qkv, rope.cos, rope.sin, by_head, rope.kv_heads, eps)


@_compiled(by_token=4)
def _rotate_backward(
    dout: Tensor,
    qkv: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    gains: Tensor | None,
    kv_heads: int,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of qkv, and of each head's gain."""
    dturned, dv = _split(dout, 2 * cos.shape[1], kv_heads)
    dqk = _turned(dturned, cos, -sin)
    dgains = None
    if gains is not None and qkv is not None:
        qk, _ = _split(qkv, 2 * cos.shape[1], kv_heads)
        unit, rstd = _normalise(qk, eps)
        dgains = (dqk * unit).sum(0)
        dqk = _through_norm(dqk * gains, unit, rstd)
    return torch.cat([dqk, dv], 1).flatten(1).to(dtype), dgains


def rotate_backward(
    dout: Tensor, qkv: Tensor | None, rope: Rope, gains: Pair | None, eps: float, to: Form, into: Pair | None = None
) -> tuple[Operand, Pair | None]:
    by_head = None if gains is None else twins.gains_by_head(gains, rope)
    dqkv, each = _rotate_backward(dout, qkv, rope.cos, rope.sin, by_head, rope.kv_heads, eps, _written_as(to))
    return quantize(dqkv, to), None if each is None else twins.gain_gradients(each, rope, into)
