"""Turns a corpus into token files for training and validation. Each document ends with the tokenizer's end token."""

from __future__ import annotations

import itertools
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.io.files import locked
from common.io.process_map import ordered_map
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.long_text import encode_in_parts
from korean_llm.data.records import Record
from korean_llm.data.sources import Corpus, Tally
from korean_llm.data.token_file import token_type, write_sidecar
from korean_llm.data.tokenizer import SPECIAL, UNK, Vocabulary, open_vocabulary
from korean_llm.data.unfinished import Progress, Unfinished, folder_for, input_keys

BUNDLE = 2**18  # characters that a worker gets at a time
_TRAIN = 0  # indices of the two splits
_VAL = 1


@dataclass(frozen=True)
class Settings:
    """The token files."""

    output: Path = option(REQUIRED, "The training file, such as data/korean_train.bin.")
    val_output: Path | None = option(None, "The validation file (default: `val` for the word `train`, else _val).")
    tokenizer: Path | None = option(None, "A tokenizer's file, folder or hub id (default: tokenizer/korean_sp).")
    val_split: float = option(0.005, "The share of documents for validation, spread evenly.", least=0, most=0.9)
    seed: int = option(42, "Chooses those documents.")
    workers: int = option(len(os.sched_getaffinity(0)), "Processes that parse and encode.", least=1)
    hf_dataset: str | None = option(None, "Not implemented.", aliases=("--hf_subset", "--hf_split"))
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
    text_bytes: int
    unknown: int
    tally: Tally


def bundles(documents: Iterable[Any], length: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    """The documents in lists of about `BUNDLE` characters."""
    bundle = []
    size = 0
    for document in documents:
        bundle.append(document)
        size += max(1, length(document))
        if size >= BUNDLE:
            yield bundle
            bundle = []
            size = 0
    if bundle:
        yield bundle


def _encoded_bundles(
    corpus: Corpus, inputs: Sequence[Path], vocabulary: Vocabulary, start: Progress, workers: int
) -> Iterator[Encoded]:
    """The corpus from `start` on, in order. This process reads, and the workers parse and encode."""
    dtype = token_type(vocabulary.size)
    unknown_ids = [number for number, piece in enumerate(vocabulary.pieces()) if piece == SPECIAL[UNK]]

    def read() -> Iterator[tuple[int, list[Record]]]:
        for number in range(start.file, len(inputs)):
            done = start.records if number == start.file else 0
            records = itertools.islice(corpus.records(inputs[number]), done, None)
            for bundle in bundles(records, lambda record: len(record.text) + len(record.fault)):
                yield number, bundle

    def encode(work: tuple[int, list[Record]]) -> Encoded:
        number, records = work
        tally = Tally()
        documents = []
        text_bytes = 0
        for text in corpus.texts(inputs[number], records, tally):
            parts = [np.array(ids, dtype).tobytes() for ids in encode_in_parts(vocabulary.encode, text)]
            documents.append(b"".join([*parts, np.array([vocabulary.eos], dtype).tobytes()]))
            text_bytes += len(text.encode())
        unknown = int(np.isin(np.frombuffer(b"".join(documents), dtype), unknown_ids, kind="sort").sum())
        return Encoded(number, len(records), documents, text_bytes, unknown, tally)

    return ordered_map(encode, read(), workers)


def _end_input(progress: Progress) -> None:
    progress.this_file.require_mostly_good(whole_file=True)
    progress.earlier_files.add(progress.this_file)
    progress.this_file = Tally()
    progress.records = 0


def _append(work: Unfinished, bundle: Encoded, val_split: float) -> None:
    progress = work.progress
    if bundle.file != progress.file:
        _end_input(progress)
        progress.file = bundle.file
    progress.records += bundle.records
    progress.text_bytes += bundle.text_bytes
    progress.unknown += bundle.unknown
    progress.this_file.add(bundle.tally)
    progress.this_file.require_mostly_good(whole_file=False)

    # Each document adds `val_split` to a credit, and a whole credit sends one to validation: an even spread.
    for document in bundle.documents:
        progress.val_credit += val_split
        split = _TRAIN
        if progress.val_credit >= 1 and progress.documents[_TRAIN] > 0:
            split = _VAL
            progress.val_credit -= 1
        work.write(split, document)
        progress.documents[split] += 1


def _report(progress: Progress, s: Settings, vocabulary: Vocabulary) -> None:
    tokens = [size // token_type(vocabulary.size).itemsize for size in progress.sizes]
    for path, documents, count in zip((s.output, s.validation), progress.documents, tokens):
        if documents:
            log.say(f"Wrote {path}: {documents:,} documents, {count:,} tokens, by {vocabulary.path}.")
    unknown_share = progress.unknown / sum(tokens)
    log.say(f"{progress.text_bytes / sum(tokens):.2f} bytes of text a token; {unknown_share:.2%} <unk>.")
    if progress.unknown:
        log.note(f"{progress.unknown:,} tokens are <unk>: {vocabulary.path} cannot spell that text.")
    if s.val_split and not progress.documents[_VAL]:
        too_few = f"{progress.documents[_TRAIN]:,} documents are too few for --val_split {s.val_split}"
        log.note(f"{too_few}: {s.validation} was not written.")


def prepare(corpus: Corpus, s: Settings) -> None:
    """Tokenizes the corpus into the training and validation files that the settings `s` name."""
    vocabulary = open_vocabulary(s.tokenizer)
    made_by = Fingerprint.of_tokenizer(vocabulary)
    outputs = [s.output, s.validation]
    inputs = corpus.files()
    real_outputs = {path.resolve() for path in outputs}
    if len(real_outputs) < 2 or real_outputs & {path.resolve() for path in inputs}:
        raise UserError("--output, --val_output and the inputs must all be different files.")
    keys = input_keys((replace(corpus, input=()), made_by.record, vocabulary.eos, s.val_split, s.seed), inputs)
    start = Progress(val_credit=random.Random(s.seed).random())

    with locked(folder_for(s.output)), closing(Unfinished(outputs, keys, start, s.overwrite)) as work:
        progress = work.progress
        if progress is not start:
            log.note(f"Going on in {inputs[progress.file]}, after {sum(progress.documents):,} documents in all.")
        encoded = _encoded_bundles(corpus, inputs, vocabulary, replace(progress), s.workers)
        for bundle in log.progress(encoded, f"pieces of {BUNDLE:,} characters"):
            _append(work, bundle, s.val_split)
            work.mark_if_due()
        _end_input(progress)
        corpus.report(progress.earlier_files)
        if not progress.documents[_TRAIN]:
            raise UserError("--input holds no text.")
        for path in work.publish():
            write_sidecar(path, made_by.file, made_by.pieces, token_type(vocabulary.size), vocabulary.eos)
    _report(progress, s, vocabulary)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("korean_llm.prepare", __doc__, Corpus, Settings).read(argv)
    if "hf_dataset" in flags:
        raise UserError("--hf_dataset is not implemented. Save the data with `to_json('X.jsonl')`, and pass --input.")
    prepare(build(Corpus, flags), build(Settings, flags))


if __name__ == "__main__":
    run_command(main)
