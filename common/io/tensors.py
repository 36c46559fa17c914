"""Loading tensor files as data, on the CPU."""

from __future__ import annotations

import contextlib
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from common.cli.errors import UserError

SAFE_TORCH = "2.6"  # before it, a crafted file could run code despite weights_only
WRAPPERS = ("module.", "_orig_mod.")


class Damaged(UserError):
    """A saved file is missing, cut short or changed. An earlier one may be used instead."""


def byte_size(tensor: Tensor) -> int:
    """`tensor.nbytes`, which torch 1.13 lacks."""
    return tensor.numel() * tensor.element_size()


def load_pt(path: Path, allow: Sequence[Any] = ()) -> Any:
    """A `torch.save` file, mapped rather than read. `allow` is as for `torch.serialization.safe_globals`."""
    if torch.__version__ < SAFE_TORCH:
        raise UserError(
            f"{path}: torch {torch.__version__} cannot load a .pt file safely. "
            f"Convert it to safetensors on a machine with torch {SAFE_TORCH} or later."
        )
    try:
        with torch.serialization.safe_globals(list(allow)):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        unsupported = [line.strip() for line in str(error).splitlines() if "Unsupported" in line]
        cause = unsupported[0] if unsupported else "not a torch file"
        raise Damaged(f"{path} holds more than tensors and plain data, and is not loaded: {cause[:200]}") from None
    except Exception as error:  # a broken archive surfaces as nearly any type
        cause = getattr(error, "strerror", None) or f"damaged, or not a torch file ({str(error)[:120]})"
        raise Damaged(f"{path}: {cause}.") from None


def load_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise Damaged(f"{path}: missing, damaged or not a safetensors file ({error}).") from None


def save_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes in place; wrap it in `atomic`. Views, such as the q of a packed qkv, are saved as their own values."""
    standalone = {}
    starts = set()
    for name, tensor in tensors.items():
        is_repeated = tensor.data_ptr() in starts  # the library refuses tensors that overlap, such as tied ones
        starts.add(tensor.data_ptr())
        standalone[name] = tensor.contiguous().clone() if is_repeated else tensor.contiguous()
    safetensors.torch.save_file(standalone, path, metadata={"format": "pt"})
    with contextlib.suppress(OSError):  # a mounted bucket has no modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library's file is private, whatever the umask


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """The name of the first tensor on the host that holds a NaN or an infinity, if any does."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            extremes = torch.stack([tensor.min(), tensor.max()])  # a NaN spreads to both, and no mask is allocated
            if not extremes.isfinite().all():
                return name
    return None


def is_copy(tensor: Tensor, original: Tensor) -> bool:
    """Whether two tensors hold the same values, NaNs included, in the first one's type."""
    if tensor.shape != original.shape:
        return False
    original = original.to(tensor.dtype)
    return torch.equal(tensor, original) or torch.allclose(tensor, original, rtol=0, atol=0, equal_nan=True)


def shards(tensors: Mapping[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """The tensors in order, in groups of at most `limit` bytes, or of one larger tensor."""
    groups: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + byte_size(tensor) > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += byte_size(tensor)
    return groups


def unwrapped(tensors: Any, source: Path) -> dict[str, Any]:
    """A state dict without the prefixes that DDP and torch.compile add."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise UserError(f"{source}: expected a state dict, found {type(tensors).__name__}.")

    def bare(name: str) -> str:
        while name.startswith(WRAPPERS):
            name = name.split(".", 1)[1]
        return name.replace("._orig_mod.", ".")

    return {bare(name): value for name, value in tensors.items()}


def check_shapes(found: Mapping[str, Any], wanted: Mapping[str, Sequence[int]], source: object) -> None:
    """Raises unless `found` holds exactly the tensors `wanted`, naming the first few that differ."""
    faults = [f"{name} is missing" for name in wanted if name not in found]
    for name, value in found.items():
        if name not in wanted:
            faults.append(f"{name} is not part of the model")
        elif not isinstance(value, Tensor) or list(value.shape) != list(wanted[name]):
            shape = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            faults.append(f"{name} is {shape}, but the model has {list(wanted[name])}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{source} does not fit the model: {'; '.join(faults[:3])}{more}.")
