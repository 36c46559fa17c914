"""Writing a song as a type 1 MIDI file: a track of tempos and metres, then a track for each program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mido

from common.io.files import atomic
from common.io.outputs import starts_with
from modelw.data.midi_playing import RESET_CONTROLLERS
from modelw.data.song import DRUM_CHANNEL, DRUMS, Note, Song

CHANNELS = [channel for channel in range(16) if channel != DRUM_CHANNEL]
OFF, CHANGE, ON = range(3)  # the order within a tick

is_midi = starts_with(b"MThd")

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


def parts_of(notes: list[Note], in_use: Mapping[int, int]) -> dict[int, list[Timed]]:
    """Each program's messages. Past 15 programs, a new one takes the channel that falls silent first.

    `in_use` has the last program on each channel of a piece that the notes follow. Such a program keeps its channel.
    """
    parts: dict[int, list[Timed]] = defaultdict(list)
    earlier = {program: channel for channel, program in in_use.items()}
    melodic = [channel for channel in CHANNELS if in_use.get(channel) != DRUMS] or CHANNELS
    channels = {DRUMS: earlier.get(DRUMS, DRUM_CHANNEL)}  # by program
    busy_until = {channel: 0 if channel in in_use else -1 for channel in range(16)}  # -1 until it is first used
    for start, end, pitch, velocity, program in _shortened(notes):
        if program not in channels:
            free = earlier.get(program)
            if free is None or free in channels.values():
                free = min(melodic, key=lambda channel: busy_until[channel])
            channels = {other: channel for other, channel in channels.items() if channel != free}
            channels[program] = free
            # A piece may set up even the channels that it leaves silent, so there the change comes with the note.
            change_tick = start if in_use or busy_until[free] >= 0 else 0
            if in_use:  # the piece may have ended with the pedal down, or a note bent
                reset = mido.Message("control_change", channel=free, control=RESET_CONTROLLERS)
                parts[program].append((change_tick, CHANGE, reset))
            change = mido.Message("program_change", channel=free, program=program)
            parts[program].append((change_tick, CHANGE, change))
        channel = channels[program]
        busy_until[channel] = max(busy_until[channel], end)
        on = mido.Message("note_on", skip_checks=True, channel=channel, note=pitch, velocity=velocity)
        off = mido.Message("note_off", skip_checks=True, channel=channel, note=pitch, velocity=0)
        parts[program] += [(start, ON, on), (end, OFF, off)]
    return parts


def as_track(messages: list[Timed]) -> mido.MidiTrack:
    """Sorts the messages, and gives each its time since the one before."""
    track = mido.MidiTrack()
    now = 0
    for tick, _, message in sorted(messages, key=lambda timed: timed[:2]):
        message.time = tick - now
        now = tick
        track.append(message)
    return track


def conductor_of(song: Song) -> list[Timed]:
    """The messages for the tempos and metres."""
    conductor: list[Timed] = []
    for tick, bpm in song.tempos:
        conductor.append((tick, ON, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm))))
    for tick, (beats, unit) in song.metres:
        conductor.append((tick, CHANGE, mido.MetaMessage("time_signature", numerator=beats, denominator=unit)))
    return conductor


def write_midi(song: Song, path: Path) -> None:
    tracks = [as_track(conductor_of(song))]
    parts = parts_of(song.notes, in_use={})
    for program in sorted(parts):
        tracks.append(as_track(parts[program]))
    with atomic(path) as temporary:
        mido.MidiFile(type=1, ticks_per_beat=round(song.division), tracks=tracks).save(temporary)
