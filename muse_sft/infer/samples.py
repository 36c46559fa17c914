"""Replies of the model in training to a few validation prompts."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch

from common.train.loop import Training
from muse_sft.data.selection import Dataset
from muse_sft.data.tokenizer import Encoder
from quintet_kernels import Rows

LENGTH_FACTOR = 2  # without a limit, a reply may be this many times as long as the row's own


@dataclass
class Sample:
    prompt: list[int]
    most: int
    reply: list[int] = field(default_factory=list)
    ended: bool = False


def _first_turns(rows: Dataset, count: int, max_new_tokens: int | None) -> list[Sample]:
    """The first rows that have a reply, each up to its first labelled token."""
    samples: list[Sample] = []
    for index in range(len(rows)):
        row = rows[index]
        labelled = np.append(row.labels >= 0, False)
        if labelled.any():
            start = int(labelled.argmax())
            length = int(labelled[start:].argmin())
            samples.append(Sample(row.ids[:start].tolist(), max_new_tokens or LENGTH_FACTOR * length))
        if len(samples) == count:
            break
    return samples


def _next_ids(training: Training, samples: list[Sample], allowed: torch.Tensor) -> list[int]:
    """Greedy. It goes through `forward` and so keeps no KV cache, because FSDP2 gathers the weights only there."""
    device = training.run.group.device
    sequences = [sample.prompt + sample.reply for sample in samples]
    rows = Rows.of([len(sequence) for sequence in sequences]).to(device)
    ids = torch.tensor([token for sequence in sequences for token in sequence], device=device)
    logits = training.engine.wrapped(ids=ids, rows=rows, at=rows.starts[1:].long() - 1)
    chosen = logits.masked_fill(~allowed, -torch.inf).argmax(1).tolist()
    return training.run.group.on_main(lambda: chosen)  # so that all ranks stop together


def draw_samples(
    training: Training, rows: Dataset, encoder: Encoder, count: int, max_new_tokens: int | None
) -> list[Sample]:
    """All ranks must call it."""
    samples = _first_turns(rows, count, max_new_tokens)
    stop_ids = encoder.stop_ids
    allowed = torch.zeros(len(encoder.is_code), dtype=torch.bool)
    allowed[encoder.known] = True
    allowed = allowed.to(training.run.group.device)

    engine = training.engine
    engine.model.eval()
    with training.off_the_clock(), torch.no_grad(), engine.still_weights():
        running = samples
        while running:
            for sample, token in zip(running, _next_ids(training, running, allowed)):
                sample.reply.append(token)
                sample.ended = token in stop_ids
            running = [sample for sample in running if not sample.ended and len(sample.reply) < sample.most]
    engine.reshard()
    engine.model.train()
    return samples
