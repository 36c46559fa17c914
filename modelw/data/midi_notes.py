"""Pairs a track's note-ons with its note-offs: first in, first out, or as pretty_midi does."""

from __future__ import annotations

from collections import Counter, defaultdict, deque

# Plain tuples, as there is one for each note. A program is None until the note's own track has set one.
Key = tuple[int, int]  # channel, pitch
KeyEvent = tuple[int, Key, int, int | None]  # tick, key, velocity (0 for a note-off), program
Pair = tuple[KeyEvent, int]  # a note-on, and the tick of its end

LEGATO_QUARTERS = 1 / 8  # a note-off that comes sooner than this after a new note belongs to the one before
UNRELEASED_QUARTERS = 4  # the longest that a note sounds if no note-off follows it


class Keyboard:
    """The note-ons and note-offs of one track, in order."""

    def __init__(self) -> None:
        self.events: list[KeyEvent] = []
        self._unmatched: dict[Key, list[int]] = defaultdict(list)  # note-ons without a note-off, as indices

    def press(self, tick: int, key: Key, velocity: int, program: int | None) -> None:
        self._unmatched[key].append(len(self.events))
        self.events.append((tick, key, velocity, program))

    def release(self, tick: int, key: Key) -> None:
        if self._unmatched[key]:
            self._unmatched[key].pop()
            self.events.append((tick, key, 0, None))

    def plain_pairs(self, last_tick: int) -> list[Pair]:
        """A note-off ends all sounding notes of its key, and notes without one end with the track."""
        pairs: list[Pair] = []
        sounding: dict[Key, list[KeyEvent]] = {}
        for event in self.events:
            tick, key, velocity, _ = event
            if velocity:
                sounding.setdefault(key, []).append(event)
            elif key in sounding:
                held = sounding.pop(key)
                oldest_start = held[0][0]
                newest_start = held[-1][0]
                # A note struck again on this very tick goes on, if there is an older one for the note-off to end.
                if oldest_start < tick and newest_start == tick:
                    sounding[key] = [note for note in held if note[0] == tick]
                    held = [note for note in held if note[0] < tick]
                pairs += [(note, tick) for note in held]
        return pairs + [(note, last_tick) for held in sounding.values() for note in held]

    def played_pairs(self, last_tick: int, division: float) -> list[Pair]:
        """A note-off ends the oldest note of its key. `division` is the ticks of a quarter note.

        Where a key lacks a note-off, two notes share one. Otherwise all its later notes would get the next one's end.
        """
        unmatched = {index for indices in self._unmatched.values() for index in indices}
        lacking: Counter[Key] = Counter()
        sounding: dict[Key, deque[KeyEvent]] = defaultdict(deque)
        pairs: list[Pair] = []
        for index, event in enumerate(self.events):
            tick, key, velocity, _ = event
            held = sounding[key]
            if velocity:
                held.append(event)
                if index in unmatched:
                    lacking[key] += 1
                continue
            oldest = held.popleft()
            pairs.append((oldest, tick))
            while held and lacking[key]:
                start = held[0][0]
                if start > oldest[0] and tick - start < LEGATO_QUARTERS * division:
                    break
                pairs.append((held.popleft(), tick))
                lacking[key] -= 1

        # A note that is never released ends when its key is struck again.
        for held in sounding.values():
            starts = sorted({note[0] for note in held})
            next_start = dict(zip(starts, [*starts[1:], last_tick]))
            for note in held:
                start = note[0]
                pairs.append((note, min(next_start[start], start + round(UNRELEASED_QUARTERS * division))))
        return pairs
