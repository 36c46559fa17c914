"""Weights & Biases, against a stand-in module."""

import sys
import threading

import pytest

from common.log import Log
from modelw import tracking, training
from modelw.tracking import Tracker
from modelw.trainer import parser
from tests.modelw.tiny import flags
from tests.support import losses


class StandIn:
    def __init__(self):
        self.started, self.rows, self.finished = None, [], False

    def init(self, **start):
        self.started = start
        return self

    def log(self, values, step):
        self.rows.append((step, values))

    def finish(self):
        self.finished = True


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setitem(sys.modules, "wandb", module := StandIn())
    return module


def test_the_trainer_logs_under_the_originals_names(wandb, songs, tmp_path):
    list(training.train(parser().read([*map(str, flags(songs, tmp_path / "run")), "--wandb_project=mine"])))
    assert wandb.started["project"] == "mine" and wandb.finished
    names = [(step, list(values)) for step, values in wandb.rows[:2]]
    assert names == [(2, ["train/loss", "train/lr", "train/samples_per_sec"]), (2, ["val/loss"])]
    assert wandb.rows[0][1]["train/loss"] == losses(tmp_path / "run")[1]


def use(project="mine"):
    tracker = Tracker(project, None, {}, Log())
    tracker.send(1, {"train/loss": 1.0})
    tracker.close()


def test_a_hanging_service_is_left_behind(wandb, monkeypatch, capsys):
    answer = threading.Event()
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 0)
    wandb.init = lambda **_: answer.wait() and wandb
    use()
    assert "left behind" in capsys.readouterr().out and not wandb.rows
    answer.set()


def test_a_failing_service_is_a_warning(wandb, capsys):
    wandb.init = lambda **_: 1 / 0
    use()
    assert "training goes on without it: division by zero" in capsys.readouterr().out


def test_off_or_missing(wandb, monkeypatch, capsys):
    use("")
    assert wandb.started is None
    monkeypatch.setitem(sys.modules, "wandb", None)
    use()
    assert "Weights & Biases is off" in capsys.readouterr().out
