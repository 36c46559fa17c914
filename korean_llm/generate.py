"""Continues a prompt."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import device_option, precision_option
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.tokenizer import open_vocabulary


@dataclass(frozen=True)
class Settings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, a run's folder or a Llama folder.")
    prompt: str = option(REQUIRED, "The text to continue; empty starts a new document.")
    tokenizer: Path | None = option(None, "Its tokenizer (default: in the checkpoint, or tokenizer/korean_sp).")
    max_new_tokens: int = option(200, "The most tokens to add.", least=1)
    temperature: float = option(0.8, "0 is greedy.", least=0)
    top_p: float = option(0.9, "Sample from the likeliest tokens that hold this share.", least=0, most=1)
    top_k: int = option(50, "Sample from this many tokens; 0 is all.", least=0)
    repetition_penalty: float = option(1.0, "Above 1, tokens that occurred become less likely.", least=0.01)
    seed: int | None = option(None, "Makes the sample repeatable.", least=0, most=2**62)
    device: str | None = device_option()
    precision: str = precision_option()


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "korean_llm.generate", __doc__, argv)
    folder = settings.checkpoint.parent if settings.checkpoint.is_file() else settings.checkpoint
    vocabulary = open_vocabulary(settings.tokenizer, folder)
    from common.infer.sampling import Sampling
    from korean_llm.formats.checkpoint import tokenizer_of
    from korean_llm.infer.decoding import continuation, open_model

    require_same(Fingerprint.of_tokenizer(vocabulary), tokenizer_of(settings.checkpoint), log.note)
    model, context = open_model(settings.checkpoint, settings.device, settings.precision)
    if vocabulary.size > model.config.vocab_size:
        raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but the model has {model.config.vocab_size}.")
    prompt = vocabulary.encode(settings.prompt) or [vocabulary.eos]
    if len(prompt) >= context:
        raise UserError(f"--prompt has {len(prompt)} tokens, which leaves no room in the model's context of {context}.")

    max_tokens = min(settings.max_new_tokens, context - len(prompt))
    seed = secrets.randbits(62) if settings.seed is None else settings.seed
    sampling = Sampling(
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        repetition_penalty=settings.repetition_penalty,
    )
    ids = list(continuation(model, vocabulary, prompt, max_tokens, sampling, seed))
    log.say(vocabulary.decode(prompt + ids))
    if len(ids) == max_tokens and max_tokens < settings.max_new_tokens:
        log.note(f"Stopped at the model's context of {context} tokens.")


if __name__ == "__main__":
    run_command(main)
