"""A run's training and validation sets, from its flags."""

from __future__ import annotations

import tempfile
from pathlib import Path

from common.train.run import Run
from speech_llm.data.cache import FORMAT, Indexer, open_index
from speech_llm.data.selection import Utterances
from speech_llm.data.sources import expand
from speech_llm.infer.loading import Setup
from speech_llm.settings import INDEX_WORKERS, Settings


def _open(run: Run, indexer: Indexer, source: Path, flag: str, setup: Setup) -> Utterances:
    """The usable utterances of one source. Rank 0 indexes it."""
    paths = run.group.on_main(lambda: indexer.build(expand(str(source), flag)))
    corpus = Utterances(open_index(paths), setup.hparams, setup.qwen.vocab_size)
    for line in corpus.report(source):
        run.log.info(line)
    return corpus


def open_data(run: Run, settings: Settings, setup: Setup) -> tuple[Utterances, Utterances]:
    flags = settings.flags
    hparams = setup.hparams
    scratch = None
    if run.options.dry_run:  # a dry run adds nothing to the cache
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))
    indexer = Indexer(
        tokenizer=setup.tokenizer,
        keep_audio=hparams.lm.use_speaker_encoder,
        cache=flags.cache_dir or run.folder / "cache",
        scratch=scratch,
        workers=INDEX_WORKERS,
        index_format=run.resumed.extra_state.get("index_format", FORMAT),
        codec=hparams.codec,
    )
    training = _open(run, indexer, flags.train_data, "--train_data", setup)
    validation = _open(run, indexer, flags.cv_data, "--cv_data", setup)
    if hparams.batching.batch_type == "dynamic":
        too_long = (training.lengths * hparams.frames_per_token > hparams.batching.max_frames_in_batch).sum()
        if too_long:
            run.log.warn(f"{too_long:,} utterances are longer than max_frames_in_batch; each gets a batch to itself.")
    return training, validation
