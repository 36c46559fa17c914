"""Whether a run replays CUDA graphs. Like a kernel, they must give the plain result on this GPU, and be faster."""

from __future__ import annotations

import statistics
import time
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from common.data import feed
from common.data.feed import Batch
from common.train import engine_choice, sharding
from common.train.engine import Engine
from common.train.job import Job
from common.train.run import Run
from quintet_kernels import accumulate_in_place, cached_weights
from quintet_kernels.graphs import Graphs, using
from quintet_kernels.race.entries import LIMIT
from quintet_kernels.race.report import NEAR_TIE
from quintet_kernels.race.trials import SAMPLES, describe_failure
from quintet_kernels.toolchain import torch_release

MOST_MICRO_BATCHES = 4  # of a timed step
WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second, and graphs are then recorded again
# Products of another size sum in another order. Through a whole model, bf16's rounding alone moves gradients by 0.02.
PADDING_LIMIT = 0.1
SMALLEST_SHARE = 1e-3  # of the whole gradient's norm. A parameter's smaller gradient is mostly rounding


@dataclass(frozen=True)
class Verdict:
    """The same on all ranks. The run keeps it, because padding changes dropout's masks and the last bits of sums."""

    used: bool
    reason: str


def is_wanted(run: Run, job: Job) -> bool:
    options = run.options
    if options.cuda_graphs is None:
        return job.graphs and options.kernels == "auto" and run.launch.hardware.kind == "cuda"
    return options.cuda_graphs


def platform_obstacle(run: Run) -> str:
    if run.launch.hardware.kind != "cuda":
        return "they need an NVIDIA GPU"
    if torch_release() < (2, 7):
        return "they need torch 2.7 or later"
    return ""


def obstacle(run: Run, job: Job, fit: engine_choice.Choice) -> str:
    """Why graphs cannot be tried, or nothing."""
    usable = engine_choice.usable_memory(run)
    if not job.graphs:
        return "this trainer has none"
    if fit.recompute:
        return "activations are recomputed"
    if fit.engine in sharding.SHARDS_WEIGHTS and run.world.size > 1:
        return "the weights are sharded"
    if fit.need.total + fit.need.activations + fit.need.copies > usable:
        return "recording them takes the memory of a second micro-batch, and there is no room for it"
    return platform_obstacle(run)


def _gradient_norms(engine: Engine) -> Tensor:
    return torch.stack([param.grad.norm() for param in engine.optimizer.params.values() if param.grad is not None])


def _error(engine: Engine, batch: Batch, seed: int, expected: Graphs | None, found: Graphs) -> float:
    """The worst relative difference between two passes, of the loss and of each gradient.

    The second pass takes its gradients away from the first's, so no copy of them is needed.
    """

    def one_pass(used: Graphs | None, sign: int) -> Tensor:
        torch.manual_seed(seed)
        with cached_weights(), accumulate_in_place(), using(used):
            loss, _ = engine.model(**feed.to_device(batch, engine.group.device))
            (loss * (sign / (batch.weight or 1))).backward()
        return loss.detach()

    loss = one_pass(expected, 1)
    norms = _gradient_norms(engine)
    found_loss = one_pass(found, -1)
    differences = _gradient_norms(engine)
    engine.optimizer.clear()
    tiny = torch.finfo(torch.float32).tiny
    gradient_errors = differences / norms.clamp_min(SMALLEST_SHARE * norms.norm() + tiny)
    loss_error = (found_loss - loss).abs() / (loss.abs() + tiny)
    return float(torch.maximum(gradient_errors.max(), loss_error))  # NaN if any is


def _milliseconds(engine: Engine, batches: list[tuple[Batch, bool]]) -> float:
    """Of a step's passes on the slowest rank, by the clock. The ranks' exchange counts: a graph overlaps it less."""
    times = []
    for _ in range(WARM_UP_STEPS + SAMPLES):
        begun = time.perf_counter()
        sums, _ = engine.forward_backward(batches, 1 / (sum(batch.weight for batch, _ in batches) or 1))
        engine.totals(sums)
        times.append(1000 * (time.perf_counter() - begun))
        engine.optimizer.clear()
    return max(engine.group.gather(statistics.median(times[WARM_UP_STEPS:])))


def _problem(engine: Engine, batch: Batch, seed: int, candidate: Graphs) -> str:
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


def _race(run: Run, job: Job, engine: Engine, position: int, candidate: Graphs) -> Verdict:
    """On the first step's own data. It changes no weight, and leaves the gradients zero."""
    shares = feed.deal(job.feed.draw(position).parts, run.world)[-MOST_MICRO_BATCHES:]
    batches = list(feed.loaded(job.feed.load, shares, workers=0, pin=run.group.device.type == "cuda"))
    problem = _problem(engine, batches[0][0], job.seed, candidate)
    problems = [one for one in run.group.gather(problem) if one]
    if problems:
        return Verdict(False, problems[0])
    if run.options.cuda_graphs:
        return Verdict(True, "they give the plain result, and were not timed")

    plain_ms = _milliseconds(engine, batches)
    engine.graphs = candidate
    graphs_ms = _milliseconds(engine, batches)
    times = f"a step's passes take {graphs_ms:.1f} ms with them, and {plain_ms:.1f} without"
    return Verdict(graphs_ms < (1 - NEAR_TIE) * plain_ms, times)


def choose(run: Run, job: Job, engine: Engine, position: int) -> None:
    """Gives the engine graphs if they win the race, or won it at an earlier start of this run. All ranks call it."""

    def warn(error: Exception) -> None:
        run.log.warn(f"A CUDA graph could not be recorded, so the run goes on without: {describe_failure(error)}")

    candidate = Graphs(on_failure=warn)
    key = [run.launch.hardware.name, run.race and run.race["key"], run.options.cuda_graphs]
    saved = run.recorded.get("graphs")
    if saved and saved["key"] == key:
        verdict = Verdict(**saved["verdict"])
        source = "as saved with the run"
    else:
        verdict = _race(run, job, engine, position, candidate)
        source = "tried on this step's data"
    run.graphs = {"key": key, "verdict": asdict(verdict)}
    run.log.info(f"CUDA graphs: {'on' if verdict.used else 'off'}; {verdict.reason} ({source})")
    engine.graphs = candidate if verdict.used else None
    if not verdict.used:
        candidate.clear()
