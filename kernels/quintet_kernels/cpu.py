"""fp32 matmuls on a CPU by the other libraries that torch ships: oneDNN, and FBGEMM for decoding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quintet_kernels.weights import converted

FEW_ROWS = 64  # up to here, a matmul's time goes to reading the weight
THINNEST = 64  # a matmul with a shorter side, such as an adapter's, stays with the default library


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed_in_16_bits(weight: Tensor) -> Any:
    """The weight as FBGEMM stores it, in fp16, or None if that would lose more than fp32's own rounding.

    A model that was saved in 16 bits, as most are, loses nothing, and half as many bytes are read for each token.
    """
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    error = weight.half().float().sub_(weight).norm()
    if not error <= torch.finfo(torch.float32).eps / 2 * weight.norm():
        return None
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


def decoding_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The function x @ weight.T + bias, for an fp32 x of few rows. Its products and sums are in fp32."""
    packed = converted(weight, "packed", packed_in_16_bits)
    if packed is None:
        return lambda x: F.linear(x, weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return (lambda x: multiply(x, packed)) if bias is None else (lambda x: multiply(x, packed).add_(bias))
