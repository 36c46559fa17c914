"""Fetching from the Hugging Face hub, by its own client and into its cache."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from common.cli.errors import UserError
from common.io.files import user_path


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form `owner/model`, and is no path into a folder that exists."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not user_path(name).parent.exists()


def download_model(name: str, patterns: Sequence[str]) -> Path:
    """A folder with those of the model's files that match `patterns`."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UserError(f"the model {name} is not a folder. If it is a hub id: pip install huggingface_hub.") from None
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"the model {name} is not a folder, and the hub did not give it: {cause}") from None
