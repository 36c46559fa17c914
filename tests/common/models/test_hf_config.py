"""Each key of config.json that changes the model is followed as transformers follows it, or refused by name."""

import json

import pytest
import torch
import transformers

from common.cli.errors import UserError
from common.infer.kv_cache import KVCache
from common.models import hf
from common.models.fused_decoder import FP32, PLAIN, load_decoder

SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SAVED = {"model_type": "llama", **SIZES, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
FACTORS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", **FACTORS}


def test_rope_scaling_wins_over_rope_parameters():
    raw = SAVED | {"rope_scaling": LLAMA3}
    ours = hf.decoder_config(raw, "config.json")
    theirs = transformers.AutoConfig.for_model(**raw).rope_parameters
    assert (ours.rope_theta, *ours.rope_scaling) == tuple(theirs[key] for key in ("rope_theta", *hf.LLAMA3_KEYS))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "longrope", "factor": 4.0}}, "rope_scaling"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "RoPE's factor is empty"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "RoPE's factor is 0"),
        ({"model_type": "mistral"}, "sliding_window is 4096"),
        ({"model_type": "smollm3", "no_rope_layers": []}, "no_rope_layers has 0 entries"),
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 5e5}}, "under one of the two keys"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "rope_parameters"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        hf.decoder_config(SAVED | change, "config.json")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OPTIONS = {
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 16, "attention_bias": True},
    "mistral in its window": {"model_type": "mistral", "sliding_window": 256},
    "smollm3": {"model_type": "smollm3", "mlp_bias": True},
    "smollm3, listed, yarn": {"model_type": "smollm3", "no_rope_layers": [0, 1, 0, 1], "rope_scaling": YARN},
    "linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
    "yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN},
    "yarn by default": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 2.0}},
    "yarn by lengths": {"model_type": "llama", "rope_parameters": YARN | {"factor": None, "attention_factor": 1.3}},
    "yarn, all keys": {
        "model_type": "llama",
        "rope_theta": 100.0,
        "rope_scaling": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 1},
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_logits_and_gradients_are_transformers(tmp_path, name):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 4, "num_key_value_heads": 1}
    raw = {**SIZES, **sizes, "max_position_embeddings": 256, "pad_token_id": None, **OPTIONS[name]}
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(raw)))
    )
    for param in theirs.parameters():
        param.data.normal_(float(param.ndim == 1), 0.2)
    theirs.save_pretrained(tmp_path)
    ids = torch.randint(50, (1, 40))
    expected = theirs(ids, labels=ids)
    expected.loss.backward()

    config = hf.decoder_config(raw, "config.json")
    assert hf.read_config(tmp_path)[0] == config, "as transformers saves it, with all defaults"
    assert hf.decoder_config(hf.config_json(config), "config.json") == config
    gradients = hf.layout(config).to_ours({name: param.grad for name, param in theirs.named_parameters()}, name)
    for plan in (PLAIN, FP32):
        model = load_decoder(config, hf.read_weights(tmp_path, config), plan=plan)
        torch.testing.assert_close(model(ids), expected.logits, atol=5e-5, rtol=0)
        (model(ids[:, :-1], ids[:, 1:])[0] / 39).backward()
        torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, gradients, atol=5e-5, rtol=0)

    cache = KVCache(model, rows=1, capacity=40)
    cache.extend(0, ids[0, :-1])
    torch.testing.assert_close(model.logits(cache.step(ids[:, -1])), expected.logits[:, -1], atol=5e-5, rtol=0)
