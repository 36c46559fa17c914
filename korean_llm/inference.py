"""A trained model at work: continuing a text, and scoring a token file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from common import log
from common.cache import Cache
from common.decoder import LanguageModel
from common.feed import chunks, to_device
from common.hardware import inference_device, inference_plan
from common.packing import pack
from common.sampling import Sampling, sample
from korean_llm.checkpoint import read_model
from korean_llm.vocabulary import Vocabulary
from quintet_kernels import cached_weights


def open_model(path: Path, device_name: str | None) -> tuple[LanguageModel, int]:
    """The model on its device's 16-bit path, and its context length."""
    device = inference_device(device_name)
    config, weights, length = read_model(path)
    model = LanguageModel.from_weights(config, weights, device)
    model.plan = inference_plan(device)
    return model, length


@torch.no_grad()
def continuation(
    model: LanguageModel, vocabulary: Vocabulary, prompt: list[int], count: int, sampling: Sampling, seed: int
) -> Iterator[int]:
    """Up to `count` ids, until </s>. Rows of the embedding that the tokenizer lacks are never chosen."""
    cache, generator = Cache(model, 1, len(prompt) + count), torch.Generator().manual_seed(seed)
    h = cache.extend(0, torch.tensor(prompt))[-1:]
    seen = torch.zeros(1, vocabulary.size, dtype=torch.bool, device=h.device)
    seen[0, prompt] = True
    for _ in range(count):
        with cache.still_weights():
            logits = model.logits(h)[:, : vocabulary.size]
        chosen = sample(logits, sampling, torch.rand(1, generator=generator), seen)
        if int(chosen) == vocabulary.eos:
            return
        yield int(chosen)
        seen[0, chosen] = True
        h = cache.step(chosen)


@torch.no_grad()
def total_loss(model: LanguageModel, tokens: np.ndarray, length: int, stride: int, batch_size: int) -> float:
    """Nats of all tokens but the first. Windows move by `stride`, and each scores only the targets that are new."""
    starts = range(0, max(1, len(tokens) - 1 - length + stride), stride)
    batches, total = chunks(starts, batch_size), 0.0
    with cached_weights():
        for batch in log.progress(batches, "batches", len(batches)):
            rows = [torch.from_numpy(tokens[start : start + length + 1].astype(np.int64)) for start in batch]
            labels = [row[1:].clone() for row in rows]
            for start, row in zip(batch, labels):
                row[: length - stride if start else 0] = -1
            total += float(model(**to_device(pack([row[:-1] for row in rows], labels), model.table.device))[0])
    return total
