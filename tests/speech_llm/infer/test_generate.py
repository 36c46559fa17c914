import json
import math
import random

import pytest
import torch

from common.cli.errors import UserError
from speech_llm.compat.config import Sampling
from speech_llm.data.sequences import Example, collate
from speech_llm.infer.decoding import GREEDY, Prompt, Rules, Speaker
from tests.speech_llm.helpers import open_model
from tests.support import reference, run

CASE = reference("speech_llm")


def fixed_model(probabilities):
    """A model whose first tokens have these probabilities, whatever came before."""
    model = open_model(CASE / "llm_stock.pt")[0].requires_grad_(False)
    model.llm_decoder.weight.zero_()
    model.llm_decoder.bias.fill_(-30)
    for token, probability in probabilities.items():
        model.llm_decoder.bias[token] = math.log(probability)
    return model


def test_sampling_keeps_to_the_nucleus_unless_a_token_repeats():
    model = fixed_model({0: 0.1, 1: 0.5, 2: 0.35, 3: 0.05})

    def drawn(**values):
        return set(Speaker(model, Sampling(**values)).say([1] * 5))

    assert drawn(win_size=0) == drawn(tau_r=1.1) == {1, 2}
    assert drawn(win_size=0, top_k=1) == drawn(win_size=0, top_p=0.4) == {1}
    assert drawn(win_size=0, top_k=2, top_p=0.55) == {1, 2}  # token 1 has 0.59 of the top two, but 0.5 of all
    assert drawn() == {0, 1, 2, 3}


def test_the_mask_of_the_books_leaves_the_model_its_chance_to_end():
    """This model ends at each token with a chance of a fifth. With EOS masked inside a frame it would speak longer."""
    model = fixed_model({})
    eos = model.lm.speech_token_size
    model.llm_decoder.bias[[0, eos // 2, eos]] = torch.tensor([0.8, 0.8, 0.2]).log()
    speaker = Speaker(model, Sampling(top_p=1, win_size=0), Rules(books=2, fewest=0))
    frames = []
    for speaker.seed in range(80):
        tokens = list(speaker.say([1] * 4))
        assert speaker.last.ended and tokens == [0, eos // 2] * (len(tokens) // 2)
        frames.append(len(tokens) // 2)
    assert sum(frames) / len(frames) == pytest.approx(1 / (1 - 0.8**2), abs=0.7)  # 2.8, against 5 under that mask


@pytest.mark.parametrize("length", [3, 10, 12])
def test_streaming_follows_the_training_layout_as_the_cache_grows(length):
    model, text = open_model(CASE / "llm_stock.pt")[0], random.Random(length).choices(range(300), k=length)
    model.llm_decoder.bias.data[model.lm.speech_token_size] -= 50
    tokens = list(Speaker(model, GREEDY).stream([one] for one in text))
    batch = collate([Example(text, tokens, bistream=True)], model.lm).inputs
    logits, is_speech = model(**{**batch, "targets": None}), batch["targets"] < model.lm.speech_token_size
    assert len(tokens) == 20 * length
    assert logits[is_speech, : model.lm.speech_token_size].argmax(1).tolist() == tokens
    resumed = Speaker(model, GREEDY).stream([text[2:]], Prompt(None, text[:2], tokens[:17]))
    assert list(resumed)[:20] == tokens[17:37]


def test_speech_starts_before_the_text_ends():
    model = open_model(CASE / "llm_stock.pt")[0]
    text = iter([[1] * model.lm.mix_ratio[0], [2]])
    next(Speaker(model, GREEDY).stream(text))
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
        next(Speaker(model, GREEDY).say([1, 2]))
