"""Checks and times Quintet on this GPU, and writes report.md as it goes. A part that fails does not stop the rest."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError, nearest, run_command
from common.cli.flags import Parser, build, option
from common.cluster.hardware import inference_device
from common.io.files import atomic, write_json, write_text
from common.io.text import read_json_object
from quintet_kernels import Hardware
from scripts.bench.report import markdown
from scripts.bench.worker import machine
from scripts.prove.parts import PARTS, ROOT, Part
from scripts.prove.workshop import PARTS_FOLDER, Failed, OutOfTime, Skipped, Workshop

DEFAULT_TEXTS = (ROOT.parent / "shared/data/korean/train.jsonl.xz", ROOT / "scripts/demos/korean_llm.txt")
LEAST_SECONDS = 20  # no part is started with less
CLOSING_SECONDS = 10  # for killing a part, deleting its checkpoints and writing the report
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
ARCHIVE = "proof.tar.gz"
ARCHIVED = ("report.md", "results.json", "log.txt", PARTS_FOLDER)
CUT_SHORT = "out of time"
NULL_GPU = "nullgpu" in sys.modules


@dataclass(frozen=True)
class Settings:
    """Flags."""

    text: tuple[Path, ...] = option((), "Korean text, as for korean_llm.prepare (default: see docs/benchmarks.md).")
    wheels: Path | None = option(None, "A folder with the wheels of requirements.txt, to install for this run alone.")
    minutes: float = option(9.0, "The time limit.", least=0.5)
    tiny: bool = option(False, "Small sizes. They prove that the parts run, and say nothing of speed.")


def install_wheels(wheels: Path, target: Path) -> None:
    """Installs requirements.txt without a network. This process and the parts then import from `target` first."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    command += [f"--find-links={wheels}", f"--target={target}", f"--requirement={REQUIREMENTS}"]
    pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
        raise UserError(f"--wheels {wheels}: pip cannot install {REQUIREMENTS} for {python}.\n{pip.stderr.strip()}")
    sys.path.insert(0, str(target))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))


def run_part(part: Part, shop: Workshop) -> tuple[str, str]:
    """The part's result in a word, and what it found."""
    shutil.rmtree(shop.folder, ignore_errors=True)  # an earlier try's figures must not pass for this one's
    try:
        finding = part.run(shop)
    except Skipped as reason:
        return "skipped", str(reason)
    except OutOfTime:
        return CUT_SHORT, ""
    except Failed as failure:
        return "FAILED", str(failure)
    except Exception as error:  # such as a result file that a broken command left unreadable
        return "FAILED", f"{type(error).__name__}: {error}"
    if NULL_GPU:
        return "ran", finding.text
    return "ok" if finding.ok else "FAILED", "; ".join(filter(None, [finding.text, finding.measured]))


def report(results: dict[str, Any], output: Path) -> str:
    """The parts' own tables, and last the one of all parts."""
    sections = ["# Quintet on this GPU\n"]
    if NULL_GPU:
        sections.append(
            "**This is the null GPU, which computes nothing: it shows that the parts run, and no speed.**\n"
        )
    else:
        sections += [path.read_text(encoding="utf-8") for path in sorted(output.glob(f"{PARTS_FOLDER}/*/*.md"))]
    sections.append(f"### Summary\n\n{results['machine']}. Text: {results['text']}.\n")
    rows = []
    for name, part in PARTS.items():
        done = results["parts"].get(name, {"result": "not run", "text": "", "seconds": ""})
        rows.append([name, part.what, done["result"], done["text"], str(done["seconds"])])
    return "\n".join([*sections, markdown(["Part", "What", "Result", "Found", "Seconds"], rows)])


def write_results(results: dict[str, Any], output: Path) -> None:
    """Writes the report, and packs it with all other results into one archive."""
    write_json(output / "results.json", results)
    write_text(output / "report.md", report(results, output))
    with atomic(output / ARCHIVE) as temporary, tarfile.open(temporary, "w:gz") as archive:
        for name in ARCHIVED:
            if (output / name).exists():
                archive.add(output / name, f"proof/{name}")


def earlier_results(path: Path, settings: Settings, text: Sequence[Path]) -> dict[str, Any]:
    """What an earlier call left in the folder. Parts of two machines or texts must not meet in one table."""
    device = inference_device(None)
    if device.type != "cuda" and not settings.tiny:
        raise UserError("there is no GPU to prove. --tiny runs the parts on a CPU.")
    described = {
        "machine": machine(device) + ("; tiny sizes" if settings.tiny else ""),
        "text": ", ".join(one.name for one in text),
    }
    results = read_json_object(path) if path.exists() else {**described, "parts": {}}
    for key, value in described.items():
        if results.get(key) != value:
            raise UserError(f"{path} is of another {key} ({results.get(key)}). Choose another folder.")
    return results


def is_open(name: str, results: dict[str, Any]) -> bool:
    """Whether a part has yet to run to its end."""
    return name not in results["parts"] or results["parts"][name]["result"] == CUT_SHORT


def run_parts(shop: Workshop, named: Sequence[str], results: dict[str, Any], end: float) -> None:
    """Runs the `named` parts, or else the open ones, until the time `end`."""
    parts = results["parts"]
    for name in named or [name for name in PARTS if is_open(name, results)]:
        started = time.monotonic()
        if end - started < LEAST_SECONDS:
            break
        shop.part = name
        # A part that was asked for by name, or that its share did not suffice for, may take all that is left.
        shop.deadline = end if named or name in parts else min(end, started + PARTS[name].seconds)
        log.note(f"{name}: {PARTS[name].what}")
        result, found = CUT_SHORT, "interrupted"
        try:
            result, found = run_part(PARTS[name], shop)
        finally:  # a signal leaves the archive too
            parts[name] = {"result": result, "text": found, "seconds": round(time.monotonic() - started)}
            write_results(results, shop.output)
        log.note(f"{name}: {result}. {found}")


def main(argv: Sequence[str] | None = None) -> int:
    begun = time.monotonic()
    parser = Parser("scripts.prove", __doc__, Settings)
    parser.usage = "bash scripts/prove_gpu.sh OUT [PART...] [flags]"
    parser.add_argument("words", nargs="*", metavar="OUT PART", help=f"The parts are {', '.join(PARTS)}.")
    flags = parser.read(argv)
    settings = build(Settings, flags)
    if not flags.words:
        raise UserError("give the folder for the results: bash scripts/prove_gpu.sh OUT")
    output = Path(flags.words[0])
    named = flags.words[1:]
    for name in named:
        if name not in PARTS:
            raise UserError(f"there is no part {name}.{nearest(name, PARTS)}")
    text = settings.text or [next(path for path in DEFAULT_TEXTS if path.exists())]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is killed too

    with tempfile.TemporaryDirectory() as scratch:
        if settings.wheels:
            install_wheels(settings.wheels, Path(scratch, "packages"))
        results = earlier_results(output / "results.json", settings, text)
        write_results(results, output)
        shop = Workshop(output, Path(scratch), text, settings.tiny, Hardware.of(inference_device(None)))
        run_parts(shop, named, results, end=begun + 60 * settings.minutes - CLOSING_SECONDS)

    if any(is_open(name, results) for name in named or PARTS):
        log.note("Some parts found no time. Run the same command again to go on with them.")
    log.note(f"All results are in {output / ARCHIVE}.")
    log.say(report(results, output))
    return 1 if any(part["result"] == "FAILED" for part in results["parts"].values()) else 0


if __name__ == "__main__":
    run_command(main)
