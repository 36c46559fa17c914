"""Two savings between optimizer steps: a cache of each weight's 8- or 16-bit copy, and gradients added in place.

The switches are module state, not context variables, because autograd runs a GPU's backward pass on another thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")
_cache: dict[Any, Any] | None = None
_decoding = False
_in_place = False


@contextmanager
def cached_weights(store: dict[Any, Any] | None = None, decoding: bool = False) -> Iterator[None]:
    """Inside, each parameter is cast or quantised once. Leave before it changes: `_version` misses fused updates.

    While `decoding`, a weight is read so often that packing it for few rows pays too.
    """
    global _cache, _decoding
    before = (_cache, _decoding)
    _cache = {} if store is None else store
    _decoding = decoding
    try:
        yield
    finally:
        _cache, _decoding = before


def is_decoding() -> bool:
    return _decoding


@contextmanager
def accumulate_in_place(enabled: bool = True) -> Iterator[None]:
    """Inside, matmuls add into `weight.grad` themselves. Autograd's hooks, and so DDP's sync, do not see that."""
    global _in_place
    before = _in_place
    _in_place = enabled
    try:
        yield
    finally:
        _in_place = before


def converted(weight: Tensor, form: object, convert: Callable[[Tensor], T]) -> T:
    """`convert(weight)`, remembered under `form` inside `cached_weights`."""
    if _cache is None or not isinstance(weight, nn.Parameter):
        return convert(weight.detach())
    if (weight, form) not in _cache:
        _cache[weight, form] = convert(weight.detach())
    return _cache[weight, form]


def gradient_store(weight: Tensor) -> Tensor | None:
    """The tensor to add this weight's gradient into, or None if the gradient must go through autograd."""
    return weight.grad if _in_place and isinstance(weight, nn.Parameter) else None


def gradient_stores(*weights: Tensor) -> list[Tensor] | None:
    """For a kernel that writes several gradients: the store of each, or None unless all have one."""
    stores = [gradient_store(weight) for weight in weights]
    found = [store for store in stores if store is not None]
    return found if len(found) == len(weights) else None
