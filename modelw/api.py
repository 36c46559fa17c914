"""Writes one song. Unless given, the tempo is 120, the instrument piano and the mood happy, if that was trained."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build, option
from modelw.data.labels import Labels
from modelw.data.song import Song
from modelw.infer.prompts import Decoding, Prompt, read_with_model

if TYPE_CHECKING:
    from modelw.infer.decoding import Composer

DEFAULT_LABELS = Labels(120, "piano", "happy")
MIDI_SUFFIXES = (".mid", ".midi", ".smf", ".kar", "")


@dataclass(frozen=True)
class Output:
    """The output."""

    output: Path = option(Path("output.mid"), "The MIDI file to write.")

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in MIDI_SUFFIXES:
            raise UserError(
                f"--output {self.output} must end in .mid, as only MIDI is written. "
                "A synthesiser such as fluidsynth turns that into sound, and --piano_roll adds a picture."
            )


def compose(checkpoint: Path, prompt: Prompt, decoding: Decoding) -> Song:
    """One song, which `modelw.data.midi_write.write_midi` saves."""
    from modelw.infer.decoding import Composer

    return _compose_with(Composer.load(checkpoint, decoding), prompt)


def _compose_with(composer: Composer, prompt: Prompt) -> Song:
    from modelw.infer.decoding import Request

    decoding = composer.decoding
    prompt.tell_limits(composer.encoding)
    prompt.tell_untrained(composer.trained_labels)
    opening, labels = prompt.opening(composer.encoding) or (None, DEFAULT_LABELS)
    seed = secrets.randbits(32) if decoding.seed is None else decoding.seed
    log.note(f"Seed: {seed}")
    request = Request(prompt.over(composer.trained_only(labels)), seed, opening)
    [piece] = composer.compose([request])
    return composer.encoding.decode(piece.ids)


def main(argv: Sequence[str] | None = None) -> None:
    checkpoint, flags = read_with_model(Parser("modelw.api", __doc__, Output, Prompt, Decoding), argv)
    output = build(Output, flags).output
    prompt = build(Prompt, flags)
    decoding = build(Decoding, flags)
    if prompt.continue_from and output.resolve() == prompt.continue_from.resolve():
        raise UserError(f"--output {output} would replace the file that is continued. Choose another.")
    from modelw.infer.decoding import Composer

    composer = Composer.load(checkpoint, decoding)
    song = _compose_with(composer, prompt)
    prompt.write(song, composer.encoding, output)
    if decoding.piano_roll:
        from modelw.infer.piano_roll import draw

        draw(song, output.with_suffix(".png"))
    log.say(f"Wrote {output}: {len(song.notes)} notes at {song.bpm:.0f} BPM.")


if __name__ == "__main__":
    run_command(main)
