"""What changes how a channel's notes sound: the sustain pedal, and drum parts as GS, XG and GM2 declare them."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence

from modelw.data.song import DRUM_CHANNEL

# Controllers.
BANK = 0
SUSTAIN = 64
RESET_CONTROLLERS = 121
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

Part = tuple[int, int]  # port, channel
Change = tuple[int, int]  # tick, value


def _count_until(changes: Sequence[Change], tick: int) -> int:
    return bisect.bisect_right(changes, tick, key=lambda change: change[0])


def _latest(changes: Sequence[Change], tick: int) -> Change | None:
    count = _count_until(changes, tick)
    return changes[count - 1] if count else None


class Controls:
    """Collects the changes of all tracks, as one track may hold another's pedal or set-up. Then `sort`, and ask."""

    def __init__(self) -> None:
        self._pedal: dict[Part, list[Change]] = defaultdict(list)
        self._pedal_ups: dict[Part, list[Change]] = {}
        self._banks: dict[Part, list[Change]] = defaultdict(list)
        self._programs: dict[Part, list[Change]] = defaultdict(list)
        self._drum_modes: dict[Part, list[Change]] = defaultdict(list)
        self._is_gs = False
        self._is_xg = False

    def add_controller(self, part: Part, tick: int, controller: int, value: int) -> bool:
        """Returns whether the controller is one that matters."""
        if controller == BANK:
            self._banks[part].append((tick, value))
        elif controller == SUSTAIN:
            self._pedal[part].append((tick, value))
        elif controller == RESET_CONTROLLERS:
            self._pedal[part].append((tick, 0))
        else:
            return False
        return True

    def add_program(self, part: Part, tick: int, program: int) -> None:
        self._programs[part].append((tick, program))

    def add_sysex(self, port: int, tick: int, body: bytes) -> None:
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
