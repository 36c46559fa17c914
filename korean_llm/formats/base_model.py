"""The model that --init_from names. A run records its description, so a rerun needs neither the flag nor the files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.log import Log
from common.io import hub
from common.io.files import user_path
from korean_llm.formats import checkpoint
from korean_llm.formats.hf_folder import CARRIED
from korean_llm.settings import SIZES, Model, Settings

MAY_CHANGE = ("max_seq_len", "rope_theta", "dropout")


@dataclass(frozen=True)
class Base:
    name: str  # the hub id, or the full path that the flag gave
    folder: str  # the one that held the weights
    model: Model  # with this run's context
    te: bool  # it has TransformerEngine's layout
    hf_config: dict[str, Any] | None  # its config.json, if it came from Hugging Face

    @property
    def record(self) -> dict[str, Any]:
        """For the run's notes."""
        return asdict(self)

    @staticmethod
    def of_record(record: Mapping[str, Any]) -> Base:
        return Base(**{**record, "model": Model(**record["model"])})


def full_name(init_from: str) -> str:
    return init_from if hub.is_hub_id(init_from) else str(user_path(init_from).resolve())


def find(init_from: str) -> Base:
    if hub.is_hub_id(init_from):
        folder = hub.download_model(init_from, ["config.json", "model*.safetensors*", *CARRIED])
    else:
        folder = checkpoint.locate(Path(full_name(init_from)))
    if not ((folder / "config.json").is_file() or (folder / "config.yaml").is_file()):
        raise UserError(f"--init_from {init_from} has no config.json, config.yaml or checkpoint-N folder.")
    model, te, hf_config = checkpoint.describe(folder)
    return Base(name=full_name(init_from), folder=str(folder), model=model, te=te, hf_config=hf_config)


def with_settings(base: Base, s: Settings, log: Log) -> Base:
    """The base under the user's keys that leave its weights' shapes alone. A config's count only if it is its own."""
    sizes = {key: getattr(base.model, key) for key in SIZES}
    for key, value in s.model_flags.items():
        if sizes.get(key, value) != value:
            raise UserError(f"--{key} is {value}, but the weights of {base.name} have {sizes[key]}.")
    given = dict(s.model_flags)
    if all(s.model_keys.get(key) in (None, size) for key, size in sizes.items()):
        given = {**s.model_keys, **given}
    else:
        log.info(f"The config's model section describes another model than {base.name}, and is not used.")
    changes = {key: value for key, value in given.items() if key in MAY_CHANGE}
    return replace(base, model=replace(base.model, use_fp8=s.model.use_fp8, **changes))
