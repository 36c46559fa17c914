"""Recordings with lyrics, and muse_sft.prepare's cases for tests/test_rules.py."""

import numpy as np
import soundfile
import torch

from tests.support import Refused, Writes


def write_recording(path, seconds, seed, lrc=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, round(24000 * seconds)), 24000)
    path.with_suffix(".lrc").write_text(lrc or f"[00:00.20][Verse]\n[00:00.20]word {seed}\n")


def with_mucodec_codes(folder, count=4):
    """Songs of a second, each with 25 codes from 100 x its number on."""
    for number in range(count):
        write_recording(folder / f"songs/{number}.wav", 1, number)
        torch.save(100 * number + torch.arange(25).view(1, 1, -1), folder / f"songs/{number}.pt")
    return ["--data", folder / "songs", "--codec=mucodec", "--phonemes=false", "--style=pop", "--output_dir"]


def rows(folder):
    flags = with_mucodec_codes(folder)
    return Writes("rows", lambda path: [*flags, path], files=["train.jsonl", "val.jsonl"])


def songs_without_lyrics(folder):
    flags = [*with_mucodec_codes(folder), "rows"]
    for number in range(3):
        (folder / f"songs/{number}.lrc").unlink()
    return Refused(flags, "3 of 4 recordings", [*flags, "--max_bad_share=0.75"])


def codes_of_another_recording(folder):
    flags = [*with_mucodec_codes(folder), "rows"]
    write_recording(folder / "songs/0.wav", 3, 0)
    return Refused([*flags, "--max_bad_share=0"], "does not hold the mucodec codes", flags)


PREPARE_CASES = {
    "writes": rows,
    "held_out": "It makes its own split, by a hash of each song's lyrics: see test_songs.py.",
    "dropped": songs_without_lyrics,
    "derived": codes_of_another_recording,
}
