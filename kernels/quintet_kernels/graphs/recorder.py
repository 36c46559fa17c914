"""Recording a function's launches on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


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
        sound_state = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        try:
            # Under "global", the threads that pin memory and that watch NCCL would break the recording.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        except RuntimeError:
            generator.graphsafe_set_state(sound_state)  # a broken recording leaves it refusing to draw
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
