"""The proof of a GPU runs through, and the kernels' values hold on the Triton of torch's CUDA wheel."""

import json
import os
import subprocess
import sys

import pytest

from tests.nullgpu.conftest import INSTALLATION, SCRIPT
from tests.support import ROOT

pytestmark = pytest.mark.exhaustive


def test_the_interpreters_tests_pass_on_the_wheels_triton(null_env):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"PYTHONPATH": str(INSTALLATION / "packages"), "PYTHONPYCACHEPREFIX": str(INSTALLATION / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    files = [f"tests/kernels/test_{name}.py" for name in ("attention", "fp8", "layers")]
    program = "import sys, pytest, triton; print(triton.__file__); sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", *files]
    result = subprocess.run(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    assert result.stdout.startswith(str(INSTALLATION))


def test_the_proof_runs_through_and_claims_no_speed(null_env, tmp_path):
    parts = ["check", "step", "resume", "tests"]
    command = ["bash", SCRIPT, "bash", ROOT / "scripts/prove_gpu.sh", tmp_path, *parts, "--tiny"]
    command += ["--text", ROOT / "scripts/demos/korean_llm.txt"]
    env = null_env | {"NULLGPU_COMPILE": "0", "NULLGPU_LOG": os.devnull}
    result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert {name: part["result"] for name, part in found.items()} == dict.fromkeys(parts, "ran")
    assert "This is the null GPU" in result.stdout and "tokens/s" not in result.stdout
