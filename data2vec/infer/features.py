"""Feature extraction: a checkpoint's model runs over a folder of images, for `features` and `evaluate`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from common.cli import log
from common.cli.errors import UserError
from common.data.dropped import FLAG, require_enough_kept
from common.data.sampler import load_batches
from common.infer.inference import frozen_weights, open_for_inference
from data2vec.compat.checkpoint_read import CheckpointFile
from data2vec.data import checks
from data2vec.data.folder import Folder
from data2vec.data.images import Reader
from data2vec.data.sampler import Batches, micro_batches_of
from data2vec.data.shard_index import Columns
from data2vec.data.sources import scan
from data2vec.models.classifier import Classifier
from data2vec.models.encoder import encoder_attention, encoder_shapes
from data2vec.settings import Inference
from quintet_kernels import Plan


@dataclass(frozen=True)
class Extracted:
    """A model's features or logits for a folder."""

    folder: Folder  # the images that could be read
    values: Tensor  # a row for each
    unreadable: int


class FeatureExtractor:
    """A checkpoint's fused model, opened for inference."""

    def __init__(self, path: Path, settings: Inference) -> None:
        self.saved = CheckpointFile.read(path)
        self.settings = settings
        net = self.saved.net
        self.size = net.image_size(settings.size)
        tokens = 1 + math.prod(self.size) // net.patch**2
        shapes = encoder_shapes(net, encoder_attention(net, 2, tokens, dropout=0.0, backward=False))

        def load(device: torch.device, plan: Plan) -> nn.Module:
            return self.saved.model(plan, settings.teacher, settings.layer).to(device)

        opened = open_for_inference(load, settings.device, settings.precision, shapes)
        self.model = opened.model
        self.device = opened.device
        self.plan = opened.plan
        self.encoder = self.model.encoder if isinstance(self.model, Classifier) else self.model

    def scan(self, *roots: Path) -> Folder:
        folder = scan(*roots, columns=Columns(self.settings.image_column, self.settings.label_column))
        checks.require_supported(folder, self.settings.max_bad_share, FLAG)
        return folder

    def reader_for(self, *folders: Folder) -> Reader:
        """Images are read as the flags say, or else as in training. All the `folders` get one bit depth."""
        settings = self.settings
        bits = settings.image_bits or self.saved.ours("image_bits") or checks.bit_depth(folders, log.note, keep=True)
        as_fairseq = settings.fairseq_images
        if as_fairseq is None:
            as_fairseq = self.saved.ours("fairseq_images", False)
        return Reader(bits=bits, as_fairseq=as_fairseq)

    def extract(self, folder: Folder, reader: Reader, reduce: Callable[[Tensor], Tensor]) -> Extracted:
        """Encodes each image's centre crop, and applies `reduce` to the encoder's tokens [B, 1 + L, D]."""
        log.note(str(folder))
        max_share = self.settings.max_bad_share
        checks.require_readable(folder, reader, max_share, FLAG)
        load = Batches(folder, reader, self.saved.net, self.saved.views, crop=self.size).numbered
        own = [(micro_batch, False) for micro_batch in micro_batches_of(folder, self.settings.batch_size)]
        workers = min(self.settings.workers, len(own) // 8, len(os.sched_getaffinity(0)))
        batches = load_batches(load, own, workers, self.device)
        readable: list[int] = []
        values = None
        with frozen_weights():
            for batch in log.progress(batches, "Batches", len(own)):
                if not batch.items:
                    continue
                rows = reduce(self.encoder(batch.inputs["images"].to(self.device)))
                if values is None:  # the first batch shows a row's shape
                    values = torch.empty(len(folder), *rows.shape[1:])
                start = len(readable)
                values[start : start + len(rows)] = rows
                readable += batch.inputs["numbers"]
        if values is None:
            raise UserError(f"none of the images in {folder.root} can be read.")
        unreadable = len(folder) - len(readable)
        require_enough_kept(unreadable, len(folder), f"images in {folder.root}", "Each is named above", max_share)
        return Extracted(
            folder=folder.select(np.array(readable)),
            values=values[: len(readable)],
            unreadable=unreadable,
        )
