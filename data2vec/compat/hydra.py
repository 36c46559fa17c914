"""Hydra's command-line syntax, without Hydra: dotted keys, overrides, multirun sweeps and `${...}` interpolation."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.errors import UserError
from common.cli.yaml_file import MAX_DEPTH, MAX_SIZE, Section

COMMAND_LINE = "the command line"
MAX_JOBS = 1000
BRACKETS = {"[": "]", "{": "}", "(": ")"}
OVERRIDE = re.compile(r"(\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)(?:=(?P<value>.*))?", re.DOTALL)
FUNCTION = re.compile(r"(range|choice|interval|glob|sort|shuffle|tag|int|float|str|bool)\s*\(.*\)", re.DOTALL)
REFERENCE = re.compile(r"\$\{([^${}]*)\}")


class Keys(Section):
    """Values by dotted key, each with the place where it was set."""

    def __init__(self, source: str = "") -> None:
        super().__init__(source)
        self.places: dict[str, str] = {}

    def where(self, key: Any) -> str:
        return self.places.get(key, self.source)

    def typed(self, key: str) -> bool:
        """Whether the key was set on the command line."""
        return key in self and self.where(key) == COMMAND_LINE

    def put(self, key: str, value: Any, place: str) -> None:
        """Sets a value, or all the values of a mapping."""
        if not (isinstance(value, Mapping) and value):
            self[key] = value
            self.places[key] = place
            return
        for name, inner in value.items():
            inner_place = value.where(name) if isinstance(value, Section) else place
            self.put(f"{key}.{name}".lstrip("."), inner, inner_place)

    def delete(self, key: str) -> bool:
        """Removes the key and all keys under it. Returns whether there were any."""
        matching = [name for name in self if name == key or name.startswith(key + ".")]
        for name in matching:
            del self[name]
        return bool(matching)


def flatten(tree: Mapping[str, Any], source: str) -> Keys:
    keys = Keys(source)
    if tree:
        keys.put("", tree, source)
    return keys


def nest(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`: dotted keys as nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *path, last = key.split(".")
        branch = tree
        for name in path:
            if not isinstance(branch.get(name), dict):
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
    parts = [""]
    awaited: list[str] = []  # the closing brackets of those that are open
    advice = "If it is part of the text, quote the value: key=\"'text'\"."
    # A piece is a quoted string at the start of a value, an escaped character, or any other single character.
    for piece in re.findall(r"""(?:^|(?<=[\[{,:]))\s*(?:'[^']*'|"[^"]*")|\\.|.""", text, re.DOTALL):
        if piece in BRACKETS:
            awaited.append(BRACKETS[piece])
        elif awaited and piece == awaited[-1]:
            awaited.pop()
        elif piece in BRACKETS.values():
            raise UserError(f"the override value {text} has a {piece} that closes nothing. {advice}")
        if len(awaited) > MAX_DEPTH:
            raise UserError(f"an override is over the limit of {MAX_DEPTH} levels of nesting.")
        if piece == "," and not awaited:
            parts.append("")
        else:
            parts[-1] += piece
    if awaited:
        raise UserError(f"the override value {text} lacks a closing {awaited[-1]}. {advice}")
    return parts


def parse_value(text: str) -> Any:
    """Null, a list, a mapping, or else text: the key's type decides whether `007` is a number or a folder."""
    text = text.strip()
    ends = text[0] + text[-1] if len(text) >= 2 else ""
    inner = text[1:-1]
    if ends in ("''", '""'):
        return inner
    function = FUNCTION.fullmatch(text)
    if function:
        raise UserError(
            f"Hydra's {function[1]}(...) in {text} is not implemented. List the values, as in -m key=1,2,3. "
            "If it is meant as text, quote it: key=\"'text'\"."
        )
    parts = split(inner) if ends in ("[]", "{}") and inner.strip() else []
    if ends == "[]":
        return [parse_value(part) for part in parts]
    if ends == "{}":
        mapping = {}
        for part in parts:
            key, _, value = part.partition(":")
            mapping[key.strip()] = parse_value(value)
        return mapping
    if text.lower() == "null":
        return None
    return re.sub(r"\\([ ,=()\[\]])", r"\1", text)  # drops the backslash of an escaped character


def jobs_of(words: Sequence[str], multirun: bool) -> list[list[Override]]:
    """The overrides of each job. In a sweep the last key changes fastest."""
    choices = []
    for word in words:
        match = OVERRIDE.fullmatch(word)
        deletes = word.startswith("~")
        if not match or (match["value"] is None and not deletes):
            raise UserError(f"{word!r} is not an override. Write a.b=value, +a.b=value or ~a.b.")
        texts = [None] if deletes else split(match["value"])
        if len(texts) > 1 and not multirun:
            raise UserError(
                f"{word} is ambiguous. Add -m for a sweep, write [a,b] for a list, or quote: key=\"'a,b'\"."
            )
        choices.append([Override(match["key"], text) for text in texts])
    count = math.prod(len(alternatives) for alternatives in choices)
    if count > MAX_JOBS:
        raise UserError(f"this sweep has {count:,} jobs, over the limit of {MAX_JOBS:,}.")
    return [list(job) for job in itertools.product(*choices)]


class Interpolation:
    """Resolves `${a.b}`, `${env:NAME}` and `${env:NAME,default}`. A key that is not set has its default."""

    def __init__(self, keys: Keys, defaults: Mapping[str, Any]) -> None:
        self.keys = keys
        self.defaults = defaults
        self.done: dict[str, Any] = {}

    def value(self, key: str, trail: tuple[str, ...] = ()) -> Any:
        """The key's value with its references resolved. `trail` is the chain of keys that referred to it."""
        if key in trail or len(trail) > MAX_DEPTH:
            raise UserError(f"{self.keys.where(key)}: {key} refers to itself, or through over {MAX_DEPTH} other keys.")
        if key not in self.done:
            raw = self.keys.get(key, self.defaults.get(key))
            self.done[key] = self._expand(raw, (*trail, key))
            if len(str(self.done[key])) > MAX_SIZE:
                raise UserError(f"{self.keys.where(key)}: {key} grows over the limit of {MAX_SIZE:,} characters.")
        return self.done[key]

    def _expand(self, value: Any, trail: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self._expand(item, trail) for item in value]
        if not isinstance(value, str):
            return value
        whole = REFERENCE.fullmatch(value)
        if whole:  # a lone reference keeps its value's type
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
