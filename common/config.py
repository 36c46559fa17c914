"""Settings are frozen dataclasses. A value comes from the flag, else the YAML, else the default."""

from __future__ import annotations

import argparse
import dataclasses
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from common.errors import UserError, nearest
from common.files import user_path
from common.yaml_file import Section

T = TypeVar("T")
REQUIRED: Any = dataclasses.MISSING
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def option(
    default: Any,
    help: str,
    *,
    choices: Collection[Any] = (),
    least: float | None = None,
    most: float | None = None,
    key: str | None = None,
    aliases: Sequence[str] = (),
) -> Any:
    """A dataclass field that is a flag and a YAML key (named `key`, if that differs).

    Its type is bool, int, float, str, Path, a tuple of one of them, or any of these `| None`.
    """
    rules = {"help": help, "choices": choices, "least": least, "most": most, "key": key, "aliases": aliases}
    return dataclasses.field(default=default, metadata=rules)


def _unwrap(kind: Any) -> tuple[Any, bool]:
    """The type inside `X | None`, and whether None is allowed."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return next(part for part in typing.get_args(kind) if part is not type(None)), True
    return kind, False


def convert(value: Any, kind: Any, what: str) -> Any:
    """A flag's text or a YAML value as `kind`. `what` opens the message if it is not one."""
    kind, optional = _unwrap(kind)
    if value is None and optional:
        return None
    if typing.get_origin(kind) is tuple:
        parts, items = typing.get_args(kind), value if isinstance(value, list | tuple) else [value]
        if parts[-1] is not Ellipsis and len(items) != len(parts):
            raise UserError(f"{what} is {value!r}, but must be {len(parts)} values.")
        return tuple(convert(item, parts[0], what) for item in items)
    if kind is bool and str(value).lower() in BOOLEANS:
        return BOOLEANS[str(value).lower()]
    if isinstance(value, str | int | float | Path) and not isinstance(value, bool):
        if kind is str:
            return str(value)
        if kind is Path and str(value):
            return user_path(str(value))
        if kind in (int, float) and (number := _number(str(value))) is not None and kind(number) == number:
            return kind(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}.get(kind, "text")
    raise UserError(f"{what} is {'empty' if value is None else repr(value)}, but must be {wanted}.")


def _number(text: str) -> float | None:
    try:
        if not math.isfinite(number := float(text)):
            return None
        return int(text) if text.lstrip("-").isdecimal() else number
    except ValueError:
        return None


def _checked(field: dataclasses.Field[Any], value: Any, kind: Any, what: str) -> Any:
    value, rules = convert(value, kind, what), field.metadata
    for item in value if isinstance(value, tuple) else [] if value is None else [value]:
        if rules.get("choices") and item not in rules["choices"]:
            raise UserError(f"{what} is {item!r}, which is not a choice.{nearest(item, rules['choices'])}")
        if rules.get("least") is not None and item < rules["least"]:
            raise UserError(f"{what} is {item}, but must be at least {rules['least']}.")
        if rules.get("most") is not None and item > rules["most"]:
            raise UserError(f"{what} is {item}, but must be at most {rules['most']}.")
    return value


def keys_of(*classes: Any) -> set[str]:
    """The YAML keys of these dataclasses."""
    return {field.metadata.get("key") or field.name for cls in classes for field in dataclasses.fields(cls)}


def refuse_unknown(section: Section, known: Collection[str]) -> None:
    for key in section:
        if key not in known:
            raise UserError(f"{section.where(key)}: unknown key {key}.{nearest(key, known)}")


def build(cls: type[T], flags: argparse.Namespace | None = None, *sections: Mapping[str, Any]) -> T:
    """An instance of the dataclass, each field from the flag, else the first section that has it, else its default."""
    kinds, given, values = typing.get_type_hints(cls), vars(flags) if flags else {}, {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        name, key = field.name, field.metadata.get("key") or field.name
        section = next((section for section in sections if key in section), None)
        if name in given:
            values[name] = _checked(field, given[name], kinds[name], f"--{name}")
        elif section is not None:
            what = f"{section.where(key)}: {key}" if isinstance(section, Section) else key
            values[name] = _checked(field, section[key], kinds[name], what)
        elif field.default is REQUIRED and field.default_factory is REQUIRED:
            raise UserError(f"--{name} is required. {field.metadata.get('help', '')}".strip())
    return cls(**values)


class Parser(argparse.ArgumentParser):
    """Flags for the `option` fields of some dataclasses, as `--a_b` or `--a-b`. Only flags that were given are set."""

    def __init__(self, prog: str, description: str | None, *classes: Any) -> None:
        super().__init__(f"python -m {prog}", "%(prog)s [flags]", description, allow_abbrev=False)
        for cls in classes:
            self.add_options(cls)

    def add_options(self, cls: Any) -> None:
        kinds = typing.get_type_hints(cls)
        group = self.add_argument_group((cls.__doc__ or "flags").splitlines()[0].rstrip("."))
        for field in (field for field in dataclasses.fields(cls) if field.metadata):
            kind, rules = _unwrap(kinds[field.name])[0], field.metadata
            shape: dict[str, Any] = {"metavar": "|".join(map(str, rules["choices"])) or "X"}
            if kind is bool:
                shape = {"nargs": "?", "const": True, "metavar": "true|false"}
            elif typing.get_origin(kind) is tuple:
                shape["nargs"] = "+"
            default = "required" if field.default is REQUIRED else f"default: {field.default}"
            text = rules["help"] if field.default in (None, ()) else f"{rules['help']} ({default})"
            names = [f"--{field.name}", *rules["aliases"]]
            shape |= {"dest": field.name, "default": argparse.SUPPRESS}
            group.add_argument(*names, help=text.replace("%", "%%"), **shape)
            if (dashed := f"--{field.name.replace('_', '-')}") not in names:
                group.add_argument(dashed, help=argparse.SUPPRESS, **shape)

    def read(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        flags, extra = self.parse_known_args(argv)
        if extra:
            word = extra[0].split("=")[0]
            known = [
                name for action in self._actions if action.help != argparse.SUPPRESS for name in action.option_strings
            ]
            hint = nearest(word, known) if word.startswith("-") else ""
            raise UserError(f"unknown {'flag' if word.startswith('-') else 'argument'} {word}.{hint}")
        return flags

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse(cls: type[T], prog: str, description: str | None, argv: Sequence[str] | None = None) -> T:
    """The settings of a command that has flags alone."""
    return build(cls, Parser(prog, description, cls).read(argv))


def find_config(name: str | Path, presets: Path) -> Path:
    """A YAML file by its path, or by the name of a preset in the folder `presets`."""
    known = {path.stem: path for path in presets.glob("*.yaml")}
    if (path := user_path(name)).is_file():
        return path
    if (stem := str(name).removesuffix(".yaml")) in known:
        return known[stem]
    raise UserError(f"the config {name} is neither a file nor a preset.{nearest(path.stem, known)}")


def as_data(*settings: Any) -> dict[str, Any]:
    """The fields of some dataclasses as one flat mapping that JSON and YAML can hold."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, Path) else value

    return {name: plain(value) for one in settings for name, value in dataclasses.asdict(one).items()}
