import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

from common.cli.errors import UserError
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from korean_llm.data.file_lists import Source, short_names, training_sources
from korean_llm.data.mixture import Mixture, Phase, whole_weights
from korean_llm.data.windows import Windows


def random_weights(rng, count):
    skew = rng.choice([1, 3, 8])
    return {f"s{number}": Fraction(rng.random() ** skew) + Fraction(1, 1000) for number in range(count)}


def test_no_source_is_ever_two_windows_off_its_share():
    rng = random.Random(0)
    for _ in range(40):
        weights = random_weights(rng, rng.choice([1, 2, 3, 17, 60]))
        phase = Phase(whole_weights(weights), position=0, drawn_before={})
        start = rng.choice([0, 10**9])
        counts = Counter(phase.drawn(start))
        shares = {source: float(weight / sum(weights.values())) for source, weight in weights.items()}
        for position in range(start, start + 200):
            source, before = phase.at(position)
            assert before == counts[source]
            counts[source] += 1
            assert all(abs(counts[name] - share * (position + 1)) < 2 for name, share in shares.items())
        assert counts == Counter(phase.drawn(start + 200))


def test_changes_of_weights_neither_repeat_nor_skip():
    rng = random.Random(1)
    phase = Phase({"s0": 1}, position=0, drawn_before={})
    counts = Counter()
    for position in range(600):
        if position % 37 == 36:  # sources also leave, and come back
            phase = phase.then(whole_weights(random_weights(rng, rng.randint(1, 5))), position)
        source, before = phase.at(position)
        assert before == counts[source]
        counts[source] += 1
    assert len(counts) == 5


def test_weights_globs_and_colons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a1.bin", "a1.bin.json", "a2.bin", "b:2", "c:d.bin"):
        (tmp_path / name).touch()

    def parsed(*words):
        return [([str(path) for path in source.paths], source.weight) for source in training_sources(words)]

    assert parsed("a*:0.3", "b:2:7e-1") == [(["a1.bin", "a2.bin"], 0.3), (["b:2"], 0.7)]
    assert parsed("b:2", "c:d.bin") == [(["b:2"], None), (["c:d.bin"], None)]
    assert isinstance(training_sources(["a1.bin"])[0], Source)
    mistakes = {
        "has no weight": ["a1.bin:1", "a2.bin"],
        "twice": ["a*", "a1.bin"],
        "matches no file": ["x*"],
        "from 0 up": ["a1.bin:nan"],
        "all weights are 0": ["a1.bin:0"],
    }
    for message, words in mistakes.items():
        with pytest.raises(UserError, match=message):
            training_sources(words)
    assert short_names([tmp_path / "x/val.bin", tmp_path / "y/val.bin"]) == ["x/val", "y/val"]


def test_under_a_mask_each_document_has_the_loss_that_it_has_alone():
    tokens = np.array([5, 6, 2, 7, 8, 9, 2, 2, 10, 11, 12, 13, 14], "<u2")
    model = FusedDecoder(DecoderConfig(16, 32, 1, 2, 1, 16, 48, init_std=0.3))
    alone = 0
    for start, end in ((0, 3), (3, 6), (6, 7), (7, 8), (8, 12)):
        row = torch.from_numpy(tokens[None, start : end + 1].astype(np.int64))
        alone += model(row[:, :-1], row[:, 1:])[0].item()
    masked = model(**Windows(tokens, 6, 2, eos=2).load([0, 1]).inputs)[0].item()
    unmasked = model(**Windows(tokens, 6, 2).load([0, 1]).inputs)[0].item()
    assert masked == pytest.approx(alone, rel=1e-5) and unmasked != pytest.approx(alone, rel=1e-3)


def mixture_of(eos):
    """Two sources of 2 and 3 windows, each of four tokens. A step takes two windows."""
    sources = {
        "a": Windows(np.array([5, 2, 6, 7, 8, 9, 10, 2, 11], "<u2"), 4, 2, eos=eos),
        "b": Windows(np.array([2, 3, 4, 2, 12, 13, 14, 15, 16, 2, 17, 18, 19], "<u2"), 4, 2, eos=eos),
    }
    return Mixture(sources, Phase({"a": 1, "b": 1}, position=0, drawn_before={}))


def test_a_mixed_batch_is_cut_into_documents_under_a_mask():
    part = [("a", 0), ("b", 2), ("b", 1)]
    inputs = mixture_of(eos=2).load(part).inputs
    assert inputs["ids"].tolist() == [[5, 2, 6, 7], [16, 2, 17, 18], [12, 13, 14, 15]]
    assert inputs["labels"].tolist() == [[2, 6, 7, 8], [2, 17, 18, 19], [13, 14, 15, 16]]
    assert list(inputs["sequences"].lengths) == [2, 2, 2, 2, 4]
    assert "sequences" not in mixture_of(eos=None).load(part).inputs


def test_a_steps_epoch_is_that_of_its_last_window_over_all_sources():
    mixture = mixture_of(eos=None)
    assert [mixture.indices(position).epoch for position in range(0, 12, 2)] == [0, 0, 1, 1, 1, 2]
