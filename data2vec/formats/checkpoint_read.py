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
from common.formats.resume_state import State
from data2vec.formats import pt_file
from data2vec.formats.config import check_network, fairseq_keys, refuse_unimplemented
from data2vec.formats.hydra import Keys, flatten
from data2vec.formats.names import MODALITY, POSITIONS, TEACHER, TUNED, layout_of, optimizer_groups
from data2vec.models.classifier import Classifier
from data2vec.models.encoder import NO_DROPOUT, Encoder, position_table
from data2vec.settings import IMAGE, PRETRAINING, Classifying, Network, Views
from quintet_kernels import Plan

FORMAT = 1
LAST = "checkpoint_last.pt"
OLD_POSITIONS = (MODALITY + "positional_encoder.pos_embed", MODALITY + "positional_encoder.positions")
OLD_MASK = MODALITY + "encoder_mask"
# These change what the encoder computes, and leave no trace in its tensors.
SILENT_KEYS = ("model.layer_norm_first", IMAGE + "use_alibi_encoder")
POOLING_NUMBERS = {1: "MEAN_POOLING", 2: "CLS_TOKEN", 3: "LIN_SOFTMAX"}


def dig(tree: Any, *path: str | int, default: Any = None) -> Any:
    try:
        for key in path:
            tree = tree[key]
    except (KeyError, IndexError, TypeError):
        return default
    return default if tree is None else tree


@dataclass(frozen=True)
class Saved:
    path: Path
    data: Mapping[str, Any]

    @staticmethod
    def read(path: Path) -> Saved:
        """From a file, or from an output folder's last checkpoint."""
        if path.is_dir():
            path = path / "checkpoints" / LAST if (path / "checkpoints" / LAST).exists() else path / LAST
        data = pt_file.read(path)
        model = data.get("model") if isinstance(data, dict) else None
        if not isinstance(model, dict) or not any(f"{MODALITY}local_encoder." in str(name) for name in model):
            raise UserError(f"{path} is not a checkpoint of data2vec 2.0 for images: it has no {MODALITY}* tensors.")
        if (version := dig(data, "extra_state", "quintet", "format", default=0)) > FORMAT:
            raise UserError(f"{path} has format {version}, from a newer Quintet. Upgrade to read it.")
        return Saved(path, data)

    @property
    def tuned(self) -> bool:
        return "head.weight" in self.data["model"]

    @property
    def updates(self) -> int:
        return int(dig(self.data, "optimizer_history", -1, "num_updates", default=0))

    def ours(self, key: str, default: Any = None) -> Any:
        """What only our own files hold."""
        return dig(self.data, "extra_state", "quintet", key, default=default)

    @property
    def pretraining_cfg(self) -> dict[str, Any]:
        return dig(self.data, "cfg", *(("model", "pretrained_model_args") if self.tuned else ()), default={})

    def _keys(self, cfg: Any) -> Keys:
        return flatten(cfg if isinstance(cfg, dict) else {}, str(self.path))

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        """The model's entries in one flat mapping, the teacher's included, as today's fairseq names them."""
        found = {str(name): x for name, x in self.data["model"].items() if name != "_ema"}
        found |= {TEACHER + name: x for name, x in dig(self.data, "model", "_ema", default={}).items()}
        for old in OLD_POSITIONS:
            found = {name.replace(old, POSITIONS): x for name, x in found.items()}
        return {name: x for name, x in found.items() if not name.endswith(OLD_MASK)}

    @cached_property
    def net(self) -> Network:
        """Sizes are read from the tensors, as the configs of older files differ."""
        keys, prefix = self._keys(self.pretraining_cfg), TUNED * self.tuned
        refuse_unimplemented(keys, {key: fairseq_keys(PRETRAINING, "fixed")[key] for key in SILENT_KEYS})

        def shape(name: str, axes: int) -> torch.Size:
            if not isinstance(x := self._tensors.get(prefix + name), Tensor) or x.ndim != axes:
                raise UserError(f"{self.path}: {prefix + name} is missing, or is not a tensor of {axes} axes.")
            return x.shape

        def count(blocks: str) -> int:
            return sum(bool(re.fullmatch(rf"{prefix}{blocks}\.\d+\.norm1\.weight", name)) for name in self._tensors)

        width, _, patch, _ = shape(MODALITY + "local_encoder.proj.weight", 4)
        sizes = {
            IMAGE + "input_size": math.isqrt(shape(POSITIONS, 3)[1]) * patch,
            IMAGE + "patch_size": patch,
            IMAGE + "prenet_depth": count(MODALITY + "context_encoder.blocks"),
            "model.embed_dim": width,
            "model.depth": count("blocks"),
        }
        net = build(Network, None, sizes, keys, {"model.num_heads": 12 if width == 768 else 16})
        if net.hidden != (hidden := shape("blocks.0.mlp.fc1.weight", 2)[0]):
            net = replace(net, mlp_ratio=(hidden + 0.25) / width)
        check_network(net, str(self.path))
        stored = self._tensors[prefix + POSITIONS][0].float()
        if stored.shape != (net.patches, width) or (stored - position_table(net.side, width)).abs().max() > 0.01:
            raise UserError(f"{self.path}: its positions are not the fixed sines and cosines, so it is not supported.")
        return net

    @cached_property
    def head(self) -> Classifying | None:
        if not self.tuned:
            return None
        keys = self._keys({"model": dig(self.data, "cfg", "model", default={})})
        if (pooling := keys.get("model.prediction_mode")) in POOLING_NUMBERS:
            keys["model.prediction_mode"] = POOLING_NUMBERS[pooling]
        facts = {"model.num_classes": len(self._tensors["head.weight"]), "model.model_path": None}
        return build(Classifying, None, {**facts, "model.use_fc_norm": "fc_norm.weight" in self._tensors}, keys)

    @property
    def views(self) -> Views:
        return Views(val_crop=self.ours("val_crop"))

    def weights(self, outline: Mapping[str, Tensor], leave: tuple[str, ...] = ()) -> dict[str, Tensor]:
        """The tensors of `outline` by our names. The file may hold no others, but for those that start with `leave`."""
        found = {name: x for name, x in self._tensors.items() if not name.startswith(leave)}
        if "teacher.cls" in outline and "_ema" not in self.data["model"]:
            found |= {TEACHER + name: x for name, x in found.items()}
        unused = (TEACHER + MODALITY + "decoder.", POSITIONS, TEACHER + POSITIONS, TUNED + POSITIONS)
        found = {name: x for name, x in found.items() if not name.startswith(unused)}
        ours = layout_of(outline, self.net, self.tuned).to_ours(found, self.path)
        return {name: x.float() for name, x in ours.items()}

    def encoder_weights(self) -> dict[str, Tensor]:
        net = self.net
        with torch.device("meta"):
            outline = Encoder(net, NO_DROPOUT, Plan()).state_dict(prefix="encoder.")
        return self.weights(outline, (TEACHER, MODALITY + "decoder.", "fc_norm.", "head."))

    def model(self, plan: Plan | None = None) -> nn.Module:
        """The classifier, or else the student's encoder, in eval mode."""
        with torch.random.fork_rng([]):
            if self.head:
                model: nn.Module = Classifier(self.net, NO_DROPOUT, replace(self.head, frozen=False), plan or Plan())
                model.load_state_dict(self.weights(model.state_dict()))
            else:
                model = Encoder(self.net, NO_DROPOUT, plan or Plan())
                model.load_state_dict({name.removeprefix("encoder."): x for name, x in self.encoder_weights().items()})
        return model.eval()

    def read_adam(self, trained: Mapping[str, Tensor], state: State) -> None:
        """Fills in the moments, if the file has any."""
        if not (saved := self.data.get("last_optimizer_state")):
            return
        order: list[str] = []
        entries: dict[int, Any] = {}
        layout = layout_of(trained, self.net, self.tuned)
        for title, group in optimizer_groups(trained, self.net, self.head).items():
            if not isinstance(own := dig(saved, title, "state"), dict):
                raise UserError(f"{self.path} lacks the optimiser group {title}. Set checkpoint.reset_optimizer=true.")
            entries |= {len(order) + int(index): entry for index, entry in own.items()}
            order += [theirs for name in group.names for theirs in layout.pieces[name]]
        layout.adam_to_ours({"state": entries}, order, state, f"{self.path}'s optimiser")

    def position(self, images: int) -> int:
        """Our place in the data, from fairseq's epoch and its count of micro-batches a rank."""
        if self.ours("images") == images:
            return self.ours("position")
        iterator, cfg = dig(self.data, "extra_state", "train_iterator"), self.data.get("cfg")
        each = dig(cfg, "dataset", "batch_size", default=1)
        each *= dig(cfg, "distributed_training", "distributed_world_size", default=1)
        done = min(images, dig(iterator, "iterations_in_epoch", default=0) * each)
        return (dig(iterator, "epoch", default=1) - 1) * images + done
