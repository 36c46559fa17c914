"""Writes a new part against a given piece. The model reads the piece's notes in order, and only the part is sampled."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from common.infer.kv_cache import KVCache
from common.infer.sampling import Sampling, require_finite, sample
from common.models.fused_decoder import FusedDecoder
from modelw.data.encoding import EOS, TEMPO_CHANGE, Bar, Encoding, Event
from modelw.data.encoding_multitrack import bar_slots
from modelw.data.song import COMMON_TIME, DRUMS
from modelw.infer.grammar import Player

MAX_CHORD = 6  # notes of the part that start at once


class _Predictor:
    """The logits after any sequence. Only what differs from the sequence before is computed."""

    def __init__(self, model: FusedDecoder, encoding: Encoding, window: int) -> None:
        self.model = model
        self.encoding = encoding
        self.cache = KVCache(model, 1, window - 1)
        self.cached: list[int] = []

    def _context(self, ids: Sequence[int]) -> list[int]:
        """The window moves on by a quarter of itself at a time, as each move empties the cache."""
        stride = self.cache.capacity // 4
        strides = math.ceil(max(0, len(ids) - self.cache.capacity) / stride)
        return self.encoding.recent(ids, len(ids) - strides * stride)

    def __call__(self, ids: Sequence[int]) -> Tensor:
        context = self._context(ids)
        shared = 0
        for old, new in zip(self.cached, context[:-1]):
            if old != new:
                break
            shared += 1
        self.cache.truncate(0, shared)
        hidden = self.cache.extend(0, torch.tensor(context[shared:]))[-1:]
        self.cached = context
        with self.cache.weight_cache():
            logits = self.model.logits(hidden)[0].float().cpu()
        require_finite(logits)
        return logits


class PartWriter:
    """Goes through a piece from onset to onset. At each, the model's own probability says whether the part plays.

    A piece without the part gives the model no reason to start it, so after a bar of rest the part must come in.
    """

    def __init__(
        self, model: FusedDecoder, encoding: Encoding, window: int, sampling: Sampling, player: Player, seed: int
    ) -> None:
        self.predict = _Predictor(model, encoding, window)
        self.encoding = encoding
        self.window = window
        self.sampling = sampling
        self.programs = sorted(player)  # only one, from the first note on
        self.rng = random.Random(seed)
        self.history: list[int] = []  # the header, the earlier bars, and the start of this one

    def _logits(self, events: Sequence[Event], *more: int) -> Tensor:
        """After the history, these `events` of this bar, and `more` ids."""
        return self.predict([*self.history, *self.encoding.spell(events), *more])

    def _draw(self, logits: Tensor, choices: Iterable[int]) -> int:
        ids = list(choices)
        uniform = torch.tensor([self.rng.random()], dtype=torch.float64)
        return ids[int(sample(logits[None, ids], self.sampling, uniform))]

    def _position(self, events: Sequence[Event], slot: int) -> list[int]:
        """The POS that an event at `slot` needs after `events`, if any."""
        return [] if events and events[-1].slot == slot else [self.encoding.ids["POS", slot]]

    def _starts(self, events: Sequence[Event]) -> Sequence[int]:
        """The ids with which a note of the part can begin after `events`."""
        if self.programs == [DRUMS]:
            return self.encoding.block("DRUM")
        pitched = [event.program for event in events if event.program >= 0]
        if pitched and [pitched[-1]] == self.programs:
            return self.encoding.block("PITCH")
        return [self.encoding.ids["PROGRAM", program] for program in self.programs]

    def _next_slot(self, events: Sequence[Event], slot: int, next_given: int) -> int:
        """A slot before `next_given` where the model expects an onset, or else `next_given`."""
        positions = self.encoding.block("POS")
        between = range(slot + 1, next_given)
        if not between:
            return next_given
        later = [*positions[next_given:], self.encoding.bar, EOS]
        weights = self._logits(events)[[*positions[between.start : between.stop], *later]].softmax(0)
        [index] = self.rng.choices(range(len(weights)), weights.tolist())
        return min(slot + 1 + index, next_given)

    def _plays(self, events: Sequence[Event], slot: int) -> bool:
        """Draws whether a note of the part comes next. As in training, higher programs at this slot come after it."""
        before = [event for event in events if (event.slot, event.program) <= (slot, self.programs[-1])]
        probabilities = self._logits(before, *self._position(before, slot)).softmax(0)
        return self.rng.random() < float(probabilities[list(self._starts(before))].sum())

    def _note(self, events: Sequence[Event], slot: int) -> Event | None:
        """Samples a note. It follows all the piece's notes at this slot, so that the model knows their chord."""
        encoding = self.encoding
        ids = self._position(events, slot)
        starts = self._starts(events)
        if starts[0] in encoding.block("PROGRAM"):
            ids.append(self._draw(self._logits(events, *ids), starts) if len(starts) > 1 else starts[0])
            self.programs = [encoding.meanings[ids[-1]][1]]
        [program] = self.programs

        pitches = encoding.block("DRUM" if program == DRUMS else "PITCH")
        struck = {event.pitch for event in events if (event.slot, event.program) == (slot, program)}
        unstruck = [token for pitch, token in enumerate(pitches) if pitch not in struck]
        if not unstruck:
            return None
        pitch = self._draw(self._logits(events, *ids), unstruck)
        velocity = self._draw(self._logits(events, *ids, pitch), encoding.block("VEL"))
        duration = self._draw(self._logits(events, *ids, pitch, velocity), encoding.block("DUR"))
        return Event(
            slot=slot,
            program=program,
            pitch=pitches.index(pitch),
            velocity=encoding.block("VEL").index(velocity),
            duration=encoding.block("DUR").index(duration),
        )

    def _bar(self, bar: Bar, must_enter: bool) -> list[Event]:
        """The part's notes in one bar."""
        length = bar_slots(bar.metre)
        new: list[Event] = []
        events: list[Event] = []  # the piece's and the part's, up to `slot`
        slot = -1
        while True:
            next_given = next((event.slot for event in bar.events if event.slot > slot), length)
            slot = self._next_slot(events, slot, next_given)
            if slot == length:
                return new
            given = [event for event in bar.events if event.slot == slot]
            events += given
            piece_plays = any(event.program != TEMPO_CHANGE for event in given)
            for _ in range(MAX_CHORD):
                enters = must_enter and piece_plays and not new
                note = self._note(events, slot) if enters or self._plays(events, slot) else None
                if note is None:
                    break
                new.append(note)
                events = sorted([*events, note])

    @torch.no_grad()
    def write(self, header: Sequence[int], bars: Sequence[Bar], playing: range) -> list[int]:
        """The part alone as a sequence, with the piece's metres and tempos. It has notes in the bars `playing`."""
        encoding = self.encoding
        self.history = list(header)
        alone = list(header)
        metre = COMMON_TIME
        new: list[Event] = []
        for number, bar in enumerate(bars[: playing.stop]):
            start = encoding.bar_start(bar.metre, previous_metre=metre)
            metre = bar.metre
            self.history = encoding.recent([*self.history, *start], self.window - 1)
            new = self._bar(bar, must_enter=not new) if number in playing else []
            self.history += encoding.spell(sorted([*bar.events, *new]))
            tempos = [event for event in bar.events if event.program == TEMPO_CHANGE]
            alone += [*start, *encoding.spell(sorted([*tempos, *new]))]
        return [*alone, EOS]
