"""The order of trials, and their time limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Optional

import torch

from quintet_kernels.autotune.candidates import Entry, entries
from quintet_kernels.autotune.process import CannotStart, TrialProcess
from quintet_kernels.autotune.report import Candidate, OpResult, Report, choose, versions
from quintet_kernels.autotune.trials import Outcome, Trial, run_trial
from quintet_kernels.choices import REFERENCE, Kernel
from quintet_kernels.plan import Hardware, Plan
from quintet_kernels.shapes import Shapes

SECONDS = 58.0  # other tiles get what is left of a minute; ending the trials' process takes a moment
HANG_SECONDS = 300.0  # any other trial may pass that limit, but not this
RECIPES = {"mx": "MXFP8", "rows": "FP8 with a scale a row", None: "16 bits"}

# A trial's outcome, or None if it did not come within the given seconds.
Runner = Callable[[Trial, float], Optional[Outcome]]


def is_needed(plan: Plan, hardware: Hardware) -> bool:
    """Whether the plan has kernels to check."""
    return hardware.kind == "cuda" and (plan.triton or plan.vendor or bool(plan.choices))


class _Trials:
    """The trials of one recipe."""

    def __init__(self, plan: Plan, shapes: Shapes, device: torch.device, timed: bool, runner: Runner) -> None:
        self.plan = plan
        self.shapes = shapes
        self.device = device
        self.timed = timed
        self.runner = runner
        self.outcomes: dict[tuple[str, Kernel], Outcome] = {}
        self.crashes: dict[tuple[str, Kernel], Outcome] = {}  # where a kernel crashed, by the kind of op

    def keep(self, ops: Sequence[Entry], earlier: Report) -> None:
        """Takes over what an earlier start found, so that only its unfinished trials run again."""
        for entry in ops:
            for kernel, one in zip(entry.candidates, earlier.ops[entry.op].candidates):
                if one.tried and not one.unfinished:
                    self.outcomes[entry.op, kernel] = Outcome(one.error, one.ms, one.failure)

    def run(self, ops: Sequence[Entry], deadline: float) -> None:
        # A run keeps its choice for life, so the clock never decides between the vendor's kernels and ours. Each of
        # them is tried, however long that takes. Where nothing is timed, an op's first correct kernel is enough.
        for entry in ops:
            for kernel in sorted(entry.candidates, key=lambda kernel: _tile_number(entry, kernel)):
                if (entry.op, kernel) in self.outcomes:
                    continue
                is_timed = self.timed and _tile_number(entry, kernel) == 0
                if is_timed or not self._has_correct_kernel(entry):
                    self._attempt(entry, kernel, None)
        if not self.timed:
            return
        # Then our other tiles while there is time: each op's first other tile, then its second, and so on.
        waiting = [(entry, kernel) for entry in ops for kernel in entry.candidates]
        for entry, kernel in sorted(waiting, key=lambda pair: _tile_number(*pair)):
            if (entry.op, kernel) not in self.outcomes and time.monotonic() < deadline:
                self._attempt(entry, kernel, deadline)

    def _has_correct_kernel(self, entry: Entry) -> bool:
        return any(op == entry.op and not outcome.failure for (op, _), outcome in self.outcomes.items())

    def _attempt(self, entry: Entry, kernel: Kernel, deadline: float | None) -> None:
        family = "matmul" if entry.is_fp8_matmul else entry.op
        if (family, kernel) in self.crashes:
            self.outcomes[entry.op, kernel] = self.crashes[family, kernel]
            return
        seconds = HANG_SECONDS if deadline is None else deadline - time.monotonic()
        outcome = self.runner(Trial(self.plan, self.shapes, entry, kernel, self.device, self.timed), seconds)
        if outcome is None and deadline is not None:
            return
        if outcome is None:
            failure = f"it did not end within {HANG_SECONDS:g} s"
            outcome = Outcome(failure=failure, crashed=True, transient=True, unfinished=True)
        if outcome.crashed:
            self.crashes[family, kernel] = outcome
        self.outcomes[entry.op, kernel] = outcome

    def result(self, entry: Entry) -> OpResult:
        candidates = []
        for kernel in entry.candidates:
            outcome = self.outcomes.get((entry.op, kernel), Outcome())
            candidate = Candidate(str(kernel), outcome.error, outcome.milliseconds, outcome.failure, outcome.unfinished)
            candidates.append(candidate)
        return OpResult(entry.kind, entry.tokens, entry.limit, choose(candidates), candidates)


def _tile_number(entry: Entry, kernel: Kernel) -> int:
    """0 for a vendor's kernel and for ours with the table's tile, and from 1 for our other tiles."""
    return [other for other in entry.candidates if other.name == kernel.name].index(kernel)


def autotune(
    plan: Plan,
    shapes: Shapes,
    hardware: Hardware,
    device: torch.device,
    timed: bool,
    runner: Runner | None = None,
    earlier: Report | None = None,
) -> Report:
    """Chooses a kernel for each op. If it is not `timed`, each op gets its default, unless that proves wrong.

    Given the `earlier` report of the same run, only its unfinished trials run. If they fail again, no choice changes.
    """
    if runner is None:
        with closing(TrialProcess()) as process:
            return autotune(plan, shapes, hardware, device, timed, process.run, earlier)
    begun = time.monotonic()
    deadline = begun + SECONDS
    notices = []
    if earlier:
        plan = replace(plan, fp8=earlier.fp8)
        deadline = begun
        notices += earlier.notices
    repeatable = True
    while True:
        ops = entries(plan, shapes, hardware.arch, device)
        trials = _Trials(plan, shapes, device, timed, runner)
        if earlier:
            trials.keep(ops, earlier)
        try:
            trials.run(ops, deadline)
        except CannotStart as cause:
            notices.append(f"The kernels are tried in the trainer's own process, as a second one failed: {cause}")
            runner = run_here
            continue
        results = {entry.op: trials.result(entry) for entry in ops}
        if earlier or any(outcome.transient for outcome in trials.outcomes.values()):
            repeatable = False

        # A row kernel's reference costs a little. An FP8 matmul's would be far slower than the next recipe.
        stuck = [entry.op for entry in ops if entry.is_fp8_matmul and results[entry.op].choice == str(REFERENCE)]
        if not stuck:
            break
        simpler = "rows" if plan.fp8 == "mx" else None
        causes = "; ".join(f"{one.kernel}: {one.failure}" for one in results[stuck[0]].candidates)
        notices.append(f"No kernel is correct for {stuck[0]} in {RECIPES[plan.fp8]}: {RECIPES[simpler]} runs. {causes}")
        plan = replace(plan, fp8=simpler)

    return Report(
        device=hardware.name,
        versions=versions(plan),
        fp8=plan.fp8,
        timed=timed,
        seconds=round(time.monotonic() - begun, 1),
        repeatable=repeatable,
        notices=list(dict.fromkeys(notices)),
        ops=results,
        key=earlier.key if earlier else "",
    )


def run_here(trial: Trial, seconds: float) -> Outcome:
    """A `Runner` without a process of its own, and so without a time limit."""
    return run_trial(trial)
