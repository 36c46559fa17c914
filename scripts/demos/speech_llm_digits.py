"""Writes recordings of digit strings in two voices of flite or espeak-ng. Each string is synthesised in one piece."""

from __future__ import annotations

import itertools
import random
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import soundfile
from tokenizers import pre_tokenizers, trainers

from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.models.hf_folder import qwen2_bpe

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FLITE_VOICES = {"man": "rms", "woman": "slt"}
ESPEAK_VOICES = {"man": "en-us", "woman": "en-us+f3"}


@dataclass(frozen=True)
class Flags:
    """The output."""

    output_dir: Path = option(REQUIRED, "Gets corpus/, unseen/ with strings that are not in it, and tokenizer/.")
    minutes: float = option(40, "Of speech in corpus/. A longer corpus starts with a shorter one.", least=0, most=600)
    unseen: int = option(40, "Recordings in unseen/.", least=1, most=1000)
    list: Path | None = option(None, "Gets the paths of those minutes' recordings, for --train_data.")


def strings() -> Iterator[str]:
    """Different strings of three to five digits."""
    rng = random.Random(0)
    seen = set()
    while True:
        digits = "".join(rng.choices("0123456789", k=rng.randint(3, 5)))
        if digits not in seen:
            seen.add(digits)
            yield digits


def record(folder: Path, voice: str, digits: str) -> Path:
    """Writes VOICE_DIGITS.wav and its transcript, unless they are there."""
    text = " ".join(DIGITS[int(digit)] for digit in digits)
    path = folder / f"{voice}_{digits}.wav"
    if path.exists():
        return path
    files.write_text(path.with_suffix(".txt"), f"{text}\n")
    if shutil.which("flite"):
        subprocess.run(["flite", "-voice", FLITE_VOICES[voice], "-t", text, "-o", path], check=True)
    elif shutil.which("espeak-ng"):
        subprocess.run(["espeak-ng", "-v", ESPEAK_VOICES[voice], "-w", path, text], check=True)
    else:
        raise UserError("the recordings are made with flite or espeak-ng. Install one, as by `apt install flite`.")
    return path


def write_tokenizer(folder: Path) -> None:
    """A byte-level BPE in which each digit's word is one token, as it is in Qwen's."""
    tokenizer = qwen2_bpe({}, [])
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([f"{word} {word}" for word in DIGITS], trainer)
    files.write_text(folder / "tokenizer.json", tokenizer.to_str())


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.demos.speech_llm_digits", __doc__, argv)
    write_tokenizer(flags.output_dir / "tokenizer")
    utterances = zip(itertools.cycle(FLITE_VOICES), strings())
    for voice, digits in itertools.islice(utterances, flags.unseen):
        record(flags.output_dir / "unseen", voice, digits)
    paths = []
    seconds = 0.0
    while seconds < 60 * flags.minutes:
        paths.append(record(flags.output_dir / "corpus", *next(utterances)))
        seconds += soundfile.info(paths[-1]).duration
    if flags.list:
        files.write_text(flags.list, "".join(f"{path.absolute()}\n" for path in paths))


if __name__ == "__main__":
    run_command(main)
