"""Writes one song, continues yours, adds tracks to it, or rewrites some of its bars.

Unless given, the tempo is 120, the instrument piano and the mood happy, if that was trained.
"""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build, option
from common.io.outputs import check_output, is_png, next_free, overwrite_option
from modelw.data.labels import Labels
from modelw.data.midi_read import read_midi
from modelw.data.midi_write import is_midi
from modelw.infer import rendering
from modelw.infer.controls import Controls
from modelw.infer.form import Form
from modelw.infer.piano_roll import draw_piano_roll
from modelw.infer.prompts import Decoding, Prompt, read_with_model
from modelw.infer.rendering import Sound, render
from modelw.infer.saving import write_song

if TYPE_CHECKING:
    from modelw.infer.decoding import Composer, Piece

DEFAULT_LABELS = Labels(120, "piano", "happy")
MIDI_SUFFIXES = (".mid", ".midi", ".smf", ".kar", "")


@dataclass(frozen=True)
class Output:
    """The output."""

    output: Path | None = option(
        None, "A .mid file, or a .wav or .flac file for sound. Default: output.mid, then output-2.mid and so on."
    )
    takes: int = option(1, "Versions, in one batch: song.take1.mid and so on, from --seed up.", least=1, most=256)
    overwrite: bool = overwrite_option("the song")

    def __post_init__(self) -> None:
        if self.output and self.output.suffix.lower() not in MIDI_SUFFIXES + rendering.SUFFIXES:
            raise UserError(f"--output {self.output} must end in .mid, or for sound in .wav or .flac.")

    def paths(self) -> list[Path]:
        """One for each take."""
        takes = [f".take{number}" for number in range(1, self.takes + 1)] if self.takes > 1 else [""]
        taken = [take + suffix for take in takes for suffix in (".mid", ".wav", ".png")]
        output = self.output or next_free(Path("output.mid"), *taken)
        return [output.with_suffix(take + (output.suffix or ".mid")) if take else output for take in takes]


def _compose(composer: Composer, prompt: Prompt, controls: Controls, takes: int) -> tuple[Form, list[Piece]]:
    from modelw.infer.decoding import Request

    decoding = composer.decoding
    prompt.tell_limits(composer.encoding)
    prompt.tell_untrained(composer.trained_labels)
    opening, labels = prompt.opening(composer.encoding) or (None, DEFAULT_LABELS)
    form = prompt.form(composer.encoding, opening, controls)
    prompt.tell_untrained_players(form, composer.trained_programs)
    seed = secrets.randbits(32) if decoding.seed is None else decoding.seed
    log.note(f"Seed: {seed}")
    labels = prompt.over(composer.trained_only(labels))
    return form, composer.compose([Request(labels, seed + take, opening, form) for take in range(takes)])


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("modelw.api", __doc__, Output, Prompt, Controls, Decoding, Sound)
    checkpoint, flags = read_with_model(parser, argv)
    asked = build(Output, flags)
    outputs = asked.paths()
    prompt = build(Prompt, flags)
    controls = build(Controls, flags)
    decoding = build(Decoding, flags)
    sound = build(Sound, flags)
    is_sound = outputs[0].suffix.lower() in rendering.SUFFIXES
    sound.check(renders=is_sound or sound.wav)
    kinds = {output: rendering.is_sound if is_sound else is_midi for output in outputs}
    if sound.wav and not is_sound:
        kinds |= {output.with_suffix(".wav"): rendering.is_sound for output in outputs}
    if decoding.piano_roll:
        kinds |= {output.with_suffix(".png"): is_png for output in outputs}
    inputs = (checkpoint, prompt.continue_from, sound.soundfont)
    for path, is_kind in kinds.items():
        check_output(path, "--output", is_kind, overwrite=asked.overwrite, inputs=inputs)
    from modelw.infer.decoding import Composer

    composer = Composer.load(checkpoint, decoding)
    form, pieces = _compose(composer, prompt, controls, asked.takes)
    for output, piece in zip(outputs, pieces):
        prompt.tell_players({note.program for note in piece.notes})
        with tempfile.TemporaryDirectory() as scratch:
            midi = Path(scratch, "song.mid") if is_sound else output
            new = write_song(piece, composer.encoding, form, prompt.continue_from, midi)
            song = read_midi(midi)
            if is_sound or sound.wav:
                render(midi, output if is_sound else output.with_suffix(".wav"), sound.soundfont)
        if decoding.piano_roll:
            draw_piano_roll(song, output.with_suffix(".png"), new)
        log.say(f"Wrote {output}: {len(song.notes)} notes at {song.bpm:.0f} BPM.")


if __name__ == "__main__":
    run_command(main)
