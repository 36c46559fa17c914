"""The run folder, `vN-DATE-TIME`: a new one, or the unfinished one that the same command left."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.options import RunOptions
from common.formats.resume_state import saved_states
from common.io import files
from common.io.text import read_json_object
from muse_sft.formats.hf_folder import versions_in
from muse_sft.settings import DataFlags, Flags

FORMAT = 1
MARK = "run.json"
# These may change between two starts of one run: they decide how it is computed, not what.
FREE = (
    *("output_dir", "cache_dir", "dataset_num_proc", "dataloader_num_workers", "deepspeed", "gradient_checkpointing"),
    *("per_device_eval_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps", "use_cpu"),
    "report_to",
)


def arguments(flags: Flags, data: DataFlags) -> dict[str, Any]:
    """What makes two commands the same run."""
    t = flags.train
    rows = t.gradient_accumulation_steps and t.gradient_accumulation_steps * t.per_device_train_batch_size
    values = {name: value for name, value in as_data(data, t).items() if name not in FREE}
    return values | {"batch size x accumulation": rows or f"{t.per_device_train_batch_size} x default"}


def write_mark(folder: Path, values: Mapping[str, Any], finished: bool) -> None:
    files.write_json(folder / MARK, {"format": FORMAT, "finished": finished, "arguments": values})


def _unfinished(folder: Path) -> dict[str, Any] | None:
    """The arguments of a run that did not reach its end."""
    if not (folder / MARK).exists():  # swift made it
        return None
    mark = read_json_object(folder / MARK)
    if mark.get("format") != FORMAT or not isinstance(mark.get("arguments"), dict):
        raise UserError(f"{folder / MARK} is damaged or from a newer Quintet. Upgrade, or move that run away.")
    return None if mark.get("finished") else mark["arguments"]


def _choose(output: Path, values: Mapping[str, Any], fresh: bool) -> Path:
    versions, near_miss = versions_in(output), ""
    for folder in () if fresh else reversed(versions):
        if (before := _unfinished(folder)) is None:
            continue
        if not (changed := [name for name in values if before.get(name, values[name]) != values[name]]):
            return folder
        if not near_miss and (states := list(saved_states(folder))):
            near_miss = (
                f"{folder} is unfinished, but differs in {', '.join(changed)}, so a new run starts. "
                f"--resume_from_checkpoint {states[-1]} would go on from it."
            )
    if (given := values["resume_from_checkpoint"]) and not Path(given).is_dir():
        raise UserError(f"--resume_from_checkpoint: {given} is not a folder.")
    if near_miss and not given:
        log.note(near_miss)
    return output / f"v{max(versions.values(), default=-1) + 1}-{time.strftime('%Y%m%d-%H%M%S')}"


def run_folder(output: Path, values: Mapping[str, Any], options: RunOptions) -> Path:
    if options.dry_run:
        return _choose(output, values, options.fresh)
    with files.locked(output, wait=True):  # two commands that start together get two numbers
        write_mark(folder := _choose(output, values, options.fresh), values, finished=False)
    return folder
