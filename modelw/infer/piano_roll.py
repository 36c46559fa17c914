"""Draws a song as a piano roll: bars and beats across, pitch up, and the drums in a strip of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.io.files import atomic
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.labels import name_of
from modelw.data.song import COMMON_TIME, DRUMS, Metre, Note, Song

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_BAR_NUMBERS = 32
MAX_BARS_WITH_BEATS = 64
BLACK_KEYS = (1, 3, 6, 8, 10)
_KIT = (
    "kick_2 kick side_stick snare clap snare_2 low_floor_tom closed_hi-hat high_floor_tom pedal_hi-hat low_tom "
    "open_hi-hat low-mid_tom high-mid_tom crash high_tom ride china ride_bell tambourine splash cowbell crash_2 "
    "vibraslap ride_2 high_bongo low_bongo muted_conga high_conga low_conga high_timbale low_timbale high_agogo "
    "low_agogo cabasa maracas short_whistle long_whistle short_guiro long_guiro claves high_wood_block low_wood_block "
    "muted_cuica open_cuica muted_triangle open_triangle"
)
DRUM_NAMES = {pitch: name.replace("_", " ") for pitch, name in enumerate(_KIT.split(), 35)}
OLD_ALPHA = 0.4  # of the piece's own notes, beside new ones


def _bars(song: Song) -> list[tuple[float, Metre]]:
    """Each bar's start in quarter notes, and its metre. One more follows the end of the last note."""
    metres = [bar.metre for bar in Multitrack().bars(song)] or [COMMON_TIME]
    end = max((note.end for note in song.notes), default=1) / song.division
    bars = []
    start = 0.0
    for beats, unit in itertools.chain(metres, itertools.repeat(metres[-1])):
        bars.append((start, (beats, unit)))
        if start >= end:
            break
        start += 4 * beats / unit
    return bars


def _draw_grid(axes: Axes, bars: Sequence[tuple[float, Metre]]) -> None:
    """Numbered bar lines, with the metre where it changes, and a fainter line for each beat."""
    every = math.ceil((len(bars) - 1) / MAX_BAR_NUMBERS)
    starts = [start for start, _ in bars]
    labels = []
    shown = None
    for index in range(0, len(bars) - 1, every):
        beats, unit = bars[index][1]
        labels.append(f"{index + 1}" if shown == (beats, unit) else f"{index + 1}\n{beats}/{unit}")
        shown = (beats, unit)
    axes.set_xticks(starts[:-1:every], labels)
    axes.set_xlim(0, starts[-1])
    lines: dict[str, Any] = {"ymin": 0, "ymax": 1, "transform": axes.get_xaxis_transform(), "zorder": 1}
    axes.vlines(starts, color="0.45", linewidth=0.7, **lines)
    if len(bars) <= MAX_BARS_WITH_BEATS + 1:
        ticks = [start + 4 * beat / unit for start, (beats, unit) in bars[:-1] for beat in range(1, beats)]
        axes.vlines(ticks, color="0.82", linewidth=0.5, **lines)


def _draw_keys(axes: Axes, pitches: Collection[int]) -> None:
    keys = range(min(pitches, default=60) // 12 * 12, max(pitches, default=72) + 2)
    for key in keys:
        if key % 12 in BLACK_KEYS:
            axes.axhspan(key - 0.5, key + 0.5, color="0.95", linewidth=0, zorder=0)
    axes.set_yticks(keys[::12], [f"C{key // 12 - 1}" for key in keys[::12]])
    axes.set_ylim(keys.start - 1, keys.stop)


def _colours(programs: Sequence[int]) -> dict[int, Any]:
    import matplotlib

    if len(programs) <= 10:
        return dict(zip(programs, map(matplotlib.colormaps["tab10"], range(10))))
    turbo = matplotlib.colormaps["turbo"]
    return {program: turbo(index / (len(programs) - 1)) for index, program in enumerate(programs)}


def piano_roll(song: Song, new: Collection[Note] = ()) -> Figure:
    """Each instrument has its own colour. The `new` notes have a black edge, and the others are then pale."""
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    bars = _bars(song)
    drums = sorted({note.pitch for note in song.notes if note.program == DRUMS})
    heights = [5, 0.12 * (len(drums) + 2)] if drums else [5]  # in inches
    figure = Figure(figsize=(min(max(12, len(bars) / 2), 36), 1 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _draw_keys(panels[0], [note.pitch for note in song.notes if note.program != DRUMS])
    if drums:
        panels[1].set_yticks(range(len(drums)), [DRUM_NAMES.get(pitch, str(pitch)) for pitch in drums], fontsize=7)
        panels[1].set_ylim(-1, len(drums))
    for panel in panels:
        _draw_grid(panel, bars)

    def outline(note: Note) -> list[tuple[float, float]]:
        row = drums.index(note.pitch) if note.program == DRUMS else note.pitch
        left = note.start / song.division
        right = left + 0.2 if note.program == DRUMS else max(note.end / song.division, left + 0.05)
        return [(left, row - 0.45), (right, row - 0.45), (right, row + 0.45), (left, row + 0.45)]

    new_onsets = {(note.start, note.pitch, note.program) for note in new}
    colours = _colours(sorted({note.program for note in song.notes}))
    legend = []
    for program, colour in colours.items():
        name = name_of(program).replace("_", " ")
        legend.append(Patch(facecolor=colour, label=name))
        own = [note for note in song.notes if note.program == program]
        old = [outline(note) for note in own if (note.start, note.pitch, program) not in new_onsets]
        marked = [outline(note) for note in own if (note.start, note.pitch, program) in new_onsets]
        panel = panels[-1 if program == DRUMS else 0]
        alpha = OLD_ALPHA if new else 1
        look: dict[str, Any] = {"facecolor": colour, "linewidth": 0.6}
        panel.add_collection(PolyCollection(old, edgecolor="white", alpha=alpha, label=name, zorder=2, **look))
        panel.add_collection(PolyCollection(marked, edgecolor="black", label=f"{name}, new", zorder=3, **look))
    if new:
        legend.append(Patch(facecolor="white", edgecolor="black", label="new notes"))
    if legend:
        figure.legend(handles=legend, loc="outside right upper", ncols=math.ceil(len(legend) / 28))
    panels[0].set_title(f"{len(song.notes)} notes at {song.bpm:.0f} BPM")
    panels[-1].set_xlabel("bar")
    return figure


def draw_piano_roll(song: Song, path: Path, new: Collection[Note] = ()) -> None:
    figure = piano_roll(song, new)
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120)
