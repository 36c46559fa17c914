"""The autotuner of CUDA graphs, and whole runs with them, on the CPU's tape."""

import pytest
import torch

from common.train import autotune
from tests.common import toy
from tests.data2vec import runs
from tests.effects import changed_weights
from tests.kernels import tape
from tests.support import losses, run

TAPE = "tests.kernels.tape"
DROPOUT = ("model.encoder_dropout=0.1", "model.attention_dropout=0.1", "optimization.update_freq=[2]")

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tape stands in for a GPU's graphs")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    from scripts.bench.data2vec_case import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"), 40)


@pytest.fixture
def tuned(images, tmp_path, monkeypatch, capsys):
    """Pretrains data2vec as if on a GPU, where a step takes `ms` with graphs and 10 without. Returns the line."""
    monkeypatch.setattr(autotune, "announce_graphs", lambda *_: True)
    measure = autotune._milliseconds

    def train(ms, steps=2):
        monkeypatch.setattr(autotune, "WARM_UP_STEPS", 0)
        monkeypatch.setattr(autotune, "SAMPLES", 1)
        monkeypatch.setattr(autotune, "_milliseconds", lambda e, b: measure(e, b) and (ms if e.graphs else 10))
        with tape.taped():
            runs.pretrain(images, tmp_path, "probe.images=0", f"optimization.max_update={steps}")
        (line,) = [line for line in capsys.readouterr().out.splitlines() if "CUDA graphs" in line]
        return line

    return train


@pytest.mark.parametrize(("ms", "verdict"), [(9.6, "on"), (9.8, "off")])
def test_graphs_must_be_clearly_faster_and_the_run_keeps_the_verdict(tuned, ms, verdict):
    assert f"CUDA graphs: {verdict}; a step's passes take {ms} ms with them, and 10.0 without" in tuned(ms)
    again = tuned(19.4 - ms, steps=3)
    assert f"CUDA graphs: {verdict};" in again and "as saved with the run" in again


def test_a_graph_that_loses_a_launch_is_dropped(tuned, monkeypatch):
    def replay_without_the_end(self):
        with torch.no_grad():
            for launch in self.launches[:-1]:
                launch()

    monkeypatch.setattr(tape.Tape, "replay", replay_without_the_end)
    assert "CUDA graphs: off; a replay changes the result by" in tuned(1.0)


def test_autotuning_leaves_no_trace_in_the_run(tuned, images, tmp_path):
    tuned(1.0, steps=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autotune, "announce_graphs", lambda *_: False)
        runs.pretrain(images, tmp_path / "plain", "probe.images=0", "optimization.max_update=3")
    assert not changed_weights(tmp_path, tmp_path / "plain")


def test_two_ranks_with_dropout_and_accumulation_get_the_plain_runs_bits(images, tmp_path):
    def train(folder, *more):
        flags = runs.pretraining(images, tmp_path / folder, *DROPOUT, "probe.images=0", *more)
        return run(TAPE, runs.TRAIN, *flags, "distributed_training.distributed_world_size=2", ranks=2)

    assert "CUDA graphs" not in train("plain").out
    assert "CUDA graphs: on" in train("graphs", "--cuda_graphs", "true").out
    assert losses(tmp_path / "graphs") == losses(tmp_path / "plain")
    assert not changed_weights(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.exhaustive
def test_a_stopped_run_of_padded_rows_goes_on_with_the_unbroken_runs_bits(tmp_path):
    flags = [toy.__name__, "--kernels", "triton", "--cuda_graphs", "true", "--dropout", 0.1, "--accumulation", 2]
    flags += ["--steps", 2, "--samples", 8, "--save_every", 100]

    def train(folder, *more, status=0):
        return run(TAPE, *flags, "--out", tmp_path / folder, *more, ranks=2, status=status)

    assert "CUDA graphs: on" in train("whole").out
    train("broken", "--signal_at", 1, 15, status=75)
    assert "(as saved with the run)" in train("broken").out
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert not changed_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ("--plan_for 2xH100", 0, "CUDA graphs: on if at the first start they give the same result, and are faster"),
        ("--plan_for 2xH100 --recompute true", 0, "CUDA graphs: off; activation checkpointing is on"),
        ("--plan_for 2xH100 --engine fsdp --cuda_graphs true", 2, "cannot run: the weights are sharded"),
        ("--cuda_graphs true", 2, "--cuda_graphs true cannot run: they need an NVIDIA GPU"),
    ],
)
def test_a_dry_run_says_whether_graphs_will_be_tried(tmp_path, flags, status, text):
    assert text in run(toy.__name__, "--out", tmp_path, "--dry_run", *flags.split(), status=status).text
