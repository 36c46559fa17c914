"""Each key of config.json that changes the model is followed as transformers follows it, or refused by name."""

import pytest
import transformers

from common.cli.errors import UserError
from common.models import hf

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
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_scaling"),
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
