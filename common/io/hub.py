"""Downloads from the Hugging Face hub, by its own client and into its cache. No other file calls that client.

    folder = download_model("Qwen/Qwen3-0.6B", ["config.json", "model*.safetensors*"])
    model = rank_0_first(group.on_main, lambda: ModelFolder.open(name))  # under a launcher

A process asks the hub once for each repository, and waits HF_HUB_ETAG_TIMEOUT seconds (10) for an answer. Without one,
or with HF_HUB_OFFLINE=1, the cache serves, but only if it holds every file that was asked for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from common.cli.errors import UserError
from common.io.files import user_path

T = TypeVar("T")
_commits: dict[tuple[str, str], str] = {}  # the hub's answer for each kind and name of repository


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form `owner/model`, and is no path into a folder that exists."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not user_path(name).parent.exists()


def _limit_the_wait(request: Any) -> None:
    """A hook for the client's requests, most of which have no time limit of their own."""
    from huggingface_hub import constants

    limits = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: limit or constants.HF_HUB_ETAG_TIMEOUT for phase, limit in limits.items()}


def _cause(error: BaseException) -> str:
    from huggingface_hub import errors

    chain = (error, error.__cause__)
    if any(isinstance(one, errors.GatedRepoError) for one in chain):
        return "it is gated. Accept its licence on its page, and log in with `hf auth login` or HF_TOKEN."
    if any(isinstance(one, errors.RepositoryNotFoundError) for one in chain):
        return (
            "it does not exist, or is private and needs `hf auth login` or HF_TOKEN. "
            "If only ModelScope has it, download it and name its folder."
        )
    return " ".join(str(error).split())


@contextmanager
def _client(name: str) -> Iterator[Any]:
    """The `huggingface_hub` module. Its errors become messages about `name`."""
    try:
        import huggingface_hub
    except ImportError:
        raise UserError(f"{name} is no file or folder. If it is a hub id: pip install huggingface_hub.") from None
    hooks = huggingface_hub.get_session().event_hooks["request"]
    if _limit_the_wait not in hooks:
        hooks.append(_limit_the_wait)
    try:
        yield huggingface_hub
    except Exception as error:  # the client's errors share no base class
        raise UserError(f"{name} is no file or folder, and Hugging Face did not give it: {_cause(error)}") from None


def download(kind: str, name: str, patterns: Sequence[str]) -> Path:
    """A folder with all files of a "model" or "dataset" that match `patterns`. Later calls stay at the same commit."""
    with _client(name) as client:
        commit = _commits.get((kind, name))
        folder = Path(client.snapshot_download(name, repo_type=kind, revision=commit, allow_patterns=list(patterns)))
    _commits[kind, name] = folder.name
    return folder


def download_model(name: str, patterns: Sequence[str]) -> Path:
    return download("model", name, patterns)


def list_files(kind: str, name: str) -> list[str]:
    """All of a repository's files, fetched or not, as the client cached their list at an earlier `download`."""
    with _client(name) as client:
        return [file.path for file in client.get_cached_repo_tree(name, repo_type=kind, revision=_commits[kind, name])]


def rank_0_first(on_main: Callable[[Callable[[], Any]], Any], work: Callable[[], T]) -> T:
    """The result of `work`, which may download, on every rank. `on_main` is that of the ranks' group.

    The other ranks run it after rank 0, and take its commits. They call the hub only for what their cache lacks.
    """
    results = []

    def on_rank_0() -> dict[tuple[str, str], str]:
        results.append(work())
        return dict(_commits)

    _commits.update(on_main(on_rank_0))
    return results[0] if results else work()
