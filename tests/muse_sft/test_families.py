"""Mistral, SmolLM3 and scaled RoPE through a whole run: transformers loads the checkpoint, and agrees."""

import pytest
import torch
import transformers

import muse_sft
from common.cli.errors import UserError
from muse_sft import train
from tests.muse_sft.helpers import chat, chat_model, here, write_rows

SMOLLM3 = {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None, "bos_token_id": 1}
MISTRAL = {"model_type": "mistral", "sliding_window": 512}


def trained(tmp_path, config, *flags):
    data = write_rows(tmp_path / "a.jsonl", [chat("Hello", "Fine.")])
    model = chat_model(tmp_path / "model", **config)
    more = ("--max_steps", 1, "--learning_rate", 0.01, *flags)
    return here(train, tmp_path / "run", "--model", model, "--dataset", data, *more) / "checkpoint-1"


@pytest.mark.parametrize(
    ("config", "flags", "rope"),
    [
        (MISTRAL, (), ("default", None, 512)),
        (SMOLLM3, ("--rope_scaling", "yarn", "--max_model_len", 1500), ("yarn", 3, 1500)),
        (
            {"rope_parameters": {"rope_theta": 50.0}},
            ("--rope_scaling", '{"type": "linear", "factor": 2}'),
            ("linear", 2, 1024),
        ),
    ],
)
def test_the_checkpoint_is_the_same_model_in_transformers(tmp_path, config, flags, rope):
    checkpoint = trained(tmp_path, config, *flags)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    settings = theirs.config.rope_parameters
    assert (settings["rope_type"], settings.get("factor"), theirs.config.max_position_embeddings) == rope
    ids = torch.arange(60)[None]
    torch.testing.assert_close(muse_sft.load(checkpoint)(ids), theirs(ids).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (MISTRAL, ("--max_length", 513), "sliding_window is 512.*if --max_length is at most 512"),
        ({}, ("--rope_scaling", "dynamic"), "--rope_scaling dynamic is not implemented"),
        ({}, ("--rope_scaling", "yarn"), "needs --max_model_len"),
        ({}, ("--rope_scaling", "yarn", "--max_model_len", 600, "--lora_rank", 2), "an adapter has no config.json"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, config, flags, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, config, *flags)
