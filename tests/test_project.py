"""Promises about the project as a whole."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run

TRAINERS = ("korean_llm", "muse_sft", "modelw", "speech_llm", "data2vec")
FOLDERS = {name: ROOT / name for name in (*TRAINERS, "common")} | {"quintet_kernels": ROOT / "kernels/quintet_kernels"}
PEERS = {"transformers", "swift", "fairseq", "deepspeed", "transformer_engine", "torchao", "liger_kernel"}
# A pretrained codec and a speech recogniser come through transformers, as an extra.
PRETRAINED = {ROOT / "speech_llm/models/mimi.py", ROOT / "speech_llm/models/whisper.py"}
COMMANDS = sorted(
    f"{name}.{path.stem}"
    for name in (*TRAINERS, "common")
    for path in FOLDERS[name].glob("*.py")
    if 'if __name__ == "__main__"' in path.read_text()
)
HELP = """
import contextlib, importlib, io, sys
for name in sys.argv[1:]:
    sys.argv = [name, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        importlib.import_module(name).main()
    assert "usage:" in out.getvalue() and "torch" not in sys.modules, name
"""


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").split(".")[0]


@pytest.mark.parametrize("name", FOLDERS)
def test_imports_point_one_way(name):
    allowed = {name, "quintet_kernels"} | ({"common"} if name in TRAINERS else set())
    used = set()
    for path in FOLDERS[name].rglob("*.py"):
        used |= set(imports(path)) - ({"transformers"} if path in PRETRAINED else set())
    assert "torch" in used and not used & ({*FOLDERS, *PEERS, "scripts", "tests"} - allowed)


def test_the_core_names_no_trainer():
    names = re.compile("|".join(TRAINERS))
    assert not [path for path in FOLDERS["common"].rglob("*.py") if names.search(path.read_text())]


def test_kernels_is_not_a_package_because_pypi_has_one_of_that_name():
    assert FOLDERS["quintet_kernels"].is_dir() and not (ROOT / "kernels/__init__.py").exists()


def test_help_answers_without_loading_torch():
    assert {f"{name}.evaluate" for name in TRAINERS} < set(COMMANDS)
    result = subprocess.run([sys.executable, "-c", HELP, *COMMANDS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistake_exits_with_2_and_a_message(command):
    assert "error: " in run(command, "--no_such_flag", status=2).err


@pytest.mark.parametrize("name", FOLDERS)
def test_each_packages_docstring_is_a_map_of_its_files(name):
    for init in FOLDERS[name].rglob("__init__.py"):
        listed = re.findall(r"^([\w/]+)  ", ast.get_docstring(ast.parse(init.read_text())), re.MULTILINE)
        files = [path.stem for path in init.parent.glob("*.py") if path != init]
        folders = [f"{path.parent.name}/" for path in init.parent.glob("*/__init__.py")]
        assert sorted(listed) == sorted(files + folders), init


@pytest.mark.parametrize("name", [*TRAINERS, "common"])
def test_our_own_code_uses_no_old_import_path(name):
    old = "|".join(importlib.import_module(name).OLD_NAMES)
    pattern = re.compile(rf"from {name}\.({old}) import|from {name} import (\w+, )*({old})\b")
    paths = [path for folder in [*FOLDERS.values(), ROOT / "scripts"] for path in folder.rglob("*.py")]
    assert not [path for path in paths if pattern.search(path.read_text())]
