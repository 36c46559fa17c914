"""Writes one song, continues yours, or adds a track to it.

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
from modelw.data.midi_write import is_midi
from modelw.data.song import Song
from modelw.infer import rendering
from modelw.infer.prompts import Decoding, Prompt, read_with_model
from modelw.infer.rendering import Sound, draw_piano_roll, render

if TYPE_CHECKING:
    from modelw.infer.decoding import Composer

DEFAULT_LABELS = Labels(120, "piano", "happy")
MIDI_SUFFIXES = (".mid", ".midi", ".smf", ".kar", "")


@dataclass(frozen=True)
class Output:
    """The output."""

    output: Path | None = option(
        None, "A .mid file, or a .wav or .flac file for sound. Default: output.mid, then output-2.mid and so on."
    )
    overwrite: bool = overwrite_option("the song")

    def __post_init__(self) -> None:
        if self.output and self.output.suffix.lower() not in MIDI_SUFFIXES + rendering.SUFFIXES:
            raise UserError(f"--output {self.output} must end in .mid, or for sound in .wav or .flac.")


def _compose(composer: Composer, prompt: Prompt) -> Song:
    from modelw.infer.decoding import Request

    decoding = composer.decoding
    prompt.tell_limits(composer.encoding)
    prompt.tell_untrained(composer.trained_labels)
    opening, labels = prompt.opening(composer.encoding) or (None, DEFAULT_LABELS)
    seed = secrets.randbits(32) if decoding.seed is None else decoding.seed
    log.note(f"Seed: {seed}")
    form = prompt.form(composer.encoding, opening)
    [piece] = composer.compose([Request(prompt.over(composer.trained_only(labels)), seed, opening, form)])
    new_notes = composer.encoding.decode([composer.encoding.bar, *piece.ids[piece.given :]]).notes
    prompt.tell_players({note.program for note in new_notes})
    return composer.encoding.decode(piece.ids)


def main(argv: Sequence[str] | None = None) -> None:
    checkpoint, flags = read_with_model(Parser("modelw.api", __doc__, Output, Prompt, Decoding, Sound), argv)
    asked = build(Output, flags)
    output = asked.output or next_free(Path("output.mid"), ".wav", ".png")
    prompt = build(Prompt, flags)
    decoding = build(Decoding, flags)
    sound = build(Sound, flags)
    is_sound = output.suffix.lower() in rendering.SUFFIXES
    sound.check(renders=is_sound or sound.wav)
    kinds = {output: rendering.is_sound if is_sound else is_midi}
    if sound.wav and not is_sound:
        kinds[output.with_suffix(".wav")] = rendering.is_sound
    if decoding.piano_roll:
        kinds[output.with_suffix(".png")] = is_png
    inputs = (checkpoint, prompt.continue_from, sound.soundfont)
    for path, is_kind in kinds.items():
        check_output(path, "--output", is_kind, overwrite=asked.overwrite, inputs=inputs)
    from modelw.infer.decoding import Composer

    composer = Composer.load(checkpoint, decoding)
    song = _compose(composer, prompt)
    with tempfile.TemporaryDirectory() as scratch:
        midi = Path(scratch, "song.mid") if is_sound else output
        prompt.write(song, composer.encoding, midi)
        if is_sound or sound.wav:
            render(midi, output if is_sound else output.with_suffix(".wav"), sound.soundfont)
    song = prompt.whole(song, composer.encoding)
    if decoding.piano_roll:
        draw_piano_roll(song, output.with_suffix(".png"))
    log.say(f"Wrote {output}: {len(song.notes)} notes at {song.bpm:.0f} BPM.")


if __name__ == "__main__":
    run_command(main)
