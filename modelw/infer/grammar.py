"""Constrained decoding: a mask of the tokens that may come next, so that any sample is a well-formed song."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.cli.errors import UserError
from modelw.data.encoding import EOS, Encoding
from modelw.data.encoding_multitrack import DURATIONS, METRES, SLOTS, bar_slots
from modelw.data.encoding_original import Original
from modelw.data.labels import family, programs_named
from modelw.data.song import COMMON_TIME, DRUMS, Metre

MAX_EMPTY_BARS = 4  # in a row
MAX_CHORD = 32  # notes that start at once
COMPLETE = ("SEP", "BAR", "METRE", "DUR", "TEMPO")  # the kinds that leave nothing unfinished

Player = frozenset[int]  # the programs that one member of a band may choose from; it keeps the first that it plays


@dataclass(frozen=True)
class Form:
    """The band, length and metre that a musician fixes, and the grammar enforces. None leaves one to the model."""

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


class Grammar:
    """The state of one sequence being sampled. Time only moves on, each note is whole, and none is doubled.

    `instruments` says how strictly `instrument` is enforced in the multitrack encoding. With `lead` it plays the first
    new note and never fewer notes than the other pitched instruments together; with `solo` it plays all; `free` leaves
    it to the model. The original encoding has one instrument anyway. The band of `form` must include `instrument`.
    """

    def __init__(
        self,
        encoding: Encoding,
        prompt: Sequence[int],
        instrument: str | None = None,
        instruments: str = "lead",
        form: Form = FREE,
    ) -> None:
        self.encoding = encoding
        self.single = isinstance(encoding, Original)  # a single instrument, and a POS before every note
        self.instruments = instruments if instrument else "free"
        self.wanted = {program for program in range(DRUMS, 128) if family(program) == instrument}
        self.last = "SEP"  # the kind of the latest token
        self.metre = COMMON_TIME
        self.slot = -1  # until the bar's first POS
        self.program: int | None = None
        self.chord: set[tuple[int | None, int]] = set()  # the program and token of each note at this slot
        self.form = form
        self.players: list[set[int]] = []
        self._reset_counts()
        for token_id in prompt:
            self.advance(token_id)
        self._reset_counts()  # only what is new counts
        self.players = [set(player) for player in form.band or ()]

    def _reset_counts(self) -> None:
        self.notes = 0
        self.bars = 0
        self.empty_bars = 0  # since the last note
        self.margin = 0  # the wanted instrument's notes, less those of the other pitched instruments

    def advance(self, number: int) -> None:
        """Takes in the token with this id."""
        kind, value = self.encoding.meanings[number]
        if kind == "BAR":
            self.slot = -1
            self.program = None
            self.bars += 1
            self.empty_bars += 1
        elif kind == "METRE":
            self.metre = value
        elif kind == "POS" and value != self.slot:
            self.slot = value
            self.chord = set()
        elif kind == "PROGRAM":
            self.program = value
            self._settle_player(value)
        elif kind in ("PITCH", "DRUM"):
            program = DRUMS if kind == "DRUM" else self.program
            self.chord.add((program, number))
            if program in self.wanted:
                self.margin += 1
            elif program != DRUMS:
                self.margin -= 1
        elif kind == "DUR":
            self.notes += 1
            self.empty_bars = 0
        self.last = kind

    def _settle_player(self, program: int) -> None:
        """A player who was named by a family keeps the first program of it that is played."""
        player = next((player for player in self.players if program in player), None)
        if player and {program} not in self.players:
            player.intersection_update({program})

    @property
    def is_last_bar(self) -> bool:
        return self.bars + 1 == self.form.bars  # the prompt has the first bar's BAR

    def allowed(self) -> np.ndarray:
        """A boolean mask over the vocabulary; at least one id is allowed."""
        mask = np.zeros(len(self.encoding), bool)

        # A note that has begun must be finished.
        if self.last in ("PITCH", "DRUM"):
            self._allow(mask, "VEL")
            return mask
        if self.last == "VEL":
            self._allow(mask, "DUR", stop=self._durations_that_fit())
            return mask

        chord_has_room = self.slot >= 0 and len(self.chord) < MAX_CHORD
        if self.last in COMPLETE:
            self._allow_moving_on(mask, same_slot=self.single and chord_has_room)
        if self.last == "PROGRAM" or (self.single and self.last == "POS"):
            self._allow(mask, "PITCH")
        elif chord_has_room and not self.single:
            self._allow_events(mask)

        # No note is struck twice at once.
        for program, token_id in self.chord:
            if program in (DRUMS, self.program):
                mask[token_id] = False
        return mask

    def _allow(self, mask: np.ndarray, kind: str, start: int = 0, stop: int | None = None) -> None:
        ids = self.encoding.block(kind)[start:stop]
        mask[ids.start : ids.stop] = True

    def _durations_that_fit(self) -> int | None:
        """The number of durations that end within the song's fixed length, if it has one."""
        if not self.form.bars or self.single:
            return None
        slots_left = (self.form.bars - self.bars) * bar_slots(self.metre) - self.slot
        return bisect.bisect_right(DURATIONS, slots_left)

    def _allow_moving_on(self, mask: np.ndarray, same_slot: bool) -> None:
        """A later position in the bar, or with `same_slot` this one again; a new bar; or the end."""
        first_slot = self.slot if same_slot else self.slot + 1
        bar_length = bar_slots(self.metre) * self.encoding.slots // SLOTS
        self._allow(mask, "POS", start=first_slot, stop=bar_length)
        may_rest = self.empty_bars < MAX_EMPTY_BARS and not self.is_last_bar
        if self.slot >= 0 or may_rest:
            self._allow(mask, "BAR")
        if self.last == "BAR" and not self.form.metre:
            self._allow(mask, "METRE")
        mask[EOS] = self.notes > 0
        if self.form.bars:
            mask[EOS] = self.is_last_bar and self.slot >= 0

    def _allow_events(self, mask: np.ndarray) -> None:
        """The start of a drum hit, a pitched note or a tempo change at this slot, in the multitrack encoding."""
        leads = self.instruments == "lead"
        only_wanted = self.instruments == "solo" or (leads and self.margin <= 0)
        if not only_wanted or DRUMS in self.wanted or (leads and self.notes):
            self._allow(mask, "DRUM")
        if not only_wanted:
            self._allow(mask, "PROGRAM")
        elif DRUMS not in self.wanted:
            self._allow(mask, "PROGRAM", start=min(self.wanted), stop=max(self.wanted) + 1)
        if self.program is not None:
            mask[self.encoding.block("PROGRAM")[self.program]] = False  # it is in force already
            if not only_wanted or self.program in self.wanted:
                self._allow(mask, "PITCH")
        # The prompt's tempo holds for the first bar at least. In a last bar, each onset is a note's.
        if self.last == "POS" and self.notes and self.bars and not self.is_last_bar:
            self._allow(mask, "TEMPO")
        if self.players:
            self._keep_to_band(mask)

    def _keep_to_band(self, mask: np.ndarray) -> None:
        band = set().union(*self.players)
        program_ids = self.encoding.block("PROGRAM")
        in_band = np.zeros(len(program_ids), bool)
        in_band[list(band - {DRUMS})] = True
        mask[program_ids.start : program_ids.stop] &= in_band
        if DRUMS not in band:
            drum_ids = self.encoding.block("DRUM")
            mask[drum_ids.start : drum_ids.stop] = False


def finished(encoding: Encoding, ids: Sequence[int]) -> list[int]:
    """A sequence that was cut off, up to its last whole note, with an EOS."""
    for end in range(len(ids), 0, -1):
        if ids[end - 1] in encoding.block("DUR"):
            return [*ids[:end], EOS]
    return [*ids, EOS]
