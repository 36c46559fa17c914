"""Times whole training steps, ours beside the peers on one device, and writes JSON, a table and a chart.

Each contender runs in a process of its own. A case or `--only` is a part: parts add up in one output folder.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError, nearest, run_command
from common.cli.flags import Parser, build, option
from common.io.files import write_json, write_text
from common.io.text import read_json_object
from scripts.bench.case import Case, cases_of
from scripts.bench.report import chart, table
from scripts.bench.turns import Worker, take_turns


@dataclass(frozen=True)
class Settings:
    """Flags."""

    only: tuple[str, ...] = option((), "Run only the peers whose names hold one of these, beside ours.")
    peers: tuple[str, ...] = option((), "Run only the peers of exactly these names, in this order.")
    tokens: Path | None = option(None, "A token file for the Korean cases (default: random ids).")
    tiny: bool = option(False, "Sizes for a CPU. They prove that everything runs, and say nothing of a GPU.")
    cpu: bool = option(False, "The cases that time the path without Triton, on the CPU. The contenders take turns.")
    warmup: int = option(2, "Steps before the timing, the first included.", least=1)
    steps: int = option(5, "Timed steps, at least.", least=1)
    seconds: float = option(3.0, "Timed seconds, at least.", least=0)
    cold: bool = option(False, "Start each contender with empty Triton and Inductor caches.")
    output: Path = option(Path("bench_out"), "The folder for step.json, step.md and step.png.")


def _case_files() -> list[str]:
    """The NAME of each `NAME_case.py`."""
    modules = [one.name for one in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [name.removesuffix("_case") for name in modules if name.endswith("_case")]


def _cases_in(file: str, tiny: bool, cpu: bool) -> dict[str, tuple[str, Case]]:
    module = importlib.import_module(f"scripts.bench.{file}_case")
    return {name: (module.__name__, case) for name, case in cases_of(module, tiny, cpu).items()}


def all_cases(tiny: bool, cpu: bool = False) -> dict[str, tuple[str, Case]]:
    """Each case by name, with its module."""
    return {name: found for file in _case_files() for name, found in _cases_in(file, tiny, cpu).items()}


def find_case(name: str, tiny: bool, cpu: bool = False) -> tuple[str, Case]:
    """A case with its module. Only that is imported, so the machine may lack what the other trainers need."""
    files = [file for file in _case_files() if name.startswith(file)]
    cases = _cases_in(max(files, key=len), tiny, cpu) if files else {}
    if name not in cases:
        raise UserError(f"there is no case {name}.{nearest(name, cases or _case_files())}")
    return cases[name]


def _start(module: str, case: str, contender: str, s: Settings, folder: str) -> Worker:
    log.note(f"{case}: {contender}")
    if s.tokens:
        Path(folder, "train.bin").symlink_to(s.tokens.resolve(strict=True))
    order = {"module": module, "case": case, "contender": contender, "folder": folder}
    order |= {key: getattr(s, key) for key in ("tiny", "cpu", "warmup")}
    env = dict(os.environ)
    if s.cpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    if s.cold:
        env |= {name: f"{folder}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    return Worker(order, env)


def measure(module: str, case: str, contenders: Sequence[str], s: Settings) -> dict[str, dict[str, Any]]:
    """The results of contenders that are in memory together."""
    with ExitStack() as folders:
        workers = {
            name: _start(module, case, name, s, folders.enter_context(tempfile.TemporaryDirectory()))
            for name in contenders
        }
        take_turns(list(workers.values()), s.steps, s.seconds)
        return {name: {**worker.result(), "cold": s.cold} for name, worker in workers.items()}


def chosen_contenders(case: Case, settings: Settings) -> list[str]:
    """Ours, then the peers that the flags leave."""
    ours, *peers = case.contenders
    for name in settings.peers:
        if name not in peers:
            raise UserError(f"--peers: the case has no peer {name!r}.{nearest(name, peers)}")
    peers = list(settings.peers) or peers
    if settings.only:
        peers = [peer for peer in peers if any(part in peer for part in settings.only)]
    return [ours, *peers]


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("scripts.bench.step", __doc__, Settings)
    parser.usage = "%(prog)s [CASE...] [flags]"
    parser.add_argument("cases", nargs="*", metavar="CASE", help="Such as korean_llm (default: all).")
    flags = parser.read(argv)
    settings = build(Settings, flags)
    named = {name: find_case(name, settings.tiny, settings.cpu) for name in flags.cases}
    cases = named or all_cases(settings.tiny, settings.cpu)
    path = settings.output / "step.json"
    results = read_json_object(path) if path.exists() else {}
    status = 0
    for name, (module, case) in cases.items():
        contenders = chosen_contenders(case, settings)
        measured: dict[str, Any] = {}
        # A part has its own table, so that a ratio never compares two runs.
        results[" ".join([name, *settings.only])] = {"what": case.what, "unit": case.unit, "contenders": measured}
        has_room_for_all = settings.cpu or "nullgpu" in sys.modules  # a real GPU has room for one at a time
        for together in [contenders] if has_room_for_all else [[contender] for contender in contenders]:
            for contender, result in measure(module, name, together, settings).items():
                measured[contender] = {**result, "state": case.contenders[contender].state}
            write_json(path, results)
            write_text(settings.output / "step.md", table(results))
        if "failure" in measured[contenders[0]]:
            status = 1
    chart(results, settings.output / "step.png")
    log.say(table(results))
    return status


if __name__ == "__main__":
    run_command(main)
