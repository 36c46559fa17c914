"""Plots the metrics.jsonl of one or several runs to a PNG. Runs may be live."""

from __future__ import annotations

from collections.abc import Sequence

from common import log
from common.config import Parser
from common.errors import UserError, nearest, run_command
from common.files import atomic, user_path
from common.metrics import read_metrics

USUAL = ("loss", "val_loss", "lr", "grad_norm", "tokens_per_s", "images_per_s")
COLUMNS = 3


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("common.plot", __doc__)
    parser.usage = "%(prog)s RUN... [flags]"
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="An output folder, or its metrics.jsonl."
    )
    parser.add_argument("--output", type=user_path, default="metrics.png", help="The picture (default: metrics.png).")
    parser.add_argument("--keys", nargs="+", help=f"What to plot (default: those there of {', '.join(USUAL)}).")
    flags = parser.read(argv)
    runs = {str(path): read_metrics(path / "metrics.jsonl" if path.is_dir() else path) for path in flags.runs}
    for name, rows in runs.items():
        if not rows or not all(isinstance(row, dict) and "step" in row for row in rows):
            raise UserError(f"{name} holds no metrics: each line must be a JSON object with a step.")
    known = {key for rows in runs.values() for row in rows for key, x in row.items() if isinstance(x, int | float)}
    keys = flags.keys or [key for key in USUAL if key in known] or ["loss"]
    for key in keys:
        if key not in known:
            raise UserError(f"no run has {key}.{nearest(key, known)}")

    from matplotlib.figure import Figure

    columns, lines = min(COLUMNS, len(keys)), -(-len(keys) // COLUMNS)
    figure = Figure((5 * columns, 3.5 * lines + 0.3 * len(runs)), layout="constrained")
    curves = {}
    for place, key in enumerate(keys, 1):
        axes = figure.add_subplot(lines, columns, place, title=key, xlabel="step")
        axes.grid(alpha=0.3)
        for index, (name, rows) in enumerate(runs.items()):
            points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
            style = ".-" if len(points) < 50 else "-"
            (curves[name],) = axes.plot([x for x, _ in points], [y for _, y in points], style, color=f"C{index}", lw=1)
    figure.legend(curves.values(), [name.replace("$", r"\$") for name in curves], loc="outside lower center")
    with atomic(flags.output) as aside:
        figure.savefig(aside, format="png", dpi=110)
    log.say(f"Wrote {flags.output}.")


if __name__ == "__main__":
    run_command(main)
