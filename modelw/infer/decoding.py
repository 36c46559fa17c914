"""Sampling songs in batches, with a KV cache and the grammar. B rows, V vocabulary."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from common.cli import log
from common.infer.decoding_loop import DecodingLoop
from common.infer.inference import open_language_model
from common.infer.kv_cache import Cache
from common.infer.sampling import Sampling
from common.models.decoder import LanguageModel
from modelw.data.encoding import EOS, FRAME, LONGEST_EVENT, Encoding
from modelw.data.labels import Labels
from modelw.data.song import Song
from modelw.formats.checkpoint import Checkpoint
from modelw.infer.grammar import Grammar, finished
from modelw.infer.prompts import Decoding

PENALISED = ("PITCH", "DRUM", "VEL", "DUR")  # bars, positions and programs must be free to repeat


@dataclass(frozen=True)
class Request:
    labels: Labels
    seed: int  # a song depends on this, not on the rest of its batch
    opening: Song | None = None  # to go on from, after its last bar


@dataclass(frozen=True)
class Piece:
    ids: list[int]  # from BOS to EOS
    given: int  # how many of them are the prompt


class _Row:
    def __init__(self, encoding: Encoding, request: Request, decoding: Decoding) -> None:
        if request.opening:
            self.ids = [*encoding.encode(request.opening, request.labels)[:-1], encoding.bar]
        else:
            self.ids = [*encoding.header(request.labels), encoding.bar]
        self.given, self.random = len(self.ids), random.Random(request.seed)
        self.limit = decoding.max_length + (self.given if request.opening else 0)
        self.grammar = Grammar(encoding, self.ids, request.labels.instrument, decoding.instruments)
        self.going = True

    def add(self, number: int) -> None:
        if number != EOS:
            self.ids.append(number)
            self.grammar.advance(number)
        self.going = number != EOS and len(self.ids) < self.limit - 1


class Composer:
    """`window` is the longest sequence that the model was trained on."""

    def __init__(self, model: LanguageModel, encoding: Encoding, window: int, decoding: Decoding) -> None:
        self.model, self.encoding, self.window, self.decoding = model, encoding, window, decoding
        self.sampling = Sampling(decoding.temperature, decoding.top_k, decoding.top_p, decoding.repetition_penalty)
        self.penalised = np.array([kind in PENALISED for kind, _ in encoding.meanings])
        self._cache: Cache | None = None

    @staticmethod
    def load(path: Path, decoding: Decoding) -> Composer:
        saved = Checkpoint(path, decoding.tokenizer_path)
        model = open_language_model(saved.model, decoding.device, decoding.precision)
        log.note(f"{saved.path}: encoding {saved.encoding.name}; {model.table.device}; {model.plan}")
        return Composer(model, saved.encoding, saved.max_seq_len, decoding)

    def _context(self, row: _Row, room: int) -> list[int]:
        return self.encoding.recent(row.ids, max(room, FRAME + LONGEST_EVENT))

    def _fill(self, cache: Cache, number: int, context: list[int]) -> None:
        """Makes all of `context` but its last id, which the next step brings, a row's memory."""
        cache.truncate(number)
        cache.extend(number, torch.tensor(context[:-1]))

    @torch.no_grad()
    def compose(self, requests: Sequence[Request]) -> list[Piece]:
        """A song for each request. One that outgrows the window goes on from its header and last bars."""
        rows = [_Row(self.encoding, request, self.decoding) for request in requests]
        capacity = min(self.window - 1, max(row.limit for row in rows))
        if not self._cache or (len(self._cache.lengths), self._cache.capacity) != (len(rows), capacity):
            self._cache = Cache(self.model, len(rows), capacity)
        cache = self._cache
        loop = DecodingLoop(self.model, cache, self.sampling, penalised=torch.from_numpy(self.penalised), on_host=True)
        for number, row in enumerate(rows):
            self._fill(cache, number, self._context(row, capacity if row.limit <= capacity else capacity * 3 // 4))

        allowed = np.ones((len(rows), len(self.encoding)), bool)
        while any(row.going for row in rows):
            # Feed each row's last id. A row that is full first drops its oldest bars.
            for number, row in enumerate(rows):
                if row.going and cache.lengths[number] == capacity:
                    self._fill(cache, number, self._context(row, capacity // 2))
            loop.feed(torch.tensor([row.ids[-1] for row in rows]), active=[row.going for row in rows])

            # Ask the grammar what may follow, while a GPU is busy with that step.
            for number, row in enumerate(rows):
                if row.going:
                    allowed[number] = row.grammar.allowed()
                    if len(row.ids) - row.given < self.decoding.min_length:
                        allowed[number, EOS] = False

            uniforms = torch.tensor([row.random.random() for row in rows], dtype=torch.float64)
            choices = loop.sample(uniforms, torch.from_numpy(allowed)).tolist()
            for row, choice in zip(rows, choices):
                if row.going:
                    row.add(choice)
        return [Piece(finished(self.encoding, row.ids), row.given) for row in rows]
