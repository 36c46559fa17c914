"""The trackers, the best checkpoint and pruning."""

import shutil

import pytest

from data2vec.compat.checkpoint_read import CheckpointFile
from tests.data2vec.runs import pretrain
from tests.trackers import StandIns, board_tags


@pytest.mark.parametrize(
    ("words", "wandb", "comet"),
    [
        (["common.wandb_project=mine", "common.tensorboard_logdir=tb"], ["mine"], []),
        (["common.wandb_project=mine", "common.comet_project=c", "common.report_to=[tensorboard,comet]"], [], ["c"]),
        (["--report_to", "tensorboard", "wandb", "comet"], [None], [None]),
    ],
)
def test_keys_and_the_flag_choose_the_trackers(words, wandb, comet, shapes, tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    pretrain(shapes, tmp_path / "run", "optimization.max_update=2", *words)
    assert [call["project"] for call in libraries.calls("wandb", "start")] == wandb
    assert [call["project_name"] for call in libraries.calls("comet_ml", "start")] == comet
    assert "train_inner/loss" in libraries.tags("wandb") | libraries.tags("comet_ml") == board_tags(tmp_path / "run/tb")


def test_other_validation_images_get_their_own_best_and_the_restored_file_stays(shapes, tmp_path, capsys):
    data = shutil.copytree(shapes, tmp_path / "data")
    out = tmp_path / "run"
    words = ["dataset.disable_validation=false", "dataset.valid_subset=val", "checkpoint.keep_interval_updates=1"]
    words += ["dataset.batch_size=2", "checkpoint.maximize_best_checkpoint_metric=true"]  # later losses are lower
    pretrain(data, out, *words, "optimization.max_update=2")
    next(path for path in sorted((data / "val").rglob("*")) if path.is_file()).unlink()
    shutil.rmtree(out / "resume")  # the file alone tells on what its best was measured
    pretrain(data, out, *words, f"checkpoint.restore_file={out / 'checkpoint_1_2.pt'}")
    assert "best checkpoint is chosen anew" in capsys.readouterr().out
    assert CheckpointFile.read(out / "checkpoint_best.pt").updates > 2
    assert sorted(path.name for path in out.glob("checkpoint_1_*.pt")) == ["checkpoint_1_2.pt", "checkpoint_1_6.pt"]
