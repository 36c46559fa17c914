"""`resume/step-N/`: everything that a run needs to go on, the same for all trainers, ranks and precisions."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.formats.checkpoint_list import numbered_paths, prune
from common.io.files import atomic
from common.io.tensors import Damaged, load_safetensors, save_safetensors, shards

FORMAT = 1
KEPT = 2  # how many states stay on disk
SHARD_BYTES = 2**31  # bounds the copy that saving makes
NONE_YET = Path("resume", "none-yet")  # marks a new run until its first state is whole
PARTS = ("weights", "exp_avg", "exp_avg_sq")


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


def write_state(folder: Path, state: State, run: dict[str, Any]) -> None:
    """Saves the state and the core's own record `run`; only then drops all but the newest states."""
    tensors = {}
    for part in PARTS:
        for name, tensor in getattr(state, part).items():
            tensors[f"{part}/{name}"] = tensor

    with atomic(folder / "resume" / f"step-{state.step}", folder=True) as temporary:
        checksums = {}
        for number, shard in enumerate(shards(tensors, SHARD_BYTES)):
            path = temporary / f"tensors-{number:03}.safetensors"
            save_safetensors(path, shard)
            checksums[path.name] = _file_checksum(path)
        record = {
            "format": FORMAT,
            "step": state.step,
            "updates": state.updates,
            "position": state.position,
            "notes": state.notes,
            "run": run,
            "files": checksums,
        }
        record["crc32"] = _record_checksum(record)
        (temporary / "state.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    (folder / NONE_YET).unlink(missing_ok=True)
    prune(saved_states(folder), keep=KEPT, spare=())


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


def read_state(path: Path) -> State:
    record = read_record(path)
    state = State(
        weights={}, step=record["step"], updates=record["updates"], position=record["position"], notes=record["notes"]
    )
    state.next_lr = record["run"].get("next_lr")
    for file in record["files"]:
        for key, tensor in load_safetensors(path / file).items():
            part, name = key.split("/", 1)
            getattr(state, part)[name] = tensor
    return state
