"""The trackers, against stand-in libraries."""

from tests.modelw.tiny import train
from tests.support import losses
from tests.trackers import StandIns, board_tags


def test_the_trainer_logs_to_wandb_under_the_originals_names(songs, tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    train(songs, tmp_path / "run", "--wandb_project=mine", "--wandb_run_name=first")
    [start] = libraries.calls("wandb", "start")
    assert (start["project"], start["name"]) == ("mine", "first") and libraries.calls("wandb", "finish")
    rows = libraries.calls("wandb", "log")
    names = [(row["step"], list(row["values"])) for row in rows[:2]]
    assert names == [(2, ["train/loss", "train/lr", "train/samples_per_sec"]), (2, ["val/loss"])]
    assert rows[0]["values"]["train/loss"] == losses(tmp_path / "run")[1]
    assert not libraries.calls("comet_ml", "start") and not (tmp_path / "run" / "tensorboard").exists()


def test_report_to_adds_the_others_and_an_empty_project_wins(songs, tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    out = train(songs, tmp_path / "run", "--report_to", "tensorboard", "wandb", "comet").out
    assert "val/loss" in libraries.tags("comet_ml") == board_tags(tmp_path / "run" / "tensorboard")
    assert "an empty --wandb_project turns it off" in out and not libraries.calls("wandb", "start")
