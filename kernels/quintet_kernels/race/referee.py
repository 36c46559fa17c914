"""The order of trials, the time limit, and each op's choice."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Optional

import torch

from quintet_kernels import check
from quintet_kernels.choices import TRITON, TWIN, Kernel
from quintet_kernels.plan import Hardware, Plan
from quintet_kernels.race.entries import Entry, entries
from quintet_kernels.race.process import CannotStart, TrialProcess
from quintet_kernels.race.report import Candidate, OpResult, Report, versions
from quintet_kernels.race.trials import Outcome, Trial, run_trial
from quintet_kernels.shapes import Shapes

SECONDS = 58.0  # the promise is 60, and ending the trials' process takes a moment
HANG_SECONDS = 300.0  # a trial that an op cannot do without may pass the limit, but not this
NEAR_TIE = 0.03  # two timings of one cuBLASLt call have differed by about as much
RECIPES = {"mx": "MXFP8", "rows": "FP8 with a scale a row", None: "16 bits"}

# A trial's outcome, or None if it did not come within the given seconds.
Runner = Callable[[Trial, float], Optional[Outcome]]


def is_needed(plan: Plan, hardware: Hardware, timed: bool) -> bool:
    """Whether the plan has kernels to race or, on an architecture that is not proven, to check."""
    has_kernels = plan.triton or plan.vendor or bool(plan.choices)
    return hardware.kind == "cuda" and has_kernels and (timed or hardware.arch not in check.PROVEN)


def choose(candidates: Sequence[Candidate]) -> str:
    """The first sound candidate, which is the table's default if that is sound, unless another is clearly faster."""
    sound = [candidate for candidate in candidates if candidate.sound]
    if not sound:
        return str(TWIN)
    default = sound[0]
    if default.ms is None:
        return default.kernel
    fastest = min(sound, key=lambda candidate: candidate.ms or float("inf"))
    if fastest.ms is not None and fastest.ms < (1 - NEAR_TIE) * default.ms:
        return fastest.kernel
    return default.kernel


class _Heat:
    """The trials of one recipe."""

    def __init__(self, plan: Plan, shapes: Shapes, device: torch.device, timed: bool, runner: Runner) -> None:
        self.plan = plan
        self.shapes = shapes
        self.device = device
        self.timed = timed
        self.runner = runner
        self.outcomes: dict[tuple[str, Kernel], Outcome] = {}
        self.crashes: dict[tuple[str, Kernel], str] = {}  # where a kernel crashed, by the kind of op

    def run(self, ops: Sequence[Entry], deadline: float) -> None:
        # Every op needs one sound kernel, however long that takes. In a race the vendor's go first: they compile
        # nothing, and whatever the limit then cuts off, no op is left slower than they are.
        for entry in ops:
            order = sorted(entry.candidates, key=lambda kernel: self.timed and kernel.name == TRITON.name)
            for kernel in order:
                if self._attempt(entry, kernel, None):
                    break
        if not self.timed:
            return
        # Then the others while there is time: all but our rival tiles, then each op's first rival, and so on.
        waiting = [(entry, kernel) for entry in ops for kernel in entry.candidates]
        for entry, kernel in sorted(waiting, key=lambda pair: _rival_number(*pair)):
            if (entry.op, kernel) not in self.outcomes and time.monotonic() < deadline:
                self._attempt(entry, kernel, deadline)

    def _attempt(self, entry: Entry, kernel: Kernel, deadline: float | None) -> bool:
        """Returns whether the kernel is sound."""
        family = "product" if entry.is_fp8_product else entry.op
        if (family, kernel) in self.crashes:
            self.outcomes[entry.op, kernel] = Outcome(failure=self.crashes[family, kernel], transient=True)
            return False
        seconds = HANG_SECONDS if deadline is None else deadline - time.monotonic()
        outcome = self.runner(Trial(self.plan, self.shapes, entry, kernel, self.device, self.timed), seconds)
        if outcome is None and deadline is not None:
            return False
        if outcome is None:
            outcome = Outcome(failure=f"it did not end within {HANG_SECONDS:g} s", crashed=True, transient=True)
        if outcome.crashed:
            self.crashes[family, kernel] = outcome.failure
        self.outcomes[entry.op, kernel] = outcome
        return not outcome.failure

    def is_repeatable(self, ops: Sequence[Entry]) -> bool:
        """Whether another start would find the same. One with the binaries of this one gets further in its time."""
        if any(outcome.transient for outcome in self.outcomes.values()):
            return False
        for entry in ops:
            for kernel in entry.candidates:
                if self.timed and _rival_number(entry, kernel) == 0 and (entry.op, kernel) not in self.outcomes:
                    return False
        return True

    def result(self, entry: Entry) -> OpResult:
        candidates = []
        for kernel in entry.candidates:
            outcome = self.outcomes.get((entry.op, kernel), Outcome())
            candidates.append(Candidate(str(kernel), outcome.error, outcome.milliseconds, outcome.failure))
        return OpResult(entry.kind, entry.tokens, entry.limit, choose(candidates), candidates)


def _rival_number(entry: Entry, kernel: Kernel) -> int:
    """0 for a vendor's kernel and for ours with the table's tile, and from 1 for our other tiles."""
    return [other for other in entry.candidates if other.name == kernel.name].index(kernel)


def race(
    plan: Plan, shapes: Shapes, hardware: Hardware, device: torch.device, timed: bool, runner: Runner | None = None
) -> Report:
    """Chooses a kernel for each op. If it is not `timed`, each op gets its default, unless that proves wrong."""
    if runner is None:
        with closing(TrialProcess()) as process:
            return race(plan, shapes, hardware, device, timed, process.run)
    begun = time.monotonic()
    notices = []
    repeatable = True
    while True:
        ops = entries(plan, shapes, hardware.arch, device)
        heat = _Heat(plan, shapes, device, timed, runner)
        try:
            heat.run(ops, begun + SECONDS)
        except CannotStart as cause:
            notices.append(f"The kernels are tried in the trainer's own process, as a second one failed: {cause}")
            runner = run_here
            continue
        results = {entry.op: heat.result(entry) for entry in ops}
        if not heat.is_repeatable(ops):
            repeatable = False

        # A row kernel's twin costs a little. An FP8 product's would be far slower than the next recipe.
        stuck = [entry.op for entry in ops if entry.is_fp8_product and results[entry.op].choice == str(TWIN)]
        if not stuck:
            break
        simpler = "rows" if plan.fp8 == "mx" else None
        causes = "; ".join(f"{one.kernel}: {one.failure}" for one in results[stuck[0]].candidates)
        notices.append(f"No kernel is sound for {stuck[0]} in {RECIPES[plan.fp8]}: {RECIPES[simpler]} runs. {causes}")
        plan = replace(plan, fp8=simpler)

    return Report(
        device=hardware.name,
        versions=versions(plan),
        fp8=plan.fp8,
        timed=timed,
        seconds=round(time.monotonic() - begun, 1),
        repeatable=repeatable,
        notices=notices,
        ops=results,
    )


def run_here(trial: Trial, seconds: float) -> Outcome:
    """A `Runner` without a process of its own, and so without a time limit."""
    return run_trial(trial)
