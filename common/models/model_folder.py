"""The model that a name stands for among run folders, checkpoints and adapters. It imports no torch."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.outputs import json_with
from common.io.text import read_json_object
from common.models.hf_folder import ADAPTER_CONFIG, TEXT_FILES, TOKENIZER_FILES, ModelFolder, is_adapter, locate
from common.resume.checkpoints import numbered_paths

CHECKPOINT_NAMES = r"checkpoint-(\d+)"
NEW_ROWS = "untrained_tokens.json"  # add_tokens lists in it the ids whose rows it made up
NEW_TOKEN_MULTIPLE = 128  # swift rounds a grown vocabulary up to this


def _numbered_folders(folder: Path, pattern: str) -> dict[Path, int]:
    return {path: number for path, number in numbered_paths(folder, pattern).items() if path.is_dir()}


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """A run's checkpoints with their steps, oldest first."""
    return _numbered_folders(folder, CHECKPOINT_NAMES)


def versions_in(folder: Path) -> dict[Path, int]:
    """An output folder's runs with their numbers, oldest first."""
    return _numbered_folders(folder, r"v(\d+).*")


def _best_or_newest(newest: Path) -> Path:
    """A run's newest checkpoint, or its best if it was trained with --load_best_model_at_end."""
    args = newest / "args.json"
    state = newest / "trainer_state.json"
    if not (args.exists() and state.exists() and read_json_object(args).get("load_best_model_at_end")):
        return newest
    best_step = read_json_object(state).get("best_global_step")
    return next((path for path, step in checkpoints_in(newest.parent).items() if step == best_step), newest)


def is_korean_checkpoint(folder: Path) -> bool:
    """Whether this has the layout of the Korean model's original, which transformers cannot read."""
    return (folder / "model.pt").is_file() and (folder / "config.yaml").is_file()


def find_checkpoint(name: str) -> Path:
    """The folder of a path or hub id. A run folder, or an output folder of runs, stands for its newest checkpoint."""
    path = locate(name)
    if (path / "config.json").exists() or is_adapter(path) or is_korean_checkpoint(path):
        return path
    saved = [checkpoint for run in (*versions_in(path), path) for checkpoint in checkpoints_in(run)]
    if not saved:
        raise UserError(f"{path} has no config.json, and no checkpoint-N folder.")
    return _best_or_newest(saved[-1])


def find_model(name: str) -> Path:
    """`find_checkpoint`, for a Hugging Face folder or an adapter."""
    path = find_checkpoint(name)
    if is_korean_checkpoint(path):
        raise UserError(f"{path} is a pretraining checkpoint. Its trainer's `export` makes a Llama folder of it.")
    return path


def _args_in(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / "args.json") if (folder / "args.json").exists() else {}


def recorded_args(model: ModelFolder) -> dict[str, Any]:
    """The flags that a checkpoint was trained with, by swift or by us."""
    return _args_in(model.adapter or model.path)


def _base_of(adapter: Path) -> str:
    """The path or hub id of the model that an adapter was trained on, as PEFT or else swift recorded it."""
    settings = read_json_object(adapter / ADAPTER_CONFIG)
    if settings.get("revision") not in (None, "main"):
        raise UserError(
            f"{adapter} was trained on the revision {settings['revision']} of its base. "
            f"Download that, and pass --model BASE --adapters {adapter}."
        )
    causes = []
    for name in (settings.get("base_model_name_or_path"), _args_in(adapter).get("model")):
        try:
            # A run folder does not count, as it may stand for another checkpoint by now.
            if name and isinstance(name, str) and find_model(name) == locate(name):
                return name
        except UserError as error:
            causes.append(str(error))
    cause = causes[0] if causes else "it names no model folder."
    raise UserError(f"{adapter} is an adapter whose base is not found: {cause} Pass --model BASE --adapters {adapter}.")


def open_model(name: str, adapter: str | None = None) -> ModelFolder:
    """The model of --model and --adapters. `name` may be a LoRA checkpoint itself, whose own base is then taken."""
    path = find_model(name)
    adapter_path = find_model(adapter) if adapter else None
    if adapter_path and not is_adapter(adapter_path):
        raise UserError(f"{adapter_path} has no {ADAPTER_CONFIG}, so it is no adapter. Pass it as --model.")
    if is_adapter(path) and adapter_path in (None, path):
        adapter_path = path
        if not (path / "config.json").exists() or not any(path.glob("model*.safetensors")):
            name = _base_of(path)
            path = find_model(name)
    if not (path / "config.json").exists():
        raise UserError(f"{path} is an adapter, and cannot be the base of another. `merge` makes it one.")
    model = ModelFolder.open(name if path == locate(name) else path)  # by its name, so that a hub id is kept
    if not adapter_path:
        return model
    model = model.with_adapter(adapter_path)
    if (adapter_path / "tokenizer.json").exists():
        return model
    # swift saves no tokenizer with an adapter, but records the tokens that it added.
    added = recorded_args(model).get("new_special_tokens") or []
    tokens = convert(added, tuple[str, ...], f"{adapter_path / 'args.json'}: new_special_tokens")
    return model.with_tokens(tokens, NEW_TOKEN_MULTIPLE) if tokens else model


def untrained_ids(model: ModelFolder) -> tuple[int, ...]:
    """The tokens that `add_tokens` gave the model, if it has not been trained since."""
    path = model.path / NEW_ROWS
    return convert(read_json_object(path).get("ids"), tuple[int, ...], f"{path}: ids") if path.exists() else ()


def is_plain_model(folder: Path, also: Collection[str] = ()) -> bool:
    """Whether a folder holds a model as `add_tokens` and `merge` write one, and no other files than `also`."""
    patterns = (
        *TEXT_FILES,
        *TOKENIZER_FILES,
        "additional_chat_templates",
        "model*.safetensors*",
        "args.json",
        NEW_ROWS,
        *also,
    )
    is_model = json_with("model_type")(folder / "config.json")
    return is_model and all(any(map(path.match, patterns)) for path in folder.iterdir())
