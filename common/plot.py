"""Plots the metrics.jsonl of one or several runs to a PNG. Runs may be live."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError, nearest, run_command
from common.cli.flags import Parser
from common.io.files import atomic, user_path
from common.io.outputs import check_output, is_png
from common.train.metrics import read_metrics

USUAL = ("loss", "val_loss", "lr", "grad_norm", "tokens_per_s", "images_per_s")
COLUMNS = 3
_Runs = dict[str, list[dict[str, Any]]]  # each run's name, and the rows of its metrics.jsonl


def _metrics_files(path: Path) -> dict[str, Path]:
    """Each run at `path` by its name. A folder without metrics of its own stands for the runs in its subfolders."""
    if not path.is_dir():
        return {str(path): path}
    own = path / "metrics.jsonl"
    below = sorted(path.glob("*/metrics.jsonl"))
    if own.exists() or not below:
        return {str(path): own}
    return {str(file.parent): file for file in below}


def _read_runs(paths: Sequence[Path]) -> _Runs:
    runs = {}
    for path in paths:
        for name, metrics_file in _metrics_files(path).items():
            runs[name] = read_metrics(metrics_file)
    for name, rows in runs.items():
        if not rows or not all(isinstance(row, dict) and isinstance(row.get("step"), (int, float)) for row in rows):
            raise UserError(f"{name} holds no metrics: each line must be a JSON object with a step.")
    return runs


def _choose_keys(runs: _Runs, requested: list[str] | None) -> list[str]:
    """The metrics to plot. Each must be a number in at least one row."""
    known: set[str] = set()
    for rows in runs.values():
        for row in rows:
            known.update(key for key, value in row.items() if isinstance(value, (int, float)))
    keys = requested or [key for key in USUAL if key in known] or ["loss"]
    for key in keys:
        if key not in known:
            raise UserError(f"no run has {key}.{nearest(key, known)}")
    return keys


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The installed font families that `text` needs, the default first, and the characters that none of them has."""
    from matplotlib import font_manager

    families = []
    missing = set(text)
    fonts = [font for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400]
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        if not missing or font.name.startswith("Last Resort"):  # matplotlib's own font of boxes
            continue
        glyphs = font_manager.get_font(font.fname).get_charmap()
        drawn = {character for character in missing if ord(character) in glyphs}
        if drawn:
            families.append(font.name)
            missing -= drawn
    return families, missing


def label(text: str, missing: set[str]) -> str:
    """`text` as matplotlib draws it literally. A character that no font has is spelt as its code."""
    for character in missing:
        text = text.replace(character, character.encode("unicode_escape").decode())
    return log.printable(text).replace("$", r"\$")  # matplotlib reads $...$ as a formula


def _plot(runs: _Runs, keys: Sequence[str], output: Path) -> None:
    """Writes a grid with a panel for each metric and a curve for each run."""
    from matplotlib.figure import Figure

    grid_columns = min(COLUMNS, len(keys))
    grid_rows = math.ceil(len(keys) / COLUMNS)
    figure = Figure(figsize=(5 * grid_columns, 3.5 * grid_rows + 0.3 * len(runs)), layout="constrained")
    fonts, missing = fonts_for(string.ascii_letters + "".join([*runs, *keys]))
    if missing:
        log.note(
            f"No installed font has {''.join(sorted(missing))}, so their codes are drawn. Install one, such as Noto."
        )
    curves = {}
    for panel, key in enumerate(keys, 1):
        axes = figure.add_subplot(grid_rows, grid_columns, panel, xlabel="step")
        axes.set_title(label(key, missing), fontfamily=fonts)
        axes.grid(alpha=0.3)
        for index, (name, rows) in enumerate(runs.items()):
            logged = [row for row in rows if isinstance(row.get(key), (int, float))]
            steps = [row["step"] for row in logged]
            values = [row[key] for row in logged]
            style = ".-" if len(logged) < 50 else "-"
            curves[name] = axes.plot(steps, values, style, color=f"C{index}", lw=1)[0]
    labels = [label(name, missing) for name in curves]
    figure.legend(curves.values(), labels, loc="outside lower center", prop={"family": fonts})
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
    check_output(flags.output, "--output", is_png, overwrite=True)
    runs = _read_runs(flags.runs)
    keys = _choose_keys(runs, flags.keys)
    _plot(runs, keys, flags.output)
    log.say(f"Wrote {flags.output}.")


if __name__ == "__main__":
    run_command(main)
