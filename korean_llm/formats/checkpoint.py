"""Checkpoint folders, read and written: the original's, or Hugging Face's for what those cannot express."""

from __future__ import annotations

from collections.abc import Mapping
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
from common.io.files import atomic, write_json
from common.io.tensors import Damaged, is_copy, load_pt, unwrapped
from common.models import hf
from common.models.decoder import DecoderConfig
from korean_llm import settings
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.tokenizer import read_vocabulary, tokenizer_in
from korean_llm.formats import hf_folder, names
from korean_llm.settings import Model, Train

BEST = "checkpoint-best"
MILESTONE = "milestone"  # an empty file, which keeps its checkpoint from being pruned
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


def _is_hf_folder(path: Path) -> bool:
    return (path / "config.json").is_file()


def has_te_layout(path: Path) -> bool:
    """Whether a checkpoint's weights have the names of TransformerEngine's modules."""
    return describe(path)[1]


def describe(path: Path) -> tuple[Model, bool, dict[str, Any] | None]:
    """A checkpoint's model, whether it has TransformerEngine's layout, and its config.json if it ever had one."""
    if _is_hf_folder(path):
        _, hf_config = hf.read_config(path)
        return names.model_of(hf_config, path / "config.json"), False, hf_config
    model, theirs, _ = _tensors(path)
    notes = progress(path).notes if (path / "train_state.pt").is_file() else {}
    return model, names.is_te(theirs), _hf_config_in(notes)


def _hf_config_in(notes: Mapping[str, Any]) -> dict[str, Any] | None:
    return notes.get("base", {}).get("hf_config")


def locate(path: Path) -> Path:
    """The checkpoint folder that a user means: itself, that of a model.pt, or a run's newest."""
    if path.name == "model.pt":
        return path.parent
    if _is_hf_folder(path):
        return path
    return checkpoint_list.newest(numbered(path)) or path


def progress(path: Path) -> State:
    """A checkpoint's step, data position and notes, without its tensors. The original's have only the step."""
    train_state = _read_train_state(path)
    ours = train_state.get("quintet", {})
    return State(weights={}, step=train_state["step"], position=ours.get("position"), notes=ours.get("notes", {}))


def tokenizer_of(path: Path) -> Fingerprint:
    """The tokenizer that the model at `path` was trained with, as far as that is recorded."""
    path = locate(path)
    own_file = tokenizer_in(path) if _is_hf_folder(path) else None
    if own_file:
        return Fingerprint.of_tokenizer(read_vocabulary(own_file))
    if not (path / "train_state.pt").is_file():
        return Fingerprint(path)
    return Fingerprint.of_record(progress(path).notes, path)


def read_model(path: Path) -> tuple[DecoderConfig, dict[str, Tensor], int]:
    """Config, weights and context length of a checkpoint, a run's newest checkpoint, or a Llama folder."""
    path = locate(path)
    if _is_hf_folder(path):
        config, raw = hf.read_config(path)
        return config, hf.read_weights(path, config), raw.get("max_position_embeddings", 2048)
    model, theirs, layout = _tensors(path)
    config = names.decoder_config(model, names.is_te(theirs))
    return config, layout.to_ours(theirs, path / "model.pt"), model.max_seq_len


def _require_same_model(path: Path, model: Model, wanted: Model) -> None:
    changes = []
    for key, value in model.shape.items():
        if value != wanted.shape[key]:
            changes.append(f"{key} is {value} there and {wanted.shape[key]} here")
    if changes:
        raise UserError(
            f"{path} holds another model than --config describes: {'; '.join(changes)}. "
            "--init_from starts a new run from its weights, also with another context."
        )


def read(path: Path, wanted: Model | None = None) -> State:
    """A checkpoint to resume. The original's have no data position: theirs follows from the step."""
    if _is_hf_folder(path):
        state = progress(path)
        model = Model(**state.notes["base"]["model"])
        config, state.weights, _ = read_model(path)
        layout = hf.layout(config)
    else:
        model, theirs, layout = _tensors(path)
        state = progress(path)
        state.weights = layout.to_ours(theirs, path / "model.pt")
    _require_same_model(path, model, wanted or model)
    order = [name for group in names.optimizer_groups(layout) for name in group]
    layout.adam_to_ours(load_pt(path / "optimizer.pt"), order, state, path / "optimizer.pt")
    return state


def _write_model(folder: Path, state: State, model: Model) -> Layout:
    """The weights and their config. Returns the names that they got.

    In the original, `use_fp8` selects TransformerEngine's layout, so the saved config's `use_fp8` records only that.
    """
    te = state.notes["te"]
    hf_config = _hf_config_in(state.notes)
    if hf_config and names.needs_hf_folder(model, hf_config):
        config = names.decoder_config(model, te, hf_config)
        hf.write_weights(folder, config, state.weights)
        write_json(folder / "config.json", hf_folder.updated_config(hf_config, config, model.max_seq_len, "float32"))
        return hf.layout(config)

    layout = names.layout(model, te)
    weights = layout.to_theirs(state.weights)
    weights["lm_head.weight"] = weights["embedding.weight"]
    if te:  # an empty tensor is TransformerEngine's "no FP8 state"
        for layer in range(model.n_layers):
            for module in names.TE_MODULES:
                weights[f"layers.{layer}.{module}._extra_state"] = torch.empty(0, dtype=torch.uint8)
    torch.save(weights, folder / "model.pt")
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(replace(model, use_fp8=te)), sort_keys=False))
    return layout


def write(
    path: Path, state: State, model: Model, train: Train, next_rate: float, files: Mapping[str, bytes] | None = None
) -> None:
    """Writes a checkpoint. `next_rate` is the lr of the next update, and `files` are put into it as they are."""
    adam = {"lr": next_rate, "initial_lr": train.lr, "betas": BETAS, "eps": EPS, "decoupled_weight_decay": True}
    train_state = {
        "step": state.step,
        "loss": state.notes["loss"],
        "quintet": {"position": state.position, "notes": state.notes},
    }
    with atomic(path, folder=True) as temporary:
        layout = _write_model(temporary, state, model)
        decayed, not_decayed = names.optimizer_groups(layout)
        groups = [
            (decayed, {**adam, "weight_decay": train.weight_decay}),
            (not_decayed, {**adam, "weight_decay": 0.0}),
        ]
        torch.save(layout.adam_to_theirs(state, groups), temporary / "optimizer.pt")
        torch.save(lambda_scheduler(state.step, train.lr, next_rate), temporary / "scheduler.pt")
        torch.save(train_state, temporary / "train_state.pt")
        hf_folder.write_files(temporary, files or {})


def milestones(folder: Path) -> dict[Path, int]:
    return {path: step for path, step in numbered(folder).items() if (path / MILESTONE).exists()}


def prune(folder: Path, keep: int, spare: Path | None) -> None:
    """Deletes the oldest numbered checkpoints, but no milestone, and not the one that the user resumed from."""
    kept_for_good = milestones(folder)
    checkpoint_list.prune([path for path in numbered(folder) if path not in kept_for_good], keep=keep, spare=[spare])
