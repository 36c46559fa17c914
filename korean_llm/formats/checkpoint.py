"""The original's checkpoint folders, read and written."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from common.cli.errors import UserError
from common.cli.yaml_file import read_yaml
from common.formats import checkpoint_list
from common.formats.names import Layout, lambda_scheduler
from common.formats.resume_state import State
from common.io.files import atomic
from common.io.tensors import Damaged, load_pt, unwrapped
from common.models import hf
from common.models.decoder import DecoderConfig
from korean_llm import settings
from korean_llm.formats import names as layouts
from korean_llm.settings import Model, Train

BEST = "checkpoint-best"
BETAS, EPS = (0.9, 0.95), 1e-8
_rebuild_array = np.zeros(1).__reduce__()[0]
# train_state.pt holds NumPy's generator state, under the module name of NumPy 1 or 2.
NUMPY_STATE = [np.ndarray, np.dtype, np.dtypes.UInt32DType] + [
    (_rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")
]


def name_of(step: int) -> str:
    return f"checkpoint-{step:07}"


def numbered(folder: Path) -> dict[Path, int]:
    """The checkpoints under exactly our names, oldest first. Users' copies have other names."""
    return checkpoint_list.numbered_paths(folder, r"checkpoint-(\d{7,})")


def found(folder: Path) -> dict[Path, int]:
    try:
        return {**numbered(folder), folder / BEST: _progress(folder / BEST)["step"]}
    except Damaged:
        return numbered(folder)


def _progress(path: Path) -> dict[str, Any]:
    progress = load_pt(path / "train_state.pt", NUMPY_STATE)
    if not isinstance(progress, dict) or not isinstance(progress.get("step"), int):
        raise Damaged(f"{path / 'train_state.pt'} holds no step.")
    return progress


def _tensors(path: Path) -> tuple[Model, dict[str, Tensor], Layout]:
    if not (path / "config.yaml").is_file():
        raise Damaged(f"{path} is not a checkpoint folder: it has no config.yaml.")
    model, theirs = settings.read_model(read_yaml(path / "config.yaml")), unwrapped(load_pt(path / "model.pt"), path)
    theirs = {name: x for name, x in theirs.items() if not name.endswith("_extra_state") and name != "lm_head.weight"}
    return model, theirs, layouts.layout(model, layouts.is_te(theirs), "layers.0.attn.q_proj.weight" in theirs)


def has_te_layout(path: Path) -> bool:
    return layouts.is_te(_tensors(path)[1])


def read_model(path: Path) -> tuple[DecoderConfig, dict[str, Tensor], int]:
    """Config, weights and context length of a checkpoint, a run's newest checkpoint, or a Llama folder."""
    if (path / "config.json").is_file():
        config, raw = hf.read_config(path)
        return config, hf.read_weights(path, config), raw.get("max_position_embeddings", 2048)
    if path.name == "model.pt":
        path = path.parent
    path = checkpoint_list.newest(numbered(path)) or path
    model, theirs, layout = _tensors(path)
    config = layouts.decoder_config(model, layouts.is_te(theirs))
    return config, layout.to_ours(theirs, path / "model.pt"), model.max_seq_len


def read(path: Path, wanted: Model) -> State:
    """A checkpoint to resume. The original's have no data position: theirs follows from the step."""
    model, theirs, layout = _tensors(path)
    changes = [
        f"{key} is {x} there and {wanted.shape[key]} here" for key, x in model.shape.items() if x != wanted.shape[key]
    ]
    if changes:
        raise UserError(f"{path} holds another model than --config describes: {'; '.join(changes)}.")
    progress = _progress(path)
    ours = progress.get("quintet", {})
    state = State(layout.to_ours(theirs, path / "model.pt"), step=progress["step"], position=ours.get("position"))
    state.notes = ours.get("notes", {})
    order = [name for group in layouts.optimizer_groups(layout) for name in group]
    layout.adam_to_ours(load_pt(path / "optimizer.pt"), order, state, path / "optimizer.pt")
    return state


def write(path: Path, state: State, model: Model, train: Train, next_rate: float) -> None:
    """A folder that the original loads. There `use_fp8` selects TransformerEngine's layout, so it records only that."""
    te = state.notes["te"]
    layout = layouts.layout(model, te)
    weights = layout.to_theirs(state.weights)
    weights["lm_head.weight"] = weights["embedding.weight"]
    for layer in range(model.n_layers if te else 0):  # empty is TransformerEngine's "no FP8 state"
        weights |= {
            f"layers.{layer}.{name}._extra_state": torch.empty(0, dtype=torch.uint8) for name in layouts.TE_MODULES
        }
    adam = {"lr": next_rate, "initial_lr": train.lr, "betas": BETAS, "eps": EPS, "decoupled_weight_decay": True}
    groups = [
        (names, {**adam, "weight_decay": decay})
        for names, decay in zip(layouts.optimizer_groups(layout), (train.weight_decay, 0.0))
    ]
    progress = {
        "step": state.step,
        "loss": state.notes["loss"],
        "quintet": {"position": state.position, "notes": state.notes},
    }
    with atomic(path, folder=True) as aside:
        torch.save(weights, aside / "model.pt")
        torch.save(layout.adam_to_theirs(state, groups), aside / "optimizer.pt")
        torch.save(lambda_scheduler(state.step, train.lr, next_rate), aside / "scheduler.pt")
        torch.save(progress, aside / "train_state.pt")
        (aside / "config.yaml").write_text(yaml.safe_dump(asdict(replace(model, use_fp8=te)), sort_keys=False))


def prune(folder: Path, keep: int, spare: Path | None) -> None:
    """Deletes the oldest numbered checkpoints, but never the one that the user resumed from."""
    checkpoint_list.prune(numbered(folder), keep=keep, spare=[spare])
