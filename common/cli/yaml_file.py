"""A safe YAML reader: no tag builds an object, `3e-4` is a number, and each key keeps its line for error messages."""

from __future__ import annotations

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from common.cli.errors import UserError
from common.io.text import read_text

MAX_SIZE = 2**20  # characters
MAX_DEPTH = 64
MAX_VALUES = 100_000


class Section(dict[Any, Any]):
    """A YAML mapping that can say where a key was written."""

    def __init__(self, source: str = "") -> None:
        super().__init__()
        self.source = source
        self.lines: dict[Any, int] = {}

    def where(self, key: Any) -> str:
        """`file:line` of the key, or just the file if its line is not known."""
        return f"{self.source}:{self.lines[key]}" if key in self.lines else self.source


class Loader(yaml.SafeLoader):
    """Subclass it to read a format's own tags as data."""

    def construct_section(self, node: yaml.MappingNode) -> Section:
        """A mapping in which a key may override one that `<<` merged in, but may not be written twice."""
        section = Section(self.name)
        own_key_nodes = {id(key_node) for key_node, _ in node.value}
        self.flatten_mapping(node)  # puts the merged keys first
        written = set()
        for key_node, value_node in node.value:
            key = self.construct_object(key_node, deep=True)
            line = key_node.start_mark.line + 1
            if not isinstance(key, Hashable):
                raise UserError(f"{self.name}:{line}: a key must be a word or a number.")
            if key in written:
                raise UserError(f"{self.name}:{line}: {key} is already set on line {section.lines[key]}.")
            if id(key_node) in own_key_nodes:
                written.add(key)
            section[key] = self.construct_object(value_node, deep=True)
            section.lines[key] = line
        return section

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """As in YAML 1.2, `010` is ten and `1:30` is text. YAML 1.1 reads them in base 8 and base 60."""
        if ":" in node.value:
            return node.value
        digits = node.value.replace("_", "")
        if digits.lstrip("+-").isdecimal():
            return int(digits)
        return self.construct_yaml_int(node)


Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_integer)
Loader.add_constructor("tag:yaml.org,2002:map", Loader.construct_section)
# PyYAML reads `3e-4` as text, because YAML 1.1 wants a dot and a signed exponent.
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _check_size(root: yaml.Node, source: str) -> None:
    """Counts values as aliases would expand them, so that a small file cannot grow huge or endless."""
    stack = [(root, 1)]
    count = 0
    while stack:
        node, depth = stack.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(f"{source}: over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting.")
        if isinstance(node, yaml.SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                stack += [(key, depth + 1), (value, depth + 1)]


def parse_yaml(text: str, source: str, loader_type: type[Loader] = Loader) -> Any:
    try:
        loader = loader_type(text)
        loader.name = source
        root = loader.get_single_node()
        if root is None:
            return None
        _check_size(root, source)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not valid YAML: {error}.") from None
    except (LookupError, AttributeError, TypeError):  # PyYAML's own, as for `!!bool maybe`
        raise UserError(f"{source}: not valid YAML: a value does not fit its tag.") from None
    except RecursionError:
        raise UserError(f"{source}: over the limit of {MAX_DEPTH} levels of nesting.") from None


def read_yaml(path: Path, loader_type: type[Loader] = Loader) -> Section:
    """A file whose top level is a mapping."""
    value = parse_yaml(read_text(path, MAX_SIZE), str(path), loader_type)
    if not isinstance(value, Section):
        found = "nothing" if value is None else "other text"
        raise UserError(f"{path}: expected `key: value` lines, found {found}.")
    return value


def subsection(parent: Section, key: str) -> Section:
    """The mapping under `key`; empty if the key is absent or has nothing under it."""
    if parent.get(key) is None:
        return Section(parent.source)
    if not isinstance(parent[key], Section):
        raise UserError(f"{parent.where(key)}: {key} must hold `key: value` lines, not {parent[key]!r}.")
    return parent[key]
