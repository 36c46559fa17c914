"""The music vocabulary, and a section's request and reply.

The user asks `[Verse 1][desc:TEXT][lyrics:\\nLINES][phoneme:\\nLINES]`, and the reply is `[SOA]<AUDIO_7>...[EOA]`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from common.cli.errors import UserError
from muse_sft.data.lyrics import Section
from muse_sft.data.phonemes import phonemes_of

CODEBOOK_SIZE = 16384
START = "[SOA]"
END = "[EOA]"
MARKERS = (START, END)
CODE = re.compile(r"<AUDIO_([0-9]{1,18})>")
# The words that open each song of Muse's data, and that its weights expect.
OPENING = (
    "Please generate a song in the following style:{}.\n"
    "Next, I will tell you the requirements and lyrics for the song fragment to be generated, section by section.\n"
)
BRACKETS = str.maketrans("[]<>", "()()")


def music_tokens(codebook_size: int = CODEBOOK_SIZE) -> list[str]:
    codes = [f"<AUDIO_{code}>" for code in range(codebook_size)]
    return [*codes, *MARKERS]


def _plain(text: str) -> str:
    """A user's text on one line, with round brackets only, so that it can neither end its field nor be a token."""
    return " ".join(text.translate(BRACKETS).split())


def _request(section: Section, phonemes: bool) -> str:
    request = f"[{_plain(section.name)}][desc:{_plain(section.description)}]"
    if section.lines:
        request += "[lyrics:\n" + "\n".join(map(_plain, section.lines)) + "]"
    if section.lines and phonemes:
        request += "[phoneme:\n" + "\n".join(map(phonemes_of, section.lines)) + "]"
    return request


def section_requests(style: str, sections: Sequence[Section], phonemes: bool, source: object) -> list[str]:
    """The user's message for each section. The first also has the style. `source` names the lyrics in an error."""
    try:
        first, *others = [_request(section, phonemes) for section in sections]
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    return [OPENING.format(_plain(style).removesuffix(".")) + first, *others]


def section_reply(codes: Iterable[int]) -> str:
    return START + "".join(f"<AUDIO_{code}>" for code in codes) + END


def codes_in(reply: str) -> list[int]:
    return [int(code) for code in CODE.findall(reply)]


def section_faults(reply: str) -> list[str]:
    """The faults of a reply that should be a section. A think block may come first."""
    body = reply.rpartition("</think>")[2].strip()
    faults = []
    if not body.startswith(START):
        faults.append(f"it does not start with {START}")
    if not body.endswith(END):
        faults.append(f"it does not end with {END}")
    stray = CODE.sub("", body.removeprefix(START).removesuffix(END))
    if stray:
        faults.append(f"it holds other text ({stray[:30]!r})")
    return faults
