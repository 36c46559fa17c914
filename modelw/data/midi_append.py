"""Adds a model's new bars, or a new part, to the user's own MIDI file, whose events all stay as they are."""

from __future__ import annotations

import io
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mido

from common.io.files import atomic
from modelw.data.encoding import Bar, Encoding
from modelw.data.encoding_original import Original
from modelw.data.labels import family, name_of
from modelw.data.midi_playing import SUSTAIN
from modelw.data.midi_write import CHANGE, CHANNELS, OFF, ON, Timed, as_track, conductor_of, parts_of
from modelw.data.song import DIVISION, DRUM_CHANNEL, DRUMS, Note, Song, Unusable

VOLUME = 7  # the controller
DEFAULT_VOLUME = 100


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


def _timed(track: mido.MidiTrack) -> Iterator[tuple[int, Any]]:
    """Each message with its tick."""
    tick = 0
    for message in track:
        tick += message.time
        yield tick, message


def _is_strike(message: Any) -> bool:
    return message.type == "note_on" and message.velocity > 0


def _quarters(bars: Sequence[Bar]) -> float:
    return sum(4 * bar.metre[0] / bar.metre[1] for bar in bars)


def _cut(track: mido.MidiTrack, end: int) -> mido.MidiTrack:
    """The events before the tick `end`. Keys and pedals that are still down are released there."""
    kept: list[Timed] = []
    keys: Counter[tuple[int, int]] = Counter()  # by channel and pitch
    pedals: dict[int, int] = {}
    for tick, message in _timed(track):
        if tick >= end or message.type == "end_of_track":
            break
        kept.append((tick, OFF, message.copy()))  # all of one order, so that they keep their own
        if _is_strike(message):
            keys[message.channel, message.note] += 1
        elif message.type in ("note_on", "note_off") and keys[message.channel, message.note]:
            keys[message.channel, message.note] -= 1
        elif message.is_cc(SUSTAIN):
            pedals[message.channel] = message.value
    for channel, pitch in keys.elements():
        kept.append((end, OFF, mido.Message("note_off", channel=channel, note=pitch)))
    for channel in (channel for channel, value in pedals.items() if value):
        kept.append((end, OFF, mido.Message("control_change", channel=channel, control=SUSTAIN, value=0)))
    return as_track(kept)


def _faded_volumes(tracks: Sequence[mido.MidiTrack]) -> dict[int, int]:
    """The usual volume of each channel that ends at under half of it, as after a fade-out."""
    volumes: dict[int, int] = {}
    at_notes: dict[int, list[int]] = defaultdict(list)
    for _, message in sorted((pair for track in tracks for pair in _timed(track)), key=lambda pair: pair[0]):
        if message.is_cc(VOLUME):
            volumes[message.channel] = message.value
        elif _is_strike(message):
            at_notes[message.channel].append(volumes.get(message.channel, DEFAULT_VOLUME))
    usual = {channel: statistics.median_high(at_notes[channel] or [DEFAULT_VOLUME]) for channel in volumes}
    return {channel: volume for channel, volume in usual.items() if volumes[channel] < volume / 2}


def _new_track(program: int, part: list[Timed], faded: dict[int, int]) -> mido.MidiTrack:
    """A named track, which turns its channels up again if the piece left them `faded`."""
    first_ticks: dict[int, int] = {}
    for tick, order, message in part:
        if order == ON:
            first_ticks.setdefault(message.channel, tick)
    extra: list[Timed] = [(0, OFF, mido.MetaMessage("track_name", name=f"{name_of(program)} (modelw)"))]
    for channel in sorted(first_ticks.keys() & faded.keys()):
        volume = mido.Message("control_change", channel=channel, control=VOLUME, value=faded[channel])
        extra.append((first_ticks[channel], CHANGE, volume))
    return as_track(extra + part)


def _save(tracks: list[mido.MidiTrack], ticks_per_beat: int, path: Path) -> None:
    with atomic(path) as temporary:
        mido.MidiFile(type=1, ticks_per_beat=ticks_per_beat, tracks=tracks).save(temporary)


def _own_program(opening: Song, program: int) -> int:
    """The piece's most played program of the same family. The original encoding knows only families."""
    counts = Counter(note.program for note in opening.notes if family(note.program) == family(program))
    return max(counts, key=lambda candidate: counts[candidate], default=program)


def _new_bars(opening: Song, whole: Song, encoding: Encoding, from_bar: int | None) -> tuple[Song, int]:
    """The new bars of the decoded song `whole` in the ticks of `opening`, and their first tick."""
    bars = encoding.bars(opening)
    quarters = _quarters(bars[: from_bar - 1] if from_bar else bars)
    first_tick = round(quarters * DIVISION)
    join = quarters * opening.division
    notes = [note for note in whole.notes if note.start >= first_tick]
    if isinstance(encoding, Original):
        programs = {program: _own_program(opening, program) for program in {note.program for note in notes}}
        notes = [note._replace(program=programs[note.program]) for note in notes]
        if not from_bar:  # its bars are of equal duration, so tempo changes move them
            bar_ticks = 4 * opening.division
            join = (max(note.start for note in opening.notes) // bar_ticks + 1) * bar_ticks

    def moved(tick: int) -> int:
        return round(join + (tick - first_tick) * opening.division / DIVISION)

    new = Song(
        notes=[note._replace(start=moved(note.start), end=moved(note.end)) for note in notes],
        tempos=[(moved(tick), bpm) for tick, bpm in whole.tempos if tick >= first_tick],
        metres=[(moved(tick), metre) for tick, metre in whole.metres if tick >= first_tick],
    )
    return new, round(join)


def write_appended(
    midi: mido.MidiFile, opening: Song, whole: Song, encoding: Encoding, path: Path, from_bar: int | None = None
) -> None:
    """Writes `midi`, which was read as `opening`, with a new track for each program of the bars that `whole` adds.

    With `from_bar` they take the place of that bar and all later ones.
    """
    new, join = _new_bars(opening, whole, encoding, from_bar)
    tracks = [_cut(track, join) if from_bar else track for track in midi.tracks]
    faded = _faded_volumes(tracks)
    changes = conductor_of(new)
    if changes:
        tracks[0] = mido.merge_tracks([tracks[0], as_track(changes)])
    parts = parts_of(new.notes, opening.channels)
    tracks += [_new_track(program, parts[program], faded) for program in sorted(parts)]
    _save(tracks, midi.ticks_per_beat, path)


def free_channels(piece: Song) -> list[int]:
    return [channel for channel in CHANNELS if channel not in piece.channels]


def in_ticks_of(piece: Song, part: Song) -> list[Note]:
    scale = piece.division / part.division
    return [note._replace(start=round(note.start * scale), end=round(note.end * scale)) for note in part.notes]


def write_with_part(midi: mido.MidiFile, piece: Song, part: Song, path: Path) -> None:
    """Writes `midi`, which was read as `piece`, with a track for `part`. Only drums share a channel with the piece."""
    last_used: dict[int, int] = defaultdict(lambda: -1)  # even a channel without notes may have been set up
    for track in midi.tracks:
        for tick, message in _timed(track):
            if not message.is_meta and hasattr(message, "channel"):
                last_used[message.channel] = max(last_used[message.channel], tick)

    tracks = list(midi.tracks)
    for program, messages in parts_of(in_ticks_of(piece, part), piece.channels).items():
        channel = DRUM_CHANNEL if program == DRUMS else min(free_channels(piece), key=lambda free: last_used[free])
        messages = [(tick, order, message.copy(channel=channel)) for tick, order, message in messages]
        faded = {} if channel in piece.channels else _faded_volumes(midi.tracks)
        tracks.append(_new_track(program, messages, faded))
    _save(tracks, midi.ticks_per_beat, path)
