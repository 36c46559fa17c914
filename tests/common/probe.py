"""The toy trainer, reporting on each rank what its engine holds and how often it talks to the others."""

import json

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from common.errors import run_command
from common.optim import local
from tests.common import toy


def watch(training, _):
    engine, syncs = training.engine, []

    def counted(state, bucket):
        syncs.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    def report():
        params = list(engine.optimizer.params.values())
        moments = [x for kind in ("exp_avg", "exp_avg_sq") for x in engine.optimizer.moments(kind).values()]
        held = sum(local(x).nbytes for x in [*params, *(param.grad for param in params), *moments])
        sizes = {"held": held, "parameters": sum(param.numel() for param in params), "synced": sum(syncs)}
        (training.run.folder / f"rank{training.run.world.rank}.json").write_text(json.dumps(sizes))

    if not engine.sharded:
        engine.wrapped.register_comm_hook(None, counted)
    training.run.cleanup.callback(report)


if __name__ == "__main__":
    toy.add_faults = watch
    run_command(toy.main)
