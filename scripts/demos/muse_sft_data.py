"""Writes an untrained tiny Qwen3 (`stock/`) and made-up songs.

A section's codes climb, fall or stay, as its description says, so it is easy to see whether a model has learned them.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from common.io import files
from common.models import hf
from common.models.reference import Decoder

CODEBOOK_SIZE = 32
MOVES = {"climbing": 1, "falling": -1, "steady": 0}
FIRST_CODES = {"Intro": 8, "Verse": 16, "Chorus": 24}
SECTION_CODES = 6
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "torch_dtype": "float32",
}


def song(sections: Iterable[tuple[str, str]], sung: bool = True) -> dict[str, Any]:
    messages = []
    for name, move in sections:
        codes = "".join(f"<AUDIO_{FIRST_CODES[name] + MOVES[move] * beat}>" for beat in range(SECTION_CODES))
        messages.append({"role": "user", "content": f"[{name}][desc:{move}]"})
        messages.append({"role": "assistant", "content": f"[SOA]{codes}[EOA]" if sung else ""})
    return {"messages": messages}


def write_songs(path: Path, songs: Iterable[Mapping[str, Any]]) -> None:
    files.write_text(path, "".join(json.dumps(one) + "\n" for one in songs))


def write_stock_model(folder: Path, sizes: Mapping[str, Any] = TINY, words: Iterable[str] = ()) -> None:
    """A Qwen3 with random weights, and a byte-level tokenizer that knows the songs' words and `words`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*MOVES, *FIRST_CODES, "user", "assistant", "desc", "][", "\n\n", *words], trainer)
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<think>", "</think>"])
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": tokenizer.get_vocab_size(),
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        **sizes,
    }
    decoder = hf.decoder_config(config, folder)
    dtype = getattr(torch, config["torch_dtype"])
    torch.manual_seed(0)
    with files.atomic(folder, folder=True) as temporary:
        hf.write_weights(temporary, decoder, {name: x.to(dtype) for name, x in Decoder(decoder).state_dict().items()})
        tokenizer.save(str(temporary / "tokenizer.json"))
        files.write_json(temporary / "config.json", config)
        files.write_json(temporary / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def main(folder: Path) -> None:
    rng = random.Random(0)
    sections = [(name, move) for name in FIRST_CODES for move in MOVES]
    trained = [tuple(rng.choices(sections, k=rng.randint(1, 3))) for _ in range(400)]
    unseen = sorted(set(itertools.product(sections, repeat=3)) - set(trained))
    write_songs(folder / "train.jsonl", map(song, trained))
    write_songs(folder / "val.jsonl", map(song, rng.sample(unseen, 20)))
    write_songs(folder / "requests.jsonl", [song(sections[start::4][:3], sung=False) for start in range(2)])
    write_stock_model(folder / "stock")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
