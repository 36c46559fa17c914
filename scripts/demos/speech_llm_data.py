"""Writes a random Qwen2 folder, and a corpus whose speech tokens are a known function of text and voice.

A voice is a hum at its own pitch. It says each letter as two tokens, from its own half of the 64 codes.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files

LETTERS = "abcdefgh"
PITCHES = {"low": 140, "high": 520}
RATE = 24000
TINY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


@dataclass(frozen=True)
class Flags:
    """The output."""

    output_dir: Path = option(REQUIRED, "Gets qwen/, corpus/, low.wav and high.wav.")
    utterances: int = option(200, "How many.", least=1, most=100_000)


def write_qwen(folder: Path, sizes: Mapping[str, Any]) -> None:
    """Random weights, and a tokenizer with one token for each byte."""
    import torch
    from tokenizers.pre_tokenizers import ByteLevel

    from common.models import hf
    from common.models.reference import Decoder

    raw = {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True, **sizes}
    files.write_json(folder / "config.json", raw)
    files.write_json(folder / "vocab.json", {letter: n for n, letter in enumerate(sorted(ByteLevel.alphabet()))})
    files.write_text(folder / "merges.txt", "#version: 0.2\n")
    torch.manual_seed(0)
    config = hf.decoder_config(raw, folder)
    hf.write_weights(folder, config, Decoder(config).state_dict())


def tokens_of(text: str, voice: str) -> list[int]:
    first = 32 if voice == "high" else 0
    return [first + 2 * LETTERS.index(letter) + half for letter in text for half in (0, 1)]


def sentences(count: int) -> list[str]:
    """Different ones, of four to six letters; a longer list starts with a shorter one."""
    rng = random.Random(0)
    found: dict[str, None] = {}
    while len(found) < count:
        found["".join(rng.choices(LETTERS, k=rng.randint(4, 6)))] = None
    return list(found)


def write_hum(path: Path, voice: str, seconds: float, seed: int, rate: int = RATE) -> None:
    import numpy as np
    import soundfile

    rng = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    pitch = PITCHES[voice] * rng.uniform(0.95, 1.05)
    wave = sum(np.sin(2 * np.pi * n * pitch * time + rng.uniform(0, 6)) / n for n in range(1, 5))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.3 * wave + rng.normal(0, 0.01, len(time)), rate)


def write_utterance(path: Path, text: str, tokens: Sequence[int], voice: str, seed: int) -> None:
    import torch

    write_hum(path, voice, len(tokens) / 25, seed)
    path.with_suffix(".txt").write_text(text + "\n", encoding="utf-8")
    torch.save(torch.tensor(tokens), path.with_name(f"{path.stem}_fsq.pt"))


def write_corpus(folder: Path, count: int) -> None:
    for number, text in enumerate(sentences(count)):
        voice = list(PITCHES)[number % 2]
        write_utterance(folder / f"{voice}_{number:05}.wav", text, tokens_of(text, voice), voice, number)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.demos.speech_llm_data", __doc__, argv)
    write_qwen(flags.output_dir / "qwen", TINY)
    write_corpus(flags.output_dir / "corpus", flags.utterances)
    for voice in PITCHES:
        write_hum(flags.output_dir / f"{voice}.wav", voice, 1, flags.utterances)


if __name__ == "__main__":
    run_command(main)
