"""A run's checkpoints in fairseq's layout and under its names: resuming from one, writing and pruning."""

from __future__ import annotations

import math
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.cli.errors import UserError
from common.io import files
from common.resume.checkpoints import CheckpointFolder, numbered_paths, prune
from common.resume.state import State
from common.train.job import ModelSpec
from common.train.loop import Trainer
from common.train.optim import AdamW
from common.train.run import Run
from common.train.validation import FINGERPRINT, BestScore
from data2vec.compat import pt_file
from data2vec.compat.checkpoint_read import FORMAT, LAST, CheckpointFile, dig
from data2vec.compat.config import Config
from data2vec.compat.names import POSITIONS, TEACHER, TUNED, layout_of, optimizer_groups
from data2vec.compat.schedule import Due, fairseq_loss_scale, loss_scale_unit
from data2vec.data.folder import Folder
from data2vec.data.opening import ImageSets
from data2vec.models.reference import position_table
from data2vec.settings import Classifying, Data, Network, Optimization, Output, Views
from quintet_kernels import Plan, old_torch

BEST = "checkpoint_best.pt"
BY_UPDATES = r"checkpoint_\d+_(\d+)\.pt"
BY_EPOCH = r"checkpoint(\d+)\.pt"


def _updates_of(path: Path) -> int:
    """A file that cannot be read counts as the newest, so that it is named."""
    try:
        return CheckpointFile.read(path).updates
    except UserError:
        return sys.maxsize


def folder_of(path: Path) -> CheckpointFolder:
    return CheckpointFolder(
        path,
        numbered_names=BY_UPDATES,
        other_names=f"{LAST}|{BEST}|{BY_EPOCH}",
        read_step=_updates_of,
        companions=lambda checkpoint: [pt_file.copy_of(checkpoint)],
        flag="checkpoint.restore_file={}",
    )


@dataclass(frozen=True)
class Checkpoints:
    """The reader and writer of one run's .pt files."""

    run: Run
    config: Config
    net: Network
    head: Classifying | None  # in fine-tuning
    model: ModelSpec
    optimizer: AdamW
    images: ImageSets
    resolved: Mapping[str, Any]  # the values of fairseq's keys that the config left open
    extra: Mapping[str, Any]  # what fairseq has no key for

    @cached_property
    def _meta_model(self) -> nn.Module:
        """A model without storage, for its names and shapes."""
        with old_torch.default_device("meta"):
            return self.model.build(Plan(), False)

    @cached_property
    def _trained(self) -> dict[str, Tensor]:
        return {name: param for name, param in self._meta_model.named_parameters() if param.requires_grad}

    def _read(self, path: Path) -> CheckpointFile:
        """Reads a checkpoint, and checks that it holds this run's kind of model."""
        saved = CheckpointFile.read(path)
        if saved.tuned != (self.head is not None):
            kind = "fine-tuned" if saved.tuned else "pretrained"
            hint = "" if saved.tuned else " To fine-tune it, use model.model_path."
            raise UserError(
                f"{path} is a {kind} model, so this job cannot go on from it.{hint} Use another output folder."
            )
        if saved.net.heads != self.net.heads:
            raise UserError(f"{path} has {saved.net.heads} attention heads, but model.num_heads is {self.net.heads}.")
        return saved

    def first_weights(self) -> Mapping[str, Tensor]:
        """The weights that a new run loads over its random ones: checkpoint.finetune_from_model, or the encoder's."""
        start_from = self.config[Output].start_from
        if start_from:
            return self._read(start_from).weights(self._meta_model.state_dict())
        if self.head is None or self.head.scratch or not self.head.pretrained:
            return {}
        saved = CheckpointFile.read(self.head.pretrained)
        if saved.tuned:
            self.run.log.info(f"{saved.path} is fine-tuned: its head is replaced. finetune_from_model would keep it.")
        return saved.encoder_weights()

    def read_state(self, path: Path) -> State:
        """The state that a checkpoint holds, less what checkpoint.reset_* leave out."""
        saved = self._read(path)
        output = self.config[Output]
        state = State(saved.weights(self._meta_model.state_dict()), position=0)
        if not output.reset_optimizer:
            state.step = saved.updates
            saved.read_adam(self._trained, state)
            loss_scale = dig(saved.data, "last_optimizer_state", "loss_scale")
            if loss_scale:
                state.extra_state["loss_scale"] = float(loss_scale)
        if not output.reset_dataloader:
            state.position = saved.position(len(self.images.train))
        if not output.reset_meters:
            state.extra_state["seconds"] = dig(saved.data, "extra_state", "previous_training_time", default=0.0)
            state.extra_state["best"] = dig(saved.data, "extra_state", "best")
            if saved.ours(FINGERPRINT):
                state.extra_state[FINGERPRINT] = saved.ours(FINGERPRINT)
        return state

    def _model_entry(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """The weights under fairseq's names, with the position table, which it stores, and the teacher as `_ema`."""
        tuned = self.head is not None
        positions = position_table(self.net.side, self.net.hidden_size)[None]
        positions_name = TUNED + POSITIONS if tuned else POSITIONS
        model: dict[str, Any] = {}
        teacher: dict[str, Tensor] = {}
        for name, tensor in layout_of(weights, self.net, tuned).to_theirs(weights).items():
            into = teacher if name.startswith(TEACHER) else model
            into[name.removeprefix(TEACHER)] = tensor
            if name.endswith("local_encoder.proj.bias"):
                into[positions_name] = positions
        if not tuned:
            model["_ema"] = teacher
        return model

    def _adam_entry(self, state: State) -> dict[str, Any]:
        """fairseq's composite optimizer: an Adam state dict for each group."""
        settings = self.config[Optimization]
        entry = {}
        for title, group in optimizer_groups(self._trained, self.net, self.head).items():
            moments = {}
            for index, name in enumerate(group):
                if name in state.exp_avg:
                    moments[index] = {
                        "step": state.updates,
                        "exp_avg": state.exp_avg[name],
                        "exp_avg_sq": state.exp_avg_sq[name],
                    }
            param_group = {
                "lr": self.optimizer.schedule_of(group[0])(state.step),
                "betas": list(settings.betas),
                "eps": settings.eps,
                "weight_decay": self.optimizer.weight_decay(group[0], self._trained[group[0]]),
                "amsgrad": False,
                "params": list(range(len(group))),
            }
            entry[title] = {"state": moments, "param_groups": [param_group]}
        return entry

    def _extra_state(self, state: State, score: float | None) -> dict[str, Any]:
        """The position in the data and the scores. What fairseq has no place for goes under `quintet`."""
        epoch, images_done = divmod(state.position or 0, len(self.images.train))
        images_per_iteration = self.config[Data].batch_size * self.run.world.size
        iterations = math.ceil(images_done / images_per_iteration)
        extra: dict[str, Any] = {
            "metrics": {},
            "previous_training_time": state.extra_state.get("seconds", 0.0),
            "train_iterator": {"version": 2, "epoch": epoch + 1, "iterations_in_epoch": iterations, "shuffle": True},
            "val_loss": score,
        }
        if state.extra_state.get("best") is not None:
            extra["best"] = state.extra_state["best"]
        extra["quintet"] = {
            "format": FORMAT,
            "position": state.position,
            "images": len(self.images.train),
            "val_crop": self.config[Views].val_crop,
            "image_bits": self.images.reader.bits,
            "fairseq_images": self.images.reader.as_fairseq,
            **self.extra,
        }
        if FINGERPRINT in state.extra_state:
            extra["quintet"][FINGERPRINT] = state.extra_state[FINGERPRINT]
        return extra

    def contents(self, state: State, score: float | None, loss_scale: float | None) -> dict[str, Any]:
        """The dict of a .pt file: all that fairseq's trainer saves."""
        settings = self.config[Optimization]
        adam = self._adam_entry(state)
        resolved = {"distributed_training.distributed_world_size": self.run.world.size, **self.resolved}
        history = {
            "criterion_name": "ModelCriterion",
            "optimizer_name": "FP16Optimizer" if settings.fp16 or settings.bf16 else "FairseqCompositeOptimizer",
            "lr_scheduler_state": {title: {"best": None} for title in adam},
            "num_updates": state.step,
        }
        data: dict[str, Any] = {
            "args": None,
            "cfg": self.config.as_cfg(resolved),
            "model": self._model_entry(state.weights),
            "criterion": None,
            "optimizer_history": [history],
            "task_state": {},
            "extra_state": self._extra_state(state, score),
        }
        if not self.config[Output].no_optimizer:
            if loss_scale:
                adam["loss_scale"] = loss_scale
            data["last_optimizer_state"] = adam
        return data

    def begin(self, trainer: Trainer, scored: Folder | None) -> None:
        """The chores once the trainer is built. `scored` are the images on which the best checkpoint is chosen."""
        run = self.run
        output = self.config[Output]
        run.group.on_main(self._prepare_folder)
        saved_scale = trainer.extra_state.pop("loss_scale", None)  # there if the run starts from a .pt file
        if saved_scale and trainer.progress.loss_scale:
            trainer.progress.loss_scale.value = saved_scale * loss_scale_unit(trainer, self.config)
        if scored is not None:
            fingerprint = run.group.on_main(scored.fingerprint)
            direction = "highest" if output.maximize else "lowest"
            measure = f"{fingerprint} by {direction} {output.best_metric}"
            self._best(trainer).measure_on(measure, run, trainer.progress.step)

    def _keep_aside(self, path: Path) -> None:
        if path.exists():
            kept = self.run.archive.place(path)
            shutil.move(path, kept)
            self.run.log.info(f"{path} would be replaced, and is kept as {kept}.")

    def _prepare_folder(self) -> None:
        """Writes the config. Another run's or program's file, under a name that this run writes, moves aside."""
        run = self.run
        files.tidy(run.checkpoints.path)
        for copy in sorted(run.checkpoints.path.glob("checkpoint*.safetensors")):
            is_our_name = re.fullmatch(f"{LAST}|{BEST}|{BY_EPOCH}|{BY_UPDATES}", copy.with_suffix(".pt").name)
            if is_our_name and not pt_file.is_copy(copy):
                self._keep_aside(copy)
        config_file = run.folder / ".hydra" / "config.yaml"
        text = self.config.as_yaml()
        if not run.resumed.state and config_file.exists() and config_file.read_bytes() != text.encode():
            self._keep_aside(config_file)
        files.write_text(config_file, text)

    def _best(self, trainer: Trainer) -> BestScore:
        return BestScore(trainer.extra_state, key="best", maximize=self.config[Output].maximize, ties_win=True)

    def save(self, trainer: Trainer, due: Due, scores: Mapping[str, float]) -> None:
        """Saves the resume state, and one checkpoint under every name that is due."""
        output = self.config[Output]
        names = [] if output.no_last_file else [LAST]
        names += due.numbered_names
        score = scores.get(output.best_metric) if due.checkpoint else None
        if score is not None and self._best(trainer).update(score):
            names.append(BEST)
        loss_scale = fairseq_loss_scale(trainer, self.config)

        def write(state: State) -> None:
            if names and not output.no_save:
                self._write(names, self.contents(state, score, loss_scale))
                self.run.log.info(f"Saved {', '.join(names)} in {self.run.checkpoints.path} (update {state.step}).")

        trainer.save(write)

    def _write(self, names: Sequence[str], data: Mapping[str, Any]) -> None:
        """Writes first, and only then prunes. The file that the run began from stays."""
        output = self.config[Output]
        folder = self.run.checkpoints
        pt_file.write(folder.path / names[0], data)
        for name in names[1:]:
            pt_file.link(folder.path / names[0], folder.path / name, data)
        spare = [self.run.resumed.given or output.restore, output.start_from]
        folder.prune(output.keep_updates, spare)
        by_epoch = numbered_paths(folder.path, BY_EPOCH)
        prune(by_epoch, keep=output.keep_epochs, spare=spare, companions=folder.companions)

    def save_crash(self, trainer: Trainer) -> Path:
        """Writes crash.pt. `trainer.save` would also make this the state to resume."""
        state = trainer.saver.snapshot()
        path = self.run.checkpoints.path / "crash.pt"

        def write() -> None:
            self._keep_aside(path)
            self._keep_aside(pt_file.copy_of(path))
            pt_file.write(path, self.contents(state, score=None, loss_scale=None))

        self.run.group.on_main(write)
        return path

    def count_at_end(self, steps: int, steps_per_epoch: int) -> int:
        """The most checkpoints that a run of `steps` leaves on disk."""
        output = self.config[Output]
        by_updates = steps // output.save_updates if output.save_updates else 0
        by_epoch = 0 if output.no_epoch_files else steps // steps_per_epoch // output.save_epochs
        count = (not output.no_last_file) + (self.images.validation is not None)
        for written, kept in ((by_updates, output.keep_updates), (by_epoch, output.keep_epochs)):
            count += min(written, kept) if kept > 0 else written
        return 0 if output.no_save else count
