"""Extending another model's byte-level BPE with further merges, so that it needs fewer tokens for Korean.

The new merges come after all the old ones, and the new pieces after all the old ids. So a text is first split as it
always was, old ids keep their meaning, and each new piece is a run of old ones.
"""

from __future__ import annotations

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder

FIRST_SYMBOL = 0x10000  # while merges are learnt, the old token with id i is the character FIRST_SYMBOL + i
ASCII_BYTES = re.compile("[\x21-\x7e\u0100-\u0121]*")  # as byte-level BPE spells them
SPARE_MERGES = 1.2  # so many more are learnt, since some are dropped
STALE_FILES = ("vocab.json", "merges.txt")


def _sampled(lines: Iterable[str], count: int) -> list[str]:
    """Reservoir sampling."""
    rng = random.Random(0)
    kept: list[str] = []
    for number, line in enumerate(lines):
        if number < count:
            kept.append(line)
        elif (place := rng.randrange(number + 1)) < count:
            kept[place] = line
    return kept


def _words_in_symbols(tokenizer: Tokenizer, lines: Iterable[str]) -> Iterator[str]:
    """The words that are not ASCII, as often as they occur, with a character for each of their old tokens."""
    counts: Counter[str] = Counter()
    for line in lines:
        normalized = tokenizer.normalizer.normalize_str(line) if tokenizer.normalizer else line
        counts.update(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normalized))
    for word, count in counts.items():
        if not ASCII_BYTES.fullmatch(word):
            symbols = "".join(chr(FIRST_SYMBOL + token.id) for token in tokenizer.model.tokenize(word))
            yield f"{symbols} " * count


def _learnt_merges(tokenizer: Tokenizer, lines: Iterable[str], count: int) -> Iterator[tuple[str, str]]:
    """BPE over the old tokens, by the library's own trainer. The most frequent merge comes first."""
    words = list(_words_in_symbols(tokenizer, lines))
    alphabet = {symbol for word in words for symbol in word.partition(" ")[0]}
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + count, min_frequency=2, show_progress=False)
    learner.train_from_iterator(words, trainer)

    def piece(symbols: str) -> str:
        return "".join(str(tokenizer.id_to_token(ord(symbol) - FIRST_SYMBOL)) for symbol in symbols)

    for first, second in json.loads(learner.to_str())["model"]["merges"]:
        yield piece(first), piece(second)


def extended(model: ModelFolder, lines: Iterable[str], pieces: int, max_lines: int) -> ModelFolder:
    """The model's files with `pieces` more pieces. None is pure ASCII, so English keeps its ids."""
    tokenizer = model.tokenizer()
    spec: dict[str, Any] = json.loads(tokenizer.to_str())
    if spec["model"]["type"] != "BPE" or '"ByteLevel"' not in json.dumps(spec["pre_tokenizer"]):
        raise UserError(f"--extend: {model.path} has no byte-level BPE, as Qwen, Llama 3 and SmolLM have.")
    vocab = tokenizer.get_vocab()  # with the added tokens, whose ids would otherwise move behind the new pieces
    first_id = max(vocab.values()) + 1
    if len(vocab) != first_id:
        raise UserError(f"--extend: the ids of {model.path} have gaps.")

    merges = spec["model"]["merges"]
    for first, second in _learnt_merges(tokenizer, _sampled(lines, max_lines), int(SPARE_MERGES * pieces) + 100):
        piece = first + second
        is_new = piece not in vocab and not ASCII_BYTES.fullmatch(piece)
        if is_new and first in vocab and second in vocab and len(vocab) < first_id + pieces:
            vocab[piece] = len(vocab)
            merges.append([first, second])
    if len(vocab) < first_id + pieces:
        raise UserError(f"--add_pieces is {pieces:,}, but the corpus gives only {len(vocab) - first_id:,}.")

    spec["model"]["vocab"] = vocab
    texts = {name: text for name, text in model.texts.items() if name not in STALE_FILES}
    return replace(model, texts={**texts, "tokenizer.json": Tokenizer.from_str(json.dumps(spec)).to_str(pretty=True)})


def is_extension(old_pieces: Sequence[str], new_pieces: Sequence[str]) -> bool:
    return len(new_pieces) > len(old_pieces) and list(new_pieces[: len(old_pieces)]) == list(old_pieces)


def old_ids_of_new_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new piece in the order of their ids, the tokens with which the old tokenizer spells it."""
    new_ids = range(old.get_vocab_size(), new.get_vocab_size())
    return [[token.id for token in old.model.tokenize(new.id_to_token(number))] for number in new_ids]
