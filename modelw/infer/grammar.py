"""Constrained decoding: which tokens may come next, so that any sample is a well-formed song that keeps to its form.

A mask alone would bend the model. If it wishes to move on to a position that is forbidden, that probability would be
shared among all that is allowed, which is mostly more notes at this onset. So a forbidden token's probability goes to
the allowed tokens that mean the most alike: see `Grammar.weights`.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelw.data.encoding import EOS, TEMPO_CHANGE, Bar, Encoding, Event
from modelw.data.encoding_multitrack import SLOTS, bar_slots
from modelw.data.encoding_original import Original
from modelw.data.song import DRUMS, Metre
from modelw.infer.form import Form
from modelw.infer.harmony import PitchClasses
from modelw.infer.part import Part

MAX_EMPTY_BARS = 4  # in a row
PASS = 0  # the id of PAD, which no song has. Here it means that the piece's own notes come next, and no new one
IN_A_NOTE = ("PROGRAM", "PITCH", "VEL")  # the kinds of token after which a note is unfinished


@dataclass(frozen=True)
class Lead:
    """With `lead`, the programs play the first new note and never fewer notes than the other pitched ones together.

    With `solo` they play all notes, and `free` leaves it to the model. A note that is due is played in any case.
    """

    programs: Collection[int] = ()
    mode: str = "free"


NO_LEAD = Lead()


def bar_length(encoding: Encoding, metre: Metre) -> int:
    """In the encoding's own slots."""
    return bar_slots(metre) * encoding.slots // SLOTS


def _slice(ids: range) -> slice:
    return slice(ids.start, ids.stop)


class Grammar:
    """The state of the new bars. Time only moves on, each note is whole, and none is doubled.

    At one onset the programs come in rising order, as in training. `parts` has each program that may play.
    `given` are the piece's own bars, if the new notes go into those. Their events are put in as time reaches them.
    """

    def __init__(
        self,
        encoding: Encoding,
        form: Form,
        parts: Mapping[int, Part],
        metre: Metre,
        *,
        lead: Lead = NO_LEAD,
        given: Sequence[Bar] = (),
        opens_song: bool = True,
    ) -> None:
        self.encoding = encoding
        self.single = isinstance(encoding, Original)  # a single instrument, and a POS before every note
        self.form = form
        self.parts = dict(sorted(parts.items()))
        self.lead = lead
        self.given = given
        self.opens_song = opens_song
        playing = {TEMPO_CHANGE, *parts}
        others = {event.program for bar in given for event in bar.events} - playing
        self.accompanies = form.adds or bool(others)
        programs = enumerate(encoding.block("PROGRAM"))
        self.outsiders = [token for program, token in programs if program not in playing and program not in others]
        self.done = False
        self.may_end = True  # the caller turns it off for a song that is still too short
        self.notes = 0
        self.margin = 0  # the lead's notes, less those of the other pitched instruments
        self.empty_bars = 0  # since the last note
        self.metres: list[Metre] = []  # of each new bar so far
        self.bars: list[list[Event]] = []  # their events as the model reads them, the piece's own among them
        self.tempos: list[Event] = []  # new changes; their slots count from the start of the first new bar
        self.bar_start = 0
        self._start_bar(metre)

    # The state.

    def _start_bar(self, metre: Metre) -> None:
        self.waiting: list[Event] = []  # the piece's events that are still to come in this bar
        if self.given:
            metre = self.given[len(self.bars)].metre
            self.waiting = list(self.given[len(self.bars)].events)
        self.events: list[Event] = []
        self.bars.append(self.events)
        self.metres.append(metre)
        self._set_metre(metre)
        self.last = "BAR"  # the kind of the latest token, or PASS once no more notes may start at this slot
        self.slot = -1  # until the bar's first POS
        self.note: list[int] = []  # an unfinished note's ids, from its pitch on
        self.program = DRUMS  # of that note
        self.starters: list[int] = []  # the programs that may start a note now

    def _set_metre(self, metre: Metre) -> None:
        self.metres[-1] = metre
        self.length = bar_length(self.encoding, metre)
        for part in self.parts.values():
            part.start_bar(self.bar_start, metre, self.length, self.opens_song and len(self.bars) == 1)

    @property
    def is_last_bar(self) -> bool:
        return len(self.bars) == self.form.bars

    def _waiting_here(self) -> list[Event]:
        return [event for event in self.waiting if event.slot == self.slot]

    @staticmethod
    def _in_force(events: Sequence[Event]) -> int | None:
        """The program that a PITCH has after these events."""
        return next((event.program for event in reversed(events) if event.program >= 0), None)

    def bar_ids(self) -> list[int]:
        """This bar so far, as the model reads it.

        A note that has begun stands after all the piece's notes of its onset, so that the model knows their chord.
        """
        in_a_note = self.last in IN_A_NOTE
        events = self.events + self._waiting_here() if in_a_note else self.events
        ids = self.encoding.spell(events)
        has_position = events and events[-1].slot == self.slot and not self.single
        if (in_a_note or self.last == "POS") and not has_position:
            ids.append(self.encoding.ids["POS", self.slot])
        if in_a_note and not self.single and self.program not in (DRUMS, self._in_force(events)):
            ids.append(self.encoding.ids["PROGRAM", self.program])
        return ids + self.note

    def advance(self, token: int) -> None:
        """Takes in a token whose weight is above 0."""
        kind, value = self.encoding.meanings[token]
        if kind == "EOS" or (kind == "BAR" and self.is_last_bar):
            self.done = True
            return
        if kind == "BAR":
            self.empty_bars += 1
            self.bar_start += self.length
            self._start_bar(self.metres[-1])
        elif kind == "METRE":
            self._set_metre(value)
        elif kind == "POS":
            self.slot = value
        elif kind == "TEMPO":
            self.events.append(Event(self.slot, TEMPO_CHANGE, value))
            self.tempos.append(Event(self.bar_start + self.slot, TEMPO_CHANGE, value))
        elif kind == "PROGRAM":
            self.program = value
        elif kind in ("PITCH", "DRUM"):
            kind = self._begin_note(token, kind)
        elif kind == "VEL":
            self.note.append(token)
        elif kind == "DUR":
            self._finish_note(token)
        elif self._waiting_here():
            self.events.append(self.waiting.pop(0))
            kind = "DUR"
        else:
            kind = "PASS"
        self.last = kind
        if kind in ("POS", "TEMPO", "DUR"):
            self._find_starters()
        else:
            self.starters = []

    def _begin_note(self, token: int, kind: str) -> str:
        """Returns the kind of token that the note has come to."""
        if self.single:
            [self.program] = self.parts
        elif kind == "DRUM":
            self.program = DRUMS
        elif self.last != "PROGRAM":
            self.program = self._in_force(self.events) or 0
            if self._waiting_here():  # the pitch is drawn again, once the model has read the rest of the chord
                return "PROGRAM"
        self.note = [token]
        return "PITCH"

    def _finish_note(self, duration_id: int) -> None:
        pitch, velocity = (self.encoding.meanings[token][1] for token in self.note)
        note = Event(self.slot, self.program, pitch, velocity, self.encoding.block("DUR").index(duration_id))
        self.note = []
        self.events.append(note)
        self.parts[note.program].play(note)
        self.notes += 1
        self.empty_bars = 0
        if note.program in self.lead.programs:
            self.margin += 1
        elif note.program != DRUMS:
            self.margin -= 1

    # Who may play.

    def _harmony(self, slot: int) -> tuple[PitchClasses, int | None]:
        return self.form.rules.harmony_at(len(self.bars) - 1, slot, self.length)

    def _pitches(self, part: Part, slot: int) -> frozenset[int]:
        classes, _ = self._harmony(slot)
        given = self.given[len(self.bars) - 1].events if self.given else ()
        struck = [event.pitch for event in given if (event.slot, event.program) == (slot, part.program)]
        return part.pitches(slot, classes).difference(struck)

    def _durations_that_fit(self, program: int, slot: int) -> int:
        """The number of durations that end with their chord, and within the new bars if their number is fixed."""
        ends = []
        _, chord_end = self._harmony(slot)
        if chord_end and program != DRUMS:
            ends.append(chord_end)
        if self.given:
            ends.append(sum(bar_length(self.encoding, bar.metre) for bar in self.given[len(self.bars) - 1 :]))
        elif self.form.bars:
            ends.append((self.form.bars - len(self.bars) + 1) * self.length)
        durations = self.encoding.durations
        return bisect.bisect_right(durations, min(ends) - slot) if ends else len(durations)

    def _can_play(self, part: Part, slot: int) -> bool:
        if not part.has_room(slot):
            return False
        if not (part.notes or self.given or self.single):  # `require_playable` has seen to the rest
            return True
        return bool(self._pitches(part, slot)) and self._durations_that_fit(part.program, slot) > 0

    def _lead_allows(self, program: int) -> bool:
        if self.lead.mode == "free" or program in self.lead.programs:
            return True
        if self.lead.mode == "solo":
            return False
        return self.notes > 0 if program == DRUMS else self.margin > 0

    def _find_starters(self) -> None:
        """Finds the programs that may start a note, and moves past the piece's events that none can come before."""
        while True:
            has_events = self.events and self.events[-1].slot == self.slot
            lowest = self.events[-1].program if has_events else DRUMS
            waiting = self._waiting_here()
            stop = waiting[0].program if waiting else 128
            self.starters = []
            for program, part in self.parts.items():
                is_due = part.is_due(self.slot)
                may_start = lowest <= program < stop and (is_due or self._lead_allows(program))
                if may_start and self._can_play(part, self.slot):
                    self.starters.append(program)
                    if is_due:  # no later program may come first
                        break
            if self.starters or not waiting:
                break
            self.events.append(self.waiting.pop(0))
            self.last = "DUR"
        if not self.starters:
            self.last = "PASS"

    def _next_stop(self) -> int | None:
        """The next slot that time cannot skip, as the piece has an event there or a part is due."""
        stops = [self.waiting[0].slot] if self.waiting else []
        for part in self.parts.values():
            if part.deadline is not None:
                slots = range(max(part.deadline, self.slot + 1), self.length)
                first = next((slot for slot in slots if self._can_play(part, slot)), None)
                stops += [] if first is None else [first]
        if self.slot < 0 and not self.notes and any(part.density.least for part in self.parts.values()):
            stops.append(0)  # a part with a least density can enter only there
        return min(stops, default=None)

    # The weights.

    def weights(self, probabilities: np.ndarray) -> np.ndarray:
        """The model's `probabilities` [V] of the next token under the grammar, not normalised. Forbidden ones are 0.

        | Forbidden                                          | Its probability goes to                           |
        |----------------------------------------------------|---------------------------------------------------|
        | A position past the bar's end; an early EOS        | BAR                                               |
        | An earlier position, in the bar's last sixteenth   | BAR, as that position comes next in the next bar  |
        | Moving past an event of the piece, or a due note   | That position, or that note                       |
        | Any other earlier position                         | The allowed ways of moving on, in proportion      |
        | A pitch out of range                               | Its nearest octave in range                       |
        | A pitch outside the scale or chord                 | The allowed pitches, in proportion                |
        | A program that is not in the band                  | The players who have no note at this onset yet    |
        | A duration that is too long                        | The longest that fits                             |
        | A note for an instrument of the piece that is kept | PASS                                              |
        """
        probabilities = probabilities + np.finfo(np.float32).tiny  # so that no allowed token is at 0
        weights = np.zeros_like(probabilities)
        if self.last == "PROGRAM":
            pitches, wished = self._pitch_weights(probabilities, self.parts[self.program])
            weights[pitches] = wished
        elif self.last == "PITCH":
            velocities = _slice(self.encoding.block("VEL"))
            weights[velocities] = probabilities[velocities]
        elif self.last == "VEL":
            ids = self.encoding.block("DUR")
            fitting = ids[: self._durations_that_fit(self.program, self.slot)]
            weights[_slice(fitting)] = probabilities[_slice(fitting)]
            weights[fitting[-1]] = probabilities[fitting[-1] : ids.stop].sum()
        elif self.starters:
            self._weigh_onset(weights, probabilities)
        else:
            self._weigh_moving_on(weights, probabilities)
        return weights

    def _pitch_weights(self, probabilities: np.ndarray, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the pitches that the part may play, and their weights."""
        ids = _slice(self.encoding.block("DRUM" if part.program == DRUMS and not self.single else "PITCH"))
        pitches = np.array(self.encoding.pitches)
        wished = probabilities[ids].copy()
        wished[[pitch - pitches[0] for pitch in part.struck_at(self.slot)]] = 0  # a doubled note is no further one
        total = wished.sum()
        if part.program != DRUMS:
            octaves_up = np.ceil((part.range[0] - pitches) / 12).clip(min=0)
            octaves_down = np.ceil((pitches - part.range[-1]) / 12).clip(min=0)
            moved = pitches + 12 * (octaves_up - octaves_down).astype(int) - pitches[0]
            exists = (moved >= 0) & (moved < len(pitches))
            wished = np.bincount(moved[exists], wished[exists], minlength=len(pitches))
        allowed = np.array(list(self._pitches(part, self.slot))) - pitches[0]
        return ids.start + allowed, wished[allowed] * total / wished[allowed].sum()

    def _weigh_starts(self, weights: np.ndarray, probabilities: np.ndarray) -> dict[int, Any]:
        """Weighs the tokens with which a note may begin. Returns each starter's id, or its array of ids."""
        in_force = self._in_force(self.events)
        starts: dict[int, Any] = {}
        for program in self.starters:
            is_by_pitch = self.last == "POS" if self.single else program in (DRUMS, in_force)
            if is_by_pitch:
                starts[program], wished = self._pitch_weights(probabilities, self.parts[program])
                weights[starts[program]] = wished
            else:
                starts[program] = self.encoding.ids[("POS", self.slot) if self.single else ("PROGRAM", program)]
                weights[starts[program]] = probabilities[starts[program]]
        return starts

    def _weigh_onset(self, weights: np.ndarray, probabilities: np.ndarray) -> None:
        """Another note at this slot, or else what comes after its notes."""
        starts = self._weigh_starts(weights, probabilities)
        if self.outsiders:
            silent = [one for one in starts if one != DRUMS and not self.parts[one].struck_at(self.slot)]
            for program in silent:
                share = probabilities[self.outsiders].sum() / len(silent)
                weights[starts[program]] *= 1 + share / weights[starts[program]].sum()

        latest = self.starters[-1]
        if self.parts[latest].is_due(self.slot):
            weights[starts[latest]] *= 1 + max(0, 1 - weights.sum()) / weights[starts[latest]].sum()
        elif self.accompanies or self._waiting_here():
            weights[PASS] = max(0, 1 - weights.sum())
        elif self.last != "POS":
            self._weigh_moving_on(weights, probabilities)
        elif self.notes and len(self.bars) > 1 and not self.is_last_bar and not self.given:
            # The prompt's tempo holds for the first bar at least. In a last bar, each onset is a note's.
            tempos = _slice(self.encoding.block("TEMPO"))
            weights[tempos] = 0 if self.single else probabilities[tempos]

    def _weigh_moving_on(self, weights: np.ndarray, probabilities: np.ndarray) -> None:
        """A later position in the bar, a new bar, or the end. Together they keep the probability of all such tokens."""
        encoding = self.encoding
        positions = encoding.block("POS")
        stop = self._next_stop()
        may_rest = self.empty_bars < MAX_EMPTY_BARS and not self.is_last_bar and not self.form.rewrites
        may_leave = self.slot >= 0 or may_rest or self.accompanies

        moves = np.zeros_like(weights)
        free = positions[self.slot + 1 : self.length if stop is None else stop]
        moves[_slice(free)] = probabilities[_slice(free)]
        beyond = probabilities[free.stop : positions.stop].sum() + probabilities[encoding.bar]
        if self.slot >= max(1, self.length - encoding.slots // 4):
            beyond += probabilities[_slice(positions[: self.slot])].sum()
        if stop is None and may_leave and self.may_end and self.notes and not self.form.bars:
            moves[EOS] = probabilities[EOS]
        else:
            beyond += probabilities[EOS]
        if stop is not None:
            moves[positions[stop]] = beyond
        elif may_leave:
            moves[encoding.bar] = beyond

        total = probabilities[_slice(positions)].sum() + probabilities[encoding.bar] + probabilities[EOS]
        if self.single and self.slot >= 0:  # there the same position again is another note
            total -= probabilities[positions[self.slot]] * (1 - 1e-9)
        weights += moves * total / moves.sum()

        if self.last == "BAR" and not (self.form.metre or self.given or self.single):
            metres = _slice(encoding.block("METRE"))
            weights[metres] = probabilities[metres]
            weights[encoding.ids["METRE", self.metres[-1]]] = 0
