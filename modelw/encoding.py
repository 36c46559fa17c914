"""What both encodings share: `BOS header SEP bar* EOS`, and cutting a song at bars into windows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from modelw.labels import CHOICES, Labels
from modelw.song import COMMON_TIME, Metre, Song

SPECIALS = ("PAD", "BOS", "EOS", "SEP", "MASK", "UNK")
BOS, EOS, SEP = 1, 2, 3
PREFIXES = {kind: "INST" if kind == "instrument" else kind.upper() for kind in CHOICES}
TEMPO_CHANGE = -2  # in place of an event's program; its pitch is then the BPM
UNPITCHED = 1 << 15  # in a window, marks a drum that is spelled with a PITCH token
MIN_WINDOW = 32
FRAME = 13  # BOS, seven labels, SEP, BAR, METRE and EOS, and one to spare
LONGEST_EVENT = 5  # POS PROGRAM PITCH VEL DUR


class Event(NamedTuple):
    slot: int  # within its bar
    program: int
    pitch: int
    velocity: int = 0  # this and the duration are bins
    duration: int = 0


class Bar(NamedTuple):
    metre: Metre
    bpm: float  # at its start
    events: list[Event]


def label_blocks() -> dict[str, Sequence[Any]]:
    return {PREFIXES[kind]: [word.upper() for word in words] for kind, words in CHOICES.items()}


class Encoding(ABC):
    """A vocabulary is blocks of ids, each of one kind, such as PITCH, with a value for each id."""

    name: str
    slots: int  # to a quarter note
    pitches: range

    def __init__(self, blocks: dict[str, Sequence[Any]]) -> None:
        self.meanings: list[tuple[str, Any]] = [(special, None) for special in SPECIALS]
        self.blocks: dict[str, range] = {}
        for kind, values in blocks.items():
            self.blocks[kind] = range(len(self), len(self) + len(values))
            self.meanings += [(kind, value) for value in values]
        self.ids = {meaning: number for number, meaning in enumerate(self.meanings)}
        self.bar = self.ids["BAR", None]

    def __len__(self) -> int:
        return len(self.meanings)

    def block(self, kind: str) -> range:
        return self.blocks.get(kind, range(0))

    @property
    def vocabulary(self) -> dict[str, int]:
        def spelled(kind: str, value: Any) -> str:
            value = "/".join(map(str, value)) if kind == "METRE" else value
            return f"<{kind}>" if value is None else f"<{kind}_{value}>"

        return {spelled(*meaning): number for meaning, number in self.ids.items()}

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
        """Up to the bar of the last note. What the encoding cannot hold is told in the song's remarks."""

    @abstractmethod
    def spell(self, events: Sequence[Event]) -> list[int]:
        """The events of one bar. They lean on nothing before them, so a song may be cut at any bar."""

    @abstractmethod
    def instrument(self, song: Song, bars: Sequence[Bar]) -> str | None:
        """The header's instrument for these bars of the song."""

    @abstractmethod
    def labels(self, song: Song, name: str) -> Labels:
        """The other labels of a MIDI file, given its path below the data folder."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> Song:
        """Any ids give a song: it ends at the first EOS, and stray tokens are passed over."""

    def header(self, labels: Labels) -> list[int]:
        ids = [self.tempo_id(labels.tempo)] if labels.tempo and self.block("TEMPO") else []
        for kind, prefix in PREFIXES.items():
            if (word := getattr(labels, kind)) and self.block(prefix):
                ids.append(self.ids[prefix, word.upper()])
        return [BOS, *ids, SEP]

    def _opening(self, metre: Metre, before: Metre) -> list[int]:
        return [self.bar] if metre == before else [self.bar, self.ids["METRE", metre]]

    def _sequence(self, song: Song, labels: Labels, bars: Sequence[Bar], spelled: Sequence[list[int]]) -> list[int]:
        instrument = labels.instrument or self.instrument(song, bars)
        ids = self.header(replace(labels, tempo=bars[0].bpm if bars else song.bpm, instrument=instrument))
        for bar, before, body in zip(bars, [COMMON_TIME, *(bar.metre for bar in bars)], spelled):
            ids += self._opening(bar.metre, before) + body
        return ids

    def encode(self, song: Song, labels: Labels) -> list[int]:
        """The whole song as one sequence."""
        bars = self.bars(song)
        ids = self._sequence(song, labels, bars, [self.spell(bar.events) for bar in bars])
        return [number & ~UNPITCHED for number in ids] + [EOS]

    def windows(self, song: Song, labels: Labels, limit: int) -> list[list[int]]:
        """The whole song in sequences of up to `limit` ids, each with a header. Only the last has an EOS.

        Windows that hold no note at all are left out.
        """
        groups: list[tuple[list[Bar], list[list[int]]]] = []
        room = 0
        for bar, body, alone in self._pieces(song, limit - FRAME):
            size = len(body) + (2 if groups and bar.metre != groups[-1][0][-1].metre else 1)
            if alone or size > room:
                groups.append(([], []))
                room = limit - FRAME
            groups[-1][0].append(bar)
            groups[-1][1].append(body)
            room -= size
        played = [group for group in groups if any(bar.events for bar in group[0])]
        windows = [self._sequence(song, labels, *group) for group in played]
        if windows:
            windows[-1].append(EOS)
        return windows

    def _pieces(self, song: Song, room: int) -> Iterator[tuple[Bar, list[int], bool]]:
        """Each bar with its ids. One that no window holds comes in pieces, each of which must open a window."""
        for bar in self.bars(song):
            if len(body := self.spell(bar.events)) <= room:
                yield bar, body, False
                continue
            for start in range(0, len(bar.events), count := room // LONGEST_EVENT):
                events = bar.events[start : start + count]
                yield bar._replace(events=events), self.spell(events), True

    def recent(self, ids: Sequence[int], room: int) -> list[int]:
        """The last bars of an unfinished sequence as a window of up to `room` ids, which is at least FRAME."""
        if len(ids) <= room:
            return list(ids)
        head, earliest = list(ids[: ids.index(SEP) + 1]), len(ids) - room + ids.index(SEP) + 3
        # Within one very long bar the cut falls on a position, or anywhere.
        starts = (
            [at for at in range(earliest, len(ids)) if ids[at] in kind] for kind in ([self.bar], self.block("POS"))
        )
        cut = next((places[0] for places in starts if places), earliest)
        cut += ids[cut] == self.bar
        cut += cut < len(ids) and ids[cut] in self.block("METRE")
        state = dict(self.meanings[number] for number in ids[:cut])
        head = [self.ids["TEMPO", state["TEMPO"]] if number in self.block("TEMPO") else number for number in head]
        return [*head, *self._opening(state.get("METRE", COMMON_TIME), COMMON_TIME), *ids[cut:]]

    def known(self, ids: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """The meanings of the ids before the first EOS that are in the vocabulary."""
        for number in ids:
            if number == EOS:
                return
            if 0 <= number < len(self.meanings):
                yield self.meanings[number]
