"""The autotuner's cache. Reports lie beside Triton's binaries, so a GPU is tuned once for its versions and shapes."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from quintet_kernels.autotune import tuner
from quintet_kernels.autotune.report import Report, versions
from quintet_kernels.plan import Hardware, Plan
from quintet_kernels.shapes import Shapes

PACKAGE = Path(__file__).resolve().parent.parent


def cache_key(plan: Plan, shapes: Shapes, hardware: Hardware, timed: bool) -> str:
    """A digest of all that a choice depends on, this package's source included."""
    described = (hardware.name, hardware.arch, versions(plan), replace(plan, notices=()), shapes, timed)
    digest = hashlib.sha256(repr(described).encode())
    for path in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.json")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


def cache_file(key: str) -> Path:
    folder = os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton/cache")
    return Path(folder, "quintet-races", f"{key}.json")


def recall(key: str) -> Report | None:
    """A file that is missing or cut short only costs another autotuning."""
    try:
        return Report.from_json(json.loads(cache_file(key).read_bytes()))
    except (OSError, ValueError):
        return None


def remember(report: Report) -> None:
    """So does a cache that cannot be written. A report that the next start may better is not kept."""
    if not report.repeatable:
        return
    path = cache_file(report.key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report.as_json(), indent=1), encoding="utf-8")


def tune_and_remember(
    key: str, plan: Plan, shapes: Shapes, hardware: Hardware, device: torch.device, timed: bool
) -> Report:
    """Runs the autotuner, where `recall` had no report, and keeps its report under `key`."""
    report = replace(tuner.autotune(plan, shapes, hardware, device, timed), key=key)
    remember(report)
    return report
