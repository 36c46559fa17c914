"""Which files of a folder or a hub repository are its training data, by the rules of the `datasets` library."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from common.cli.errors import UserError, nearest
from common.cli.yaml_file import parse_yaml
from common.io.text import read_text, suffix

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
TRAIN_WORDS = {"train", "training"}
HELD_OUT_WORDS = {"validation", "valid", "dev", "val", "test", "testing", "eval", "evaluation"}


def _card_subsets(card: Path) -> dict[str, dict[str, Any]]:
    """The subsets that a data set card declares, by name."""
    header = FRONT_MATTER.match(read_text(card)) if card.is_file() else None
    if not header:
        return {}
    declared = parse_yaml(header[1], str(card))
    configs = declared.get("configs") if isinstance(declared, dict) else None
    if not isinstance(configs, list):
        return {}
    return {str(config.get("config_name", "default")): config for config in configs if isinstance(config, dict)}


def _default_subset(subsets: dict[str, dict[str, Any]], dataset: str) -> str:
    for name, config in subsets.items():
        if len(subsets) == 1 or name == "default" or config.get("default"):
            return name
    raise UserError(f"{dataset} has several subsets. Name one, as in {dataset}:NAME.{nearest('', subsets)}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _declared_files(config: dict[str, Any], names: Sequence[str]) -> list[str]:
    """The files of a declared subset's train split."""
    folder = PurePosixPath(str(config.get("data_dir") or "."))
    if not config.get("data_files"):
        return _train_split([name for name in names if PurePosixPath(name).is_relative_to(folder)])
    patterns = []
    for entry in _as_list(config["data_files"]):
        if not isinstance(entry, dict):
            patterns.append(entry)
        elif entry.get("split") == "train":
            patterns += _as_list(entry.get("path"))
    # fnmatch's * also crosses folders, as ** does in a card.
    patterns = [str(folder / str(pattern)).replace("**/", "*") for pattern in patterns]
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _train_split(names: Sequence[str]) -> list[str]:
    """The files whose paths say `train`; if none does, all that name no other split."""
    names = [name for name in names if suffix(Path(name)) != ".txt"] or names  # beside other types, .txt is a note
    named_train = [name for name in names if _words(name) & TRAIN_WORDS]
    return named_train or [name for name in names if not _words(name) & HELD_OUT_WORDS]


def held_out_only(names: Sequence[str]) -> list[str]:
    """The files, if all of them name a split for validation or testing; else none."""
    return list(names) if all(_words(name) & HELD_OUT_WORDS for name in names) else []


def data_files(names: Sequence[str], suffixes: Collection[str]) -> list[str]:
    """The relative paths that a reader takes, sorted."""
    paths = [Path(name) for name in sorted(names) if not name.startswith(".") and "/." not in name]
    return [path.as_posix() for path in paths if suffix(path) in suffixes and path.name not in METADATA]


def training_files(names: Sequence[str], card: Path, subsets: Sequence[str], dataset: str) -> list[str]:
    """Those of the data files `names` that hold the train split of `subsets`, or else of the default subset.

    A subset is one that the card declares, or else a folder.
    """
    declared = _card_subsets(card)
    if declared and not subsets:
        subsets = [_default_subset(declared, dataset)]
    elif list(subsets) == ["all"] and "all" not in declared:
        subsets = list(declared)
    elif list(subsets) == ["default"] and not declared:
        subsets = []

    chosen = [] if subsets else _train_split(names)
    for subset in subsets:
        folders = {name.partition("/")[0] for name in names if "/" in name}
        if subset not in (declared or folders):
            raise UserError(f"{dataset} has no subset {subset}.{nearest(subset, declared or folders)}")
        chosen += _declared_files(declared.get(subset, {"data_dir": subset}), names)
    if not chosen:
        found = f" It has {', '.join(names[:5])}; name the files themselves." if names else ""
        raise UserError(f"{dataset} has no file of training data that can be read.{found}")
    return list(dict.fromkeys(chosen))


def of_commonest_type(names: Sequence[str]) -> list[str]:
    """A repository often holds the same rows in two formats."""
    ((commonest, _),) = Counter(suffix(Path(name)) for name in names).most_common(1)
    return [name for name in names if suffix(Path(name)) == commonest]
