import json
import random

import pytest
import torch

from common.cli.errors import UserError
from speech_llm.compat.config import Sampling
from speech_llm.data.sequences import Example, collate
from speech_llm.infer import decoding
from speech_llm.infer.decoding import GREEDY, Speaker, sample
from tests.speech_llm.helpers import open_model
from tests.support import reference, run

CASE = reference("speech_llm")


def drawn(earlier, **values):
    logits, rng = torch.tensor([0.1, 0.5, 0.35, 0.05, 0]).log(), torch.Generator().manual_seed(0)
    return {sample(logits, earlier, Sampling(**values), rng) for _ in range(300)}


def test_sampling_keeps_to_the_nucleus_unless_a_token_repeats():
    assert drawn([]) == drawn([1, *[0] * 10]) == drawn([1], tau_r=0.2) == {1, 2}
    assert drawn([], top_k=1) == drawn([], top_p=0.4) == {1}
    assert drawn([1]) == {0, 1, 2, 3}


@pytest.mark.parametrize("length", [3, 10, 12])
def test_streaming_follows_the_training_layout_as_the_cache_grows(length, monkeypatch):
    monkeypatch.setattr(decoding, "FIRST_CAPACITY", 8)
    model, text = open_model(CASE / "llm_stock.pt")[0], random.Random(length).choices(range(300), k=length)
    model.llm_decoder.bias.data[model.lm.speech_token_size] -= 50
    tokens = list(Speaker(model, None, GREEDY).stream([one] for one in text))
    batch = collate([Example(text, tokens, bistream=True)], model.lm).inputs
    logits, is_speech = model(**{**batch, "targets": None}), batch["targets"] < model.lm.speech_token_size
    assert len(tokens) == 20 * length
    assert logits[is_speech, : model.lm.speech_token_size].argmax(1).tolist() == tokens
    resumed = Speaker(model, None, GREEDY).stream([text[2:]], text[:2], tokens[:17])
    assert list(resumed)[:20] == tokens[17:37]


def test_speech_starts_before_the_text_ends():
    model = open_model(CASE / "llm_stock.pt")[0]
    text = iter([[1] * model.lm.mix_ratio[0], [2]])
    next(Speaker(model, None, GREEDY).stream(text))
    assert list(text) == [[2]]


def test_the_command(data, trained, tmp_path):
    words = ("speech_llm.generate", "--checkpoint", trained, "--text", "face", "--reference", data / "low.wav")
    tokens = json.loads(run(*words, "--output", tmp_path / "a.pt").out)
    assert 8 <= len(tokens) <= 80 and torch.load(tmp_path / "a.pt").tolist() == tokens
    assert json.loads(run(*words, "--no_cache").out) == tokens != json.loads(run(*words, "--seed", 1).out)
    assert "empty" in run(*words, "--text", " ", "--stream", status=2).err
    assert "no such file" in run(*words, "--reference", tmp_path / "absent.wav", status=2).err


def test_logits_that_are_not_finite_are_an_error():
    model = open_model(CASE / "llm_stock.pt")[0]
    model.llm_decoder.bias.data[3] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        next(Speaker(model, None, GREEDY).say([1, 2]))
