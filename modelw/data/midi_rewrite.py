"""Replaces the notes of some bars in the user's own MIDI file. Every other event keeps its track and its tick."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import mido

from common.io.files import atomic
from modelw.data.encoding_multitrack import SLOTS, Multitrack
from modelw.data.midi_append import is_strike, quarters_of, timed
from modelw.data.midi_write import CHANGE, OFF, ON, Timed, as_track
from modelw.data.song import DRUMS, Note, Origin, Song


@dataclass(frozen=True)
class Gap:
    """The notes to replace: those of `programs` that start from the tick `start` on, and before `end`."""

    start: float
    end: float
    programs: Collection[int]

    @staticmethod
    def of(piece: Song, from_bar: int, count: int, programs: Collection[int]) -> Gap:
        """A note that is played up to half a slot before the next bar belongs to that bar, and so it stays."""
        bars = Multitrack().bars(piece)
        start = quarters_of(bars[: from_bar - 1])
        end = quarters_of(bars[: from_bar - 1 + count]) - 0.5 / SLOTS
        return Gap(start * piece.division, end * piece.division, programs)

    def holds(self, note: Note) -> bool:
        return self.start <= note.start < self.end and note.program in self.programs

    def kept(self, piece: Song) -> list[Note]:
        return [note for note in piece.notes if not self.holds(note)]


def _without(track: mido.MidiTrack, number: int, piece: Song, gap: Gap) -> list[Timed]:
    """A track's events, less those of the gap's notes. A note-off that a kept note shares stays."""
    strikes: Counter[tuple[int, int, int, int]] = Counter()
    releases: Counter[tuple[int, int, int]] = Counter()
    spare: Counter[tuple[int, int, int]] = Counter()  # note-offs beyond those of the kept notes
    for note, origin in zip(piece.notes, piece.origins):
        if origin.track != number:
            continue
        if gap.holds(note):
            strikes[note.start, origin.channel, note.pitch, note.velocity] += 1
            releases[origin.released, origin.channel, note.pitch] += 1
        else:
            spare[origin.released, origin.channel, note.pitch] -= 1
    for tick, message in timed(track):
        if message.type in ("note_on", "note_off") and not is_strike(message):
            spare[tick, message.channel, message.note] += 1
    releases &= spare

    kept: list[Timed] = []
    for tick, message in timed(track):
        if is_strike(message) and strikes[tick, message.channel, message.note, message.velocity]:
            strikes[tick, message.channel, message.note, message.velocity] -= 1
        elif (
            message.type in ("note_on", "note_off")
            and not is_strike(message)
            and (releases[tick, message.channel, message.note])
        ):
            releases[tick, message.channel, message.note] -= 1
        else:
            kept.append((tick, CHANGE, message.copy()))  # all of one order, so that they keep their own
    return kept


def _home(piece: Song, gap: Gap, program: int) -> Origin:
    """Where a program's new notes go: to the track and channel with most of its old ones, or with its nearest note."""
    own = [(note, origin) for note, origin in zip(piece.notes, piece.origins) if note.program == program]
    replaced = Counter(origin._replace(released=0) for note, origin in own if gap.holds(note))
    if replaced:
        return replaced.most_common(1)[0][0]
    return min(own, key=lambda pair: abs(pair[0].start - gap.start))[1]


def _program_changes(midi: mido.MidiFile, piece: Song, home: Origin) -> list[tuple[int, int]]:
    """The ticks and programs of a channel, from its start. The track's own changes count, or else its port's."""

    def changes(tracks: Sequence[mido.MidiTrack]) -> list[tuple[int, int]]:
        messages = sorted((pair for track in tracks for pair in timed(track)), key=lambda pair: pair[0])
        programs = [pair for pair in messages if pair[1].type == "program_change"]
        return [(tick, message.program) for tick, message in programs if message.channel == home.channel]

    on_port = [track for track, port in zip(midi.tracks, piece.ports) if port == piece.ports[home.track]]
    return [(0, 0), *(changes([midi.tracks[home.track]]) or changes(on_port))]


def _fitted(notes: Sequence[Note], piece: Song, gap: Gap, home: Origin) -> list[Note]:
    """One program's new notes, kept clear of the piece's notes of their key, which their note-offs would end."""
    on_channel = defaultdict(list)
    for note, origin in zip(piece.notes, piece.origins):
        is_same = (piece.ports[origin.track], origin.channel) == (piece.ports[home.track], home.channel)
        if is_same and origin.released > gap.start and not gap.holds(note):
            on_channel[note.pitch].append((note.start, origin.released))
    next_own = [note.start for note in piece.notes if note.program == notes[0].program and note.start >= gap.end]

    fitted = []
    for note in notes:
        spans = on_channel[note.pitch]
        end = min([note.end, *next_own, *(start for start, _ in spans if start >= note.start)])
        if end > note.start and not any(start <= note.start < released for start, released in spans):
            fitted.append(note._replace(end=end))
    return fitted


def write_rewritten(midi: mido.MidiFile, piece: Song, gap: Gap, new: Sequence[Note], path: Path) -> list[Note]:
    """Writes `midi`, which was read as `piece`, with the `new` notes in the gap. Returns them as they are written.

    They go into their instrument's own track and channel, so they have its volume, pan and effects.
    """
    tracks = [_without(track, number, piece, gap) for number, track in enumerate(midi.tracks)]
    written = []
    for program in sorted({note.program for note in new}):
        home = _home(piece, gap, program)
        channel = home.channel
        changes = _program_changes(midi, piece, home)
        for note in _fitted([note for note in new if note.program == program], piece, gap, home):
            messages = [mido.Message("note_on", channel=channel, note=note.pitch, velocity=note.velocity)]
            _, in_force = changes[bisect.bisect(changes, note.start, key=lambda change: change[0]) - 1]
            if program not in (DRUMS, in_force):  # the channel has another sound just then
                messages.insert(0, mido.Message("program_change", channel=channel, program=program))
                messages.append(mido.Message("program_change", channel=channel, program=in_force))
            tracks[home.track] += [(note.start, ON, message) for message in messages]
            tracks[home.track].append((note.end, OFF, mido.Message("note_off", channel=channel, note=note.pitch)))
            written.append(note)
    result = mido.MidiFile(type=midi.type, ticks_per_beat=midi.ticks_per_beat, tracks=list(map(as_track, tracks)))
    with atomic(path) as temporary:
        result.save(temporary)
    return written
