"""PyTorch's attention, kept off its two slow paths on a GPU. B rows, H query heads, G key/value heads, K head size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels import old_torch

LARGEST_FLASH_HEAD = 256


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """torch tries cuDNN first, which builds a plan for each new shape, in up to a second.

    A caller who has narrowed the backends with `sdpa_kernel`, and so switched off the math one, keeps that choice.
    """
    backends = torch.backends.cuda
    avoid = hasattr(backends, "cudnn_sdp_enabled") and backends.cudnn_sdp_enabled() and backends.math_sdp_enabled()
    if avoid:
        backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if avoid:
            backends.enable_cudnn_sdp(True)


def _groups_natively(q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel takes fewer key heads than query heads. On a GPU only flash and cuDNN do."""
    if not q.is_cuda:  # a CPU's backward pass gives each thread whole key heads, so too few leave threads idle
        return not q.requires_grad or len(k) * k.shape[1] >= torch.get_num_threads()
    if torch.version.hip or q.dtype == torch.float32 or mask is not None or q.shape[-1] > LARGEST_FLASH_HEAD:
        return False
    return torch.cuda.get_device_capability(q.device) >= (8, 0)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, dropout: float = 0.0
) -> Tensor:
    """`scaled_dot_product_attention` of q [B, H, T, K] over k and v [B, G, S, K], with no matrix of all scores."""
    group = q.shape[1] // k.shape[1]
    if old_torch.IS_OLD:
        if group > 1 or causal or mask is not None:
            raise NotImplementedError(f"masked or grouped attention needs torch 2, not {torch.__version__}")
        return old_torch.chunked_attention(q, k, v, dropout)
    grouped: dict[str, Any] = {}  # torch 2.1 has no `enable_gqa`
    if group > 1 and _groups_natively(q, k, mask):
        grouped["enable_gqa"] = True
    elif group > 1:  # the memory-efficient backend refuses groups, which would leave the quadratic math one
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    with _without_cudnn():
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, **grouped)


def sdpa_by_runs(
    qkv: Tensor, lengths: Sequence[int], heads: int, kv_heads: int, causal: bool, dropout: float
) -> Tensor:
    """Attention within packed rows, [N, (H + 2G) K] -> [N, H K]: one call for each run of equally long rows."""
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    parts = qkv.split([length * count for length, count in runs]) if len(runs) > 1 else [qkv]
    outputs = []
    for part, (length, count) in zip(parts, runs):
        q, k, v = part.reshape(count, length, heads + 2 * kv_heads, -1).split([heads, kv_heads, kv_heads], 2)
        y = sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal, dropout=dropout)
        outputs.append(y.transpose(1, 2).reshape(count * length, -1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
