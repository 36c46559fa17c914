"""Writing a song as a type 1 MIDI file: a track of tempos and metres, then a track for each program."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import mido

from common.files import atomic
from modelw.song import DRUM_CHANNEL, DRUMS, Note, Song

CHANNELS = [channel for channel in range(16) if channel != DRUM_CHANNEL]
OFF, CHANGE, ON = range(3)  # the order within a tick

Timed = tuple[int, int, Any]  # tick, order, message


def _shortened(notes: list[Note]) -> list[Note]:
    """In order of time. A note ends where its pitch is struck again, as its note-off would silence the new one."""
    result: list[Note] = []
    later: dict[tuple[int, int], tuple[int, int]] = {}
    for note in sorted(notes, reverse=True):
        end = max(note.end, note.start + 1)
        if (key := (note.program, note.pitch)) in later:
            start, its_end = later[key]
            end = its_end if start == note.start else min(end, start)
        later[key] = note.start, end
        result.append(note._replace(end=end))
    return result[::-1]


def _parts(notes: list[Note]) -> dict[int, list[Timed]]:
    """Each program's messages. Past 15 programs, a new one takes the channel that falls silent first."""
    parts: dict[int, list[Timed]] = defaultdict(list)
    channels, busy_until = {DRUMS: DRUM_CHANNEL}, dict.fromkeys(range(16), -1)
    for start, end, pitch, velocity, program in _shortened(notes):
        if program not in channels:
            free = min(CHANNELS, key=busy_until.__getitem__)
            channels = {other: channel for other, channel in channels.items() if channel != free} | {program: free}
            change = mido.Message("program_change", channel=free, program=program)
            parts[program].append((start if busy_until[free] >= 0 else 0, CHANGE, change))
        channel = channels[program]
        busy_until[channel] = max(busy_until[channel], end)
        on = mido.Message("note_on", skip_checks=True, channel=channel, note=pitch, velocity=velocity)
        off = mido.Message("note_off", skip_checks=True, channel=channel, note=pitch, velocity=0)
        parts[program] += [(start, ON, on), (end, OFF, off)]
    return parts


def _track(messages: list[Timed]) -> mido.MidiTrack:
    track, now = mido.MidiTrack(), 0
    for tick, _, message in sorted(messages, key=lambda timed: timed[:2]):
        message.time, now = tick - now, tick
        track.append(message)
    return track


def write_midi(song: Song, path: Path) -> None:
    conductor = [(tick, ON, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))) for tick, bpm in song.tempos]
    for tick, (beats, unit) in song.metres:
        conductor.append((tick, CHANGE, mido.MetaMessage("time_signature", numerator=beats, denominator=unit)))
    tracks = [_track(conductor), *(_track(part) for _, part in sorted(_parts(song.notes).items()))]
    with atomic(path) as aside:
        mido.MidiFile(type=1, ticks_per_beat=round(song.division), tracks=tracks).save(aside)
