"""Autotuning at start-up: which kernels a run uses, and whether it replays CUDA graphs. The run keeps both choices.

Each candidate must give the reference's result on this GPU, and then the fastest one runs.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cluster.hardware import SAMPLE_SHAPES, table_plan
from common.data import sampler
from common.data.sampler import Batch
from common.train import memory, sharding
from common.train.engine import Engine
from common.train.job import Job, ModelSpec
from common.train.loop import accumulate_gradients
from common.train.memory import EngineChoice
from common.train.run import Run
from quintet_kernels import Plan, Shapes, accumulate_in_place, cached_weights
from quintet_kernels.autotune import cache, cpu_matmuls, tuner
from quintet_kernels.autotune.candidates import LIMIT
from quintet_kernels.autotune.report import NEAR_TIE, Report
from quintet_kernels.autotune.trials import SAMPLES, describe_failure
from quintet_kernels.graphs import Graphs, using
from quintet_kernels.old_torch import torch_release

MAX_MICRO_BATCHES = 4  # of a timed step
WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second, and graphs are then recorded again
# Matmuls of another size sum in another order. Through a whole model, bf16's rounding alone moves gradients by 0.02.
PADDING_LIMIT = 0.1
SMALLEST_SHARE = 1e-3  # of the whole gradient's norm. A parameter's smaller gradient is mostly rounding


@dataclass(frozen=True)
class GraphChoice:
    """Whether CUDA graphs run. The run keeps it, because padding changes dropout's masks and the last bits of sums."""

    used: bool
    reason: str


def choose_kernels(run: Run, spec: ModelSpec) -> tuple[Plan, str]:
    """The plan with a checked kernel for each op, and the banner's line on that. Rank 0 decides for all."""
    plan = _default_plan(run, spec)
    timed = run.options.kernels == "auto" and spec.shapes is not None
    if timed and spec.shapes and run.launch.hardware.kind == "cpu" and cpu_matmuls.is_needed(plan, spec.shapes):
        return _choose_cpu_matmuls(run, spec.shapes, plan)
    if not tuner.is_needed(plan, run.launch.hardware):
        return plan, ""
    if run.options.dry_run:
        if timed:
            return plan, "the first start times ours and the vendor's at this model's shapes, in about a minute"
        return plan, "the first start checks each against its reference, without timing it"

    report, source = run.group.on_main(lambda: _kernel_report(run, spec, plan, timed))
    run.kernel_choice = report.as_json()
    return report.apply(plan), f"{report.summary()} ({source}; see kernels.json)"


def _choose_cpu_matmuls(run: Run, shapes: Shapes, plan: Plan) -> tuple[Plan, str]:
    if run.options.dry_run:
        return plan, "the first start times torch's two matmul libraries at this model's shapes, in two seconds"
    saved = run.resumed.saved("race")
    if run.resumed.state and not saved:
        return plan, ""  # it began on the default library, whose last bits differ from oneDNN's

    def choose() -> dict[str, Any]:
        is_same_machine = saved and saved["key"] == cpu_matmuls.cache_key(shapes)
        return saved if is_same_machine else cpu_matmuls.recall_or_autotune(shapes)

    report = run.kernel_choice = run.group.on_main(choose)
    return cpu_matmuls.apply(report, plan), cpu_matmuls.summary(report)


def _default_plan(run: Run, spec: ModelSpec) -> Plan:
    """The device's defaults, which must be the same on all ranks."""
    options = run.options
    plan = table_plan(run.launch.hardware, options.precision, options.kernels, spec.wants_fp8, spec.wants_mxfp8)
    if plan.compiled:
        plan = _without_broken_compile(run, plan)
    plans = run.group.gather(" ".join([f"{plan}.", *plan.notices]))
    for rank, other in enumerate(plans):
        if other != plans[0]:
            raise UserError(
                f"the ranks chose different kernels. Rank 0: {plans[0]} Rank {rank}: {other} "
                "Give all nodes the same GPUs and software, or pass --kernels torch."
            )
    return plan


def _without_broken_compile(run: Run, plan: Plan) -> Plan:
    """Compiles one small op. If that fails, the plain model runs as it is."""
    try:
        torch.compile(torch.sin)(torch.ones(2, device=run.group.device))
    except Exception as failure:  # a missing compiler, and a torch or a GPU that is too old, each fail in their own way
        notice = f"torch.compile does not work here ({describe_failure(failure)}), so --kernels plain runs."
        return replace(plan, compiled=False, notices=(*plan.notices, notice))
    return plan


def _kernel_report(run: Run, spec: ModelSpec, plan: Plan, timed: bool) -> tuple[Report, str]:
    """The autotuner's report, and where it comes from."""
    hardware = run.launch.hardware
    shapes = spec.shapes or SAMPLE_SHAPES
    key = cache.cache_key(plan, shapes, hardware, timed)
    saved = run.resumed.saved("race")
    if saved and saved["key"] == key:
        earlier = Report.from_json(saved)
        if not earlier.unfinished:
            return earlier, "as saved with the run"
        run.log.info("Some kernels' trials ran out of time or of memory at the last start, so they are tried again.")
        finished = tuner.autotune(plan, shapes, hardware, run.group.device, timed, earlier=earlier)
        return finished, "as saved with the run, but for the trials that were run again"
    if saved:
        run.log.info("The GPU, the software, the micro-batch or the kernels' flags changed: kernels are chosen anew.")

    done = "autotuned" if timed else "checked"
    report = cache.recall(key)
    if report:
        return report, f"{done} earlier on this kind of GPU"
    run.log.info(f"{'Autotuning' if timed else 'Checking'} the kernels on {hardware.name}, once for these shapes.")
    report = cache.tune_and_remember(key, plan, shapes, hardware, run.group.device, timed)
    return report, f"{done} in {report.seconds:.0f} s"


def platform_obstacle(run: Run) -> str:
    if run.launch.hardware.kind != "cuda":
        return "they need an NVIDIA GPU"
    if torch_release() < (2, 7):
        return "they need torch 2.7 or later"
    return ""


def _graph_obstacle(run: Run, spec: ModelSpec, plan: Plan, choice: EngineChoice) -> str:
    """Why CUDA graphs cannot be tried, or nothing."""
    usable = memory.usable_memory(run)
    if not spec.cuda_graphs:
        return "this trainer has none"
    if plan.plain:
        return "the plain model has none"
    if choice.activation_checkpointing:
        return "activation checkpointing is on"
    if choice.engine in sharding.SHARDS_WEIGHTS and run.world.size > 1:
        return "the weights are sharded"
    if choice.memory.total + choice.memory.activations + choice.memory.copies > usable:
        return "recording them takes the memory of a second micro-batch, and there is no room for it"
    return platform_obstacle(run)


def announce_graphs(run: Run, spec: ModelSpec, plan: Plan, choice: EngineChoice) -> bool:
    """Returns whether CUDA graphs are to be tried."""
    options = run.options
    by_default = spec.cuda_graphs and options.kernels == "auto" and run.launch.hardware.kind == "cuda"
    if not (by_default if options.cuda_graphs is None else options.cuda_graphs):
        return False
    obstacle = _graph_obstacle(run, spec, plan, choice)
    if obstacle and options.cuda_graphs:
        raise UserError(f"--cuda_graphs true cannot run: {obstacle}.")
    if obstacle:
        run.log.info(f"CUDA graphs: off; {obstacle}")
    elif options.dry_run:
        faster = "" if options.cuda_graphs else ", and are faster"
        run.log.info(f"CUDA graphs: on if at the first start they give the same result{faster}")
    return not obstacle


def _gradient_norms(engine: Engine) -> Tensor:
    return torch.stack([param.grad.norm() for param in engine.optimizer.params.values() if param.grad is not None])


def _error(engine: Engine, batch: Batch, seed: int, expected: Graphs | None, found: Graphs) -> float:
    """The worst relative difference between two passes, of the loss and of each gradient.

    The second pass takes its gradients away from the first's, so no copy of them is needed.
    """

    def one_pass(used: Graphs | None, sign: int) -> Tensor:
        torch.manual_seed(seed)
        with cached_weights(), accumulate_in_place(), using(used):
            loss, _ = engine.model(**sampler.to_device(batch, engine.group.device))
            (loss * (sign / (batch.denominator or 1))).backward()
        return loss.detach()

    loss = one_pass(expected, 1)
    norms = _gradient_norms(engine)
    found_loss = one_pass(found, -1)
    differences = _gradient_norms(engine)
    engine.zero_grad()
    tiny = torch.finfo(torch.float32).tiny
    gradient_errors = differences / norms.clamp_min(SMALLEST_SHARE * norms.norm() + tiny)
    loss_error = (found_loss - loss).abs() / (loss.abs() + tiny)
    return float(torch.maximum(gradient_errors.max(), loss_error))  # NaN if any is


def _milliseconds(engine: Engine, batches: Sequence[Batch]) -> float:
    """Of a step's passes on the slowest rank, by the clock. The ranks' exchange counts: a graph overlaps it less."""
    times = []
    for _ in range(WARM_UP_STEPS + SAMPLES):
        begun = time.perf_counter()
        sums = accumulate_gradients(engine, batches, 1 / (sum(batch.denominator for batch in batches) or 1))
        engine.all_reduce(sums)
        times.append(1000 * (time.perf_counter() - begun))
        engine.zero_grad()
    return max(engine.group.gather(statistics.median(times[WARM_UP_STEPS:])))


def _graph_problem(engine: Engine, batch: Batch, seed: int, candidate: Graphs) -> str:
    """Two checks: without dropout, padding changes only the rounding; and with it, a replay changes nothing."""
    padded = Graphs(replays=False)
    engine.model.eval()
    padding_error = _error(engine, batch, seed, None, padded)
    engine.model.train()
    if not padding_error <= PADDING_LIMIT:
        return f"padding changes the result by {padding_error:.2g} (limit {PADDING_LIMIT:g})"

    replay_error = _error(engine, batch, seed, padded, candidate)
    if not candidate.replays:
        return "they could not be recorded"
    if not candidate.replayed:
        return "this model's attention kernel cannot be recorded"
    if not replay_error <= LIMIT:
        return f"a replay changes the result by {replay_error:.2g} (limit {LIMIT:g})"
    return ""


def _try_graphs(run: Run, job: Job, engine: Engine, position: int, candidate: Graphs) -> GraphChoice:
    """On the first step's own data. It changes no weight, and leaves the gradients zero."""
    own = sampler.shard(job.sampler.indices(position).micro_batches, run.world)[-MAX_MICRO_BATCHES:]
    batches = list(sampler.load_batches(job.sampler.load, own, workers=0, device=run.group.device))
    problem = _graph_problem(engine, batches[0], job.seed, candidate)
    problems = [one for one in run.group.gather(problem) if one]
    if problems:
        return GraphChoice(False, problems[0])
    if run.options.cuda_graphs:
        return GraphChoice(True, "they give the same result, and were not timed")

    eager_ms = _milliseconds(engine, batches)
    engine.graphs = candidate
    graphs_ms = _milliseconds(engine, batches)
    times = f"a step's passes take {graphs_ms:.1f} ms with them, and {eager_ms:.1f} without"
    return GraphChoice(graphs_ms < (1 - NEAR_TIE) * eager_ms, times)


def choose_graphs(run: Run, job: Job, engine: Engine, position: int) -> None:
    """Gives the engine CUDA graphs if they are right and faster, or were so at an earlier start. All ranks call it."""

    def warn(error: Exception) -> None:
        run.log.warn(f"A CUDA graph could not be recorded, so the run goes on without: {describe_failure(error)}")

    candidate = Graphs(on_failure=warn)
    key = [run.launch.hardware.name, run.kernel_choice and run.kernel_choice["key"], run.options.cuda_graphs]
    saved = run.resumed.saved("graphs")
    if saved and saved["key"] == key:
        verdict = GraphChoice(**saved["verdict"])
        source = "as saved with the run"
    else:
        verdict = _try_graphs(run, job, engine, position, candidate)
        source = "tried on this step's data"
    run.graph_choice = {"key": key, "verdict": asdict(verdict)}
    run.log.info(f"CUDA graphs: {'on' if verdict.used else 'off'}; {verdict.reason} ({source})")
    engine.graphs = candidate if verdict.used else None
    if not verdict.used:
        candidate.clear()
