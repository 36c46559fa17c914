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
from common.io.tensors import Damaged, is_copy, load_pt, unwrapped
from common.models import hf
from common.models.decoder import DecoderConfig
from korean_llm import settings
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.tokenizer import read_vocabulary, tokenizer_in
from korean_llm.formats import names
from korean_llm.settings import Model, Train

BEST = "checkpoint-best"
BETAS = (0.9, 0.95)
EPS = 1e-8
_rebuild_array = np.zeros(1).__reduce__()[0]
# train_state.pt holds NumPy's generator state, under the module name of NumPy 1 or 2.
NUMPY_STATE = [
    np.ndarray,
    np.dtype,
    np.dtypes.UInt32DType,
    (_rebuild_array, "numpy.core.multiarray._reconstruct"),
    (_rebuild_array, "numpy._core.multiarray._reconstruct"),
]


def name_of(step: int) -> str:
    return f"checkpoint-{step:07}"


def numbered(folder: Path) -> dict[Path, int]:
    """The checkpoints under exactly our names, oldest first. Users' copies have other names."""
    return checkpoint_list.numbered_paths(folder, r"checkpoint-(\d{7,})")


def found(folder: Path) -> dict[Path, int]:
    """The numbered checkpoints and the best one, with their steps."""
    try:
        return {**numbered(folder), folder / BEST: _read_train_state(folder / BEST)["step"]}
    except Damaged:
        return numbered(folder)


def _read_train_state(path: Path) -> dict[str, Any]:
    train_state = load_pt(path / "train_state.pt", NUMPY_STATE)
    if not isinstance(train_state, dict) or not isinstance(train_state.get("step"), int):
        raise Damaged(f"{path / 'train_state.pt'} holds no step.")
    return train_state


def _tensors(path: Path) -> tuple[Model, dict[str, Tensor], Layout]:
    """A checkpoint's model config, its weights under the original's names, and the mapping to our names."""
    if not (path / "config.yaml").is_file():
        raise Damaged(f"{path} is not a checkpoint folder: it has no config.yaml.")
    model = settings.read_model(read_yaml(path / "config.yaml"))
    theirs = {}
    for name, tensor in unwrapped(load_pt(path / "model.pt"), path).items():
        if not name.endswith("_extra_state"):  # TransformerEngine's FP8 state
            theirs[name] = tensor
    head = theirs.pop("lm_head.weight", None)
    if head is not None and not is_copy(head, theirs.get("embedding.weight", head)):
        raise UserError(f"{path / 'model.pt'}: lm_head.weight differs from embedding.weight, but this model ties them.")
    layout = names.layout(model, te=names.is_te(theirs), separate_qkv="layers.0.attn.q_proj.weight" in theirs)
    return model, theirs, layout


def has_te_layout(path: Path) -> bool:
    """Whether a checkpoint's weights have the names of TransformerEngine's modules."""
    _, theirs, _ = _tensors(path)
    return names.is_te(theirs)


def locate(path: Path) -> Path:
    """The checkpoint folder that a user means: itself, that of a model.pt, or a run's newest."""
    if path.name == "model.pt":
        return path.parent
    return checkpoint_list.newest(numbered(path)) or path


def progress(path: Path) -> State:
    """A checkpoint's step, data position and notes, without its tensors. The original's have only the step."""
    train_state = _read_train_state(path)
    ours = train_state.get("quintet", {})
    return State(weights={}, step=train_state["step"], position=ours.get("position"), notes=ours.get("notes", {}))


def tokenizer_of(path: Path) -> Fingerprint:
    """The tokenizer that the model at `path` was trained with, as far as that is recorded."""
    if (path / "config.json").is_file():
        own_file = tokenizer_in(path)
        return Fingerprint.of_tokenizer(read_vocabulary(own_file)) if own_file else Fingerprint(path)
    path = locate(path)
    if not (path / "train_state.pt").is_file():
        return Fingerprint(path)
    return Fingerprint.of_record(progress(path).notes, path)


def read_model(path: Path) -> tuple[DecoderConfig, dict[str, Tensor], int]:
    """Config, weights and context length of a checkpoint, a run's newest checkpoint, or a Llama folder."""
    if (path / "config.json").is_file():
        config, raw = hf.read_config(path)
        return config, hf.read_weights(path, config), raw.get("max_position_embeddings", 2048)
    path = locate(path)
    model, theirs, layout = _tensors(path)
    config = names.decoder_config(model, names.is_te(theirs))
    return config, layout.to_ours(theirs, path / "model.pt"), model.max_seq_len


def read(path: Path, wanted: Model) -> State:
    """A checkpoint to resume. The original's have no data position: theirs follows from the step."""
    model, theirs, layout = _tensors(path)
    changes = []
    for key, value in model.shape.items():
        if value != wanted.shape[key]:
            changes.append(f"{key} is {value} there and {wanted.shape[key]} here")
    if changes:
        raise UserError(f"{path} holds another model than --config describes: {'; '.join(changes)}.")
    state = progress(path)
    state.weights = layout.to_ours(theirs, path / "model.pt")
    order = [name for group in names.optimizer_groups(layout) for name in group]
    layout.adam_to_ours(load_pt(path / "optimizer.pt"), order, state, path / "optimizer.pt")
    return state


def write(path: Path, state: State, model: Model, train: Train, next_rate: float) -> None:
    """Writes a folder that the original loads. `next_rate` is the lr of the next update.

    In the original, `use_fp8` selects TransformerEngine's layout, so the saved config's `use_fp8` records only that.
    """
    te = state.notes["te"]
    layout = names.layout(model, te)
    weights = layout.to_theirs(state.weights)
    weights["lm_head.weight"] = weights["embedding.weight"]
    if te:  # an empty tensor is TransformerEngine's "no FP8 state"
        for layer in range(model.n_layers):
            for module in names.TE_MODULES:
                weights[f"layers.{layer}.{module}._extra_state"] = torch.empty(0, dtype=torch.uint8)

    adam = {"lr": next_rate, "initial_lr": train.lr, "betas": BETAS, "eps": EPS, "decoupled_weight_decay": True}
    decayed, not_decayed = names.optimizer_groups(layout)
    groups = [
        (decayed, {**adam, "weight_decay": train.weight_decay}),
        (not_decayed, {**adam, "weight_decay": 0.0}),
    ]
    train_state = {
        "step": state.step,
        "loss": state.notes["loss"],
        "quintet": {"position": state.position, "notes": state.notes},
    }
    config = asdict(replace(model, use_fp8=te))
    with atomic(path, folder=True) as temporary:
        torch.save(weights, temporary / "model.pt")
        torch.save(layout.adam_to_theirs(state, groups), temporary / "optimizer.pt")
        torch.save(lambda_scheduler(state.step, train.lr, next_rate), temporary / "scheduler.pt")
        torch.save(train_state, temporary / "train_state.pt")
        (temporary / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def prune(folder: Path, keep: int, spare: Path | None) -> None:
    """Deletes the oldest numbered checkpoints, but never the one that the user resumed from."""
    checkpoint_list.prune(numbered(folder), keep=keep, spare=[spare])
