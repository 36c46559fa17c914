"""The Python half of the null GPU. It stands in for cuDNN, and reports what the host asks of the device.

with nullgpu.measure() as used:
    ...
assert used["syncs"] == 0
"""

import importlib.abc
import importlib.util
import sys

from nullgpu import libraries, timings, training
from nullgpu.counts import measure, report, report_exit

__all__ = ["install", "measure", "report", "report_exit"]


class AfterImport(importlib.abc.MetaPathFinder):
    """Patches a module as soon as the command has imported it, and imports none that the command would not."""

    def __init__(self, patches):
        self.patches = patches
        self.searching = False

    def find_spec(self, name, path, target=None):
        if name not in self.patches or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self.patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    patches = {
        "torch": libraries.patch_torch,
        "triton": libraries.patch_triton,
        "quintet_kernels.autotune.trials": timings.patch_trials,
        "common.train.engine": training.patch_engine,
        "common.infer.inference": training.patch_inference,
        "common.train.memory": training.patch_memory,
        "common.train.loop": training.patch_loop,
    }
    sys.meta_path.insert(0, AfterImport(patches))
