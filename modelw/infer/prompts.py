"""The flags that `generate` and `api` share: what to ask for, and how to sample it."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, nearest
from common.cli.flags import Parser, option
from common.io.files import user_path
from modelw.data.labels import CHOICES, Labels, label
from modelw.data.midi_read import read_midi
from modelw.data.midi_write import write_midi
from modelw.data.song import Song, Unusable

if TYPE_CHECKING:
    from modelw.data.encoding import Encoding


@dataclass(frozen=True)
class Decoding:
    """Sampling."""

    temperature: float = option(0.9, "0 is greedy.", least=0)
    top_p: float = option(0.92, "Keep the likeliest tokens up to this mass.", least=0, most=1)
    top_k: int = option(50, "Keep this many tokens; 0 is all.", least=0)
    repetition_penalty: float = option(1.15, "On pitches, velocities and durations already used.", least=0.01)
    max_length: int = option(1024, "Tokens, with the prompt but without a continued song.", least=32, most=10**6)
    min_length: int = option(0, "No song ends before this many new tokens.", least=0)
    instruments: str = option(
        "lead",
        "lead: the instrument plays half of the pitched notes or more; solo: all notes; free: the model decides.",
        choices=("lead", "solo", "free"),
    )
    seed: int | None = option(None, "The same seed gives the same songs. Unset: a new one.", least=0)
    piano_roll: bool = option(False, "Also draw each song as a PNG.")
    tokenizer_path: Path | None = option(None, "A tokenizer folder; by default the checkpoint's own.")
    device: str | None = option(None, "cpu, cuda or cuda:N. Unset: a GPU if there is one.")
    precision: str = option("auto", "auto is 16 bits on a GPU, else fp32.", choices=("auto", "bf16", "fp16", "fp32"))


def _any_of(kind: str) -> Any:
    return option(None, f"One of {', '.join(CHOICES[kind])}.")


@dataclass(frozen=True)
class Prompt:
    """The prompt."""

    tempo: float | None = option(None, "In BPM.", least=20, most=320)
    instrument: str | None = _any_of("instrument")
    mood: str | None = _any_of("mood")
    style: str | None = _any_of("style")
    key: str | None = option(None, "Such as 'A minor' or Bb_major.")
    role: str | None = _any_of("role")
    section: str | None = _any_of("section")
    continue_from: Path | None = option(None, "A MIDI file to go on from. It sets the tempo.")

    def __post_init__(self) -> None:
        for kind, choices in CHOICES.items():
            text = getattr(self, kind)
            if text is not None and not label(kind, text):
                raise UserError(f"--{kind} {text} is not a choice.{nearest(text.lower(), choices)}")
        if self.tempo and self.continue_from:
            raise UserError("--tempo cannot go with --continue_from, whose file sets the tempo.")

    def over(self, labels: Labels) -> Labels:
        """`labels`, overridden by whatever this prompt sets."""
        words: dict[str, Any] = {}
        for kind in CHOICES:
            text = getattr(self, kind)
            if text:
                words[kind] = label(kind, text)
        return replace(labels, tempo=self.tempo or labels.tempo, **words)

    def opening(self, encoding: Encoding) -> tuple[Song, Labels] | None:
        """The song to continue, with its labels."""
        if not self.continue_from:
            return None
        from modelw.data.midi_append import open_to_append

        try:
            song = read_midi(self.continue_from, encoding.as_played)
            bars = encoding.bars(song)
            if not bars:
                raise Unusable("it has no notes")
        except Unusable as reason:
            raise UserError(f"--continue_from {self.continue_from}: {reason}.") from None
        for remark in song.remarks:
            log.note(f"{self.continue_from}: {remark}")
        try:
            open_to_append(self.continue_from)
        except Unusable as reason:
            log.note(
                f"{self.continue_from}: {reason}, so the output has its notes as the model reads them, without "
                "controllers, bends or names. To keep those, save it again as a type 1 file."
            )
        labels = encoding.labels(song, self.continue_from.name)
        return song, replace(labels, tempo=round(song.bpm, 2), instrument=encoding.instrument(song, bars))

    def write(self, song: Song, encoding: Encoding, path: Path) -> None:
        """Saves a song that answers this prompt. A continued piece is kept as it is, and gains the new bars."""
        from modelw.data.midi_append import open_to_append, write_appended

        if self.continue_from:
            with suppress(Unusable):  # `opening` has said so
                midi = open_to_append(self.continue_from)
                write_appended(midi, read_midi(self.continue_from, encoding.as_played), song, encoding, path)
                return
        write_midi(song, path)

    def tell_untrained(self, trained: Mapping[str, Sequence[str]] | None) -> None:
        """Warns about each label that is not among the `trained` words of its kind."""
        for kind, words in (trained or {}).items():
            text = getattr(self, kind)
            if text and label(kind, text) not in words:
                others = f"only {', '.join(words)}" if words else f"no {kind} at all"
                log.note(f"--{kind} {text}: the model never trained on this label. Its data had {others}.")

    def tell_limits(self, encoding: Encoding) -> None:
        """Warns about the parts of the prompt that the encoding drops or rounds."""
        for kind in ("tempo", *CHOICES):
            prefix = "INST" if kind == "instrument" else kind.upper()
            if getattr(self, kind) and not encoding.block(prefix):
                log.note(f"--{kind} has no effect: this checkpoint's vocabulary has no such tokens.")
        if not self.tempo or not encoding.block("TEMPO"):
            return
        bpm = encoding.bpm(encoding.tempo_id(self.tempo))
        if abs(bpm - self.tempo) > 0.5:
            log.note(f"--tempo {self.tempo:g} becomes {bpm:.2f} in the encoding {encoding.name}.")


def read_with_model(parser: Parser, argv: Sequence[str] | None) -> tuple[Path, argparse.Namespace]:
    """The checkpoint, given first or as --model_path, and the other flags."""
    parser.usage = "%(prog)s CHECKPOINT [flags]"
    parser.add_argument("checkpoint", nargs="?", help="A .pt file, or the folder of a run.")
    parser.add_argument("--model_path", "--model-path", metavar="X", help="The same, as a flag.")
    flags = parser.read(argv)
    given = [path for path in (flags.checkpoint, flags.model_path) if path]
    if len(given) != 1:
        raise UserError("give one checkpoint, as the first argument or as --model_path.")
    return user_path(given[0]), flags
