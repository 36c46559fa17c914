"""HyperPyYAML as data. A tag becomes a name with arguments; nothing that a file names is imported or called."""

from __future__ import annotations

import ast
import operator
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from common.cli.errors import UserError, nearest
from common.cli.yaml_file import MAX_DEPTH, MAX_VALUES, Loader, Section, read_yaml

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
        """The name without its module."""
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
        if isinstance(node, yaml.MappingNode):
            return Call(name, self.construct_section(node))
        return Call(name, Section(self.name))


HyperLoader.add_multi_constructor("!", HyperLoader.construct_tagged)


def _calculate(node: ast.AST) -> Any:
    if isinstance(node, ast.BinOp):
        apply = OPERATORS[type(node.op)]
        return apply(_calculate(node.left), _calculate(node.right))
    return ast.literal_eval(node)  # type: ignore[arg-type]


class Document:
    """A HyperPyYAML file. `!ref`s are resolved lazily, so keys that only the flow model uses are never looked at."""

    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        self.top = read_yaml(path, HyperLoader)
        self._values = dict(overrides)  # and each key that has been resolved
        self._resolving: list[str] = []  # the chain of keys being resolved now
        self._count = 0  # of the values so far, with each reference expanded
        self._sizes: dict[str, int] = {}  # that count for each key

    def get(self, key: str) -> Any:
        """The resolved value of a top-level key, or None."""
        if key in self._values:
            self._count += self._sizes.get(key, 0)
        else:
            if key in self._resolving or len(self._resolving) > MAX_DEPTH:
                chain = " -> ".join([*self._resolving[-8:], key])
                raise UserError(f"{self.top.where(key)}: references run in a circle or over {MAX_DEPTH} deep: {chain}.")
            self._resolving.append(key)
            count_before = self._count
            self._values[key] = self.resolved(self.top.get(key))
            self._sizes[key] = self._count - count_before
            self._resolving.pop()
        if self._count > MAX_VALUES:
            raise UserError(f"{self.top.where(key)}: its references expand to over {MAX_VALUES:,} values.")
        return self._values[key]

    def resolved(self, value: Any) -> Any:
        """A copy of `value` with every `Tagged` in it replaced by what it stands for."""
        self._count += 1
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
            items = [item.strip() for item in value.text.strip("() ").split(",")]
            return [item for item in items if item]
        if value.tag not in ("ref", "copy"):
            raise UserError(f"{value.where}: !{value.tag} is not read, as the config is data. Write the value itself.")

        # A lone reference keeps its value's type. Others are put in as text, which may then be arithmetic.
        whole = REFERENCE.fullmatch(value.text)
        if whole:
            return self._follow(whole[1], value.where)
        text = REFERENCE.sub(lambda match: str(self._follow(match[1], value.where)), value.text)
        if len(text) > MAX_TEXT:
            raise UserError(f"{value.where}: this reference is over the limit of {MAX_TEXT} characters.")
        if not ARITHMETIC.fullmatch(text):
            return text
        try:
            return _calculate(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError):
            return text
        except (ArithmeticError, TypeError) as error:
            raise UserError(f"{value.where}: {text} cannot be calculated: {error}.") from None

    def _follow(self, path: str, where: str) -> Any:
        """The value at a path such as `llm[sampling][top_k]`."""
        key, *steps = path.replace("]", "").split("[")
        if key not in self.top and key not in self._values:
            raise UserError(f"{where}: <{path}> names no top-level key.{nearest(key, self.top)}")
        value = self.get(key)
        for step in steps:
            container = value.arguments if isinstance(value, Call) else value
            try:
                index = int(step) if isinstance(container, list) else step
                value = container[index]
            except (LookupError, TypeError, ValueError):
                raise UserError(f"{where}: <{path}> leads nowhere: there is no {step}.") from None
        return value
