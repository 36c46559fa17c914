"""The CPU time in which `prepare` encodes a second of sound with Mimi, beside transformers' own. Prints JSON.

Each contender runs in a process of its own, in turns, on the same batches. The last has our setting of malloc.
"""

from __future__ import annotations

import json
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from common.cli.errors import run_command
from common.cli.flags import option, parse
from common.cluster.host import keep_freed_memory
from common.models.codec import MIMI_MODEL
from common.models.mimi import Mimi

BOOKS = 2
CONTENDERS = ("quintet", "transformers", "transformers + malloc")
codecs: list[Mimi] = []  # holds this process's contender


@dataclass(frozen=True)
class Settings:
    """Flags."""

    seconds: float = option(2.0, "Of each clip.", least=0.1, most=120)
    batch_size: int = option(16, "Clips in a batch, as in prepare.", least=1)
    rounds: int = option(3, "Batches to time, after one that warms up.", least=1)


def load(contender: str) -> None:
    from transformers import MimiModel

    torch.set_num_threads(1)
    if contender != "transformers":
        keep_freed_memory()
    codecs.append(Mimi(MIMI_MODEL, BOOKS, torch.device("cpu")))
    if contender != "quintet":
        codecs[0].model = MimiModel.from_pretrained(MIMI_MODEL).eval()


def encode(settings: Settings, seed: int) -> tuple[float, list[int]]:
    """The CPU seconds for a second of sound, and the tokens."""
    [codec] = codecs
    shape = (settings.batch_size, round(settings.seconds * codec.sample_rate))
    waves = 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    began = time.process_time()
    tokens = codec.encode(list(waves))
    return (time.process_time() - began) / (settings.batch_size * settings.seconds), torch.cat(tokens).tolist()


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.speech_llm_encode", __doc__, argv)
    context = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, context, load, (name,)) for name in CONTENDERS}
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    tokens: dict[str, list[int]] = {name: [] for name in CONTENDERS}
    for seed in range(settings.rounds + 1):
        for name, pool in pools.items():
            seconds, batch_tokens = pool.submit(encode, settings, seed).result()
            times[name].append(seconds)
            tokens[name] += batch_tokens
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    result = {
        "cpu_seconds_a_second": {name: round(median, 4) for name, median in medians.items()},
        "speedup_over": {name: round(medians[name] / medians["quintet"], 2) for name in CONTENDERS[1:]},
        "equal_tokens": statistics.mean(a == b for a, b in zip(tokens["quintet"], tokens["transformers"])),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    run_command(main)
