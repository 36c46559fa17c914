import math
from types import SimpleNamespace

import pytest

from common.cli.log import Log
from common.cluster.group import Group
from common.resume.checkpoints import CheckpointFolder
from common.resume.search import Archive
from common.train.validation import BestScore


@pytest.mark.parametrize(
    ("rule", "wins"),
    [
        ({}, [False, True, False, False, True, False]),
        ({"maximize": True, "ties_win": True}, [False, True, True, True, False, False]),
    ],
)
def test_which_scores_are_best(rule, wins):
    best = BestScore({}, **rule)
    assert [best.update(score) for score in (math.nan, 2, 2, 3, 1, math.inf)] == wins


def test_only_a_change_of_known_data_resets_the_best_whose_checkpoint_is_kept(tmp_path, capsys):
    for name in ("3.pt", "best.pt"):
        (tmp_path / name).write_text(name)
    checkpoints = CheckpointFolder(tmp_path, r"(\d+)\.pt", "best.pt", lambda path: 3)
    run = SimpleNamespace(log=Log(), group=Group(), checkpoints=checkpoints, archive=Archive(tmp_path))
    saved = {"best_val_loss": 1.0, "best_step": 3}  # as saved without a fingerprint
    best = BestScore(saved, companions=["best_step"])
    for _ in range(2):
        best.measure_on("easy", run, step=4)
    assert not best.update(2.0) and not capsys.readouterr().out
    best.measure_on("hard", run, step=6)
    assert best.update(2.0) and "best_step" not in saved
    assert "was easy and is now hard" in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("*.pt")] == ["3.pt"]
    assert (run.archive.path / "best.pt").read_text() == "best.pt"


def test_patience_counts_the_scores_since_the_best():
    best = BestScore({}, patience_key="stale")
    assert [(best.update(score), best.scores_since_best)[1] for score in (2, 3, math.nan, 1, 1)] == [0, 1, 2, 0, 1]
