"""Writes recordings of digit strings in LJSpeech's layout, with the voice of flite or espeak-ng.

As in a telephone announcement, each digit is recorded once and the strings are joined from those clips.
"""

from __future__ import annotations

import itertools
import random
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from speech_llm.compat.config import MIMI_FRAMES_PER_SECOND

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SILENCE = 0.02  # of the peak


@dataclass(frozen=True)
class Flags:
    """The output."""

    output_dir: Path = option(REQUIRED, "Gets wavs/, metadata.csv, and unseen.csv with strings that are not in it.")
    utterances: int = option(500, "Strings of three digits in metadata.csv.", least=1, most=900)
    unseen: int = option(30, "Those in unseen.csv.", least=1, most=100)


def record(word: str, path: Path) -> tuple[np.ndarray, int]:
    """A pause and the word, which together fill a whole number of Mimi's frames; and the sample rate."""
    if shutil.which("flite"):
        subprocess.run(["flite", "-voice", "rms", "-t", word, "-o", path], check=True)
    elif shutil.which("espeak-ng"):
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, word], check=True)
    else:
        raise UserError("the recordings are made with flite or espeak-ng. Install one, as by `apt install flite`.")
    wave, sample_rate = soundfile.read(path)
    loud = np.flatnonzero(np.abs(wave) > SILENCE * np.abs(wave).max())
    wave = wave[loud[0] : loud[-1]]
    frame = round(sample_rate / MIMI_FRAMES_PER_SECOND)
    return np.pad(wave, (frame, -len(wave) % frame)), sample_rate


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.demos.speech_llm_digits", __doc__, argv)
    clips = {}
    with tempfile.TemporaryDirectory() as scratch:
        for word in DIGITS:
            clips[word], sample_rate = record(word, Path(scratch, "word.wav"))
    pause = np.zeros(round(sample_rate / MIMI_FRAMES_PER_SECOND))

    strings = list(itertools.product(DIGITS, repeat=3))
    random.Random(0).shuffle(strings)
    tables = {"unseen.csv": strings[: flags.unseen], "metadata.csv": strings[-flags.utterances :]}
    (flags.output_dir / "wavs").mkdir(parents=True, exist_ok=True)
    for table, chosen in tables.items():
        lines = []
        for words in chosen:
            utt = "".join(str(DIGITS.index(word)) for word in words)
            wave = np.concatenate([*(clips[word] for word in words), pause])
            soundfile.write(flags.output_dir / "wavs" / f"{utt}.wav", wave, sample_rate)
            lines.append(f"{utt}|{' '.join(words)}\n")
        files.write_text(flags.output_dir / table, "".join(lines))


if __name__ == "__main__":
    run_command(main)
