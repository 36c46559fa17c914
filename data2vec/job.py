"""What pretraining and fine-tuning have in common: the order of the data, the rates, and the loop's job."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.cli.errors import UserError
from common.cli.flags import as_data, build
from common.cli.log import Log
from common.cli.report_to import Service, chosen_trackers, services
from common.data.feed import Batch
from common.train.job import Job
from common.train.optim import Adam, Rate
from common.train.run import Run
from common.train.schedules import warmup_cosine
from data2vec.data.cache import Reader, Unreadable, cache_folder
from data2vec.data.feed import Batches, Epochs, Part
from data2vec.data.sources import Folder, scan
from data2vec.formats.config import Config
from data2vec.formats.hydra import Keys
from data2vec.formats.names import is_undecayed
from data2vec.models.classifier import rate_scale
from data2vec.models.encoder import Block
from data2vec.settings import Classifying, Cluster, Data, Network, Optimization, Output, Views
from quintet_kernels import Plan, Shapes

LOG_FILE = "hydra_train.log"
UNREADABLE_LIMIT = 1000  # in a row
BATCH_KEYS = ("dataset.batch_size", "distributed_training.distributed_world_size", "optimization.update_freq")


class Task(ABC):
    """A subclass sets `net` and the folders, and then calls `prepare`."""

    net: Network
    images: Folder
    validation: Folder | None = None
    head: Classifying | None = None
    weight_each = 1  # what an image adds to a batch's weight

    def __init__(self, config: Config, run: Run) -> None:
        self.config, self.run = config, run
        self.kept: dict[str, Any] = {"val_crop": config[Views].val_crop}  # for checkpoints, beside fairseq's keys
        self.notes: dict[str, Any] = {}  # for resume states
        # Any rank's loader may meet an unreadable file.
        self.reader = Reader(None if run.options.dry_run else cache_folder(config[Data].cache), self._warn)

    @abstractmethod
    def build(self, plan: Plan, recompute: bool) -> nn.Module: ...

    @abstractmethod
    def load(self, part: Part) -> Batch: ...

    @abstractmethod
    def load_validation(self, part: Part) -> Batch: ...

    @abstractmethod
    def activations(self, plan: Plan, recompute: bool) -> int: ...

    @abstractmethod
    def flops(self) -> float: ...

    def shapes(self) -> Shapes | None:
        """The sizes at which kernels race on a GPU."""
        return None

    @abstractmethod
    def resolved(self) -> dict[str, Any]:
        """The values of fairseq's keys that the config left open."""

    def identity(self) -> dict[str, Any]:
        shape = ("size", "patch", "width", "heads", "prenet_depth", "depth", "hidden")
        data = {"the number of images": len(self.images), "the digest of the images' names": self.images.digest}
        return {"model._name": self.config.kind, **{name: getattr(self.net, name) for name in shape}, **data}

    def _warn(self, message: str) -> None:
        log_file = None if self.run.options.dry_run else self.run.folder / LOG_FILE
        Log(True, log_file).warn(message)

    def subset(self, name: str) -> Path:
        if (root := self.config[Data].root) is None:
            raise UserError("task.data is not set. Add task.data=FOLDER, the folder that holds train/.")
        if not root.is_dir():
            raise UserError(f"{self.config.given.where('task.data')}: task.data is {root}, which is not a folder.")
        return root / name

    def scan(self, *roots: Path) -> Folder:
        folder = self.run.group.on_main(lambda: scan(*roots))
        self.run.log.info(str(folder))
        return folder

    def scan_validation(self) -> Folder | None:
        if self.config[Data].no_validation:
            return None
        if not (path := self.subset(self.config[Data].valid_subset)).is_dir():
            raise UserError(f"{path} is not a folder. Set dataset.valid_subset, or dataset.disable_validation=true.")
        return self.scan(path)

    def batches(self, folder: Folder) -> Batches:
        return Batches(folder, self.reader, self.net, self.config[Views], self.config[Data].seed)

    def prepare(self) -> None:
        data, settings = self.config[Data], self.config[Optimization]
        self.run.group.on_main(self._find_one_readable)
        count = self.run.micro_batches(data.batch_size, settings.update_freq[0])
        self.feed = Epochs(len(self.images), data.batch_size, count, data.seed, data.reshuffle, self.load)
        self.steps = min(filter(None, (settings.max_update, settings.max_epoch * self.feed.steps)))
        self.schedule = settings.max_update or self.steps
        if settings.warmup >= self.schedule:
            self.run.log.warn(f"The run ends within its {settings.warmup} warm-up updates: lower warmup_updates.")
        if advice := batch_advice(self.config.recipe, data.batch_size, self.run.world.size, self.feed.step_size):
            self.run.log.warn(advice)
        with torch.device("meta"):
            self.outline = self.build(Plan(), False)
        self.trained = {name: param for name, param in self.outline.named_parameters() if param.requires_grad}
        self.rate = functools.cache(self._rate)  # one object for each scale, so that its tensors share a group

    def _find_one_readable(self) -> None:
        for index in range(tried := min(len(self.images), UNREADABLE_LIMIT)):
            try:
                Reader().read(self.images.path(index))
                return
            except Unreadable as error:
                cause = f"{self.images.path(index)}: {error}"
        raise UserError(f"none of the first {tried} images can be read. The last is {cause}.")

    def _rate(self, scale: float) -> Rate:
        s = self.config[Optimization]
        return lambda done: s.min_lr + (s.peak * scale - s.min_lr) * warmup_cosine(done, s.warmup, self.schedule)

    def weight_decay(self, undecayed: bool) -> float:
        settings = self.config[Optimization]
        return 0.0 if undecayed and not settings.decay_1d else settings.weight_decay

    @property
    def scale_unit(self) -> float:
        """Our loss scale over fairseq's: it scales a rank's summed loss, where the loop scales the step's mean."""
        return 2.0 ** (self.feed.step_size * self.weight_each // self.run.world.size or 1).bit_length() / 2

    def cfg(self) -> dict[str, Any]:
        sizes = {"distributed_training.distributed_world_size": self.run.world.size}
        return self.config.as_cfg({**sizes, "optimization.max_update": self.schedule, **self.resolved()})

    def job(self, start: Callable[[], Mapping[str, Tensor]] | None, sweep: str) -> Job:
        data, settings, world = self.config[Data], self.config[Optimization], self.run.world
        rounds = math.ceil(self.feed.micro_batches / world.size)
        output = self.config[Output]
        trackers = _trackers(output)
        adam = Adam(
            rate=self.rate(1.0),
            decay=lambda name, x: self.weight_decay(is_undecayed(name, x, self.head)),
            betas=settings.betas,
            eps=settings.eps,
            clip=settings.clip,
            own_rate=lambda name: self.rate(rate_scale(name, self.net, self.head)) if self.head else None,
        )
        return Job(
            build=self.build,
            blocks=lambda model: [module for module in model.modules() if isinstance(module, Block)],
            feed=self.feed,
            adam=adam,
            steps=self.steps,
            seed=data.seed,
            identity={**self.identity(), "the sweep's job": sweep},
            settings={**self.config.values, **self.shown(), **as_data(self.run.options)},
            batch=f"{self.feed.step_size} images ({data.batch_size} x {world.size} ranks x update_freq {rounds})",
            epochs=self.steps / self.feed.steps,
            activations=self.activations,
            smaller_batch=self.smaller_batch() if data.batch_size % 2 == 0 else "",
            unit="images",
            flops=self.flops(),
            pretrained=start,
            loader_workers=data.workers,
            board=self.run.folder / (output.board or "tb") if "tensorboard" in trackers else None,
            services=services(trackers, Service("wandb", output.wandb_project), Service("comet", output.comet_project)),
            skips_count=False,
            shapes=self.shapes(),
            loss_scale={
                "value": settings.init_scale * self.scale_unit,
                "least": settings.min_scale * self.scale_unit,
                "window": settings.scale_window or max(1, 16384 // self.feed.micro_batches),
            },
        )

    @abstractmethod
    def shown(self) -> dict[str, Any]:
        """The same for the banner and settings.json, with keys of our own."""

    def smaller_batch(self) -> str:
        size, times = self.config[Data].batch_size, self.config[Optimization].update_freq[0]
        return f"dataset.batch_size={size // 2} optimization.update_freq=[{2 * times}]"


def _trackers(output: Output) -> list[str]:
    """Those that common.report_to names; else, as in fairseq, each one whose folder or project is set."""
    places = {"tensorboard": output.board, "wandb": output.wandb_project, "comet": output.comet_project}
    return chosen_trackers(output.report_to, default=[name for name, place in places.items() if place])


def batch_advice(recipe: Keys, batch_size: int, ranks: int, effective: int) -> str:
    """A warning if the effective batch is not the one that the config file's rates were chosen for."""
    sizes = Keys(recipe.source)
    for key in BATCH_KEYS:
        if key not in recipe and key != "optimization.update_freq" or "${" in str(recipe.get(key)):
            return ""
        if key in recipe:
            sizes.put(key, recipe[key], recipe.where(key))
    meant = build(Data, None, sizes).batch_size * build(Cluster, None, sizes).size
    meant *= build(Optimization, None, sizes).update_freq[0]
    if effective == meant:
        return ""
    opening = f"The effective batch is {effective} images, but the recipe's is {meant}, and the rate is not rescaled."
    if meant % ranks:
        return f"{opening} It does not divide among {ranks} ranks."
    size = max(size for size in range(1, batch_size + 1) if meant // ranks % size == 0)
    smaller = f"dataset.batch_size={size} " * (size != batch_size)
    return f"{opening} {smaller}optimization.update_freq=[{meant // ranks // size}] restores it."
