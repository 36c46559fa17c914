"""Times greedy generation on a CPU in fp32, beside transformers and llama.cpp, and prints new tokens a second as JSON.

The contenders take turns, each with its model loaded and warm, our malloc setting, and the same threads. Each reply
has the same length, and its time includes the prompt's.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import option, parse

LLAMA_BENCH = "llama-batched-bench"
SUBJECTS = ("The river", "In 1903 the two brothers", "A good recipe for bread", "The history of the printing press")
ENDINGS = ("", " is", ", as we now know,", " has been described by many writers, and most of them agree that")
Replies = list[list[int]]


@dataclass(frozen=True)
class Flags:
    """Flags."""

    model: str = option("HuggingFaceTB/SmolLM2-135M", "A Hugging Face folder or hub id.")
    prompts: tuple[int, ...] = option((1, 16), "The numbers of prompts, each at most 16.", value="COUNT")
    new_tokens: int = option(32, "Of each reply.", least=1)
    rounds: int = option(3, "Turns of each contender, of which the median counts.", least=1)


def llama_cpp_speed(gguf: Path, prompts: int, prompt_tokens: int, new_tokens: int, threads: int) -> float:
    """By its own benchmark, on random prompts of the mean length. Its weights, and so its matmuls, are in fp16."""
    sizes = ["-npl", prompts, "-npp", prompt_tokens, "-ntg", new_tokens, "-t", threads, "-tb", threads, "-c", 4096]
    command = [LLAMA_BENCH, "-m", gguf, *sizes, "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    (line,) = [line for line in (printed.stdout + printed.stderr).splitlines() if line.startswith('{"')]
    return prompts * new_tokens / json.loads(line)["t"]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.bench.generation", __doc__, argv)
    import torch
    from transformers import AutoModelForCausalLM

    from common.export.gguf_file import write_gguf
    from common.infer.generation import Engine, Request
    from common.infer.inference import open_decoder
    from common.infer.sampling import Sampling
    from common.models.model_folder import open_model
    from common.models.weights import decoder_config, read_weights

    folder = open_model(flags.model)
    config = decoder_config(folder)
    decoder = open_decoder(config, read_weights(folder), "cpu", "fp32")  # which sets malloc for the whole process
    peer = AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    tokenizer = folder.tokenizer()
    all_prompts = [tokenizer.encode(subject + ending).ids for ending in reversed(ENDINGS) for subject in SUBJECTS]

    def ours(prompts: Replies) -> Callable[[int], Replies]:
        engine = Engine(decoder, len(prompts), Sampling(temperature=0), stop_ids=[])

        def generate(count: int) -> Replies:
            for row in range(len(prompts)):
                engine.cache.truncate(row)  # or the prompts would still be cached from the last turn
            return list(engine.complete(Request(prompt, count) for prompt in prompts))

        return generate

    def transformers(prompts: Replies) -> Callable[[int], Replies]:
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        options = {"attention_mask": mask, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return lambda count: peer.generate(ids, max_new_tokens=count, **options)[:, longest:].tolist()

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        if shutil.which(LLAMA_BENCH):
            write_gguf(gguf, folder, config, read_weights(folder), "f16")
        for count in flags.prompts:
            prompts = all_prompts[:count]
            contenders = {"quintet": ours(prompts), "transformers": transformers(prompts)}
            speeds: dict[str, list[float]] = {}
            replies = {name: generate(2) for name, generate in contenders.items()}  # the warm-up
            for _ in range(flags.rounds):
                for name, generate in contenders.items():
                    begun = time.perf_counter()
                    replies[name] = generate(flags.new_tokens)
                    speeds.setdefault(name, []).append(len(prompts) * flags.new_tokens / (time.perf_counter() - begun))
            if gguf.exists():
                length = round(statistics.fmean(map(len, prompts)))
                speed = llama_cpp_speed(gguf, len(prompts), length, flags.new_tokens, torch.get_num_threads())
                speeds["llama.cpp, f16"] = [speed]
            medians = {name: statistics.median(values) for name, values in speeds.items()}
            results[f"{len(prompts)} prompts"] = {
                **medians,
                "quintet / transformers": medians["quintet"] / medians["transformers"],
                "equal replies": sum(one == other for one, other in zip(*replies.values())),
            }
    log.say(json.dumps({"threads": torch.get_num_threads(), **results}, indent=2))


if __name__ == "__main__":
    run_command(main)
