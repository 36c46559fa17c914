"""fairseq's names for our tensors, its order of them, and its optimizer groups."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

from torch import Tensor

from common.models.layout import Layout
from data2vec.models.classifier import block_of, lr_scale
from data2vec.settings import Classifying, Network

MODALITY = "modality_encoders.IMAGE."
POSITIONS = MODALITY + "fixed_positional_encoder.positions"
TEACHER = "_ema."
TUNED = "model."  # a fine-tuned model holds the pretrained one under this name
IN_BLOCK = {"qkv": "attn.qkv", "proj": "attn.proj", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


def _translate(name: str, net: Network) -> tuple[int, str]:
    """A tensor's place in fairseq's state dict, as a sort key, and its name there without a prefix."""
    _, *parts = name.split(".")
    module = parts[0]
    kind = parts[-1]  # weight or bias
    if module == "cls":
        return 0, MODALITY + "extra_tokens"
    if module == "patches":
        return 0, f"{MODALITY}local_encoder.proj.{kind}"
    if module == "norm":
        return 2, f"{MODALITY}context_encoder.norm.{kind}"
    if module == "convs":
        return 3, f"{MODALITY}decoder.blocks.{parts[1]}.0.{kind}"
    if module == "proj":
        return 3, f"{MODALITY}decoder.proj.{kind}"
    if module == "blocks":
        number = int(parts[1])
        layer = IN_BLOCK.get(parts[2], parts[2])
        if number < net.prenet_depth:
            return 1, f"{MODALITY}context_encoder.blocks.{number}.{layer}.{kind}"
        return 4, f"blocks.{number - net.prenet_depth}.{layer}.{kind}"
    return 5, name


def layout_of(tensors: Mapping[str, Tensor], net: Network, tuned: bool) -> Layout:
    """In fairseq's order. The teacher's names start with `_ema.`: a file nests them under that key."""
    pieces = {}
    for name in sorted(tensors, key=lambda name: _translate(name, net)[0]):
        prefix = ""
        if name.startswith("teacher."):
            prefix = TEACHER
        elif tuned and name.startswith("encoder."):
            prefix = TUNED
        _, their_name = _translate(name, net)
        pieces[name] = {prefix + their_name: tuple(tensors[name].shape)}
    return Layout(pieces)


def is_undecayed(name: str, tensor: Tensor, head: Classifying | None) -> bool:
    """Whether a tensor is free of weight decay. Biases and norms are.

    Under layer-wise lr decay, those inside the blocks are free only with `no_decay_blocks`, as in fairseq.
    """
    if tensor.ndim != 1:
        return False
    if head and head.layer_decay not in (0, 1) and block_of(name) is not None:
        return head.no_decay_blocks
    return True


def _group_name(overrides: Mapping[str, float]) -> str:
    text = json.dumps({"group_name": "default", "optimizer": overrides}, sort_keys=True)
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def optimizer_groups(trained: Mapping[str, Tensor], net: Network, head: Classifying | None) -> dict[str, list[str]]:
    """The parameter groups by fairseq's names: the MD5 of the settings that a group overrides, or else `default`."""
    groups: dict[str, list[str]] = {}
    for name in layout_of(trained, net, tuned=head is not None).pieces:
        scale = lr_scale(name, net, head) if head else 1.0
        undecayed = is_undecayed(name, trained[name], head)
        overrides: dict[str, float] = {}
        if undecayed:
            overrides["weight_decay_scale"] = 0
        if scale != 1:
            overrides["lr_scale"] = scale
        in_tuned_encoder = head is not None and name.startswith("encoder.")  # hashed even without an override
        group_name = _group_name(overrides) if overrides or in_tuned_encoder else "default"
        group = groups.setdefault(group_name, [])
        group.append(name)
    return groups
