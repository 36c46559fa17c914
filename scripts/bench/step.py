"""Times whole training steps, ours beside the peers on one device, and writes JSON, a table and a chart.

Each contender runs in a process of its own. A case or `--only` is a part: parts add up in one output folder.
"""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import log
from common.config import Parser, build, option
from common.errors import UserError, nearest, run_command
from common.files import write_json, write_text
from common.text import read_json_object
from scripts.bench.case import Case
from scripts.bench.report import chart, table


@dataclass(frozen=True)
class Settings:
    """Flags."""

    only: tuple[str, ...] = option((), "Run only the peers whose names hold one of these, beside ours.")
    tiny: bool = option(False, "Sizes for a CPU. They prove that everything runs, and say nothing of a GPU.")
    warmup: int = option(2, "Steps before the timing, the first included.", least=1)
    steps: int = option(5, "Timed steps, at least.", least=1)
    seconds: float = option(3.0, "Timed seconds, at least.", least=0)
    cold: bool = option(False, "Start each contender with empty Triton and Inductor caches.")
    output: Path = option(Path("bench_out"), "The folder for step.json, step.md and step.png.")


def all_cases(tiny: bool) -> dict[str, tuple[str, Case]]:
    """Each case by name, with its module."""
    names = [one.name for one in pkgutil.iter_modules([str(Path(__file__).parent)]) if one.name.endswith("_case")]
    modules = [importlib.import_module(f"scripts.bench.{name}") for name in names]
    return {name: (module.__name__, case) for module in modules for name, case in module.cases(tiny).items()}


def measure(module: str, case: str, contender: str, s: Settings) -> dict[str, Any]:
    """A contender's figures, or why it has none: running out of memory is a result too."""
    with tempfile.TemporaryDirectory() as folder:
        order = {"module": module, "case": case, "contender": contender, "folder": folder}
        order |= {key: getattr(s, key) for key in ("tiny", "warmup", "steps", "seconds")}
        caches = {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR") if s.cold}
        command = [sys.executable, "-m", "scripts.bench.worker", json.dumps(order)]
        done = subprocess.run(command, env={**os.environ, **caches}, capture_output=True, text=True, errors="replace")
        if (result := Path(folder, "result.json")).exists():
            return {**read_json_object(result), "cold": s.cold}
    return {"failure": (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:200]}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("scripts.bench.step", __doc__, Settings)
    parser.usage = "%(prog)s [CASE...] [flags]"
    parser.add_argument("cases", nargs="*", metavar="CASE", help="Such as korean_llm (default: all).")
    flags = parser.read(argv)
    s = build(Settings, flags)
    cases, path, failed = all_cases(s.tiny), s.output / "step.json", False
    for name in flags.cases:
        if name not in cases:
            raise UserError(f"there is no case {name}.{nearest(name, cases)}")
    results = read_json_object(path) if path.exists() else {}
    for name in flags.cases or cases:
        module, case = cases[name]
        ours, *peers = case.contenders
        figures = {}
        for contender in [ours, *(peer for peer in peers if not s.only or any(part in peer for part in s.only))]:
            log.note(f"{name}: {contender}")
            figures[contender] = {**measure(module, name, contender, s), "state": case.contenders[contender].state}
        failed |= "failure" in figures[ours]
        # A part has its own table, so that a ratio never compares two runs.
        results[" ".join([name, *s.only])] = {"what": case.what, "unit": case.unit, "contenders": figures}
        write_json(path, results)
    write_text(s.output / "step.md", table(results))
    chart(results, s.output / "step.png")
    log.say(table(results))
    return int(failed)


if __name__ == "__main__":
    run_command(main)
