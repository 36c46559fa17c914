"""fairseq's names for our tensors, its order of them, and its optimiser groups."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from common.layout import Layout
from data2vec.classifier import block_of, rate_scale
from data2vec.settings import Classifying, Network

MODALITY = "modality_encoders.IMAGE."
POSITIONS = MODALITY + "fixed_positional_encoder.positions"
TEACHER, TUNED = "_ema.", "model."
IN_BLOCK = {"qkv": "attn.qkv", "proj": "attn.proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


def _translate(name: str, net: Network) -> tuple[int, str]:
    """A tensor's section of fairseq's state dict, and its name there without a prefix."""
    match name.split(".")[1:]:
        case ["cls"]:
            return 0, MODALITY + "extra_tokens"
        case ["patches", kind]:
            return 0, f"{MODALITY}local_encoder.proj.{kind}"
        case ["blocks", number, layer, kind] if int(number) < net.prenet_depth:
            return 1, f"{MODALITY}context_encoder.blocks.{number}.{IN_BLOCK.get(layer, layer)}.{kind}"
        case ["norm", kind]:
            return 2, f"{MODALITY}context_encoder.norm.{kind}"
        case ["convs", number, kind]:
            return 3, f"{MODALITY}decoder.blocks.{number}.0.{kind}"
        case ["proj", kind]:
            return 3, f"{MODALITY}decoder.proj.{kind}"
        case ["blocks", number, layer, kind]:
            return 4, f"blocks.{int(number) - net.prenet_depth}.{IN_BLOCK.get(layer, layer)}.{kind}"
    return 5, name


def layout_of(tensors: Mapping[str, Tensor], net: Network, tuned: bool) -> Layout:
    """In fairseq's order. The teacher's names start with `_ema.`: a file nests them under that key."""
    pieces = {}
    for name in sorted(tensors, key=lambda name: _translate(name, net)[0]):
        prefix = TEACHER if name.startswith("teacher.") else TUNED * (tuned and name.startswith("encoder."))
        pieces[name] = {prefix + _translate(name, net)[1]: tuple(tensors[name].shape)}
    return Layout(pieces)


class Group(NamedTuple):
    scale: float  # of the peak rate
    undecayed: bool
    names: list[str]  # ours


def is_undecayed(name: str, tensor: Tensor, head: Classifying | None) -> bool:
    unmarked = head and head.layer_decay not in (0, 1) and not head.no_decay_blocks and block_of(name) is not None
    return tensor.ndim == 1 and not unmarked


def optimizer_groups(trained: Mapping[str, Tensor], net: Network, head: Classifying | None) -> dict[str, Group]:
    """fairseq names a group by the MD5 of what its tensors override; one that overrides nothing is `default`."""
    groups: dict[str, Group] = {}
    for name in layout_of(trained, net, head is not None).pieces:
        scale, undecayed = rate_scale(name, net, head) if head else 1.0, is_undecayed(name, trained[name], head)
        marks = {**({"weight_decay_scale": 0} if undecayed else {}), **({"lr_scale": scale} if scale != 1 else {})}
        text = json.dumps({"group_name": "default", "optimizer": marks}, sort_keys=True)
        hashed = marks or (head and name.startswith("encoder."))
        title = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest() if hashed else "default"
        groups.setdefault(title, Group(scale, undecayed, [])).names.append(name)
    return groups
