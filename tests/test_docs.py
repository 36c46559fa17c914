"""The docs' quick starts run, and every other command in them names a real module and real flags."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run
from tests.test_project import TRAINERS

PAGES = {path.stem: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}
OURS = "|".join([*TRAINERS, "common", "quintet_kernels", "scripts"])


def shell(script, cwd):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "QUINTET_NO_VENV": "1"}
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def as_modules(text):
    """`text` with each command on one line, and in the form `python -m PACKAGE.COMMAND`."""
    text = re.sub(r"\bquintet (plot|workers)\b", r"python -m common.\1", text.replace("\\\n", " "))
    return re.sub(rf"\bquintet ({OURS}) ([a-z_]+)", r"python -m \1.\2", text)


def run_block(script, cwd):
    """Runs each `quintet` or `python -m` line as if in the checkout, and returns the last one's result."""
    for folder in ("scripts", "tests"):
        (cwd / folder).symlink_to(ROOT / folder)
    for python, flag, *command in map(shlex.split, as_modules(script).splitlines()):
        assert (python, flag) == ("python", "-m")
        result = run(*command, cwd=cwd)
    return result


@pytest.mark.parametrize("name", TRAINERS)
def test_the_quick_start_runs(name, tmp_path):
    run_block(re.search(r"```bash\n(.*?)```", PAGES[name].read_text(), re.DOTALL)[1], tmp_path)
    assert list(tmp_path.rglob("metrics.jsonl"))


def test_the_readmes_demo_recites_its_text(tmp_path):
    assert "봄이 오면 강가에" in shell(f"bash '{ROOT}/scripts/demo.sh'", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS[1:])
def test_the_other_demos_run(name, tmp_path):
    shell(f"bash '{ROOT}/scripts/demo.sh' {name}", tmp_path)
    assert list(tmp_path.rglob("metrics.jsonl"))


def test_commands_use_real_flags(tmp_path):
    used = {}
    for page in PAGES.values():
        for module, rest in re.findall(rf"-m ((?:{OURS})\.[a-z_.0-9]*[a-z])\b([^`|\n]*)", as_modules(page.read_text())):
            used.setdefault(module, set()).update(re.findall(r" (--[a-z][\w.-]*\w)", rest.split(" -m ")[0]))
    assert len(used) > 20
    for module, flags in used.items():
        known = set(re.findall(r"--[\w.-]*\w", run(module, "--help", cwd=tmp_path).out))
        assert "--help" in known and flags <= known, f"{module} has no {flags - known or 'help'}"


@pytest.mark.parametrize("name", PAGES)
def test_links_and_scripts_exist(name):
    text = PAGES[name].read_text()
    links = [PAGES[name].parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    scripts = [ROOT / script for script in re.findall(r"\bscripts/[\w/]+\.(?:sh|sbatch|py)\b", text)]
    assert text.startswith("# ") and not [path for path in links + scripts if not path.exists()]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_headings(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", PAGES[name].read_text()):
        page = PAGES[name].parent / target if target else PAGES[name]
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
