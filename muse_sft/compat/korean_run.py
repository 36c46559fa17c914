"""A run of `korean_llm` as the model to fine-tune. It imports no torch."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError
from common.data.held_out import file_digest
from common.io import files
from common.io.files import user_path
from common.models.model_folder import find_checkpoint, is_korean_checkpoint


def _exported(checkpoint: Path) -> Path:
    """A Korean checkpoint as a Llama folder, which is written once, into `exported/` beside it.

    It stays there, because an adapter names it as its base, and the checkpoint itself may be pruned.
    """
    checkpoint = checkpoint.resolve()
    record = checkpoint / "train_state.pt"  # small, and different at every step
    version = file_digest(record if record.exists() else checkpoint / "model.pt")
    folder = checkpoint.parent / "exported" / f"{checkpoint.name}-{version:016x}"
    if folder.exists():
        return folder
    by_hand = f"Run `quintet korean_llm export --checkpoint {checkpoint} --output DIR`, and use that folder."
    if not os.access(checkpoint.parent, os.W_OK):
        raise UserError(f"{checkpoint} must be exported, but {checkpoint.parent} is read-only. {by_hand}")
    with files.locked(folder.parent, wait=True):
        if not folder.exists():
            log.note(f"Exporting {checkpoint} to {folder}.")
            command = [sys.executable, "-m", "korean_llm.export", "--checkpoint", checkpoint, "--output", folder]
            export = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            if export.returncode:
                cause = export.stderr.strip().rpartition("error: ")[2]
                raise UserError(f"{checkpoint} could not be exported: {cause} {by_hand}")
    return folder


def as_hf_folder(name: str) -> str:
    """The value of --model as it is, or for a Korean run or checkpoint the folder of its export."""
    if not user_path(name).exists():
        return name
    checkpoint = find_checkpoint(name)
    return str(_exported(checkpoint)) if is_korean_checkpoint(checkpoint) else name
