"""The pretraining task: its images, its model, the teacher's updates and the k-NN probe."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from common.cli.errors import UserError
from common.data.feed import Batch
from common.train.loop import Training
from common.train.optim import local
from common.train.run import Run
from data2vec.data.feed import Part, parts_of
from data2vec.data.sources import Folder
from data2vec.formats.checkpoint_read import Saved
from data2vec.formats.config import Config, values_of
from data2vec.infer import probes
from data2vec.job import Task
from data2vec.models.encoder import encoder_activations, encoder_attention, encoder_flops, encoder_shapes
from data2vec.models.pretrainer import Pretrainer, ema_decay
from data2vec.settings import Data, Decoding, Dropouts, Masking, Network, Objective, Unlabelled
from quintet_kernels import Plan, Shapes

QUERY_SHARE = 0.2


def pretraining_flops(config: Config) -> float:
    """For one image: the teacher's forward pass, and each clone's forward and backward."""
    net, masking, decoding = config[Network], config[Masking], config[Decoding]
    visible, inputs = masking.visible(net.patches), net.width + (decoding.layers - 1) * decoding.width
    convolutions = 2 * net.patches * inputs * decoding.width // decoding.groups * decoding.kernel**2
    projection = 2 * (net.patches - visible) * decoding.width * net.width
    row = encoder_flops(net, 1 + visible) + convolutions + projection
    return encoder_flops(net, 1 + net.patches) + 3 * masking.clones * row


class Pretraining(Task):
    def __init__(self, config: Config, run: Run) -> None:
        super().__init__(config, run)
        self.net, self.masking, self.switches = config[Network], config[Masking], config[Unlabelled]
        self.visible = self.masking.visible(self.net.patches)
        self.weight_each = self.masking.clones * (self.net.patches - self.visible)
        self.kept["cls_rows"] = self.notes["cls_rows"] = self._cls_rows()
        self.objective = replace(config[Objective], cls_rows=self.kept["cls_rows"])
        self.images, self.validation = self._training_images(), self.scan_validation()
        self.probed = self._probe_images()
        self.prepare()

    def _cls_rows(self) -> int:
        origin = self.run.origin
        before = Saved.read(origin.checkpoint).ours("cls_rows") if origin.checkpoint else self.run.notes.get("cls_rows")
        return self.config[Objective].cls_rows or before or self.config[Data].batch_size * self.masking.clones

    def _training_images(self) -> Folder:
        data, switches = self.config[Data], self.switches
        if switches.roots and switches.layout == "path":
            roots = list(switches.roots)
        elif switches.roots:
            roots = [root / data.train_subset for root in switches.roots]
        else:
            subset = self.subset(data.train_subset)
            bare = not subset.exists() and "dataset.train_subset" not in self.config.given
            roots = [self.subset("") if bare or switches.layout == "path" else subset]
        folder = self.scan(*roots)
        if switches.subsample == 1:
            return folder
        if not (count := int(len(folder) * switches.subsample)):
            raise UserError(f"task.subsample {switches.subsample} leaves none of the {len(folder)} images.")
        return folder.sample(count, data.seed)

    def _probe_images(self) -> Folder | None:
        if not self.switches.probe_images:
            return None
        folder = self.scan(self.switches.probe_data).labelled() if self.switches.probe_data else self.images
        folder = folder.select(np.flatnonzero(folder.labels >= 0)).sample(self.switches.probe_images, 0)
        if len(np.unique(folder.labels)) > 1 and len(folder) * QUERY_SHARE >= 1:
            return folder
        self.run.log.info("The k-NN probe is off, for lack of labelled images. probe.data=FOLDER gives it some.")
        return None

    def build(self, plan: Plan, recompute: bool) -> Pretrainer:
        config = self.config
        return Pretrainer(self.net, config[Dropouts], self.masking, config[Decoding], self.objective, plan, recompute)

    def load(self, part: Part) -> Batch:
        return self.batches(self.images).masked(part, self.masking, self.switches)

    def load_validation(self, part: Part) -> Batch:
        assert self.validation
        return self.batches(self.validation).masked(part, self.masking, self.switches, training=False)

    def activations(self, plan: Plan, recompute: bool) -> int:
        net, decoding, size = self.net, self.config[Decoding], torch.finfo(plan.dtype).bits // 8
        rows = self.config[Data].batch_size * self.masking.clones
        cell = size * decoding.width * (decoding.layers + 3 if recompute else 3 * decoding.layers)
        loss = (net.patches - self.visible) * net.width * (12 + 2 * size)
        return encoder_activations(net, rows * (1 + self.visible), plan, recompute) + rows * (net.patches * cell + loss)

    def shapes(self) -> Shapes:
        net = self.net
        images = self.config[Data].batch_size
        dropout = self.config[Dropouts].attention
        student = encoder_attention(net, images * self.masking.clones, 1 + self.visible, dropout, backward=True)
        teacher = encoder_attention(net, images, 1 + net.patches, 0.0, backward=False)
        return encoder_shapes(net, student, teacher)

    def flops(self) -> float:
        return pretraining_flops(self.config)

    def resolved(self) -> dict[str, Any]:
        length = self.objective.ema_updates
        return {"model.ema_anneal_end_step": self.schedule if length is None else length}

    def shown(self) -> dict[str, Any]:
        return {**values_of(self.objective), **self.resolved()}

    def smaller_batch(self) -> str:
        return f"{super().smaller_batch()} model.cls_rows={self.objective.cls_rows}"

    def decay(self, update: int) -> float:
        return ema_decay(self.objective, update, self.schedule)

    def norms(self, training: Training) -> dict[str, float]:
        """Of the student's and the teacher's averaged tensors. All ranks must call."""
        model: Any = training.model
        sides = ([local(x.detach()) for x in side.parameters()] for side in (model.encoder, model.teacher))
        squares = [torch.stack(torch._foreach_norm(side)).double().square().sum().item() for side in sides]
        copies = self.run.world.size / training.engine.shards
        student, teacher = ((sum(parts) / copies) ** 0.5 for parts in self.run.group.gather_numbers(*squares))
        return {"model_norm": student, "ema_norm": teacher}

    def probe(self, training: Training) -> float | None:
        """The k-NN accuracy of a fifth of the probe's images against the rest. All ranks must call."""
        if self.probed is None:
            return None
        count = int(len(self.probed) * QUERY_SHARE)
        queries, bank = (self._features(training, part) for part in np.split(np.arange(len(self.probed)), [count]))
        if queries is None or bank is None:
            return None
        classes = len(self.probed.classes)
        neighbours = min(probes.NEIGHBOURS, max(1, len(bank.labels) // classes))  # more would be of other classes
        return probes.accuracy(probes.knn_votes(bank, queries.features, classes, neighbours), queries.labels)

    def _features(self, training: Training, indices: np.ndarray) -> probes.Labelled | None:
        assert self.probed
        folder, data = self.probed.select(indices), self.config[Data]
        load = functools.partial(self.batches(folder).centred, labels="labels")
        outputs = training.outputs(parts_of(folder, data.valid_batch_size or data.batch_size), load)
        mine = [[x.cpu().numpy() for x in output] for batch, output in outputs if batch.items]
        pairs = [pair for rank in self.run.group.gather(mine) for pair in rank]
        return probes.Labelled(*(torch.from_numpy(np.concatenate(part)) for part in zip(*pairs))) if pairs else None
