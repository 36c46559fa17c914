"""Several models' scorecards side by side, as a table and as a picture."""

from __future__ import annotations

import math
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.cli import log
from common.io.files import atomic
from common.plot import fonts_for, label

Scores = Mapping[str, Mapping[str, Any]]  # by model, and then by key
ERROR = "_stderr"
COLUMNS = 3


def _keys(scores: Scores) -> list[str]:
    """The numbers that any model has, without the standard errors, and the text's first."""
    keys = {key: None for one in scores.values() for key, value in one.items() if isinstance(value, float)}
    return sorted((key for key in keys if not key.endswith(ERROR)), key=lambda key: not key.startswith("text/"))


def _cell(of_model: Mapping[str, Any], key: str) -> str:
    if key not in of_model:
        return ""
    error = f" ± {of_model[key + ERROR]:.3f}" if key + ERROR in of_model else ""
    return f"{of_model[key]:.{1 if key.endswith(('/characters', '/tokens')) else 3}f}{error}"


def show_table(scores: Scores) -> None:
    """On stderr: a row for each score, and a column for each model."""
    rows = [["", *scores]]
    rows += [[key, *(_cell(of_model, key) for of_model in scores.values())] for key in _keys(scores)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for key, *cells in rows:
        log.note("  ".join([key.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(cells, widths[1:]))]))


def plot(scores: Scores, output: Path) -> None:
    """A panel for each score, with a bar for each model."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    keys = [key for key in _keys(scores) if not key.endswith(("/tokens", "/forgetting"))]
    columns = min(COLUMNS, len(keys))
    rows = math.ceil(len(keys) / columns)
    figure = Figure(figsize=(max(5, 3 * columns), 2.3 * rows + 0.3 * len(scores)), layout="constrained")
    fonts, missing = fonts_for(string.ascii_letters + "".join([*scores, *keys]))
    colors = [f"C{index}" for index in range(len(scores))]
    for panel, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, columns, panel, xticks=[])
        axes.set_title(label(key, missing), fontfamily=fonts, fontsize=10)
        values = [of_model.get(key, math.nan) for of_model in scores.values()]
        errors = [of_model.get(key + ERROR, 0.0) for of_model in scores.values()]
        bars = axes.bar(range(len(scores)), values, yerr=errors if any(errors) else None, color=colors)
        axes.bar_label(bars, fmt="%.3g", fontsize=9)
        axes.margins(y=0.15)
    names = [label(name, missing) for name in scores]
    figure.legend([Patch(color=color) for color in colors], names, loc="outside lower center", prop={"family": fonts})
    with atomic(output) as temporary:
        figure.savefig(temporary, format="png", dpi=90)
