"""The form of a song, as a musician fixes it: who plays, in which bars, and in what metre."""

from __future__ import annotations

import re
from dataclasses import dataclass

from common.cli.errors import UserError
from modelw.data.encoding_multitrack import METRES
from modelw.data.labels import family, label, programs_named
from modelw.data.song import Metre
from modelw.infer.controls import Rules

Player = frozenset[int]  # the programs that one member of a band may have; the model picks one before it writes

# General MIDI's families hold other instruments too, such as the harpsichord, the harmonica and the timpani.
NAMED_AFTER_FAMILY = {"piano": range(1), "organ": range(16, 21), "guitar": range(24, 31), "strings": range(40, 46)}


@dataclass(frozen=True)
class Form:
    """What the grammar enforces. None leaves it to the model."""

    band: tuple[Player, ...] | None = None  # who may get new notes
    all_play: bool = False  # each must, as the user named them or they played in the rewritten bars
    bars: int | None = None  # new ones
    metre: Metre | None = None
    from_bar: int | None = None  # of the given piece, from 1
    adds: bool = False  # the band plays along with those bars of the piece
    rewrites: bool = False  # its new notes take the place of its old ones in those bars
    rules: Rules = Rules()

    @property
    def edits(self) -> bool:
        """Whether the new notes go into the piece's own bars."""
        return self.adds or self.rewrites

    @property
    def programs(self) -> frozenset[int] | None:
        return None if self.band is None else frozenset().union(*self.band)


FREE = Form()


def read_players(text: str, flag: str) -> tuple[Player, ...]:
    players = []
    for name in text.split(","):
        programs = programs_named(name, flag)
        if len(programs) > 1:
            programs = frozenset(NAMED_AFTER_FAMILY.get(label("instrument", name) or "", programs))
        players.append(programs)
    return tuple(players)


def read_band(text: str) -> tuple[Player, ...] | None:
    return None if text.strip().lower() == "any" else read_players(text, "--band")


def read_metre(text: str) -> Metre:
    match = re.fullmatch(r"\s*([0-9]{1,3})\s*/\s*([0-9]{1,3})\s*", text)
    if not match or (int(match[1]), int(match[2])) not in METRES:
        raise UserError(
            f"--metre {text} must be such as 3/4 or 6/8: up to 32 beats of 1, 2, 4, 8, 16 or 32, and up to 12 quarters."
        )
    return int(match[1]), int(match[2])


def read_bars(text: str) -> tuple[int, int]:
    """The first and last bar of --rewrite."""
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:-\s*([0-9]{1,6})\s*)?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise UserError(f"--rewrite {text} must be a bar such as 5, or a first and a last bar such as 5-6, from 1.")
    return int(match[1]), int(match[2] or match[1])


def family_of(player: Player) -> str:
    return family(min(player))


def leader(band: tuple[Player, ...]) -> str:
    """The header's instrument: the family of the first pitched player."""
    families = [family_of(player) for player in band]
    return next((name for name in families if name != "drums"), "drums")
