"""Between our tensors and an original's: renaming, splitting and joining by rows, and Adam's numbered state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.decoder import DecoderConfig, LanguageModel
from common.errors import UserError
from common.state import State
from common.tensors import check_shapes


@dataclass(frozen=True)
class Layout:
    """For each of our tensors, the original's tensors that are its rows, in order, with their shapes."""

    pieces: Mapping[str, Mapping[str, tuple[int, ...]]]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for parts in self.pieces.values() for name, shape in parts.items()}

    def to_theirs(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Views, not copies."""
        theirs: dict[str, Tensor] = {}
        for name, parts in self.pieces.items():
            if name in ours:
                theirs.update(zip(parts, ours[name].split([shape[0] for shape in parts.values()])))
        return theirs

    def to_ours(self, theirs: Mapping[str, Any], source: object) -> dict[str, Tensor]:
        """Raises, naming `source`, unless `theirs` is exactly the layout's tensors."""
        check_shapes(theirs, self.shapes, source)
        joined = {name: [theirs[part] for part in parts] for name, parts in self.pieces.items()}
        return {name: parts[0] if len(parts) == 1 else torch.cat(parts) for name, parts in joined.items()}

    def adam_to_theirs(self, state: State, groups: Sequence[tuple[Sequence[str], Mapping[str, Any]]]) -> dict[str, Any]:
        """torch's optimiser state dict. Each group is the original's names in its order, and the group's settings."""
        exp_avg, exp_avg_sq = self.to_theirs(state.exp_avg), self.to_theirs(state.exp_avg_sq)
        index = {name: i for i, name in enumerate(name for names, _ in groups for name in names)}
        flags = {"amsgrad": False, "maximize": False, "foreach": None, "capturable": False, "differentiable": False}
        return {
            "state": {
                i: {
                    "step": torch.tensor(float(state.updates)),
                    "exp_avg": exp_avg[name],
                    "exp_avg_sq": exp_avg_sq[name],
                }
                for name, i in index.items()
                if name in exp_avg
            },
            "param_groups": [
                {**flags, "fused": None, **settings, "params": [index[name] for name in names]}
                for names, settings in groups
            ],
        }

    def adam_to_ours(self, saved: Any, order: Sequence[str], state: State, source: object) -> None:
        """Fills `state` from torch's optimiser state dict, whose indices count the names in `order`."""
        try:
            entries = {order[i]: entry for i, entry in saved["state"].items()}
            moments = [{name: entry[kind] for name, entry in entries.items()} for kind in ("exp_avg", "exp_avg_sq")]
            state.updates = max((int(entry["step"]) for entry in entries.values()), default=0)
        except (KeyError, IndexError, TypeError, AttributeError):
            raise UserError(f"{source} is not the Adam state of this model's {len(order)} tensors.") from None
        if entries:
            state.exp_avg, state.exp_avg_sq = (self.to_ours(part, source) for part in moments)


def decoder_layout(config: DecoderConfig, names: Mapping[str, Sequence[str]]) -> Layout:
    """The layout of a `LanguageModel`, from the original's names for our modules.

    The keys are embedding, norm, head, attn_norm, qkv, q_norm, k_norm, out, ffn_norm, gate_up and down. In a name, {n}
    is the layer and {kind} is `weight` or `bias`. qkv may have three names, and gate_up two.
    """
    with torch.device("meta"):
        tensors = LanguageModel(config).state_dict()
    rows = {"qkv": config.qkv_rows, "gate_up": (config.hidden, config.hidden)}
    pieces = {}
    for name, tensor in tensors.items():
        *path, module, kind = name.split(".")
        given = names[module]
        parts = [(given, len(tensor))] if isinstance(given, str) else zip(given, rows[module])
        layer = path[1] if path else ""
        pieces[name] = {part.format(n=layer, kind=kind): (size, *tensor.shape[1:]) for part, size in parts}
    return Layout(pieces)


def lambda_scheduler(step: int, peak: float, rate: float, groups: int = 2) -> dict[str, Any]:
    """The state dict of torch's LambdaLR after `step` steps, about to apply `rate`."""
    counts = {"last_epoch": step, "_step_count": step + 1, "_get_lr_called_within_step": False}
    return {"base_lrs": [peak] * groups, **counts, "_last_lr": [rate] * groups, "lr_lambdas": [None] * groups}
