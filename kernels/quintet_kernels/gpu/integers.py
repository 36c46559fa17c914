"""Arithmetic on sizes, for the host. Triton's own versions unwrap their arguments, and cost as much as a launch."""

from __future__ import annotations


def cdiv(size: int, step: int) -> int:
    """size / step, rounded up."""
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    """The least that is not smaller than `size`."""
    return 1 << (size - 1).bit_length()
