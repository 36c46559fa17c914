"""A model of the accumulator in the FP8 tensor cores of Hopper and Ada.

One instruction aligns 32 products and the running sum to their largest exponent, cuts each toward zero at 13 fraction
bits, adds them, and cuts the result in the same way. Every value on the way is exact in fp32.
The interpreter and the stand-in for cuBLASLt use it while `enabled` is set, and otherwise sum in fp32.
"""

import numpy as np
import torch

TERMS = 32
FRACTION_BITS = 13
SMALLEST_NORMAL_E4M3 = np.float32(2**-6)
EXPONENT_MASK = np.int32(0x7F800000)
CUT_MASK = np.int32(-1 << (23 - FRACTION_BITS))
enabled = False


def _power_of_two(x):
    """|x|, rounded down to a power of two."""
    return (x.view(np.int32) & EXPONENT_MASK).view(np.float32)


def _e4m3_power_of_two(x):
    """A subnormal value has the exponent of the smallest normal one."""
    return np.maximum(_power_of_two(x), SMALLEST_NORMAL_E4M3) * (x != 0)


def fast_sum(a, b, running):
    """running + a @ b, all inside the tensor cores. The arrays are fp32, and a [M, K] and b [K, N] hold E4M3 values."""
    left = np.ascontiguousarray(a.T)[:, :, None]
    right = np.ascontiguousarray(b)[:, None, :]
    left_powers = _e4m3_power_of_two(left)
    right_powers = _e4m3_power_of_two(right)
    for start in range(0, len(right), TERMS):
        terms = slice(start, start + TERMS)
        largest = np.maximum((left_powers[terms] * right_powers[terms]).max(0), _power_of_two(running))
        unit = np.maximum(largest, np.float32(2**-100)) * np.float32(2**-FRACTION_BITS)
        units = np.trunc(left[terms] * right[terms] / unit).sum(0) + np.trunc(running / unit)
        running = ((units * unit).view(np.int32) & CUT_MASK).view(np.float32)
    return running


def promoted_sum(a, b, total, every):
    """total + a @ b, where the tensor cores start from zero after `every` terms, and their sums are added in fp32."""
    for start in range(0, len(b), every):
        total = total + fast_sum(a[:, start : start + every], b[start : start + every], np.zeros_like(total))
    return total


def tile_dot(a, b, total, imprecise_terms):
    """`tl.dot` with `max_num_imprecise_acc`, as it is compiled for sm_90. A tile's padding of zeros is skipped."""
    rows = a.any(1)
    columns = b.any(0)
    used = np.ix_(rows, columns)
    operands = (a[rows], b[:, columns], total[used])
    result = total.copy()
    result[used] = promoted_sum(*operands, imprecise_terms) if imprecise_terms else fast_sum(*operands)
    return result


def matmul(a, b, promote_every=None):
    """a @ b.T of FP8 tensors, without their scales."""
    zeros = np.zeros((len(a), len(b)), np.float32)
    return torch.from_numpy(promoted_sum(a.float().numpy(), b.float().numpy().T, zeros, promote_every or a.shape[1]))
