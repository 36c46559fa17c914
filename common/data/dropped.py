"""The rule for bad data: a run trains on the data that it was given, or stops and says why."""

from __future__ import annotations

from typing import Any

from common.cli.errors import UserError
from common.cli.flags import option

FLAG = "--max_bad_share"
SHARE = 0.05
HANDFUL = 5  # so many bad items are let pass in a small set, up to half of it


def max_bad_share_option(key: str | None = None) -> Any:
    """The --max_bad_share flag. `key` is its name in a config, if that differs."""
    help = "The share of the data that may be dropped as unreadable or malformed. Default: 5%, or a handful of items."
    return option(None, help, least=0, most=1, key=key)


def require_enough_kept(
    dropped: int, total: int, what: str, cause: str, max_share: float | None, flag: str = FLAG
) -> None:
    """Raises if too many of the `total` items are dropped as bad. What a filter of the user's drops is not bad.

    `what` is their plural with the source, such as "rows of a.jsonl". `cause` names one of them, and what is wrong.
    """
    if max_share is None:
        too_many = dropped > total / 2 or (dropped > HANDFUL and dropped > SHARE * total)
    else:
        too_many = dropped > max_share * total
    if too_many:
        needed = -(-100 * dropped // total) / 100  # rounded up
        separator = " " if flag.startswith("--") else "="
        raise UserError(
            f"{dropped:,} of {total:,} {what} cannot be used ({dropped / total:.0%}). {cause.rstrip('.')}. "
            f"Correct them, or pass {flag}{separator}{needed:g} to go on without them."
        )
