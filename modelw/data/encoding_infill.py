"""The multitrack encoding with infilling: a window may start with the bars that follow it.

    window = BOS header SEP FOLLOWING bar+ (BAR GAP_n [METRE] (POS event+)*)+ BAR

GAP_n says that the following bars start n bars after this bar's start. This is fill-in-the-middle with the suffix
first, so a new bar comes straight after the one before it, as it does in a window that is not reordered.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

from modelw.data.encoding import EOS, SEP
from modelw.data.encoding_multitrack import Multitrack

MAX_GAP = 8  # in bars; it also stands for longer gaps


class Infill(Multitrack):
    name = "multitrack-v2"

    def token_blocks(self) -> dict[str, Sequence[Any]]:
        return {**super().token_blocks(), "FOLLOWING": [None], "GAP": range(1, MAX_GAP + 1)}

    def leading(self, bars: Sequence[int], room: int) -> list[int]:
        """As many of the first onsets of these bars as fit in `room` ids."""
        if len(bars) <= room:
            return list(bars)
        positions = self.block("POS")
        cuts = [index for index in range(room + 1) if bars[index] == self.bar or bars[index] in positions]
        return list(bars[: max(cuts, default=0)])

    def with_following(self, window: Sequence[int], following: Sequence[int], gap: int) -> list[int]:
        """`window` after the bars `following`, which start `gap` bars after the start of its last bar."""
        body_start = window.index(SEP) + 1
        ids = [*window[:body_start], self.ids["FOLLOWING", None], *following]
        bars_left = window.count(self.bar) + gap - 1
        for token in window[body_start:]:
            ids.append(token)
            if token == self.bar:
                ids.append(self.ids["GAP", min(bars_left, MAX_GAP)])
                bars_left -= 1
        return ids

    def split(self, window: Sequence[int], bars: int) -> tuple[list[int], list[int]]:
        """A window's header with its first `bars` bars, and its other bars, which state their own metre."""
        cut = [index for index, token in enumerate(window) if token == self.bar][bars]
        earlier = list(window[:cut])
        following = [token for token in window[cut:] if token != EOS]
        metre_ids = self.block("METRE")
        metres = [token for token in earlier if token in metre_ids]
        states_metre = len(following) > 1 and following[1] in metre_ids
        if metres and not states_metre:
            following.insert(1, metres[-1])
        return earlier, following

    def reordered(self, window: Sequence[int], limit: int, rng: random.Random) -> list[int]:
        """A training window of up to `limit` ids, with up to half of its bars moved from its end to its start."""
        count = window.count(self.bar)
        if count < 2:
            return list(window)
        kept = count - rng.randint(1, count // 2)
        earlier, following = self.split(window, kept)
        room = limit - len(earlier) - kept - 2  # less the GAPs, FOLLOWING and the last BAR
        following = self.leading(following, room)
        if not following:
            return list(window)
        return [*self.with_following(earlier, following, gap=1), self.bar]
