"""Where the parts work: folders, the Korean tokens, and commands that end by a deadline."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quintet_kernels import Hardware

VOCABULARY = 8000
SMALLEST_VOCABULARY = 520  # for a text of a few pages
LEAST_TOKENS = 2**20
PARTS_FOLDER = "parts"


class OutOfTime(Exception):
    pass


class Failed(Exception):
    """A command that a part depends on failed. The message is its last line."""


class Skipped(Exception):
    """The part would show nothing on this device or text. The message says why."""


@dataclass(frozen=True)
class Finished:
    status: int
    output: str

    @property
    def last_line(self) -> str:
        lines = self.output.strip().splitlines()
        return lines[-1][:200] if lines else f"status {self.status}"


@dataclass
class Workshop:
    output: Path  # for results
    scratch: Path  # for token files and checkpoints; deleted at the end
    text: Sequence[Path]
    tiny: bool
    hardware: Hardware
    part: str = ""  # the name of the one that runs
    deadline: float = 0.0

    @property
    def folder(self) -> Path:
        """The folder for the running part's own results."""
        return self.output / PARTS_FOLDER / self.part

    def run(self, module: str, *args: object, kill_when: Callable[[], bool] = lambda: False) -> Finished:
        """`python -m module args`. What it prints is added to log.txt as it comes."""
        command = [sys.executable, "-m", module, *map(str, args)]
        with open(self.output / "log.txt", "a+b") as log:
            log.write(f"\n$ python {' '.join(command[1:])}\n".encode())
            log.flush()
            start = log.tell()
            env = {**os.environ, "PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            try:
                while process.poll() is None and not kill_when():
                    if time.monotonic() > self.deadline:
                        raise OutOfTime
                    time.sleep(0.02)
            finally:
                with suppress(ProcessLookupError):  # its loaders and workers too, which would hold the GPU
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(start)
            lines = log.read().decode(errors="replace").splitlines()
        return Finished(process.returncode, "\n".join(line for line in lines if not line.startswith('{"nullgpu"')))

    def require(self, module: str, *args: object) -> Finished:
        finished = self.run(module, *args)
        if finished.status:
            raise Failed(finished.last_line)
        return finished

    def require_with_kernels(self, module: str, *args: object) -> Finished:
        """`require` for a module that launches Triton kernels. A CPU runs them in the tests' interpreter."""
        if self.hardware.kind == "cpu":
            return self.require("tests.kernels.interpreter", module, *args)
        return self.require(module, *args)

    def repeats_text(self) -> bool:
        """Whether the text is so short that the training tokens hold it more than once."""
        train, _ = self.tokens()
        return train.stat().st_size > (self.scratch / "once_train.bin").stat().st_size

    def tokens(self) -> tuple[Path, Path]:
        """Training and validation tokens of the Korean text. A short text is repeated."""
        train = self.scratch / "train.bin"
        val = self.scratch / "val.bin"
        if train.exists():
            return train, val
        short = all(path.is_file() and path.stat().st_size < 100_000 for path in self.text)
        tokenizer = self.scratch / "tokenizer"
        sizes = ["--vocab_size", SMALLEST_VOCABULARY if short else VOCABULARY, "--input_sentence_size", 10_000]
        self.require("korean_llm.tokenizer", "--input", *self.text, "--output_dir", tokenizer, "--overwrite", *sizes)
        once = {name: self.scratch / f"once_{name}.bin" for name in ("train", "val")}
        outputs = ["--output", once["train"], "--val_output", once["val"], "--val_split", 0.2 if short else 0.02]
        self.require("korean_llm.prepare", "--input", *self.text, "--tokenizer", tokenizer, *outputs)
        if not once["val"].exists():
            raise Failed("--text holds too few documents to leave one for validation.")
        for path, source, least in ((val, once["val"], LEAST_TOKENS // 64), (train, once["train"], LEAST_TOKENS)):
            data = source.read_bytes()
            path.write_bytes(data * (1 + 2 * least // len(data)))
        return train, val
