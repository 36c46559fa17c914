"""Replies of the model in training to a few validation prompts."""

from __future__ import annotations

import json

import numpy as np

from common.infer.generation import Request
from common.infer.sampling import Sampling
from common.score.runners import Decoding
from common.score.scorecard import runner_of
from common.train.loop import Trainer
from muse_sft.data.dataset import Dataset
from muse_sft.data.music import section_faults
from muse_sft.data.tokenizer import Encoder

SHOWN_CHARACTERS = 300  # of a sample's prompt, and of its reply
BATCH_SIZE = 8
LENGTH_FACTOR = 2  # without a limit, a reply may be this many times as long as the row's own


def _first_turns(rows: Dataset, count: int, max_new_tokens: int | None, has_pairs: bool) -> list[Request]:
    """The first rows that have a reply, each up to its first labelled token."""
    samples: list[Request] = []
    for index in range(len(rows)):
        row = rows.pair(index).chosen if has_pairs else rows[index]
        labelled = np.append(row.labels >= 0, False)
        if labelled.any():
            start = int(labelled.argmax())
            length = int(labelled[start:].argmin())
            samples.append(Request(row.ids[:start].tolist(), max_new_tokens or LENGTH_FACTOR * length))
        if len(samples) == count:
            break
    return samples


def log_samples(
    trainer: Trainer, rows: Dataset, encoder: Encoder, count: int, max_new_tokens: int | None
) -> dict[str, float]:
    """Logs `count` replies, on all ranks together. For a music model it returns the share that are whole sections."""
    samples = _first_turns(rows, count, max_new_tokens, encoder.reads_pairs)
    decoding = Decoding(Sampling(temperature=0), encoder.stop_ids, encoder.known.tolist(), BATCH_SIZE)
    with trainer.logger.off_the_clock(), trainer.engine.evaluating():
        replies = runner_of(trainer).replies(samples, decoding)

    well_formed = []
    for sample, ids in zip(samples, replies):
        prompt = encoder.decode(list(sample.prompt))[-SHOWN_CHARACTERS:]
        reply = encoder.decode(ids)
        ended = ids[-1] in decoding.stop_ids
        shown = {"prompt": prompt, "reply": reply[:SHOWN_CHARACTERS], "ended": ended}
        trainer.run.log.info(f"Sample at step {trainer.progress.step}: {json.dumps(shown, ensure_ascii=False)}")
        well_formed.append(ended and not section_faults(reply))
    return {"well_formed": float(np.mean(well_formed))} if encoder.is_code.any() else {}
