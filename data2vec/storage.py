"""A checkpoint on disk: fairseq's `.pt`, and its safetensors twin for a torch that cannot load one safely."""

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

from common.errors import UserError
from common.files import atomic
from common.tensors import SAFE_TORCH, Damaged, load_pt, load_safetensors

FORMAT = 1
TENSOR = "$tensor"


def needs_twin() -> bool:
    return torch.__version__ < SAFE_TORCH


def twin_of(path: Path) -> Path:
    return path.with_suffix(".safetensors")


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
            return self.state.get("_content", self.state.get("_val", self.state))
        match self.args:
            case (_StandIn(args=("f4" | "f8" | "i4" | "i8" as kind, *_)), bytes(raw)):
                return np.frombuffer(raw, kind)[0].item()
            case (int() | str() as member,):
                return member
        return None


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    if not isinstance(value, _StandIn | dict | list | tuple):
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
    """Of a .pt file's contents, from the checksums in its zip directory."""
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
        return _read_twin(path)
    if needs_twin():
        if not twin_of(path).exists():
            raise UserError(
                f"{path}: torch {torch.__version__} cannot load a .pt file safely. Run `python -m data2vec.convert "
                f"{path.name}` with torch {SAFE_TORCH} or later, and put {twin_of(path).name} beside it."
            )
        return _read_twin(twin_of(path), path)
    names: list[str] = []
    with contextlib.suppress(Exception):  # loading then says what is wrong with the file
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    data = load_pt(path, [(type("StandIn", (_StandIn,), {}), name) for name in names])
    try:
        return _plain(data, {})
    except (RecursionError, ValueError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None


def _read_twin(path: Path, original: Path | None = None) -> Any:
    tensors = load_safetensors(path)
    with safetensors.safe_open(path, "pt") as file:
        facts = file.metadata() or {}
    try:
        if int(facts["data2vec"]) > FORMAT:
            raise UserError(f"{path} has format {facts['data2vec']}, from a newer Quintet. Upgrade to read it.")
        if original and facts["of"] != str(_fingerprint(original)):
            raise Damaged(f"{path} was not made from this {original.name}, or that is damaged. Convert it again.")
        return json.loads(facts["tree"], object_hook=lambda node: tensors[node[TENSOR]] if TENSOR in node else node)
    except (KeyError, ValueError, TypeError, RecursionError):
        raise Damaged(f"{path} is damaged, or was not written by data2vec.convert.") from None


def write_twin(twin: Path, data: Any, original: Path) -> None:
    """Saves `data`, which the file `original` holds. The keys of mappings become text."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        tensors[name := str(len(tensors))] = value.detach().clone(memory_format=torch.contiguous_format)
        return {TENSOR: name}

    facts = {"data2vec": str(FORMAT), "of": str(_fingerprint(original)), "tree": json.dumps(data, default=set_aside)}
    with atomic(twin) as aside:
        safetensors.torch.save_file(tensors, aside, facts)
        aside.chmod(original.stat().st_mode & 0o666 | 0o200)


def write(path: Path, data: Any) -> None:
    with atomic(path) as aside:
        torch.save(data, aside)
        if needs_twin() or twin_of(path).exists():
            write_twin(twin_of(path), data, aside)
