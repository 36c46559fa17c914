"""The results of `scripts.bench.step` as Markdown and as a chart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from quintet_kernels.autotune import cpu_matmuls
from quintet_kernels.autotune.report import Report

SHOWN_KERNELS = 8


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |\n" for line in lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _row(name: str, one: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    if "failure" in one:
        return [name, one["state"], f"failed: {one['failure']}", "", "", "", ""]
    return [
        name,
        one["state"],
        "{} ({} to {})".format(*map(_figure, [one["speed"], *one["spread"]])),
        f"{ours['speed'] / one['speed']:.2f}x" if "speed" in ours else "",
        f"{one['mfu']:.1%}" if one["mfu"] else "",
        f"{one['peak_gib']:.1f}" if one["peak_gib"] else "",
        f"{one['first_step_seconds']:.0f} s{', cold' if one['cold'] else ''}",
    ]


def _host_row(name: str, one: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    if "failure" in one:
        return [name, f"failed: {one['failure']}", "", "", ""]
    host = one["host"]
    share = f"{ours['host']['ms'] / host['ms']:.2f}" if "host" in ours else ""
    return [name, f"{host['launches']:,.0f}", f"{host['ms']:,.0f}", share, f"{one['peak_gib']:.1f}"]


def on_null_gpu(case: Mapping[str, Any]) -> bool:
    """There the results are what a step costs the host, and no speed is shown."""
    return any(one.get("host") for one in case["contenders"].values())


def table(results: Mapping[str, Any]) -> str:
    parts = []
    for name, case in results.items():
        ours = next(iter(case["contenders"].values()))
        if on_null_gpu(case):
            header = ["", "Launches a step", "Host CPU ms a step", "Ours / this", "Peak GiB"]
            rows = [_host_row(contender, one, ours) for contender, one in case["contenders"].items()]
        else:
            header = ["", "Weights and Adam", f"{case['unit']}/s", "Ours / this", "MFU", "Peak GiB", "First step"]
            rows = [_row(contender, one, ours) for contender, one in case["contenders"].items()]
        kernels = [f"{key[:40]} {ms:.1f}" for key, ms in ours.get("kernel_ms", {}).items()][:SHOWN_KERNELS]
        parts += [f"### {name}\n", f"{case['what']}. {ours.get('machine', '')}\n", markdown(header, rows)]
        choice = ours.get("kernel_choice")
        if choice:
            is_cpus = choice["key"].startswith("cpu-")
            parts.append(
                f"Our kernels: {cpu_matmuls.summary(choice) if is_cpus else Report.from_json(choice).summary()}\n"
            )
        if kernels:
            parts.append(f"Our milliseconds a step: {'; '.join(kernels)}\n")
    return "\n".join(parts)


def chart(results: Mapping[str, Any], path: Path) -> None:
    heights = [len(case["contenders"]) + 2 for case in results.values()]
    figure = Figure((10, 0.35 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, case) in zip(panels, results.items()):
        if on_null_gpu(case):
            label = "host CPU ms a step"
            values = [one["host"]["ms"] if "host" in one else 0 for one in case["contenders"].values()]
        else:
            label = f"{case['unit']}/s"
            values = [one.get("speed", 0) for one in case["contenders"].values()]
        bars = axes.barh(list(case["contenders"]), values, color=["C0"] + ["0.7"] * (len(values) - 1))
        axes.bar_label(bars, [_figure(value) if value else "failed" for value in values], padding=3)
        axes.set(title=name, xlabel=label)
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
