"""Writing a song as a type 1 MIDI file: a track of tempos and metres, then a track for each program."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import mido

from common.io.files import atomic
from modelw.data.song import DRUM_CHANNEL, DRUMS, Note, Song

CHANNELS = [channel for channel in range(16) if channel != DRUM_CHANNEL]
OFF, CHANGE, ON = range(3)  # the order within a tick

Timed = tuple[int, int, Any]  # tick, order, message


def _shortened(notes: list[Note]) -> list[Note]:
    """In order of time. A note ends where its pitch is struck again, as its note-off would silence the new one."""
    result: list[Note] = []
    next_strike: dict[tuple[int, int], tuple[int, int]] = {}  # by program and pitch: its start and end
    for note in sorted(notes, reverse=True):
        key = (note.program, note.pitch)
        end = max(note.end, note.start + 1)
        if key in next_strike:
            next_start, next_end = next_strike[key]
            end = next_end if next_start == note.start else min(end, next_start)
        next_strike[key] = (note.start, end)
        result.append(note._replace(end=end))
    return result[::-1]


def _parts(notes: list[Note]) -> dict[int, list[Timed]]:
    """Each program's messages. Past 15 programs, a new one takes the channel that falls silent first."""
    parts: dict[int, list[Timed]] = defaultdict(list)
    channels = {DRUMS: DRUM_CHANNEL}  # by program
    busy_until = dict.fromkeys(range(16), -1)  # by channel; -1 until it is first used
    for start, end, pitch, velocity, program in _shortened(notes):
        if program not in channels:
            free = min(CHANNELS, key=lambda channel: busy_until[channel])
            channels = {other: channel for other, channel in channels.items() if channel != free}
            channels[program] = free
            change_tick = start if busy_until[free] >= 0 else 0
            change = mido.Message("program_change", channel=free, program=program)
            parts[program].append((change_tick, CHANGE, change))
        channel = channels[program]
        busy_until[channel] = max(busy_until[channel], end)
        on = mido.Message("note_on", skip_checks=True, channel=channel, note=pitch, velocity=velocity)
        off = mido.Message("note_off", skip_checks=True, channel=channel, note=pitch, velocity=0)
        parts[program] += [(start, ON, on), (end, OFF, off)]
    return parts


def _track(messages: list[Timed]) -> mido.MidiTrack:
    """Sorts the messages, and gives each its time since the one before."""
    track = mido.MidiTrack()
    now = 0
    for tick, _, message in sorted(messages, key=lambda timed: timed[:2]):
        message.time = tick - now
        now = tick
        track.append(message)
    return track


def write_midi(song: Song, path: Path) -> None:
    conductor: list[Timed] = []
    for tick, bpm in song.tempos:
        conductor.append((tick, ON, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))))
    for tick, (beats, unit) in song.metres:
        conductor.append((tick, CHANGE, mido.MetaMessage("time_signature", numerator=beats, denominator=unit)))
    tracks = [_track(conductor)]
    parts = _parts(song.notes)
    for program in sorted(parts):
        tracks.append(_track(parts[program]))
    with atomic(path) as temporary:
        mido.MidiFile(type=1, ticks_per_beat=round(song.division), tracks=tracks).save(temporary)
