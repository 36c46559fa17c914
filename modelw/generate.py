"""Writes many songs that pass a quality filter.

A tempo, instrument or mood that is not given is drawn for each.
"""

from __future__ import annotations

import dataclasses
import random
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import Halt, UserError, run_command
from common.cli.flags import Parser, build, option
from common.io import files
from common.io.outputs import check_output, json_with
from common.io.text import read_json_object
from modelw.data.labels import Labels
from modelw.data.midi_read import read_midi
from modelw.data.song import Song
from modelw.infer.controls import Controls
from modelw.infer.form import Form
from modelw.infer.piano_roll import draw_piano_roll
from modelw.infer.prompts import NO_CONTROLS, Decoding, Prompt, read_with_model
from modelw.infer.rendering import SILENT, Sound, render
from modelw.infer.saving import write_song

if TYPE_CHECKING:
    from modelw.data.encoding import Encoding
    from modelw.infer.decoding import Composer, Piece

TEMPOS = (60, 180)
INSTRUMENTS = ("piano", "guitar", "bass", "strings", "synth_lead", "synth_pad")
MOODS = ("happy", "sad", "energetic", "calm", "dark", "bright", "epic", "mysterious")
ATTEMPTS_A_SONG = 10


@dataclass(frozen=True)
class Bulk:
    """The number of songs, and the filter."""

    output_dir: Path = option(Path("generated"), "Gets midi/, tokens/ and metadata.json; numbering goes on.")
    num_samples: int = option(1000, "Songs to add.", least=1)
    batch_size: int = option(8, "Songs sampled together.", least=1, most=4096)
    max_attempts: int | None = option(None, f"Give up after this many. Default: {ATTEMPTS_A_SONG} a song.", least=1)
    min_notes: int = option(20, "The fewest notes of a kept song.", least=0)
    max_notes: int = option(2000, "The most notes.", least=1)
    min_pitches: int = option(5, "The fewest distinct pitches.", least=0)
    min_bars: int = option(4, "The fewest bars.", least=0)

    def fault(self, encoding: Encoding, piece: Piece) -> str | None:
        """The flag that rejects what the model added to its prompt, if any."""
        meanings = list(encoding.known(piece.ids[piece.given - 1 :]))
        pitches = [value for kind, value in meanings if kind in ("PITCH", "DRUM")]
        failed = {
            "min_notes": len(pitches) < self.min_notes,
            "max_notes": len(pitches) > self.max_notes,
            "min_pitches": len(set(pitches)) < self.min_pitches,
            "min_bars": meanings.count(("BAR", None)) < self.min_bars,
        }
        return next((flag for flag, fails in failed.items() if fails), None)


def _existing_songs(folder: Path) -> tuple[int, list[dict[str, Any]]]:
    """The next free number, and metadata entries from tokens/: a killed run may have left no metadata.json."""
    next_number = 0
    entries = []
    for path in sorted(folder.glob("*/gen_*.*")):
        match = re.fullmatch(r"gen_(\d+)", path.stem)
        if not match:
            continue
        number = int(match[1])
        next_number = max(next_number, number + 1)
        if path.parent.name == "tokens" and path.suffix == ".json":
            saved = read_json_object(path)
            entries.append({"id": number, "prompt": saved.get("prompt"), "length": len(saved.get("tokens", ()))})
    return next_number, entries


def _attempts(
    composer: Composer, prompt: Prompt, opening: tuple[Song, Labels] | None, form: Form, bulk: Bulk, rng: random.Random
) -> Iterator[Piece]:
    """Samples songs in a batch that is kept full, until the attempts are used up."""
    from modelw.infer.decoding import Request

    piece, piece_labels = opening or (None, None)

    def requests() -> Iterator[Request]:
        for _ in range(bulk.max_attempts or ATTEMPTS_A_SONG * bulk.num_samples):
            random_labels = Labels(rng.randint(*TEMPOS), rng.choice(INSTRUMENTS), rng.choice(MOODS))
            labels = prompt.over(composer.trained_only(piece_labels or random_labels))
            yield Request(labels, seed=rng.getrandbits(64), opening=piece, form=form)

    return composer.stream(requests(), min(bulk.batch_size, bulk.num_samples))


def _save(
    folder: Path, number: int, piece: Piece, composer: Composer, form: Form, source: Path | None, sound: Sound
) -> dict[str, Any]:
    """Writes a song's files, and returns its entry for metadata.json."""
    name = f"gen_{number:08}"
    prompt = {kind: value for kind, value in dataclasses.asdict(piece.labels).items() if value is not None}
    midi = folder / "midi" / f"{name}.mid"
    new = write_song(piece, composer.encoding, form, source, midi)
    files.write_json(folder / "tokens" / f"{name}.json", {"id": number, "tokens": piece.ids, "prompt": prompt})
    if sound.wav:
        render(midi, folder / "wav" / f"{name}.wav", sound.soundfont)
    if composer.decoding.piano_roll:
        draw_piano_roll(read_midi(midi), folder / "piano_roll" / f"{name}.png", new)
    return {"id": number, "prompt": prompt, "length": len(piece.ids)}


def generate(
    composer: Composer, prompt: Prompt, bulk: Bulk, sound: Sound = SILENT, controls: Controls = NO_CONTROLS
) -> None:
    """Adds songs to the output folder until `bulk.num_samples` have passed the filter."""
    opening = prompt.opening(composer.encoding)
    form = prompt.form(composer.encoding, opening[0] if opening else None, controls)
    prompt.tell_untrained_players(form, composer.trained_programs)
    if form.rewrites:  # the piece has its bars already
        bulk = dataclasses.replace(bulk, min_bars=0)
    folder = bulk.output_dir
    seed = composer.decoding.seed
    if seed is None:
        seed = secrets.randbits(32)
    first_number, samples = _existing_songs(folder)
    rng = random.Random(f"{seed} {first_number}")  # a rerun with the same seed adds other songs
    rejected: dict[str, int] = {}
    stats: dict[str, Any] = {"total_generated": 0, "passed_quality": 0, "failed_quality": 0, "save_errors": 0}
    began = time.perf_counter()
    start_time = datetime.now().isoformat()

    def kept() -> Iterator[dict[str, Any]]:
        for piece in _attempts(composer, prompt, opening, form, bulk, rng):
            stats["total_generated"] += 1
            failed_flag = bulk.fault(composer.encoding, piece)
            if failed_flag:
                stats["failed_quality"] += 1
                rejected[failed_flag] = rejected.get(failed_flag, 0) + 1
                continue
            number = first_number + stats["passed_quality"]
            yield _save(folder, number, piece, composer, form, prompt.continue_from, sound)
            stats["passed_quality"] += 1
            if stats["passed_quality"] == bulk.num_samples:
                return

    # metadata.json is written even if the run is interrupted.
    try:
        for entry in log.progress(kept(), "Generating", bulk.num_samples):
            samples.append(entry)
    finally:
        seconds = time.perf_counter() - began
        stats["start_time"] = start_time
        stats["end_time"] = datetime.now().isoformat()
        stats["duration_seconds"] = seconds
        stats["samples_per_second"] = stats["passed_quality"] / seconds
        metadata = {"stats": stats, "samples": samples, "encoding": composer.encoding.name, "seed": seed}
        files.write_json(folder / "metadata.json", metadata)

    causes = "".join(f"; {count} failed --{flag}" for flag, count in rejected.items())
    summary = f"{stats['passed_quality']} of {stats['total_generated']} songs are kept in {folder}{causes}."
    if stats["passed_quality"] < bulk.num_samples:
        raise Halt(f"gave up: {summary} Train longer, raise --max_length or --max_attempts, or loosen the filter.")
    log.say(summary)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("modelw.generate", __doc__, Bulk, Prompt, Controls, Decoding, Sound)
    checkpoint, flags = read_with_model(parser, argv)
    bulk = build(Bulk, flags)
    prompt = build(Prompt, flags)
    controls = build(Controls, flags)
    decoding = build(Decoding, flags)
    sound = build(Sound, flags)
    sound.check(renders=sound.wav)
    if prompt.bars and prompt.bars < bulk.min_bars:
        raise UserError(f"--bars {prompt.bars} is below --min_bars {bulk.min_bars}, so no song would be kept.")
    if bulk.min_notes > bulk.max_notes:
        raise UserError(f"--min_notes {bulk.min_notes} is above --max_notes {bulk.max_notes}.")
    check_output(bulk.output_dir / "metadata.json", "--output_dir", json_with("stats", "samples"), overwrite=True)
    from modelw.infer.decoding import Composer

    composer = Composer.load(checkpoint, decoding)
    prompt.tell_limits(composer.encoding)
    prompt.tell_untrained(composer.trained_labels)
    with files.locked(bulk.output_dir):
        generate(composer, prompt, bulk, sound, controls)


if __name__ == "__main__":
    run_command(main)
