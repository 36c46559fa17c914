"""Mapping a function over a long input in worker processes, in order, with bounded memory."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from common.cli.errors import Halt
from common.cluster.signals import end_with_parent

T = TypeVar("T")
R = TypeVar("R")
_work: Any = None  # in a worker process, the function to apply


def _init_worker(work: Any, parent: int) -> None:
    global _work
    end_with_parent(parent)
    _work = work


def _run_chunk(items: list[Any]) -> list[Any]:
    return [_work(item) for item in items]


def ordered_map(work: Callable[[T], R], items: Iterable[T], workers: int, chunk: int = 1) -> Iterator[R]:
    """Like `map`. Workers are forked, so `work` may be a closure; items and results are pickled `chunk` at a time."""
    if workers <= 1:
        yield from map(work, items)
        return
    pending: deque[Future[list[R]]] = deque()
    remaining = iter(items)
    context = multiprocessing.get_context("fork")
    arguments = (work, os.getpid())
    with ProcessPoolExecutor(workers, mp_context=context, initializer=_init_worker, initargs=arguments) as pool:
        try:
            while batch := list(itertools.islice(remaining, chunk)):
                pending.append(pool.submit(_run_chunk, batch))
                if len(pending) > 2 * workers:  # Executor.map would read the whole input first
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        except BrokenProcessPool:
            raise Halt("a worker process was killed, most likely for lack of memory. Use fewer workers.") from None
