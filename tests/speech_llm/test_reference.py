"""Agreement with the fork's own outputs."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import speech_llm
from common.data import audio
from speech_llm.compat import checkpoint
from speech_llm.compat.config import read_config
from speech_llm.data.mels import reference_mels
from speech_llm.data.sequences import Example, collate, pad_mels
from speech_llm.data.tokenizer import encode, read_tokenizer
from speech_llm.generate import voice_of
from speech_llm.infer.decoding import GREEDY, Prompt, Speaker
from speech_llm.recipe import lr_schedule
from tests.speech_llm.helpers import corpus_of, open_model
from tests.support import losses, reference, rows, run

pytestmark = pytest.mark.reference
CASE = reference("speech_llm")
EXPECTED = json.loads((CASE / "expected.json").read_text(encoding="utf-8"))
TENSORS = load_file(CASE / "expected.safetensors")
HPARAMS = read_config(str(CASE / "config.yaml")).hparams
FILES = {"fork": "llm.pt", "stock": "llm_stock.pt"}
WAVS = [CASE / "wavs" / f"{row['utt']}.wav" for row in EXPECTED["rows"]]
MELS = [TENSORS[f"mel.{n}"] for n in range(len(WAVS))]


def close(found, wanted, tolerance):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)


def test_token_ids(tmp_path):
    tokenizer = read_tokenizer(CASE / "qwen")
    assert {name: tokenizer.token_to_id(name) for name in EXPECTED["special_tokens"]} == EXPECTED["special_tokens"]
    assert [encode(tokenizer, one["text"]) for one in EXPECTED["tokenizer"]] == [
        x["ids"] for x in EXPECTED["tokenizer"]
    ]
    corpus = corpus_of(CASE / "wavs", CASE / "qwen", tmp_path, HPARAMS)
    found = sorted((corpus[n]["text"], corpus[n]["speech"]) for n in range(len(corpus)))
    assert found == sorted((row["text_token"], row["speech_token"]) for row in EXPECTED["rows"])


def test_resampling_and_mels():
    with audio.opened(WAVS[EXPECTED["resampled_row"]]) as sound:
        close(audio.read(sound, HPARAMS.limits.resample_rate), TENSORS["resampled"], 1e-5)
    for path, mel in zip(WAVS, MELS):
        with audio.opened(path) as sound:
            close(reference_mels(sound, HPARAMS.crop, HPARAMS.mel)[0], mel, 1e-3)


def test_speaker_vectors_do_not_depend_on_the_batch():
    model, (mels, frames) = speech_llm.load(CASE / "llm.pt"), pad_mels([[mel] for mel in MELS])
    close(model.speaker_encoder(mels[:, 0], frames[:, 0]), TENSORS["speaker"], 1e-4)
    close(model.voices(mels, frames), TENSORS["spk"], 1e-4)
    close(model.voices(*pad_mels([[mel[:, :40] for mel in MELS[:2]]]))[0], TENSORS["spk_two_crops"], 1e-4)


@pytest.mark.parametrize("layout", ["unistream", "bistream"])
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("load", [speech_llm.load, lambda path: open_model(path)[0]], ids=["plain", "fused"])
def test_layouts_losses_and_gradients(load, kind, layout):
    model, wanted = load(CASE / FILES[kind]), EXPECTED[kind][layout]
    examples = [
        Example(row["text_token"], row["speech_token"], [mel], layout == "bistream")
        for row, mel in zip(EXPECTED["rows"], MELS)
    ]
    batch, targets = collate(examples, model.lm), TENSORS[f"{kind}.{layout}.targets"]
    packed = torch.cat([row[:length] for row, length in zip(targets, batch.inputs["sequences"].lengths)])
    assert batch.inputs["labelled"].tolist() == (packed >= 0).nonzero()[:, 0].tolist()
    assert batch.inputs["targets"].tolist() == targets[targets >= 0].tolist()
    close(model(**{**batch.inputs, "targets": None}), TENSORS[f"{kind}.{layout}.logits"], 1e-4)
    by_rows = collate(examples, replace(model.lm, length_normalized_loss=False))
    assert model(**by_rows.inputs)[0].item() / by_rows.denominator == pytest.approx(
        wanted["loss_per_row_count"], rel=1e-5
    )
    for smoothing, suffix in ((0.1, "_lsm_0.1"), (0, "")):
        model.lm = replace(model.lm, lsm_weight=smoothing)
        model.zero_grad()
        loss, sums = model(**batch.inputs)
        (loss / batch.denominator).backward()
        grads = {name: param.grad for name, param in model.named_parameters()}
        assert loss.item() / batch.denominator == pytest.approx(wanted[f"loss{suffix}"], abs=1e-4)
        assert sums["correct"] / sums["targets"] == pytest.approx(wanted[f"acc{suffix}"], abs=1e-6)
        norm = torch.stack([grad.norm() for grad in grads.values()]).norm()
        assert norm.item() == pytest.approx(wanted[f"grad_norm{suffix}"], rel=1e-3)
    theirs = checkpoint.layout(model.llm.config, model.lm).to_theirs(grads)
    assert {name: x.norm().item() for name, x in theirs.items()} == pytest.approx(wanted["grad_norms"], rel=1e-3)


def test_rates():
    for case in EXPECTED["lr"]:
        hparams = replace(HPARAMS, train=replace(HPARAMS.train, lr=case["lr"], warmup_steps=case["warmup_steps"]))
        assert [lr_schedule(hparams)(done) for done in case["updates"]] == pytest.approx(case["on_time"], rel=1e-6)


@pytest.mark.parametrize("kind", FILES)
def test_training_steps_and_export(kind, tmp_path):
    text, wanted = (
        (CASE / "config.yaml").read_text(),
        EXPECTED["train"]["on_time" if kind == "fork" else "stock_on_time"],
    )
    config = tmp_path / "config.yaml"
    config.write_text(text.replace("use_speaker_encoder: True", f"use_speaker_encoder: {kind == 'fork'}"))
    lists = ("--train_data", "one.list", "--cv_data", "one.list", "--qwen_pretrain_path", "qwen", "--comet_disabled")
    start = ("--model", "llm", "--config", config, "--pretrained_model", FILES[kind], "--model_dir", tmp_path / "run")
    run("speech_llm.train", *start, *lists, cwd=CASE)
    assert losses(tmp_path / "run") == pytest.approx(wanted["loss"], abs=1e-4)
    assert losses(tmp_path / "run", "lr") == pytest.approx(wanted["lr"], rel=1e-6)
    assert losses(tmp_path / "run", "grad_norm") == pytest.approx(wanted["grad_norm"], rel=1e-3)
    assert rows(tmp_path / "run", "val_loss")[-1]["val_loss"] == pytest.approx(wanted["loss_after"], abs=1e-4)

    run("speech_llm.export", "--checkpoint", tmp_path / "run", "--output", tmp_path / "out", "--stock", kind == "stock")
    ours, theirs = (torch.load(path, weights_only=True) for path in (tmp_path / "out/llm.pt", CASE / FILES[kind]))
    assert {n: (x.shape, x.dtype) for n, x in ours.items()} == {n: (x.shape, x.dtype) for n, x in theirs.items()}


@pytest.mark.parametrize("cached", [True, False])
def test_greedy_output(cached):
    for case in EXPECTED["greedy"]:
        model = open_model(CASE / FILES[case["model"]])[0].requires_grad_(False)
        model.llm_decoder.bias[model.lm.speech_token_size] += case["eos_bias"]
        voice = None if case["reference_row"] is None else voice_of(model, HPARAMS, WAVS[case["reference_row"]])
        speaker = Speaker(model, GREEDY, cached=cached)
        said = speaker.say(case["text_token"], Prompt(voice, case["prompt_text_token"], case["prompt_speech_token"]))
        assert (list(said), speaker.last.ended) == (case["tokens"], case["stopped_by"] == "eos")
