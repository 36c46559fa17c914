"""Agreement with what MODEL-W itself computed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import modelw
from common.data.sampler import StepIndices, pack
from common.infer.kv_cache import KVCache
from common.models.fused_decoder import FP32, PLAIN, load_decoder
from modelw import recipe
from modelw.compat.checkpoint import Checkpoint
from modelw.data.labels import Labels, label
from modelw.data.midi_read import read_midi
from modelw.data.sampler import WindowSampler
from modelw.data.session import read_session
from modelw.data.tokenizer import read_tokenizer
from modelw.settings import Settings
from modelw.trainer import parser
from tests.support import reference, run

pytestmark = pytest.mark.reference
CASE = reference("modelw")


@pytest.fixture(scope="module")
def expected():
    return json.loads((CASE / "expected.json").read_text())


@pytest.fixture(scope="module")
def io():
    return load_file(CASE / "io.safetensors")


@pytest.fixture(scope="module")
def encoding():
    return read_tokenizer(CASE / "checkpoint" / "tokenizer")


def packed(io):
    real = io["attention_mask"].bool()
    return pack(*([row[keep] for row, keep in zip(io[name], real)] for name in ("input_ids", "labels")))


def test_logits(io):
    real = io["attention_mask"].bool()
    logits = modelw.load(CASE / "checkpoint")(io["input_ids"])
    torch.testing.assert_close(logits[real], io["logits"][real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("plan", [PLAIN, FP32], ids=["plain", "fused"])
def test_loss_and_gradients(io, expected, plan):
    saved, batch = Checkpoint(CASE / "checkpoint"), packed(io)
    model = load_decoder(saved.config, saved.weights(), plan=plan)
    loss = model(**batch.inputs)[0] / batch.denominator
    loss.backward()
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-4)
    grads = saved.layout.to_theirs({name: param.grad for name, param in model.named_parameters()})
    assert {name: grad.norm().item() for name, grad in grads.items()} == pytest.approx(expected["grad_norms"], rel=1e-3)


def test_greedy_decoding_with_the_cache(io):
    saved = Checkpoint(CASE / "checkpoint")
    model, wanted = load_decoder(saved.config, saved.weights(), plan=FP32), io["greedy_ids"][0].tolist()
    ids, cache = io["greedy_prompt"][0].tolist(), KVCache(model, 1, len(wanted))
    cache.extend(0, torch.tensor(ids[:-1]))
    while len(ids) < len(wanted):
        ids.append(int(model.logits(cache.step(torch.tensor(ids[-1:]))).argmax()))
    assert ids == wanted


def test_resumed_steps_and_the_checkpoint_they_leave(io, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(WindowSampler, "indices", lambda _, position: StepIndices([[0]], position + 1))
    monkeypatch.setattr(WindowSampler, "load", lambda *_: packed(io))
    wanted = dict(expected["resume"])
    steps, done = wanted.pop("next_steps"), wanted.pop("global_step")
    places = {"data_dir": CASE, "resume": CASE / "checkpoint", "checkpoint_dir": tmp_path, "cache_dir": tmp_path / "c"}
    values = {**wanted, **places, "num_workers": 0, "wandb_project": "", "precision": "fp32"}
    ours = list(recipe.train(Settings(parser().read([f"--{key}={value}" for key, value in values.items()]))))
    assert ours[0].number == done + 1
    assert [step.lr for step in ours[: len(steps)]] == pytest.approx([step["lr"] for step in steps], rel=1e-9)
    assert [step.loss for step in ours[: len(steps)]] == pytest.approx([step["loss"] for step in steps], abs=1e-3)

    # What MODEL-W loads strictly has its own form.
    theirs, new = (
        torch.load(folder / "best_model.pt", weights_only=True) for folder in (CASE / "checkpoint", tmp_path)
    )
    assert new["config"] == theirs["config"] and new["global_step"] == wanted["max_steps"]
    assert new["model_state_dict"].keys() == theirs["model_state_dict"].keys()
    for name, tensor in theirs["model_state_dict"].items():
        if name.endswith("inv_freq"):
            torch.testing.assert_close(new["model_state_dict"][name], tensor)
    ours, theirs = new["optimizer_state_dict"], theirs["optimizer_state_dict"]
    for mine, group in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert {**mine, "lr": 0} == {**group, "lr": 0}
    shapes = [{n: entry["exp_avg"].shape for n, entry in one["state"].items()} for one in (ours, theirs)]
    assert shapes[0] == shapes[1]
    for name in ("vocab.json", "tokenizer_config.json"):
        texts = [(folder / "tokenizer" / name).read_text() for folder in (tmp_path, CASE / "checkpoint")]
        assert json.loads(texts[0]) == json.loads(texts[1])


def test_encode(encoding, expected):
    labels = Labels(**{kind: label(kind, text) for kind, text in expected["encode"]["labels"].items()})
    assert encoding.encode(read_midi(CASE / "song.mid"), labels) == expected["encode"]["ids"]


def test_decode(encoding, expected):
    song = encoding.decode(expected["encode"]["ids"])
    seconds = song.clock()
    assert song.bpm == pytest.approx(expected["decode"]["bpm"])
    notes = [[note.pitch, note.velocity, seconds(note.start), seconds(note.end)] for note in song.notes]
    torch.testing.assert_close(torch.tensor(notes), torch.tensor(expected["decode"]["notes"]), atol=1e-5, rtol=0)


def test_sessions_agree_where_the_original_is_right(encoding, expected):
    """It drops suffixed sections, loops and offsets, so its header is a part of ours and its notes open ours."""

    def parts(ids):
        meanings = list(encoding.known(ids))
        notes = [meaning for meaning in meanings if meaning[0] in ("POS", "PITCH", "VEL")]
        return set(meanings[: meanings.index(("SEP", None))]), notes

    samples = read_session(CASE / "session.json", encoding)[0]
    for upstream in expected["session_upstream"]:
        (header, notes), wanted = parts(upstream["ids"]), (upstream["role"], label("section", upstream["section"]))
        ours = [parts(encoding.encode(*sample)) for sample in samples if (sample[1].role, sample[1].section) == wanted]
        assert any(header <= mine and notes == played[: len(notes)] for mine, played in ours)


def test_quality_scores(expected, tmp_path):
    wanted = {**expected["metrics"], "path": str(tmp_path / "song.mid")}
    shutil.copyfile(CASE / "song.mid", tmp_path / "song.mid")
    (tmp_path / "tokens").mkdir()
    (tmp_path / "tokens" / "song.json").write_text(json.dumps({"prompt": wanted["prompt"]}))
    [record] = json.loads(run("modelw.evaluate", tmp_path, cwd=tmp_path).out)["files"]
    assert record == {key: pytest.approx(x, abs=1e-3) if isinstance(x, float) else x for key, x in wanted.items()}
