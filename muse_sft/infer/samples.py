"""Replies of the model in training to a few validation prompts."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

import numpy as np
import torch

from common.train.loop import Trainer
from muse_sft.data.dataset import Dataset
from muse_sft.data.music import section_faults
from muse_sft.data.tokenizer import Encoder
from quintet_kernels import Rows

SHOWN_CHARACTERS = 300  # of a sample's prompt, and of its reply
LENGTH_FACTOR = 2  # without a limit, a reply may be this many times as long as the row's own


@dataclass
class Sample:
    prompt: list[int]
    max_new_tokens: int
    reply: list[int] = field(default_factory=list)
    ended: bool = False


def _first_turns(rows: Dataset, count: int, max_new_tokens: int | None, has_pairs: bool) -> list[Sample]:
    """The first rows that have a reply, each up to its first labelled token."""
    samples: list[Sample] = []
    for index in range(len(rows)):
        row = rows.pair(index).chosen if has_pairs else rows[index]
        labelled = np.append(row.labels >= 0, False)
        if labelled.any():
            start = int(labelled.argmax())
            length = int(labelled[start:].argmin())
            samples.append(Sample(row.ids[:start].tolist(), max_new_tokens or LENGTH_FACTOR * length))
        if len(samples) == count:
            break
    return samples


def _next_ids(trainer: Trainer, samples: list[Sample], allowed: torch.Tensor) -> list[int]:
    """The greedy next ids. They come from `forward`, without a KV cache, as FSDP2 gathers the weights only there."""
    device = trainer.run.group.device
    sequences = [sample.prompt + sample.reply for sample in samples]
    packed = Rows.of([len(sequence) for sequence in sequences]).to(device)
    ids = torch.tensor([token for sequence in sequences for token in sequence], device=device)
    logits = trainer.engine.forward({"ids": ids, "sequences": packed, "labelled": packed.starts[1:].long() - 1})
    chosen = logits.masked_fill(~allowed, -torch.inf).argmax(1).tolist()
    return trainer.run.group.on_main(lambda: chosen)  # so that all ranks stop together


def log_samples(
    trainer: Trainer, rows: Dataset, encoder: Encoder, count: int, max_new_tokens: int | None
) -> dict[str, float]:
    """Logs `count` replies, on all ranks together. For a music model it returns the share that are whole sections."""
    samples = _first_turns(rows, count, max_new_tokens, encoder.reads_pairs)
    stop_ids = encoder.stop_ids
    allowed = torch.zeros(len(encoder.is_code), dtype=torch.bool)
    allowed[encoder.known] = True
    allowed = allowed.to(trainer.run.group.device)

    with trainer.logger.off_the_clock(), trainer.engine.evaluating():
        running = samples
        while running:
            for sample, token in zip(running, _next_ids(trainer, running, allowed)):
                sample.reply.append(token)
                sample.ended = token in stop_ids
            running = [sample for sample in running if not sample.ended and len(sample.reply) < sample.max_new_tokens]

    well_formed = []
    for sample in samples:
        prompt = encoder.decode(sample.prompt)[-SHOWN_CHARACTERS:]
        reply = encoder.decode(sample.reply)
        shown = {"prompt": prompt, "reply": reply[:SHOWN_CHARACTERS], "ended": sample.ended}
        trainer.run.log.info(f"Sample at step {trainer.progress.step}: {json.dumps(shown, ensure_ascii=False)}")
        well_formed.append(sample.ended and not section_faults(reply))
    return {"well_formed": float(np.mean(well_formed))} if encoder.is_code.any() else {}
