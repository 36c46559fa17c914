"""Unset, --engine is the cheapest that fits, and the banner says why."""

import re

import numpy as np
import pytest

from korean_llm import pretrain


@pytest.mark.parametrize(
    ("devices", "flags", "choice", "reason"),
    [
        ("8xB200", "", "ddp", "fits with a margin"),
        ("8xH100", "", "zero1", "ddp would take 71.8 GiB"),
        ("8xH100", "--batch_size 8", "ddp with activation checkpointing", "zero1 would take"),
        (
            "16xH100",
            "--d_model 4096 --d_ffn 14336 --n_layers 40 --batch_size 2",
            "hsdp",
            "zero1 with activation checkpointing would",
        ),
    ],
)
def test_the_choice(tmp_path, capsys, devices, flags, choice, reason):
    np.arange(10_000, dtype="<u2").tofile(tmp_path / "a.bin")
    files = ["--train_data", str(tmp_path / "a.bin"), "--checkpoint_dir", str(tmp_path)]
    with pytest.raises(SystemExit):
        pretrain.main([*files, "--config", "3b_pretrain", *flags.split(), "--dry_run", "--plan_for", devices])
    line = re.search(r"Engine: (.*?): (.*)", capsys.readouterr().out)
    assert line[1] == choice and reason in line[2]
