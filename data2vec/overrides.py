"""Hydra's language: dotted keys, overrides, sweeps and `${...}`."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.errors import UserError
from common.yaml_file import MAX_DEPTH, MAX_SIZE, Section

COMMAND_LINE = "the command line"
MAX_JOBS = 1000
OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL)
REFERENCE = re.compile(r"\$\{([^${}]*)\}")


class Keys(Section):
    """Values by dotted key, each with the place where it was set."""

    def __init__(self, source: str = "") -> None:
        super().__init__(source)
        self.places: dict[str, str] = {}

    def where(self, key: Any) -> str:
        return self.places.get(key, self.source)

    def typed(self, key: str) -> bool:
        return key in self and self.where(key) == COMMAND_LINE

    def put(self, key: str, value: Any, place: str) -> None:
        """Sets a value, or all the values of a mapping."""
        if not (isinstance(value, Mapping) and value):
            self[key], self.places[key] = value, place
            return
        for name, inner in value.items():
            self.put(f"{key}.{name}".lstrip("."), inner, value.where(name) if isinstance(value, Section) else place)

    def delete(self, key: str) -> bool:
        doomed = [name for name in self if name == key or name.startswith(key + ".")]
        for name in doomed:
            del self[name]
        return bool(doomed)


def flatten(tree: Mapping[str, Any], source: str) -> Keys:
    keys = Keys(source)
    if tree:
        keys.put("", tree, source)
    return keys


def nest(keys: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *path, last = key.split(".")
        branch = tree
        for name in path:
            if not branch.get(name):
                branch[name] = {}
            branch = branch[name]
        branch.setdefault(last, value)
    return tree


@dataclass(frozen=True)
class Override:
    key: str
    text: str | None  # None deletes the key

    def apply(self, keys: Keys) -> None:
        if self.text is not None:
            keys.put(self.key, parse_value(self.text), COMMAND_LINE)
        elif not keys.delete(self.key):
            raise UserError(f"~{self.key}: the config has no such key to delete.")


def split(text: str) -> list[str]:
    """The parts between commas that stand outside brackets and quotes."""
    parts, depth = [""], 0
    for piece in re.findall(r"""(?:^|(?<=[\[{,:]))\s*(?:'[^']*'|"[^"]*")|\\.|.""", text, re.DOTALL):
        depth += (piece in "[{(") - (piece in "]})")
        if depth > MAX_DEPTH:
            raise UserError(f"an override is over the limit of {MAX_DEPTH} levels of nesting.")
        if piece == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def parse_value(text: str) -> Any:
    """Null, a list, a mapping, or else text: the key's type decides whether `007` is a number or a folder."""
    text = text.strip()
    ends, inner = text[:1] + text[1:][-1:], text[1:-1]
    if ends in ("''", '""'):
        return inner
    parts = split(inner) if inner.strip() else []
    if ends == "[]":
        return [parse_value(part) for part in parts]
    if ends == "{}":
        return {part.partition(":")[0].strip(): parse_value(part.partition(":")[2]) for part in parts}
    return None if text.lower() == "null" else re.sub(r"\\([ ,=()\[\]])", r"\1", text)


def jobs_of(words: Sequence[str], multirun: bool) -> list[list[Override]]:
    """The overrides of each job. In a sweep the last key changes fastest."""
    choices = []
    for word in words:
        match = OVERRIDE.fullmatch(word)
        if not match or (match[3] is None and match[1] != "~"):
            raise UserError(f"{word!r} is not an override. Write a.b=value, +a.b=value or ~a.b.")
        texts = [None] if match[1] == "~" else split(match[3])
        if len(texts) > 1 and not multirun:
            raise UserError(
                f"{word} is ambiguous. Add -m for a sweep, write [a,b] for a list, or quote: key=\"'a,b'\"."
            )
        choices.append([Override(match[2], text) for text in texts])
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise UserError(f"this sweep has {count:,} jobs, over the limit of {MAX_JOBS:,}.")
    return [list(job) for job in itertools.product(*choices)]


class Interpolation:
    """Resolves `${a.b}`, `${env:NAME}` and `${env:NAME,default}`. A key that is not set has its default."""

    def __init__(self, keys: Keys, defaults: Mapping[str, Any]) -> None:
        self.keys, self.defaults = keys, defaults
        self.done: dict[str, Any] = {}

    def value(self, key: str, trail: tuple[str, ...] = ()) -> Any:
        if key in trail or len(trail) > MAX_DEPTH:
            raise UserError(f"{self.keys.where(key)}: {key} refers to itself, or through over {MAX_DEPTH} other keys.")
        if key not in self.done:
            self.done[key] = self._expand(self.keys.get(key, self.defaults.get(key)), (*trail, key))
            if len(str(self.done[key])) > MAX_SIZE:
                raise UserError(f"{self.keys.where(key)}: {key} grows over the limit of {MAX_SIZE:,} characters.")
        return self.done[key]

    def _expand(self, value: Any, trail: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self._expand(item, trail) for item in value]
        if not isinstance(value, str):
            return value
        if whole := REFERENCE.fullmatch(value):
            return self._look_up(whole[1], trail)
        return REFERENCE.sub(lambda match: str(self._look_up(match[1], trail)), value)

    def _look_up(self, reference: str, trail: tuple[str, ...]) -> Any:
        kind, _, argument = reference.partition(":")
        opening = f"{self.keys.where(trail[-1])}: {trail[-1]} refers to ${{{reference}}}"
        if kind in ("env", "oc.env"):
            name, comma, default = argument.partition(",")
            if name not in os.environ and not comma:
                raise UserError(f"{opening}, but the variable {name} is not set.")
            return os.environ.get(name, parse_value(default))
        if kind == "now":
            raise UserError(f"{opening}. A dated folder could never be resumed: give a fixed one.")
        if reference not in self.keys and reference not in self.defaults:
            raise UserError(f"{opening}, which is not a key.")
        return self.value(reference, trail)
