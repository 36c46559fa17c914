"""Adds a model's new bars to the user's own MIDI file, whose events all stay as they are."""

from __future__ import annotations

import io
from pathlib import Path

import mido

from common.io.files import atomic
from modelw.data.encoding import Encoding
from modelw.data.encoding_original import Original
from modelw.data.midi_write import as_track, conductor_of, parts_of
from modelw.data.song import DIVISION, Song, Unusable


def open_to_append(path: Path) -> mido.MidiFile:
    """Raises Unusable if the file cannot be written again event for event."""
    try:
        midi = mido.MidiFile(path)
        midi.save(file=io.BytesIO())
    except Exception as error:  # mido raises nearly any type
        raise Unusable(f"it is not a standard MIDI file ({error or type(error).__name__})") from None
    if midi.type == 2 or midi.ticks_per_beat <= 0:
        raise Unusable("it is of type 2, or in SMPTE time")
    return midi


def _new_bars(opening: Song, whole: Song, encoding: Encoding) -> Song:
    """What `whole`, a decoded song, has after the bars of `opening`, in the ticks of `opening`."""
    quarters = sum(4 * bar.metre[0] / bar.metre[1] for bar in encoding.bars(opening))
    first_tick = round(quarters * DIVISION)
    join = quarters * opening.division
    if isinstance(encoding, Original):  # its bars are of equal duration, so tempo changes move them
        bar_ticks = 4 * opening.division
        join = (max(note.start for note in opening.notes) // bar_ticks + 1) * bar_ticks

    def moved(tick: int) -> int:
        return round(join + (tick - first_tick) * opening.division / DIVISION)

    notes = [note for note in whole.notes if note.start >= first_tick]
    return Song(
        notes=[note._replace(start=moved(note.start), end=moved(note.end)) for note in notes],
        tempos=[(moved(tick), bpm) for tick, bpm in whole.tempos if tick >= first_tick],
        metres=[(moved(tick), metre) for tick, metre in whole.metres if tick >= first_tick],
    )


def write_appended(midi: mido.MidiFile, opening: Song, whole: Song, encoding: Encoding, path: Path) -> None:
    """Writes `midi`, which was read as `opening`, with a new track for each program of the bars that `whole` adds."""
    new = _new_bars(opening, whole, encoding)
    tracks = list(midi.tracks)
    changes = conductor_of(new)
    if changes:
        tracks[0] = mido.merge_tracks([tracks[0], as_track(changes)])
    parts = parts_of(new.notes, opening.channels)
    tracks += [as_track(parts[program]) for program in sorted(parts)]
    with atomic(path) as temporary:
        mido.MidiFile(type=1, ticks_per_beat=midi.ticks_per_beat, tracks=tracks).save(temporary)
