"""HyperPyYAML as data. A tag becomes a name with arguments; nothing that a file names is imported or called."""

from __future__ import annotations

import ast
import operator
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from common.errors import UserError, nearest
from common.yaml_file import MAX_DEPTH, Loader, Section, read_yaml

REFERENCE = re.compile(r"<([^<>]*)>")
ARITHMETIC = re.compile(r"[-+*/%().\de ]{1,200}")
MAX_TEXT = 4096
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: float(a) ** b,  # a float overflows at once, where an integer would grow for hours
}


@dataclass(frozen=True)
class Call:
    """`!new:name`, `!name:name` or `!apply:name`."""

    name: str
    arguments: Any  # a Section, or a list

    @property
    def short(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Tagged:
    """Any other tag, with its text."""

    tag: str
    text: str
    where: str


class HyperLoader(Loader):
    def construct_tagged(self, tag: str, node: yaml.Node) -> Call | Tagged:
        kind, _, name = tag.partition(":")
        if kind not in ("new", "name", "apply"):
            text = node.value if isinstance(node, yaml.ScalarNode) else ""
            return Tagged(kind, text, f"{self.name}:{node.start_mark.line + 1}")
        if isinstance(node, yaml.SequenceNode):
            return Call(name, self.construct_sequence(node, deep=True))
        return Call(name, self.construct_section(node) if isinstance(node, yaml.MappingNode) else Section(self.name))


HyperLoader.add_multi_constructor("!", HyperLoader.construct_tagged)


def _calculate(node: ast.AST) -> Any:
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](_calculate(node.left), _calculate(node.right))
    return ast.literal_eval(node)  # type: ignore[arg-type]


class Document:
    """References are followed when a key is asked for, so what only the flow model uses is never looked at."""

    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        self.top = read_yaml(path, HyperLoader)
        self._known = dict(overrides)
        self._open: list[str] = []

    def get(self, key: str) -> Any:
        if key not in self._known:
            if key in self._open or len(self._open) > MAX_DEPTH:
                chain = " -> ".join([*self._open[-8:], key])
                raise UserError(f"{self.top.where(key)}: references run in a circle or over {MAX_DEPTH} deep: {chain}.")
            self._open.append(key)
            self._known[key] = self.resolved(self.top.get(key))
            self._open.pop()
        return self._known[key]

    def resolved(self, value: Any) -> Any:
        if isinstance(value, Tagged):
            return self._tagged(value)
        if isinstance(value, Call):
            return Call(value.name, self.resolved(value.arguments))
        if isinstance(value, list):
            return [self.resolved(item) for item in value]
        if isinstance(value, Section):
            section = Section(value.source)
            section.update({key: self.resolved(item) for key, item in value.items()})
            section.lines = value.lines
            return section
        return value

    def _tagged(self, value: Tagged) -> Any:
        if value.tag == "tuple":
            return [item.strip() for item in value.text.strip("() ").split(",") if item.strip()]
        if value.tag not in ("ref", "copy"):
            raise UserError(f"{value.where}: !{value.tag} is not read, as the config is data. Write the value itself.")
        if whole := REFERENCE.fullmatch(value.text):
            return self._follow(whole[1], value.where)
        text = REFERENCE.sub(lambda match: str(self._follow(match[1], value.where)), value.text)
        if len(text) > MAX_TEXT:
            raise UserError(f"{value.where}: this reference is over the limit of {MAX_TEXT} characters.")
        try:
            return _calculate(ast.parse(text.strip(), mode="eval").body) if ARITHMETIC.fullmatch(text) else text
        except (SyntaxError, ValueError):
            return text
        except (ArithmeticError, TypeError) as error:
            raise UserError(f"{value.where}: {text} cannot be calculated: {error}.") from None

    def _follow(self, path: str, where: str) -> Any:
        key, *steps = path.replace("]", "").split("[")
        if key not in self.top and key not in self._known:
            raise UserError(f"{where}: <{path}> names no top-level key.{nearest(key, self.top)}")
        value = self.get(key)
        for step in steps:
            inner = value.arguments if isinstance(value, Call) else value
            try:
                value = inner[int(step) if isinstance(inner, list) else step]
            except (LookupError, TypeError, ValueError):
                raise UserError(f"{where}: <{path}> leads nowhere: there is no {step}.") from None
        return value
