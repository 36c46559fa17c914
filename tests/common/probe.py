"""The toy trainer, reporting on each rank what its engine holds and how often it talks to the others."""

import json

import torch.distributed as td

from common.cli.errors import run_command
from common.train.sharding import local
from tests.common import toy


def watch(training, _):
    engine, syncs = training.engine, []

    all_reduce = td.all_reduce

    def counted(tensor, async_op=False):
        if async_op:  # gradients; the step's totals are waited for
            syncs.append(tensor.numel())
        return all_reduce(tensor, async_op=async_op)

    def report():
        params = list(engine.optimizer.params.values())
        moments = [x for slot in engine.optimizer_state().values() for x in slot.values()]
        held = sum(local(x).nbytes for x in [*params, *(param.grad for param in params), *moments])
        sizes = {"held": held, "parameters": sum(param.numel() for param in params), "synced": sum(syncs)}
        (training.run.folder / f"rank{training.run.world.rank}.json").write_text(json.dumps(sizes))

    if not engine.sharded:
        td.all_reduce = counted
    training.run.cleanup.callback(report)


if __name__ == "__main__":
    toy.add_faults = watch
    run_command(toy.main)
