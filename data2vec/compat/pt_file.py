"""Reads and writes checkpoint files: fairseq's `.pt`, and a safetensors copy of it.

The copy is for a torch that is too old to load a `.pt` without running code from it.
"""

from __future__ import annotations

import contextlib
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from common.cli.errors import UserError
from common.io import files
from common.io.files import atomic
from common.io.tensors import SAFE_TORCH, Damaged, load_pt, load_safetensors

FORMAT = 1
TENSOR = "$tensor"
NUMPY_TYPES = ("f4", "f8", "i4", "i8")


def needs_copy() -> bool:
    """Whether this torch can read only the safetensors copy."""
    return torch.__version__ < SAFE_TORCH


def copy_of(path: Path) -> Path:
    return path.with_suffix(".safetensors")


def is_copy(path: Path) -> bool:
    """Whether a file is the safetensors copy of some checkpoint."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "data2vec" in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


class _StandIn:
    """Takes the place of any class or function that a pickle names, and only remembers what it was given."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def value(self) -> Any:
        """The data of an omegaconf node, a Namespace, an enum or a numpy number; else None."""
        if isinstance(self.state, dict):
            for key in ("_content", "_val"):  # of an omegaconf container, and of a leaf
                if key in self.state:
                    return self.state[key]
            return self.state
        if len(self.args) == 1 and isinstance(self.args[0], (int, str)):  # an enum
            return self.args[0]
        if len(self.args) == 2:  # a numpy scalar: its dtype, and its bytes
            dtype, raw = self.args
            if isinstance(dtype, _StandIn) and dtype.args and dtype.args[0] in NUMPY_TYPES and isinstance(raw, bytes):
                return np.frombuffer(raw, dtype.args[0])[0].item()
        return None


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of `value` with each stand-in replaced by its data. `seen` holds the copies so far, by `id`."""
    if not isinstance(value, (_StandIn, dict, list, tuple)):
        return value
    if id(value) not in seen:
        seen[id(value)] = None  # what refers back to itself is not needed
        if isinstance(value, _StandIn):
            seen[id(value)] = _plain(value.value(), seen)
        elif isinstance(value, dict):
            seen[id(value)] = {key: _plain(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = [_plain(item, seen) for item in value]
    return seen[id(value)]


def _fingerprint(path: Path) -> int:
    """A checksum of a .pt file's contents, from the CRCs in its zip directory. The old format has only its size."""
    try:
        with zipfile.ZipFile(path) as archive:
            return zlib.crc32(str([entry.CRC for entry in archive.infolist()]).encode())
    except zipfile.BadZipFile:
        return path.stat().st_size


def read(path: Path) -> Any:
    """Plain data and tensors. No code that the file names is run."""
    if not path.is_file():
        raise UserError(f"the checkpoint {path} does not exist.")
    if path.suffix == ".safetensors":
        return _read_copy(path)
    if needs_copy():
        copy = copy_of(path)
        if not copy.exists():
            raise UserError(
                f"{path}: torch {torch.__version__} cannot load a .pt file safely. Run `python -m data2vec.convert "
                f"{path.name}` with torch {SAFE_TORCH} or later, and put {copy.name} beside it."
            )
        return _read_copy(copy, original=path)

    # Every class or function that the pickle names is replaced by a harmless stand-in.
    names: list[str] = []
    with contextlib.suppress(Exception):  # loading then says what is wrong with the file
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins = [(type("StandIn", (_StandIn,), {}), name) for name in names]
    data = load_pt(path, stand_ins)
    try:
        return _plain(data, {})
    except (RecursionError, ValueError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None


def _read_copy(path: Path, original: Path | None = None) -> Any:
    """Reads a safetensors copy. If `original` is given, the copy must have been made from that file."""
    tensors = load_safetensors(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}

    def restore_tensor(node: dict[str, Any]) -> Any:
        return tensors[node[TENSOR]] if TENSOR in node else node

    try:
        if int(metadata["data2vec"]) > FORMAT:
            raise UserError(f"{path} has format {metadata['data2vec']}, from a newer Quintet. Upgrade to read it.")
        if original and metadata["of"] != str(_fingerprint(original)):
            raise Damaged(
                f"{path} was not made from this {original.name}, or that is damaged. Convert it with --overwrite."
            )
        return json.loads(metadata["tree"], object_hook=restore_tensor)
    except (KeyError, ValueError, TypeError, RecursionError):
        raise Damaged(f"{path} is damaged, or was not written by data2vec.convert.") from None


def write_copy(copy: Path, data: Any, original: Path) -> None:
    """Saves `data`, the contents of the file `original`, as safetensors.

    All but the tensors goes in the metadata as JSON, so the keys of mappings become text.
    """
    tensors: dict[str, Tensor] = {}

    def extract_tensor(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        name = str(len(tensors))
        tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
        return {TENSOR: name}

    metadata = {
        "data2vec": str(FORMAT),
        "of": str(_fingerprint(original)),
        "tree": json.dumps(data, default=extract_tensor),
    }
    with atomic(copy) as temporary:
        safetensors.torch.save_file(tensors, temporary, metadata)
        permissions = original.stat().st_mode & 0o666
        with contextlib.suppress(OSError):  # some mounts refuse it
            temporary.chmod(permissions | 0o200)  # the original's, and writable by the owner


def write(path: Path, data: Any) -> None:
    """Saves a `.pt`, and its safetensors copy if this torch needs one or an older copy is there."""
    with atomic(path) as temporary:
        torch.save(data, temporary)
        if needs_copy() or copy_of(path).exists():
            write_copy(copy_of(path), data, original=temporary)


def link(source: Path, path: Path, data: Any) -> None:
    """Gives `source`, which holds `data`, a second name. A safetensors copy must be in place before the file is."""
    if needs_copy() or copy_of(path).exists():
        write(path, data)
    else:
        files.link(source, path)
