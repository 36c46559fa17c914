"""A run's training and validation sets: indexed, checked, and with no recording in both."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from common.data.held_out import not_held_out, split_by_hash
from common.train.run import Run
from speech_llm.data.cache import FORMAT, Indexer, open_index
from speech_llm.data.selection import Utterances
from speech_llm.data.sources import expand
from speech_llm.infer.loading import Setup
from speech_llm.settings import CV_SHARE, INDEX_WORKERS, Settings


def separates_sets(run: Run) -> bool:
    """False for a run that an earlier release began, which keeps its own training and validation sets."""
    resumed = run.resumed
    return resumed.identity["separates_sets"] if resumed.continues and resumed.identity else True


def _separated(run: Run, training: Utterances, validation: Utterances) -> tuple[Utterances, Utterances]:
    """Both sets, with no sound in both. The original's scripts name one list twice, which is then split."""
    if set(training.digests) != set(validation.digests):
        kept = not_held_out(training.digests, validation.digests, "utterances", run.log.info)
        return training.subset(kept), validation
    is_held_out = split_by_hash(validation.digests, CV_SHARE)
    if not is_held_out.any():
        run.log.warn("Both sets are one and the same recording, so nothing is held out: CV loss is a training loss.")
        return training, validation
    validation = validation.subset(is_held_out)
    run.log.info(f"--cv_data is the training data, so {len(validation):,} of its utterances are held out.")
    kept = not_held_out(training.digests, validation.digests, "utterances", tell=lambda line: None)
    return training.subset(kept), validation


def _accept_corrected_reading(run: Run, training: Utterances) -> None:
    """A run that an earlier release began goes on, where its data is now read in another way."""
    resumed = run.resumed
    was_read_otherwise = resumed.state and resumed.extra_state["index_format"] < FORMAT
    if was_read_otherwise and training.has_corrections and resumed.identity["train_data"] != training.fingerprint:
        run.log.info(
            f"This run goes on under a corrected reading of its data: {resumed.identity['train_data']} are now "
            f"{training.fingerprint}."
        )
        identity = {**resumed.identity, "train_data": training.fingerprint}
        run.resumed = replace(resumed, record={**resumed.record, "identity": identity})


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
        codec=hparams.codec,
        text_encoding=flags.text_encoding,
    )

    def usable(source: Path, flag: str) -> Utterances:
        paths = run.group.on_main(lambda: indexer.build(expand(str(source), flag, flags.text_encoding)))
        corpus = Utterances(open_index(paths), hparams, setup.qwen.vocab_size)
        for line in corpus.report(source):
            run.log.info(line)
        if separates_sets(run):  # an earlier release's run has already been allowed what it skips
            corpus.require_enough_usable(source, flags.max_bad_share, settings.config.is_preset)
        return corpus

    training = usable(flags.train_data, "--train_data")
    validation = usable(flags.cv_data, "--cv_data")
    codec_checksum = training.codec_checksum(flags.train_data, setup.codec_checksum)
    validation.codec_checksum(flags.cv_data, codec_checksum)
    if separates_sets(run):
        training, validation = _separated(run, training, validation)
    elif not set(training.digests).isdisjoint(validation.digests):
        run.log.warn("This run keeps the sets that it began with, so it trains on recordings of --cv_data.")
    _accept_corrected_reading(run, training)

    if hparams.batching.batch_type == "dynamic":
        too_long = (training.lengths * hparams.frames_per_token > hparams.batching.max_frames_in_batch).sum()
        if too_long:
            run.log.warn(f"{too_long:,} utterances are longer than max_frames_in_batch; each gets a batch to itself.")
    return training, validation
