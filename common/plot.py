"""Plots the metrics.jsonl of one or several runs to a PNG. Runs may be live."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError, nearest, run_command
from common.cli.flags import Parser
from common.io.files import atomic, user_path
from common.train.metrics import read_metrics

USUAL = ("loss", "val_loss", "lr", "grad_norm", "tokens_per_s", "images_per_s")
COLUMNS = 3
_Runs = dict[str, list[dict[str, Any]]]  # each run's name, and the rows of its metrics.jsonl


def _read_runs(paths: Sequence[Path]) -> _Runs:
    runs = {}
    for path in paths:
        metrics_file = path / "metrics.jsonl" if path.is_dir() else path
        runs[str(path)] = read_metrics(metrics_file)
    for name, rows in runs.items():
        if not rows or not all(isinstance(row, dict) and "step" in row for row in rows):
            raise UserError(f"{name} holds no metrics: each line must be a JSON object with a step.")
    return runs


def _choose_keys(runs: _Runs, requested: list[str] | None) -> list[str]:
    """The metrics to plot. Each must be a number in at least one row."""
    known: set[str] = set()
    for rows in runs.values():
        for row in rows:
            known.update(key for key, value in row.items() if isinstance(value, int | float))
    keys = requested or [key for key in USUAL if key in known] or ["loss"]
    for key in keys:
        if key not in known:
            raise UserError(f"no run has {key}.{nearest(key, known)}")
    return keys


def _plot(runs: _Runs, keys: Sequence[str], output: Path) -> None:
    """Writes a grid with a panel for each metric and a curve for each run."""
    from matplotlib.figure import Figure

    grid_columns = min(COLUMNS, len(keys))
    grid_rows = math.ceil(len(keys) / COLUMNS)
    figure = Figure(figsize=(5 * grid_columns, 3.5 * grid_rows + 0.3 * len(runs)), layout="constrained")
    curves = {}
    for panel, key in enumerate(keys, 1):
        axes = figure.add_subplot(grid_rows, grid_columns, panel, title=key, xlabel="step")
        axes.grid(alpha=0.3)
        for index, (name, rows) in enumerate(runs.items()):
            logged = [row for row in rows if row.get(key) is not None]
            steps = [row["step"] for row in logged]
            values = [row[key] for row in logged]
            style = ".-" if len(logged) < 50 else "-"
            curves[name] = axes.plot(steps, values, style, color=f"C{index}", lw=1)[0]
    labels = [name.replace("$", r"\$") for name in curves]  # matplotlib reads $...$ as a formula
    figure.legend(curves.values(), labels, loc="outside lower center")
    with atomic(output) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("common.plot", __doc__)
    parser.usage = "%(prog)s RUN... [flags]"
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="An output folder, or its metrics.jsonl."
    )
    parser.add_argument("--output", type=user_path, default="metrics.png", help="The picture (default: metrics.png).")
    parser.add_argument("--keys", nargs="+", help=f"What to plot (default: those there of {', '.join(USUAL)}).")
    flags = parser.read(argv)
    runs = _read_runs(flags.runs)
    keys = _choose_keys(runs, flags.keys)
    _plot(runs, keys, flags.output)
    log.say(f"Wrote {flags.output}.")


if __name__ == "__main__":
    run_command(main)
