"""Whole runs: resuming, ranks, files and logs."""

import shutil
import sys

import pytest
import torch
import yaml
from pytest import approx

import data2vec
from common.cli.errors import Diverged, Halt, UserError
from data2vec import recipe, train
from data2vec.compat import pt_file
from data2vec.compat.checkpoint_read import CheckpointFile
from data2vec.models.pretrainer import Pretrainer
from tests.data2vec.runs import (
    FAULTY,
    GROUP,
    IMAGE,
    TRAIN,
    assert_same_end,
    final_state,
    finetune,
    finetuning,
    log_lines,
    pretrain,
    pretraining,
)
from tests.support import Ranks, losses, rows, run, torchrun_envs

LAST = "checkpoint_last.pt"
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs torch 2.7")
DROPOUT = ["model.attention_dropout=0.1", "model.encoder_dropout=0.1", "model.end_drop_path_rate=0.2"]


def assert_same_run(out, expected):
    for key in ("loss", "grad_norm", "val_loss", "knn_accuracy"):
        assert losses(out, key) == approx(losses(expected, key), rel=1e-4), key


def checkpoint_names(out):
    return sorted(path.name for path in out.glob("*.pt"))


def test_a_run_leaves_fairseqs_files_and_lines(pretrained):
    assert checkpoint_names(pretrained) == ["checkpoint_2_4.pt", LAST]
    assert yaml.safe_load((pretrained / ".hydra" / "config.yaml").read_text())["model"]["_name"] == "data2vec_multi"
    assert [row["step"] for row in rows(pretrained, "images_per_s")] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in rows(pretrained, "knn_accuracy")] == [0, 2, 4, 6]
    first, second, _ = log_lines(pretrained, "train_inner")
    assert (first["epoch"], first["update"], first["num_updates"], first["lr_default"]) == (1, 0.667, "2", "0.002")
    assert (first["bsz"], first["sample_size"], first["masked_pct"], second["bsz"]) == ("8", "160", "0.625", "6")
    assert float(first["loss"]) == approx(sum(losses(pretrained)[:2]) / 2, abs=1e-3)
    assert float(first["loss"]) == approx(float(first["loss_cls"]) + float(first["loss_IMAGE_regression"]), abs=2e-3)
    assert first["ema_decay"] == "990.75" and {"target_var", "model_norm", "ema_norm", "gnorm", "wall"} < first.keys()
    assert [line["train_num_updates"] for line in log_lines(pretrained, "train")] == ["3", "6"]


def test_a_signal_to_one_rank_and_a_rerun_change_nothing(shapes, tmp_path):
    flags = [*DROPOUT, "dataset.batch_size=4", "dataset.num_workers=1"]
    run(TRAIN, *pretraining(shapes, tmp_path / "whole", *flags), ranks=2)
    cut = pretraining(shapes, tmp_path / "cut", *flags)
    result = run(FAULTY, *cut, ranks=2, env={"SIGNAL": "SIGTERM", "AFTER": "2"}, status=75)
    assert "step 3 is saved" in result.err and CheckpointFile.read(tmp_path / "cut" / LAST).updates == 3
    run(TRAIN, *cut, ranks=2)
    assert_same_end(tmp_path / "cut", tmp_path / "whole")
    for key in ("loss", "knn_accuracy"):
        assert losses(tmp_path / "cut", key) == losses(tmp_path / "whole", key)
    logged = ([line["loss"] for line in log_lines(tmp_path / name, "train_inner")] for name in ("cut", "whole"))
    assert next(logged) == next(logged)


def test_our_pt_file_alone_resumes_exactly(shapes, pretrained, tmp_path):
    pretrain(shapes, tmp_path / "named", f"checkpoint.restore_file={pretrained / 'checkpoint_2_4.pt'}")
    assert_same_end(tmp_path / "named", pretrained)
    shutil.copytree(pretrained, tmp_path / "found", ignore=shutil.ignore_patterns("resume"))
    (tmp_path / "found" / LAST).write_bytes(b"torn")
    pretrain(shapes, tmp_path / "found")
    assert_same_end(tmp_path / "found", pretrained)
    assert LAST in next(x for x in (tmp_path / "found" / "hydra_train.log").open() if "An earlier one" in x)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "dataset.batch_size=2 optimization.update_freq=[4] --recompute"),
        (2, "dataset.batch_size=4"),
        pytest.param(2, "dataset.batch_size=2 optimization.update_freq=[2] --engine fsdp", marks=needs_fsdp),
    ],
)
def test_any_split_gives_the_same_run(shapes, pretrained, tmp_path, ranks, flags):
    run(TRAIN, *pretraining(shapes, tmp_path, "model.cls_rows=16", *flags.split()), ranks=ranks)
    assert_same_run(tmp_path, pretrained)
    for key in ("model_norm", "ema_norm"):
        ours, theirs = (float(log_lines(out, "train_inner")[-1][key]) for out in (tmp_path, pretrained))
        assert ours == approx(theirs, abs=2e-3)


def test_the_cls_factor_is_kept_on_resume(shapes, pretrained, tmp_path):
    halves = ["dataset.batch_size=4", "optimization.update_freq=[2]"]
    pretrain(shapes, tmp_path / "state", "optimization.max_epoch=1")
    pretrain(shapes, tmp_path / "state", *halves)
    assert losses(tmp_path / "state") == approx(losses(pretrained), rel=1e-4)
    pretrain(shapes, tmp_path / "file", *halves, f"checkpoint.restore_file={pretrained / 'checkpoint_2_4.pt'}")
    assert losses(tmp_path / "file") == approx(losses(pretrained)[4:], rel=1e-4)


def test_ranks_under_srun_meet_at_the_given_address(shapes, pretrained, tmp_path):
    address = f"distributed_training.distributed_init_method=tcp://127.0.0.1:{torchrun_envs(1)[0]['MASTER_PORT']}"
    flags = [
        "-m",
        address,
        "distributed_training.distributed_world_size=2",
        "dataset.batch_size=4",
        "model.cls_rows=16",
    ]
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "NPROC_PER_NODE": "2"}
    envs = [{**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    cache = f"task.local_cache_path={tmp_path / 'cache'}"
    result = Ranks(TRAIN, pretraining(shapes, tmp_path / "out", *flags, cache, "\\"), envs).wait()
    assert result.codes == [0, 0] and "Launcher: srun; 2 x CPU" in result.out, result.text
    assert_same_run(tmp_path / "out", pretrained)
    assert sum(path.is_file() for path in (tmp_path / "cache").rglob("*")) == 20


def test_a_sweep_stops_at_a_signal_during_a_jobs_last_save(shapes, pretrained, tmp_path):
    sweep = pretraining(shapes, tmp_path, "-m", "common.seed=2,1")
    result = run(FAULTY, *sweep, env={"SIGNAL": "SIGTERM", "SAVING": "6"}, status=75)
    assert "after job 1 of 2" in result.err and final_state(tmp_path / "0").step == 6 and not (tmp_path / "1").exists()
    train.main(sweep)
    assert_same_end(tmp_path / "1", pretrained)
    assert losses(tmp_path / "0") != losses(pretrained)
    with pytest.raises(UserError, match="job was common.seed=2 and is now common.seed=1"):
        pretrain(shapes, tmp_path, "-m", "common.seed=1,2")


def test_a_dry_run_plans_each_job_and_writes_nothing(shapes, tmp_path, capsys):
    places = [f"task.data={shapes}", f"checkpoint.save_dir={tmp_path}/out", f"task.local_cache_path={tmp_path}/cache"]
    train.main(["-cn", "base_images_only_task", "--dry_run", "--plan_for", "8xDCU", "-m", "common.seed=1,2", *places])
    out = capsys.readouterr().out
    assert out.count("Dry run: all is in order") == 2 and not list(tmp_path.iterdir())
    assert "PyTorch reference ops, fp16" in out and "optimization.update_freq=[2] restores it" in out
    assert "Parameters: 88,233,216" in out


def test_the_reference_ops_never_import_triton(shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "quintet_kernels.gpu", None)
    pretrain(shapes, tmp_path, "--precision", "bf16")
    assert len(losses(tmp_path)) == 6


@pytest.mark.skipif(torch.__version__ < "2.6", reason="an old torch has no fp16 or FP8 products on a CPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.01), ("fp16", 0.002), ("fp8", 0.03)])
def test_narrow_precisions_follow_fp32(shapes, pretrained, tmp_path, precision, tolerance):
    pretrain(shapes, tmp_path, "--precision", precision, "common.fp16_init_scale=1e6")
    if precision == "fp16":  # that scale overflows: those updates are skipped, and take other images
        assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4, 5, 6]
        assert 1 < pt_file.read(tmp_path / LAST)["last_optimizer_state"]["loss_scale"] < 1e6
        pretrain(shapes, tmp_path, "--precision", precision, "--fresh", "common.fp16_init_scale=16")
    assert losses(tmp_path) == approx(losses(pretrained), rel=tolerance) and losses(tmp_path) != losses(pretrained)


def test_a_skipped_step_moves_neither_the_count_nor_the_teacher(shapes, tmp_path, monkeypatch):
    factors, decays, forward = iter([1, torch.nan]), [], Pretrainer.losses
    monkeypatch.setattr(recipe, "update_teacher", lambda self, decay: decays.append(decay))
    monkeypatch.setattr(Pretrainer, "losses", lambda *a: (forward(*a)[0] * next(factors, 1), forward(*a)[1]))
    pretrain(shapes, tmp_path, "model.ema_decay=0", "model.ema_end_decay=0.6")
    assert decays == approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]) and final_state(tmp_path).position == 48


def test_collapse_saves_crash_pt_and_stops(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "COLLAPSE_AFTER", 2)
    with pytest.raises(Diverged, match="target_var is .* at update 3"):
        pretrain(shapes, tmp_path, "model.min_target_var=5")
    assert CheckpointFile.read(tmp_path / "crash.pt").updates == 3 and final_state(tmp_path).step == 2


def test_unreadable_images_are_named_counted_and_weigh_nothing(shapes, tmp_path):
    data = shutil.copytree(shapes / "train" / "ring", tmp_path / "no classes")
    (data / "broken.jpg").write_bytes(b"")
    common = ["optimization.max_update=2", "model.cls_rows=2"]
    pretrain(data, tmp_path / "whole", *common)
    pretrain(data, tmp_path / "single", *common, "dataset.batch_size=1", "optimization.update_freq=[5]")
    assert losses(tmp_path / "single") == approx(losses(tmp_path / "whole"), rel=1e-4)
    assert log_lines(tmp_path / "whole", "train_inner")[0]["unreadable"] == "2"
    log = (tmp_path / "whole" / "hydra_train.log").read_text()
    assert f"Skipping the unreadable {data / 'broken.jpg'}" in log and "k-NN probe is off" in log


def test_data_that_vanishes_stops_the_run(shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes / "train" / "ring", tmp_path / "data")
    monkeypatch.setattr(recipe, "update_teacher", lambda *_: shutil.rmtree(data, ignore_errors=True))
    spare = shutil.copytree(data, tmp_path / "spare")
    with pytest.raises(UserError, match="4 of 4 images .* cannot be used"):
        pretrain(data, tmp_path / "out")
    spare.rename(data)
    with pytest.raises(Halt, match="images in a row could not be read"):
        pretrain(data, tmp_path / "allowed", "task.max_bad_share=1")


def test_schedules_of_saving_validating_and_stopping(shapes, tmp_path):
    saving = ["checkpoint.no_epoch_checkpoints=false", "checkpoint.save_interval=1", "checkpoint.keep_last_epochs=1"]
    validating = ["dataset.disable_validation=false", "dataset.valid_subset=val", "common.tensorboard_logdir=tb"]
    flags = pretraining(shapes, "checkpoints", *saving, *validating, f"hydra.run.dir={tmp_path}")
    train.main([*flags, "optimization.stop_time_hours=1e-12"])
    assert final_state(tmp_path).step == 1
    (tmp_path / "checkpoints" / "checkpoint_mine.pt").touch()
    train.main(flags)
    wanted = ["checkpoint2.pt", "checkpoint_2_4.pt", "checkpoint_best.pt", LAST, "checkpoint_mine.pt"]
    assert checkpoint_names(tmp_path / "checkpoints") == wanted and list((tmp_path / "tb").glob("events*"))
    scores = {row["step"]: row["val_loss"] for row in rows(tmp_path, "val_loss")}
    assert list(scores) == [1, 2, 3, 4, 6]
    assert CheckpointFile.read(tmp_path / "checkpoints" / "checkpoint_best.pt").updates == min(scores, key=scores.get)


def test_starting_anew_from_a_checkpoints_weights(shapes, pretrained, tmp_path):
    resets = ["checkpoint.reset_optimizer=true", "checkpoint.reset_dataloader=true"]
    pretrain(shapes, tmp_path / "reset", f"checkpoint.restore_file={pretrained / LAST}", *resets)
    pretrain(shapes, tmp_path / "new", f"checkpoint.finetune_from_model={pretrained / LAST}", "checkpoint.no_save=true")
    assert_same_end(tmp_path / "reset", tmp_path / "new")
    assert losses(tmp_path / "new")[0] < losses(pretrained)[0] and not checkpoint_names(tmp_path / "new")


def test_other_switches_train(shapes, tmp_path):
    switches = "end_of_block_targets=true layer_norm_target_layer=true instance_norm_targets=true loss_beta=1"
    data = ["task.dataset_type=path", f"task.multi_data=[{shapes}/train/ring,{shapes}/val]", "task.subsample=0.5"]
    flags = [*(f"model.{switch}" for switch in switches.split()), f"{IMAGE}decoder.decoder_kernel=2"]
    pretrain(shapes, tmp_path, *flags, *data, "task.target_transform=true", f"probe.data={shapes}/train")
    assert log_lines(tmp_path, "train")[0]["train_bsz"] == "4" and losses(tmp_path)[-1] < losses(tmp_path)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.num_heads=2", "heads was 4 and is now 2"),
        ("dataset.train_subset=val", "image_count was 20 and is now 5"),
        ("task.data=nowhere", "task.data is nowhere, which is not a folder"),
        ("task.data=null", "task.data is not set"),
        ("checkpoint.restore_file=gone.pt", "gone.pt does not exist"),
        ("distributed_training.distributed_world_size=8", "is 8, but 1 were started"),
    ],
)
def test_a_mistake_leaves_the_run_alone(shapes, pretrained, tmp_path, flags, message):
    out = shutil.copytree(pretrained, tmp_path / "out")
    with pytest.raises(UserError, match=message):
        pretrain(shapes, out, flags)
    assert_same_end(out, pretrained)
    assert not (out / "superseded").exists()


def test_fine_tuning_resumes_exactly_from_a_state_or_a_file(shapes, pretrained, tmp_path):
    model = shutil.copytree(pretrained, tmp_path / "model")
    finetune(shapes, tmp_path / "whole", model / LAST)
    finetune(shapes, tmp_path / "cut", model / LAST, "optimization.max_epoch=1")
    shutil.rmtree(model)
    finetune(shapes, tmp_path / "file", model / LAST, f"checkpoint.restore_file={tmp_path / 'cut' / LAST}")
    finetune(shapes, tmp_path / "cut", model / LAST)
    for name in ("cut", "file"):
        assert_same_end(tmp_path / name, tmp_path / "whole")
    scores = [(row["val_accuracy"], row["step"]) for row in rows(tmp_path / "cut", "val_accuracy")]
    assert CheckpointFile.read(tmp_path / "cut" / "checkpoint_best.pt").updates == max(scores)[1]
    assert float(log_lines(tmp_path / "cut", "val")[-1]["val_accuracy"]) == scores[-1][0]


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_fine_tuning_on_two_ranks_equals_one(shapes, pretrained, tmp_path, engine):
    flags = ["dataset.batch_size=3", "model.drop_path_rate=0"]
    finetune(shapes, tmp_path / "one", pretrained, *flags, "optimization.update_freq=[2]")
    run(TRAIN, *finetuning(shapes, tmp_path / "two", pretrained, *flags, "--engine", engine), ranks=2)
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_linear_classifier_at_another_size_keeps_the_encoder(shapes, pretrained, tmp_path):
    finetune(shapes, tmp_path, pretrained, "model.linear_classifier=true", "task.input_size=42", f"{GROUP}lr_float=0.1")
    tuned = data2vec.load(tmp_path)
    torch.testing.assert_close(tuned.encoder.state_dict(), data2vec.load(pretrained).state_dict(), rtol=0, atol=0)
    assert tuned(torch.zeros(2, 3, 42, 42)).shape == (2, 5) and tuned.head.bias.abs().max() > 0


def test_fine_tuning_mistakes(shapes, pretrained, tmp_path):
    for flag, message in {
        "model.num_classes=1000": "num_classes is 1000, but .* has 5 class folders",
        "model.model_path=null": "model.model_path is not set",
        "dataset.valid_subset=test": "Set dataset.valid_subset",
        "dataset.train_subset=train/ring": "is in no class folder",
        f"checkpoint.restore_file={pretrained / LAST}": "To fine-tune it, use model.model_path",
    }.items():
        with pytest.raises(UserError, match=message):
            finetune(shapes, tmp_path, pretrained, flag)
