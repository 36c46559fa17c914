"""What a model calls, and which capture then runs. As in `weights`, the switch is module state."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from quintet_kernels.graphs.capture import Capture, Function, Recorder, Replay

MOST_CAPTURES = 64  # of a section. Further sizes run without a graph, with the same result
_graphs: Graphs | None = None
_in_section = False


class _Section:
    """The captures of one section, by size."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.modules = modules
        self.params = [param for module in modules for param in module.parameters()]
        self.trained = [param for param in self.params if param.requires_grad]
        self.recorder = Recorder(device)
        self.captures: dict[Hashable, Capture] = {}
        self.addresses: list[int] = []
        self.largest = 0

    def _current_addresses(self) -> list[int]:
        addresses = [param.data_ptr() for param in self.params]
        for param in self.trained:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            addresses.append(param.grad.data_ptr())
        return addresses

    def capture_for(self, function: Function, inputs: Sequence[Tensor], key: Hashable) -> Capture | None:
        addresses = self._current_addresses()  # DDP moves the gradients into its buckets, and then into better ones
        size = sum(x.numel() for x in inputs)
        if addresses != self.addresses or size > self.largest:  # small graphs fit a large one's memory, not the reverse
            self.clear()
            self.addresses = addresses
            self.largest = max(size, self.largest)
        key = (key, *((x.shape, x.dtype, x.requires_grad) for x in inputs))
        if key not in self.captures and len(self.captures) < MOST_CAPTURES:
            self.captures[key] = Capture(self.recorder, self.modules, function, inputs)
        return self.captures.get(key)

    def clear(self) -> None:
        self.captures.clear()
        self.recorder.clear()


class Graphs:
    """The graphs of one model. Without `replays`, sections get the same padded inputs, but run launch by launch."""

    def __init__(self, replays: bool = True, on_failure: Callable[[Exception], None] = lambda _: None) -> None:
        self.replays = replays
        self.on_failure = on_failure
        self.replayed = 0  # forward passes of a section so far
        self._sections: dict[nn.Module, _Section] = {}
        self._in_use: set[nn.Module] = set()  # their memory holds this micro-batch's activations

    def run(
        self, modules: Sequence[nn.Module], function: Function, inputs: Sequence[Tensor], key: Hashable
    ) -> Sequence[Tensor]:
        first = modules[0]
        if not self.replays or first in self._in_use:
            return function(*inputs)
        if first not in self._sections:
            self._sections[first] = _Section(modules, inputs[0].device)
        known = self._sections[first]
        try:
            capture = known.capture_for(function, inputs, key)
        except RuntimeError as error:  # running out of memory is one too
            self.replays = False
            self.on_failure(error)
            known.clear()
            capture = None
        if capture is None:
            return function(*inputs)
        self._in_use.add(first)
        self.replayed += 1
        return Replay.apply(capture, *inputs, *known.trained)

    def end_micro_batch(self) -> None:
        self._in_use.clear()
        if not self.replays:
            self.clear()

    def clear(self) -> None:
        for known in self._sections.values():
            known.clear()
        self._sections.clear()


@contextmanager
def using(graphs: Graphs | None) -> Iterator[None]:
    """Around one micro-batch's forward and backward pass. With None, models run as they are."""
    global _graphs
    _graphs = graphs
    try:
        yield
    finally:
        _graphs = None
        if graphs is not None:
            graphs.end_micro_batch()


def enabled() -> bool:
    """Whether a model should pad its inputs for a `section`."""
    return _graphs is not None and not _in_section and torch.is_grad_enabled()


def in_section() -> bool:
    """There, whatever differs from one micro-batch to the next must stay on the device."""
    return _in_section


def section(
    modules: Sequence[nn.Module], function: Function, *inputs: Tensor, key: Hashable = None
) -> Sequence[Tensor]:
    """`function(*inputs)`, from a graph if those are `enabled`. Its results are valid until the next micro-batch.

    It may use the parameters of `modules` alone. Its launches may depend on the inputs' shapes and on `key` alone.
    """
    global _in_section
    if _graphs is None or not enabled():
        return function(*inputs)
    _in_section = True
    try:
        return _graphs.run(modules, function, inputs, key)
    finally:
        _in_section = False
