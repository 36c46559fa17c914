"""`python -m tests.nullgpu.biased WINNER MODULE ...` runs a trainer whose autotuner runs in its own process.

There the kernels named WINNER are a hundred times as fast, on rank 0 alone.
A WINNER such as `late:triton` means that the trials of those kernels run out of time.
"""

import dataclasses
import os
import runpy
import sys

from quintet_kernels.autotune import process, trials, tuner


def run_biased(self, trial, seconds):
    assert os.environ.get("RANK", "0") == "0", "only rank 0 autotunes"
    if f"late:{trial.kernel.name}" in winners:
        return None
    outcome = trials.run_trial(trial)
    if trial.kernel.name in winners and outcome.milliseconds:
        return dataclasses.replace(outcome, milliseconds=outcome.milliseconds / 100)
    return outcome


if __name__ == "__main__":
    winners = sys.argv[1].split(",")
    del sys.argv[:2]
    process.TrialProcess.run = run_biased
    tuner.SECONDS = 3600  # so that every candidate is tried, on however slow a machine
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
