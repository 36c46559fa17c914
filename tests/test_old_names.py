"""A program written against the first release keeps working: its import paths, names and arguments all remain.

released_names.txt lists each module of that release, and below it its names with their parameters.
"""

import functools
import importlib
import inspect
import subprocess
import sys

import pytest

from tests.support import ROOT


def released():
    modules = {}
    for line in (ROOT / "tests" / "released_names.txt").read_text().splitlines():
        if not line.startswith(" "):
            names = modules.setdefault(line, [])
        else:
            names.append(line.strip())
    return modules


def assert_takes(function, old_parameters):
    """Calls by position and by keyword both still bind, each argument to the parameter that it had."""
    by_position, _, by_keyword = old_parameters.partition("*")
    positional = by_position.replace(",", " ").split()
    keywords = dict.fromkeys(by_keyword.replace(",", " ").split())
    signature = inspect.signature(function)
    parameters = [one for one in signature.parameters.values() if one.name != "self"]
    signature = signature.replace(parameters=parameters)
    bound = signature.bind(*positional, **keywords).arguments
    assert all(bound.get(name) == name for name in positional), f"{function} was ({old_parameters})"


@pytest.mark.parametrize(("module", "names"), released().items(), ids=released())
def test_released_names_remain(module, names):
    module = importlib.import_module(module)
    for entry in names:
        name, has_parameters, parameters = entry.partition("(")
        found = functools.reduce(getattr, name.split("."), module)
        if has_parameters:
            assert_takes(found, parameters.removesuffix(")"))


def test_an_old_path_is_the_module_itself_in_each_form_of_import():
    program = """if True:
        import sys
        import common.config
        from common import files
        from muse_sft.flags import read_flags
        import korean_llm
        assert common.config is sys.modules["common.cli.flags"] and files.__name__ == "common.io.files"
        assert read_flags.__module__ == "muse_sft.settings"
        assert korean_llm.corpus.__spec__.name == "korean_llm.data.sources"
        assert not hasattr(korean_llm, "no_such_module") and "torch" not in sys.modules"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
