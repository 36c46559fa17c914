"""Joins texts, and splits a long one into pieces of a length that the model was trained on."""

from __future__ import annotations

import re
from collections.abc import Callable

# Where a text may be cut, best first: after a sentence, after a clause, between words, anywhere.
SENTENCE_END = re.compile(r"[.!?…]+[\"'”’)\]]*\s+|[。！？]+[」』”）]*\s*")
FINER_CUTS = (re.compile(r"[,;:–—]\s+|[，、；：]\s*"), re.compile(r"\s+"), re.compile(r"."))
# A full stop that ends no sentence: after a title or an initial.
ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|Prof|St|vs|[A-HJ-Z]|e\.g|i\.e)\.\s+$")
UNSPACED = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uff65]")  # Chinese and Japanese, with their punctuation


def separator(before: str, after: str) -> str:
    """What stands between two texts: a space, except in scripts that have none."""
    if not before or (UNSPACED.match(before[-1]) and UNSPACED.match(after)):
        return ""
    return " "


def _cut_after(pattern: re.Pattern[str], text: str) -> list[str]:
    """Parts that join to `text` again."""
    ends = [match.end() for match in pattern.finditer(text)]
    starts = [0, *ends]
    return [text[start:end] for start, end in zip(starts, [*ends, len(text)]) if end > start]


def _sentences(text: str) -> list[str]:
    sentences: list[str] = []
    for part in _cut_after(SENTENCE_END, text):
        if sentences and ABBREVIATION.search(sentences[-1]):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences


def _shortened(text: str, fits: Callable[[str], bool], level: int = 0) -> list[str]:
    """`text` in pieces that fit, each as long as the cuts of this `level` allow."""
    if fits(text.strip()) or level == len(FINER_CUTS):
        return [text]
    runs: list[str] = []
    for part in _cut_after(FINER_CUTS[level], text):
        if runs and fits((runs[-1] + part).strip()):
            runs[-1] += part
        else:
            runs.append(part)
    return [piece for run in runs for piece in _shortened(run, fits, level + 1)]


def split_text(text: str, fits: Callable[[str], bool]) -> list[str]:
    """A text that `fits` stays whole. Another becomes its sentences, and a sentence that is too long is cut further."""
    if fits(text):
        return [text]
    pieces = [piece for sentence in _sentences(text) for piece in _shortened(sentence, fits)]
    return [piece.strip() for piece in pieces if piece.strip()]
