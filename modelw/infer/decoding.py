"""From a request for a song to its notes: who plays, what the model reads, and the batch on the generation engine."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.cli import log
from common.infer.generation import Dialogue, Engine
from common.infer.inference import open_decoder
from common.infer.sampling import Sampling
from common.models.fused_decoder import FusedDecoder
from modelw.compat.checkpoint import Checkpoint
from modelw.data.encoding import EOS, TEMPO_CHANGE, UNPITCHED, Bar, Encoding
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels, family, first_program
from modelw.data.midi_append import own_program, quarters_of
from modelw.data.midi_rewrite import Gap
from modelw.data.song import COMMON_TIME, DIVISION, DRUMS, Note, Song
from modelw.infer.form import FREE, NAMED_AFTER_FAMILY, Form
from modelw.infer.grammar import NO_LEAD, PASS, Grammar, Lead, bar_length
from modelw.infer.instruments import stand_ins
from modelw.infer.part import Held, Part
from modelw.infer.prompts import Decoding
from modelw.infer.writer import Context, Writer, pick_programs


@dataclass(frozen=True)
class Request:
    labels: Labels
    seed: int  # a song depends on this, not on the rest of its batch
    opening: Song | None = None  # the user's piece: to go on from, to add parts to, or to rewrite
    form: Form = FREE


@dataclass(frozen=True)
class Piece:
    labels: Labels
    ids: list[int]  # from BOS to EOS; of added or rewritten parts, only their own notes
    given: int  # how many of them are the prompt
    notes: list[Note]  # the new ones, at DIVISION ticks a quarter from the song's start


def _renamed(bars: Sequence[Bar], programs: Mapping[int, int]) -> list[Bar]:
    if not programs:
        return list(bars)
    renamed = []
    for bar in bars:
        events = [event._replace(program=programs.get(event.program, event.program)) for event in bar.events]
        renamed.append(bar._replace(events=sorted(events)))
    return renamed


def _bars_around(encoding: Encoding, piece: Song, kept: list[Note]) -> list[Bar]:
    """All the piece's bars, with only these of its notes."""
    if isinstance(encoding, Original):  # it goes by seconds, so a change of tempo would move its bar lines
        piece = replace(piece, tempos=piece.tempos[:1])
    bars = encoding.bars(replace(piece, notes=kept))
    for bar in Multitrack().bars(piece)[len(bars) :]:
        tempos = [event for event in bar.events if event.program == TEMPO_CHANGE and isinstance(encoding, Multitrack)]
        bars.append(bar._replace(events=tempos))
    return bars


def _held(encoding: Encoding, piece: Song, notes: Sequence[Note], first_quarter: float) -> list[Held]:
    """Those of the notes that start before the new bars, and sound on into them."""
    start = first_quarter * piece.division
    crossing = [note for note in notes if note.start < start < note.end]
    return [Held(math.ceil((note.end - start) * encoding.slots / piece.division), note.pitch) for note in crossing]


def _new_bars(grammar: Grammar, bpm: float) -> list[Bar]:
    """What was sampled. Under a least density, a last bar that --max_length cut short is left out."""
    events = list(grammar.tempos)
    for part in grammar.parts.values():
        events += [note._replace(program=part.program) for note in part.notes]  # no longer its stand-in's
    events.sort(key=lambda event: (event.slot, event.program))
    metres = grammar.metres
    has_least = any(part.density.least for part in grammar.parts.values())
    if has_least and not grammar.done and len(metres) > 1:
        metres = metres[:-1]

    bars = []
    start = 0
    remaining = events[::-1]
    for metre in metres:
        bars.append(Bar(metre, bpm, []))
        end = start + bar_length(grammar.encoding, metre)
        while remaining and remaining[-1].slot < end:
            event = remaining.pop()
            bars[-1].events.append(event._replace(slot=event.slot - start))
        start = end
    return bars


def _notes_of(encoding: Encoding, bars: Sequence[Bar], first_quarter: float) -> list[Note]:
    slot_ticks = DIVISION // encoding.slots
    bar_start = round(first_quarter * DIVISION)
    notes = []
    for bar in bars:
        for slot, program, pitch, velocity, duration in bar.events:
            start = bar_start + slot * slot_ticks
            if program != TEMPO_CHANGE:
                end = start + encoding.durations[duration] * slot_ticks
                notes.append(Note(start, end, pitch, 4 * velocity + 2, program))
        bar_start += bar_length(encoding, bar.metre) * slot_ticks
    return notes


def finished(encoding: Encoding, ids: Sequence[int]) -> list[int]:
    """A sequence up to its last whole note, with an EOS."""
    ids = [token & ~UNPITCHED for token in ids]
    for end in range(len(ids), 0, -1):
        if ids[end - 1] in encoding.block("DUR"):
            return [*ids[:end], EOS]
    return [*ids, EOS]


class Composer:
    """Samples songs from a model. `window` is the longest sequence that the model was trained on."""

    def __init__(self, model: FusedDecoder, encoding: Encoding, window: int, decoding: Decoding) -> None:
        self.model = model
        self.encoding = encoding
        self.window = window
        self.decoding = decoding
        self.sampling = Sampling(decoding.temperature, decoding.top_k, decoding.top_p, decoding.repetition_penalty)
        # What it trained on, if the checkpoint says: words by kind, and programs with the most used first.
        self.trained_labels: Mapping[str, Sequence[str]] | None = None
        self.trained_programs: Sequence[int] | None = None
        self._engine: Engine | None = None

    @staticmethod
    def of(saved: Checkpoint, model: FusedDecoder, decoding: Decoding) -> Composer:
        composer = Composer(model, saved.encoding, saved.max_seq_len, decoding)
        composer.trained_labels = saved.labels
        composer.trained_programs = saved.programs
        return composer

    @staticmethod
    def load(path: Path, decoding: Decoding) -> Composer:
        saved = Checkpoint(path, decoding.tokenizer_path)
        model = open_decoder(saved.config, saved.weights(), decoding.device, decoding.precision)
        log.note(f"{saved.path}: encoding {saved.encoding.name}; {model.embedding.weight.device}; {model.plan}")
        return Composer.of(saved, model, decoding)

    def trained_only(self, labels: Labels) -> Labels:
        """Labels that the user did not choose, less the optional ones that the model never saw."""
        if self.trained_labels is None:
            return labels
        unseen: dict[str, Any] = {}
        for kind, words in self.trained_labels.items():
            if kind != "instrument" and getattr(labels, kind) not in words:
                unseen[kind] = None
        return replace(labels, **unseen)

    def stream(self, requests: Iterable[Request], batch_size: int) -> Iterator[Piece]:
        """A song for each request, in order. One that outgrows the window goes on from its header and last bars."""
        if not self._engine or len(self._engine.rows) != batch_size:
            self._engine = Engine(self.model, batch_size, self.sampling, stop_ids=[PASS], capacity=self.window - 1)
        return self._engine.run_in_order(map(self._song, requests))

    def compose(self, requests: Sequence[Request]) -> list[Piece]:
        """All in one batch."""
        return list(self.stream(requests, len(requests)))

    def _song(self, request: Request) -> Dialogue[Piece]:
        rng = random.Random(request.seed)
        band = yield from self._band(request, rng)
        if not request.form.edits:
            return (yield from self._append(request, band, rng))

        assert request.opening and band
        notes = []
        if isinstance(self.encoding, Original):  # it has one instrument, so each is written from its own earlier notes
            for program in band:
                labels = replace(request.labels, instrument=family(program))
                notes += yield from self._edit(replace(request, labels=labels), [program], rng)
        else:
            notes = yield from self._edit(request, band, rng)
        scale = DIVISION / request.opening.division
        metres = [(round(tick * scale), metre) for tick, metre in request.opening.metres]
        tempos = [(round(tick * scale), bpm) for tick, bpm in request.opening.tempos]
        ids = self.encoding.encode(Song(notes, tempos, metres), request.labels)
        return Piece(request.labels, ids, len(self.encoding.header(request.labels)) + 1, notes)

    def _band(self, request: Request, rng: random.Random) -> Dialogue[list[int] | None]:
        """Each player's program. Of a family it is one that the model trained on, if there is any."""
        if request.form.band is None and isinstance(self.encoding, Original):
            instrument = request.labels.instrument if self.encoding.block("INST") else None
            program = first_program(instrument or "piano")
            return [own_program(request.opening, program) if request.opening else program]
        if request.form.band is None:
            return None
        choices = []
        for player in request.form.band:
            if self.trained_programs is None:
                choices.append(sorted(player))
            else:
                choices.append(sorted(player.intersection(self.trained_programs)) or [min(player)])
        header = self.encoding.header(request.labels)
        return (yield from pick_programs(self.encoding, header, choices, self.sampling, rng))

    def _stand_ins(self, request: Request, band: Sequence[int] | None) -> tuple[dict[int, int], list[int]]:
        """The programs under which the model reads and writes those that it never trained on, and its header."""
        programs = {*(band or ()), *(note.program for note in (request.opening.notes if request.opening else ()))}
        names = stand_ins(programs, self.trained_programs) if band else {}
        leading = [names.get(one, one) for one in sorted(programs) if family(one) == request.labels.instrument]
        labels = replace(request.labels, instrument=family(leading[0])) if leading else request.labels
        return names, self.encoding.header(labels)

    def _append(self, request: Request, band: Sequence[int] | None, rng: random.Random) -> Dialogue[Piece]:
        """A new song, or new bars after the piece's."""
        encoding = self.encoding
        form = request.form
        piece = request.opening or Song([])
        bars = encoding.bars(piece)
        before = bars[: form.from_bar - 1] if form.from_bar else bars
        metre = form.metre or (bars[min(len(before), len(bars) - 1)].metre if bars else COMMON_TIME)
        labels = replace(request.labels, tempo=bars[0].bpm) if bars else request.labels
        names, header = self._stand_ins(replace(request, labels=labels), band)

        programs = band or range(DRUMS, 128)
        leading = [program for program in programs if family(program) == labels.instrument]
        if band is None:
            leading = list(NAMED_AFTER_FAMILY.get(labels.instrument or "", leading))
        lead = Lead({names.get(one, one) for one in leading}, self.decoding.instruments) if leading else NO_LEAD
        parts = {}
        for program in programs:
            limits = form.rules.limits(program, [note for note in piece.notes if note.program == program])
            must_play = form.all_play and (lead.mode != "solo" or program in leading)
            parts[names.get(program, program)] = Part(encoding, program, limits, must_play=must_play)
        grammar = Grammar(encoding, form, parts, metre, lead=lead, opens_song=not before)

        # --max_length counts the header and the first BAR, unless there is a piece; and the EOS.
        prompt = encoding.header(labels) + encoding.spell_bars(before)
        opening_ids = len(encoding.bar_start(metre, before[-1].metre if before else COMMON_TIME))
        room = self.decoding.max_length - opening_ids - (0 if before else len(prompt) + 1)
        context = Context(header, _renamed(before, names))
        lengths = (0, math.inf) if form.bars else (self.decoding.min_length, room)
        yield from Writer(grammar, context, self.window, self.sampling, rng, *lengths).write()

        new = _new_bars(grammar, piece.bpm)
        ids = encoding.header(labels) + encoding.spell_bars([*before, *new])
        return Piece(
            request.labels, finished(encoding, ids), len(prompt) + 1, _notes_of(encoding, new, quarters_of(before))
        )

    def _edit(self, request: Request, band: Sequence[int], rng: random.Random) -> Dialogue[list[Note]]:
        """New notes for the band in the piece's own bars."""
        encoding = self.encoding
        form = request.form
        piece = request.opening
        assert piece and form.from_bar and form.bars
        kept = Gap.of(piece, form.from_bar, form.bars, band).kept(piece) if form.rewrites else piece.notes
        if isinstance(encoding, Original):
            kept = [note for note in kept if note.program in band]
        names, header = self._stand_ins(request, band)
        bars = _renamed(_bars_around(encoding, piece, kept), names)
        first = form.from_bar - 1
        before, given, after = bars[:first], bars[first : first + form.bars], bars[first + form.bars :]

        parts = {}
        for program in band:
            limits = form.rules.limits(program, [note for note in piece.notes if note.program == program])
            own = [note for note in kept if note.program == program and form.rewrites]
            held = _held(encoding, piece, own, quarters_of(before))
            parts[names.get(program, program)] = Part(
                encoding, program, limits, must_play=form.all_play, throughout=form.adds, held=held
            )
        grammar = Grammar(encoding, form, parts, given[0].metre, given=given, opens_song=False)

        # The bars after an added part lack it, and would tell the model to leave it out. A part must be free to repeat.
        context = Context(header, before, after if form.rewrites else ())
        sampling = replace(self.sampling, repetition_penalty=1)
        yield from Writer(grammar, context, self.window, sampling, rng).write()
        return _notes_of(encoding, _new_bars(grammar, piece.bpm), quarters_of(before))
