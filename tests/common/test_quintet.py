"""The `quintet` command, and a run's first screen."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support import losses
from tests.test_project import COMMANDS

TINY = ("--config", "tiny", "--max_seq_len", "16", "--train_data", "a.bin", "--max_steps", "2")


@pytest.fixture
def quintet(tmp_path):
    """Runs the command as pip installs it, in a folder that has a common.py of the user's."""
    script = tmp_path / "bin" / "quintet"
    script.parent.mkdir()
    script.write_text("from common.quintet import run\nrun()\n")
    (tmp_path / "common.py").write_text("raise SystemExit('the common.py of the user was imported')\n")
    np.arange(500, dtype="<u2").tofile(tmp_path / "a.bin")

    def call(*words, status=0):
        result = subprocess.run([sys.executable, script, *words], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stdout + result.stderr

    return call


def test_alone_it_lists_every_command(quintet):
    listed, package = set(), None
    for line in quintet().splitlines()[4:]:
        if line.startswith("  "):
            listed.add(f"{package}.{line.split()[0]}")
        elif line:
            package = line.partition(":")[0]
    assert listed == set(COMMANDS)


def test_help_has_the_commands_own_name_and_idle_flags_last(quintet):
    text = quintet("korean_llm", "pretrain", "--help")
    assert text.startswith("usage: quintet korean_llm pretrain [flags]")
    assert "--train_data FILE" in text and "--save_interval STEPS" in text
    assert text.rpartition("\n  --")[2].startswith("use_flash_attn")


def test_a_mistyped_name_gets_the_right_one(quintet):
    assert "Did you mean korean_llm?" in quintet("korean-llm", "pretrain", status=2)
    assert "Did you mean pretrain?" in quintet("korean_llm", "pretrian", status=2)


def test_workers_train_beside_a_common_py_and_the_first_screen_is_short(quintet, tmp_path):
    text = quintet("workers", "--nproc_per_node", "2", "-m", "korean_llm.pretrain", *TINY)
    assert len(losses(tmp_path / "checkpoints")) == 2
    first_screen = text.partition("step       2")[0]
    assert len(first_screen.splitlines()) <= 16
    assert "max_steps=2" in first_screen and "seed=" not in first_screen and "join_seconds" not in first_screen
