"""Writes one song. Unless they are given, the tempo is 120, the instrument piano and the mood happy."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build, option
from modelw.data.labels import Labels
from modelw.data.midi_write import write_midi
from modelw.data.song import Song
from modelw.infer.prompts import Decoding, Prompt, read_with_model

DEFAULT_LABELS = Labels(120, "piano", "happy")


@dataclass(frozen=True)
class Output:
    """The output."""

    output: Path = option(Path("output.mid"), "The MIDI file to write.")


def compose(checkpoint: Path, prompt: Prompt, decoding: Decoding) -> Song:
    """One song, which `modelw.data.midi_write.write_midi` saves."""
    from modelw.infer.decoding import Composer, Request

    composer = Composer.load(checkpoint, decoding)
    prompt.tell_limits(composer.encoding)
    opening, labels = prompt.opening(composer.encoding) or (None, DEFAULT_LABELS)
    seed = secrets.randbits(32) if decoding.seed is None else decoding.seed
    log.note(f"Seed: {seed}")
    request = Request(prompt.over(labels), seed, opening)
    [piece] = composer.compose([request])
    return composer.encoding.decode(piece.ids)


def main(argv: Sequence[str] | None = None) -> None:
    checkpoint, flags = read_with_model(Parser("modelw.api", __doc__, Output, Prompt, Decoding), argv)
    output = build(Output, flags).output
    prompt = build(Prompt, flags)
    decoding = build(Decoding, flags)
    if prompt.continue_from and output.resolve() == prompt.continue_from.resolve():
        raise UserError(f"--output {output} would replace the file that is continued. Choose another.")
    song = compose(checkpoint, prompt, decoding)
    write_midi(song, output)
    if decoding.piano_roll:
        from modelw.infer.piano_roll import draw

        draw(song, output.with_suffix(".png"))
    log.say(f"Wrote {output}: {len(song.notes)} notes at {song.bpm:.0f} BPM.")


if __name__ == "__main__":
    run_command(main)
