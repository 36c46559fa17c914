import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

import speech_llm
from common.data.sampler import to_device
from scripts.demos import speech_llm_data
from speech_llm.data.sequences import Example, collate
from speech_llm.data.tokenizer import encode
from speech_llm.generate import voice_of
from speech_llm.infer.decoding import GREEDY, Prompt, Speaker
from tests.speech_llm.helpers import flags, open_model
from tests.support import ROOT, losses, reference, rows, run
from tests.trackers import StandIns, board_tags

TRAIN = "speech_llm.train"
ORIGINAL = (
    "--train_engine torch_ddp --model llm --ddp.dist_backend nccl --prefetch 100 --pin_memory --use_amp --timeout 60"
)


def same_weights(one, other):
    first, second = (torch.load(folder / "epoch_1_whole.pt", weights_only=True) for folder in (one, other))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_ranks_equal_one_at_twice_the_accumulation(engine, data, trained, tmp_path):
    run(TRAIN, *flags(data, tmp_path), *ORIGINAL.split(), "--num_workers", 1, "--engine", engine, ranks=2)
    assert {row["epoch"] for row in rows(tmp_path)} == {0, 1}
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(tmp_path, key) == pytest.approx(losses(trained, key), rel=1e-4)


def test_pieces_of_a_batch_give_the_same_update(data, trained, tmp_path):
    run(TRAIN, *flags(data, tmp_path), "--accum_grad", 2, "--batch_pieces", 2, "--recompute")
    assert losses(tmp_path) == pytest.approx(losses(trained), rel=1e-4)


@pytest.mark.parametrize(
    ("kernels", "engine", "ranks"),
    [
        ("plain", "ddp", 1),
        pytest.param("plain", "fsdp", 2, marks=pytest.mark.exhaustive),
        pytest.param("plain", "zero1", 2, marks=pytest.mark.exhaustive),
        pytest.param("compile", "ddp", 1, marks=pytest.mark.slow),
    ],
)
def test_the_plain_model_trains_to_the_fused_models_losses(kernels, engine, ranks, data, trained, tmp_path):
    run(
        TRAIN, *flags(data, tmp_path), "--accum_grad", 2 // ranks, "--kernels", kernels, "--engine", engine, ranks=ranks
    )
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(tmp_path, key) == pytest.approx(losses(trained, key), rel=1e-4)


def test_load_gives_a_plain_module_that_hooks_and_export_work_on(trained):
    model = speech_llm.load(trained)
    inputs = {**collate([Example([1, 2], [3] * 5, [torch.randn(80, 9)])], model.lm).inputs, "targets": None}
    sequences = inputs.pop("sequences")
    seen = []
    hook = model.llm.layers[0].down.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    logits = model(sequences=sequences, **inputs)
    hook.remove()
    assert seen == [(1, 10, 64)]

    class OneLayout(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, **tensors):
            return self.model(sequences=sequences, **tensors)

    torch.testing.assert_close(torch.export.export(OneLayout(), (), inputs).module()(**inputs), logits)


def test_bf16_follows_fp32(data, trained, tmp_path):
    run(TRAIN, *flags(data, tmp_path), "--accum_grad", 2, "--precision", "bf16", "--max_epoch", 1)
    assert losses(tmp_path)[:3] == pytest.approx(losses(trained)[:3], rel=0.02)
    assert losses(tmp_path)[0] != losses(trained)[0]


def test_a_pass_reads_no_value_from_the_device(trained):
    model, meta = open_model(trained)[0].to("meta"), torch.device("meta")  # its tensors have no values to read
    batch = collate([Example([1, 2], [3] * n, [torch.zeros(80, n)], True) for n in (9, 5)], model.lm)
    model(**to_device(batch, meta))[0].backward()
    assert all(param.grad is not None for param in model.parameters())


def test_a_stopped_run_goes_on_bit_for_bit(data, trained, tmp_path):
    words = (*flags(data, tmp_path), "--accum_grad", 2)
    assert "step 2 is saved" in run("tests.speech_llm.interrupted", 1, *words, status=75).err
    assert "Resuming" in run(TRAIN, *words, "--max_epoch", 1).out
    run(TRAIN, *words)
    assert losses(tmp_path) == losses(trained)
    same_weights(tmp_path, trained)
    assert "max_frames_in_batch was 110" in run(TRAIN, *words, "--max_frames_in_batch", 90, status=2).err


def test_checkpoints_and_the_best_mark(trained):
    notes = {path.stem: yaml.safe_load(path.read_text(encoding="utf-8")) for path in trained.glob("*.yaml")}
    assert {"init", "epoch_0_step_3", "epoch_0_whole", "epoch_1_whole"} <= notes.keys()
    for name, one in notes.items():
        saved = torch.load(trained / f"{name}.pt", weights_only=True)
        assert (saved["epoch"], saved["step"]) == (one["epoch"], one["step"])
    best = json.loads((trained / "best.json").read_text())
    assert best["val_loss"] == min(losses(trained, "val_loss")) == notes[best["checkpoint"][:-3]]["loss_dict"]["loss"]
    result = json.loads(run("speech_llm.evaluate", "--checkpoint", trained, "--data", notes["init"]["cv_data"]).out)
    assert (result["loss"], result["utterances"]) == (pytest.approx(best["val_loss"], rel=1e-5), 6)


def test_a_checkpoint_alone_goes_on_with_the_next_epoch_and_old_epochs_are_pruned(data, trained, tmp_path):
    start = trained / "epoch_0_whole.pt"
    run(
        TRAIN, *flags(data, tmp_path), "--checkpoint", start, "--max_epoch", 4, "--keep_epochs", 1, "--save_per_step", 0
    )
    assert (rows(tmp_path)[0]["step"], rows(tmp_path)[0]["epoch"]) == (torch.load(start)["step"] + 1, 1)
    best = json.loads((tmp_path / "best.json").read_text())["checkpoint"]
    assert {path.name for path in tmp_path.glob("*.pt")} == {"epoch_3_whole.pt", best}


def test_export_averages_the_best(trained, tmp_path):
    words = ("speech_llm.export", "--checkpoint", trained, "--output", tmp_path)
    names = run(*words, "--average", 2).out.strip().removesuffix(".").split("from ")[-1].split(", ")
    found = [yaml.safe_load((trained / name).with_suffix(".yaml").read_bytes())["loss_dict"]["loss"] for name in names]
    assert found == sorted(losses(trained, "val_loss"))[:2]
    mean = sum(torch.load(trained / name)["llm_decoder.weight"] for name in names) / 2
    torch.testing.assert_close(speech_llm.load(tmp_path).llm_decoder.weight, mean)
    assert "exists" in run(*words, status=2).err
    assert "speaker position" in run(*words, "--stock", "--overwrite", status=2).err


def test_a_dry_run_writes_nothing_and_a_stock_file_lists_what_it_lacks(tmp_path):
    case = reference("speech_llm")
    words = ("--config", "config.yaml", "--train_data", "data.list", "--cv_data", "one.list", "--dry_run")
    words += ("--qwen_pretrain_path", "qwen", "--model_dir", tmp_path / "run", "--pretrained_model")
    out = run(TRAIN, *words, "llm_stock.pt", "--checkpoint", "absent.pt", cwd=case).out
    assert "lacks 42 speaker tensors" in out and "absent.pt does not exist" in out and not (tmp_path / "run").exists()
    tensors = {f"module.{name}": x for name, x in torch.load(case / "llm.pt").items() if name != "llm_decoder.bias"}
    torch.save({"module": tensors}, tmp_path / "part.pt")
    assert "llm_decoder.bias is missing" in run(TRAIN, *words, tmp_path / "part.pt", cwd=case, status=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [("--model flow", "flow.pt"), ("--dpo", "stock"), ("--acum_grad 2", "--accum_grad?"), ("--config tinny", "tiny?")],
)
def test_refusals(words, message, data, tmp_path):
    assert message in run(TRAIN, *flags(data, tmp_path), *words.split(), status=2).err


def test_comet_is_logged_to_and_its_faults_end_nothing(data, tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch, "if epoch: raise ConnectionError('it went away')")
    out = run(TRAIN, *flags(data, tmp_path / "run"), "--comet_disabled", "false").out
    [start] = libraries.calls("comet_ml", "start")
    assert (start["project_name"], start["experiment_config"]["name"]) == ("speech", "test")
    assert libraries.calls("comet_ml", "parameters")[0]["values"]["train.max_epoch"] == 2
    assert {"CV/loss", "CV/acc"} <= libraries.tags("comet_ml") & board_tags(tmp_path / "run" / "tensorboard")
    assert out.count("without it: it went away") == 1 and (tmp_path / "run" / "epoch_1_whole.pt").exists()


def test_other_cv_data_starts_a_new_ranking(data, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    harder = shutil.copytree(data / "cv", tmp_path / "harder")
    for path in harder.rglob("*_fsq.pt"):
        torch.save(torch.load(path, weights_only=True).flip(-1) // 2, path)
    more = ["--accum_grad", 2, "--cv_data", harder, "--max_epoch", 4, "--keep_epochs", 1, "--save_per_step", 0]
    out = run(TRAIN, *flags(data, folder), *more).out
    new_losses = losses(folder, "val_loss")[-2:]
    assert min(new_losses) > min(losses(trained, "val_loss")) and "best checkpoint is chosen anew" in out
    best = json.loads((folder / "best.json").read_text())
    assert best["val_loss"] == min(new_losses) and (folder / best["checkpoint"]).exists()
    old_best = json.loads((trained / "best.json").read_text())["checkpoint"]
    [kept] = folder.glob(f"superseded/*/{old_best}")
    assert speech_llm.load(kept).llm_decoder.weight.equal(speech_llm.load(trained).llm_decoder.weight)


@pytest.mark.slow
def test_the_launch_script(data, trained, tmp_path):
    shutil.copy(trained / "init.pt", tmp_path / "llm.pt")
    env = {**os.environ, "PYTHON": sys.executable, "NUM_GPUS": "2", "PRETRAINED_DIR": str(tmp_path)}
    words = [
        "bash",
        ROOT / "scripts/train_speech.sh",
        "pretrained",
        *flags(data, tmp_path / "run"),
        "--num_workers",
        "0",
    ]
    subprocess.run(words, env=env, check=True)
    assert losses(tmp_path / "run") == pytest.approx(losses(trained), rel=1e-4)


@pytest.mark.slow
def test_the_model_learns_from_text_and_voice(tmp_path):
    speech_llm_data.main(["--output_dir", str(tmp_path), "--utterances", "1500"])
    sizes = ("--max_epoch", 14, "--max_frames_in_batch", 1000, "--warmup_steps", 20, "--save_per_step", 0)
    run(TRAIN, *flags(tmp_path, tmp_path / "run"), *sizes, "--cv_data", tmp_path / "corpus/low_00000.wav")
    model, setup = open_model(tmp_path / "run/epoch_13_whole.pt")
    for name in speech_llm_data.PITCHES:
        voice, right = voice_of(model, setup.hparams, tmp_path / f"{name}.wav"), 0
        for text in speech_llm_data.sentences(1600)[1500:]:
            right += list(
                Speaker(model, GREEDY).say(encode(setup.tokenizer, text), Prompt(voice))
            ) == speech_llm_data.tokens_of(text, name)
        print(f"{name}: {right} of 100 unseen sentences are exactly right")
        assert right > 90
