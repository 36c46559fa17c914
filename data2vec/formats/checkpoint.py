"""A run's checkpoints under fairseq's names: finding, resuming, writing and pruning them."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.formats.checkpoint_list import numbered_paths, prune
from common.formats.resume_state import State
from common.train.best_score import FINGERPRINT
from data2vec.formats import pt_file
from data2vec.formats.checkpoint_read import FORMAT, LAST, Saved, dig
from data2vec.formats.names import POSITIONS, TEACHER, TUNED, layout_of, optimizer_groups
from data2vec.job import Task
from data2vec.models.encoder import position_table
from data2vec.settings import Data, Optimization, Output

BEST = "checkpoint_best.pt"
BY_UPDATES = r"checkpoint_\d+_(\d+)\.pt"
BY_EPOCH = r"checkpoint(\d+)\.pt"


def found(folder: Path) -> dict[Path, int]:
    """The checkpoints with their updates. One that cannot be read counts as the newest, so that it is named."""

    def updates(path: Path) -> int:
        match = re.fullmatch(BY_UPDATES, path.name)
        if match:
            return int(match[1])
        try:
            return Saved.read(path).updates
        except UserError:
            return sys.maxsize

    paths = [folder / LAST, *numbered_paths(folder, BY_UPDATES), *numbered_paths(folder, BY_EPOCH), folder / BEST]
    return {path: updates(path) for path in paths if path.is_file()}


def read_for(task: Task, path: Path) -> Saved:
    """Reads a checkpoint, and checks that it holds the task's kind of model."""
    saved = Saved.read(path)
    finetuning = task.head is not None
    if saved.tuned != finetuning:
        kind = "fine-tuned" if saved.tuned else "pretrained"
        hint = "" if saved.tuned else " To fine-tune it, use model.model_path."
        raise UserError(f"{path} is a {kind} model, so this job cannot go on from it.{hint} Use another output folder.")
    if saved.net.heads != task.net.heads:
        raise UserError(f"{path} has {saved.net.heads} attention heads, but model.num_heads is {task.net.heads}.")
    return saved


def resume(task: Task, path: Path) -> State:
    """The state that a checkpoint holds, less what checkpoint.reset_* leave out."""
    saved = read_for(task, path)
    output = task.config[Output]
    state = State(saved.weights(task.outline.state_dict()), position=0)
    if not output.reset_optimizer:
        state.step = saved.updates
        saved.read_adam(task.trained, state)
        loss_scale = dig(saved.data, "last_optimizer_state", "loss_scale")
        if loss_scale:
            state.notes["loss_scale"] = float(loss_scale)
    if not output.reset_dataloader:
        state.position = saved.position(len(task.images))
    if not output.reset_meters:
        state.notes["seconds"] = dig(saved.data, "extra_state", "previous_training_time", default=0.0)
        state.notes["best"] = dig(saved.data, "extra_state", "best")
        if saved.ours(FINGERPRINT):
            state.notes[FINGERPRINT] = saved.ours(FINGERPRINT)
    return state


def _model_entry(task: Task, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The weights under fairseq's names, with the position table, which it stores, and the teacher as `_ema`."""
    tuned = task.head is not None
    positions = position_table(task.net.side, task.net.width)[None]
    positions_name = TUNED + POSITIONS if tuned else POSITIONS
    model: dict[str, Any] = {}
    teacher: dict[str, Tensor] = {}
    for name, tensor in layout_of(weights, task.net, tuned).to_theirs(weights).items():
        into = teacher if name.startswith(TEACHER) else model
        into[name.removeprefix(TEACHER)] = tensor
        if name.endswith("local_encoder.proj.bias"):
            into[positions_name] = positions
    if not tuned:
        model["_ema"] = teacher
    return model


def _adam_entry(task: Task, state: State) -> dict[str, Any]:
    """fairseq's composite optimiser: an Adam state dict for each group."""
    settings = task.config[Optimization]
    entry = {}
    for title, group in optimizer_groups(task.trained, task.net, task.head).items():
        moments = {}
        for index, name in enumerate(group.names):
            if name in state.exp_avg:
                moments[index] = {
                    "step": state.updates,
                    "exp_avg": state.exp_avg[name],
                    "exp_avg_sq": state.exp_avg_sq[name],
                }
        param_group = {
            "lr": task.rate(group.scale)(state.step),
            "betas": list(settings.betas),
            "eps": settings.eps,
            "weight_decay": task.weight_decay(group.undecayed),
            "amsgrad": False,
            "params": list(range(len(group.names))),
        }
        entry[title] = {"state": moments, "param_groups": [param_group]}
    return entry


def _extra_state(task: Task, state: State, score: float | None) -> dict[str, Any]:
    """The position in the data and the scores. What fairseq has no place for goes under `quintet`."""
    epoch, images_done = divmod(state.position or 0, len(task.images))
    images_per_iteration = task.config[Data].batch_size * task.run.world.size
    iterations = math.ceil(images_done / images_per_iteration)
    extra: dict[str, Any] = {
        "metrics": {},
        "previous_training_time": state.notes.get("seconds", 0.0),
        "train_iterator": {"version": 2, "epoch": epoch + 1, "iterations_in_epoch": iterations, "shuffle": True},
        "val_loss": score,
    }
    if state.notes.get("best") is not None:
        extra["best"] = state.notes["best"]
    extra["quintet"] = {"format": FORMAT, "position": state.position, "images": len(task.images), **task.kept}
    if FINGERPRINT in state.notes:
        extra["quintet"][FINGERPRINT] = state.notes[FINGERPRINT]
    return extra


def contents(task: Task, state: State, score: float | None, loss_scale: float | None) -> dict[str, Any]:
    """The dict of a .pt file: all that fairseq's trainer saves."""
    settings = task.config[Optimization]
    adam = _adam_entry(task, state)
    history = {
        "criterion_name": "ModelCriterion",
        "optimizer_name": "FP16Optimizer" if settings.fp16 or settings.bf16 else "FairseqCompositeOptimizer",
        "lr_scheduler_state": {title: {"best": None} for title in adam},
        "num_updates": state.step,
    }
    data: dict[str, Any] = {
        "args": None,
        "cfg": task.cfg(),
        "model": _model_entry(task, state.weights),
        "criterion": None,
        "optimizer_history": [history],
        "task_state": {},
        "extra_state": _extra_state(task, state, score),
    }
    if not task.config[Output].no_optimizer:
        if loss_scale:
            adam["loss_scale"] = loss_scale
        data["last_optimizer_state"] = adam
    return data


def save(folder: Path, names: Sequence[str], data: Mapping[str, Any], output: Output) -> None:
    """Writes one checkpoint under each of `names`, and only then prunes. The file that the run began from stays."""
    pt_file.write(folder / names[0], data)
    for name in names[1:]:
        pt_file.link(folder / names[0], folder / name, data)
    for pattern, kept in ((BY_UPDATES, output.keep_updates), (BY_EPOCH, output.keep_epochs)):
        prune(
            numbered_paths(folder, pattern),
            keep=kept,
            spare=[output.restore, output.start_from],
            companions=lambda path: [pt_file.twin_of(path)],
        )
