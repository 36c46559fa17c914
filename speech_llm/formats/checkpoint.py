"""A run's `NAME.pt` files, each with its `NAME.yaml`, and which of them is best."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from common.cli.errors import UserError
from common.cli.yaml_file import read_yaml
from common.formats import checkpoint_list
from common.io import files
from common.io.tensors import Damaged
from common.train.best_score import FINGERPRINT, SINCE_STEP
from speech_llm.formats.names import read_file

NAME = re.compile(r"init|epoch_\d+_(?:whole|step_(\d+))")
FORMAT_KEY = "quintet_format"  # in a sidecar, it marks the checkpoint as ours
FORMAT = 1
BEST = "best.json"


def sidecar(path: Path) -> dict[str, Any]:
    """A checkpoint's NAME.yaml. Empty if that is missing or is not plain data: the checkpoint is whole without it."""
    try:
        return read_yaml(path.with_suffix(".yaml"))
    except UserError:
        return {}


def _named(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.pt") if NAME.fullmatch(path.stem))


def _step(path: Path) -> int:
    step = sidecar(path).get("step")
    if isinstance(step, int):
        return step
    try:
        _, _, step = read_file(path)
    except Damaged:
        return 0
    return step


def found(folder: Path) -> dict[Path, int]:
    """The folder's checkpoints with their steps."""
    return {path: _step(path) for path in _named(folder)}


def ranking_notes(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's notes or a sidecar, the part that says which validation losses compare."""
    return {key: notes[key] for key in (FINGERPRINT, SINCE_STEP) if key in notes}


def ranked(folder: Path) -> dict[Path, float]:
    """The validated checkpoints with their losses, best first. Those from before a change of --cv_data are left out."""
    losses = {}
    since_step = 0
    for path in _named(folder):
        notes = sidecar(path)
        results = notes.get("loss_dict")
        loss = results.get("loss") if isinstance(results, dict) else None
        if isinstance(loss, float) and math.isfinite(loss) and notes.get("tag") == "CV":
            losses[path] = loss
            since_step = max(since_step, notes.get(SINCE_STEP, 0))
    if since_step:
        losses = {path: loss for path, loss in losses.items() if _step(path) > since_step}
    return dict(sorted(losses.items(), key=lambda item: item[1]))


def choose(path: Path) -> Path:
    """A file as it is; of a folder, its best checkpoint, else its llm.pt, else its newest."""
    if not path.is_dir():
        return path
    steps = found(path)
    newest_first = sorted(steps, key=lambda checkpoint: -steps[checkpoint])
    candidates = [*ranked(path), *path.glob("llm.pt"), *newest_first]
    if candidates:
        return candidates[0]
    raise UserError(f"{path} holds no llm.pt, init.pt or epoch_*.pt.")


def save(path: Path, content: Mapping[str, Any]) -> None:
    with files.atomic(path) as temporary, open(temporary, "wb") as file:
        torch.save(dict(content), file)


def write(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Saves a checkpoint with `notes` as its sidecar. That goes first, so that no checkpoint is ever without one."""
    stamp = {"save_time": time.strftime("%d/%m/%Y %H:%M:%S"), FORMAT_KEY: FORMAT}
    files.write_text(path.with_suffix(".yaml"), yaml.safe_dump({**notes, **stamp}, allow_unicode=True))
    save(path, {**tensors, "epoch": notes["epoch"], "step": notes["step"]})


def mark_best(folder: Path, losses: Mapping[Path, float]) -> None:
    """Names the first of `losses`, as `ranked` orders them, in best.json."""
    if losses:
        best = next(iter(losses))
        files.write_json(folder / BEST, {"format": FORMAT, "checkpoint": best.name, "val_loss": losses[best]})
    else:
        files.remove(folder / BEST)


def prune(folder: Path, losses: Mapping[Path, float], keep: int, given: Path | None) -> None:
    """Of our own whole-epoch checkpoints, leaves the `keep` newest and the `keep` best, and the user's --checkpoint."""
    ours = [path for path in _named(folder) if path.stem.endswith("whole") and FORMAT_KEY in sidecar(path)]
    best = list(losses)[:keep]
    checkpoint_list.prune(
        sorted(ours, key=_step), keep=keep, spare=[*best, given], companions=lambda path: [path.with_suffix(".yaml")]
    )
