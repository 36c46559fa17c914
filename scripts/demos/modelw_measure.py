"""Continues each song of a folder and adds a bass to it, and prints as JSON what was kept and how the bass fits.

A bar's chord is the three pitch classes that the other instruments hold longest in it. The song's own bass is taken
out before the new one is written, and is measured in the same way.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import mido

from common.cli import log
from common.cli.errors import UserError
from modelw.data.encoding import Bar
from modelw.data.encoding_multitrack import DURATIONS, bar_slots
from modelw.data.labels import family
from modelw.data.midi_read import read_midi
from modelw.data.song import Song
from modelw.infer.decoding import Composer, Request
from modelw.infer.form import Form
from modelw.infer.prompts import Decoding, Prompt
from modelw.infer.saving import write_song

BASS = frozenset(range(32, 40))
BASS_BARS = 12  # in the middle of the song
SHUFFLES = 100


def events(path: Path) -> Counter[tuple[int, int, bytes]]:
    """Each message with its track and tick."""
    found: Counter[tuple[int, int, bytes]] = Counter()
    for number, track in enumerate(mido.MidiFile(path).tracks):
        tick = 0
        for message in track:
            tick += message.time
            if message.type != "end_of_track":
                found[number, tick, bytes(message.bytes())] += 1
    return found


def answer(composer: Composer, prompt: Prompt, output: Path) -> Counter[str]:
    """Writes what `prompt` asks for, and compares that file with its piece."""
    opening = prompt.opening(composer.encoding)
    assert opening and prompt.continue_from
    song, labels = opening
    form = prompt.form(composer.encoding, song)
    [piece] = composer.compose([Request(labels, 0, song, form)])
    write_song(piece, composer.encoding, form, prompt.continue_from, output)

    # A new note may end a held one of its pitch, so notes are compared by their starts.
    before = Counter(note._replace(end=0) for note in song.notes)
    after = read_midi(output).notes
    new = list((Counter(note._replace(end=0) for note in after) - before).elements())
    band = BASS if prompt.add_track else {note.program for note in song.notes}
    own_events = events(prompt.continue_from)
    return Counter(
        songs=1,
        events=own_events.total(),
        events_lost=(own_events - events(output)).total(),
        notes_changed=(Counter(song.notes) - Counter(after)).total(),
        new_notes=len(new),
        new_notes_outside_band=sum(note.program not in band for note in new),
    )


def chord_of(bar: Bar) -> set[int]:
    held: Counter[int] = Counter()
    for event in bar.events:
        if event.program >= 0 and event.program not in BASS:
            held[event.pitch % 12] += min(DURATIONS[event.duration], bar_slots(bar.metre) - event.slot)
    return {pitch_class for pitch_class, _ in held.most_common(3)}


def fit(chords: Sequence[set[int]], bars: Sequence[Bar]) -> tuple[float, float] | None:
    """The share of bass notes that are in their bar's chord: as written, and with the bass's bars shuffled."""
    pairs = []
    for chord, bar in zip(chords, bars):
        if chord:
            pairs.append((chord, [event.pitch % 12 for event in bar.events if event.program in BASS]))
    lines = [line for _, line in pairs]
    notes = sum(len(line) for line in lines)
    if not notes:
        return None

    def share(order: list[list[int]]) -> float:
        return sum(pitch in chord for (chord, _), line in zip(pairs, order) for pitch in line) / notes

    rng = random.Random(0)
    return share(lines), statistics.mean(share(rng.sample(lines, len(lines))) for _ in range(SHUFFLES))


def bass_fits(composer: Composer, song: Song, name: str) -> dict[str, tuple[float, float] | None]:
    encoding = composer.encoding
    rest = replace(song, notes=[note for note in song.notes if family(note.program) != "bass"])
    bars = encoding.bars(rest)
    labels = replace(encoding.labels(rest, name), tempo=rest.bpm, instrument=encoding.instrument(rest, bars))
    first = max(0, len(bars) - BASS_BARS) // 2
    playing = range(first, first + BASS_BARS)
    form = Form((BASS,), all_play=True, bars=min(BASS_BARS, len(bars)), from_bar=first + 1, adds=True)
    [piece] = composer.compose([Request(composer.trained_only(labels), 0, rest, form)])
    chords = [chord_of(bar) if number in playing else set() for number, bar in enumerate(bars)]
    return {"added": fit(chords, encoding.bars(encoding.decode(piece.ids))), "own": fit(chords, encoding.bars(song))}


def summary(fits: Sequence[tuple[float, float]]) -> dict[str, float]:
    gains = [written - shuffled for written, shuffled in fits]
    return {
        "songs": len(fits),
        "in_chord": statistics.mean(written for written, _ in fits),
        "shuffled": statistics.mean(shuffled for _, shuffled in fits),
        "standard_error_of_gain": statistics.stdev(gains) / len(gains) ** 0.5,
        "songs_better": sum(gain > 1e-9 for gain in gains),
        "songs_worse": sum(gain < -1e-9 for gain in gains),
    }


def measure_bass(composer: Composer, paths: Sequence[Path]) -> dict[str, dict[str, float]]:
    fits: dict[str, list[tuple[float, float]]] = {"added": [], "own": []}
    for path in log.progress(paths, "Bass parts", len(paths)):
        for whose, result in bass_fits(composer, read_midi(path), path.name).items():
            if result:
                fits[whose].append(result)
    return {f"{whose}_bass": summary(results) for whose, results in fits.items()}


def measure_files(composer: Composer, paths: Sequence[Path]) -> dict[str, Counter[str]]:
    continued: Counter[str] = Counter()
    with_bass: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "song.mid")
        for path in log.progress(paths, "Files", len(paths)):
            continued.update(answer(composer, Prompt(continue_from=path, bars=2), output))
            try:
                with_bass.update(answer(composer, Prompt(continue_from=path, add_track="bass", bars=2), output))
            except UserError as error:
                log.note(str(error))
    return {"continued": continued, "with_bass": with_bass}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path)
    flags = parser.parse_args()
    composer = Composer.load(flags.checkpoint, Decoding())
    paths = sorted(flags.folder.rglob("*.mid"))
    print(json.dumps(measure_bass(composer, paths)), flush=True)
    print(json.dumps(measure_files(composer, paths)))


if __name__ == "__main__":
    main()
