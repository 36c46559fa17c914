"""Agreement with ms-swift. Every size and value comes from the case's files."""

import pytest
import torch

import muse_sft
from common.data.sampler import pack
from common.io.tensors import load_safetensors
from common.models import hf
from common.models.hf_folder import ModelFolder
from muse_sft.infer.prompts import Prompter
from muse_sft.settings import read_flags
from tests.muse_sft.helpers import CASE, expected, greedy, inspected, logged, newest, weights
from tests.support import run

pytestmark = pytest.mark.reference
EXPECTED = expected()


@pytest.mark.parametrize("variant", sorted(EXPECTED["encode"]))
def test_ids_and_labels(variant, capsys):
    case, base = EXPECTED["encode"][variant], read_flags(None, EXPECTED["train"]["flags"]).data
    for name in ("train", "val", "edge"):
        flags = ["--max_length", base.max_length, "--loss_scale", base.loss_scale, *case["flags"]]
        rows, _ = inspected(capsys, CASE / f"{name}.jsonl", *flags, model=CASE / "model")
        ours = {row["row"]: {"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows}
        assert ours == {number: row for number, row in enumerate(case[name]) if row is not None}


def test_logits_loss_and_gradients():
    model, tensors = muse_sft.load(CASE / "model"), load_safetensors(CASE / "expected.safetensors")
    ids, labels = tensors["input_ids"].flatten(), tensors["labels"].flatten()
    torch.testing.assert_close(model(ids[None])[0], tensors["logits"].view(len(ids), -1), atol=1e-4, rtol=0)
    batch = pack([ids], [labels.roll(-1)])
    (loss := model(**batch.inputs)[0] / batch.denominator).backward()
    assert loss.item() == pytest.approx(EXPECTED["forward"]["loss"], abs=1e-4)
    grads = hf.layout(model.config).to_theirs({name: x.grad for name, x in model.named_parameters()})
    norms = {name: x.norm().item() for name, x in grads.items()}
    assert norms == pytest.approx(EXPECTED["forward"]["grad_norms"], rel=1e-4)


@pytest.mark.parametrize("name", ["train", "train_shuffled"])
def test_training(name, tmp_path):
    case = EXPECTED[name]
    run("muse_sft.train", *case["flags"], "--output_dir", tmp_path, "--report_to", "none", cwd=CASE)
    folder = newest(tmp_path)
    tolerances = {"grad_norm": {"rel": 1e-4}, "learning_rate": {"abs": 1e-8}}
    tolerances |= {key: {"abs": 1e-6} for key in ("token_acc", "eval_token_acc", "epoch")}
    for ours, theirs in ((logged(folder, "loss"), case["steps"]), (logged(folder, "eval_loss"), case["eval"])):
        assert [int(row["global_step/max_steps"].split("/")[0]) for row in ours] == [row["step"] for row in theirs]
        for key in sorted(theirs[0].keys() - {"step"}):
            wanted = pytest.approx([row[key] for row in theirs], **tolerances.get(key, {"abs": 1e-4}))
            assert [row[key] for row in ours] == wanted, key
    if name == "train":
        assert logged(folder, "train_loss")[0]["train_loss"] == pytest.approx(case["train_loss"], abs=1e-4)
        last = folder / f"checkpoint-{case['steps'][-1]['step']}"
        norms = {key: x.norm().item() for key, x in weights(last).items()}
        assert norms == pytest.approx(case["final_weight_norms"], rel=1e-4)
        tensors = load_safetensors(CASE / "expected.safetensors")
        logits = muse_sft.load(last)(tensors["input_ids"].view(1, -1))
        torch.testing.assert_close(logits, tensors["logits_final"].view_as(logits), atol=1e-4, rtol=0)


def test_greedy_generation():
    folder, wanted = ModelFolder.open(str(CASE / "model")), EXPECTED["generate"]
    prompter, model, cases = Prompter.of(folder), muse_sft.load(folder.path), wanted["cases"]
    prompts = [prompter.prompt({}, case["messages"]) for case in cases]
    assert prompts == [case["prompt_ids"] for case in cases]
    for key, penalty in (("new_ids", wanted["repetition_penalty"]), ("new_ids_no_penalty", 1.0)):
        new = greedy(model, prompter.encoder, prompts, wanted["max_new_tokens"], penalty, folder.stop_ids)
        assert new == [case[key] for case in cases]
    assert [prompter.encoder.decode(case["new_ids"]).strip() for case in cases] == [case["reply"] for case in cases]
