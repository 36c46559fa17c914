"""Reading and writing `metrics.jsonl`. This module imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.io.files import write_text
from common.io.text import parse_json, read_json_lines, read_lines


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a metrics file. A live or killed run may have left half of one at the end."""
    rows = []
    for number, line in read_lines(path):
        if line.endswith("\n") and line.strip():
            rows.append(parse_json(line, path, number))
    return rows


def training_rows(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows of a run's steps, up to the first line that cannot be read."""
    with contextlib.suppress(UserError):  # these rows only inform messages, so a lost file must not stop a run
        for _, row in read_json_lines(folder / "metrics.jsonl"):
            if isinstance(row, dict) and "step" in row and "loss" in row:
                yield row


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Adds a line of JSON. JSON has no NaN, so a non-finite number is null."""
    clean = dict(row)
    for key, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            clean[key] = None
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(clean, ensure_ascii=False) + "\n")


def rewind(path: Path, keep: Callable[[dict[str, Any]], bool], archive: Callable[[Path], Path]) -> None:
    """Truncates a file of JSON rows at the first that is incomplete or that `keep` rejects.

    The whole file is first copied to `archive(path)`.
    """

    def is_kept(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and keep(json.loads(line))
        except ValueError:
            return False

    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    kept = list(itertools.takewhile(is_kept, lines))
    if len(kept) < len(lines):
        shutil.copyfile(path, archive(path))
        write_text(path, b"".join(kept).decode())
