"""MIDI events as a synthesiser plays them: note-ons paired with note-offs, the sustain pedal, and drum parts."""

from __future__ import annotations

import bisect
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from modelw.data.song import DRUM_CHANNEL

# Controllers.
BANK = 0
SUSTAIN = 64
RESET_CONTROLLERS = 121
CONTROLLERS = (BANK, SUSTAIN, RESET_CONTROLLERS)  # those that change a note
PEDAL_DOWN = 64  # and any higher value

GM2_DRUM_BANK = 120
GM2_MELODY_BANK = 121
XG_DRUM_BANKS = (126, 127)  # in GS these hold the melodic sounds of the CM-32 and MT-32

# System exclusive messages, without their first byte.
GS_RESET = re.compile(rb"\x41.\x42\x12\x40\x00\x7f", re.DOTALL)
GS_RHYTHM_PART = re.compile(rb"\x41.\x42\x12\x40([\x10-\x1f])\x15(.)", re.DOTALL)
XG_RESET = re.compile(rb"\x43.\x4c\x00\x00\x7e", re.DOTALL)
XG_PART_MODE = re.compile(rb"\x43.\x4c\x08([\x00-\x0f])\x07(.)", re.DOTALL)
GS_CHANNELS = (DRUM_CHANNEL, *range(DRUM_CHANNEL), *range(DRUM_CHANNEL + 1, 16))  # by the part's number

Part = tuple[bytes, int]  # port, channel
Change = tuple[int, int]  # tick, value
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


def _count_until(changes: Sequence[Change], tick: int) -> int:
    return bisect.bisect_right(changes, tick, key=lambda change: change[0])


def _latest(changes: Sequence[Change], tick: int) -> Change | None:
    count = _count_until(changes, tick)
    return changes[count - 1] if count else None


class Controls:
    """The pedals, and the drum parts as GS, XG and GM2 declare them. Add all tracks' changes, `sort`, and then ask."""

    def __init__(self) -> None:
        self._pedal: dict[Part, list[Change]] = defaultdict(list)
        self._pedal_ups: dict[Part, list[Change]] = {}
        self._banks: dict[Part, list[Change]] = defaultdict(list)
        self._programs: dict[Part, list[Change]] = defaultdict(list)
        self._drum_modes: dict[Part, list[Change]] = defaultdict(list)
        self._is_gs = False
        self._is_xg = False

    def add_controller(self, part: Part, tick: int, controller: int, value: int) -> None:
        if controller == BANK:
            self._banks[part].append((tick, value))
        elif controller == SUSTAIN:
            self._pedal[part].append((tick, value))
        elif controller == RESET_CONTROLLERS:
            self._pedal[part].append((tick, 0))

    def add_program(self, part: Part, tick: int, program: int) -> None:
        self._programs[part].append((tick, program))

    def add_sysex(self, port: bytes, tick: int, body: bytes) -> None:
        if GS_RESET.match(body):
            self._is_gs = True
        elif XG_RESET.match(body):
            self._is_xg = True
        elif match := GS_RHYTHM_PART.match(body):
            channel = GS_CHANNELS[ord(match[1]) & 0x0F]
            self._drum_modes[port, channel].append((tick, ord(match[2])))
        elif match := XG_PART_MODE.match(body):
            self._drum_modes[port, ord(match[1])].append((tick, ord(match[2])))

    def sort(self) -> None:
        for by_part in (self._pedal, self._banks, self._programs, self._drum_modes):
            for changes in by_part.values():
                changes.sort(key=lambda change: change[0])
        for part, changes in self._pedal.items():
            self._pedal_ups[part] = [(tick, value) for tick, value in changes if value < PEDAL_DOWN]

    def _bank(self, part: Part, tick: int) -> int | None:
        """A bank takes effect at the next program change."""
        program = _latest(self._programs[part], tick)
        bank = _latest(self._banks[part], program[0]) if program else None
        return bank[1] if bank else None

    def is_drums(self, part: Part, tick: int) -> bool:
        bank = self._bank(part, tick)
        xg_banks_apply = self._is_xg or not self._is_gs
        if bank == GM2_DRUM_BANK or (bank in XG_DRUM_BANKS and xg_banks_apply):
            return True
        mode = _latest(self._drum_modes[part], tick)
        if mode:
            return mode[1] > 0
        return part[1] == DRUM_CHANNEL and bank != GM2_MELODY_BANK

    def damped_at(self, part: Part, released: int, last_tick: int) -> int:
        """When a note falls silent whose key is released at this tick. A pedal that stays down holds to `last_tick`."""
        pedal = _latest(self._pedal[part], released - 1)
        if not pedal or pedal[1] < PEDAL_DOWN:
            return released
        ups = self._pedal_ups[part]
        earlier = _count_until(ups, released - 1)
        return ups[earlier][0] if earlier < len(ups) else last_tick
