"""A CUDA graph's behaviour on a CPU: a tape of torch's and Triton's launches, replayed on the same memory.

As on a GPU, no Python runs in a replay, numbers are those of the recording, and only the device draws new ones.
`python -m tests.kernels.tape MODULE ...` runs a command with it, on the mended interpreter.
"""

import os
import runpy
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from common.train import autotune
from quintet_kernels.graphs import padding, sections


def addresses(tree):
    """The same memory, without autograd, and safe from later changes of shape."""
    return tree_map_only(torch.Tensor, lambda x: x.detach(), tree)


def run_op(op, args, kwargs, results):
    for recorded, result in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs))):
        if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != result.data_ptr():
            recorded.copy_(result)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("the host read a value during a recording")
        results = op(*args, **(kwargs or {}))
        if not op.is_view and "empty" not in op.__name__:
            self.launches.append(partial(run_op, op, *addresses((args, kwargs or {}, results))))
        return results

    def replay(self):
        with torch.no_grad():
            for launch in self.launches:
                launch()


class TapeRecorder:
    def __init__(self, device):
        pass

    def aside(self):
        return torch.random.fork_rng([])

    def record(self, function):
        from triton.runtime.interpreter import GridExecutor

        tape = Tape()
        plain = GridExecutor.__call__

        def launch(executor, *args, **kwargs):
            with _disable_current_modes():
                tape.launches.append(partial(plain, executor, *addresses(args), **kwargs))
                tape.launches[-1]()

        with mock.patch.object(GridExecutor, "__call__", launch), tape:
            return tape.replay, function()

    def clear(self):
        pass


@contextmanager
def taped():
    """Inside, a CPU has graphs. Rows get little padding, because the interpreter is slow."""
    with (
        mock.patch.object(sections, "Recorder", TapeRecorder),
        mock.patch.object(autotune, "platform_obstacle", lambda run: ""),
        mock.patch.object(padding, "TOKEN_STEP", 4),
    ):
        yield


if __name__ == "__main__":
    from tests.kernels.interpreter import mend

    os.environ["TRITON_INTERPRET"] = "1"
    mend()
    del sys.argv[0]
    with taped():
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
