"""Which token may come next, so that whatever a model samples is a song that decodes as it was spelled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from modelw.encoding import EOS, Encoding
from modelw.labels import family
from modelw.multitrack import SLOTS, bar_slots
from modelw.original import Original
from modelw.song import COMMON_TIME, DRUMS

MAX_EMPTY_BARS = 4  # in a row
MAX_CHORD = 32  # notes that start at once
COMPLETE = ("SEP", "BAR", "METRE", "DUR", "TEMPO")  # the kinds that leave nothing unfinished


class Grammar:
    """One row's place in its song. Time only moves on, each note is whole, and none is struck twice at once.

    `instruments` says how `instrument` is held to, in the multitrack encoding. With `lead` it plays the first new
    note and never fewer notes than the other pitched instruments together; with `solo` it plays all; `free` leaves
    it to the model. The original encoding has one instrument anyway.
    """

    def __init__(
        self, encoding: Encoding, prompt: Sequence[int], instrument: str | None = None, instruments: str = "lead"
    ) -> None:
        self.encoding, self.single = encoding, isinstance(encoding, Original)
        self.instruments = instruments if instrument else "free"
        self.wanted = {program for program in range(DRUMS, 128) if family(program) == instrument}
        self.last, self.metre, self.slot = "SEP", COMMON_TIME, -1
        self.program: int | None = None
        self.chord: set[tuple[int | None, int]] = set()
        self.notes = self.margin = self.bars = self.empty_bars = 0  # margin: the lead's notes less its rivals'
        for number in prompt:
            self.advance(number)
        self.notes = self.margin = self.bars = self.empty_bars = 0  # only what is new counts

    def advance(self, number: int) -> None:
        kind, value = self.encoding.meanings[number]
        if kind == "BAR":
            self.slot, self.program, self.bars, self.empty_bars = -1, None, self.bars + 1, self.empty_bars + 1
        elif kind == "METRE":
            self.metre = value
        elif kind == "POS" and value != self.slot:
            self.slot, self.chord = value, set()
        elif kind == "PROGRAM":
            self.program = value
        elif kind in ("PITCH", "DRUM"):
            program = DRUMS if kind == "DRUM" else self.program
            self.chord.add((program, number))
            self.margin += 1 if program in self.wanted else -(program != DRUMS)
        elif kind == "DUR":
            self.notes, self.empty_bars = self.notes + 1, 0
        self.last = kind

    def allowed(self) -> np.ndarray:
        """A flag for each id; at least one is set."""
        mask, last = np.zeros(len(self.encoding), bool), self.last

        def allow(kind: str, start: int = 0, stop: int | None = None) -> None:
            ids = self.encoding.block(kind)[start:stop]
            mask[ids.start : ids.stop] = True

        if last in ("PITCH", "DRUM", "VEL"):
            allow("DUR" if last == "VEL" else "VEL")
            return mask
        roomy = self.slot >= 0 and len(self.chord) < MAX_CHORD
        if last in COMPLETE:
            slots = bar_slots(self.metre) * self.encoding.slots // SLOTS
            allow("POS", self.slot + (0 if self.single and roomy else 1), slots)
            if self.slot >= 0 or self.empty_bars < MAX_EMPTY_BARS:
                allow("BAR")
            if last == "BAR":
                allow("METRE")
            mask[EOS] = self.notes > 0
        if last == "PROGRAM" or (self.single and last == "POS"):
            allow("PITCH")
        elif roomy and not self.single:
            bound = self.instruments == "solo" or (self.instruments == "lead" and self.margin <= 0)
            if not bound or DRUMS in self.wanted or (self.instruments == "lead" and self.notes):
                allow("DRUM")
            if not bound:
                allow("PROGRAM")
            elif DRUMS not in self.wanted:
                allow("PROGRAM", min(self.wanted), max(self.wanted) + 1)
            if self.program is not None:
                mask[self.encoding.block("PROGRAM")[self.program]] = False
                if not bound or self.program in self.wanted:
                    allow("PITCH")
            if last == "POS" and self.notes and self.bars:  # the prompt's tempo holds for the first bar at least
                allow("TEMPO")
        for program, number in self.chord:
            if program in (DRUMS, self.program):
                mask[number] = False
        return mask


def finished(encoding: Encoding, ids: Sequence[int]) -> list[int]:
    """A sequence that was cut off, up to its last whole note, with an EOS."""
    whole = next((at for at in range(len(ids), 0, -1) if ids[at - 1] in encoding.block("DUR")), len(ids))
    return [*ids[:whole], EOS]
