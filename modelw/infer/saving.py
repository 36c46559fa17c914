"""Saves a sampled song as a MIDI file, alone or within the user's piece."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from modelw.data.encoding import Encoding
from modelw.data.midi_append import in_ticks_of, open_to_append, write_appended, write_with_parts
from modelw.data.midi_read import read_midi
from modelw.data.midi_rewrite import Gap, write_rewritten
from modelw.data.midi_write import write_midi
from modelw.data.song import Note, Unusable
from modelw.infer.form import Form

if TYPE_CHECKING:
    from modelw.infer.decoding import Piece


def write_song(result: Piece, encoding: Encoding, form: Form, source: Path | None, path: Path) -> list[Note]:
    """The file `source` is kept as it is, and gains the new bars or notes. Returns those, in the output's ticks."""
    if not source:
        write_midi(encoding.decode(result.ids), path)
        return []
    piece = read_midi(source, encoding.as_played)
    try:
        midi = open_to_append(source)
    except Unusable:  # `Prompt.opening` has said so
        midi = None
    if not form.edits:
        whole = encoding.decode(result.ids)
        if midi:
            return write_appended(midi, piece, whole, encoding, path, form.from_bar)
        write_midi(whole, path)
        return result.notes

    assert form.from_bar and form.bars and form.programs
    new = in_ticks_of(piece, result.notes)
    gap = Gap.of(piece, form.from_bar, form.bars, form.programs if form.rewrites else ())
    if not midi:
        write_midi(replace(piece, notes=gap.kept(piece) + new), path)
    elif form.rewrites:
        new = write_rewritten(midi, piece, gap, new, path)
    else:
        write_with_parts(midi, piece, new, path)
    return new
