"""Which kernels a run uses: the device's table, then the start-up race, whose result the run keeps."""

from __future__ import annotations

from dataclasses import replace

import torch

from common.cli.errors import UserError
from common.cluster.hardware import SAMPLE_SHAPES, table_plan
from common.train.job import Job
from common.train.run import Run
from quintet_kernels import Plan
from quintet_kernels.race import cache, referee
from quintet_kernels.race.report import Report
from quintet_kernels.race.trials import describe_failure


def _compile_problem(run: Run, job: Job, plan: Plan) -> str:
    """Why torch.compile is of no use here, or nothing. One small op is tried."""
    if job.shapes and not job.shapes.hidden:
        return "this model has none of the ops that it fuses"
    try:
        plan.ops.swiglu(torch.ones(2, 2, device=run.group.device), torch.float32)
    except Exception as failure:  # a missing compiler, and a torch or a GPU that is too old, each fail in their own way
        return f"torch.compile does not work here ({describe_failure(failure)})"
    return ""


def agreed_plan(run: Run, job: Job) -> Plan:
    """The table's plan, which must be the same on all ranks."""
    options = run.options
    plan = table_plan(run.launch.hardware, options.precision, options.kernels, job.wants_fp8, job.mx)
    problem = _compile_problem(run, job, plan) if plan.compiled else ""
    if problem:
        notice = f"--kernels compile: {problem}. The twins run as they are."
        plan = replace(plan, compiled=False, notices=(*plan.notices, notice))
    plans = run.group.gather(" ".join([f"{plan}.", *plan.notices]))
    for rank, other in enumerate(plans):
        if other != plans[0]:
            raise UserError(
                f"the ranks chose different kernels. Rank 0: {plans[0]} Rank {rank}: {other} "
                "Give all nodes the same GPUs and software, or pass --kernels torch."
            )
    return plan


def raced_plan(run: Run, job: Job, plan: Plan) -> tuple[Plan, str]:
    """The plan with a checked kernel for each op, and the banner's line on that. Rank 0 decides for all."""
    hardware = run.launch.hardware
    timed = run.options.kernels == "auto" and job.shapes is not None
    if not referee.is_needed(plan, hardware, timed):
        return plan, ""
    if run.options.dry_run:
        if timed:
            return plan, "the first start races ours and the vendor's at this model's shapes, in about a minute"
        return plan, "the first start checks each against its twin, without a race"

    report, source = run.group.on_main(lambda: _report(run, job, plan, timed))
    run.race = report.as_json()
    return report.apply(plan), f"{report.summary()} ({source}; see kernels.json)"


def _report(run: Run, job: Job, plan: Plan, timed: bool) -> tuple[Report, str]:
    """The race's report, and where it comes from."""
    hardware = run.launch.hardware
    shapes = job.shapes or SAMPLE_SHAPES
    key = cache.race_key(plan, shapes, hardware, timed)
    saved = run.recorded.get("race")
    if saved and saved["key"] == key:
        earlier = Report.from_json(saved)
        if not earlier.unfinished:
            return earlier, "as saved with the run"
        run.log.info("Some kernels' trials ran out of time or of memory at the last start, so they are tried again.")
        finished = referee.race(plan, shapes, hardware, run.group.device, timed, earlier=earlier)
        return finished, "as saved with the run, but for the trials that were run again"
    if saved:
        run.log.info("The GPU, the software, the micro-batch or the kernels' flags changed: kernels are chosen anew.")

    done = "raced" if timed else "checked"
    report = cache.recall(key)
    if report:
        return report, f"{done} earlier on this kind of GPU"
    run.log.info(f"{'Racing' if timed else 'Checking'} the kernels on {hardware.name}, once for these shapes.")
    report = cache.race_and_remember(key, plan, shapes, hardware, run.group.device, timed)
    return report, f"{done} in {report.seconds:.0f} s"
