"""Writes made-up songs to train on: a tune over four chords, with bass and drums."""

from __future__ import annotations

import argparse
import random
from pathlib import Path

from modelw.data.labels import first_program
from modelw.data.midi_write import write_midi
from modelw.data.song import DIVISION, DRUMS, Note, Song

SCALES = {"happy": (0, 2, 4, 5, 7, 9, 11), "sad": (0, 2, 3, 5, 7, 8, 10)}
LEADS = ("piano", "guitar", "strings", "synth_lead")
PROGRESSIONS = ((0, 4, 5, 3), (0, 5, 3, 4), (0, 3, 0, 4))
RHYTHMS = ((1, 1, 1, 1), (1, 0.5, 0.5, 1, 1), (1 / 3, 1 / 3, 1 / 3, 1, 2), (0.5, 0.5, 1, 2))  # in quarter notes
KICK = 36
SNARE = 38
FINGERED_BASS = 33


def song(rng: random.Random, mood: str, bars: int) -> Song:
    lead = first_program(rng.choice(LEADS))
    chords = rng.choice(PROGRESSIONS)
    notes = []

    def play(beat: float, length: float, pitch: int, program: int) -> None:
        start = round(beat * DIVISION)
        end = round((beat + length) * DIVISION)
        notes.append(Note(start, end, pitch, rng.choice((72, 88, 104)), program))

    def pitch(degree: int) -> int:
        return 12 * (degree // 7) + SCALES[mood][degree % 7]

    for bar in range(bars):
        root = chords[bar % 4]
        beat = 4.0 * bar
        play(beat, 3, 36 + pitch(root), FINGERED_BASS)
        for count in range(4):
            play(beat + count, 0.25, SNARE if count % 2 else KICK, DRUMS)
        for length in rng.choice(RHYTHMS):
            play(beat, length, 60 + pitch(root + rng.choice((0, 2, 4, 7))), lead)
            beat += length
    return Song(notes, [(0, rng.randint(110, 150) if mood == "happy" else rng.randint(70, 100))])


def write_songs(folder: Path, count: int = 60, bars: int = 8) -> Path:
    """The same songs every time. A file that is there is left, so that its cached tokens stay valid."""
    for number in range(count):
        mood = list(SCALES)[number % 2]
        path = folder / f"{mood}_{number:03}.mid"
        if not path.exists():
            write_midi(song(random.Random(number), mood, bars), path)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(f"Wrote the songs in {write_songs(parser.parse_args().folder)}.")
