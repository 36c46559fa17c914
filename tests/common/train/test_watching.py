"""Spikes, the totals and clocks of metrics.jsonl, and NUMA binding."""

import os
import time
from types import SimpleNamespace

import pytest

from common.cli.log import Log
from common.cli.options import RunOptions
from common.cluster import host
from common.resume.writer import BackgroundWriter
from common.train import divergence, logging, validation
from common.train.job import Progress
from tests.common.train.test_effects import train
from tests.effects import changed_weights, last_state
from tests.support import losses, rows, run

SPIKY = ("--accumulation", 2, "--save_every", 100, "--spike_at", 18, 20, "--steps", 21)


def test_a_spike_is_skipped_and_counted_also_across_a_resume_on_two_ranks(tmp_path):
    applied = train(tmp_path / "off", *SPIKY)
    whole = train(tmp_path / "whole", *SPIKY, "--skip_spikes", 20)
    assert (last_state(applied).updates, last_state(whole).updates) == (21, 19)
    assert losses(whole, "spikes")[16:] == [0, 1, 1, 2, 2]

    for name in ("one", "two"):
        train(tmp_path / name, *SPIKY, "--skip_spikes", 20, "--steps", 19)
    assert not changed_weights(train(tmp_path / "one", *SPIKY, "--skip_spikes", 20), whole)
    result = run("tests.common.toy", "--out", tmp_path / "two", *SPIKY, "--skip_spikes", 20, ranks=2)
    assert "Update 20 is skipped as a spike" in result.out and "2 spikes so far" in result.out
    assert losses(tmp_path / "two")[-1] == pytest.approx(losses(whole)[-1], rel=1e-5)


def test_a_lasting_rise_stops_being_a_spike():
    run = SimpleNamespace(options=RunOptions(skip_spikes=5), log=Log(active=False))
    guard = divergence.DivergenceGuard(run, None, Progress(0, 0, 0, {}))
    assert not any(guard.should_skip(1.0, 1.0) for _ in range(divergence.NORM_WINDOW))
    verdicts = [guard.should_skip(1.0, 10.0) for _ in range(divergence.NORM_WINDOW)]
    assert verdicts == [True] * 64 + [False] * 64


def test_rows_count_tokens_through_a_resume_and_tell_the_time(tmp_path):
    before = time.time()
    train(tmp_path, "--steps", 2)
    train(tmp_path, "--steps", 4)
    assert losses(tmp_path, "tokens")[-1] == sum(3 + row % 7 for row in range(20))  # four steps are one epoch
    assert all(before - 0.001 <= row["time"] <= time.time() for row in rows(tmp_path))


def test_speed_leaves_out_validation_and_saving(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def tick():
        clock.now += 1
        return clock.now

    def slow(function):
        def call(*args):
            clock.now += 1000
            return function(*args)

        return call

    monkeypatch.setattr(logging, "time", SimpleNamespace(perf_counter=tick, time=time.time))
    monkeypatch.setattr(validation, "forward_passes", slow(validation.forward_passes))
    monkeypatch.setattr(BackgroundWriter, "wait", slow(BackgroundWriter.wait))
    train(tmp_path, "--steps", 4, "--save_every", 1)
    assert clock.now > 4000 and max(losses(tmp_path, "seconds")) < 100


@pytest.mark.parametrize(("allowed", "bound"), [(range(16), "0-3,8"), (range(2, 16), ""), ([0, 1, 2, 3, 8], "")])
def test_a_rank_binds_itself_unless_its_launcher_has(tmp_path, monkeypatch, allowed, bound):
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0" / "local_cpulist").write_text("0-3,8\n")
    calls = {}
    monkeypatch.setattr(host, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", calls.__setitem__)
    assert host.bind_to_gpu(SimpleNamespace(pci_domain_id=0, pci_bus_id=27, pci_device_id=0)) == bound
    assert calls.get(os.getpid()) == ({0, 1, 2, 3, 8} if bound else None)
