"""What a musician fixes about a song, and the grammar then enforces: its band, length and metre."""

from __future__ import annotations

import re
from dataclasses import dataclass

from common.cli.errors import UserError
from modelw.data.encoding_multitrack import METRES
from modelw.data.instruments import programs_named
from modelw.data.labels import family
from modelw.data.song import Metre

Player = frozenset[int]  # the programs that one member of a band may choose from; it keeps the first that it plays


@dataclass(frozen=True)
class Form:
    """None leaves a matter to the model."""

    band: tuple[Player, ...] | None = None
    bars: int | None = None  # new ones
    metre: Metre | None = None
    from_bar: int | None = None  # of the given piece, from 1
    added: Player | None = None  # plays a new part against the given piece, which is then not continued


FREE = Form()


def read_band(text: str) -> tuple[Player, ...] | None:
    if text.strip().lower() == "any":
        return None
    return tuple(programs_named(name, "--band") for name in text.split(","))


def read_metre(text: str) -> Metre:
    match = re.fullmatch(r"\s*([0-9]{1,3})\s*/\s*([0-9]{1,3})\s*", text)
    if not match or (int(match[1]), int(match[2])) not in METRES:
        raise UserError(
            f"--metre {text} must be such as 3/4 or 6/8: up to 32 beats of 1, 2, 4, 8, 16 or 32, and up to 12 quarters."
        )
    return int(match[1]), int(match[2])


def family_of(player: Player) -> str:
    return family(min(player))


def leader(band: tuple[Player, ...]) -> str:
    """The header's instrument: the family of the first pitched player."""
    families = [family_of(player) for player in band]
    return next((name for name in families if name != "drums"), "drums")
