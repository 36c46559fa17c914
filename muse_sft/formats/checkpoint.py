"""`checkpoint-N/`: a Hugging Face folder, with the trainer's state beside it as transformers writes that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.cli.errors import UserError
from common.cli.flags import convert
from common.formats import checkpoint_list
from common.formats.names import lambda_scheduler
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State, saved_states
from common.io import files
from common.io.tensors import Damaged, load_pt
from common.io.text import read_json_object
from common.models import hf
from common.models.decoder import DecoderConfig
from common.train.optim import Rate
from muse_sft.formats.hf_folder import ModelFolder, checkpoints_in
from muse_sft.formats.weights import decoder_config, write_model
from muse_sft.settings import TrainFlags

BLOCK_ORDER = (
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "q_norm",
    "k_norm",
    "gate_proj",
    "up_proj",
    "down_proj",
    "input_layernorm",
    "post_attention_layernorm",
)


def optimizer_groups(config: DecoderConfig) -> tuple[list[str], list[str]]:
    """The names with weight decay and those without, in the order in which transformers numbers them."""

    def sort_key(name: str) -> tuple[int, int, int]:
        """(layer, module, weight before bias)."""
        *path, module, kind = name.split(".")
        if module in BLOCK_ORDER:
            return int(path[2]), BLOCK_ORDER.index(module), 1 if kind == "bias" else 0
        if module == "embed_tokens":
            return -1, 0, 0
        if module == "lm_head":
            return config.layers, 1, 0
        return config.layers, 0, 0  # the final norm

    shapes = hf.layout(config).shapes
    names = sorted(shapes, key=sort_key)
    matrices = [name for name in names if len(shapes[name]) > 1]
    vectors = [name for name in names if len(shapes[name]) == 1]
    return matrices, vectors


def read_checkpoint(path: Path, t: TrainFlags) -> State:
    """The weights, step and Adam moments of a checkpoint folder, ours or swift's."""
    if not (path / "trainer_state.json").exists():
        raise Damaged(
            f"{path} has no trainer_state.json, so it is no checkpoint. To train from it, pass it as --model."
        )
    config, _ = hf.read_config(path)
    trainer_state = path / "trainer_state.json"
    global_step = read_json_object(trainer_state).get("global_step")
    weights = hf.read_weights(path, config)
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
    decayed, others = optimizer_groups(config)
    hf.layout(config).adam_to_ours(load_pt(source), decayed + others, state, source)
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


def known_checkpoints(folder: Path, t: TrainFlags) -> Checkpoints:
    """Tells the search for a resume point how to list and read this run's checkpoints."""
    return Checkpoints(
        found=lambda: checkpoints_in(folder),
        read=lambda path: read_checkpoint(path, t),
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
            write_model(temporary, self.model, state.weights, self.dtype)
            files.write_json(temporary / "args.json", self.args)
            files.write_json(temporary / "trainer_state.json", progress)
            if not self.flags.save_only_model:
                self._write_optimizer(temporary, state)
        self._prune(state.step, notes["best_global_step"])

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
        decayed, others = optimizer_groups(config)
        groups = [
            (decayed, {**shared, "weight_decay": flags.weight_decay}),
            (others, {**shared, "weight_decay": 0.0}),
        ]
        torch.save(hf.layout(config).adam_to_theirs(state, groups), folder / "optimizer.pt")
        torch.save(lambda_scheduler(state.step, flags.learning_rate, lr), folder / "scheduler.pt")

    def _prune(self, newest: int, best: int | None) -> None:
        """As in transformers, the best checkpoint takes one of the --save_total_limit places."""
        saved = checkpoints_in(self.folder)
        keep = self.flags.save_total_limit or 0
        if keep > 1 and best in list(saved.values())[:-keep]:
            keep -= 1
        spare = [path for path, step in saved.items() if step in (newest, best)]
        checkpoint_list.prune(saved, keep=keep, spare=[*spare, self.flags.resume_from_checkpoint, self.resumed_from])
