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
from common.data.token_file import TokenFile
from common.io.files import atomic, write_json
from common.io.tensors import Damaged, is_copy, load_pt, unwrapped
from common.models import hf
from common.models.config import DecoderConfig
from common.models.hf_folder import ModelFolder
from common.models.layout import Layout
from common.resume import checkpoints
from common.resume.checkpoints import CheckpointFolder
from common.resume.state import MILESTONE, State
from common.train.optim import AdamW
from korean_llm import settings
from korean_llm.compat import names
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.tokenizer import read_vocabulary, tokenizer_in
from korean_llm.data.windows import Windows
from korean_llm.settings import Model, Train

BEST = "checkpoint-best"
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


def _step_of(path: Path) -> int | None:
    try:
        return _read_train_state(path)["step"]
    except Damaged:
        return None


def folder_of(run_folder: Path) -> CheckpointFolder:
    return CheckpointFolder(run_folder, r"checkpoint-(\d{7,})", BEST, _step_of, flag="--resume {}")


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


def describe(path: Path) -> tuple[Model, bool, dict[str, Any] | None]:
    """A checkpoint's model, whether it has TransformerEngine's layout, and its config.json if it ever had one."""
    if _is_hf_folder(path):
        _, hf_config = hf.read_config(path)
        return names.model_of(hf_config, path / "config.json"), False, hf_config
    model, theirs, _ = _tensors(path)
    extra = progress(path).extra_state if (path / "train_state.pt").is_file() else {}
    return model, names.is_te(theirs), _hf_config_in(extra)


def _hf_config_in(extra_state: Mapping[str, Any]) -> dict[str, Any] | None:
    return extra_state.get("base", {}).get("hf_config")


def locate(path: Path) -> Path:
    """The checkpoint folder that a user means: itself, that of a model.pt, or a run's newest."""
    if path.name == "model.pt":
        return path.parent
    if _is_hf_folder(path):
        return path
    return folder_of(path).newest() or path


def progress(path: Path) -> State:
    """A checkpoint's step, data position and extra state, without its tensors. The original's have only the step."""
    train_state = _read_train_state(path)
    ours = train_state.get("quintet", {})
    return State(weights={}, step=train_state["step"], position=ours.get("position"), extra_state=ours.get("notes", {}))


def checked_progress(path: Path) -> State:
    """`progress`, of a checkpoint whose other files are whole too. They are mapped, so no tensor is read."""
    if _is_hf_folder(path):
        read_model(path)
    else:
        _tensors(path)
    state = progress(path)
    load_pt(path / "optimizer.pt")
    return state


def tokenizer_of(path: Path) -> Fingerprint:
    """The tokenizer that the model at `path` was trained with, as far as that is recorded."""
    path = locate(path)
    own_file = tokenizer_in(path) if _is_hf_folder(path) else None
    if own_file:
        return Fingerprint.of_tokenizer(read_vocabulary(own_file))
    if not (path / "train_state.pt").is_file():
        return Fingerprint(path)
    return Fingerprint.of_record(progress(path).extra_state, path)


def validation_windows(path: Path, tokens: TokenFile, batch_size: int) -> tuple[Windows, int | None]:
    """A token file's windows as the checkpoint's run cut them for validation, and the run's --val_tokens."""
    extra = progress(path).extra_state if (path / "train_state.pt").is_file() else {}
    if "val_windows" not in extra:
        raise UserError(f"--as_in_training: {path} does not record how its run was validated.")
    length = extra["base"]["model"]["max_seq_len"] if "base" in extra else describe(path)[0].max_seq_len
    if len(tokens) < length:
        raise UserError(f"{tokens.path} has {len(tokens):,} tokens, but the run's windows have {length:,}.")
    return Windows(tokens, length, batch_size, eos=extra["val_windows"]["eos"]), extra["val_windows"]["tokens"]


def with_context(folder: Path, length: int) -> ModelFolder:
    """A folder's tokenizer and generation settings, for a model with a context of `length`."""
    model = ModelFolder.open(folder)
    if (model.json("tokenizer_config.json").get("model_max_length") or length) < length:
        return model.with_json("tokenizer_config.json", model_max_length=length)
    return model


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


def read(path: Path, wanted: Model) -> State:
    """A checkpoint to resume. The original's have no data position: theirs follows from the step."""
    if _is_hf_folder(path):
        state = progress(path)
        model = Model(**state.extra_state["base"]["model"])
        config, state.weights, _ = read_model(path)
        layout = hf.layout(config)
    else:
        model, theirs, layout = _tensors(path)
        state = progress(path)
        state.weights = layout.to_ours(theirs, path / "model.pt")
    _require_same_model(path, model, wanted)
    order = [name for group in names.optimizer_groups(layout) for name in group]
    layout.adam_to_ours(load_pt(path / "optimizer.pt"), order, state, path / "optimizer.pt")
    return state


def _write_model(folder: Path, state: State, model: Model) -> Layout:
    """The weights and their config. Returns the names that they got.

    In the original, `use_fp8` selects TransformerEngine's layout, so the saved config's `use_fp8` records only that.
    """
    te = state.extra_state["te"]
    hf_config = _hf_config_in(state.extra_state)
    if hf_config and names.needs_hf_folder(model, hf_config):
        config = names.decoder_config(model, te, hf_config)
        hf.write_weights(folder, config, state.weights)
        write_json(folder / "config.json", names.updated_config(hf_config, config, model.max_seq_len, "float32"))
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


def write(path: Path, state: State, model: Model, train: Train, adamw: AdamW, files: Mapping[str, bytes]) -> None:
    """Writes a checkpoint. `files` are put into it as they are."""
    train_state = {
        "step": state.step,
        "loss": state.extra_state["loss"],
        "quintet": {"position": state.position, "notes": state.extra_state},
    }
    with atomic(path, folder=True) as temporary:
        layout = _write_model(temporary, state, model)
        groups = names.optimizer_groups(layout)
        optimizer, scheduler = layout.optimizer_files(state, adamw, groups, train.lr, train.weight_decay)
        torch.save(optimizer, temporary / "optimizer.pt")
        torch.save(scheduler, temporary / "scheduler.pt")
        torch.save(train_state, temporary / "train_state.pt")
        for name, content in files.items():
            (temporary / name).write_bytes(content)


def prune(run_folder: Path, keep: int, spare: Path | None) -> None:
    """Deletes the oldest numbered checkpoints, but no milestone, and not the one that the user resumed from."""
    ordinary = [path for path in folder_of(run_folder).numbered() if not (path / MILESTONE).exists()]
    checkpoints.prune(ordinary, keep=keep, spare=[spare])
