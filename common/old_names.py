"""Keeps the import paths of the first release, whose packages were flat."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old name the very module of the new name, so that patching either reaches the code."""

    def __init__(self) -> None:
        self.new_names: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in self.new_names else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what `sys.modules` holds after this call.
        sys.modules[module.__name__] = importlib.import_module(self.new_names[module.__name__])


_finder = _Finder()
sys.meta_path.append(_finder)


def keep_old_names(package: str, moved: Mapping[str, str]) -> None:
    """`moved` has each module's new name by its old one, both without the package's."""
    for old, new in moved.items():
        _finder.new_names[f"{package}.{old}"] = f"{package}.{new}"

    def old_attribute(name: str) -> ModuleType:
        """`package.old` without an import of its own, which worked once another module had imported it."""
        if name not in moved:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    vars(sys.modules[package])["__getattr__"] = old_attribute
