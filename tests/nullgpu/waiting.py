"""`python -m tests.nullgpu.waiting MODULE ...` runs data2vec with a model that waits for the GPU in its section."""

import runpy
import sys

import torch

from data2vec.models import pretrainer


def waiting_deviation(x):
    return torch.rand((), device=x.device) * x.sum().item()


if __name__ == "__main__":
    del sys.argv[0]
    pretrainer.deviation = waiting_deviation
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
