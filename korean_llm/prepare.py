"""Turns a corpus into token files for training and validation. Each document ends with </s>."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.io.process_map import ordered_map
from korean_llm.data.fingerprint import Fingerprint
from korean_llm.data.long_text import encode_in_parts
from korean_llm.data.sources import Corpus
from korean_llm.data.token_file import TOKEN, writing_tokens
from korean_llm.data.tokenizer import SPECIAL, UNK, Vocabulary, open_vocabulary
from korean_llm.settings import MAX_VOCABULARY

BUNDLE = 2**18  # characters that a worker gets at a time
_TRAIN = 0  # indices of the two splits
_VAL = 1


@dataclass(frozen=True)
class Settings:
    """The token files."""

    output: Path = option(REQUIRED, "The training file, such as data/korean_train.bin.")
    val_output: Path | None = option(None, "The validation file (default: `val` for the word `train`, else _val).")
    tokenizer: Path | None = option(None, "A tokenizer.model, .json or their folder (default: tokenizer/korean_sp).")
    val_split: float = option(0.005, "The share of documents for validation, spread evenly.", least=0, most=0.9)
    seed: int = option(42, "Chooses those documents.")
    workers: int = option(min(os.cpu_count() or 1, 32), "Processes that encode.", least=1)
    hf_dataset: str | None = option(None, "Not implemented.", aliases=("--hf_subset", "--hf_split"))
    overwrite: bool = option(False, "Replace token files that hold other tokens. Their runs can then not go on.")

    @property
    def validation(self) -> Path:
        name, replaced = re.subn(r"(.*)(?<![a-zA-Z])train(?![a-zA-Z])", r"\1val", self.output.stem)
        if not replaced:
            name += "_val"
        return self.val_output or self.output.with_stem(name)


def bundles(documents: Iterable[str]) -> Iterator[list[str]]:
    """The documents in lists of about `BUNDLE` characters."""
    bundle = []
    size = 0
    for document in documents:
        bundle.append(document)
        size += len(document)
        if size >= BUNDLE:
            yield bundle
            bundle = []
            size = 0
    if bundle:
        yield bundle


def _encode(vocabulary: Vocabulary, text: str) -> bytes:
    parts = [np.array(ids, TOKEN).tobytes() for ids in encode_in_parts(vocabulary.encode, text)]
    return b"".join([*parts, np.array([vocabulary.eos], TOKEN).tobytes()])


def _require_next_bytes(old_file: BinaryIO, expected: bytes) -> None:
    """Without --overwrite, a file may only be written again as it is. Empty `expected` stands for its end."""
    if old_file.read(len(expected) or 1) != expected:
        raise UserError(f"{old_file.name} exists, and holds other tokens. Choose another name, or pass --overwrite.")


def prepare(corpus: Corpus, s: Settings) -> None:
    """Tokenizes the corpus into the training and validation files that the settings `s` name."""
    vocabulary = open_vocabulary(s.tokenizer)
    made_by = Fingerprint.of_tokenizer(vocabulary)
    if vocabulary.size > MAX_VOCABULARY:
        raise UserError(f"{vocabulary.path} has {vocabulary.size:,} ids, but a token file holds {MAX_VOCABULARY:,}.")
    paths = [s.output, s.validation]
    sources = corpus.files()
    inputs = {path.resolve() for path in sources}
    outputs = {path.resolve() for path in paths}
    if len(outputs) < 2 or outputs & inputs:
        raise UserError("--output, --val_output and the inputs must all be different files.")

    def encode(bundle: list[str]) -> list[bytes]:
        return [_encode(vocabulary, text) for text in bundle]

    # Each document adds `val_split` to a credit, and a whole credit sends one to validation: an even spread.
    val_credit = random.Random(s.seed).random()
    documents = [0, 0]
    tokens = [0, 0]
    unknown = 0
    unknown_ids = [number for number, piece in enumerate(vocabulary.pieces()) if piece == SPECIAL[UNK]]
    with ExitStack() as stack:
        files = {}
        old_files = {}
        texts = log.progress(corpus.read(sources), "documents")
        for bundle in ordered_map(encode, bundles(texts), s.workers):
            for encoded in bundle:
                val_credit += s.val_split
                if val_credit >= 1 and documents[_TRAIN] > 0:
                    split = _VAL
                    val_credit -= 1
                else:
                    split = _TRAIN
                if split not in files:  # a split without documents gets no file
                    files[split] = stack.enter_context(writing_tokens(paths[split], made_by.file, made_by.pieces))
                    if paths[split].exists() and not s.overwrite:
                        old_files[split] = stack.enter_context(open(paths[split], "rb"))
                if split in old_files:
                    _require_next_bytes(old_files[split], encoded)
                files[split].write(encoded)
                documents[split] += 1
                tokens[split] += len(encoded) // TOKEN.itemsize
                for number in unknown_ids:
                    unknown += int(np.count_nonzero(np.frombuffer(encoded, TOKEN) == number))
        for old_file in old_files.values():
            _require_next_bytes(old_file, b"")

    if not files:
        raise UserError("--input holds no text.")
    for split in files:
        counts = f"{documents[split]:,} documents, {tokens[split]:,} tokens"
        log.say(f"Wrote {paths[split]}: {counts}, by {vocabulary.path}.")
    if unknown:
        log.note(
            f"{unknown:,} tokens ({unknown / sum(tokens):.2%}) are <unk>: {vocabulary.path} cannot spell that text."
        )
    if s.val_split and not documents[_VAL]:
        log.note(
            f"{documents[_TRAIN]:,} documents are too few for --val_split {s.val_split}: {paths[_VAL]} was not written."
        )


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("korean_llm.prepare", __doc__, Corpus, Settings).read(argv)
    if "hf_dataset" in flags:
        raise UserError("--hf_dataset is not implemented. Save the data with `to_json('X.jsonl')`, and pass --input.")
    prepare(build(Corpus, flags), build(Settings, flags))


if __name__ == "__main__":
    run_command(main)
