"""One section's forward and backward graph, for one size of its inputs.

A graph replays addresses. So inputs are copied into tensors of its own, and it adds the gradients of parameters
straight into their `.grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quintet_kernels.graphs.recorder import Recorder
from quintet_kernels.weights import accumulate_in_place, cached_weights

Function = Callable[..., Sequence[Tensor]]


class _Bound(nn.Module):
    """A function as the `forward` of the modules that it uses."""

    def __init__(self, modules: Sequence[nn.Module], function: Function) -> None:
        super().__init__()
        self.used = nn.ModuleList(modules)
        self.function = function

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.function(*inputs)


def _alias(param: Tensor) -> Tensor:
    """The same weight and gradient, without DDP's hook, and without autograd's tie to the default stream."""
    alias = nn.Parameter(param.detach())
    alias.grad = param.grad
    return alias


class Capture:
    """Each parameter that trains must have a `.grad` already. Making a capture leaves its value as it is."""

    def __init__(
        self, recorder: Recorder, modules: Sequence[nn.Module], function: Function, inputs: Sequence[Tensor]
    ) -> None:
        bound = _Bound(modules, function)
        self.inputs = [x.detach().clone() for x in inputs]

        def forward() -> tuple[list[Tensor], Sequence[Tensor]]:
            aliases = {name: _alias(param) for name, param in bound.named_parameters() if param.requires_grad}
            leaves = [own.detach().requires_grad_(x.requires_grad) for own, x in zip(self.inputs, inputs)]
            return leaves, torch.func.functional_call(bound, aliases, tuple(leaves))

        def backward(outputs: Sequence[Tensor]) -> None:
            torch.autograd.backward([y for y in outputs if y.requires_grad], self.output_grads)

        with recorder.aside(), accumulate_in_place():
            # A real pass first, in which kernels are compiled and loaded. From zeros, it adds nothing to a gradient.
            with cached_weights():
                _, outputs = forward()
                self.output_grads = [torch.zeros_like(y) for y in outputs if y.requires_grad]
                backward(outputs)
            with cached_weights():  # a cache of its own, so that each replay converts the weights of that step
                self.replay_forward, (leaves, outputs) = recorder.record(forward)
                self.replay_backward, _ = recorder.record(lambda: backward(outputs))
        self.outputs = [y.detach() for y in outputs]
        self.has_grad = [y.requires_grad for y in outputs]
        self.input_grads = [leaf.grad if x.requires_grad else None for leaf, x in zip(leaves, inputs)]


class Replay(torch.autograd.Function):
    """Its inputs end with the section's parameters. They get no gradient here, but their hooks run, and so DDP does."""

    @staticmethod
    def forward(ctx: Any, capture: Capture, *inputs: Tensor) -> tuple[Tensor, ...]:
        for own, given in zip(capture.inputs, inputs):
            own.copy_(given)
        capture.replay_forward()
        outputs = tuple(y.detach() for y in capture.outputs)
        ctx.capture = capture
        ctx.params = len(inputs) - len(capture.inputs)
        ctx.mark_non_differentiable(*(y for y, has_grad in zip(outputs, capture.has_grad) if not has_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        capture = ctx.capture
        del ctx.capture  # a loss that is kept must not keep the graph's memory
        wanted = [grad for grad, has_grad in zip(grads, capture.has_grad) if has_grad]
        for own, given in zip(capture.output_grads, wanted):
            own.copy_(given)
        capture.replay_backward()
        input_grads = [None if grad is None else grad.clone() for grad in capture.input_grads]
        return None, *input_grads, *[None] * ctx.params
