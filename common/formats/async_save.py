"""Saving in the background, one save at a time."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from common.cli.errors import Diverged, Halt


class Saver:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._saving: Future[None] | None = None
        self._step = 0

    def start(self, step: int, save: Callable[[], None]) -> None:
        self.wait()
        self._step = step
        self._saving = self._thread.submit(save)

    @property
    def failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Returns once the last save is safe, and raises if it failed."""
        saving = self._saving
        if saving is None:
            return
        self._saving = None
        error = saving.exception()  # blocks until the save has ended
        if error and type(error) in (Diverged, Halt):  # these say what to do
            raise error
        if error:
            raise Halt(
                f"saving step {self._step} failed: {type(error).__name__}: {error}. What was saved before is whole. "
                "Mend the cause (a full disk?) and run the same command to go on."
            ) from error
