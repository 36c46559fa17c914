"""A run's data: each folder is tokenised, checked, and split into training and validation songs."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.train.run import Run
from modelw.data.cache import FORMAT, SongCache, Tokenising, cached
from modelw.data.encoding import Encoding
from modelw.data.sampler import Source
from modelw.settings import Data


def fingerprint(caches: Mapping[str, SongCache]) -> str:
    """A name for the data by its content, so that a resumed run notices a change."""
    return " and ".join(f"{one.index['files']} {kind} files ({one.index['digest']})" for kind, one in caches.items())


def was_trained_on(extra_state: Mapping[str, Any], kind: str, songs: SongCache) -> bool:
    """Checks that a run had this very folder. MODEL-W's checkpoints do not say, and are taken to have had it.

    An earlier release gave other ids for songs on several MIDI ports, so for those only the count of files compares.
    """
    if "data" not in extra_state:
        return True
    name = fingerprint({kind: songs})
    if extra_state["cache_format"] < FORMAT and songs.index["with_ports"]:
        name = name.partition("(")[0]
    return any(saved.startswith(name) for saved in extra_state["data"].split(" and "))


def _accept_corrected_reading(run: Run, caches: Mapping[str, SongCache]) -> None:
    """Gives the resumed run's data its name under today's reading."""
    resumed = run.resumed
    name = fingerprint(caches)
    saved_name = resumed.extra_state.get("data", name)
    if saved_name == name or saved_name.count(" and ") != name.count(" and "):
        return
    run.log.info("This run goes on under a corrected reading: each MIDI port has its own instruments.")
    record = {**resumed.record, "identity": {**resumed.identity, "data": name}} if resumed.record else {}
    run.resumed = replace(resumed, record=record, extra_state={**resumed.extra_state, "data": name})


def open_sources(run: Run, data: Data, encoding: Encoding) -> list[Source]:
    if len(data.folders) == 2 and not data.data_dir.is_dir():
        raise UserError(f"--data_dir {data.data_dir} is not a folder. For sessions alone, use --session_blend_ratio 1.")
    scratch = None  # a dry run must leave the output folder untouched
    if run.options.dry_run and data.cache_dir.resolve().is_relative_to(run.folder.resolve()):
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))

    caches = {}
    for kind, folder in data.folders.items():
        tokenising = Tokenising(kind, encoding, data.max_seq_len, data.min_seq_len, data.text_encoding)
        tokenise = functools.partial(cached, folder, tokenising, data.cache_dir, data.num_workers, scratch)
        caches[kind] = SongCache(run.group.on_main(tokenise))
        caches[kind].tell_warnings(run.log.warn)

    # A run that goes on with its own data keeps its split, and has already been allowed the files that it skips.
    saved = run.resumed.extra_state
    has_own_data = bool(run.resumed.path) and all(was_trained_on(saved, *pair) for pair in caches.items())
    if has_own_data:
        _accept_corrected_reading(run, caches)
    sources = []
    for kind, songs in caches.items():
        folder = data.folders[kind]
        if not (has_own_data and "data" in saved):
            songs.require_enough_usable(folder, data.max_bad_share, may_be_short=data.min_seq_len != Data.min_seq_len)
        by_hash = not has_own_data or saved["held_out_up_to"] is not None
        is_held_out = songs.split_by_hash(data.train_split) if by_hash else songs.split_by_place(data.train_split)
        train, held_out = songs.windows_of(is_held_out, run.log.info)
        index = songs.index
        run.log.info(
            f"{folder}: {index['files']:,} files, {index['skipped']:,} skipped; {index['tokens']:,} tokens of "
            f"{encoding.name}; {len(train):,} windows train and {len(held_out):,} validate."
        )
        if len(train) == 0:
            raise UserError(
                f"{folder} gives nothing to train on. Add files, lower --min_seq_len or raise --train_split."
            )
        sources.append(Source(kind, songs, train, held_out, songs.highest_digest(is_held_out) if by_hash else None))
    return sources
