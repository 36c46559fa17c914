"""Continues a prompt, and prints the text as it comes."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import device_option, precision_option, text_encoding_option
from common.io.text import read_lines, text_pieces
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.tokenizer import open_vocabulary


@dataclass(frozen=True)
class GenerateSettings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, a run's folder or a Llama folder.", value="DIR")
    prompt: str | None = option(None, "The text to continue; empty starts a new document.")
    tokenizer: Path | None = option(None, "Its tokenizer. Default: in the checkpoint, or tokenizer/korean_sp.")
    max_new_tokens: int = option(200, "The most tokens to add.", least=1)
    temperature: float = option(0.8, "0 is greedy.", least=0)
    top_p: float = option(0.9, "Sample from the likeliest tokens that hold this share.", least=0, most=1)
    top_k: int = option(50, "Sample from this many tokens; 0 is all.", least=0)
    repetition_penalty: float = option(1.0, "Above 1, tokens that occurred become less likely.", least=0.01)
    seed: int | None = option(None, "Makes the sample repeatable.", least=0, most=2**62)
    device: str | None = device_option()
    precision: str = precision_option()
    prompts: Path | None = option(None, "A file with a prompt on each line, in place of --prompt.", value="FILE")
    batch_size: int = option(16, "Prompts at a time. A text does not depend on its batch.", least=1)
    text_encoding: str = text_encoding_option()


def _prompts(settings: GenerateSettings) -> dict[str, str]:
    """Each prompt under the words that name it in a message."""
    if settings.prompts and settings.prompt is None:
        lines = read_lines(settings.prompts, encoding=settings.text_encoding)
        prompts = {f"{settings.prompts}:{number}": line.rstrip("\n") for number, line in lines if line.strip()}
        if not prompts:
            raise UserError(f"{settings.prompts} holds no prompt.")
        return prompts
    if settings.prompt is None or settings.prompts:
        raise UserError("--prompt or --prompts is required, and not both.")
    return {"--prompt": settings.prompt}


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(GenerateSettings, "korean_llm.generate", __doc__, argv)
    texts = _prompts(settings)
    from common.infer.generation import Request
    from common.infer.sampling import Sampling
    from korean_llm.compat.checkpoint import locate, tokenizer_of
    from korean_llm.infer.decoding import continuations, open_model

    vocabulary = open_vocabulary(settings.tokenizer, locate(settings.checkpoint), settings.checkpoint)
    require_same(Fingerprint.of_tokenizer(vocabulary), tokenizer_of(settings.checkpoint), log.note)
    model, context = open_model(settings.checkpoint, settings.device, settings.precision)
    if vocabulary.size > model.config.vocab_size:
        raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but the model has {model.config.vocab_size}.")
    start = [] if vocabulary.bos is None else [vocabulary.bos]
    prompts = {place: start + vocabulary.encode(text) or [vocabulary.eos] for place, text in texts.items()}
    for place, prompt in prompts.items():
        if len(prompt) >= context:
            raise UserError(f"{place} has {len(prompt)} tokens, which leaves no room in a context of {context}.")

    seed = secrets.randbits(62) if settings.seed is None else settings.seed
    sampling = Sampling(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        repetition_penalty=settings.repetition_penalty,
    )
    requests = [Request(ids, min(settings.max_new_tokens, context - len(ids)), seed) for ids in prompts.values()]
    replies = continuations(model, vocabulary, requests, sampling, settings.batch_size)
    for prompt, request, reply in zip(prompts.values(), requests, replies):
        shown, counted = itertools.tee(reply)
        for piece in text_pieces(vocabulary.decode, prompt, shown):
            log.say(piece, end="")
        log.say("")
        if len(list(counted)) == request.max_new_tokens < settings.max_new_tokens:
            log.note(f"Stopped at the model's context of {context} tokens.")


if __name__ == "__main__":
    run_command(main)
