"""Trains a SentencePiece tokenizer that keeps newlines, indents, jamo and emoji, or extends another model's."""

from __future__ import annotations

import io
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build, option
from common.io.files import atomic, write_text
from common.io.outputs import check_output, json_with, starts_with
from common.models.hf_folder import TEXT_FILES, TOKENIZER_FILES, ModelFolder
from korean_llm.compat.hf_tokenizer import tokenizer_json
from korean_llm.data.extension import extended
from korean_llm.data.sources import Corpus
from korean_llm.data.tokenizer import BOS, CHAT_TOKENS, EOS, PAD, UNK, Pieces

SENTENCE_BYTES = 4096  # SentencePiece drops longer lines, so they are cut
MAX_PIECES = 2**20
# Control symbols are never found in text, so only a chat template can write them.
BPE_OPTIONS: dict[str, Any] = {
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "control_symbols": list(CHAT_TOKENS),
}


@dataclass(frozen=True)
class TokenizerSettings:
    """The tokenizer."""

    vocab_size: int = option(64000, "Pieces, with 4 special ones and 256 bytes.", least=300, most=MAX_PIECES)
    output_dir: Path = option(Path("tokenizer/korean_sp"), "Where tokenizer.model, .json and .vocab go.")
    num_threads: int = option(64, "Threads, at most one a core.", least=1)
    input_sentence_size: int = option(10_000_000, "Lines sampled from a larger corpus.", least=101)
    overwrite: bool = option(False, "Replace a tokenizer that is there. Its token files and models then no longer fit.")
    model_type: str = option(
        "bpe",
        "llama.cpp gives bpe's very ids, and it splits digits and reserves chat tokens. unigram is the original's.",
        choices=("unigram", "bpe"),
    )


@dataclass(frozen=True)
class ExtendSettings:
    """More pieces for another model, in place of a new tokenizer."""

    extend: str | None = option(None, "A Hugging Face folder or hub id with a byte-level BPE.", value="MODEL")
    add_pieces: int = option(8000, "How many pieces it gains.", least=1, most=MAX_PIECES)


def sentences(documents: Iterable[str], faults: list[UserError]) -> Iterator[str]:
    """The documents as NFC lines, with long ones cut.

    A reading error is also appended to `faults`, because SentencePiece replaces it with an error of its own.
    """
    max_characters = SENTENCE_BYTES // 4  # a character takes up to 4 bytes
    try:
        for document in log.progress(documents, "documents"):
            for line in unicodedata.normalize("NFC", document).splitlines():
                for start in range(0, len(line), max_characters):
                    yield line[start : start + max_characters]
        log.note("The corpus is read. Fitting the pieces prints nothing, and for a large corpus takes long.")
    except UserError as fault:
        faults.append(fault)
        raise


def train(corpus: Corpus, inputs: Sequence[Path], settings: TokenizerSettings) -> bytes:
    """The contents of tokenizer.model."""
    model = io.BytesIO()
    faults: list[UserError] = []
    sentencepiece.set_random_generator_seed(0)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences(corpus.read(inputs), faults),
            model_writer=model,
            model_type=settings.model_type,
            vocab_size=settings.vocab_size,
            character_coverage=0.9995,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            byte_fallback=True,
            max_sentence_length=SENTENCE_BYTES,
            input_sentence_size=settings.input_sentence_size,
            shuffle_input_sentence=True,
            num_threads=min(settings.num_threads, os.cpu_count() or 1),
            minloglevel=2,
            pad_id=PAD,
            bos_id=BOS,
            eos_id=EOS,
            unk_id=UNK,
            **(BPE_OPTIONS if settings.model_type == "bpe" else {}),
        )
    except (RuntimeError, UserError) as error:
        if faults:
            raise faults[0] from None
        # SentencePiece's message starts with its source line, and may end with advice that no flag here can follow.
        cause = str(error).rsplit("] ", 1)[-1]
        cause = cause.split(" or decrease character_coverage")[0].strip()
        cause = cause or "the corpus holds no text"
        raise UserError(f"--vocab_size {settings.vocab_size} cannot be trained: {cause}") from None
    return model.getvalue()


def _is_tokenizer_model(path: Path) -> bool:
    try:
        return path.is_file() and Pieces(path).size > 0
    except UserError:
        return False


def _is_extended_tokenizer(folder: Path) -> bool:
    patterns = (*TOKENIZER_FILES, *TEXT_FILES, "additional_chat_templates")
    is_tokenizer = json_with("model")(folder / "tokenizer.json") and not (folder / "config.json").exists()
    return is_tokenizer and all(any(map(path.match, patterns)) for path in folder.iterdir())


def extend(corpus: Corpus, name: str, pieces: int, settings: TokenizerSettings) -> None:
    """Writes the whole of the model's tokenizer, with its special tokens and chat template, and the new pieces."""
    model = ModelFolder.open(name, weights=False)
    inputs = corpus.files()
    output = settings.output_dir
    check_output(
        output, "--output_dir", _is_extended_tokenizer, overwrite=settings.overwrite, inputs=[*inputs, model.path]
    )
    longer = extended(model, sentences(corpus.read(inputs), []), pieces, settings.input_sentence_size)
    with atomic(output.absolute(), folder=True) as folder:
        longer.write_tokenizer(folder)
    log.say(f"Wrote {output}, with {model.tokenizer().get_vocab_size():,} old pieces and {pieces:,} new ones.")


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("korean_llm.tokenizer", __doc__, Corpus, TokenizerSettings, ExtendSettings).read(argv)
    corpus = build(Corpus, flags)
    settings = build(TokenizerSettings, flags)
    extension = build(ExtendSettings, flags)
    if extension.extend:
        if "vocab_size" in flags or "model_type" in flags:
            raise UserError("--extend takes --add_pieces, and no --vocab_size or --model_type.")
        extend(corpus, extension.extend, extension.add_pieces, settings)
        return
    if "add_pieces" in flags:
        raise UserError("--add_pieces needs --extend MODEL.")

    path = settings.output_dir / "tokenizer.model"
    json_path = path.with_suffix(".json")  # the only form that the original's tools read
    vocab_path = path.with_suffix(".vocab")
    inputs = corpus.files()
    kinds = {path: _is_tokenizer_model, json_path: json_with("model"), vocab_path: starts_with(b"<pad>\t", b"<unk>\t")}
    for output, is_kind in kinds.items():
        check_output(output, "--output_dir", is_kind, overwrite=settings.overwrite, inputs=inputs)
    with atomic(path) as temporary:
        temporary.write_bytes(train(corpus, inputs, settings))
    trained = Pieces(path)
    trained.bos = None  # whatever an older tokenizer_config.json in the folder says
    write_text(json_path, tokenizer_json(trained, trained.proto()))
    pieces = trained.proto().pieces
    write_text(vocab_path, "".join(f"{piece.piece}\t{piece.score:g}\n" for piece in pieces))
    log.say(f"Wrote {path}, with {len(pieces):,} pieces.")


if __name__ == "__main__":
    run_command(main)
