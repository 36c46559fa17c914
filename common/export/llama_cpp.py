"""Checks a GGUF file in llama.cpp itself: its token ids, its chat prompt and a greedy reply."""

from __future__ import annotations

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from common.cli import log
from common.cli.errors import Halt
from common.export.gguf_tokenizer import GgufTokenizer
from common.models.hf_folder import ModelFolder
from common.models.reference import Decoder
from common.score.text_io import TextIO

SERVER = "llama-server"
TIMEOUT_SECONDS = 900  # for loading a large model, and for its reply on a CPU
REPLY_TOKENS = 24
TEXTS = (
    "봄이 오면",
    "대한민국의 수도는 서울이며, 2024년의 인구는 약 938만 명이다.",
    "1. 봄\n2. 여름\n\n  들여쓰기\t끝 🙂",
    "The model's reply: x = f(12345) + 3.14",
)
# How far below our best logit llama.cpp's choice may be, in standard deviations of the logits. Rounding decides ties.
NEAR_TIE = {"f16": 0.02, "bf16": 0.1, "q8_0": 0.25}


class Server:
    """llama-server on a Unix socket in a private folder, so that no port is opened."""

    def __init__(self, address: str) -> None:
        self.address = address

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            connection.sock.connect(self.address)
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"{path}: {response.read().decode(errors='replace')[:300]}")
            return json.load(response)

    def ids(self, text: str) -> list[int]:
        return self.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    def chat_ids(self, messages: list[dict[str, str]]) -> list[int]:
        return self.ids(self.ask("/apply-template", {"messages": messages})["prompt"])

    def log_probabilities(self, ids: list[int], count: int) -> dict[int, float]:
        """Of the `count` likeliest next tokens, the best first.

        The server fails on a reply that is not UTF-8, such as half a character. So its own token is forced to be `a`.
        """
        request = {"prompt": ids, "n_predict": 1, "n_probs": count, "temperature": 0, "logit_bias": [["a", 1000]]}
        (step,) = self.ask("/completion", request)["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in step["top_logprobs"]}

    def greedy(self, prompt: list[int], count: int, stop_ids: Collection[int]) -> list[int]:
        reply: list[int] = []
        while len(reply) < count and not (reply and reply[-1] in stop_ids):
            reply += self.log_probabilities(prompt + reply, 1)
        return reply


@contextmanager
def serving(gguf_path: Path, context: int) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        server = Server(f"{folder}/llama.sock")
        command = [SERVER, "--model", str(gguf_path), "--host", server.address, "--ctx-size", str(context)]
        command += ["--parallel", "1", "--threads", str(torch.get_num_threads()), "--no-warmup"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            is_ready = False
            while not is_ready and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
                with suppress(OSError):
                    is_ready = bool(server.ask("/health"))
            if not is_ready:
                output.seek(0)
                last_lines = "\n".join(output.read().decode(errors="replace").splitlines()[-8:])
                raise OSError(f"it did not start:\n{last_lines}")
            yield server
        finally:
            process.kill()
            process.wait()


def _id_faults(server: Server, text_io: TextIO) -> list[str]:
    pairs = [(repr(text), text_io.context_ids(text), server.ids(text)) for text in TEXTS]
    if text_io.chat_prompt:
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, TEXTS)]
        pairs.append(("a chat", text_io.chat_prompt(messages), server.chat_ids(messages)))
    return [f"for {what} it gives {theirs}, and training {ours}" for what, ours, theirs in pairs if ours != theirs]


@torch.no_grad()
def _shortfalls(decoder: Decoder, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """For each token of the reply, how far its logit is below the best, in standard deviations."""
    logits = decoder(torch.tensor([prompt + reply[:-1]]))[0, len(prompt) - 1 :]
    chosen = logits.gather(1, torch.tensor(reply)[:, None])[:, 0]
    return (logits.amax(1) - chosen) / logits.std(1)


def check(gguf_path: Path, kind: str, model: ModelFolder, decoder: Decoder) -> None:
    """Raises if llama.cpp does not run the file as `decoder` runs the model."""
    text_io = TextIO.of(model)
    prompt = text_io.prompt_ids([{"role": "user", "content": TEXTS[0]}])[-(text_io.context // 2) :]
    count = min(REPLY_TOKENS, text_io.context - len(prompt) - 1)
    try:
        with serving(gguf_path, len(prompt) + count + 1) as server:
            id_faults = _id_faults(server, text_io)
            reply = server.greedy(prompt, count, text_io.stop_ids)
    except OSError as error:
        raise Halt(f"{gguf_path} was written, but {SERVER} could not run it: {error}") from None

    if id_faults and not GgufTokenizer(model).is_unigram:
        raise Halt(f"{gguf_path} was written, but llama.cpp reads text in another way: {id_faults[0]}.")
    shortfalls = _shortfalls(decoder, prompt, reply)
    if not shortfalls.max() <= NEAR_TIE[kind]:
        wrong = int(shortfalls.argmax()) + 1
        raise Halt(f"{gguf_path} was written, but token {wrong} of llama.cpp's greedy reply is not the model's choice.")
    ties = int((shortfalls > 0).sum())
    near_ties = f", except at near ties ({ties} of {len(reply)} tokens)" if ties else ""
    log.note(f"llama.cpp's greedy reply is the model's own{near_ties}: {text_io.decode(reply)!r}")
    log.note(f"llama.cpp's ids differ: {id_faults[0]}." if id_faults else "llama.cpp's ids are those of training.")
