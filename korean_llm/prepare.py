"""Turns a corpus into token files for training and validation."""

from __future__ import annotations

import errno
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.data.held_out import digest, split_by_hash
from common.data.records import Record
from common.data.token_file import TokenFile, check_token_output, described, sidecar, token_type, write_sidecar
from common.io.files import locked
from common.io.process_map import ordered_map
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.scan import HeldOutDocuments
from korean_llm.data.sources import Corpus, Tally
from korean_llm.data.tokenizer import SPECIAL, UNK, Vocabulary, encode_in_parts, open_vocabulary
from korean_llm.data.unfinished import Progress, Unfinished, folder_for, input_keys

BUNDLE = 2**18  # characters that a worker gets at a time
_TRAIN = 0  # indices of the two splits
_VAL = 1


@dataclass(frozen=True)
class PrepareSettings:
    """The token files."""

    output: Path = option(REQUIRED, "The training file, such as data/korean_train.bin.", value="FILE")
    val_output: Path | None = option(
        None, "The validation file. Default: `val` for the word `train`, else _val.", value="FILE"
    )
    tokenizer: Path | None = option(None, "A tokenizer's file, folder or hub id. Default: tokenizer/korean_sp.")
    val_split: float = option(
        0.005, "The share of documents for validation, chosen by their hashes.", least=0, most=0.9, value="SHARE"
    )
    seed: int = option(42, "Of those hashes.")
    workers: int = option(len(os.sched_getaffinity(0)), "Processes that parse and encode.", least=1)
    hf_dataset: str | None = option(None, "Refused: --input takes a hub id.", aliases=("--hf_subset", "--hf_split"))
    overwrite: bool = option(False, "Replace token files that hold other tokens. Their runs can then not go on.")

    @property
    def validation(self) -> Path:
        name, replaced = re.subn(r"(.*)(?<![a-zA-Z])train(?![a-zA-Z])", r"\1val", self.output.stem)
        if not replaced:
            name += "_val"
        return self.val_output or self.output.with_stem(name)


class Encoded(NamedTuple):
    """A bundle of one input's records, as a worker returns it."""

    file: int
    records: int
    documents: list[bytes]
    hashes: list[int]  # of their text, so that the split is the same for every tokenizer
    text_bytes: int
    unknown: int
    tally: Tally


def _bundles(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The records in lists of about `BUNDLE` characters."""
    bundle = []
    size = 0
    for record in records:
        bundle.append(record)
        values = [record.content] if isinstance(record.content, str) else record.content.values()
        size += 1 + len(record.fault) + sum(len(value) for value in values if isinstance(value, (str, bytes)))
        if size >= BUNDLE:
            yield bundle
            bundle = []
            size = 0
    if bundle:
        yield bundle


def _encoded_bundles(
    corpus: Corpus, inputs: Sequence[Path], vocabulary: Vocabulary, start: Progress, settings: PrepareSettings
) -> Iterator[Encoded]:
    """The corpus from `start` on, in order. This process reads, and the workers parse and encode."""
    dtype = token_type(vocabulary.size)
    # A start token that is also the end token stands before each document already.
    first = np.array([] if vocabulary.bos in (None, vocabulary.eos) else [vocabulary.bos], dtype).tobytes()
    last = np.array([vocabulary.eos], dtype).tobytes()
    unknown_ids = [number for number, piece in enumerate(vocabulary.pieces()) if piece == SPECIAL[UNK]]

    def read() -> Iterator[tuple[int, list[Record]]]:
        for number in range(start.file, len(inputs)):
            done = start.records if number == start.file else 0
            records = itertools.islice(corpus.records(inputs[number]), done, None)
            for bundle in _bundles(records):
                yield number, bundle

    def encode(work: tuple[int, list[Record]]) -> Encoded:
        number, records = work
        tally = Tally()
        documents = []
        hashes = []
        text_bytes = 0
        for text in corpus.texts(inputs[number], records, tally):
            parts = [np.array(ids, dtype).tobytes() for ids in encode_in_parts(vocabulary.encode, text)]
            documents.append(b"".join([first, *parts, last]))
            hashes.append(digest(f"{settings.seed} {unicodedata.normalize('NFC', text).strip()}".encode()))
            text_bytes += len(text.encode())
        unknown = int(np.isin(np.frombuffer(b"".join(documents), dtype), unknown_ids, kind="sort").sum())
        return Encoded(number, len(records), documents, hashes, text_bytes, unknown, tally)

    return ordered_map(encode, read(), settings.workers)


def _end_input(corpus: Corpus, progress: Progress) -> None:
    corpus.check_file(progress.this_file, is_whole=True)
    progress.earlier_files.add(progress.this_file)
    progress.this_file = Tally()
    progress.records = 0


def _append(corpus: Corpus, work: Unfinished, bundle: Encoded, val_split: float) -> None:
    progress = work.progress
    if bundle.file != progress.file:
        _end_input(corpus, progress)
        progress.file = bundle.file
    progress.records += bundle.records
    progress.text_bytes += bundle.text_bytes
    progress.unknown += bundle.unknown
    progress.this_file.add(bundle.tally)
    corpus.check_file(progress.this_file, is_whole=False)

    # The two ends of the range stand in for the corpus's lowest and highest hash, which are not known yet.
    held_out = split_by_hash([0, 2**64 - 1, *bundle.hashes], val_split)[2:]
    for document, text_hash, is_held_out in zip(bundle.documents, bundle.hashes, held_out):
        work.write(_VAL if is_held_out else _TRAIN, document, is_final=not val_split or all(progress.documents))
        if text_hash < progress.lowest[0]:
            progress.lowest = [text_hash, digest(document)]
        if text_hash > progress.highest[0]:
            progress.highest = [text_hash, digest(document)]


def _fill_empty_split(work: Unfinished, val_split: float, dtype: np.dtype, eos: int) -> None:
    """By chance, all of a small corpus may fall on one side. Then the document with the outermost hash moves over."""
    progress = work.progress
    if not progress.documents[_TRAIN]:
        full, empty, moved = _VAL, _TRAIN, progress.highest[1]
    elif not progress.documents[_VAL] and progress.documents[_TRAIN] * val_split >= 1:
        full, empty, moved = _TRAIN, _VAL, progress.lowest[1]
    else:
        return
    if empty == _VAL and progress.lowest == progress.highest:  # all are copies of one
        return
    ids = np.frombuffer(work.take_back(full), dtype)
    for document in np.split(ids, np.flatnonzero(ids == eos)[:-1] + 1):
        work.write(empty if digest(document.tobytes()) == moved else full, document.tobytes(), is_final=False)


def _is_stale(validation: Path, train: TokenFile, eos: int) -> bool:
    """Whether a validation file that is not written anew is of an earlier split: most of it would now be trained on."""
    if not validation.is_file() or described(validation).get("dtype") != train.dtype.name:
        return False
    held_out = HeldOutDocuments([TokenFile(validation, train.dtype)], eos)
    found = {value for block in range(train.blocks) for _, _, value in held_out.copies_in(train, block)}
    return len(found) > len(held_out.digests) / 2


def _publish(work: Unfinished, settings: PrepareSettings, vocabulary: Vocabulary, made_by: Fingerprint) -> None:
    dtype = token_type(vocabulary.size)
    validation = settings.validation
    work.sync()
    train = TokenFile(work.paths[_TRAIN], dtype)
    if not work.progress.documents[_VAL] and _is_stale(validation, train, vocabulary.eos):
        stale = f"{validation} holds documents that {settings.output} now has too"
        if not settings.overwrite:
            raise UserError(f"{stale}. Choose another name, or pass --overwrite to delete it.")
        validation.unlink()
        sidecar(validation).unlink()
        log.note(f"{stale}, so it is deleted.")
    tokenizer = {**made_by.record, "eos": vocabulary.eos, "vocab_size": vocabulary.size, "path": vocabulary.path}
    for path in work.publish():
        write_sidecar(path, dtype, tokenizer)


def _report(progress: Progress, settings: PrepareSettings, vocabulary: Vocabulary) -> None:
    tokens = [size // token_type(vocabulary.size).itemsize for size in progress.sizes]
    for path, documents, count in zip((settings.output, settings.validation), progress.documents, tokens):
        if documents:
            log.say(f"Wrote {path}: {documents:,} documents, {count:,} tokens, by {vocabulary.path}.")
    unknown_share = progress.unknown / sum(tokens)
    log.say(f"{progress.text_bytes / sum(tokens):.2f} bytes of text a token; {unknown_share:.2%} <unk>.")
    if progress.unknown:
        log.note(f"{progress.unknown:,} tokens are <unk>: {vocabulary.path} cannot spell that text.")
    if settings.val_split and not progress.documents[_VAL]:
        too_few = f"{progress.documents[_TRAIN]:,} documents are too few for --val_split {settings.val_split}"
        log.note(f"{too_few}: {settings.validation} was not written.")


def prepare(corpus: Corpus, settings: PrepareSettings) -> None:
    """Tokenizes the corpus. Each document is the tokenizer's start token if it has one, its text, and the end token."""
    vocabulary = open_vocabulary(settings.tokenizer)
    made_by = Fingerprint.of_tokenizer(vocabulary)
    inputs = corpus.files()
    outputs = [settings.output, settings.validation]
    if settings.output.resolve() == settings.validation.resolve():
        raise UserError("--output and --val_output must be different files.")
    for path, flag in zip(outputs, ["--output", "--val_output"] if settings.val_split else ["--output"]):
        check_token_output(path, flag, overwrite=True, inputs=[*inputs, vocabulary.path])  # `Unfinished` compares them

    reading = (corpus.text_key, corpus.documents, corpus.text_encoding, corpus.strict)
    encoding = (made_by.record, vocabulary.size, vocabulary.bos, vocabulary.eos)
    keys = input_keys((reading, encoding, settings.val_split, settings.seed), inputs)
    start = Progress()
    with locked(folder_for(settings.output)), closing(Unfinished(outputs, keys, start, settings.overwrite)) as work:
        progress = work.progress
        if progress is not start:
            log.note(f"Going on in {inputs[progress.file]}, after {sum(progress.documents):,} documents in all.")
        encoded = _encoded_bundles(corpus, inputs, vocabulary, replace(progress), settings)
        for bundle in log.progress(encoded, f"pieces of {BUNDLE:,} characters"):
            _append(corpus, work, bundle, settings.val_split)
            work.mark_if_due()
        _end_input(corpus, progress)
        corpus.check_and_report(progress.earlier_files)
        if not any(progress.documents):
            raise UserError("--input holds no text.")
        _fill_empty_split(work, settings.val_split, token_type(vocabulary.size), vocabulary.eos)
        _publish(work, settings, vocabulary, made_by)
    _report(progress, settings, vocabulary)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("korean_llm.prepare", __doc__, Corpus, PrepareSettings).read(argv)
    if "hf_dataset" in flags:
        raise UserError("--hf_dataset is not implemented. Pass the data set as --input NAME:SUBSET@SPLIT.")
    settings = build(PrepareSettings, flags)
    try:
        prepare(build(Corpus, flags), settings)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        advice = "Make room, and run the same command to go on."
        raise UserError(f"{settings.output} cannot be written: {error.strerror}. {advice}") from None


if __name__ == "__main__":
    run_command(main)
