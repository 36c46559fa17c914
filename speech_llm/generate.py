"""Speaks a text: as speech tokens, and with Mimi as sound.

It prints the tokens as a JSON list.
"""

from __future__ import annotations

import io
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, as_data, build, option
from common.cli.options import text_encoding_option
from common.io.outputs import check_output, overwrite_option
from common.io.text import UNDECODED, read_lines
from common.models.codec import AUDIO_SUFFIXES, Codec, open_codec
from speech_llm.compat.config import Hyperparameters, Sampling
from speech_llm.infer.sentences import separator, split_text
from speech_llm.settings import S3_MODEL, ModelFlags

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from speech_llm.infer.decoding import Prompt, Speaker, Speech
    from speech_llm.infer.loading import Setup
    from speech_llm.models.model import SpeechModel

MAX_TEXT_TOKENS = 2000  # of one utterance
MAX_CHARACTERS = 1_000_000  # of one text, before it is split
MAX_PROMPT_SECONDS = 30
TOKEN_SUFFIXES = (".pt", ".pth", "")
SOUND_SUFFIXES = (".wav", ".flac")


@dataclass(frozen=True)
class Request:
    """The text and the voice."""

    text: str | None = option(None, "The text; - reads it from stdin, line by line.")
    reference: Path | None = option(None, "A clip of the voice.")
    speaker_vector: Path | None = option(None, "A .pt file with a speaker vector, in place of a clip.")
    prompt_text: str = option("", "The transcript of speech to continue.")
    prompt_wav: Path | None = option(None, "That speech's recording. It is also the default of --reference.")
    prompt_tokens: Path | None = option(None, "That speech's token file, in place of its recording.")
    s3_model: str = option(S3_MODEL, "s3tokenizer's model or ONNX file, which encodes --prompt_wav for CosyVoice2.")
    stream: bool = option(False, "Speak while the text arrives, in the bistream layout.")
    greedy: bool = option(False, "Always take the likeliest token.")
    no_cache: bool = option(False, "Recompute the whole sequence for each token, as a check.")
    seed: int = option(0, "Of the sampling.", least=0, most=2**63 - 1)
    output: Path | None = option(None, "A .wav or .flac file for sound, or a .pt file for the tokens.")
    overwrite: bool = overwrite_option("the output")
    text_file: Path | None = option(None, "A text on each line, in place of --text. Line 7 goes to X_0007.wav.")
    text_encoding: str = text_encoding_option()
    batch_size: int = option(16, "Texts or sentences that are generated at once.", least=1)
    split_over: int | None = option(
        None,
        "Split a text of more tokens into sentences. Default: token_max_length.",
        least=4,
        most=MAX_TEXT_TOKENS,
        value="TOKENS",
    )

    def __post_init__(self) -> None:
        if self.output and self.output.suffix.lower() not in TOKEN_SUFFIXES + SOUND_SUFFIXES:
            raise UserError(f"--output {self.output} must end in .pt for speech tokens, or in .wav or .flac for sound.")
        if (self.text is None) == (self.text_file is None):
            raise UserError("give either --text or --text_file.")
        if self.prompt_wav and self.prompt_tokens:
            raise UserError("give --prompt_wav or --prompt_tokens, not both.")
        if self.prompt_tokens and self.prompt_tokens.suffix.lower() in AUDIO_SUFFIXES:
            raise UserError(f"--prompt_tokens {self.prompt_tokens} is a recording. Give it as --prompt_wav.")
        if (self.prompt_wav or self.prompt_tokens) and not self.prompt_text.strip():
            raise UserError("the model continues a prompt's text and speech together. Give its words in --prompt_text.")
        if self.prompt_text.strip() and not (self.prompt_wav or self.prompt_tokens):
            raise UserError("--prompt_text is the transcript of a recording. Give that in --prompt_wav.")
        if self.stream and (self.text_file or self.split_over):
            raise UserError("--stream speaks one unbroken text, so it does not go with --text_file or --split_over.")
        if self.text_file and self.output and not self.output.suffix:
            raise UserError(f"with --text_file, --output names the files and their format, as {self.output}/line.wav.")


def voice_of(
    model: SpeechModel, hparams: Hyperparameters, reference: Path | None, vector: Path | None = None
) -> Tensor | None:
    """The speaker embedding (SPK), from the centre of a clip or from a saved speaker vector."""
    import torch

    from common.data import audio
    from common.io.tensors import load_pt
    from speech_llm.data.mels import reference_mels
    from speech_llm.data.sequences import pad_mels

    device = model.llm_decoder.weight.device
    size = model.lm.spk_embed_dim
    if reference and vector:
        raise UserError("give --reference or --speaker_vector, not both.")
    if (reference or vector) and not model.lm.use_speaker_encoder:
        raise UserError("this model has no speaker encoder. Give it a voice with --prompt_text and --prompt_wav.")
    if vector:
        values = load_pt(vector)
        if not isinstance(values, torch.Tensor) or values.numel() != size or not values.isfinite().all():
            raise UserError(f"{vector}: expected a tensor of {size} finite numbers.")
        return model.spk(values.flatten().float().to(device))
    if reference:
        with audio.opened(reference) as sound:
            if not audio.is_whole(sound):
                raise UserError(f"{reference} is empty, cut short or not finite.")
            mels, frames = pad_mels([reference_mels(sound, hparams.crop, hparams.mel)])
        return model.voices(mels.to(device), frames.to(device))[0]
    if model.lm.use_speaker_encoder:
        log.note("Without --reference the speaker vector is zero, which the model never saw in training.")
    return None


def _lines(text: str) -> Iterator[str]:
    """The lines of --text, as they arrive."""
    if text == "-":
        return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
    return iter(text.splitlines())


def _joined(lines: Iterable[str], before: str = "") -> Iterator[str]:
    """The lines as a transcript joins them: each with a space in front. The first follows the text `before`."""
    space = None
    for line in filter(None, map(str.strip, lines)):
        yield (separator(before, line) if space is None else space) + line
        space = " "


def _encode_lines(lines: Iterable[str], setup: Setup, before: str = "") -> Iterator[list[int]]:
    """The token ids of each line, as it arrives."""
    from speech_llm.data.tokenizer import encode

    count = 0
    for line in _joined(lines, before):
        if UNDECODED.search(line) or "\0" in line:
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


def _encode_all(text: str, setup: Setup, before: str = "") -> list[int]:
    return list(itertools.chain.from_iterable(_encode_lines(text.splitlines(), setup, before)))


def _read_texts(request: Request) -> dict[int, str]:
    """Each text by its line in --text_file; --text is line 0."""
    if not request.text_file:
        text = ""
        for line in _joined(_lines(request.text or "")):
            text += line
            if len(text) > MAX_CHARACTERS:
                raise UserError(f"the text is over the limit of {MAX_CHARACTERS:,} characters.")
        if UNDECODED.search(text) or "\0" in text:
            raise UserError("the text is not UTF-8.")
        return {0: text}
    lines = read_lines(request.text_file, MAX_CHARACTERS, request.text_encoding)
    texts = {number: line.strip() for number, line in lines if line.strip()}
    if not texts:
        raise UserError(f"{request.text_file} has no text.")
    return texts


def _encode_pieces(text: str, setup: Setup, limit: int, before: str) -> list[list[int]]:
    """The token ids of each utterance that a text is spoken in."""
    from speech_llm.data.tokenizer import encode

    pieces = split_text(text, fits=lambda piece: len(encode(setup.tokenizer, piece)) <= limit)
    return [_encode_all(piece, setup, before) for piece in pieces]


def _read_prompt_tokens(path: Path, setup: Setup) -> list[int]:
    from common.data.token_files import origin_of, token_list
    from common.io.tensors import load_pt

    size = setup.hparams.lm.speech_token_size
    tokens = token_list(load_pt(path), path)
    origin = origin_of(path)
    if origin and not origin.is_of(setup.codec):
        raise UserError(f"{path} was made by other codec weights than the tokens that the model was trained on.")
    if max(tokens, default=0) >= size:
        raise UserError(f"{path} has token {max(tokens)}; the model has {size}.")
    setup.codec.check(tokens, path)
    return tokens


def _encode_prompt_wav(request: Request, setup: Setup, codec: Codec | None, device: torch.device) -> list[int]:
    from common.data.token_files import read_wave
    from speech_llm.models.s3 import S3Encoder

    encoder = codec or S3Encoder(request.s3_model, device)
    if setup.codec_checksum not in ("", encoder.checksum):
        raise UserError(f"--s3_model {request.s3_model} is not the one that made this model's training tokens.")
    wave = read_wave(str(request.prompt_wav), encoder)
    seconds = len(wave) / encoder.sample_rate
    if seconds > MAX_PROMPT_SECONDS:
        raise UserError(f"{request.prompt_wav} lasts {seconds:.0f} s, but a prompt may have {MAX_PROMPT_SECONDS}.")
    tokens = encoder.encode([wave])[0].tolist()
    if max(tokens) >= setup.hparams.lm.speech_token_size:
        raise UserError(f"--s3_model {request.s3_model} gives token {max(tokens)}, which this model does not have.")
    return tokens


def _prompt(request: Request, model: SpeechModel, setup: Setup, codec: Codec | None) -> Prompt:
    from speech_llm.infer.decoding import Prompt

    speech = []
    if request.prompt_wav:
        speech = _encode_prompt_wav(request, setup, codec, model.llm_decoder.weight.device)
    elif request.prompt_tokens:
        speech = _read_prompt_tokens(request.prompt_tokens, setup)
    text = _encode_all(request.prompt_text, setup) if request.prompt_text.strip() else []
    reference = request.reference
    if model.lm.use_speaker_encoder and not request.speaker_vector:
        reference = reference or request.prompt_wav
    return Prompt(voice_of(model, setup.hparams, reference, request.speaker_vector), text, speech)


def _print_as_they_come(tokens: Iterator[int]) -> None:
    before = "["
    for token in tokens:
        print(f"{before}{token}", end="", flush=True)
        before = ", "
    print("]")


def _speak(
    request: Request, setup: Setup, prompt: Prompt, new_speaker: Callable[[int], Speaker]
) -> Iterator[tuple[int, list[Speech]]]:
    """Generates and prints each text. Yields its line number, and the speech of each of its pieces."""
    before = request.prompt_text.strip()
    if request.stream:
        speaker = new_speaker(1)
        _print_as_they_come(speaker.stream(_encode_lines(_lines(request.text or ""), setup, before), prompt))
        yield 0, [speaker.last]
        return

    limit = request.split_over or min(setup.hparams.limits.token_max_length, MAX_TEXT_TOKENS)
    texts = {number: _encode_pieces(text, setup, limit, before) for number, text in _read_texts(request).items()}
    pieces = [piece for text in texts.values() for piece in text]
    if len(pieces) > len(texts):
        log.note(f"Text of over {limit} tokens is split into sentences: {len(pieces):,} pieces in all.")
    speaker = new_speaker(min(request.batch_size, len(pieces)))
    if len(pieces) == 1:
        _print_as_they_come(speaker.say(pieces[0], prompt))
        yield next(iter(texts)), [speaker.last]
        return

    spoken = speaker.say_all((piece, prompt) for piece in pieces)
    for number, text in texts.items():
        speeches = list(itertools.islice(spoken, len(text)))
        print(json.dumps([token for speech in speeches for token in speech.tokens]), flush=True)
        yield number, speeches


def _numbered(output: Path, line: int) -> Path:
    return output.with_stem(f"{output.stem}_{line:04}") if line else output


def _check_outputs(request: Request, output: Path, checkpoint: Path) -> None:
    from common.data.audio import is_sound
    from common.data.token_files import is_token_file

    is_kind = is_sound if output.suffix.lower() in SOUND_SUFFIXES else is_token_file
    voice_files = (request.reference, request.speaker_vector, request.prompt_wav, request.prompt_tokens)
    inputs = (checkpoint, request.text_file, *voice_files)
    for line in _read_texts(request) if request.text_file else [0]:
        check_output(_numbered(output, line), "--output", is_kind, overwrite=request.overwrite, inputs=inputs)


def _save(path: Path, speeches: list[Speech], setup: Setup, codec: Codec | None) -> None:
    """One text's sound or tokens, by the file's suffix."""
    import torch

    from common.data import audio
    from common.data.token_files import Origin, save_tokens

    if codec and path.suffix.lower() in SOUND_SUFFIXES:
        audio.write(path, (codec.decode(speech.tokens) for speech in speeches), codec.sample_rate)
    else:
        tokens = [token for speech in speeches for token in speech.tokens]
        save_tokens(path, torch.tensor(tokens, dtype=torch.int32), Origin("", setup.codec_checksum, setup.codec.label))


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("speech_llm.generate", __doc__, ModelFlags, Request, Sampling).read(argv)
    flags = build(ModelFlags, given)
    request = build(Request, given)
    from speech_llm.infer.decoding import GREEDY, Speaker, rules_of
    from speech_llm.infer.loading import for_inference

    output = request.output
    if output:
        _check_outputs(request, output, flags.checkpoint)
    model, setup, device = for_inference(flags)
    codec = None
    if (output and output.suffix.lower() in SOUND_SUFFIXES) or (request.prompt_wav and setup.codec.is_mimi):
        codec = open_codec(setup.codec, device, f"--output {output}")
    prompt = _prompt(request, model, setup, codec)
    sampling = GREEDY if request.greedy else build(Sampling, given, as_data(setup.hparams.sampling))
    rules = rules_of(setup.hparams)

    def new_speaker(rows: int) -> Speaker:
        return Speaker(model, sampling, rules, request.seed, rows, cached=not request.no_cache)

    for number, speeches in _speak(request, setup, prompt, new_speaker):
        if not all(speech.ended for speech in speeches):
            where = f"{request.text_file}:{number}: " if number else ""
            log.note(
                f"{where}The model did not end by itself: it was stopped at {rules.most} speech tokens for each "
                "text token."
            )
        if output:
            _save(_numbered(output, number), speeches, setup, codec)


if __name__ == "__main__":
    run_command(main)
