"""`resume/step-N/`: everything that a run needs to go on, the same for all trainers, ranks and precisions.

Each rank writes safetensors files of its own, whose keys are `PART/NAME` for a whole tensor and `PART/NAME@ROW` for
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

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.io.files import atomic
from common.io.tensors import Damaged, load_safetensors, save_safetensors, shards
from common.resume.checkpoints import numbered_paths, prune

FORMAT = 2
KEPT = 2  # how many states stay on disk
SHARD_BYTES = 2**31  # bounds the copy that saving makes
NONE_YET = Path("resume", "none-yet")  # marks a new run until its first state is whole
MILESTONE = "milestone"  # an empty file, which keeps its checkpoint from being pruned
MILESTONE_STATE = "resume_state"  # in a milestone that was trained with Muon: hard links to its step's state
OPTIMIZER_STATES = ("exp_avg", "exp_avg_sq", "momentum")  # what an optimizer may keep for a parameter
PARTS = ("weights", *OPTIMIZER_STATES)


@dataclass
class State:
    """A run between two steps. Tensors are on the CPU, whole, under the model's own names."""

    weights: dict[str, Tensor]
    exp_avg: dict[str, Tensor] = field(default_factory=dict)  # Adam's moments; empty means a fresh optimizer
    exp_avg_sq: dict[str, Tensor] = field(default_factory=dict)
    step: int = 0
    updates: int = 0  # Adam's count: the steps that were not skipped
    position: int | None = None  # in the data; None means "wherever `step` steps lead"
    extra_state: dict[str, Any] = field(default_factory=dict)  # the trainer's own JSON, such as its best loss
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
    prune(saved_states(folder), keep=KEPT, spare=(), tell=lambda line: None)


def write_index(folder: Path, state: State, run: dict[str, Any], checksums: Mapping[str, int]) -> None:
    """`run` is the core's own record, and `checksums` are those of all ranks' files."""
    record = {
        "format": FORMAT,
        "step": state.step,
        "updates": state.updates,
        "position": state.position,
        "notes": state.extra_state,
        "run": run,
        "files": dict(checksums),
    }
    record["crc32"] = _record_checksum(record)
    (folder / "state.json").write_text(json.dumps(record, indent=1), encoding="utf-8")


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
    _upgrade(record["run"])
    return record


def _upgrade(run: dict[str, Any]) -> None:
    """Gives the core's record of an earlier release today's keys. Each trainer upgrades its own part."""
    run.setdefault("optimizer", "adamw")
    unfinished_sums = (run.get("unfinished") or {}).get("sums", {})
    if "right" in unfinished_sums:
        unfinished_sums["correct"] = unfinished_sums.pop("right")


def open_state(path: Path) -> State:
    """A state whose tensors are read-only `Pieces`, which take no memory until they are asked for."""
    record = read_record(path)
    parts: dict[str, Any] = {part: Pieces() for part in PARTS}
    for file in record["files"]:
        for key, tensor in load_safetensors(path / file).items():
            part, _, place = key.partition("/")
            name, _, first_row = place.partition("@")
            parts[part].add(name, int(first_row or 0), tensor)
    progress = {key: record[key] for key in ("step", "updates", "position")}
    return State(**parts, **progress, extra_state=record["notes"], next_lr=record["run"].get("next_lr"))


def read_state(path: Path) -> State:
    state = open_state(path)
    for part in PARTS:
        setattr(state, part, dict(getattr(state, part)))
    return state


class Pieces(Mapping[str, Tensor]):
    """The pieces are mapped files, so a rank that takes only its own rows reads no others."""

    def __init__(self) -> None:
        self._pieces: dict[str, dict[int, Tensor]] = {}  # by name and first row

    def add(self, name: str, first_row: int, piece: Tensor) -> None:
        self._pieces.setdefault(name, {})[first_row] = piece

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> Tensor:
        pieces = self._pieces[name]
        return pieces[0] if len(pieces) == 1 else torch.cat([pieces[first] for first in sorted(pieces)])

    def rows(self, name: str, rows: slice) -> Tensor:
        parts = []
        for first, piece in sorted(self._pieces[name].items()):
            parts.append(piece[max(0, rows.start - first) : max(0, rows.stop - first)])
        return torch.cat(parts)

    def on_meta(self) -> dict[str, Tensor]:
        """Each whole tensor's shape, without its values."""
        shapes = {}
        for name, pieces in self._pieces.items():
            shape = list(pieces[0].shape)
            if len(pieces) > 1:
                shape[0] = sum(map(len, pieces.values()))
            shapes[name] = torch.empty(shape, device="meta")
        return shapes


def rows_of(tensors: Mapping[str, Tensor], name: str, rows: slice) -> Tensor:
    return tensors.rows(name, rows) if isinstance(tensors, Pieces) else tensors[name][rows]


def shapes_of(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Tensors of the same shapes, for which nothing has to be joined."""
    return tensors.on_meta() if isinstance(tensors, Pieces) else tensors
