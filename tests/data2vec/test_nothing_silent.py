"""Images of over 8 bits, values that make no sense, our own advice, and the launch script's settings."""

import json
import os
import re
import shutil
import struct
import subprocess
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from common.cli.errors import Halt, UserError
from data2vec import train
from data2vec.compat.hydra import jobs_of, parse_value
from data2vec.data.images import Reader, Unreadable, bits_needed
from data2vec.data.sampler import Epochs
from data2vec.settings import Data, Output
from tests.data2vec.runs import GROUP, pretrain, pretraining
from tests.support import ROOT, losses

RAMP = np.arange(256, dtype=np.uint16).reshape(16, 16)


def write_wide_colour_png(path, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b""))


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_images_keep_their_contrast(tmp_path, bits):
    for name in ("grey.png", "grey.tif"):
        Image.fromarray(RAMP << (bits - 8)).save(tmp_path / name)
        assert np.array_equal(np.asarray(Reader(bits=bits).read(tmp_path / name))[..., 0], RAMP)
    colours = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=-1)
    write_wide_colour_png(tmp_path / "colour.png", colours << (bits - 8))
    assert np.array_equal(Reader(bits=bits).read(tmp_path / "colour.png"), colours)
    assert {bits_needed(path) for path in tmp_path.iterdir()} == {bits}


def test_one_depth_for_all_images(tmp_path):
    Image.fromarray(RAMP << 4).save(tmp_path / "a.png")
    assert np.asarray(Reader(bits=16).read(tmp_path / "a.png")).max() == 15
    with pytest.raises(Unreadable, match="over the 10 bits"):
        Reader(bits=10).read(tmp_path / "a.png")


def test_a_run_of_the_first_release_keeps_16_bits(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/data2vec/stored/stopped-pretraining", tmp_path / "case")
    monkeypatch.chdir(folder)
    Image.fromarray(RAMP << 4).save(folder / "images/train/disc/00001.png")
    train.main(" ".join(json.loads((folder / "case.json").read_text())["command"]).split()[1:])
    assert (folder / "run/hydra_train.log").read_text().count("An earlier release began this run") == 1
    assert json.loads((folder / "run/settings.json").read_text())["task.image_bits"] == 16


@pytest.mark.parametrize("value", ["1]", "[1,2]]", "1),2", "[1,2)", "[1,2", "{a:1"])
def test_an_unmatched_bracket_is_refused(value):
    with pytest.raises(UserError, match="closes nothing|lacks a closing"):
        jobs_of([f"a.b={value}"], multirun=True)


@pytest.mark.parametrize(("value", "text"), [("(a)b", "(a)b"), ("a(1)", "a(1)"), ("'a]'", "a]"), (r"a\)", "a)")])
def test_matched_quoted_and_escaped_brackets_are_text(value, text):
    [[override]] = jobs_of([f"a.b={value}"], multirun=False)
    assert parse_value(override.text) == text


@pytest.mark.parametrize(
    "override",
    ["dataset.batch_size=1e12", "optimization.update_freq=[1e12]", f"{GROUP}optimizer.adam_eps=0", "model.norm_eps=0"],
)
def test_nonsense_values_are_refused(override):
    with pytest.raises(UserError, match="must be at (most|least)"):
        train.read_command_line(["-cn", "tiny", "task.data=images", override])


def test_a_dry_run_does_not_swallow_another_exit(shapes, tmp_path, monkeypatch):
    def exit_with_5(*_):
        raise SystemExit(5)

    monkeypatch.setattr(Epochs, "load", exit_with_5)
    with pytest.raises(SystemExit, match="5"):
        pretrain(shapes, tmp_path, "--dry_run")


def test_the_advice_after_running_out_of_memory_goes_on(shapes, pretrained, tmp_path, monkeypatch):
    def exhausted_after_a_save(sampler, part):
        if len(part.indices) > 4 and part.epoch:
            raise torch.cuda.OutOfMemoryError
        return load(sampler, part)

    load = Epochs.load
    monkeypatch.setattr(Epochs, "load", exhausted_after_a_save)
    command = pretraining(shapes, tmp_path, "dataset.num_workers=0")
    with pytest.raises(Halt, match="out of memory") as error:
        train.main(command)
    advice = re.search(r"dataset.batch_size=[^;]*", str(error.value))[0]
    train.main([*command, *advice.split()])
    assert "Resuming from" in (tmp_path / "hydra_train.log").read_text()
    assert losses(tmp_path) == pytest.approx(losses(pretrained), rel=1e-4)


def submitted(folder, **variables):
    """The trainer's arguments and environment, as the batch script hands them to srun."""
    srun = folder / "srun"
    srun.write_text('#!/bin/sh\nprintf "%s\\0" "$@" >arguments\nenv -0 >environment\n')
    srun.chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "QUINTET_ROOT": str(ROOT), "PYTHON": "true", **variables}
    subprocess.run(["bash", ROOT / "scripts/data2vec.sbatch"], env=env, cwd=folder, check=True)
    arguments = (folder / "arguments").read_text().split("\0")[:-1]
    environment = dict(line.split("=", 1) for line in (folder / "environment").read_text().split("\0")[:-1])
    return arguments[arguments.index("data2vec.train") + 1 :], environment


def test_the_batch_script_keeps_the_originals_settings(tmp_path):
    (tmp_path / "data").mkdir()
    for name in "AB":
        (tmp_path / name).write_text(f"export SOURCED=${{SOURCED}}{name}")
    arguments, environment = submitted(tmp_path, NCCL_IB_HCA="mine", ACTIVATE="./A:./B")
    names = ("HSA_FORCE_FINE_GRAIN_PCIE", "MIOPEN_FIND_MODE", "NCCL_IB_DISABLE", "NCCL_IB_HCA", "SOURCED")
    assert [environment[name] for name in names] == ["1", "3", "0", "mine", "AB"]
    assert "task.data='data'" in arguments


@pytest.mark.parametrize("path", ["a${b}", "Bob's, old", "a], b"])
def test_the_batch_script_passes_any_path(tmp_path, monkeypatch, path):
    arguments, environment = submitted(tmp_path, DATA=path, OUT=path)
    monkeypatch.setattr(os, "environ", environment)
    _, [(config, _)] = train.read_command_line(arguments)
    assert (str(config[Data].root), str(config[Output].save_dir)) == (path, path)
