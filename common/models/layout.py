"""Converts state dicts between our tensor names and an original trainer's, for weights and for Adam's state.

We stack some matrices that an original keeps apart (q, k and v; gate and up), so converting also splits and joins rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.io.tensors import check_shapes
from common.models.config import DecoderConfig
from common.resume.state import State
from common.train.optim import AdamW


@dataclass(frozen=True)
class Layout:
    """For each of our tensors, the original's tensors that are its rows, in order, with their shapes."""

    pieces: Mapping[str, Mapping[str, tuple[int, ...]]]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the original's tensors."""
        shapes: dict[str, tuple[int, ...]] = {}
        for parts in self.pieces.values():
            shapes.update(parts)
        return shapes

    def to_theirs(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Our tensors under the original's names, as views and not copies."""
        theirs: dict[str, Tensor] = {}
        for name, parts in self.pieces.items():
            if name in ours:
                rows = [shape[0] for shape in parts.values()]
                theirs.update(zip(parts, ours[name].split(rows)))
        return theirs

    def to_ours(self, theirs: Mapping[str, Any], source: object) -> dict[str, Tensor]:
        """The original's tensors under our names. A missing, extra or misshapen one is an error that names `source`."""
        check_shapes(theirs, self.shapes, source)
        ours = {}
        for name, parts in self.pieces.items():
            tensors = [theirs[part] for part in parts]
            ours[name] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        return ours

    def adam_to_theirs(self, state: State, groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]) -> dict[str, Any]:
        """torch's optimizer state dict. Each group is the original's names in its order, and the group's settings."""
        exp_avg = self.to_theirs(state.exp_avg)
        exp_avg_sq = self.to_theirs(state.exp_avg_sq)
        # torch numbers the parameters through all groups.
        order = [name for names, _ in groups for name in names]
        indices = {name: index for index, name in enumerate(order)}

        entries = {}
        for name, index in indices.items():
            if name in exp_avg:
                entries[index] = {
                    "step": torch.tensor(float(state.updates)),
                    "exp_avg": exp_avg[name],
                    "exp_avg_sq": exp_avg_sq[name],
                }

        defaults = {
            "amsgrad": False,
            "maximize": False,
            "foreach": None,
            "capturable": False,
            "differentiable": False,
            "fused": None,
        }
        param_groups = []
        for names, settings in groups:
            param_groups.append({**defaults, **settings, "params": [indices[name] for name in names]})
        return {"state": entries, "param_groups": param_groups}

    def optimizer_files(
        self, state: State, adamw: AdamW, groups: Sequence[Sequence[str]], peak_lr: float, weight_decay: float
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dicts of torch's AdamW and LambdaLR. `groups` are the original's names with decay, and without."""
        lr = adamw.lr_schedule(state.step)  # the next step's
        shared = {
            "lr": lr,
            "initial_lr": peak_lr,
            "betas": adamw.betas,
            "eps": adamw.eps,
            "decoupled_weight_decay": True,
        }
        settings = [{**shared, "weight_decay": weight_decay}, {**shared, "weight_decay": 0.0}]
        scheduler = {
            "base_lrs": [peak_lr] * len(groups),
            "last_epoch": state.step,
            "_step_count": state.step + 1,
            "_get_lr_called_within_step": False,
            "_last_lr": [lr] * len(groups),
            "lr_lambdas": [None] * len(groups),
        }
        return self.adam_to_theirs(state, list(zip(groups, settings))), scheduler

    def adam_to_ours(self, saved: Any, order: Sequence[str], state: State, source: object) -> None:
        """Fills `state` from torch's optimizer state dict, whose indices count the names in `order`."""
        try:
            entries = {order[index]: entry for index, entry in saved["state"].items()}
            exp_avg = {name: entry["exp_avg"] for name, entry in entries.items()}
            exp_avg_sq = {name: entry["exp_avg_sq"] for name, entry in entries.items()}
            state.updates = max((int(entry["step"]) for entry in entries.values()), default=0)
            lrs = [float(group["lr"]) for group in saved.get("param_groups", ()) if "lr" in group]
            state.next_lr = max(lrs, default=None)
        except (KeyError, IndexError, TypeError, AttributeError):
            raise UserError(f"{source} is not the Adam state of this model's {len(order)} tensors.") from None
        if entries:
            state.exp_avg = self.to_ours(exp_avg, source)
            state.exp_avg_sq = self.to_ours(exp_avg_sq, source)


def decoder_layout(config: DecoderConfig, names: Mapping[str, Sequence[str]]) -> Layout:
    """The layout of a decoder, from the original's names for our modules.

    The keys are embedding, norm, head, attn_norm, qkv, q_norm, k_norm, out, ffn_norm, gate_up and down. In a name, {n}
    is the layer and {kind} is `weight` or `bias`. qkv may have three names, and gate_up two.
    """
    from common.models.reference import Decoder  # here, because it needs a newer torch than `Layout` does

    with torch.device("meta"):
        tensors = Decoder(config).state_dict()
    stacked_sizes = {"qkv": config.qkv_sizes, "gate_up": (config.intermediate_size,) * 2}
    pieces = {}
    for name, tensor in tensors.items():
        *parents, module, kind = name.split(".")
        layer = parents[1] if parents else ""
        patterns = names[module]
        if isinstance(patterns, str):
            patterns = [patterns]
            row_counts: Sequence[int] = [len(tensor)]
        else:
            row_counts = stacked_sizes[module]
        shapes = {}
        for pattern, rows in zip(patterns, row_counts):
            shapes[pattern.format(n=layer, kind=kind)] = (rows, *tensor.shape[1:])
        pieces[name] = shapes
    return Layout(pieces)
