"""The run folder, `vN-DATE-TIME`: a new one, or the unfinished one that the same command left."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import defaults_of, keys_of
from common.cli.options import LoraOptions, RunOptions
from common.io import files
from common.io.text import read_json_object
from common.models.model_folder import versions_in
from common.resume.search import newest_record
from common.resume.state import saved_states
from common.score.inputs import ScoreFlags
from muse_sft.settings import DataFlags, Flags, TrainFlags

FORMAT = 1
MARK = "run.json"
# These may change between two starts of one run: they decide how it is computed, not what.
FREE = (
    *("output_dir", "cache_dir", "dataset_num_proc", "dataloader_num_workers", "report_to", "run_name"),
    *("max_bad_share", *keys_of(ScoreFlags)),
    *("deepspeed", "fsdp", "gradient_checkpointing", "use_cpu", "eval_samples", "max_new_tokens"),
    *("per_device_eval_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps"),
)
# After a divergence these may change too, as its message advises.
REMEDIES = ("learning_rate", "warmup_ratio", "warmup_steps", "max_grad_norm", "bf16", "fp16", "torch_dtype")
QWEN3_KINDS = ("qwen3_nothinking", "qwen3_thinking")
BATCH = "batch size x accumulation"


def arguments(flags: Flags) -> dict[str, Any]:
    """The flag values that two commands must share to be the same run."""
    values = {name: value for name, value in flags.values.items() if name not in FREE}
    batch_size = flags.train.per_device_train_batch_size
    accumulation = flags.train.gradient_accumulation_steps
    values[BATCH] = batch_size * accumulation if accumulation else f"{batch_size} x default"
    values.setdefault("rlhf_type", None)
    return values


def write_mark(folder: Path, values: Mapping[str, Any], finished: bool, diverged: bool = False) -> None:
    """Writes run.json, by which a rerun of the same command finds this folder."""
    mark = {"format": FORMAT, "finished": finished, "diverged": diverged, "arguments": values}
    files.write_json(folder / MARK, mark)


def _unfinished(folder: Path, template: str) -> dict[str, Any] | None:
    """The arguments of a run that did not reach its end."""
    if not (folder / MARK).exists():  # swift made it
        return None
    mark = read_json_object(folder / MARK)
    if mark.get("format") != FORMAT or not isinstance(mark.get("arguments"), dict):
        raise UserError(f"{folder / MARK} is damaged or from a newer Quintet. Upgrade, or move that run away.")
    if mark.get("finished"):
        return None
    free: tuple[str, ...] = REMEDIES if mark.get("diverged") else ()
    if "text_encoding" not in mark["arguments"] and mark["arguments"].get("template") == "qwen3":
        free += ("template",) if template in QWEN3_KINDS else ()  # an earlier release took it for all of them
    defaults = defaults_of(DataFlags, TrainFlags, LoraOptions)  # for flags that are newer than the run
    return {
        name: value for name, value in (defaults | {"rlhf_type": None} | mark["arguments"]).items() if name not in free
    }


def _keeps_the_batch(folder: Path, before: object, now: object) -> bool:
    """Whether a step has as many rows as before, when the accumulation was left to its default."""
    split = newest_record(folder, lambda record: None).get("run", {}).get("split")
    return bool(split) and isinstance(before, str) and split["batch_size"] * split["accumulation"] == now


def choose(output: Path, values: Mapping[str, Any], fresh: bool, quiet: bool = False) -> Path:
    """The folder below `output` for a run with the arguments `values`. Nothing is written."""
    versions = versions_in(output)
    candidates = [] if fresh else list(reversed(versions))

    # Look for the newest unfinished run with the same arguments.
    near_miss = ""
    for folder in candidates:
        before = _unfinished(folder, values.get("template", ""))
        if before is None:
            continue
        changed = [name for name in values if name in before and before[name] != values[name]]
        if BATCH in changed and _keeps_the_batch(folder, before[BATCH], values[BATCH]):
            changed.remove(BATCH)
        if not changed:
            return folder
        if near_miss:
            continue
        states = list(saved_states(folder))
        if states:
            near_miss = (
                f"{folder} is unfinished, but differs in {', '.join(changed)}, so a new run starts. "
                f"--resume_from_checkpoint {states[-1]} would go on from it."
            )

    # There is none, so name a new folder.
    given = values["resume_from_checkpoint"]
    if given and not Path(given).is_dir():
        raise UserError(f"--resume_from_checkpoint: {given} is not a folder.")
    if near_miss and not given and not quiet:
        log.note(near_miss)
    number = max(versions.values(), default=-1) + 1
    return output / f"v{number}-{time.strftime('%Y%m%d-%H%M%S')}"


def claim(output: Path, values: Mapping[str, Any], options: RunOptions) -> Path:
    """The folder that `choose` gives, created and marked as unfinished, except in a dry run."""
    if options.dry_run:
        return choose(output, values, options.fresh)
    with files.locked(output, wait=True):  # two commands that start together get two numbers
        folder = choose(output, values, options.fresh)
        write_mark(folder, values, finished=False)
    return folder
