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
    net = config[Network]
    masking = config[Masking]
    decoding = config[Decoding]
    visible = masking.visible(net.patches)
    in_channels = net.width + (decoding.layers - 1) * decoding.width  # of all the decoder's layers together
    convolutions = 2 * net.patches * in_channels * decoding.width // decoding.groups * decoding.kernel**2
    projection = 2 * (net.patches - visible) * decoding.width * net.width
    student = encoder_flops(net, 1 + visible) + convolutions + projection
    teacher = encoder_flops(net, 1 + net.patches)
    return teacher + 3 * masking.clones * student


def _squared_norm(module: torch.nn.Module) -> float:
    """The sum of squares of this rank's shard of the weights."""
    shards = [local(param.detach()) for param in module.parameters()]
    norms = torch.stack(torch._foreach_norm(shards))
    return norms.double().square().sum().item()


class Pretraining(Task):
    has_graphs = True

    def __init__(self, config: Config, run: Run) -> None:
        super().__init__(config, run)
        self.net = config[Network]
        self.masking = config[Masking]
        self.switches = config[Unlabelled]
        self.visible = self.masking.visible(self.net.patches)
        self.weight_each = self.masking.clones * (self.net.patches - self.visible)
        cls_rows = self._cls_rows()
        self.kept["cls_rows"] = cls_rows
        self.notes["cls_rows"] = cls_rows
        self.objective = replace(config[Objective], cls_rows=cls_rows)
        self.images = self._training_images()
        self.validation = self.scan_validation()
        self.probed = self._probe_images()
        self.prepare()

    def _cls_rows(self) -> int:
        """The CLS loss's factor: as configured, else as in the run that is resumed, else a micro-batch's rows."""
        if self.run.origin.checkpoint:
            resumed = Saved.read(self.run.origin.checkpoint).ours("cls_rows")
        else:
            resumed = self.run.notes.get("cls_rows")
        return self.config[Objective].cls_rows or resumed or self.config[Data].batch_size * self.masking.clones

    def _training_images(self) -> Folder:
        data = self.config[Data]
        switches = self.switches
        if switches.roots and switches.layout == "path":
            roots = list(switches.roots)
        elif switches.roots:
            roots = [path for root in switches.roots for path in self.require_subset(root, data.train_subset)]
        elif switches.layout == "path":
            roots = [self.subset("")]
        elif "dataset.train_subset" in self.config.given:
            roots = self.require_subset(self.subset(""), data.train_subset)
        else:
            roots = self.find_subset(self.subset(""), data.train_subset) or [self.subset("")]
        folder = self.scan(*roots)
        if switches.subsample == 1:
            return folder
        count = int(len(folder) * switches.subsample)
        if not count:
            raise UserError(f"task.subsample {switches.subsample} leaves none of the {len(folder)} images.")
        return folder.sample(count, data.seed)

    def _probe_images(self) -> Folder | None:
        if not self.switches.probe_images:
            return None
        folder = self.scan(self.switches.probe_data).labelled() if self.switches.probe_data else self.images
        labelled = folder.select(np.flatnonzero(folder.labels >= 0))
        folder = labelled.sample(self.switches.probe_images, seed=0)
        if len(np.unique(folder.labels)) > 1 and len(folder) * QUERY_SHARE >= 1:
            return folder
        self.run.log.info("The k-NN probe is off, for lack of labelled images. probe.data=FOLDER gives it some.")
        return None

    def build(self, plan: Plan, recompute: bool) -> Pretrainer:
        return Pretrainer(
            net=self.net,
            dropouts=self.config[Dropouts],
            masking=self.masking,
            decoding=self.config[Decoding],
            objective=self.objective,
            plan=plan,
            recompute=recompute,
        )

    def load(self, part: Part) -> Batch:
        return self.batches(self.images).masked(part, self.masking, self.switches)

    def load_validation(self, part: Part) -> Batch:
        assert self.validation
        return self.batches(self.validation).masked(part, self.masking, self.switches, training=False)

    def activations(self, plan: Plan, recompute: bool) -> int:
        net = self.net
        decoding = self.config[Decoding]
        itemsize = torch.finfo(plan.dtype).bits // 8
        rows = self.config[Data].batch_size * self.masking.clones
        encoder = encoder_activations(net, rows * (1 + self.visible), plan, recompute)
        decoder_tensors = decoding.layers + 3 if recompute else 3 * decoding.layers
        decoder = rows * net.patches * decoding.width * decoder_tensors * itemsize
        loss = rows * (net.patches - self.visible) * net.width * (12 + 2 * itemsize)
        return encoder + decoder + loss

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
        """The teacher's EMA decay after `update`."""
        return ema_decay(self.objective, update, self.schedule)

    def norms(self, training: Training) -> dict[str, float]:
        """The L2 norms of the student encoder's weights and of the teacher's. All ranks must call."""
        model: Any = training.model
        student, teacher = self.run.group.gather_numbers(_squared_norm(model.encoder), _squared_norm(model.teacher))
        replicas = self.run.world.size / training.engine.shards
        return {"model_norm": (sum(student) / replicas) ** 0.5, "ema_norm": (sum(teacher) / replicas) ** 0.5}

    def probe(self, training: Training) -> float | None:
        """The k-NN accuracy of a fifth of the probe's images against the rest. All ranks must call."""
        if self.probed is None:
            return None
        indices = np.arange(len(self.probed))
        query_count = int(len(self.probed) * QUERY_SHARE)
        queries = self._features(training, indices[:query_count])
        bank = self._features(training, indices[query_count:])
        if queries is None or bank is None:
            return None
        classes = len(self.probed.classes)
        neighbours = min(probes.NEIGHBOURS, max(1, len(bank.labels) // classes))  # more would be of other classes
        votes = probes.knn_votes(bank, queries.features, classes, neighbours)
        return probes.accuracy(votes, queries.labels)

    def _features(self, training: Training, indices: np.ndarray) -> probes.Labelled | None:
        """The pooled features and labels of some probe images, from all ranks. None if none can be read."""
        assert self.probed
        data = self.config[Data]
        folder = self.probed.select(indices)
        parts = parts_of(folder, data.valid_batch_size or data.batch_size)
        load = functools.partial(self.batches(folder).centred, labels="labels")
        local_pairs = []
        for batch, output in training.outputs(parts, load):
            if batch.items:
                local_pairs.append([tensor.cpu().numpy() for tensor in output])

        pairs = [pair for rank_pairs in self.run.group.gather(local_pairs) for pair in rank_pairs]
        if not pairs:
            return None
        features, labels = zip(*pairs)
        return probes.Labelled(torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(labels)))
