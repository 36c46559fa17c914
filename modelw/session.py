"""Session JSON (daw_session_spec_v0.3): a song as clips on tracks. It gives one sample for each track and section."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.config import REQUIRED, convert
from common.errors import UserError
from common.text import read_json_object
from modelw.encoding import Encoding
from modelw.labels import Labels, first_program, label
from modelw.song import DEFAULT_BPM, MAX_BARS, MAX_NOTES, MAX_QUARTERS, Note, Song, Unusable

MAX_CHARACTERS = 32 * 2**20
ROLE_INSTRUMENTS = {
    "drums": "drums",
    "bass": "bass",
    "lead": "synth_lead",
    "melody": "synth_lead",
    "pad": "synth_pad",
    "fx": "synth_fx",
    "chords": "piano",
}


@dataclass(frozen=True)
class _Node:
    """A JSON value that knows its path, for messages. An absent one is None."""

    value: Any
    path: str = ""

    def _holding(self, kind: type, words: str) -> Any:
        if self.value is not None and not isinstance(self.value, kind):
            raise Unusable(f"{self.path} must be {words}")
        return self.value or kind()

    def __getitem__(self, key: str) -> _Node:
        return _Node(self._holding(dict, "an object").get(key), f"{self.path}.{key}".lstrip("."))

    def items(self) -> list[_Node]:
        return [_Node(item, f"{self.path}[{index}]") for index, item in enumerate(self._holding(list, "a list"))]

    def number(self, kind: type, least: float, most: float, default: Any = REQUIRED) -> Any:
        value = convert(default if self.value is None and default is not REQUIRED else self.value, kind, self.path)
        if not least <= value <= most:
            raise Unusable(f"{self.path} is {value}, but must be within {least}..{most}")
        return value

    def label(self, kind: str, remarks: list[str]) -> str | None:
        word = label(kind, str(self.value)) if self.value else None
        if self.value and not word:
            remarks.append(f"the {kind} {str(self.value)[:40]!r} has no token and is left out")
        return word


def _labels(root: _Node, remarks: list[str]) -> Labels:
    moods = [pair.items() for pair in root["semantic_song_labels"]["mood"].items()]
    if any(len(pair) != 2 for pair in moods):
        raise Unusable("semantic_song_labels.mood must be a list of [name, weight]")
    heaviest = max(moods, key=lambda pair: pair[1].number(float, -1e9, 1e9), default=[_Node(None)])[0]
    tempos = root["project"]["tempo_map"].items()
    if len(tempos) > 1:
        remarks.append("only the first tempo of project.tempo_map is used")
    return Labels(
        tempo=tempos[0]["bpm"].number(float, 1, 1000, DEFAULT_BPM) if tempos else DEFAULT_BPM,
        mood=heaviest.label("mood", remarks),
        style=root["metadata"]["style"].label("style", remarks),
        key=root["project"]["key"].label("key", remarks),
    )


def _clip_notes(clip: _Node, program: int, encoding: Encoding) -> Iterator[Note]:
    for note in clip["notes"].items():
        start = round(encoding.slots * note["start_beat"].number(float, 0, MAX_QUARTERS))
        length = max(1, round(encoding.slots * note["duration_beat"].number(float, 0, MAX_QUARTERS)))
        pitch = min(max(note["pitch"].number(int, 0, 127), encoding.pitches[0]), encoding.pitches[-1])
        yield Note(start, start + length, pitch, note["velocity"].number(int, 0, 127), program)


def _placed(track: _Node, clips: _Node, program: int, encoding: Encoding, room: int, remarks: list[str]) -> list[Note]:
    """The notes of a track's timeline, in order, with each clip looped and moved to its bar."""
    notes: list[Note] = []
    for entry in track["timeline"].items():
        if (clip := clips[str(entry["ref"].value)]).value is None:
            remarks.append(f"{entry.path} is left out: the clip library has no {str(entry['ref'].value)[:40]!r}")
            continue
        once = list(_clip_notes(clip, program, encoding))
        first = entry["start_bar"].number(float, 1, MAX_BARS, 1) - 1
        length = clip["length_bars"].number(float, 0, MAX_BARS, 4)
        loops = entry["loop_count"].number(int, 1, MAX_BARS, 1)
        if len(notes) + loops * len(once) > room:
            raise Unusable(f"over the limit of {MAX_NOTES:,} notes")
        for loop in range(loops if once else 0):
            shift = round((first + loop * length) * 4 * encoding.slots)
            notes += [note._replace(start=note.start + shift, end=note.end + shift) for note in once]
    return sorted(notes)


def _samples(root: _Node, encoding: Encoding, remarks: list[str]) -> Iterator[tuple[Song, Labels]]:
    labels, bar, room = _labels(root, remarks), 4 * encoding.slots, MAX_NOTES
    sections: list[tuple[str | None, int, float]] = []
    for section in root["arrangement"]["sections"].items():
        first = section["bar_start"].number(int, 1, MAX_BARS)
        last = section["bar_end"].number(int, first, MAX_BARS)
        sections.append((section["name"].label("section", remarks), (first - 1) * bar, last * bar))
    for track in root["tracks"].items():
        role = track["role"].label("role", remarks)
        instrument = ROLE_INSTRUMENTS.get(role or "", "piano")
        notes = _placed(track, root["libraries"]["clip_library"], first_program(instrument), encoding, room, remarks)
        starts, used = [note.start for note in notes], 0
        for name, begin, end in sections or [(None, 0, float("inf"))]:
            inside = notes[bisect.bisect_left(starts, begin) : bisect.bisect_left(starts, end)]
            if (used := used + len(inside)) > room:
                raise Unusable(f"over the limit of {MAX_NOTES:,} notes")
            if inside:
                moved = [note._replace(start=note.start - begin, end=note.end - begin) for note in inside]
                song = Song(moved, [(0, labels.tempo or DEFAULT_BPM)], division=encoding.slots, on_grid=True)
                yield song, replace(labels, instrument=instrument, role=role, section=name)
        if used < len(notes):
            remarks.append(f"{track.path} has notes outside every section, which are left out")
        room -= max(used, len(notes))


def read_session(path: Path, encoding: Encoding) -> tuple[list[tuple[Song, Labels]], list[str]]:
    """The samples, and remarks on what is left out. Raises Unusable, with the reason."""
    remarks: list[str] = []
    if not path.is_file():
        raise Unusable("not a regular file")
    try:
        samples = list(_samples(_Node(read_json_object(path, MAX_CHARACTERS)), encoding, remarks))
    except UserError as error:
        raise Unusable(str(error).replace(f"{path}: ", "").replace(f"{path}:", "line ").rstrip(".")) from None
    return samples, list(dict.fromkeys(remarks))
