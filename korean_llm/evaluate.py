"""Prints, as JSON, a model's loss and perplexity on a token file, and its bits per byte if given the tokenizer."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import device_option, precision_option
from korean_llm.data.token_file import open_tokens, stray_id
from korean_llm.data.tokenizer import Vocabulary, open_vocabulary


@dataclass(frozen=True)
class Settings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, a run's folder or a Llama folder.")
    data: Path = option(REQUIRED, "The token file.")
    tokenizer: Path | None = option(None, "The file's tokenizer, for bits per byte.")
    seq_len: int | None = option(None, "The window (default: 2048, or the model's context if shorter).", least=1)
    stride: int | None = option(None, "How far the window moves (default: a quarter of it).", least=1)
    batch_size: int = option(4, "Windows at a time.", least=1)
    device: str | None = device_option()
    precision: str = precision_option()


def scored_bytes(tokens: np.ndarray, vocabulary: Vocabulary) -> int:
    """The UTF-8 size of the documents, less that of the first token, which nothing predicts."""
    documents = np.split(tokens, np.flatnonzero(tokens == vocabulary.eos) + 1)
    sizes = [len(vocabulary.decode(ids.tolist()).encode()) for ids in (tokens[:1], *documents)]
    return sum(sizes[1:]) - sizes[0]


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "korean_llm.evaluate", __doc__, argv)
    tokens, vocabulary = open_tokens(s.data, 2), open_vocabulary(s.tokenizer) if s.tokenizer else None
    from korean_llm.infer.decoding import open_model, total_loss

    model, context = open_model(s.checkpoint, s.device, s.precision)
    length = s.seq_len or min(2048, context)
    if (stride := s.stride or max(1, length // 4)) > length:
        raise UserError(f"--stride is {stride}, which would skip tokens: the window is {length}.")
    if length > context:
        log.note(f"--seq_len {length} is longer than the {context} tokens that the model was trained on.")
    if fault := stray_id(s.data, tokens, min(model.config.vocab_size, vocabulary.size if vocabulary else 2**16)):
        raise UserError(fault)
    nats, count = total_loss(model, tokens, length, stride, s.batch_size), len(tokens) - 1
    result = {"loss": nats / count, "perplexity": math.exp(nats / count), "tokens": count}
    if vocabulary and (size := scored_bytes(tokens, vocabulary)) > 0:
        result |= {"bits_per_byte": nats / math.log(2) / size, "bytes": size}
    log.say(json.dumps({**result, "seq_len": length, "stride": stride}))


if __name__ == "__main__":
    run_command(main)
