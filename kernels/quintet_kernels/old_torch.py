"""What torch 1.13 lacks, as DTK 23.04 ships it. With a newer torch, each name here is torch's own.

B rows, H heads, T queries, S keys, K head size.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def torch_release() -> tuple[int, ...]:
    """Major and minor number. As a whole version, NVIDIA's `2.11.0a0+...` would sort before 2.11."""
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


IS_OLD = torch_release() < (2, 0)
FP8: Any = getattr(torch, "float8_e4m3fn", None)
SCORES_A_CHUNK = 2**24
CHUNK_BYTES = 16 * SCORES_A_CHUNK  # in backward: the scores, their softmax and the gradients of both, in fp32


class _DefaultDevice(TorchFunctionMode):
    FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange, torch.tensor)

    def __init__(self, device: torch.device | str) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in self.FACTORIES and kwargs.get("device") is None:
            kwargs["device"] = self.device
        return func(*args, **kwargs)


def default_device(device: torch.device | str) -> AbstractContextManager[Any]:
    """`with torch.device(device)`: inside, new tensors are made there."""
    return _DefaultDevice(device) if IS_OLD else torch.device(device)


def on_new_parameter(hook: Callable[..., None]) -> AbstractContextManager[Any]:
    """Inside, `hook` sees each parameter that a module registers. An old torch never calls it."""
    return nullcontext() if IS_OLD else torch.nn.modules.module.register_module_parameter_registration_hook(hook)


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    if IS_OLD:
        for tensor, end in zip(tensors, ends):
            tensor.lerp_(end, weight)
    else:
        torch._foreach_lerp_(list(tensors), list(ends), weight)


def cpu_has_fp16() -> bool:
    """Whether a CPU can multiply fp16 matrices, as it can from torch 2.2 on."""
    one = torch.ones(1, 1, dtype=torch.float16, device="cpu")
    try:
        one @ one
    except RuntimeError:
        return False
    return True


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: int) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-2, -1)  # [B, H, T, S]
    weights = scores.softmax(-1, dtype=torch.float32)
    if dropout:
        generator = torch.Generator(q.device).manual_seed(seed)
        kept = torch.rand(weights.shape, generator=generator, device=q.device) >= dropout
        weights = weights * kept / (1 - dropout)
    return weights.to(v.dtype) @ v


def _query_chunks(q: Tensor, k: Tensor) -> list[slice]:
    rows, heads, keys, _ = k.shape
    step = max(1, SCORES_A_CHUNK // (rows * heads * keys))
    return [slice(start, start + step) for start in range(0, q.shape[2], step)]


class _ChunkedAttention(torch.autograd.Function):
    """Keeps no scores: backward makes each chunk's again, with the same dropout."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: int) -> Tensor:
        ctx.dropout = dropout
        ctx.seed = seed
        ctx.save_for_backward(q, k, v)
        outputs = [_attend(q[:, :, chunk], k, v, dropout, seed + chunk.start) for chunk in _query_chunks(q, k)]
        return torch.cat(outputs, 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = (x.detach().requires_grad_() for x in ctx.saved_tensors)
        for chunk in _query_chunks(q, k):
            with torch.enable_grad():
                output = _attend(q[:, :, chunk], k, v, ctx.dropout, ctx.seed + chunk.start)
            output.backward(grads[0][:, :, chunk])
        return q.grad, k.grad, v.grad, None, None


def chunked_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0) -> Tensor:
    """Unmasked `scaled_dot_product_attention` of q [B, H, T, K] over k and v [B, H, S, K], some queries at a time."""
    seed = int(torch.randint(2**31 - 1, (), device="cpu")) if dropout else 0
    return _ChunkedAttention.apply(q, k, v, dropout, seed)
