"""Lyrics as the phonemes that Muse's own weights read: ARPAbet for English, and pinyin for Chinese.

Stress and tones are left out, and `sp` follows each word. As in Muse's data, an apostrophe parts two words.
"""

from __future__ import annotations

import functools
import logging
import re
import unicodedata

from common.cli.errors import UserError

WORD = re.compile(r"[a-z]+|[0-9]|[\u4e00-\u9fff]+|[^\W_]")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
LONGEST_WORD = 30
# The syllables that Muse spells otherwise than by their initial and their final.
SYLLABLES = {
    **{f"{initial}i": f"{initial} ii" for initial in ("z", "c", "s", "r")},
    **{f"{initial}i": f"{initial} iii" for initial in ("zh", "ch", "sh")},
    **{"yue": "y ve", "n": "en", "ng": "eng", "m": "em"},
}


@functools.cache
def _dictionary() -> dict[str, str]:
    """CMU's pronouncing dictionary, as pocketsphinx ships it."""
    from pocketsphinx import get_model_path

    with open(get_model_path("en-us/cmudict-en-us.dict"), encoding="utf-8") as file:
        return dict(line.strip().split(" ", 1) for line in file)


def _english(word: str) -> str:
    """A word that the dictionary lacks is read as the longest words that it starts with. Each letter is one."""
    dictionary = _dictionary()
    parts = []
    while word:
        length = next(length for length in range(LONGEST_WORD, 0, -1) if word[:length] in dictionary)
        parts.append(dictionary[word[:length]])
        word = word[length:]
    return " ".join(parts)


def _chinese(text: str) -> list[str]:
    """The phonemes of each word."""
    import jieba
    from pypinyin import lazy_pinyin
    from pypinyin.contrib.tone_convert import to_finals, to_initials

    def split(syllable: str) -> str:
        return SYLLABLES.get(syllable) or f"{to_initials(syllable)} {to_finals(syllable)}".strip()

    jieba.setLogLevel(logging.WARNING)
    return [" ".join(map(split, lazy_pinyin(word))) for word in jieba.cut(text)]


def _words(line: str) -> list[str]:
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", line.casefold()))
    words = []
    for word in WORD.findall(unaccented):
        if word.isascii():
            words.append(_english(DIGITS[int(word)] if word.isdigit() else word))
        elif "\u4e00" <= word[0] <= "\u9fff":
            words += _chinese(word)
        else:
            raise UserError(f"phonemes are made only for English and Chinese, not for {line!r}. Pass --phonemes false.")
    return words


def phonemes_of(line: str) -> str:
    try:
        return " ".join(f"{word} sp" for word in _words(line))
    except ImportError as error:
        raise UserError(f"phonemes need the extra `phonemes` ({error}): pip install '.[phonemes]'.") from None
