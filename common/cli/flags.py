"""Settings are frozen dataclasses. A value comes from the flag, else the YAML, else the default."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from common.cli.errors import UserError, nearest
from common.cli.yaml_file import Section
from common.io.files import user_path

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
    value: str | None = None,
    idle: bool = False,
    check: Callable[[Any], object] | None = None,
) -> Any:
    """A dataclass field that is a flag and a YAML key (named `key`, if that differs).

    Its type is bool, int, float, str, Path, a tuple of one of them, or any of these `| None`.
    `value` is what --help calls its value, where the name does not tell. An `idle` flag has no effect.
    `check` is called with a given value, and raises ValueError or LookupError if that is wrong.
    """
    rules = {"help": help, "choices": choices, "least": least, "most": most, "key": key, "aliases": aliases}
    return dataclasses.field(default=default, metadata={**rules, "value": value, "idle": idle, "check": check})


def _field_types(cls: Any) -> dict[str, Any]:
    """A dataclass's annotations as types. Python 3.9 cannot evaluate `X | None`, so there it is read as Optional[X]."""
    if sys.version_info >= (3, 10):
        return typing.get_type_hints(cls)
    annotations = {field.name: field.type for field in dataclasses.fields(cls)}
    for name, text in annotations.items():
        if isinstance(text, str) and text.endswith(" | None"):
            annotations[name] = f"Optional[{text.removesuffix(' | None')}]"
    names = {**vars(sys.modules[cls.__module__]), "Optional": typing.Optional}
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=annotations), names)


def _unwrap_optional(kind: Any) -> tuple[Any, bool]:
    """The type inside `X | None`, and whether None is allowed."""
    if type(None) in typing.get_args(kind):
        inner = next(part for part in typing.get_args(kind) if part is not type(None))
        return inner, True
    return kind, False


def convert(value: Any, kind: Any, what: str) -> Any:
    """A flag's text or a YAML value as the type `kind`. If it is not one, the error message starts with `what`."""
    kind, optional = _unwrap_optional(kind)
    if value is None and optional:
        return None
    if typing.get_origin(kind) is tuple:
        return _convert_tuple(value, kind, what)
    if kind is bool and str(value).lower() in BOOLEANS:
        return BOOLEANS[str(value).lower()]
    if isinstance(value, (str, int, float, Path)) and not isinstance(value, bool):
        text = str(value)
        if kind is str:
            return text
        if kind is Path and text:
            return user_path(text)
        if kind in (int, float):
            number = _finite_number(text)
            if number is not None and kind(number) == number:  # 1e3 is a whole number, and 1.5 is not
                return kind(number)
    found = "empty" if value is None else repr(value)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}.get(kind, "text")
    raise UserError(f"{what} is {found}, but must be {wanted}.")


def _convert_tuple(value: Any, kind: Any, what: str) -> tuple[Any, ...]:
    """For `tuple[X, ...]` or `tuple[X, X]`. A single value stands for a list of one."""
    item_kinds = typing.get_args(kind)
    items = value if isinstance(value, (list, tuple)) else [value]
    if item_kinds[-1] is not Ellipsis and len(items) != len(item_kinds):
        raise UserError(f"{what} is {value!r}, but must be {len(item_kinds)} values.")
    return tuple(convert(item, item_kinds[0], what) for item in items)


def _finite_number(text: str) -> float | None:
    try:
        number = float(text)
        if not math.isfinite(number):
            return None
        return int(text) if text.lstrip("-").isdecimal() else number  # a float would round a long integer
    except ValueError:
        return None


def _checked(field: dataclasses.Field[Any], value: Any, kind: Any, what: str) -> Any:
    """The converted value, which must be among the field's choices and within its bounds."""
    value = convert(value, kind, what)
    if value is None:
        return None
    rules = field.metadata
    items = value if isinstance(value, tuple) else [value]
    for item in items:
        if rules.get("choices") and item not in rules["choices"]:
            raise UserError(f"{what} is {item!r}, which is not a choice.{nearest(item, rules['choices'])}")
        if rules.get("least") is not None and item < rules["least"]:
            raise UserError(f"{what} is {item}, but must be at least {rules['least']}.")
        if rules.get("most") is not None and item > rules["most"]:
            raise UserError(f"{what} is {item}, but must be at most {rules['most']}.")
        if rules.get("check"):
            try:
                rules["check"](item)
            except (ValueError, LookupError) as error:
                raise UserError(f"{what} is {item!r}: {error}.") from None
    return value


def _yaml_key(field: dataclasses.Field[Any]) -> str:
    return field.metadata.get("key") or field.name


def keys_of(*classes: Any) -> set[str]:
    """The YAML keys of these dataclasses."""
    return {_yaml_key(field) for cls in classes for field in dataclasses.fields(cls)}


def refuse_unknown(section: Section, known: Collection[str]) -> None:
    for key in section:
        if key not in known:
            raise UserError(f"{section.where(key)}: unknown key {key}.{nearest(key, known)}")


def build(cls: type[T], flags: argparse.Namespace | None = None, *sections: Mapping[str, Any]) -> T:
    """An instance of the dataclass, each field from the flag, else the first section that has it, else its default."""
    kinds = _field_types(cls)
    given = vars(flags) if flags else {}
    values = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        name = field.name
        key = _yaml_key(field)
        section = next((section for section in sections if key in section), None)
        if name in given:
            values[name] = _checked(field, given[name], kinds[name], f"--{name}")
        elif section is not None:
            what = f"{section.where(key)}: {key}" if isinstance(section, Section) else key
            values[name] = _checked(field, section[key], kinds[name], what)
        elif field.default is REQUIRED and field.default_factory is REQUIRED:
            raise UserError(f"--{name} is required. {field.metadata.get('help', '')}".strip())
    return cls(**values)


def _value_name(name: str, kind: Any) -> str:
    """The name of a flag's value in --help, such as FILE or STEPS. It follows from the flag's type and last word."""
    item_kind = typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else kind
    last_word = name.rpartition("_")[2]
    if last_word in ("dir", "folder"):
        return "DIR"
    if item_kind is Path:
        return "FILE"
    if item_kind is int and last_word in ("interval", "every"):
        return "STEPS"
    return last_word.upper()


def _add_flag(group: argparse._ArgumentGroup, field: dataclasses.Field[Any], kind: Any) -> None:
    """Adds `--a_b` for one `option` field, and `--a-b` as a spelling that --help does not list."""
    rules = field.metadata
    options: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS}
    if kind is bool:
        options.update(nargs="?", const=True, metavar="true|false")
    else:
        options["metavar"] = "|".join(map(str, rules["choices"])) or rules["value"] or _value_name(field.name, kind)
        if typing.get_origin(kind) is tuple:
            options["nargs"] = "+"

    help_text = rules["help"]
    if field.default is REQUIRED:
        help_text += " (required)"
    elif field.default not in (None, ()):
        help_text += f" (default: {field.default})"

    names = [f"--{field.name}", *rules["aliases"]]
    group.add_argument(*names, help=help_text.replace("%", "%%"), **options)
    dashed = "--" + field.name.replace("_", "-")
    if dashed not in names:
        group.add_argument(dashed, help=argparse.SUPPRESS, **options)


def is_quintet() -> bool:
    """Whether this process was started as the `quintet` command."""
    return Path(sys.argv[0]).name == "quintet"


class Parser(argparse.ArgumentParser):
    """Flags for the `option` fields of some dataclasses, as `--a_b` or `--a-b`. Only flags that were given are set."""

    def __init__(self, prog: str, description: str | None, *classes: Any) -> None:
        name = f"quintet {prog.removeprefix('common.').replace('.', ' ')}" if is_quintet() else f"python -m {prog}"
        super().__init__(prog=name, usage="%(prog)s [flags]", description=description, allow_abbrev=False)
        self.idle_flags = self.add_argument_group("Accepted from the original's command line, without effect")
        for cls in classes:
            self.add_options(cls)

    def add_options(self, cls: Any) -> None:
        """Adds a dataclass's flags as one group of --help, under the first line of its docstring."""
        kinds = _field_types(cls)
        title = (cls.__doc__ or "flags").splitlines()[0].rstrip(".")
        group = self.add_argument_group(title)
        for field in dataclasses.fields(cls):
            if field.metadata:
                kind, _ = _unwrap_optional(kinds[field.name])
                _add_flag(self.idle_flags if field.metadata["idle"] else group, field, kind)

    def format_help(self) -> str:
        self._action_groups.sort(key=lambda group: group is self.idle_flags)
        return super().format_help()

    def _with_boolean_values(self, argv: Sequence[str]) -> list[str]:
        """`--flag WORD` as `--flag=true WORD`, where WORD is no truth value and so is a positional argument."""
        words = list(argv)
        if all(action.option_strings for action in self._actions):
            return words
        booleans: set[str] = set()
        for action in self._actions:
            if action.nargs == "?" and action.const is True:
                booleans.update(action.option_strings)
        for index, following in enumerate(words[1:]):
            if words[index] == "--":
                break
            if words[index] in booleans and following.lower() not in BOOLEANS:
                words[index] += "=true"
        return words

    def read(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        """Like `parse_args`, but the error for an unknown flag suggests the nearest known one."""
        words = self._with_boolean_values(sys.argv[1:] if argv is None else argv)
        flags, extra = self.parse_known_args(words)
        if not extra:
            return flags
        word = extra[0].split("=")[0]
        if not word.startswith("-"):
            raise UserError(f"unknown argument {word}.")
        known: list[str] = []
        for action in self._actions:
            if action.help != argparse.SUPPRESS:
                known += action.option_strings
        raise UserError(f"unknown flag {word}.{nearest(word, known)}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse(cls: type[T], prog: str, description: str | None, argv: Sequence[str] | None = None) -> T:
    """The settings of a command that takes flags and no YAML file."""
    return build(cls, Parser(prog, description, cls).read(argv))


def find_config(name: str | Path, presets: Path) -> Path:
    """A YAML file by its path, or by the name of a preset in the folder `presets`."""
    known = {path.stem: path for path in presets.glob("*.yaml")}
    path = user_path(name)
    if path.is_file():
        return path
    stem = str(name).removesuffix(".yaml")
    if stem in known:
        return known[stem]
    raise UserError(f"the config {name} is neither a file nor a preset.{nearest(path.stem, known)}")


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def as_data(*settings: Any) -> dict[str, Any]:
    """The fields of some dataclasses as one flat mapping that JSON and YAML can hold."""
    data = {}
    for group in settings:
        data.update(_as_json(dataclasses.asdict(group)))
    return data


def defaults_of(*classes: Any) -> dict[str, Any]:
    """The defaults of some dataclasses' fields, in the form of `as_data`."""
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    return {field.name: _as_json(field.default) for field in fields if field.default is not REQUIRED}
