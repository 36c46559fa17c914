"""A capture's replays give autograd's results, although each one overwrites the graph's own tensors."""

import torch
from torch import nn

from quintet_kernels.graphs.capture import Capture, Replay
from tests.kernels.tape import TapeRecorder


def test_an_input_gradient_outlives_the_next_replay():
    layer = nn.Linear(3, 2)
    for param in layer.parameters():
        param.grad = torch.zeros_like(param)
    inputs = [torch.randn(4, 3, requires_grad=True) for _ in range(2)]
    capture = Capture(TapeRecorder(torch.device("cpu")), [layer], lambda x: [layer(x).tanh()], inputs[:1])

    found = []
    for x in inputs:
        (y,) = Replay.apply(capture, x, *layer.parameters())
        found += torch.autograd.grad(y.sum(), x)
    wanted = [torch.autograd.grad(layer(x).tanh().sum(), x)[0] for x in inputs]
    torch.testing.assert_close(found, wanted)
