"""The base of both MIDI tokenizers: sequences of `BOS header SEP bar* EOS`, and cutting a song at bars into windows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelw.data.labels import CHOICES, Labels
from modelw.data.song import COMMON_TIME, Metre, Song

SPECIALS = ("PAD", "BOS", "EOS", "SEP", "MASK", "UNK")
BOS = 1
EOS = 2
SEP = 3
PREFIXES = {kind: "INST" if kind == "instrument" else kind.upper() for kind in CHOICES}
TEMPO_CHANGE = -2  # in place of an event's program; its pitch is then the BPM
UNPITCHED = 1 << 15  # in a window, marks a drum that is spelled with a PITCH token
MIN_WINDOW = 32
FRAME = 13  # BOS, seven labels, SEP, BAR, METRE and EOS, and one to spare
LONGEST_EVENT = 5  # POS PROGRAM PITCH VEL DUR


class Event(NamedTuple):
    """A quantised note, or a change of tempo."""

    slot: int  # the time step within its bar
    program: int
    pitch: int
    velocity: int = 0  # this and the duration are bins
    duration: int = 0


class Bar(NamedTuple):
    metre: Metre
    bpm: float  # at its start
    events: list[Event]


class _Window(NamedTuple):
    """The bars of one training sequence, each with its events' ids."""

    bars: list[Bar]
    bodies: list[list[int]]


def label_blocks() -> dict[str, Sequence[Any]]:
    return {PREFIXES[kind]: [word.upper() for word in words] for kind, words in CHOICES.items()}


class Encoding(ABC):
    """A tokenizer. Its vocabulary is blocks of ids, each of one kind, such as PITCH, with a value for each id."""

    name: str
    slots: int  # time steps to a quarter note
    pitches: range
    durations: Sequence[int]  # of each DUR token, in slots
    as_played = False  # how its MIDI files are read: see `parse_midi`

    def __init__(self, blocks: dict[str, Sequence[Any]]) -> None:
        self.meanings: list[tuple[str, Any]] = [(special, None) for special in SPECIALS]
        self.blocks: dict[str, range] = {}
        for kind, values in blocks.items():
            self.blocks[kind] = range(len(self), len(self) + len(values))
            self.meanings += [(kind, value) for value in values]
        self.ids = {meaning: token_id for token_id, meaning in enumerate(self.meanings)}
        self.bar = self.ids["BAR", None]

    def __len__(self) -> int:
        return len(self.meanings)

    def block(self, kind: str) -> range:
        return self.blocks.get(kind, range(0))

    @property
    def vocabulary(self) -> dict[str, int]:
        """vocab.json: each token's name, such as <PITCH_60> or <METRE_3/4>, with its id."""
        names = {}
        for (kind, value), token_id in self.ids.items():
            if value is None:
                name = f"<{kind}>"
            elif kind == "METRE":
                name = f"<{kind}_{value[0]}/{value[1]}>"
            else:
                name = f"<{kind}_{value}>"
            names[name] = token_id
        return names

    @property
    @abstractmethod
    def config(self) -> dict[str, Any]:
        """tokenizer_config.json."""

    @abstractmethod
    def tempo_id(self, bpm: float) -> int: ...

    @abstractmethod
    def bpm(self, tempo_id: int) -> float: ...

    @abstractmethod
    def bars(self, song: Song) -> list[Bar]:
        """Quantises the song, up to the bar of its last note. What cannot be encoded is added to `song.warnings`."""

    @abstractmethod
    def spell(self, events: Sequence[Event]) -> list[int]:
        """The token ids of one bar's events. They depend on no earlier bar, so a song may be cut at any bar."""

    @abstractmethod
    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        """The header's instrument for these bars of the song."""

    @abstractmethod
    def labels(self, song: Song, name: str) -> Labels:
        """The other labels of a MIDI file, given its path below the data folder."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> Song:
        """Never fails: the song ends at the first EOS, and tokens that are out of place are skipped."""

    def header(self, labels: Labels) -> list[int]:
        """The conditioning prefix: BOS, each label that is set and that the vocabulary has tokens for, and SEP."""
        ids = [BOS]
        if labels.tempo and self.block("TEMPO"):
            ids.append(self.tempo_id(labels.tempo))
        for kind, prefix in PREFIXES.items():
            word = getattr(labels, kind)
            if word and self.block(prefix):
                ids.append(self.ids[prefix, word.upper()])
        ids.append(SEP)
        return ids

    def header_labels(self, ids: Sequence[int]) -> Labels:
        """The labels in a sequence's header."""
        header = {self.meanings[token_id][0]: token_id for token_id in ids[: ids.index(SEP)]}
        words = {
            kind: self.meanings[header[prefix]][1].lower() for kind, prefix in PREFIXES.items() if prefix in header
        }
        return Labels(tempo=self.bpm(header["TEMPO"]) if "TEMPO" in header else None, **words)

    def bar_start(self, metre: Metre, previous_metre: Metre) -> list[int]:
        if metre == previous_metre:
            return [self.bar]
        return [self.bar, self.ids["METRE", metre]]

    def spell_bars(self, bars: Sequence[Bar]) -> list[int]:
        """The ids of bars that follow a header."""
        ids = []
        previous_metre = COMMON_TIME
        for bar in bars:
            ids += self.bar_start(bar.metre, previous_metre) + self.spell(bar.events)
            previous_metre = bar.metre
        return ids

    def _sequence(self, song: Song, labels: Labels, bars: Sequence[Bar], bodies: Sequence[list[int]]) -> list[int]:
        """A header for these bars, then the bars, without an EOS."""
        tempo = bars[0].bpm if bars else song.bpm
        instrument = labels.instrument or self.instrument(song, bars)
        ids = self.header(replace(labels, tempo=tempo, instrument=instrument))
        previous_metre = COMMON_TIME
        for bar, body in zip(bars, bodies):
            ids += self.bar_start(bar.metre, previous_metre)
            ids += body
            previous_metre = bar.metre
        return ids

    def encode(self, song: Song, labels: Labels) -> list[int]:
        """The whole song as one sequence."""
        bars = self.bars(song)
        ids = self._sequence(song, labels, bars, [self.spell(bar.events) for bar in bars])
        return [token_id & ~UNPITCHED for token_id in ids] + [EOS]

    def windows(self, song: Song, labels: Labels, limit: int) -> list[list[int]]:
        """The whole song in sequences of up to `limit` ids, each with a header. Only the last has an EOS.

        Windows that hold no note at all are left out.
        """
        windows: list[_Window] = []
        room = 0
        for bar, body, opens_window in self._pieces(song, limit - FRAME):
            size = 1 + len(body)  # with its BAR token
            if windows and bar.metre != windows[-1].bars[-1].metre:
                size += 1  # and a METRE token
            if opens_window or size > room:
                windows.append(_Window(bars=[], bodies=[]))
                room = limit - FRAME
            windows[-1].bars.append(bar)
            windows[-1].bodies.append(body)
            room -= size

        sequences = []
        for window in windows:
            if any(bar.events for bar in window.bars):
                sequences.append(self._sequence(song, labels, window.bars, window.bodies))
        if sequences:
            sequences[-1].append(EOS)
        return sequences

    def _pieces(self, song: Song, room: int) -> Iterator[tuple[Bar, list[int], bool]]:
        """Each bar, its ids, and whether it must open a window, as each piece does of a bar too long for one."""
        for bar in self.bars(song):
            body = self.spell(bar.events)
            if len(body) <= room:
                yield bar, body, False
                continue
            events_per_piece = room // LONGEST_EVENT
            for start in range(0, len(bar.events), events_per_piece):
                events = bar.events[start : start + events_per_piece]
                yield bar._replace(events=events), self.spell(events), True

    def _first_cut(self, ids: Sequence[int], earliest: int) -> int:
        """The first bar line from `earliest` on. Within one very long bar it is the first position, or `earliest`."""
        for boundary_ids in ([self.bar], self.block("POS")):
            for index in range(earliest, len(ids)):
                if ids[index] in boundary_ids:
                    return index
        return earliest

    def recent(self, ids: Sequence[int], room: int) -> list[int]:
        """A sliding context for generation: the header and the last bars, in up to `room` ids (at least FRAME)."""
        if len(ids) <= room:
            return list(ids)
        header = list(ids[: ids.index(SEP) + 1])

        # The kept part gets a BAR and a METRE of its own, in place of any that it starts with.
        kept = room - len(header) - 2
        cut = self._first_cut(ids, earliest=len(ids) - kept)
        if ids[cut] == self.bar:
            cut += 1
        if cut < len(ids) and ids[cut] in self.block("METRE"):
            cut += 1

        # The tempo and the metre are those in force at the cut.
        latest = dict(self.meanings[token_id] for token_id in ids[:cut])
        for index, token_id in enumerate(header):
            if token_id in self.block("TEMPO"):
                header[index] = self.ids["TEMPO", latest["TEMPO"]]
        bar_start = self.bar_start(latest.get("METRE", COMMON_TIME), previous_metre=COMMON_TIME)
        return [*header, *bar_start, *ids[cut:]]

    def known(self, ids: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """The kind and value of each id before the first EOS. Ids outside the vocabulary are skipped."""
        for token_id in ids:
            if token_id == EOS:
                return
            if 0 <= token_id < len(self.meanings):
                yield self.meanings[token_id]
