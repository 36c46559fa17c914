"""Prints a model's loss, token accuracy, word error rate and voice accuracy as JSON."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, as_data, build, keys_of, option
from common.cli.options import text_encoding_option
from common.data.dropped import max_bad_share_option
from common.io.outputs import overwrite_option
from speech_llm.compat.config import Sampling
from speech_llm.settings import INDEX_WORKERS, ModelFlags

if TYPE_CHECKING:
    from speech_llm.data.selection import Utterances
    from speech_llm.infer.listening import Scorer
    from speech_llm.infer.loading import Setup
    from speech_llm.models.fused import FusedSpeechModel


@dataclass(frozen=True)
class Data:
    """The data."""

    data: Path = option(REQUIRED, "A list file, or anything that one may name.", aliases=["--cv_data"])
    cache_dir: Path | None = option(None, "Where the data's index is kept. Default: it is not kept.")
    num_workers: int = option(0, "Loader processes.", least=0)
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()


@dataclass(frozen=True)
class Listening:
    """The word error rate, and whether the voice is the reference's."""

    wer: bool = option(False, "Speak the transcripts, and score what Whisper hears. It needs a model of Mimi's tokens.")
    wer_utterances: int = option(200, "At most so many, evenly spaced in the data.", least=1)
    floor: bool = option(True, "Also score the recordings' own tokens. That takes as long again, whatever the model.")
    whisper: str = option("openai/whisper-base", "The recogniser's hub id or folder.")
    language: str = option("en", "Whisper's code for the language of the speech.")
    output_dir: Path | None = option(None, "Keep the sound and transcripts.jsonl here.")
    overwrite: bool = overwrite_option("the sound in --output_dir")
    greedy: bool = option(False, "Always take the likeliest token.")
    seed: int = option(0, "Of the sampling.", least=0, most=2**63 - 1)
    batch_size: int = option(16, "Utterances that are generated at once.", least=1)


def _word_errors(
    model: FusedSpeechModel, setup: Setup, corpus: Utterances, scorer: Scorer, listening: Listening, sampling: Sampling
) -> dict[str, Any]:
    from speech_llm.data.tokenizer import decode
    from speech_llm.infer.listening import reference_voices, respeak, spread

    numbers = spread(corpus, listening.wer_utterances)
    if model.lm.use_speaker_encoder:
        scorer.voices = reference_voices(corpus, numbers)
    spoken = respeak(model, setup.hparams, corpus, numbers, sampling, listening.seed, listening.batch_size)
    speakers = corpus.speakers
    unended = 0
    for number, speech in zip(log.progress(numbers, "Speaking and transcribing", len(numbers)), spoken):
        row = corpus[number]
        text = decode(setup.tokenizer, row["text"])
        recorded = row["speech"] if listening.floor else None
        scorer.add(text, generated=speech.tokens, recorded=recorded, speaker=speakers[number])
        if not speech.ended:
            unended += 1
    return {**scorer.finish(), "unended": unended}


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("speech_llm.evaluate", __doc__, ModelFlags, Data, Listening, Sampling).read(argv)
    flags = build(ModelFlags, given)
    data = build(Data, given)
    listening = build(Listening, given)
    idle = sorted(keys_of(Listening, Sampling).intersection(vars(given)) - {"wer"})
    if idle and not listening.wer:
        raise UserError(f"--{idle[0]} has no effect without --wer.")
    from common.data.sampler import load_batches
    from common.infer.inference import sum_losses
    from common.models.codec import open_codec
    from speech_llm.data.cache import Indexer, open_index
    from speech_llm.data.sampler import load_micro_batch, validation_batches
    from speech_llm.data.selection import Utterances
    from speech_llm.data.sources import expand
    from speech_llm.infer.decoding import GREEDY
    from speech_llm.infer.listening import Scorer, check_scorer_folder
    from speech_llm.infer.loading import for_inference
    from speech_llm.models.whisper import Whisper

    model, setup, device = for_inference(flags)
    sampling = GREEDY if listening.greedy else build(Sampling, given, as_data(setup.hparams.sampling))
    with tempfile.TemporaryDirectory() as scratch:
        scorer = None
        if listening.wer:
            codec = open_codec(setup.codec, device, "--wer")
            recogniser = Whisper(listening.whisper, listening.language, device)
            scorer = Scorer(codec, recogniser, listening.output_dir or Path(scratch))

        # Index and filter the data, as training does.
        indexer = Indexer(
            setup.tokenizer,
            keep_audio=model.lm.use_speaker_encoder,
            cache=data.cache_dir or Path(scratch),
            workers=INDEX_WORKERS,
            codec=setup.hparams.codec,
            text_encoding=data.text_encoding,
        )
        index_files = indexer.build(expand(str(data.data), "--data", data.text_encoding))
        corpus = Utterances(open_index(index_files), setup.hparams, setup.qwen.vocab_size)
        log.note("\n".join(corpus.report(data.data)))
        corpus.require_enough_usable(data.data, data.max_bad_share)
        corpus.codec_checksum(data.data, setup.codec_checksum)
        if listening.output_dir:
            count = min(listening.wer_utterances, len(corpus))
            check_scorer_folder(listening.output_dir, count, listening.overwrite, corpus.table["wav"].to_pylist())

        # Sum the loss over all batches.
        shard = [(micro_batch, False) for micro_batch in validation_batches(corpus, setup.hparams)]  # none is a dummy
        load = functools.partial(load_micro_batch, corpus, setup.hparams)
        batches = load_batches(load, shard, data.num_workers, device)
        totals = sum_losses(model, batches, len(shard))
        word_errors = _word_errors(model, setup, corpus, scorer, listening, sampling) if scorer else {}
    result = {
        "loss": totals["loss"] / totals["denominator"],
        "acc": totals["correct"] / totals["targets"],
        "utterances": len(corpus),
        "targets": int(totals["targets"]),
        "skipped": {reason: len(rows) for reason, rows in corpus.skipped.items()},
        **word_errors,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    run_command(main)
