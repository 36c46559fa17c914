"""Tokenising a conversation piece by piece, with the ids that each piece has inside the whole text."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

CHUNK = 2**18  # characters tokenised at a time: the library takes about 240 bytes for each
BOUNDARY = re.compile(r".*\S(?= \S|<AUDIO_)", re.DOTALL)  # the last place in a text that no token spans
STAND_IN = "\U0010fffd"  # for the control token before a piece; a code point for private use


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > CHUNK:
        boundary = BOUNDARY.match(text, start, start + CHUNK)
        end = boundary.end() if boundary else start + CHUNK
        yield text[start:end]
        start = end
    yield text[start:]


def _marks_the_start(tokenizer: Tokenizer) -> bool:
    """Whether it puts a space before a text, as SentencePiece does. Byte-level tokenizers usually do not."""
    text = tokenizer.normalizer.normalize_str("a") if tokenizer.normalizer else "a"
    if tokenizer.pre_tokenizer:
        text = "".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    return text != "a"


class PieceTokenizer:
    """No piece starts a conversation, so one that marks a text's start gets each behind what stands before it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.marks_the_start = _marks_the_start(tokenizer)
        if self.marks_the_start:
            self.with_stand_in = Tokenizer.from_str(tokenizer.to_str())
            self.with_stand_in.add_tokens([AddedToken(STAND_IN, normalized=False)])
            self.with_stand_in.encode_special_tokens = tokenizer.encode_special_tokens

    def encode(self, text: str, after_control: bool) -> NDArray[np.int32]:
        parts = []
        for chunk in _chunks(text):
            parts.append(np.array(self._encode(chunk, after_control), np.int32))
            after_control = False
        return np.concatenate(parts)

    def _encode(self, text: str, after_control: bool) -> list[int]:
        if self.marks_the_start and STAND_IN not in text:
            # A piece that follows no control token follows a newline, unless that would merge with it.
            for before in [STAND_IN] if after_control else [STAND_IN + "\n", STAND_IN]:
                prefix, whole = self.with_stand_in.encode_batch_fast([before, before + text], add_special_tokens=False)
                if whole.ids[: len(prefix.ids)] == prefix.ids:
                    return whole.ids[len(prefix.ids) :]
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
