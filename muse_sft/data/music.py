"""The music vocabulary, and the form of a section: `[SOA]<AUDIO_7><AUDIO_12>...[EOA]`."""

from __future__ import annotations

import re

CODEBOOK_SIZE = 16384
CODES_PER_SECOND = 25
START = "[SOA]"
END = "[EOA]"
MARKERS = (START, END)
CODE = re.compile(r"<AUDIO_([0-9]{1,18})>")


def music_tokens(codebook_size: int = CODEBOOK_SIZE) -> list[str]:
    codes = [f"<AUDIO_{code}>" for code in range(codebook_size)]
    return [*codes, *MARKERS]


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
