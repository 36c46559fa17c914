"""Builds the Job for the core's loop. This is what both tasks share: the data order, the lr schedule and Adam."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
from data2vec.data.cache import Reader, Unreadable, cache_folder, has_wide_pixels
from data2vec.data.feed import Batches, Epochs, Part
from data2vec.data.shard_index import Columns
from data2vec.data.shards import Shards
from data2vec.data.sources import Folder, find_subset, require_subset, scan
from data2vec.formats.config import Config
from data2vec.formats.hydra import Keys
from data2vec.formats.names import is_undecayed
from data2vec.models.classifier import rate_scale
from data2vec.models.encoder import Block
from data2vec.settings import Classifying, Cluster, Data, Network, Optimization, Output, Views
from quintet_kernels import Plan, Shapes, old_torch

LOG_FILE = "hydra_train.log"
UNREADABLE_LIMIT = 1000  # in a row
DEPTHS_SAMPLED = 64
MAX_STEP_IMAGES = 2**20
BATCH_KEYS = ("dataset.batch_size", "distributed_training.distributed_world_size", "optimization.update_freq")


class Task(ABC):
    """The base of pretraining and fine-tuning. A subclass sets `net` and the folders, and then calls `prepare`."""

    net: Network
    images: Folder
    validation: Folder | None = None
    head: Classifying | None = None
    has_graphs = False  # whether its model has a section for CUDA graphs
    weight_each = 1  # what an image adds to a batch's weight

    def __init__(self, config: Config, run: Run) -> None:
        self.config = config
        self.run = run
        self.kept: dict[str, Any] = {"val_crop": config[Views].val_crop}  # for checkpoints, beside fairseq's keys
        self.notes: dict[str, Any] = {}  # for resume states
        cache = None if run.options.dry_run else cache_folder(config[Data].cache)
        self.reader = Reader(cache, self._warn, bits=self._image_bits())
        if self.reader.bits:
            self.kept["image_bits"] = self.reader.bits

    def _image_bits(self) -> int | None:
        """A resumed run keeps its value. Release 0.1.0 recorded none, and always took 16."""
        given = self.config[Data].image_bits
        if given or not self.run.recorded:
            return given
        return self.run.recorded["settings"].get("task.image_bits", 16)

    @abstractmethod
    def build(self, plan: Plan, recompute: bool) -> nn.Module:
        """The model. `recompute` turns activation checkpointing on."""

    @abstractmethod
    def load(self, part: Part) -> Batch: ...

    @abstractmethod
    def load_validation(self, part: Part) -> Batch: ...

    @abstractmethod
    def activations(self, plan: Plan, recompute: bool) -> int:
        """The bytes that a micro-batch keeps for backward."""

    @abstractmethod
    def flops(self) -> float:
        """The FLOPs of training on one image."""

    def shapes(self) -> Shapes | None:
        """The sizes at which kernels race on a GPU."""
        return None

    @abstractmethod
    def resolved(self) -> dict[str, Any]:
        """The values of fairseq's keys that the config left open."""

    def identity(self) -> dict[str, Any]:
        """What must not change when a run is resumed."""
        sizes = ("size", "patch", "width", "heads", "prenet_depth", "depth", "hidden")
        return {
            "model._name": self.config.kind,
            **{name: getattr(self.net, name) for name in sizes},
            "the number of images": len(self.images),
            "the digest of the images' names": self.images.digest,
        }

    def _warn(self, message: str) -> None:
        """Logs from any rank, as any rank's loader may meet an unreadable file."""
        log_file = None if self.run.options.dry_run else self.run.folder / LOG_FILE
        Log(True, log_file).warn(message)

    def subset(self, name: str) -> Path:
        root = self.config[Data].root
        if root is None:
            raise UserError("task.data is not set. Add task.data=FOLDER, the folder that holds train/.")
        if not root.is_dir():
            raise UserError(f"{self.config.given.where('task.data')}: task.data is {root}, which is not a folder.")
        return root / name

    def find_subset(self, root: Path, name: str) -> list[Path]:
        return self.run.group.on_main(lambda: find_subset(root, name))

    def require_subset(self, root: Path, name: str, advice: str = "") -> list[Path]:
        return self.run.group.on_main(lambda: require_subset(root, name, advice))

    def scan(self, *roots: Path) -> Folder:
        data = self.config[Data]
        columns = Columns(data.image_column, data.label_column)
        folder = self.run.group.on_main(lambda: scan(*roots, columns=columns, keep_index=not self.run.options.dry_run))
        self.run.log.info(str(folder))
        if data.cache and isinstance(folder, Shards):
            self.run.log.info(
                "task.local_cache_path is not used for shards. To read a node's copy, set task.data to it."
            )
        return folder

    def scan_validation(self) -> Folder | None:
        if self.config[Data].no_validation:
            return None
        advice = "Set dataset.valid_subset, or dataset.disable_validation=true."
        return self.scan(*self.require_subset(self.subset(""), self.config[Data].valid_subset, advice))

    def batches(self, folder: Folder) -> Batches:
        return Batches(folder, self.reader, self.net, self.config[Views], self.config[Data].seed)

    def prepare(self) -> None:
        data = self.config[Data]
        settings = self.config[Optimization]

        if data.batch_size * settings.update_freq[0] > MAX_STEP_IMAGES:
            raise UserError(
                f"dataset.batch_size x optimization.update_freq is over the limit of {MAX_STEP_IMAGES:,} images a rank."
            )
        self.run.group.on_main(self._find_one_readable)
        self.run.group.on_main(self._tell_of_wide_images)

        # The order of the data.
        micro_batches = self.run.micro_batches(data.batch_size, settings.update_freq[0])
        self.feed = Epochs(len(self.images), data.batch_size, micro_batches, data.seed, data.reshuffle, self.load)

        # The run ends at the first limit that is set. The lr schedule may be longer: it follows max_update.
        limits = (settings.max_update, settings.max_epoch * self.feed.steps)
        self.steps = min(limit for limit in limits if limit)
        self.schedule = settings.max_update or self.steps
        if settings.warmup >= self.schedule:
            self.run.log.warn(f"The run ends within its {settings.warmup} warm-up updates: lower warmup_updates.")
        advice = batch_advice(self.config.recipe, data.batch_size, self.run.world.size, self.feed.step_size)
        if advice:
            self.run.log.warn(advice)

        # A model without storage gives the names and shapes that checkpoints need.
        with old_torch.default_device("meta"):
            self.outline = self.build(Plan(), recompute=False)
        self.trained = {name: param for name, param in self.outline.named_parameters() if param.requires_grad}
        self.rate = functools.cache(self._lr_schedule)  # one object for each scale, so that its tensors share a group

    def _find_one_readable(self) -> None:
        tried = min(len(self.images), UNREADABLE_LIMIT)
        for index in range(tried):
            try:
                Reader(bits=self.reader.bits).read(self.images.source(index))
                return
            except Unreadable as error:
                cause = f"{self.images.path(index)}: {error}"
        raise UserError(f"none of the first {tried} images can be read. The last is {cause}.")

    def _tell_of_wide_images(self) -> None:
        """Says how 16-bit files are read, if a sample of the images has one and the config leaves it open."""
        if self.config[Data].image_bits:
            return
        sample = self.images.sample(DEPTHS_SAMPLED, seed=0)
        paths = (sample.source(index) for index in range(len(sample)))
        example = next(filter(has_wide_pixels, paths), None)
        if not example:
            return
        if self.reader.bits:
            how = f"This run goes on reading such files with {self.reader.bits} bits in use, as it began"
        else:
            how = "Each such image is scaled by the bits that its brightest pixel needs"
        self.run.log.warn(f"{example} has 16-bit pixels. {how}. task.image_bits=12, say, sets one depth for all.")

    def _lr_schedule(self, scale: float) -> Rate:
        """Linear warm-up and cosine decay, between min_lr and `scale` times the peak lr."""
        settings = self.config[Optimization]
        lr_range = settings.peak * scale - settings.min_lr
        return lambda step: settings.min_lr + lr_range * warmup_cosine(step, settings.warmup, self.schedule)

    def weight_decay(self, undecayed: bool) -> float:
        settings = self.config[Optimization]
        return 0.0 if undecayed and not settings.decay_1d else settings.weight_decay

    @property
    def scale_unit(self) -> float:
        """Our loss scale over fairseq's: it scales a rank's summed loss, where the loop scales the step's mean."""
        weight_per_rank = max(1, self.feed.step_size * self.weight_each // self.run.world.size)
        return 2.0 ** math.floor(math.log2(weight_per_rank))  # a power of two, so that scaling rounds nothing

    def cfg(self) -> dict[str, Any]:
        """The `cfg` entry of a checkpoint."""
        resolved = {
            "distributed_training.distributed_world_size": self.run.world.size,
            "optimization.max_update": self.schedule,
            **self.resolved(),
        }
        return self.config.as_cfg(resolved)

    def _adam(self) -> Adam:
        settings = self.config[Optimization]

        def layerwise_lr(name: str) -> Rate | None:
            if self.head is None:
                return None
            return self.rate(rate_scale(name, self.net, self.head))

        return Adam(
            rate=self.rate(1.0),
            decay=lambda name, param: self.weight_decay(is_undecayed(name, param, self.head)),
            betas=settings.betas,
            eps=settings.eps,
            clip=settings.clip,
            own_rate=layerwise_lr,
        )

    def job(self, start: Callable[[], Mapping[str, Tensor]] | None, sweep: str) -> Job:
        """`start` gives the initial weights of a new run, and `sweep` labels the job within its sweep."""
        data = self.config[Data]
        settings = self.config[Optimization]
        output = self.config[Output]
        ranks = self.run.world.size
        update_freq = math.ceil(self.feed.micro_batches / ranks)
        trackers = _trackers(output)
        return Job(
            build=self.build,
            blocks=lambda model: [module for module in model.modules() if isinstance(module, Block)],
            feed=self.feed,
            adam=self._adam(),
            steps=self.steps,
            seed=data.seed,
            identity={**self.identity(), "the sweep's job": sweep},
            settings={
                **self.config.values,
                **self.shown(),
                "task.image_bits": self.reader.bits,
                **as_data(self.run.options),
            },
            batch=f"{self.feed.step_size} images ({data.batch_size} x {ranks} ranks x update_freq {update_freq})",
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
            graphs=self.has_graphs,
            loss_scale={
                "value": settings.init_scale * self.scale_unit,
                "least": settings.min_scale * self.scale_unit,
                "window": settings.scale_window or max(1, 16384 // self.feed.micro_batches),
            },
        )

    @abstractmethod
    def shown(self) -> dict[str, Any]:
        """Like `resolved`, but for the banner and settings.json, so it may hold keys of our own."""

    def smaller_batch(self) -> str:
        """The overrides that halve the micro-batch and keep the global batch."""
        batch_size = self.config[Data].batch_size
        update_freq = self.config[Optimization].update_freq[0]
        return f"dataset.batch_size={batch_size // 2} optimization.update_freq=[{2 * update_freq}]"


def _trackers(output: Output) -> list[str]:
    """Those that common.report_to names; else, as in fairseq, each one whose folder or project is set."""
    places = {"tensorboard": output.board, "wandb": output.wandb_project, "comet": output.comet_project}
    return chosen_trackers(output.report_to, default=[name for name, place in places.items() if place])


def _recipe_batch(recipe: Keys) -> int | None:
    """The effective batch of the config file, or None if the file leaves it open."""
    sizes = Keys(recipe.source)
    for key in BATCH_KEYS:
        if key in recipe:
            if "${" in str(recipe[key]):
                return None
            sizes.put(key, recipe[key], recipe.where(key))
        elif key != "optimization.update_freq":
            return None
    batch_size = build(Data, None, sizes).batch_size
    ranks = build(Cluster, None, sizes).size
    update_freq = build(Optimization, None, sizes).update_freq[0]
    return batch_size * ranks * update_freq


def batch_advice(recipe: Keys, batch_size: int, ranks: int, effective: int) -> str:
    """A warning if the effective batch is not the one that the config file's lr was chosen for."""
    intended = _recipe_batch(recipe)
    if intended is None or intended == effective:
        return ""
    warning = (
        f"The effective batch is {effective} images, but the recipe's is {intended}, and the rate is not rescaled."
    )
    if intended % ranks:
        return f"{warning} It does not divide among {ranks} ranks."
    per_rank = intended // ranks
    fitting_size = max(size for size in range(1, batch_size + 1) if per_rank % size == 0)
    overrides = f"optimization.update_freq=[{per_rank // fitting_size}]"
    if fitting_size != batch_size:
        overrides = f"dataset.batch_size={fitting_size} {overrides}"
    return f"{warning} {overrides} restores it."
