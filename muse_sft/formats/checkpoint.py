"""`checkpoint-N/`: a Hugging Face or PEFT folder, with the trainer's state as transformers writes that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import convert
from common.formats import checkpoint_list, peft
from common.formats.names import Layout, lambda_scheduler
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State, saved_states
from common.io import files
from common.io.tensors import Damaged, load_pt
from common.io.text import read_json_object
from common.models import hf
from common.models.decoder import DecoderConfig
from common.train.optim import Rate
from muse_sft.formats.adapter_folder import is_adapter
from muse_sft.formats.hf_folder import ModelFolder, checkpoints_in
from muse_sft.formats.weights import BLOCK_ORDER as BLOCK_ORDER
from muse_sft.formats.weights import decoder_config, in_transformers_order, write_model
from muse_sft.settings import TrainFlags
from muse_sft.tuning import Tuning


def optimizer_groups(config: DecoderConfig, trained: Layout | None = None) -> tuple[list[str], list[str]]:
    """The names with weight decay and those without, in the order in which transformers numbers them."""
    shapes = (trained or hf.layout(config)).shapes
    names = in_transformers_order(shapes)
    matrices = [name for name in names if len(shapes[name]) > 1]
    vectors = [name for name in names if len(shapes[name]) == 1]
    return matrices, vectors


def _read_trained(path: Path, tuning: Tuning | None) -> tuple[DecoderConfig, dict[str, Tensor]]:
    """A checkpoint's weights, which must be of the kind that the run trains."""
    spec = tuning.lora if tuning else None
    if is_adapter(path) != (spec is not None):
        advice = "--train_type lora" if is_adapter(path) else "--train_type full"
        raise UserError(f"{path} can be resumed only with {advice}. To start anew from it, pass it as --model.")
    if not (tuning and spec):
        config, _ = hf.read_config(path)
        return config, hf.read_weights(path, config)
    saved_spec, weights = peft.read_adapter(path, tuning.config)
    if replace(saved_spec, dropout=spec.dropout) != spec:
        raise UserError(f"{path} has {saved_spec.describe()}; but the flags ask for {spec.describe()}.")
    return tuning.config, weights


def read_checkpoint(path: Path, t: TrainFlags, tuning: Tuning | None = None) -> State:
    """The weights, step and Adam moments of a checkpoint folder, ours or swift's."""
    if not (path / "trainer_state.json").exists():
        raise Damaged(
            f"{path} has no trainer_state.json, so it is no checkpoint. To train from it, pass it as --model."
        )
    config, weights = _read_trained(path, tuning)
    trainer_state = path / "trainer_state.json"
    global_step = read_json_object(trainer_state).get("global_step")
    step = convert(global_step, int, f"{trainer_state}: global_step")
    if t.resume_only_model:
        return State(weights, step=0 if t.ignore_data_skip else step)

    state = State(weights, step=step)
    source = path / "optimizer.pt"
    if not source.exists():
        raise UserError(
            f"{path} has no optimizer.pt: it was saved with --save_only_model true or under DeepSpeed. To go on with a "
            f"new optimiser, pass --resume_from_checkpoint {path} --resume_only_model true."
        )
    trained = tuning.layout if tuning else hf.layout(config)
    decayed, others = optimizer_groups(config, trained)
    trained.adam_to_ours(load_pt(source), decayed + others, state, source)
    return state


def _resume_path(folder: Path, flags: TrainFlags) -> Path | None:
    """What the run starts from. Another run's checkpoint stands for the resume state that was saved with it."""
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


def known_checkpoints(folder: Path, t: TrainFlags, tuning: Tuning | None = None) -> Checkpoints:
    """Tells the search for a resume point how to list and read this run's checkpoints."""
    return Checkpoints(
        found=lambda: checkpoints_in(folder),
        read=lambda path: read_checkpoint(path, t, tuning),
        given=_resume_path(folder, t),
        flag="--resume_from_checkpoint {}",
    )


@dataclass(frozen=True)
class Writer:
    """Saves a state as `checkpoint-N/`, and prunes older ones. `rate` is the lr schedule."""

    folder: Path
    model: ModelFolder
    flags: TrainFlags
    dtype: str
    rate: Rate
    args: Mapping[str, Any]
    steps: int
    epochs: int
    resumed_from: Path | None = None  # by an earlier start of this run; never pruned
    tuning: Tuning | None = None  # None trains every weight

    def path(self, step: int) -> Path:
        return self.folder.absolute() / f"checkpoint-{step}"

    def __call__(self, state: State) -> None:
        notes = state.notes
        progress = {
            "global_step": state.step,
            "max_steps": self.steps,
            "num_train_epochs": self.epochs,
            "train_batch_size": self.flags.per_device_train_batch_size,
            "epoch": notes["epoch"],
            "best_metric": notes["best_metric"],
            "best_global_step": notes["best_global_step"],
            "best_model_checkpoint": notes["best_model_checkpoint"],
            "total_flos": notes["total_flos"],
            "log_history": notes["log_history"],
        }
        with files.atomic(self.path(state.step), folder=True) as temporary:
            self._write_weights(temporary, state)
            files.write_json(temporary / "args.json", self.args)
            files.write_json(temporary / "trainer_state.json", progress)
            if not self.flags.save_only_model:
                self._write_optimizer(temporary, state)
        self._prune(state.step, notes["best_global_step"])

    def _write_weights(self, folder: Path, state: State) -> None:
        model = self.model
        if self.tuning and self.tuning.lora:
            base = model.hub_id or str(model.path.absolute())
            peft.write_adapter(folder, self.tuning.config, self.tuning.lora, state.weights, base)
            model.write_tokenizer(folder)
        else:
            write_model(folder, model, state.weights, self.dtype)

    def _write_optimizer(self, folder: Path, state: State) -> None:
        flags = self.flags
        lr = self.rate(state.step)
        config = decoder_config(self.model)
        shared = {
            "lr": lr,
            "initial_lr": flags.learning_rate,
            "betas": (flags.adam_beta1, flags.adam_beta2),
            "eps": flags.adam_epsilon,
        }
        trained = self.tuning.layout if self.tuning else hf.layout(config)
        decayed, others = optimizer_groups(config, trained)
        groups = [
            (decayed, {**shared, "weight_decay": flags.weight_decay}),
            (others, {**shared, "weight_decay": 0.0}),
        ]
        torch.save(trained.adam_to_theirs(state, groups), folder / "optimizer.pt")
        torch.save(lambda_scheduler(state.step, flags.learning_rate, lr), folder / "scheduler.pt")

    def _prune(self, newest: int, best: int | None) -> None:
        """As in transformers, the best checkpoint takes one of the --save_total_limit places."""
        saved = checkpoints_in(self.folder)
        keep = self.flags.save_total_limit or 0
        if keep > 1 and best in list(saved.values())[:-keep]:
            keep -= 1
        spare = [path for path, step in saved.items() if step in (newest, best)]
        checkpoint_list.prune(saved, keep=keep, spare=[*spare, self.flags.resume_from_checkpoint, self.resumed_from])
