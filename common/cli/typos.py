"""Which known name a mistyped one stands for. A name that only looks alike, as --lr does to --min_lr, is no match."""

from __future__ import annotations

import re
from collections.abc import Sequence

ENDINGS = ("s", "es", "ed", "ing")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_slip(typed: str, known: str) -> bool:
    """Whether two words differ by an ending, or by one letter that is added, dropped, changed or swapped."""
    if re.findall(r"\d+", typed) != re.findall(r"\d+", known):  # fp16 is not fp8
        return False
    short, long = sorted((typed, known), key=len)
    if len(long) < 3:  # top_k is not top_p
        return False
    if any(short + ending == long for ending in ENDINGS):
        return True
    if len(short) < len(long):
        return any(long[:index] + long[index + 1 :] == short for index in range(len(long)))
    changed = [index for index in range(len(long)) if short[index] != long[index]]
    if len(changed) == 1:
        return len(long) > 3  # cpu is not gpu
    return len(changed) == 2 and changed[1] == changed[0] + 1 and sorted(short) == sorted(long)


def _has_slips(typed: list[str], known: list[str]) -> bool:
    return len(typed) == len(known) and all(a == b or _is_slip(a, b) for a, b in zip(typed, known))


def intended(name: str, known: Sequence[str]) -> str | None:
    """The known name that differs only in case and punctuation, else by slips, else by further words at its end.

    If several different names fit equally, none is chosen.
    """
    typed = _words(name)
    candidates = {choice: _words(choice) for choice in known}
    respelt = [choice for choice, words in candidates.items() if "".join(words) == "".join(typed)]
    mistyped = [choice for choice, words in candidates.items() if _has_slips(typed, words)]
    cut_short = [choice for choice, words in candidates.items() if len(typed) > 1 and words[: len(typed)] == typed]
    matches = respelt or mistyped or cut_short
    meanings = {"".join(candidates[choice]) for choice in matches}
    return matches[0] if len(meanings) == 1 else None
