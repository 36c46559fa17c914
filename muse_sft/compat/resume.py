"""Opening a run: what it goes on from, the identity that it must match, and the records of earlier releases."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.cli.errors import Diverged, UserError
from common.cli.flags import as_data
from common.io.text import read_json_object, suffix
from common.models.model_folder import CHECKPOINT_NAMES
from common.models.weights import saved_dtype
from common.resume.checkpoints import CheckpointFolder
from common.resume.search import Record, Resume, newest_record
from common.resume.state import State, saved_states
from common.train.run import Launch, Run, open_run
from common.train.validation import FINGERPRINT
from muse_sft.compat import run_folder
from muse_sft.compat.checkpoint import read_checkpoint
from muse_sft.data.cache import listed_tokens, salted_checksum
from muse_sft.data.dataset import Dataset
from muse_sft.data.replay import Replay
from muse_sft.data.template import FORMATS
from muse_sft.data.tokenizer import Encoder
from muse_sft.settings import Flags, TrainFlags
from muse_sft.tuning import Tuning

# Today's key for each one of the earlier releases' identities. They left out those of features that were off.
EARLIER_KEYS = {
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "the checksum of --model": "model_checksum",
    "the checksum of tokenizer and template": "encoder_checksum",
    "the checksum of the tokenised --dataset": "dataset_checksums",
    "the number of rows": "rows",
    "LoRA's scale": "lora_scale",
    "the frozen tensors": "frozen_tensors",
    "the length of a packed row": "packing_length",
}
EARLIER_SPLIT = "earlier_split"  # in the extra state; empty for a run that this release began
SPLIT_FLAGS = ("dataset", "val_dataset", "split_dataset_ratio")
FROM_THE_MODEL = ("template", "system", "max_length")
READING = ("encoder_checksum", "dataset_checksums", "rows")  # the keys that depend on how the data is read


def upgrade(record: Record) -> None:
    """Gives the resume state of an earlier release today's keys."""
    identity = record["run"]["identity"]
    if "hidden_size" not in identity:
        for earlier, key in EARLIER_KEYS.items():
            identity[key] = identity.pop(earlier, None)
        identity["base_checksum"] = None
        record["notes"][EARLIER_SPLIT] = identity["dataset_checksums"]


def earlier_split(flags: Flags) -> list[str]:
    """The cache entries of the training files, if this command goes on with a run that an earlier release began.

    Such a run keeps its own training and validation rows, as long as the flags name the same data.
    """
    train = flags.train
    folders = []
    if not flags.options.fresh:
        arguments = run_folder.arguments(flags)
        own = (
            run_folder.choose(flags.output_dir, arguments, False, quiet=True) if train.add_version else flags.output_dir
        )
        folders.append(own)
    given = train.resume_from_checkpoint
    if given and not train.ignore_data_skip:  # a checkpoint lies in its run's folder, and a resume state one deeper
        folders.append(given.parent.parent if (given / "state.json").exists() else given.parent)
    for record in filter(None, (newest_record(folder, upgrade) for folder in folders)):
        is_same_data = all(record["run"]["settings"].get(name) == flags.values[name] for name in SPLIT_FLAGS)
        return record["notes"][EARLIER_SPLIT] if is_same_data else []
    return []


def earlier_template(flags: Flags) -> str | None:
    """The template of the run that this command goes on with. An earlier release had no `auto` to take by default."""
    train = flags.train
    given = train.resume_from_checkpoint
    if given and not train.ignore_data_skip and (given / "args.json").exists():
        template = read_json_object(given / "args.json").get("template")
    elif given and (given / "state.json").exists():
        template = newest_record(given.parent.parent, upgrade).get("run", {}).get("settings", {}).get("template")
    elif flags.options.fresh:
        return None
    else:
        # The flags whose values depend on the model are not known yet.
        known = {name: value for name, value in run_folder.arguments(flags).items() if name not in FROM_THE_MODEL}
        folder = (
            run_folder.choose(flags.output_dir, known, False, quiet=True) if train.add_version else flags.output_dir
        )
        template = newest_record(folder, upgrade).get("run", {}).get("settings", {}).get("template")
    return template if isinstance(template, str) and template in FORMATS else None


def _given(folder: Path, flags: TrainFlags) -> Path | None:
    """The path that the run is to start from. Another run's checkpoint stands for the state saved with it."""
    given = flags.resume_from_checkpoint
    if given is None:
        return None
    if flags.add_version and saved_states(folder):  # a rerun: this folder was found by its arguments
        return None
    if flags.resume_only_model:
        if (given / "state.json").exists() or given.resolve().parent == folder.resolve():
            raise UserError("--resume_only_model needs the checkpoint-N folder of another run.")
        return given
    resume_state = given.parent / "resume" / given.name.replace("checkpoint-", "step-")
    if given.is_dir() and given.resolve().parent != folder.resolve() and resume_state.is_dir():
        return resume_state
    return given


@contextmanager
def open_run_folder(launch: Launch, flags: Flags, tuning: Tuning) -> Iterator[Run]:
    """The run, in the unfinished `vN` folder of the same command or else in a new one. Its end is marked there."""
    train = flags.train
    options = flags.run_options(launch.options, saved_dtype(tuning.model, train.torch_dtype))
    arguments = run_folder.arguments(flags)
    folder = flags.output_dir
    if train.add_version:
        folder = launch.group.on_main(lambda: run_folder.claim(flags.output_dir, arguments, options))
    elif folder.resolve() == (tuning.model.adapter or tuning.model.path).resolve():
        raise UserError(f"--output_dir {folder} is the model that this command reads. Choose another folder.")

    def read_progress(path: Path) -> State:
        return State(weights={}, step=read_checkpoint(path, train, tuning).step)

    checkpoints = CheckpointFolder(folder, CHECKPOINT_NAMES, flag="--resume_from_checkpoint {}")
    resume = Resume(checkpoints, read_progress, _given(folder, train), upgrade)
    notices = [f"Run folder: {folder}", *flags.notices()]
    with open_run(replace(launch, options=options), folder, resume, notices=notices) as run:
        try:
            yield run
        except Diverged:
            if train.add_version and run.world.main:
                run_folder.write_mark(folder, arguments, finished=False, diverged=True)
            raise
        if train.add_version:
            run.group.on_main(lambda: run_folder.write_mark(folder, arguments, finished=True))


def validation_fingerprint(rows: Dataset, checksums: Sequence[str] = ()) -> str:
    """A checksum of the files, by default by their own `checksums`, of the rows taken, and of how those are cut."""
    checksums = checksums or [file.checksum for file in rows.files]
    files_read = [(checksum, file.flags.truncation_strategy) for checksum, file in zip(checksums, rows.files)]
    digest = hashlib.sha256(json.dumps(files_read).encode())
    digest.update(rows.picks.tobytes())
    digest.update(rows.lengths.tobytes())
    return f"{len(rows):,} rows ({digest.hexdigest()[:16]})"


def _earlier_checksums(rows: Dataset, encoder: Encoder, cache_format: int) -> list[str]:
    """The checksums by which an earlier release, whose cache had the format 1 or 3, named these files."""
    checksums = []
    for file in rows.files:
        salt = f"{cache_format} {suffix(file.path)} {encoder.for_variant(file.variant).fingerprint()}"
        if cache_format > 1:
            salt += f" {listed_tokens(encoder)}"
        checksums.append(salted_checksum(salt, file.path))
    return checksums


def _adopt_todays_reading(run: Run, today: dict[str, Any], encoder: Encoder, train: Dataset, val: Dataset) -> None:
    """If an earlier release began the run on these very files, its record gets the checksums that they have today."""
    resumed = run.resumed
    encoder = copy.copy(encoder)
    encoder.template = replace(encoder.template, start_token=None)
    if encoder.template.name in run_folder.QWEN3_KINDS and resumed.settings["template"] == "qwen3":
        encoder.template = replace(encoder.template, name="qwen3")
    for cache_format in (3, 1):
        checksums = run.group.on_main(lambda: _earlier_checksums(train, encoder, cache_format))  # noqa: B023
        if not set(checksums) <= set(resumed.identity["dataset_checksums"]):  # a folder may have given it more files
            continue
        rows = "" if resumed.identity["rows"] == today["rows"] else f", which gives {today['rows']:,} rows"
        run.log.info(f"An earlier release began this run. It goes on under today's reading of the data{rows}.")
        extra_state = dict(resumed.extra_state)
        val_checksums = run.group.on_main(lambda: _earlier_checksums(val, encoder, cache_format))  # noqa: B023
        if extra_state.get(FINGERPRINT) == validation_fingerprint(val, val_checksums):
            extra_state[FINGERPRINT] = validation_fingerprint(val)
        adopted = {**resumed.identity, **{key: today[key] for key in READING}}
        run.resumed = replace(resumed, extra_state=extra_state, record={**resumed.record, "identity": adopted})
        return


def identity(
    run: Run, flags: Flags, tuning: Tuning, encoder: Encoder, train: Dataset, val: Dataset, replay: Replay | None
) -> dict[str, Any]:
    """The facts about model and data that a resumed run must match."""
    values = flags.values
    order = ("data_seed", "dataset_shuffle", "train_dataloader_shuffle", "max_length", "truncation_strategy")
    today = {
        **{key: value for key, value in as_data(tuning.config).items() if key != "neftune_alpha"},
        "model_checksum": tuning.model.fingerprint(),
        "encoder_checksum": encoder.fingerprint(),
        "dataset_checksums": [file.checksum for file in train.files],
        "rows": len(train),
        **{name: values[name] for name in order},
        "base_checksum": tuning.base_checksum or None,
        "lora_scale": tuning.lora.scale if tuning.lora else None,
        "frozen_tensors": list(tuning.frozen) or None,
        "packing_length": flags.pack_length,
        "rlhf_type": flags.rlhf.rlhf_type if flags.rlhf else None,
        "reference_checksum": None,  # DPO's recipe sets it
        "pretrain_data": replay.identity if replay else None,
    }
    before = run.resumed.identity
    if not before:
        return today
    # A checkpoint of all weights takes the place of those of --model, which then need not be the same.
    if not before["model_checksum"] or (flags.train.resume_from_checkpoint and not tuning.lora):
        today["model_checksum"] = before["model_checksum"]
    if not before["base_checksum"]:  # unknown to an earlier release
        today["base_checksum"] = None
    if before["dataset_checksums"] != today["dataset_checksums"]:
        _adopt_todays_reading(run, today, encoder, train, val)
    return today
