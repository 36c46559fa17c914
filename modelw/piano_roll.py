"""A song as a picture: time across, pitch up, a colour for each instrument family."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from common.files import atomic
from modelw.labels import FAMILIES, family
from modelw.song import Song


def draw(song: Song, path: Path) -> None:
    figure, seconds = Figure(figsize=(12, 5), layout="constrained"), song.clock()
    axes = figure.subplots()
    for number, name in enumerate(FAMILIES):
        if notes := [note for note in song.notes if family(note.program) == name]:
            starts, ends = ([seconds(note[edge]) for note in notes] for edge in (0, 1))
            colour = "black" if name == "drums" else matplotlib.colormaps["tab20"](number % 10 * 2 + number // 10)
            axes.hlines([note.pitch for note in notes], starts, ends, colors=[colour], linewidth=3, label=name)
    axes.set(xlabel="seconds", ylabel="MIDI pitch", title=f"{len(song.notes)} notes at {song.bpm:.0f} BPM")
    if song.notes:
        figure.legend(loc="outside right upper")
    with atomic(path) as aside:
        figure.savefig(aside, format="png", dpi=120)
