"""Numbers for programs: `metrics.jsonl` and TensorBoard."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from common.io.files import write_text
from common.io.text import parse_json, read_lines


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a metrics file. A live or killed run may have left half of one at the end."""
    return [parse_json(line, path, number) for number, line in read_lines(path) if line.endswith("\n") and line.strip()]


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Adds a line of JSON. JSON has no NaN, so a non-finite number is null."""
    clean = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(clean, ensure_ascii=False) + "\n")


def rewind(path: Path, keep: Callable[[dict[str, Any]], bool], shelve: Callable[[Path], Path]) -> None:
    """Cuts a file of JSON rows before the first that is torn or not to `keep`; a copy goes to `shelve(path)`."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for count, line in enumerate(lines):
        try:
            if line.endswith(b"\n") and keep(json.loads(line)):
                continue
        except ValueError:
            pass
        shutil.copyfile(path, shelve(path))
        write_text(path, b"".join(lines[:count]).decode())
        return


class Board:
    """TensorBoard scalars. Points after `step`, from a run that was cut short, are hidden. No folder: no writing."""

    def __init__(self, folder: Path | None, step: int) -> None:
        self._writer: Any = None
        if folder:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=30)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items() if self._writer else ():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
