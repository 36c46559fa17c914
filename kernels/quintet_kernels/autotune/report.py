"""The autotuner's report, as kernels.json holds it; the plan that follows from it; and the banner's lines on it."""

from __future__ import annotations

import dataclasses
import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from quintet_kernels import choices
from quintet_kernels.attention import ATTENTION_IN_A_GRAPH, reads_lengths_on_device
from quintet_kernels.choices import Kernel
from quintet_kernels.plan import Plan

ROLES = (choices.OUTPUT, choices.INPUT_GRAD, choices.WEIGHT_GRAD)
GROUPS = {"attention": "attention", "row": "row kernels", "add_product": "16-bit weight gradients"}
NEAR_TIE = 0.03  # two timings of one cuBLASLt call have differed by about as much
NAMED_OPS = 3  # in a line about a dropped kernel


@dataclass(frozen=True)
class Candidate:
    """Without an error or a failure it was not tried: nothing was timed, or time ran out."""

    kernel: str
    error: float | None
    ms: float | None
    failure: str
    unfinished: bool = False  # its trial ran out of time or of memory, so a resume tries it again

    @property
    def tried(self) -> bool:
        return self.error is not None or bool(self.failure)

    @property
    def correct(self) -> bool:
        return self.error is not None and not self.failure


def _shown(kernel: str) -> str:
    return "reference" if kernel == str(choices.REFERENCE) else kernel


def choose(candidates: Sequence[Candidate]) -> str:
    """The first correct candidate, which is the default if that is correct, unless another is clearly faster."""
    correct = [candidate for candidate in candidates if candidate.correct]
    if not correct:
        return str(choices.REFERENCE)
    default = correct[0]
    if default.ms is None:
        return default.kernel
    fastest = min(correct, key=lambda candidate: candidate.ms or float("inf"))
    if fastest.ms is not None and fastest.ms < (1 - NEAR_TIE) * default.ms:
        return fastest.kernel
    return default.kernel


@dataclass(frozen=True)
class OpResult:
    kind: str
    tokens: int
    limit: float
    choice: str
    candidates: list[Candidate]


@dataclass(frozen=True)
class Report:
    device: str
    versions: dict[str, str]
    fp8: str | None  # the recipe that runs
    timed: bool
    seconds: float
    repeatable: bool  # no trial crashed, hung or ran out of memory
    notices: list[str]
    ops: dict[str, OpResult]
    key: str = ""  # a digest of all that the choice depends on

    @property
    def unfinished(self) -> bool:
        return any(candidate.unfinished for result in self.ops.values() for candidate in result.candidates)

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Report:
        ops = {}
        for op, result in data["ops"].items():
            candidates = [Candidate(**candidate) for candidate in result["candidates"]]
            ops[op] = OpResult(**{**result, "candidates": candidates})
        return Report(**{**data, "ops": ops})

    def apply(self, plan: Plan) -> Plan:
        """The plan with these choices, and with a notice for each kernel that was dropped."""
        chosen = dict(plan.choices)
        for op, result in self.ops.items():
            chosen[op] = Kernel.parse(result.choice)
            if result.kind in ROLES:  # a weight of another shape gets a kernel that has been checked
                chosen.setdefault(result.kind, chosen[op])
        if choices.ATTENTION in self.ops:
            candidates = self.ops[choices.ATTENTION].candidates
            recordable = [one for one in candidates if reads_lengths_on_device(Kernel.parse(one.kernel))]
            chosen[ATTENTION_IN_A_GRAPH] = Kernel.parse(choose(recordable))
        notices = (*plan.notices, *self.notices, *self._dropped())
        return dataclasses.replace(plan, fp8=self.fp8, choices=chosen, notices=notices)

    def _dropped(self) -> list[str]:
        """A line for each kernel and cause, however many ops it concerns."""
        ops_by_cause: dict[tuple[str, str], list[str]] = {}
        for op, result in self.ops.items():
            for candidate in result.candidates:
                if candidate.failure:
                    ops = ops_by_cause.setdefault((Kernel.parse(candidate.kernel).name, candidate.failure), [])
                    if op not in ops:
                        ops.append(op)
        lines = []
        for (kernel, failure), ops in ops_by_cause.items():
            more = f" and {len(ops) - NAMED_OPS} more" if len(ops) > NAMED_OPS else ""
            running = " or ".join(dict.fromkeys(_shown(self.ops[op].choice) for op in ops))
            lines.append(f"Dropped {kernel} for {', '.join(ops[:NAMED_OPS])}{more}: {failure}. Running {running}.")
        if any(self.ops[op].choice == str(choices.REFERENCE) for ops in ops_by_cause.values() for op in ops):
            lines.append(
                "A reference op is slower than its kernel. Please report the output of "
                "`python -m quintet_kernels.check`. --kernels torch runs the reference ops alone, without this check."
            )
        return lines

    def summary(self) -> str:
        """Such as `attention: cudnn; FP8 matmuls: 9 triton, 3 scaled_mm; row kernels: 9 triton`."""
        groups: dict[str, Counter[str]] = {}
        for result in self.ops.values():
            group = GROUPS.get(result.kind, "FP8 matmuls")
            groups.setdefault(group, Counter())[_shown(Kernel.parse(result.choice).name)] += 1
        parts = []
        for group, counts in groups.items():
            names = [name if counts.total() == 1 else f"{count} {name}" for name, count in counts.most_common()]
            parts.append(f"{group}: {', '.join(names)}")
        candidates = [candidate for result in self.ops.values() for candidate in result.candidates]
        untried = [one for one in candidates if not one.tried]
        if self.timed and untried:
            parts.append(f"no time was left for {len(untried)} of {len(candidates)} candidates")
        return "; ".join(parts)


def versions(plan: Plan) -> dict[str, str]:
    """Of the libraries that the kernels come from."""
    found = {"torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    with suppress(RuntimeError):  # a cuDNN that does not fit this torch loses its trials, which say why
        found["cudnn"] = str(torch.backends.cudnn.version())
    if plan.triton:
        found["triton"] = importlib.import_module("triton").__version__
    return found
