"""Showing text while it is generated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

REPLACEMENT = "\ufffd"  # what a tokenizer decodes half of a character to


def text_pieces(decode: Callable[[list[int]], str], before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `before` and then `ids`, in pieces, each as soon as its characters are whole."""
    so_far = list(before)
    shown = 0
    text = decode(so_far)
    for token in ids:
        so_far.append(token)
        text = decode(so_far)
        whole = text.rstrip(REPLACEMENT)
        if len(whole) > shown:
            yield whole[shown:]
            shown = len(whole)
    yield text[shown:]
