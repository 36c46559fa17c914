"""Continuing a text, and scoring a token file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from common.data.sampler import Batch, chunks, pack
from common.data.token_file import TokenFile
from common.infer.generation import Engine, Request
from common.infer.inference import open_decoder, sum_losses
from common.infer.sampling import Automaton, Sampling
from common.models.fused_decoder import FusedDecoder
from common.score.text_io import TextIO
from korean_llm.compat.checkpoint import read_model
from korean_llm.data.tokenizer import Vocabulary
from korean_llm.settings import SAMPLING


def open_model(path: Path, device_name: str | None, precision: str = "auto") -> tuple[FusedDecoder, int]:
    """The model on its device, and its context length."""
    config, weights, length = read_model(path)
    return open_decoder(config, weights, device_name, precision), length


def text_io_of(vocabulary: Vocabulary, context: int) -> TextIO:
    """For the scorecard: the model as its export will be."""
    return TextIO(
        encode=vocabulary.encode,
        decode=vocabulary.decode,
        known_ids=range(vocabulary.size),
        start_id=vocabulary.bos,
        prefix_id=vocabulary.eos if vocabulary.bos is None else vocabulary.bos,
        stop_ids=[vocabulary.eos],
        context=context,
        sampling=SAMPLING,
    )


def continuations(
    model: FusedDecoder, vocabulary: Vocabulary, requests: Sequence[Request], sampling: Sampling, batch_size: int
) -> Iterator[Iterable[int]]:
    """Each request's new ids, until </s>; a single request's come one by one. Only the tokenizer's ids are chosen."""
    known = Automaton.of_ids(range(vocabulary.size), model.config.vocab_size)
    engine = Engine(model, min(batch_size, len(requests)), sampling, [vocabulary.eos], automaton=known)
    replies = [engine.stream(requests[0])] if len(requests) == 1 else engine.complete(requests)
    for reply in replies:
        yield (token for token in reply if token != vocabulary.eos)


def sliding_windows(
    tokens: TokenFile, length: int, stride: int, batch_size: int
) -> tuple[list[Sequence[int]], Callable[[Sequence[int]], Batch]]:
    """The micro-batches, and their loader. A window slides by `stride`, and scores only its new targets."""

    def load(starts: Sequence[int]) -> Batch:
        rows = [torch.from_numpy(tokens[start : start + length + 1].astype(np.int64)) for start in starts]
        labels = [row[1:].clone() for row in rows]
        for start, row in zip(starts, labels):
            if start > 0:
                row[: length - stride] = -1
        return pack([row[:-1] for row in rows], labels)

    window_starts = range(0, max(1, len(tokens) - 1 - length + stride), stride)
    return chunks(window_starts, batch_size), load


def summed_loss(
    model: FusedDecoder, micro_batches: Sequence[Sequence[int]], load: Callable[[Sequence[int]], Batch]
) -> tuple[float, float]:
    """The sum of the targets' losses, and their number."""
    sums = sum_losses(model, map(load, micro_batches), len(micro_batches), "batches")
    return sums.get("loss", 0.0), sums.get("denominator", 0.0)
