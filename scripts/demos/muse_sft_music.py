"""Synthesises short songs whose style, sections and notes can be measured, and measures them in a model's songs.

A style is an instrument in its own octave. A verse is soft and a chorus is loud. The lyrics name the notes.

    python -m scripts.demos.muse_sft_music write FOLDER
    python -m scripts.demos.muse_sft_music measure SONGS.jsonl WAVS
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from common.io import files
from common.models.codec import MIMI_FRAMES_PER_SECOND
from muse_sft.data.lyrics import Section
from muse_sft.data.music import OPENING, codes_in, section_requests
from muse_sft.prepare import MIMI_BOOKS


class Instrument(NamedTuple):
    lowest: float  # the frequency of the note do
    harmonics: tuple[float, ...]  # their amplitudes
    decay: float  # of a note, a second


STYLES = {
    "bass": Instrument(82.4, (1, 0.7, 0.4, 0.2), 3),
    "organ": Instrument(164.8, (1, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.3), 0),
    "flute": Instrument(329.6, (1, 0.15), 0),
    "bells": Instrument(659.3, (1, 0.5, 0, 0.3), 8),
}
NOTES = {"do": 0, "re": 2, "mi": 4, "so": 7, "la": 9}  # semitones
LOUDNESS = {"Verse": 0.03, "Chorus": 0.15}  # root mean square
FORMS = (("Verse", "Chorus"), ("Chorus", "Verse"))
RATE = 24000
NOTE_SECONDS = 0.32
NOTES_IN_SECTION = 3
SONGS = 200
REQUESTS = 40
MODEL_SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 24}


def play(style: str, note: str) -> np.ndarray:
    """One note, with a root mean square of 1."""
    lowest, harmonics, decay = STYLES[style]
    time = np.arange(round(NOTE_SECONDS * RATE)) / RATE
    phase = 2 * np.pi * lowest * 2 ** (NOTES[note] / 12) * time
    wave = sum(amplitude * np.sin(number * phase) for number, amplitude in enumerate(harmonics, 1))
    fades = np.minimum(time / 0.01, time[::-1] / 0.04).clip(max=1)
    wave = wave * fades * np.exp(-decay * time)
    return wave / wave.std()


def write_song(path: Path, style: str, sections: Sequence[Section]) -> None:
    """The recording, and beside it an LRC file."""
    notes: list[np.ndarray] = []
    lines = [f"[style:{style}]"]
    for section in sections:
        lines += [f"[{section.name}]", f"[00:{len(notes) * NOTE_SECONDS:05.2f}]{section.lines[0]}"]
        notes += [LOUDNESS[section.name] * play(style, note) for note in section.lines[0].split()]
    files.write_text(path.with_suffix(".lrc"), "\n".join(lines) + "\n")
    soundfile.write(path, np.concatenate(notes), RATE)


def write(folder: Path) -> None:
    """songs/, an untrained tiny Qwen3 in stock/, and requests.jsonl and lyrics.txt with lyrics that no song has."""
    from scripts.demos.muse_sft_data import TINY, write_songs, write_stock_model

    rng = random.Random(0)
    lines = [" ".join(notes) for notes in itertools.product(NOTES, repeat=NOTES_IN_SECTION)]
    all_lyrics = rng.sample(list(itertools.product(lines, repeat=2)), SONGS + REQUESTS)
    songs = []
    for style, lyrics in zip(itertools.cycle(STYLES), all_lyrics):
        songs.append((style, [Section(name, lines=(line,)) for name, line in zip(rng.choice(FORMS), lyrics)]))
    for number, (style, sections) in enumerate(songs[REQUESTS:]):
        write_song(folder / f"songs/{number:03}.wav", style, sections)

    rows = []
    for style, sections in songs[:REQUESTS]:
        messages = []
        for request in section_requests(style, [Section("Intro"), *sections], phonemes=False, source="the demo"):
            messages += [{"role": "user", "content": request}, {"role": "assistant", "content": ""}]
        rows.append({"messages": messages})
    write_songs(folder / "requests.jsonl", rows)
    files.write_text(folder / "lyrics.txt", "[Verse]\ndo re mi\n\n[Chorus]\nla so mi\n")
    words = [*map(OPENING.format, STYLES), *lines, *LOUDNESS, "[Intro][desc:][lyrics:\n"]
    write_stock_model(folder / "stock", TINY | MODEL_SIZES, words)


def spectrum(wave: np.ndarray) -> np.ndarray:
    """The mean magnitude spectrum, as a unit vector."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(wave, 2048), 4096)[::512]
    magnitudes = np.abs(np.fft.rfft(windows * np.hanning(4096))).mean(0)
    return magnitudes / (np.linalg.norm(magnitudes) + 1e-12)


def measure(songs_path: Path, wavs: Path) -> dict[str, float]:
    """The shares of the songs in their style, and with the chorus louder than the verse; and that of right notes.

    A third of a section is heard as the note, of any instrument, whose spectrum is nearest. The song's style is the
    instrument that is heard most often.
    """
    known = {(style, note): spectrum(play(style, note)) for style in STYLES for note in NOTES}

    def hear(wave: np.ndarray) -> tuple[str, str]:
        heard = spectrum(wave)
        return max(known, key=lambda key: known[key] @ heard)

    right: dict[str, list[bool]] = {"style": [], "loud_chorus": [], "notes": []}
    for index, line in enumerate(songs_path.read_text(encoding="utf-8").splitlines()):
        texts = [message["content"] for message in json.loads(line)["messages"]]
        wave, _ = soundfile.read(wavs / f"{songs_path.stem}_{index:06}.wav")
        lengths = [len(codes_in(reply)) * round(RATE / MIMI_FRAMES_PER_SECOND) // MIMI_BOOKS for reply in texts[1::2]]
        _, *parts, _ = np.split(wave, np.cumsum(lengths))  # without the intro
        instruments = []
        loudness = {}
        for request, part in zip(texts[2::2], parts):
            name, _, _, *notes = re.findall(r"\w+", request)
            loudness[name] = part.std() if len(part) else 0
            for note, third in zip(notes, np.array_split(part, NOTES_IN_SECTION)):
                instrument, heard = hear(third)
                instruments.append(instrument)
                right["notes"].append(heard == note)
        right["style"].append(f"style:{max(STYLES, key=instruments.count)}." in texts[0])
        right["loud_chorus"].append(loudness["Chorus"] > loudness["Verse"])
    return {"songs": len(right["style"])} | {name: round(float(np.mean(hits)), 3) for name, hits in right.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("write", "measure"))
    parser.add_argument("paths", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.action == "write":
        write(*arguments.paths)
    else:
        print(json.dumps(measure(*arguments.paths)))
