"""Prints a model's loss and token accuracy on a data set, as JSON. The metrics are those of validation."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, Parser, build, option
from speech_llm.settings import INDEX_WORKERS, ModelFlags


@dataclass(frozen=True)
class Data:
    """The data."""

    data: Path = option(REQUIRED, "A list file, or anything that one may name.", aliases=["--cv_data"])
    cache_dir: Path | None = option(None, "Where the data's index is kept. Unset: it is not kept.")
    num_workers: int = option(0, "Loader processes.", least=0)


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("speech_llm.evaluate", __doc__, ModelFlags, Data).read(argv)
    flags = build(ModelFlags, given)
    data = build(Data, given)
    from common.data import feed
    from common.infer.inference import sum_losses
    from speech_llm.data.cache import Indexer, open_index
    from speech_llm.data.feed import load_part, validation_parts
    from speech_llm.data.selection import Corpus
    from speech_llm.data.sources import expand
    from speech_llm.infer.loading import for_inference

    model, setup, _ = for_inference(flags)
    with tempfile.TemporaryDirectory() as scratch:
        # Index and filter the data, as training does.
        cache = data.cache_dir or Path(scratch)
        indexer = Indexer(setup.tokenizer, keep_audio=model.lm.use_speaker_encoder, cache=cache, workers=INDEX_WORKERS)
        index_files = indexer.build(expand(str(data.data), "--data"))
        corpus = Corpus(open_index(index_files), setup.recipe, setup.qwen.vocab_size)
        log.note("\n".join(corpus.report(data.data)))

        # Sum the loss over all batches.
        shares = [(part, True) for part in validation_parts(corpus, setup.recipe)]  # True: it is no filler
        load = functools.partial(load_part, corpus, setup.recipe)
        batches = feed.loaded(load, shares, workers=data.num_workers, pin=False)
        totals = sum_losses(model, (batch for batch, _ in batches), len(shares))
    result = {
        "loss": totals["loss"] / totals["weight"],
        "acc": totals["right"] / totals["targets"],
        "utterances": len(corpus),
        "targets": int(totals["targets"]),
        "skipped": {reason: len(rows) for reason, rows in corpus.skipped.items()},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run_command(main)
