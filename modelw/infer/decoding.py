"""Sampling songs in batches, with a KV cache and the grammar. B rows, V vocabulary."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.cli import log
from common.infer.decoding_loop import DecodingLoop
from common.infer.inference import open_decoder
from common.infer.kv_cache import KVCache
from common.infer.sampling import Sampling
from common.models.fused_decoder import FusedDecoder
from modelw.compat.checkpoint import Checkpoint
from modelw.data.encoding import EOS, FRAME, LONGEST_EVENT, Encoding
from modelw.data.labels import Labels
from modelw.data.song import COMMON_TIME, Song
from modelw.infer.added_part import PartWriter
from modelw.infer.grammar import FREE, Form, Grammar, finished
from modelw.infer.prompts import Decoding

PENALISED = ("PITCH", "DRUM", "VEL", "DUR")  # bars, positions and programs must be free to repeat


@dataclass(frozen=True)
class Request:
    labels: Labels
    seed: int  # a song depends on this, not on the rest of its batch
    opening: Song | None = None  # to go on from, after its last bar, or to add a part to
    form: Form = FREE


@dataclass(frozen=True)
class Piece:
    ids: list[int]  # from BOS to EOS; of an added part, only its own notes
    given: int  # how many of them are the prompt


def _prompt(encoding: Encoding, request: Request) -> tuple[list[int], list[int]]:
    """The ids before the first new bar, and those that open it."""
    form = request.form
    if not request.opening:
        return encoding.header(request.labels), encoding.bar_start(form.metre or COMMON_TIME, COMMON_TIME)
    ids = encoding.encode(request.opening, request.labels)[:-1]  # without EOS
    metres = [bar.metre for bar in encoding.bars(request.opening)]
    kept = form.from_bar - 1 if form.from_bar else len(metres)
    bar_lines = [index for index, token in enumerate(ids) if token == encoding.bar] + [len(ids)]
    metre = form.metre or metres[min(kept, len(metres) - 1)]
    return ids[: bar_lines[kept]], encoding.bar_start(metre, previous_metre=metres[kept - 1])


class _Row:
    """One song of a batch, while it is being sampled."""

    def __init__(self, encoding: Encoding, request: Request, decoding: Decoding) -> None:
        prompt, bar_start = _prompt(encoding, request)
        self.ids = [*prompt, *bar_start]
        self.prompt_length = len(prompt) + 1  # with the BAR
        self.rng = random.Random(request.seed)
        self.max_length = decoding.max_length
        if request.opening:
            self.max_length += self.prompt_length
        if request.form.bars:
            self.max_length = sys.maxsize
        self.grammar = Grammar(encoding, self.ids, request.labels.instrument, decoding.instruments, request.form)
        self.active = True

    def add(self, token: int) -> None:
        if token == EOS or (token == self.grammar.encoding.bar and self.grammar.is_last_bar):
            self.active = False
            return
        self.ids.append(token)
        self.grammar.advance(token)
        self.active = len(self.ids) < self.max_length - 1  # EOS needs a place too


class Composer:
    """Samples songs from a model. `window` is the longest sequence that the model was trained on."""

    def __init__(self, model: FusedDecoder, encoding: Encoding, window: int, decoding: Decoding) -> None:
        self.model = model
        self.encoding = encoding
        self.window = window
        self.decoding = decoding
        self.sampling = Sampling(decoding.temperature, decoding.top_k, decoding.top_p, decoding.repetition_penalty)
        self.penalised = np.array([kind in PENALISED for kind, _ in encoding.meanings])
        self.trained_labels: Mapping[str, Sequence[str]] | None = None  # words by kind, if the checkpoint names them
        self._cache: KVCache | None = None

    @staticmethod
    def load(path: Path, decoding: Decoding) -> Composer:
        saved = Checkpoint(path, decoding.tokenizer_path)
        model = open_decoder(saved.config, saved.weights(), decoding.device, decoding.precision)
        log.note(f"{saved.path}: encoding {saved.encoding.name}; {model.embedding.weight.device}; {model.plan}")
        composer = Composer(model, saved.encoding, saved.max_seq_len, decoding)
        composer.trained_labels = saved.labels
        return composer

    def trained_only(self, labels: Labels) -> Labels:
        """Labels that the user did not choose, less the optional ones that the model never saw."""
        if self.trained_labels is None:
            return labels
        unseen: dict[str, Any] = {}
        for kind, words in self.trained_labels.items():
            if kind != "instrument" and getattr(labels, kind) not in words:
                unseen[kind] = None
        return replace(labels, **unseen)

    def _context(self, row: _Row, room: int) -> list[int]:
        """The row's header and as many of its last bars as fit in `room` tokens."""
        return self.encoding.recent(row.ids, max(room, FRAME + LONGEST_EVENT))

    def _fill(self, cache: KVCache, number: int, context: list[int]) -> None:
        """Prefills row `number` of the KV cache with `context`, except its last id, which the next step appends."""
        cache.truncate(number)
        cache.extend(number, torch.tensor(context[:-1]))

    def compose(self, requests: Sequence[Request]) -> list[Piece]:
        """A song for each request. One that outgrows the window goes on from its header and last bars."""
        songs = [request for request in requests if not request.form.added]
        sampled = iter(self._sample(songs) if songs else [])
        return [self._add_part(request) if request.form.added else next(sampled) for request in requests]

    def _add_part(self, request: Request) -> Piece:
        form = request.form
        assert request.opening and form.added
        bars = self.encoding.bars(request.opening)
        first = (form.from_bar or 1) - 1
        playing = range(first, first + form.bars if form.bars else len(bars))
        header = self.encoding.header(request.labels)
        writer = PartWriter(self.model, self.encoding, self.window, self.sampling, form.added, request.seed)
        return Piece(writer.write(header, bars, playing), given=len(header) + 1)

    @torch.no_grad()
    def _sample(self, requests: Sequence[Request]) -> list[Piece]:
        rows = [_Row(self.encoding, request, self.decoding) for request in requests]
        capacity = min(self.window - 1, max(row.max_length for row in rows))
        if not self._cache or len(self._cache.lengths) != len(rows) or self._cache.capacity != capacity:
            self._cache = KVCache(self.model, len(rows), capacity)
        cache = self._cache
        loop = DecodingLoop(self.model, cache, self.sampling, penalised=torch.from_numpy(self.penalised), on_host=True)

        # Prefill the prompts. A row that may outgrow the cache leaves a quarter of it free.
        for number, row in enumerate(rows):
            room = capacity if row.max_length <= capacity else capacity * 3 // 4
            self._fill(cache, number, self._context(row, room))

        allowed = np.ones((len(rows), len(self.encoding)), bool)
        while any(row.active for row in rows):
            # Append each row's last id. A row that is full first drops its oldest bars.
            for number, row in enumerate(rows):
                if row.active and cache.lengths[number] == capacity:
                    self._fill(cache, number, self._context(row, capacity // 2))
            loop.append(torch.tensor([row.ids[-1] for row in rows]), active=[row.active for row in rows])

            # Ask the grammar what may follow, while a GPU is busy with that step.
            for number, row in enumerate(rows):
                if row.active:
                    allowed[number] = row.grammar.allowed()
                    if len(row.ids) - row.prompt_length < self.decoding.min_length:
                        allowed[number, EOS] = False

            # Sample, each row with its own rng.
            uniforms = torch.tensor([row.rng.random() for row in rows], dtype=torch.float64)
            tokens = loop.sample(uniforms, torch.from_numpy(allowed)).tolist()
            for row, token in zip(rows, tokens):
                if row.active:
                    row.add(token)
        return [Piece(finished(self.encoding, row.ids), row.prompt_length) for row in rows]
