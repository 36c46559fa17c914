"""`checkpoint-N/`: a Hugging Face or PEFT folder, with the trainer's state as transformers writes that."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io import files
from common.io.tensors import Damaged, load_pt
from common.io.text import read_json_object
from common.models import hf, peft
from common.models.hf_folder import ModelFolder, is_adapter, require_base
from common.models.layout import Layout
from common.models.model_folder import checkpoints_in
from common.models.weights import in_transformers_order, saved_dtype, write_model
from common.resume import checkpoints
from common.resume.checks import all_settings
from common.resume.state import State
from common.train.job import Job
from common.train.run import Run
from muse_sft.settings import TrainFlags
from muse_sft.tuning import Tuning

# The keys of trainer_state.json that the run's extra state holds.
FROM_EXTRA_STATE = ("epoch", "best_metric", "best_global_step", "best_model_checkpoint", "total_flos", "log_history")


def optimizer_groups(trained: Layout) -> tuple[list[str], list[str]]:
    """The names with weight decay and those without, in the order in which transformers numbers them."""
    shapes = trained.shapes
    names = in_transformers_order(shapes)
    matrices = [name for name in names if len(shapes[name]) > 1]
    vectors = [name for name in names if len(shapes[name]) == 1]
    return matrices, vectors


def _read_trained(path: Path, tuning: Tuning) -> dict[str, Tensor]:
    """A checkpoint's weights, which must be of the kind that the run trains."""
    spec = tuning.lora
    if is_adapter(path) != (spec is not None):
        advice = "--train_type lora" if is_adapter(path) else "--train_type full"
        raise UserError(f"{path} can be resumed only with {advice}. To start anew from it, pass it as --model.")
    if not spec:
        config, _ = hf.read_config(path)
        return hf.read_weights(path, config)
    require_base(path, tuning.model.path)
    saved_spec, weights = peft.read_adapter(path, tuning.config)
    if replace(saved_spec, dropout=spec.dropout) != spec:
        raise UserError(f"{path} has {saved_spec.describe()}; but the flags ask for {spec.describe()}.")
    return weights


def read_checkpoint(path: Path, flags: TrainFlags, tuning: Tuning) -> State:
    """The weights, step and Adam moments of a checkpoint folder, ours or swift's."""
    trainer_state = path / "trainer_state.json"
    if not trainer_state.exists():
        raise Damaged(
            f"{path} has no trainer_state.json, so it is no checkpoint. To train from it, pass it as --model."
        )
    weights = _read_trained(path, tuning)
    step = convert(read_json_object(trainer_state).get("global_step"), int, f"{trainer_state}: global_step")
    if flags.resume_only_model:
        return State(weights, step=0 if flags.ignore_data_skip else step)

    state = State(weights, step=step)
    source = path / "optimizer.pt"
    if not source.exists():
        raise UserError(
            f"{path} has no optimizer.pt: it was saved with --save_only_model true or under DeepSpeed. To go on with a "
            f"new optimizer, pass --resume_from_checkpoint {path} --resume_only_model true."
        )
    decayed, others = optimizer_groups(tuning.layout)
    tuning.layout.adam_to_ours(load_pt(source), decayed + others, state, source)
    return state


@dataclass(frozen=True)
class CheckpointWriter:
    """Saves a state as `checkpoint-N/`, and prunes the older ones."""

    run: Run
    job: Job
    flags: TrainFlags
    tuning: Tuning
    model: ModelFolder  # with the chat template and the stop token that it is taught

    @property
    def args(self) -> dict[str, Any]:
        """The contents of args.json."""
        return all_settings(self.run, self.job) | {
            "output_dir": self.run.folder.absolute(),
            "logging_dir": self.job.tracking.tensorboard,
            "torch_dtype": saved_dtype(self.model, self.flags.torch_dtype),
        }

    def path(self, step: int) -> Path:
        return self.run.folder.absolute() / f"checkpoint-{step}"

    def __call__(self, state: State) -> None:
        trainer_state = {
            "global_step": state.step,
            "max_steps": self.job.steps,
            "num_train_epochs": math.ceil(self.job.banner.epochs),
            "train_batch_size": self.flags.per_device_train_batch_size,
            **{key: state.extra_state[key] for key in FROM_EXTRA_STATE},
        }
        with files.atomic(self.path(state.step), folder=True) as temporary:
            self._write_weights(temporary, state)
            files.write_json(temporary / "args.json", self.args)
            files.write_json(temporary / "trainer_state.json", trainer_state)
            if not self.flags.save_only_model:
                self._write_optimizer(temporary, state)
        self._prune(state.step, state.extra_state["best_global_step"])

    def _write_weights(self, folder: Path, state: State) -> None:
        model = self.model
        if self.tuning.lora:
            base = model.hub_id or str(model.path.absolute())
            peft.write_adapter(
                folder, self.tuning.config, self.tuning.lora, state.weights, base, self.tuning.base_checksum
            )
            model.write_tokenizer(folder)
        else:
            write_model(folder, model, state.weights, saved_dtype(model, self.flags.torch_dtype))

    def _write_optimizer(self, folder: Path, state: State) -> None:
        layout = self.tuning.layout
        optimizer, scheduler = layout.optimizer_files(
            state, self.job.optimizer, optimizer_groups(layout), self.flags.learning_rate, self.flags.weight_decay
        )
        torch.save(optimizer, folder / "optimizer.pt")
        torch.save(scheduler, folder / "scheduler.pt")

    def _prune(self, newest: int, best: int | None) -> None:
        """As in transformers, the best checkpoint takes one of the --save_total_limit places."""
        saved = checkpoints_in(self.run.folder)
        keep = self.flags.save_total_limit or 0
        if keep > 1 and best in list(saved.values())[:-keep]:
            keep -= 1
        spare = [path for path, step in saved.items() if step in (newest, best)]
        inputs = [self.flags.resume_from_checkpoint, self.run.resumed.given, self.model.path, self.model.adapter]
        checkpoints.prune(saved, keep=keep, spare=[*spare, *inputs])
