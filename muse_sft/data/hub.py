"""Data sets on the Hugging Face hub. `huggingface_hub` fetches their files into its own cache."""

from __future__ import annotations

import glob
from collections.abc import Collection, Sequence
from pathlib import Path

from common.cli.errors import UserError
from common.io.folder_walk import find_files
from muse_sft.data.folders import CARD, data_files, of_commonest_type, training_files

# The ModelScope ids of swift's examples, and the same data sets on Hugging Face.
MIRRORS = {
    "swift/self-cognition": "modelscope/self-cognition",
    "AI-ModelScope/alpaca-gpt4-data-zh": "llm-wizard/alpaca-gpt4-data-zh",
    "AI-ModelScope/alpaca-gpt4-data-en": "vicgalle/alpaca-gpt4",
    "AI-ModelScope/alpaca-cleaned": "yahma/alpaca-cleaned",
    "AI-ModelScope/LongAlpaca-12k": "Yukang/LongAlpaca-12k",
    "AI-ModelScope/function-calling-chatml": "Locutusque/function-calling-chatml",
}


def _snapshot(repository: str, names: Sequence[str]) -> Path:
    """The folder in the cache, with these files in it. Without a connection it is the one fetched last."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise UserError(f"{repository} is no file or folder. If it is a hub id: pip install huggingface_hub.") from None
    try:
        patterns = [glob.escape(name) for name in names]
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # the client's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{repository} is no file or folder, and Hugging Face did not give it: {cause} "
            "For a data set that only ModelScope has, download it and name its folder."
        ) from None


def _listing(repository: str, cached: Path) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, repo_type="dataset")
    except Exception:  # no connection, as on many compute nodes: what was fetched before is all that there is
        return [Path(path).relative_to(cached).as_posix() for path in find_files(cached, lambda name: True)]


def fetch(name: str, subsets: Sequence[str], suffixes: Collection[str]) -> list[Path]:
    """The files of a data set's train split. Other splits and subsets are not downloaded."""
    repository = MIRRORS.get(name, name)
    folder = _snapshot(repository, [CARD, ".gitattributes"])  # each repository has the second, so the folder is made
    names = data_files(_listing(repository, folder), suffixes)
    chosen = of_commonest_type(training_files(names, folder / CARD, subsets, repository))
    folder = _snapshot(repository, chosen)
    missing = [name for name in chosen if not (folder / name).is_file()]
    if missing:
        raise UserError(f"{repository}: {missing[0]} could not be fetched. Run the command again.")
    return [folder / name for name in chosen]
