"""The decoder beside transformers, with packing, with its cache, and sampling from it."""

import pytest
import torch
import transformers

from common.cli.errors import UserError
from common.data.sampler import pack
from common.infer.kv_cache import KVCache
from common.infer.sampling import Sampling, probabilities, sample
from common.models import hf
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder, load_decoder

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 32},
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}


@pytest.fixture
def model():
    return FusedDecoder(DecoderConfig(50, 32, 2, 4, 2, 8, 40, qk_norm=True, init_std=0.3)).eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_folders_go_both_ways_with_transformers(tmp_path, family, monkeypatch):
    config = transformers.AutoConfig.for_model(family, **SIZES, num_key_value_heads=2, **FAMILIES[family])
    theirs, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(50, (2, 40))
    for param in theirs.parameters():
        param.data.normal_(0, 0.3)
    theirs.save_pretrained(tmp_path / "a", max_shard_size="20KB")
    config, _ = hf.read_config(tmp_path / "a")
    weights = hf.read_weights(tmp_path / "a", config)
    torch.testing.assert_close(load_decoder(config, weights)(ids), theirs(ids).logits, atol=2e-5, rtol=0)

    theirs.config.save_pretrained(tmp_path / "b")
    monkeypatch.setattr(hf, "SHARD_BYTES", 20_000)
    hf.write_weights(tmp_path / "b", config, weights)
    assert torch.equal(type(theirs).from_pretrained(tmp_path / "b")(ids).logits, theirs(ids).logits)


@pytest.mark.parametrize(
    "change", [{"model_type": "gpt2"}, {"use_sliding_window": True}, {"rope_scaling": {"type": "dynamic"}}]
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(UserError, match=next(iter(change))):
        hf.decoder_config({"model_type": "qwen3", **SIZES, **change}, "config.json")


def test_packed_rows_give_each_rows_own_loss(model):
    ids = [torch.randint(50, (n,)) for n in (5, 1, 9)]
    labels = [row.roll(1).masked_fill(torch.arange(len(row)) % 3 == 1, -100) for row in ids]
    each = [
        torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="none")[y >= 0] for x, y in zip(ids, labels)
    ]
    batch = pack(ids, labels, sequence_means=True)
    loss, sums = model(**batch.inputs)
    assert (batch.denominator, batch.items) == (10, 15)
    torch.testing.assert_close(loss, torch.cat(each).sum())
    torch.testing.assert_close(sums["mean_loss"], sum(row.mean() for row in each))


@torch.no_grad()
def test_the_cache_agrees_with_a_whole_pass(model):
    ids, cache = torch.randint(50, (2, 12)), KVCache(model, 2, 12)
    whole = model(ids)

    def check(h, expected):
        torch.testing.assert_close(model.logits(h), expected, atol=1e-4, rtol=0)

    check(cache.extend(0, ids[0, :7]), whole[0, :7])
    check(cache.extend(1, model.embed(ids[1, :2])), whole[1, :2])
    check(cache.step(ids[[0, 1], [7, 2]]), whole[[0, 1], [7, 2]])
    check(cache.step(ids[:, 3], [False, True])[1], whole[1, 3])
    check(cache.extend(0, ids[0, 8:]), whole[0, 8:])
    cache.truncate(1, 1)
    check(cache.step(ids[:, 1], [False, True])[1], whole[1, 1])
    with pytest.raises(ValueError, match="the cache has 12"):
        cache.step(ids[:, 0])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0.1, 0.4, 0.3, 0.2]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [1 / 30, 16 / 30, 9 / 30, 4 / 30]),
        (Sampling(top_k=3), [0, 4 / 9, 3 / 9, 2 / 9]),
        (Sampling(top_p=0.5), [0, 4 / 7, 3 / 7, 0]),
        (Sampling(top_p=0), [0, 1, 0, 0]),
        (Sampling(repetition_penalty=2), [10 / 76, 16 / 76, 30 / 76, 20 / 76]),
    ],
)
def test_sampling(sampling, expected):
    logits, seen = torch.tensor([[0.1, 0.4, 0.3, 0.2]]).log(), torch.tensor([[False, True, False, False]])
    assert probabilities(logits, sampling, seen)[0].tolist() == pytest.approx(expected, abs=1e-6)
    drawn = sample(logits.expand(1000, 4), sampling, torch.arange(1000) / 1000, seen)
    assert (drawn.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=2e-3)
