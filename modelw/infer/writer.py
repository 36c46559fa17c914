"""Writes one song's new bars, as a dialogue with the generation engine: what the model reads, and each token's draw."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from common.infer import generation
from common.infer.sampling import Sampling, probabilities, sample
from modelw.data.encoding import FRAME, LONGEST_EVENT, UNPITCHED, Bar, Encoding
from modelw.data.encoding_infill import Infill
from modelw.data.song import COMMON_TIME
from modelw.infer.grammar import PASS, Grammar

PENALISED = ("PITCH", "DRUM", "VEL", "DUR")  # bars, positions and programs must be free to repeat
FOLLOWING_SHARE = 1 / 3  # of the window, for the bars after a gap
LEAST_ROOM = FRAME + LONGEST_EVENT


@dataclass(frozen=True)
class Context:
    """What the model reads around the new bars."""

    header: list[int]
    before: Sequence[Bar] = ()
    after: Sequence[Bar] = ()  # only `Infill` reads these


def model_input(encoding: Encoding, ids: Sequence[int], following: Sequence[int], gap: int, limit: int) -> list[int]:
    """Up to `limit` ids: the header, any bars `following` (see `Infill.with_following`), and the last bars of `ids`.

    The window moves on by a quarter of itself at a time, as each move empties the KV cache.
    """
    stride = limit // 4
    strides = math.ceil(max(0, len(ids) + len(following) - limit) / stride)
    room = len(ids) - strides * stride
    while True:
        window = encoding.recent(ids, max(room, LEAST_ROOM))
        if not following or not isinstance(encoding, Infill):
            return window
        both = encoding.with_following(window, following, gap)
        if len(both) <= limit:
            return both
        if room <= LEAST_ROOM:
            return window
        room -= stride


def following_ids(encoding: Encoding, bars: Sequence[Bar], window: int) -> list[int]:
    """As much of the bars after a gap as the model reads."""
    if not isinstance(encoding, Infill):
        return []
    room = int(FOLLOWING_SHARE * window)
    return encoding.leading(encoding.spell_bars(bars[:room]), room)


class Writer:
    """Samples under a grammar until that is done, or `max_tokens` are new. `window` is the model's longest sequence."""

    def __init__(
        self,
        grammar: Grammar,
        context: Context,
        window: int,
        sampling: Sampling,
        rng: random.Random,
        min_tokens: int = 0,
        max_tokens: float = math.inf,
    ) -> None:
        encoding = grammar.encoding
        self.grammar = grammar
        self.encoding = encoding
        self.window = window
        self.sampling = sampling
        self.rng = rng
        self.min_tokens = min_tokens
        self.max_tokens = max_tokens
        self.tokens = 0
        self.seen = torch.zeros(1, len(encoding), dtype=torch.bool)
        self.history = context.header + encoding.spell_bars(context.before)  # up to the bar that is being written
        self.metre = context.before[-1].metre if context.before else COMMON_TIME  # at the history's end
        self.following = following_ids(encoding, context.after, window)
        self.read: list[int] = []  # this bar's ids, as the engine has them

    def _bar_ids(self) -> list[int]:
        return self.encoding.bar_start(self.grammar.metres[-1], self.metre) + self.grammar.bar_ids()

    @property
    def done(self) -> bool:
        return self.grammar.done or self.tokens >= self.max_tokens

    def _probabilities(self, logits: Tensor) -> np.ndarray:
        """The repetition penalty changes which pitch, velocity or duration comes, but not whether one does."""
        plain = logits.double().softmax(0).numpy()
        if self.sampling.repetition_penalty == 1:
            return plain
        penalty = Sampling(repetition_penalty=self.sampling.repetition_penalty)
        penalised = probabilities(logits[None], penalty, self.seen)[0].double().numpy()
        for kind in PENALISED:
            ids = self.encoding.block(kind)
            block = slice(ids.start, ids.stop)
            if penalised[block].any():
                plain[block] = penalised[block] * plain[block].sum() / penalised[block].sum()
        return plain

    def _draw(self, weights: np.ndarray) -> int:
        # Whether a part plays at all is left to the model's own probability: top-p would silence a sparse part.
        if weights[PASS]:
            threshold = self.rng.random() if self.sampling.temperature else 0.5
            if weights[PASS] > threshold * weights.sum():
                return PASS
            weights[PASS] = 0
        [allowed] = weights.nonzero()
        logits = torch.from_numpy(np.log(weights[allowed]))
        uniform = torch.tensor([self.rng.random()], dtype=torch.float64)
        return int(allowed[int(sample(logits[None], self.sampling, uniform))])

    def choose(self, logits: Tensor) -> int:
        """The next token. It is PASS, which ends the request, if the model must next read anything but that token."""
        grammar = self.grammar
        model_probabilities = self._probabilities(logits)
        while True:
            grammar.may_end = self.tokens >= self.min_tokens
            token = self._draw(grammar.weights(model_probabilities))
            grammar.advance(token)
            self.tokens += token != PASS
            self.seen[0, token] = True
            if self.done:
                return PASS
            if token == self.encoding.bar:
                self._close_bar()
                return PASS
            ids = self._bar_ids()
            if ids != self.read:  # or else the same logits serve again
                is_next = ids == [*self.read, token]
                self.read = ids
                return token if is_next else PASS

    def _close_bar(self) -> None:
        metre = self.grammar.metres[-2]
        self.history += self.encoding.bar_start(metre, self.metre) + self.encoding.spell(self.grammar.bars[-2])
        self.metre = metre

    def write(self) -> generation.Dialogue[None]:
        limit = self.window - 1
        while not self.done:
            if len(self.history) > 4 * limit:
                self.history = self.encoding.recent([token & ~UNPITCHED for token in self.history], 2 * limit)
            self.read = self._bar_ids()
            ids = [token & ~UNPITCHED for token in self.history + self.read]
            gap = len(self.grammar.given) - len(self.grammar.bars) + 1
            prompt = model_input(self.encoding, ids, self.following, gap, limit)
            yield generation.Request(prompt, max_new_tokens=limit - len(prompt) + 1, choose=self.choose)


def pick_programs(
    encoding: Encoding, header: list[int], choices: Sequence[Sequence[int]], sampling: Sampling, rng: random.Random
) -> generation.Dialogue[list[int]]:
    """One program out of each of `choices`, by the model's liking at a song's start. They differ if they can."""
    picked = {index: programs[0] for index, programs in enumerate(choices) if len(programs) == 1}

    def choose(logits: Tensor) -> int:
        for index, programs in enumerate(choices):
            if index not in picked:
                free = [program for program in programs if program not in picked.values()] or programs
                ids = [encoding.ids["PROGRAM", program] for program in free]
                uniform = torch.tensor([rng.random()], dtype=torch.float64)
                picked[index] = free[int(sample(logits[None, ids], replace(sampling, top_p=1), uniform))]
        return PASS

    if len(picked) < len(choices):
        yield generation.Request([*header, encoding.bar, encoding.ids["POS", 0]], max_new_tokens=1, choose=choose)
    return [picked[index] for index in range(len(choices))]
