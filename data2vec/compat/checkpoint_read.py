"""Reading a checkpoint in fairseq's layout, whoever wrote it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.cli.errors import UserError
from common.cli.flags import build
from common.resume.state import State
from data2vec.compat import pt_file
from data2vec.compat.config import check_network, fairseq_keys, refuse_unimplemented
from data2vec.compat.hydra import Keys, flatten
from data2vec.compat.names import MODALITY, POSITIONS, TEACHER, TUNED, layout_of, optimizer_groups
from data2vec.models.classifier import Classifier
from data2vec.models.encoder import build_encoder
from data2vec.models.reference import NO_DROPOUT, Encoder, position_table
from data2vec.settings import IMAGE, PRETRAINING, Classifying, Network, Views
from quintet_kernels import Plan, old_torch

FORMAT = 1
LAST = "checkpoint_last.pt"
OLD_POSITIONS = (MODALITY + "positional_encoder.pos_embed", MODALITY + "positional_encoder.positions")
OLD_MASK = MODALITY + "encoder_mask"
# These change what the encoder computes, and leave no trace in its tensors.
SILENT_KEYS = ("model.layer_norm_first", IMAGE + "use_alibi_encoder")
POOLING_NUMBERS = {1: "MEAN_POOLING", 2: "CLS_TOKEN", 3: "LIN_SOFTMAX"}


def dig(tree: Any, *path: str | int, default: Any = None) -> Any:
    """`tree[a][b]...`, or `default` if that is missing or None."""
    try:
        for key in path:
            tree = tree[key]
    except (KeyError, IndexError, TypeError):
        return default
    return default if tree is None else tree


@dataclass(frozen=True)
class CheckpointFile:
    """A loaded checkpoint file."""

    path: Path
    data: Mapping[str, Any]

    @staticmethod
    def read(path: Path) -> CheckpointFile:
        """From a file, or from an output folder's last checkpoint."""
        if path.is_dir():
            nested = path / "checkpoints" / LAST
            path = nested if nested.exists() else path / LAST
        data = pt_file.read(path)
        model = data.get("model") if isinstance(data, dict) else None
        if not isinstance(model, dict) or not any(f"{MODALITY}local_encoder." in str(name) for name in model):
            raise UserError(f"{path} is not a checkpoint of data2vec 2.0 for images: it has no {MODALITY}* tensors.")
        version = dig(data, "extra_state", "quintet", "format", default=0)
        if version > FORMAT:
            raise UserError(f"{path} has format {version}, from a newer Quintet. Upgrade to read it.")
        return CheckpointFile(path, data)

    @property
    def tuned(self) -> bool:
        return "head.weight" in self.data["model"]

    @property
    def updates(self) -> int:
        return int(dig(self.data, "optimizer_history", -1, "num_updates", default=0))

    def ours(self, key: str, default: Any = None) -> Any:
        """An entry of `extra_state.quintet`, which only our own files have."""
        return dig(self.data, "extra_state", "quintet", key, default=default)

    @property
    def pretraining_cfg(self) -> dict[str, Any]:
        if self.tuned:
            return dig(self.data, "cfg", "model", "pretrained_model_args", default={})
        return dig(self.data, "cfg", default={})

    def _keys(self, cfg: Any) -> Keys:
        return flatten(cfg if isinstance(cfg, dict) else {}, str(self.path))

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        """The model's entries in one flat mapping, the teacher's included, as today's fairseq names them."""
        tensors = {str(name): tensor for name, tensor in self.data["model"].items() if name != "_ema"}
        for name, tensor in dig(self.data, "model", "_ema", default={}).items():
            tensors[TEACHER + name] = tensor
        for old_name in OLD_POSITIONS:
            tensors = {name.replace(old_name, POSITIONS): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in tensors.items() if not name.endswith(OLD_MASK)}

    @cached_property
    def net(self) -> Network:
        """The encoder's architecture. Sizes are read from the tensors, as the configs of older files differ."""
        keys = self._keys(self.pretraining_cfg)
        fixed = fairseq_keys(PRETRAINING, "fixed")
        refuse_unimplemented(keys, {key: fixed[key] for key in SILENT_KEYS})
        prefix = TUNED if self.tuned else ""

        def shape(name: str, axes: int) -> torch.Size:
            tensor = self._tensors.get(prefix + name)
            if not isinstance(tensor, Tensor) or tensor.ndim != axes:
                raise UserError(f"{self.path}: {prefix + name} is missing, or is not a tensor of {axes} axes.")
            return tensor.shape

        def count_blocks(stack: str) -> int:
            pattern = rf"{prefix}{stack}\.\d+\.norm1\.weight"
            return len([name for name in self._tensors if re.fullmatch(pattern, name)])

        width, _, patch, _ = shape(MODALITY + "local_encoder.proj.weight", 4)
        patches = shape(POSITIONS, 3)[1]
        sizes = {
            IMAGE + "input_size": math.isqrt(patches) * patch,
            IMAGE + "patch_size": patch,
            IMAGE + "prenet_depth": count_blocks(MODALITY + "context_encoder.blocks"),
            "model.embed_dim": width,
            "model.depth": count_blocks("blocks"),
        }
        fallback = {"model.num_heads": 12 if width == 768 else 16}  # no tensor shows the heads
        net = build(Network, None, sizes, keys, fallback)
        mlp_width = shape("blocks.0.mlp.fc1.weight", 2)[0]
        if net.intermediate_size != mlp_width:
            net = replace(net, mlp_ratio=(mlp_width + 0.25) / width)  # the 0.25 survives rounding down
        check_network(net, str(self.path))

        # We compute the position table and never load it, so the stored one must be the same.
        stored = self._tensors[prefix + POSITIONS][0].float()
        if stored.shape != (net.patches, width) or (stored - position_table(net.side, width)).abs().max() > 0.01:
            raise UserError(f"{self.path}: its positions are not the fixed sines and cosines, so it is not supported.")
        return net

    @cached_property
    def head(self) -> Classifying | None:
        if not self.tuned:
            return None
        keys = self._keys({"model": dig(self.data, "cfg", "model", default={})})
        pooling = keys.get("model.prediction_mode")
        if pooling in POOLING_NUMBERS:
            keys["model.prediction_mode"] = POOLING_NUMBERS[pooling]
        overrides = {
            "model.num_classes": len(self._tensors["head.weight"]),
            "model.model_path": None,
            "model.use_fc_norm": "fc_norm.weight" in self._tensors,
        }
        return build(Classifying, None, overrides, keys)

    @property
    def views(self) -> Views:
        return Views(val_crop=self.ours("val_crop"))

    def weights(self, outline: Mapping[str, Tensor], leave: tuple[str, ...] = ()) -> dict[str, Tensor]:
        """The tensors of `outline` by our names. The file may hold no others, but for those that start with `leave`."""
        theirs = {name: tensor for name, tensor in self._tensors.items() if not name.startswith(leave)}
        if "teacher.cls" in outline and "_ema" not in self.data["model"]:  # the teacher starts as the student
            theirs |= {TEACHER + name: tensor for name, tensor in theirs.items()}
        unused = (TEACHER + MODALITY + "decoder.", POSITIONS, TEACHER + POSITIONS, TUNED + POSITIONS)
        theirs = {name: tensor for name, tensor in theirs.items() if not name.startswith(unused)}
        ours = layout_of(outline, self.net, self.tuned).to_ours(theirs, self.path)
        return {name: tensor.float() for name, tensor in ours.items()}

    def encoder_weights(self) -> dict[str, Tensor]:
        net = self.net
        with old_torch.default_device("meta"):
            outline = Encoder(net, NO_DROPOUT).state_dict(prefix="encoder.")
        return self.weights(outline, leave=(TEACHER, MODALITY + "decoder.", "fc_norm.", "head."))

    def _teacher_weights(self, outline: Encoder) -> dict[str, Tensor]:
        if "_ema" not in self.data["model"] or self.tuned:
            raise UserError(f"{self.path} has no teacher: only a pretraining checkpoint does.")
        student = tuple(name for name in self._tensors if not name.startswith(TEACHER))
        return self.weights(outline.state_dict(prefix="teacher."), leave=student)

    def model(self, plan: Plan, teacher: bool = False, layer: int | None = None) -> nn.Module:
        """The classifier, or else the student's or the `teacher`'s encoder, in eval mode.

        With `layer`, it is always an encoder, and ends after that many blocks.
        """
        if layer is not None and not 1 <= layer <= self.net.blocks:
            raise UserError(f"layer {layer} was asked for, but those of {self.path} are 1 to {self.net.blocks}.")
        with torch.random.fork_rng([]):  # the random initialisation must not move the caller's rng
            encoder = build_encoder(self.net, NO_DROPOUT, plan)
            if self.head and layer is None and not teacher:
                classifier = Classifier(encoder, replace(self.head, frozen=False))
                classifier.load_state_dict(self.weights(classifier.state_dict()))
                return classifier.eval()
        weights = self._teacher_weights(encoder) if teacher else self.encoder_weights()
        encoder.load_state_dict({name.partition(".")[2]: tensor for name, tensor in weights.items()})
        return encoder.keep_blocks(layer).eval()

    def read_adam(self, trained: Mapping[str, Tensor], state: State) -> None:
        """Fills in Adam's moments, if the file has any."""
        optimizer = self.data.get("last_optimizer_state")
        if not optimizer:
            return
        # Each of fairseq's groups numbers its tensors from 0. Join them into one numbering.
        order: list[str] = []
        entries: dict[int, Any] = {}
        layout = layout_of(trained, self.net, self.tuned)
        for title, group in optimizer_groups(trained, self.net, self.head).items():
            group_state = dig(optimizer, title, "state")
            if not isinstance(group_state, dict):
                raise UserError(f"{self.path} lacks the optimizer group {title}. Set checkpoint.reset_optimizer=true.")
            for index, entry in group_state.items():
                entries[len(order) + int(index)] = entry
            for name in group:
                order.extend(layout.pieces[name])
        layout.adam_to_ours({"state": entries}, order, state, f"{self.path}'s optimizer")

    def position(self, images: int) -> int:
        """Our place in the data, from fairseq's epoch and its count of micro-batches a rank."""
        if self.ours("images") == images:
            return self.ours("position")
        batch_size = dig(self.data, "cfg", "dataset", "batch_size", default=1)
        ranks = dig(self.data, "cfg", "distributed_training", "distributed_world_size", default=1)
        iterator = dig(self.data, "extra_state", "train_iterator")
        epochs_done = dig(iterator, "epoch", default=1) - 1
        iterations = dig(iterator, "iterations_in_epoch", default=0)
        return epochs_done * images + min(images, iterations * batch_size * ranks)
