"""Promises about the project as a whole."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run

TRAINERS = ("korean_llm", "muse_sft", "modelw", "speech_llm", "data2vec")
FOLDERS = {name: ROOT / name for name in (*TRAINERS, "common")} | {"quintet_kernels": ROOT / "kernels/quintet_kernels"}
PEERS = {"transformers", "swift", "fairseq", "deepspeed", "transformer_engine", "torchao", "liger_kernel"}
# A pretrained codec and a speech recogniser come through transformers, as an extra.
PRETRAINED = {ROOT / "common/models/mimi.py", ROOT / "speech_llm/models/whisper.py"}
COMMANDS = sorted(
    f"{name}.{path.stem}"
    for name in (*TRAINERS, "common")
    for path in FOLDERS[name].glob("*.py")
    if '\nif __name__ == "__main__"' in path.read_text()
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
    command = ROOT / "common/quintet.py"  # it finds the trainers by name
    assert not [path for path in FOLDERS["common"].rglob("*.py") if names.search(path.read_text()) and path != command]


def test_kernels_is_not_a_package_because_pypi_has_one_of_that_name():
    assert FOLDERS["quintet_kernels"].is_dir() and not (ROOT / "kernels/__init__.py").exists()


def test_help_answers_without_loading_torch():
    assert {f"{name}.evaluate" for name in TRAINERS} < set(COMMANDS)
    result = subprocess.run([sys.executable, "-c", HELP, *COMMANDS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistake_exits_with_2_and_a_message(command):
    assert "error: " in run(command, "--no_such_flag", status=2).err


def test_the_plain_decoder_imports_no_kernel():
    code = "import sys, common.models.reference; assert 'quintet_kernels' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_kernels_modules_import_each_other_in_no_cycle():
    """Imports by `importlib` count too. A package's `__init__` only gathers names, and is left out."""
    folder = FOLDERS["quintet_kernels"]
    modules = {".".join(path.relative_to(folder.parent).with_suffix("").parts): path for path in folder.rglob("*.py")}
    modules["quintet_kernels.gpu"] = folder / "gpu/__init__.py"
    graph = {}
    for name, path in modules.items():
        used = set(re.findall(r'import_module\("([\w.]+)"', path.read_text()))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = {f"{node.module}.{alias.name}" for alias in node.names} & set(modules)
                used |= named or {node.module}
        graph[name] = used & set(modules)
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("quintet_kernels.operand") < order.index("quintet_kernels.toolchain")


@pytest.mark.parametrize("name", TRAINERS)
def test_a_recipe_a_model_and_the_loop_can_be_read_in_one_sitting(name):
    recipes = list(FOLDERS[name].glob("recipe*.py"))
    assert recipes and all(len(path.read_text().splitlines()) <= 300 for path in recipes)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_each_value(command):
    assert not re.findall(r"--\w+ X\b", run(command, "--help").out)
