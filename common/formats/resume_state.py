"""`resume/step-N/`: everything that a run needs to go on, the same for all trainers, ranks and precisions.

Each rank writes safetensors files of its own, whose keys are `SLOT/NAME` for a whole tensor and `SLOT/NAME@ROW` for
the rows from ROW on. The index, state.json, comes last. Format 1 is the same with whole tensors and no `momentum`.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.formats.checkpoint_list import numbered_paths, prune
from common.formats.tensor_pieces import Pieces
from common.io.files import atomic
from common.io.tensors import Damaged, load_safetensors, save_safetensors, shards

FORMAT = 2
KEPT = 2  # how many states stay on disk
SHARD_BYTES = 2**31  # bounds the copy that saving makes
NONE_YET = Path("resume", "none-yet")  # marks a new run until its first state is whole
SLOTS = ("exp_avg", "exp_avg_sq", "momentum")  # what an optimiser may keep for a parameter
PARTS = ("weights", *SLOTS)


@dataclass
class State:
    """A run between two steps. Tensors are on the CPU, whole, under the model's own names."""

    weights: dict[str, Tensor]
    exp_avg: dict[str, Tensor] = field(default_factory=dict)  # Adam's moments; empty means a fresh optimiser
    exp_avg_sq: dict[str, Tensor] = field(default_factory=dict)
    step: int = 0
    updates: int = 0  # Adam's count: the steps that were not skipped
    position: int | None = None  # in the data; None means "wherever `step` steps lead"
    notes: dict[str, Any] = field(default_factory=dict)  # the trainer's own JSON, such as its best loss
    next_lr: float | None = None  # of the next step, by the schedule that was in force, if that is known
    momentum: dict[str, Tensor] = field(default_factory=dict)  # Muon's; its matrices have no moments


def saved_states(folder: Path) -> dict[Path, int]:
    """The states of an output folder with their steps, oldest first."""
    return numbered_paths(folder / "resume", r"step-(\d+)")


def _file_checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record).encode())


def piece_key(part: str, name: str, first_row: int = 0) -> str:
    return f"{part}/{name}@{first_row}" if first_row else f"{part}/{name}"


def as_pieces(state: State) -> dict[str, Tensor]:
    """All tensors of a state, under their keys in the files."""
    return {piece_key(part, name): tensor for part in PARTS for name, tensor in getattr(state, part).items()}


def write_pieces(folder: Path, pieces: Mapping[str, Tensor], rank: int) -> dict[str, int]:
    """Writes and syncs one rank's files in a state's unfinished folder. Returns their checksums."""
    checksums = {}
    for number, shard in enumerate(shards(pieces, SHARD_BYTES)):
        path = folder / f"rank-{rank}-{number:03}.safetensors"
        with atomic(path) as temporary:
            save_safetensors(temporary, shard)
        checksums[path.name] = _file_checksum(path)
    return checksums


@contextmanager
def new_state(folder: Path, step: int) -> Iterator[Path]:
    """The unfinished folder of a state. Only once it has taken its name are all but the newest states dropped."""
    with atomic(folder / "resume" / f"step-{step}", folder=True) as temporary:
        yield temporary
    (folder / NONE_YET).unlink(missing_ok=True)
    prune(saved_states(folder), keep=KEPT, spare=())


def write_index(folder: Path, state: State, run: dict[str, Any], checksums: Mapping[str, int]) -> None:
    """`run` is the core's own record, and `checksums` are those of all ranks' files."""
    record = {
        "format": FORMAT,
        "step": state.step,
        "updates": state.updates,
        "position": state.position,
        "notes": state.notes,
        "run": run,
        "files": dict(checksums),
    }
    record["crc32"] = _record_checksum(record)
    (folder / "state.json").write_text(json.dumps(record, indent=1), encoding="utf-8")


def write_state(folder: Path, state: State, run: dict[str, Any]) -> None:
    """Saves a whole state from one process, with the core's own record `run`."""
    with new_state(folder, state.step) as temporary:
        write_index(temporary, state, run, write_pieces(temporary, as_pieces(state), rank=0))


def read_record(path: Path, verify: bool = False) -> dict[str, Any]:
    """A state's JSON. `verify` also reads every tensor file against its checksum."""
    try:
        record = json.loads((path / "state.json").read_bytes())
        if record["format"] > FORMAT:
            raise UserError(f"{path} has format {record['format']}, from a newer Quintet. Upgrade to resume it.")
        saved_checksum = record.pop("crc32")
        if saved_checksum != _record_checksum(record):
            raise ValueError("state.json does not match its checksum")
        if verify:
            for name, checksum in record["files"].items():
                if _file_checksum(path / name) != checksum:
                    raise ValueError(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None
    return record


def open_state(path: Path) -> State:
    """A state whose tensors are read-only `Pieces`, which take no memory until they are asked for."""
    record = read_record(path)
    parts: dict[str, Any] = {part: Pieces() for part in PARTS}
    for file in record["files"]:
        for key, tensor in load_safetensors(path / file).items():
            part, _, place = key.partition("/")
            name, _, first_row = place.partition("@")
            parts[part].add(name, int(first_row or 0), tensor)
    progress = {key: record[key] for key in ("step", "updates", "position", "notes")}
    return State(**parts, **progress, next_lr=record["run"].get("next_lr"))


def read_state(path: Path) -> State:
    state = open_state(path)
    for part in PARTS:
        setattr(state, part, dict(getattr(state, part)))
    return state
