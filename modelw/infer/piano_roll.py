"""A song as a picture: time across, pitch up, a colour for each instrument family."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from common.io.files import atomic
from modelw.data.labels import FAMILIES, family
from modelw.data.song import Song


def draw(song: Song, path: Path) -> None:
    seconds = song.clock()
    figure = Figure(figsize=(12, 5), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(FAMILIES):
        notes = [note for note in song.notes if family(note.program) == name]
        if not notes:
            continue
        pitches = [note.pitch for note in notes]
        starts = [seconds(note.start) for note in notes]
        ends = [seconds(note.end) for note in notes]
        shade, hue = divmod(number, 10)  # tab20 has ten hues, each dark and then light
        colour = "black" if name == "drums" else matplotlib.colormaps["tab20"](2 * hue + shade)
        axes.hlines(pitches, starts, ends, colors=[colour], linewidth=3, label=name)
    axes.set(xlabel="seconds", ylabel="MIDI pitch", title=f"{len(song.notes)} notes at {song.bpm:.0f} BPM")
    if song.notes:
        figure.legend(loc="outside right upper")
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120)
