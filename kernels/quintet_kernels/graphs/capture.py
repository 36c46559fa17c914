"""One section's forward and backward graph, for one size of its inputs.

A graph replays addresses. So inputs are copied into tensors of its own, and it adds the gradients of parameters
straight into their `.grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quintet_kernels.weights import accumulate_in_place, cached_weights

Function = Callable[..., Sequence[Tensor]]
T = TypeVar("T")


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


class Recorder:
    """Its graphs share one pool of memory, so each overwrites what the others have left there."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be recorded
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: list[Any] = []

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Inside, work runs on the recorded stream, and draws no random number away from the run."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream), torch.random.fork_rng([self.device]):
                yield
        finally:
            main.wait_stream(self.stream)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What replays the function's launches, and its result, whose tensors each replay fills. Use it `aside`."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()  # while it records, the allocator cannot free its cache to make room
        generator = torch.cuda.default_generators[self.device.index]
        correct_state = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        try:
            # Under "global", the threads that pin memory and that watch NCCL would break the recording.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        except RuntimeError:
            generator.graphsafe_set_state(correct_state)  # a broken recording leaves it refusing to draw
            raise
        self.graphs.append(graph)
        return graph.replay, result

    def clear(self) -> None:
        """All graphs go together: one that is reset also frees cuBLAS's workspace for their stream."""
        if self.graphs:
            torch.cuda.synchronize(self.device)
        for graph in self.graphs:
            graph.reset()
        self.graphs = []
        self.pool = torch.cuda.graph_pool_handle()
