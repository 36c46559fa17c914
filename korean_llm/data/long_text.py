"""Encoding a long document a part at a time, because a tokenizer takes about 80 bytes of memory a character."""

from __future__ import annotations

from collections.abc import Callable, Iterator

PART = 2**20  # characters
CONTEXT = 256  # characters on each side of a cut, which the tokenizer sees too
Encode = Callable[[str], list[int]]


def _is_token_boundary(encode: Encode, text: str, cut: int) -> bool:
    before = encode(text[cut - CONTEXT : cut])
    across = encode(text[cut - CONTEXT : cut + CONTEXT])
    return across[: len(before)] == before


def _part_end(encode: Encode, text: str, start: int) -> int:
    """A place about PART characters after `start` that no token spans: before a space, if one is near."""
    for target in range(start + PART, len(text), PART):
        nearby = range(target, target - CONTEXT, -1)
        for cut in sorted(nearby, key=lambda place: not text[place].isspace()):
            if _is_token_boundary(encode, text, cut):
                return cut
    return len(text)


def encode_in_parts(encode: Encode, text: str) -> Iterator[list[int]]:
    """The ids of `text`. Each part is encoded after the end of the one before, so it does not start like a new text."""
    start = 0
    while start < len(text):
        end = _part_end(encode, text, start)
        if start == 0:
            yield encode(text[:end])
        else:
            context_ids = encode(text[start - CONTEXT : start])
            yield encode(text[start - CONTEXT : end])[len(context_ids) :]
        start = end
