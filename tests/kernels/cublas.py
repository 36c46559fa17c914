"""What `torch._scaled_mm` does on a GPU, for a CPU, where it lacks row scales (before torch 2.13) and MXFP8.

It refuses what cuBLASLt refuses. The null GPU's tests put the same calls through torch's own checks.
"""

import math

import torch

from tests.kernels import accumulator

PROMOTED_EVERY = 128  # terms, without `use_fast_accum`: CUTLASS's interval, as cuBLASLt does not document its own


def _factors(scale, rows, width):
    """Each value's scale, [rows, width] or less."""
    if scale.dtype == torch.float32:
        assert scale.is_contiguous()
        return scale.reshape(-1, 1)
    down = math.ceil(rows / 128)
    across = math.ceil(width / 128)
    assert scale.numel() == down * across * 512
    row = torch.arange(rows)[:, None]
    block = torch.arange(width)[None, :] // 32
    place = (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    return torch.exp2(scale.view(torch.uint8)[place] - 127.0)


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False):
    assert a.is_contiguous() and b.T.is_contiguous()
    assert b.shape[0] % 16 == 0 and b.shape[1] % 16 == 0
    assert bias is None or bias.dtype == out_dtype == torch.bfloat16
    assert scale_a.ndim == scale_b.ndim, "row scales on one side need them on the other"
    a_factors = _factors(scale_a, *a.shape)
    b_factors = _factors(scale_b, *b.T.shape)
    if accumulator.enabled and scale_a.dtype == torch.float32:
        matmul = accumulator.matmul(a, b.T, None if use_fast_accum else PROMOTED_EVERY) * a_factors * b_factors.T
    else:
        matmul = (a.float() * a_factors) @ (b.T.float() * b_factors).T
    return (matmul if bias is None else matmul + bias).to(out_dtype)
