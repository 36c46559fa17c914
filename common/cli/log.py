"""Lines for people: on the console, and in a run's log file. Losing the console never ends a run."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO, TypeVar

from tqdm import tqdm

T = TypeVar("T")
PLAIN_PROGRESS_SECONDS = 10
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a file's name cannot forge a line or steer a terminal."""
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def silence(stream: TextIO) -> None:
    """Redirects a broken stream to /dev/null, so that later writes and the flush at exit succeed."""
    with open(os.devnull, "w") as devnull:
        os.dup2(devnull.fileno(), stream.fileno())


def say(line: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """One flushed line, on stdout by default, above any progress bar."""
    stream = stream or sys.stdout
    try:
        tqdm.write(line + end, stream, end="", nolock=True)
        stream.flush()
    except OSError:  # the signal that stops a run also kills the `tee` that reads this
        silence(stream)


def note(line: str) -> None:
    """A remark of a command whose stdout is its result. Lines after the first are indented."""
    say("\n  ".join(printable(part) for part in line.split("\n")), sys.stderr)


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    """`items`, with a bar on a terminal, and elsewhere a plain line on stderr now and then."""
    if sys.stderr.isatty():
        yield from tqdm(items, desc=what, total=total, leave=False)
        return
    last = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > PLAIN_PROGRESS_SECONDS:
            last = time.monotonic()
            of_total = f" of {total:,}" if total else ""
            note(f"{what}: {count:,}{of_total}")


class Log:
    """A run's log, with a time and a level on each line. On ranks that are not `active` it does nothing."""

    def __init__(self, active: bool = True, path: Path | None = None) -> None:
        self.active = active
        self.path = path if active else None
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def info(self, message: str) -> None:
        self.plain(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] [INFO] {printable(message)}")

    def warn(self, message: str) -> None:
        self.plain(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] [WARN] {printable(message)}")

    def plain(self, line: str) -> None:
        """A line in the original trainer's own form. It may be several."""
        if self.active:
            line = "\n".join(printable(part) for part in line.split("\n"))
            say(line)
            self.keep(line)

    def keep(self, line: str) -> None:
        """A line for the file alone."""
        if self.path:
            with open(self.path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(line + "\n")
