"""A run's training and validation rows, and the feed that draws its steps from them."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError
from common.io.text import read_json_object
from common.train.run import Launch, Run
from muse_sft.data.cache import cache_key, format_1_key, format_2_key, token_cache
from muse_sft.data.feed import Songs
from muse_sft.data.packs import make_packs
from muse_sft.data.selection import Dataset, open_corpora, select
from muse_sft.data.sources import sources
from muse_sft.data.tokenizer import Encoder
from muse_sft.formats.weights import decoder_config
from muse_sft.settings import DataFlags, TrainFlags

DATA_KEYS = "the checksum of the tokenised --dataset"  # in a run's identity
EARLIER_KEYS = {format_1_key: 1, format_2_key: 2}  # how earlier formats of the cache named their entries
DEFAULT_STEP_ROWS = 16  # the global batch, without --gradient_accumulation_steps


@contextmanager
def open_datasets(
    launch: Launch, encoder: Encoder, data: DataFlags, flags: TrainFlags, recorded_keys: Collection[str] = ()
) -> Iterator[tuple[Dataset, Dataset]]:
    """The training and validation rows. A dry run uses the default cache, but adds nothing to it.

    If `recorded_keys`, of the run that goes on, are an earlier release's, its entries are used: the rows stay the same.
    """
    assert flags.output_dir
    train_sources = sources(data.dataset, "dataset")
    val_sources = sources(flags.val_dataset, "val_dataset")
    all_sources = [*train_sources, *val_sources]
    with ExitStack() as cleanup:
        scratch = None
        if launch.options.dry_run and not data.cache_dir:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        cache = token_cache(data.cache_dir or flags.output_dir / "cache", scratch)

        def tokenise() -> list[Path]:
            key = cache_key
            for earlier_key in EARLIER_KEYS:
                if recorded_keys and earlier_key(train_sources[0].path, encoder) in recorded_keys:
                    key = earlier_key
                    log.note("An earlier release began this run, which goes on with the rows that it cached.")
            entries = [cache.path(key(source.path, encoder.for_variant(source.variant))) for source in all_sources]
            open_corpora(all_sources, entries, encoder, data)
            return entries

        # Rank 0 fills the cache, and then every rank opens it.
        entries = launch.group.on_main(tokenise)
        corpora = open_corpora(all_sources, entries, encoder, data)
        train_corpora = corpora[: len(train_sources)]
        val_corpora = corpora[len(train_sources) :]

        # The validation rows come from their own files, or else are split off.
        train_rows, val_rows = select(
            train_sources, train_corpora, data.data_seed, flags.dataset_shuffle, flags.split_dataset_ratio
        )
        if val_sources:
            val_rows, _ = select(val_sources, val_corpora, data.data_seed)
        train_rows.require_labels("dataset")
        if val_sources:
            val_rows.require_labels("val_dataset")
        elif len(val_rows):
            val_rows.require_labels("split_dataset_ratio")
        yield train_rows, val_rows


def _accumulation_steps(run: Run, flags: TrainFlags) -> int:
    """The flag's value, else that of the resumed run, else enough for DEFAULT_STEP_ROWS rows a step."""
    if flags.gradient_accumulation_steps:
        return flags.gradient_accumulation_steps
    batch_size = flags.per_device_train_batch_size
    recorded = run.recorded.get("split", {})
    if recorded.get("batch_size") == batch_size and recorded.get("accumulation"):
        return recorded["accumulation"]
    return math.ceil(DEFAULT_STEP_ROWS / batch_size / run.world.size)


def make_feed(run: Run, rows: Dataset, encoder: Encoder, data: DataFlags, flags: TrainFlags) -> tuple[Songs, int]:
    """The sampler of training batches, and the number of gradient accumulation steps in force."""
    batch_size = flags.per_device_train_batch_size
    accumulation = _accumulation_steps(run, flags)
    step_rows = batch_size * run.micro_batches(batch_size, accumulation)
    multiple = 1  # an epoch's rows are cut to a multiple of this
    if flags.dataloader_drop_last:
        multiple = max(1, step_rows // accumulation)
    packs = None
    if flags.packing:
        assert data.max_length
        packs = make_packs(rows.lengths.tolist(), flags.packing_length or data.max_length)
    count = len(rows if packs is None else packs)
    if count < multiple:
        raise UserError(f"--dataloader_drop_last leaves nothing: there are {count} rows, and a batch has {multiple}.")
    feed = Songs(
        data=rows,
        batch_size=batch_size,
        step_rows=step_rows,
        epoch_rows=count - count % multiple,
        ranks=run.world.size,
        seed=data.data_seed if flags.train_dataloader_shuffle else None,
        flops=decoder_config(encoder.model).flops,
        packs=packs,
    )
    return feed, accumulation


def rows_were_read_again(run: Run, feed: Songs, encoder: Encoder) -> bool:
    """Whether an earlier release's cache entries were lost, and made again with another number of rows."""
    before = run.recorded.get("identity", {})
    corpora = feed.data.corpora
    if before.get("the number of rows", len(feed.data)) == len(feed.data):
        return False
    newest_format = max(read_json_object(corpus.folder / "about.json")["format"] for corpus in corpora)
    for key, its_format in EARLIER_KEYS.items():
        if newest_format > its_format and before[DATA_KEYS] == [key(corpus.path, encoder) for corpus in corpora]:
            return True
    return False
