"""Adds a model's new bars, or new parts, to the user's own MIDI file, whose events all stay as they are."""

from __future__ import annotations

import io
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mido

from common.cli import log
from common.io.files import atomic
from modelw.data.encoding import Bar, Encoding
from modelw.data.encoding_original import Original
from modelw.data.labels import family, name_of
from modelw.data.midi_playing import SUSTAIN
from modelw.data.midi_write import CHANGE, CHANNELS, OFF, ON, Timed, as_track, conductor_of, parts_of
from modelw.data.song import DIVISION, DRUM_CHANNEL, DRUMS, Note, Song, Unusable

DEFAULT_LEVELS = {7: 100, 11: 127}  # of the controllers that a fade-out lowers: volume and expression
MASTER_VOLUME = (4, 1)  # in a universal real-time sysex, after the device's number
OVERHANG_QUARTERS = 1 / 4  # a last note that ends this soon after the bar line does not put off the new bars

Level = tuple[int | None, int | None]  # a channel and its controller, or both None for the master volume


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


def timed(track: mido.MidiTrack) -> Iterator[tuple[int, Any]]:
    """Each message with its tick."""
    tick = 0
    for message in track:
        tick += message.time
        yield tick, message


def is_strike(message: Any) -> bool:
    return message.type == "note_on" and message.velocity > 0


def quarters_of(bars: Sequence[Bar]) -> float:
    return sum(4 * bar.metre[0] / bar.metre[1] for bar in bars)


def _cut(track: mido.MidiTrack, end: int) -> mido.MidiTrack:
    """The events before the tick `end`. Keys and pedals that are still down are released there."""
    kept: list[Timed] = []
    keys: Counter[tuple[int, int]] = Counter()  # by channel and pitch
    pedals: dict[int, int] = {}
    for tick, message in timed(track):
        if tick >= end or message.type == "end_of_track":
            break
        kept.append((tick, OFF, message.copy()))  # all of one order, so that they keep their own
        if is_strike(message):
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


def _level_set_by(message: Any) -> tuple[Level, int] | None:
    if message.type == "control_change" and message.control in DEFAULT_LEVELS:
        return (message.channel, message.control), message.value
    if message.type == "sysex" and len(message.data) == 6 and message.data[0] == 0x7F:
        return ((None, None), message.data[5]) if message.data[2:4] == MASTER_VOLUME else None
    return None


def _faded_on_one_port(tracks: Sequence[mido.MidiTrack]) -> dict[Level, int]:
    levels: dict[Level, int] = {}
    at_notes: dict[Level, list[int]] = defaultdict(list)
    for _, message in sorted((pair for track in tracks for pair in timed(track)), key=lambda pair: pair[0]):
        if change := _level_set_by(message):
            levels[change[0]] = change[1]
        elif is_strike(message):
            at_notes[None, None].append(levels.get((None, None), 127))
            for control, default in DEFAULT_LEVELS.items():
                at_notes[message.channel, control].append(levels.get((message.channel, control), default))
    faded = {}
    for level, last in levels.items():
        usual = statistics.median_high(at_notes[level] or [DEFAULT_LEVELS.get(level[1] or 0, 127)])
        if last < usual / 2:
            faded[level] = usual
    return faded


def _faded_levels(tracks: Sequence[mido.MidiTrack]) -> dict[Level, int]:
    """The usual value of each level that ends at under half of it, as after a fade-out, on any port."""
    by_port = defaultdict(list)
    for track in tracks:
        by_port[next((message.port for message in track if message.type == "midi_port"), 0)].append(track)
    return {level: usual for on_port in by_port.values() for level, usual in _faded_on_one_port(on_port).items()}


def _new_track(program: int, part: list[Timed], faded: dict[Level, int]) -> mido.MidiTrack:
    """A named track, which turns its channels up again if the piece left them `faded`."""
    first_ticks: dict[int, int] = {}
    for tick, order, message in part:
        if order == ON:
            first_ticks.setdefault(message.channel, tick)
    extra: list[Timed] = [(0, OFF, mido.MetaMessage("track_name", name=f"{name_of(program)} (modelw)"))]
    for (channel, control), usual in faded.items():
        if channel is None:
            master = mido.Message("sysex", data=(0x7F, 0x7F, *MASTER_VOLUME, 0, usual))
            extra.append((min(first_ticks.values()), CHANGE, master))
        elif channel in first_ticks:
            level = mido.Message("control_change", channel=channel, control=control, value=usual)
            extra.append((first_ticks[channel], CHANGE, level))
    return as_track(extra + part)


def _save(tracks: list[mido.MidiTrack], ticks_per_beat: int, path: Path) -> None:
    with atomic(path) as temporary:
        mido.MidiFile(type=1, ticks_per_beat=ticks_per_beat, tracks=tracks).save(temporary)


def own_program(opening: Song, program: int) -> int:
    """The piece's most played program of the same family. The original encoding knows only families."""
    counts = Counter(note.program for note in opening.notes if family(note.program) == family(program))
    return max(counts, key=lambda candidate: counts[candidate], default=program)


def _last_effect(tracks: Sequence[mido.MidiTrack], division: float) -> float:
    """The last tick at which the piece changes a sound: by a note's end, a controller, a bend or a tempo."""
    ticks = [0.0]
    for track in tracks:
        for tick, message in timed(track):
            if message.type in ("note_on", "note_off"):
                ticks.append(tick - OVERHANG_QUARTERS * division)
            elif not message.is_meta or message.type in ("set_tempo", "time_signature"):
                ticks.append(tick)
    return max(ticks)


def _bar_line_after(piece: Song, bar_line: float, tick: float) -> float:
    """The first bar line from `tick` on, given an earlier one."""
    metre_start, (beats, unit) = piece.metres[-1]
    start = max(bar_line, metre_start)
    bar_ticks = 4 * piece.division * beats / unit
    return start + max(0, math.ceil((tick - start) / bar_ticks)) * bar_ticks


def _in_force(changes: Sequence[tuple[int, Any]], tick: int) -> list[tuple[int, Any]]:
    """The changes from `tick` on, starting with the value that holds there."""
    earlier = [value for start, value in changes if start <= tick]
    return [(tick, earlier[-1]), *((start, value) for start, value in changes if start > tick)]


def _new_bars(opening: Song, whole: Song, encoding: Encoding, from_bar: int | None, end: float) -> tuple[Song, int]:
    """The new bars of the decoded song `whole` in the ticks of `opening`, and their first tick.

    They wait for the tick `end`, up to which the piece's own events would act on them.
    """
    bars = encoding.bars(opening)
    quarters = quarters_of(bars[: from_bar - 1] if from_bar else bars)
    first_tick = round(quarters * DIVISION)
    join = quarters * opening.division
    notes = [note for note in whole.notes if note.start >= first_tick]
    tempos = [change for change in whole.tempos if change[0] >= first_tick]
    metres = [change for change in whole.metres if change[0] >= first_tick]
    if isinstance(encoding, Original):
        programs = {program: own_program(opening, program) for program in {note.program for note in notes}}
        notes = [note._replace(program=programs[note.program]) for note in notes]
        if not from_bar:  # its bars are of equal duration, so tempo changes move them
            bar_ticks = 4 * opening.division
            join = (max(note.start for note in opening.notes) // bar_ticks + 1) * bar_ticks

    # The model has read the piece up to its last onset's bar. A later tempo or metre is undone for the new bars.
    if not from_bar:
        if opening.tempos[-1][0] >= join:
            tempos = _in_force(whole.tempos, first_tick)
        if opening.metres[-1][0] >= join:
            metres = _in_force(whole.metres, first_tick)
        if end > join:
            later = _bar_line_after(opening, join, end)
            log.note(f"The new bars wait {(later - join) / opening.division:g} quarter notes for the piece to end.")
            join = later

    def moved(tick: int) -> int:
        return round(join + (tick - first_tick) * opening.division / DIVISION)

    # A note of the piece that overhangs would end a new one of its pitch, so that starts after it.
    last_end = join if from_bar else join + OVERHANG_QUARTERS * opening.division
    overhanging = {(note.program, note.pitch): note.end for note in opening.notes if join < note.end <= last_end}
    new_notes = []
    for note in notes:
        start = max(moved(note.start), overhanging.get((note.program, note.pitch), 0))
        new_notes.append(note._replace(start=start, end=max(start, moved(note.end))))
    new = Song(
        notes=new_notes,
        tempos=[(moved(tick), bpm) for tick, bpm in tempos],
        metres=[(moved(tick), metre) for tick, metre in metres],
    )
    return new, round(join)


def write_appended(
    midi: mido.MidiFile, opening: Song, whole: Song, encoding: Encoding, path: Path, from_bar: int | None = None
) -> list[Note]:
    """Writes `midi`, which was read as `opening`, with a new track for each program of the bars that `whole` adds.

    With `from_bar` they take the place of that bar and all later ones. Returns the new notes, in the piece's ticks.
    """
    new, join = _new_bars(opening, whole, encoding, from_bar, _last_effect(midi.tracks, opening.division))
    tracks = [_cut(track, join) if from_bar else track for track in midi.tracks]
    faded = _faded_levels(tracks)
    changes = conductor_of(new)
    if changes:
        tracks[0] = mido.merge_tracks([tracks[0], as_track(changes)])
    parts = parts_of(new.notes, opening.channels)
    tracks += [_new_track(program, parts[program], faded) for program in sorted(parts)]
    _save(tracks, midi.ticks_per_beat, path)
    return new.notes


def free_channels(piece: Song) -> list[int]:
    return [channel for channel in CHANNELS if channel not in piece.channels]


def in_ticks_of(piece: Song, notes: Sequence[Note]) -> list[Note]:
    """Decoded notes, moved to the piece's time division."""
    scale = piece.division / DIVISION
    return [note._replace(start=round(note.start * scale), end=round(note.end * scale)) for note in notes]


def write_with_parts(midi: mido.MidiFile, piece: Song, notes: list[Note], path: Path) -> None:
    """Writes `midi`, which was read as `piece`, with a track for each program of `notes`.

    Only drums share a channel with the piece.
    """
    last_used: dict[int, int] = defaultdict(lambda: -1)  # even a channel without notes may have been set up
    for track in midi.tracks:
        for tick, message in timed(track):
            if not message.is_meta and hasattr(message, "channel"):
                last_used[message.channel] = max(last_used[message.channel], tick)

    tracks = list(midi.tracks)
    free = sorted(free_channels(piece), key=lambda channel: last_used[channel])
    for program in sorted({note.program for note in notes}):
        channel = DRUM_CHANNEL if program == DRUMS else free.pop(0)
        messages = parts_of([note for note in notes if note.program == program], piece.channels)[program]
        messages = [(tick, order, message.copy(channel=channel)) for tick, order, message in messages]
        faded = {} if channel in piece.channels else _faded_levels(midi.tracks)
        faded.pop((None, None), None)  # the part fades with its piece
        tracks.append(_new_track(program, messages, faded))
    _save(tracks, midi.ticks_per_beat, path)
