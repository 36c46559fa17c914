import math

import pytest

from common.cli.log import Log
from common.train.best_score import BestScore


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


def test_only_a_change_of_known_data_resets_the_best(capsys):
    notes = {"best_val_loss": 1.0, "best_step": 3}  # as saved without a fingerprint
    best = BestScore(notes, companions=["best_step"])
    for _ in range(2):
        best.measure_on("easy", step=4, log=Log())
    assert not best.update(2.0) and not capsys.readouterr().out
    best.measure_on("hard", step=6, log=Log())
    assert best.update(2.0) and "best_step" not in notes
    assert "was easy and is now hard" in capsys.readouterr().out
