"""The few sizes that inputs of any size are padded to. Each depends on the micro-batch alone, so a resume is exact."""

from __future__ import annotations

import math

from quintet_kernels.rows import Rows

SIZES_AN_OCTAVE = 8
TOKEN_STEP = 64


def padded_size(size: int, least_step: int) -> int:
    """A multiple of `least_step`. Past eight such steps, it is at most an eighth more than `size`."""
    octave = 2 ** (size.bit_length() - 1)
    step = max(least_step, octave // SIZES_AN_OCTAVE)
    return math.ceil(size / step) * step


def _power_of_two_above(number: int) -> int:
    return 2 ** number.bit_length()


def padded_rows(rows: Rows) -> tuple[Rows, int]:
    """`rows` followed by any dummy sequences that they need, on the same device; and a bound on the length of each."""
    tokens = sum(rows.lengths)
    count = len(rows.lengths)
    if tokens == padded_size(tokens, TOKEN_STEP):  # a single dummy would take it to the next size
        if len(set(rows.lengths)) == 1:
            return rows, rows.lengths[0]
        if count == _power_of_two_above(count - 1):
            return rows, _power_of_two_above(max(rows.lengths) - 1)

    dummies = _power_of_two_above(count) - count
    padding = padded_size(tokens + dummies, TOKEN_STEP) - tokens
    each, longer = divmod(padding, dummies)
    lengths = [*rows.lengths, *[each + 1] * longer, *[each] * (dummies - longer)]

    padded = Rows.of(lengths)
    if rows.starts.is_cuda:
        padded = padded.pin_memory().to(rows.starts.device, non_blocking=True)
    return padded, _power_of_two_above(max(lengths) - 1)
