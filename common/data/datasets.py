"""Data sets by name: the files that a path, pattern, folder or hub id stands for, as the `datasets` library reads it.

    paths = find_dataset("HuggingFaceH4/ultrachat_200k@train_sft", records.SUFFIXES, "--dataset")
    paths = find_dataset("corpus/", [".parquet"], "--input")  # its train split; what is left out is named on stderr

A file or a pattern means just those files. A folder or hub id, `NAME[:SUBSET/SUBSET][@SPLIT]`, means one split, by
default the train split, of the default subset, in one format. The card, README.md, declares subsets and splits.
Without one a subset is a subfolder, and words such as `train` and `test` in a file's path tell its split.
Under a launcher, call it inside `group.on_main` or `hub.rank_0_first`.
"""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from common.cli import log
from common.cli.errors import UserError, nearest
from common.cli.yaml_file import parse_yaml
from common.io import hub
from common.io.files import user_path
from common.io.folder_walk import find_files
from common.io.text import OPENERS, read_text, suffix

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# Hidden files, an archiver's, the files about a data set, and what `datasets` caches beside its Arrow files.
NOT_DATA = re.compile(
    r"(^|/)(\.|__[^/]*/|(config|state|dataset_infos?|dataset_dict)\.json$|cache-[^/]*\.arrow$|(?i:readme|licen[cs]e)\.)"
)
SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+))\b.*")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
PREFERRED = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")  # among formats of equal count
ONE_FORMAT = {".ndjson": ".jsonl", ".json": ".jsonl"}
GLOB_TOKENS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
NAMES_SHOWN = 5
Splits = dict[str, list[str]]  # each split's files
Tell = Callable[[str], object]


@dataclass(frozen=True)
class DatasetName:
    """A folder or hub id, with the subsets and the split that are asked for."""

    name: str
    subsets: tuple[str, ...] = ()
    split: str | None = None

    @staticmethod
    def parse(word: str) -> DatasetName:
        """Reads `NAME[:SUBSET/SUBSET][@SPLIT]`. A path that exists is taken whole."""
        name = word
        subsets = split = None
        if not os.path.exists(user_path(name)) and (match := re.fullmatch(r"(.+)@([\w.-]+)", name)):
            name, split = match.groups()
        if not os.path.exists(user_path(name)) and (match := re.fullmatch(r"(.*[^:]):([^:]+)", name)):
            name, subsets = match.groups()
        return DatasetName(name, tuple(subsets.split("/")) if subsets else (), split)


def _declared_subsets(card: Path) -> dict[str, dict[str, Any]]:
    header = FRONT_MATTER.match(read_text(card)) if card.is_file() else None
    declared = parse_yaml(header[1], str(card)) if header else None
    configs = declared.get("configs") if isinstance(declared, dict) else None
    if not isinstance(configs, list):
        return {}
    return {str(config.get("config_name", "default")): config for config in configs if isinstance(config, dict)}


def _default_subset(subsets: Mapping[str, Mapping[str, Any]], dataset: str) -> str:
    for name, config in subsets.items():
        if len(subsets) == 1 or name == "default" or config.get("default"):
            return name
    raise UserError(f"{dataset} has several subsets. Name one, as in {dataset}:NAME.{nearest('', subsets)}")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(pattern: str, names: Sequence[str], dataset: str) -> list[str]:
    """The files of a card's pattern, in which `*` stops at a slash and `**` does not."""
    if not glob.has_magic(pattern) and pattern not in names:
        raise UserError(f"{dataset}: its card names {pattern}, which is missing or is of a kind that is not read.")
    expression = ""
    for token in re.findall(r"\*\*/|\*+|\[!?[\w.-]+\]|.", pattern):
        is_class = len(token) > 1 and token.startswith("[")
        expression += token.replace("!", "^") if is_class else GLOB_TOKENS.get(token, re.escape(token))
    try:
        return [name for name in names if re.fullmatch(expression, name)]
    except re.error as error:
        raise UserError(f"{dataset}: its card's pattern {pattern} is malformed: {error.msg}.") from None


def _splits_named(text: str) -> list[str]:
    words = set(re.findall(r"[a-z]+", text.lower()))
    return [split for split, keywords in SPLIT_WORDS.items() if words & keywords]


def _splits_by_path(names: Sequence[str]) -> Splits:
    """A file's split is told by a shard's standard name, else by its folders, else by its own name."""
    splits: Splits = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"data/(\w+)-\d{5}-of-\d{5}[^/]*", name):
            splits[match[1]].append(name)
    if splits:
        return splits

    # In training_data/train.jsonl and training_data/test.jsonl, the folder tells nothing.
    paths = [PurePosixPath(name) for name in names]
    split_inside = {path.parent for path in paths if _splits_named(path.name) == ["train"]}
    unnamed: list[str] = []
    for name, path in zip(names, paths):
        by_folder = _splits_named(str(path.parent))
        by_name = _splits_named(path.name)
        names_tell = len(by_folder) != 1 or (by_folder == ["train"] and path.parent in split_inside)
        named = (by_name or by_folder) if names_tell else by_folder
        (splits[named[-1]] if named else unnamed).append(name)  # one that names two splits is held out
    if unnamed:
        splits.setdefault("train", unnamed)
    return splits


def _splits_of(config: Mapping[str, Any], names: Sequence[str], dataset: str) -> Splits:
    """The splits of one subset, from its entry in the card."""
    folder = PurePosixPath(str(config.get("data_dir") or "."))
    entries = config.get("data_files")
    if not entries:
        inside = [
            str(PurePosixPath(name).relative_to(folder)) for name in names if folder in PurePosixPath(name).parents
        ]
        return {split: [str(folder / name) for name in found] for split, found in _splits_by_path(inside).items()}
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    patterns: dict[str, list[str]] = defaultdict(list)
    for entry in _as_list(entries):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        patterns[str(entry.get("split"))] += [str(folder / str(path)) for path in _as_list(entry.get("path"))]

    # A file that another split has too is not trained on. Only a split for training must have all its files.
    splits: Splits = {}
    for split, of_split in patterns.items():
        is_held_out = _is_held_out(split)
        present = [one for one in of_split if not is_held_out or glob.has_magic(one) or one in names]
        splits[split] = list(dict.fromkeys(name for one in present for name in _matching(one, names, dataset)))
    held_out = {name for split, found in splits.items() if _is_held_out(split) for name in found}
    for split in filter(lambda split: not _is_held_out(split), splits):
        splits[split] = [name for name in splits[split] if name not in held_out]
    return splits


def _is_held_out(split: str) -> bool:
    return _splits_named(split) not in ([], ["train"])


def _chosen_split(splits: Splits, wanted: DatasetName, for_validation: bool) -> list[str]:
    if wanted.split:
        standard = [split for split, keywords in SPLIT_WORDS.items() if wanted.split in keywords]
        found = [split for split in (wanted.split, *standard) if split in splits]
        if not found:
            raise UserError(f"{wanted.name} has no split {wanted.split}.{nearest(wanted.split, splits)}")
        return splits[found[0]]
    trainable = [split for split in splits if not _is_held_out(split)]
    if for_validation and not trainable:  # nothing but held-out files are meant as they are
        return sorted(name for found in splits.values() for name in found)
    candidates = ["train"] if "train" in splits else list(filter(_splits_named, trainable)) or trainable
    if splits and len(candidates) != 1:
        listed = ", ".join(splits)
        raise UserError(f"{wanted.name} has no train split, but {listed}. Name one, as in {wanted.name}@SPLIT.")
    return splits[candidates[0]] if splits else []


def _preference(name: str) -> tuple[int, bool]:
    extension = suffix(Path(name))
    rank = PREFERRED.index(extension) if extension in PREFERRED else len(PREFERRED)
    return rank, Path(name).suffix.lower() in OPENERS


def _format(name: str) -> str:
    extension = suffix(Path(name))
    return ONE_FORMAT.get(extension, extension)


def _uncompressed(name: str) -> str:
    stem, extension = os.path.splitext(name)
    return stem if extension.lower() in OPENERS else name


def _one_of_each(names: Sequence[str], key: Callable[[str], str]) -> list[str]:
    """Of the files with one key, such as a.jsonl and a.jsonl.gz, only the preferred one."""
    best: dict[str, str] = {}
    for name in sorted(names, key=_preference):
        best.setdefault(key(name), name)
    return [name for name in names if best[key(name)] == name]


def _in_one_format(names: Sequence[str]) -> list[str]:
    """The files of the commonest format. A repository often holds the same rows in two."""
    counts = Counter(_format(name) for name in sorted(names, key=_preference))
    commonest = max(counts, key=lambda extension: counts[extension], default="")
    same_format = [name for name in names if _format(name) == commonest]
    return _one_of_each(same_format, key=lambda name: os.path.splitext(_uncompressed(name))[0])


def _require_all_shards(names: Sequence[str], dataset: str) -> None:
    """Shards that are named `-00003-of-00010` tell if a download was cut short."""
    counts = Counter((match[1], match[3], int(match[4])) for match in map(SHARD.fullmatch, names) if match)
    for (start, end, total), count in counts.items():
        if count < total:
            raise UserError(
                f"{dataset} has only {count:,} of the {total:,} files {start}*{end}. Finish its download, "
                "or name the files by a pattern to use only these."
            )


def choose_files(
    all_names: Sequence[str],
    card: Path,
    wanted: DatasetName,
    suffixes: Collection[str],
    *,
    for_validation: bool = False,
    notes: Collection[str] = (),
    tell: Tell = log.note,
) -> list[str]:
    """Those of a folder's relative paths that `wanted` means. The other arguments are those of `find_dataset`."""
    names = sorted(name for name in all_names if suffix(Path(name)) in suffixes and not NOT_DATA.search(name))
    configs = _declared_subsets(card)
    subsets = list(wanted.subsets)
    if configs and not subsets:
        subsets = [_default_subset(configs, wanted.name)]
    elif subsets == ["all"] and configs and "all" not in configs:
        subsets = list(configs)
    elif not configs:
        configs = {name.partition("/")[0]: {"data_dir": name.partition("/")[0]} for name in names if "/" in name}
        if not subsets or (subsets in (["default"], ["all"]) and subsets[0] not in configs):
            configs = {"default": {}}
            subsets = ["default"]

    chosen: list[str] = []
    for subset in subsets:
        if subset not in configs:
            raise UserError(f"{wanted.name} has no subset {subset}.{nearest(subset, configs)}")
        candidates = names
        if not configs[subset].get("data_files"):
            candidates = [name for name in names if suffix(Path(name)) not in notes] or names
        splits = _splits_of(configs[subset], candidates, wanted.name)
        found = _in_one_format(_chosen_split(splits, wanted, for_validation))
        if not found:
            raise UserError(f"{wanted.name} has no file of that split that ends in one of {', '.join(suffixes)}.")
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    _require_all_shards(chosen, wanted.name)
    _tell_left_out(names, chosen, f"{wanted.name}: {{}} data files are of another split, subset or format", tell)
    return chosen


def _tell_left_out(names: Sequence[str], chosen: Sequence[str], sentence: str, tell: Tell) -> None:
    left_out = sorted(set(names) - set(chosen))
    if left_out:
        shown = ", ".join(left_out[:NAMES_SHOWN]) + (", ..." if len(left_out) > NAMES_SHOWN else "")
        tell(f"{sentence.replace('{}', f'{len(left_out):,}')}, and are left out: {shown}.")


def _pattern_files(pattern: str, flag: str, tell: Tell) -> list[Path]:
    matches = sorted(filter(os.path.isfile, glob.glob(str(user_path(pattern)), recursive=True)))
    if not matches:
        raise UserError(f"{flag}: no file matches {pattern}.")
    chosen = _one_of_each(matches, key=_uncompressed)
    _tell_left_out(matches, chosen, f"{pattern}: {{}} files are compressed copies of others", tell)
    return [Path(name) for name in chosen]


def find_dataset(
    word: str | DatasetName,
    suffixes: Collection[str],
    flag: str,
    *,
    for_validation: bool = False,
    notes: Collection[str] = (),
    tell: Tell = log.note,
) -> list[Path]:
    """The files of one value of `flag`, fetched if need be. Each ends in one of `suffixes`, perhaps compressed.

    With `for_validation`, a folder of nothing but held-out files is taken whole. Files that end in one of `notes`,
    such as .txt, are data only in a folder that has no other. `tell` is given a line on what is left out.
    """
    wanted = DatasetName.parse(word) if isinstance(word, str) else word
    name = wanted.name
    path = user_path(name)

    def choose(names: Sequence[str], folder: Path) -> list[str]:
        options: dict[str, Any] = {"for_validation": for_validation, "notes": notes, "tell": tell}
        return choose_files(names, folder / CARD, wanted, suffixes, **options)

    if os.path.isdir(path):
        names = [Path(file).relative_to(path).as_posix() for file in find_files(path, lambda name: True)]
        return [path / file for file in choose(names, path)]
    if name.lower().startswith("ms::"):
        raise UserError(f"{flag}: {name} is on ModelScope, which is not read. Download it, and name its folder.")
    # A mistyped path is no hub id: its folder exists, or it ends as a data file does.
    if name.lower().startswith("hf::") or (hub.is_hub_id(name) and suffix(path) not in suffixes):
        repository = name.rpartition("::")[2]
        folder = hub.download("dataset", repository, [CARD])
        chosen = choose(hub.list_files("dataset", repository), folder)
        hub.download("dataset", repository, [glob.escape(file) for file in chosen])
        return [folder / file for file in chosen]

    if wanted.subsets or wanted.split:
        raise UserError(f"{flag}: {name} is no folder or hub id, so it has no subsets or splits.")
    if os.path.isfile(path):
        paths = [path]
    elif glob.has_magic(name):
        paths = _pattern_files(name, flag, tell)
    else:
        siblings = [sibling.name for sibling in itertools.islice(path.parent.glob("*.*"), 1000)]
        raise UserError(f"{flag}: {path} is not a file.{nearest(path.name, siblings)}")
    for file in paths:
        if suffix(file) not in suffixes:
            raise UserError(f"{flag}: {file} must end in one of {', '.join(suffixes)}.")
    return paths
