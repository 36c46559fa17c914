"""Turns text and a reference clip into speech tokens, which it prints as a JSON list while they come."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, as_data, build, option
from common.io.text import NOT_TEXT
from speech_llm.formats.config import Recipe, Sampling
from speech_llm.settings import ModelFlags

if TYPE_CHECKING:
    from torch import Tensor

    from speech_llm.infer.loading import Setup
    from speech_llm.models.model import SpeechModel

MAX_TEXT_TOKENS = 2000


@dataclass(frozen=True)
class Request:
    """What to say, and in which voice."""

    text: str = option(REQUIRED, "The text; - reads it from stdin, line by line.")
    reference: Path | None = option(None, "A clip of the voice.")
    speaker_vector: Path | None = option(None, "A .pt file with a speaker vector, in place of a clip.")
    prompt_text: str = option("", "The transcript of speech to continue.")
    prompt_tokens: Path | None = option(None, "That speech's _fsq.pt.")
    stream: bool = option(False, "Speak while the text arrives, in the bistream layout.")
    greedy: bool = option(False, "Always take the likeliest token.")
    no_cache: bool = option(False, "Recompute the whole sequence for each token, as a check.")
    seed: int = option(0, "Of the sampling.", least=0, most=2**63 - 1)
    output: Path | None = option(None, "Also save the tokens here, in the form of an _fsq.pt.")

    def __post_init__(self) -> None:
        if self.output and self.output.suffix.lower() not in (".pt", ".pth", ""):
            raise UserError(f"--output {self.output} must end in .pt: it gets a tensor of speech tokens, not sound.")


def voice_of(model: SpeechModel, recipe: Recipe, reference: Path | None, vector: Path | None = None) -> Tensor | None:
    """The speaker embedding (SPK), from the centre of a clip or from a saved speaker vector."""
    import torch

    from common.io.tensors import load_pt
    from speech_llm.data import audio
    from speech_llm.data.sequences import pad_mels

    device = model.llm_decoder.weight.device
    size = model.lm.spk_embed_dim
    if reference and vector:
        raise UserError("give --reference or --speaker_vector, not both.")
    if (reference or vector) and not model.lm.use_speaker_encoder:
        raise UserError("this model has no speaker encoder. Give it a voice with --prompt_text and --prompt_tokens.")
    if vector:
        values = load_pt(vector)
        if not isinstance(values, torch.Tensor) or values.numel() != size or not values.isfinite().all():
            raise UserError(f"{vector}: expected a tensor of {size} finite numbers.")
        return model.spk(values.flatten().float().to(device))
    if reference:
        with audio.opened(reference) as sound:
            if not audio.is_whole(sound):
                raise UserError(f"{reference} is empty, cut short or not finite.")
            mels, frames = pad_mels([audio.reference_mels(sound, recipe.crop, recipe.mel)])
        return model.voices(mels.to(device), frames.to(device))[0]
    if model.lm.use_speaker_encoder:
        log.note("Without --reference the speaker vector is zero, which the model never saw in training.")
    return None


def _lines(text: str) -> Iterator[str]:
    """The text as a transcript would be joined, one line at a time."""
    lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape") if text == "-" else text.splitlines()
    separator = ""
    for line in lines:
        line = line.strip()
        if line:
            yield separator + line
            separator = " "


def _encode_lines(text: str, setup: Setup) -> Iterator[list[int]]:
    """The token ids of each line, as it arrives."""
    from speech_llm.data.tokenizer import encode

    count = 0
    for line in _lines(text):
        if NOT_TEXT.search(line):
            raise UserError("the text is not UTF-8.")
        ids = encode(setup.tokenizer, line)
        count += len(ids)
        if count > MAX_TEXT_TOKENS:
            raise UserError(f"the text is over the limit of {MAX_TEXT_TOKENS:,} tokens. Split it into sentences.")
        if max(ids, default=0) >= setup.qwen.vocab_size:
            raise UserError(f"the text has token {max(ids)}, but the model has {setup.qwen.vocab_size}.")
        yield ids
    if not count:
        raise UserError("the text is empty.")


def _encode_all(text: str, setup: Setup) -> list[int]:
    return list(itertools.chain.from_iterable(_encode_lines(text, setup)))


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("speech_llm.generate", __doc__, ModelFlags, Request, Sampling).read(argv)
    flags = build(ModelFlags, given)
    request = build(Request, given)
    import torch

    from common.infer.inference import frozen_weights
    from common.io.files import atomic
    from common.io.tensors import load_pt
    from speech_llm.data.cache import token_list
    from speech_llm.infer.decoding import GREEDY, Speaker
    from speech_llm.infer.loading import for_inference

    model, setup, _ = for_inference(flags)
    sampling = GREEDY if request.greedy else build(Sampling, given, as_data(setup.recipe.sampling))

    # Read the voice, and the speech to continue.
    prompt_speech = []
    if request.prompt_tokens:
        prompt_speech = token_list(load_pt(request.prompt_tokens), request.prompt_tokens)
    top_token = max(prompt_speech, default=0)
    if top_token >= model.lm.speech_token_size:
        raise UserError(f"{request.prompt_tokens} has token {top_token}; the model has {model.lm.speech_token_size}.")
    voice = voice_of(model, setup.recipe, request.reference, request.speaker_vector)
    speaker = Speaker(model, voice, sampling, seed=request.seed, cached=not request.no_cache)
    prompt_text = _encode_all(request.prompt_text, setup) if request.prompt_text else []

    # Generate, and print each token at once.
    with frozen_weights():
        if request.stream:
            tokens = speaker.stream(_encode_lines(request.text, setup), prompt_text, prompt_speech)
        else:
            tokens = speaker.say(_encode_all(request.text, setup), prompt_text, prompt_speech)
        separator = "["
        for token in tokens:
            print(f"{separator}{token}", end="", flush=True)
            separator = ", "
    print("]")
    if not speaker.ended:
        log.note("The model did not end by itself: it was stopped at 20 speech tokens for each text token.")
    if request.output:
        with atomic(request.output) as temporary, open(temporary, "wb") as file:
            torch.save(torch.tensor(speaker.tokens, dtype=torch.int32), file)


if __name__ == "__main__":
    run_command(main)
