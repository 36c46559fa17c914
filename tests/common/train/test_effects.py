"""The core's random and optional features do something: each test fails if its feature is switched off."""

import os
import re
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from common.io.files import atomic
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedBlock, FusedDecoder
from tests.common import toy
from tests.effects import ROUNDING, changed_weights, gradient_change, gradient_norm
from tests.support import losses, rows, run

ONE_STEP = ("--steps", 1, "--accumulation", 2)
# The weights never move and each step has the same row, so only dropout can change the loss.
STANDING_STILL = ("--lr", 0, "--samples", 1, "--accumulation", 1, "--steps", 4, "--save_every", 1)


def train(folder, *flags):
    with mock.patch.object(sys, "argv", ["toy", "--out", str(folder), *map(str, flags)]):
        toy.main()
    return folder


@pytest.mark.parametrize("name", ["embedding_dropout", "attention_dropout", "ffn_dropout"])
def test_each_dropout_acts_in_training_only(name):
    config = DecoderConfig(
        vocab_size=31, hidden_size=32, layers=2, heads=2, kv_heads=1, head_size=16, intermediate_size=48
    )
    plain = FusedDecoder(config)
    model = FusedDecoder(replace(config, **{name: 0.5}))
    model.load_state_dict(plain.state_dict())
    ids = torch.arange(16).view(2, 8)
    expected = plain(ids)

    assert torch.equal(model.eval()(ids), expected)
    assert (model.train()(ids) - expected).norm() > ROUNDING * expected.norm()


def test_dropout_is_new_in_each_step_and_absent_from_validation(tmp_path):
    plain = train(tmp_path / "plain", *STANDING_STILL)
    noisy = train(tmp_path / "noisy", *STANDING_STILL, "--dropout", 0.5)

    assert len(set(losses(plain))) == 1
    assert len(set(losses(noisy))) == 4  # so it also comes back after each validation
    assert losses(noisy, "val_loss") == losses(plain, "val_loss")


def test_no_two_ranks_steps_or_micro_batches_share_their_noise(tmp_path):
    result = run("tests.common.noise", "--out", tmp_path, "--steps", 3, "--accumulation", 2, ranks=2)
    draws = re.findall(r"draw (\d+)", result.out)
    assert len(draws) == 2 * 3 * 2
    assert len(set(draws)) == len(draws)


def test_activation_checkpointing_runs_the_blocks_again_with_the_same_dropout(tmp_path):
    calls = {}
    for recompute in ("false", "true"):
        with mock.patch.object(FusedBlock, "forward", autospec=True, side_effect=FusedBlock.forward) as forward:
            train(tmp_path / recompute, *ONE_STEP, "--dropout", 0.5, "--recompute", recompute)
        calls[recompute] = forward.call_count

    assert calls["true"] - calls["false"] == 2 * 2  # blocks x micro-batches
    assert gradient_change(tmp_path / "true", tmp_path / "false") < 1e-6


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_adam_gets_the_clipped_gradient_without_the_loss_scale(tmp_path, precision):
    train(tmp_path, "--steps", 1, "--precision", precision)
    assert losses(tmp_path, "grad_norm")[0] > 1.1
    assert gradient_norm(tmp_path) == pytest.approx(1.0, rel=1e-4)


def test_fp16_logs_the_norm_without_the_loss_scale(tmp_path):
    wide = train(tmp_path / "fp32", "--steps", 1)
    narrow = train(tmp_path / "fp16", "--steps", 1, "--precision", "fp16")
    assert losses(narrow, "grad_norm") == pytest.approx(losses(wide, "grad_norm"), rel=0.01)


def test_fp16_resumes_with_the_loss_scale_that_an_overflow_left(tmp_path):
    flags = ("--precision", "fp16", "--nan_at", 1, 2, 4)
    unbroken = train(tmp_path / "unbroken", *flags, "--steps", 5)
    train(tmp_path / "resumed", *flags, "--steps", 3)
    resumed = train(tmp_path / "resumed", *flags, "--steps", 5)

    log = (resumed / "train.log").read_text()
    assert "after step 3" in log
    assert re.findall(r"loss scale is now (\d+)", log) == ["32768", "16384", "8192"]
    assert [row.get("skipped") for row in rows(resumed)] == [1, 2, None, 3, None]
    assert not changed_weights(resumed, unbroken)


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_write_is_synced_before_it_takes_its_name_and_the_name_after(tmp_path, monkeypatch, is_folder):
    target = tmp_path / "saved"
    synced = []

    def record_sync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, target.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    with atomic(target, folder=is_folder) as temporary:
        file = temporary / "tensors" if is_folder else temporary
        file.write_text("data")

    for path in (target, *target.glob("*")):
        assert (path.stat().st_ino, False) in synced
    assert (tmp_path.stat().st_ino, True) in synced
