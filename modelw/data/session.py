"""Session JSON (daw_session_spec_v0.3): a song as clips on tracks. It gives one sample for each track and section."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import REQUIRED, convert
from common.io.text import parse_json, read_text
from modelw.data.encoding import Encoding
from modelw.data.labels import Labels, first_program, label
from modelw.data.song import DEFAULT_BPM, MAX_BARS, MAX_NOTES, MAX_QUARTERS, Note, Song, Undecodable, Unusable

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
    """A JSON value with its path in the document, for error messages. The value of an absent key is None."""

    value: Any
    path: str = ""

    def _container(self, kind: type, description: str) -> Any:
        """The value, which must be of this kind, a dict or a list. An absent one is empty."""
        if self.value is not None and not isinstance(self.value, kind):
            raise Unusable(f"{self.path} must be {description}")
        return self.value or kind()

    def __getitem__(self, key: str) -> _Node:
        value = self._container(dict, "an object").get(key)
        return _Node(value, f"{self.path}.{key}".lstrip("."))

    def items(self) -> list[_Node]:
        values = self._container(list, "a list")
        return [_Node(value, f"{self.path}[{index}]") for index, value in enumerate(values)]

    def number(self, kind: type, least: float, most: float, default: Any = REQUIRED) -> Any:
        value = self.value
        if value is None and default is not REQUIRED:
            value = default
        value = convert(value, kind, self.path)
        if not least <= value <= most:
            raise Unusable(f"{self.path} is {value}, but must be within {least}..{most}")
        return value

    def label(self, kind: str, warnings: list[str]) -> str | None:
        if not self.value:
            return None
        word = label(kind, str(self.value))
        if not word:
            warnings.append(f"the {kind} {str(self.value)[:40]!r} has no token and is left out")
        return word


def _labels(root: _Node, warnings: list[str]) -> Labels:
    moods = [pair.items() for pair in root["semantic_song_labels"]["mood"].items()]
    if any(len(pair) != 2 for pair in moods):
        raise Unusable("semantic_song_labels.mood must be a list of [name, weight]")
    mood = _Node(None)
    if moods:
        mood, _ = max(moods, key=lambda pair: pair[1].number(float, -1e9, 1e9))  # the one with the most weight
    tempos = root["project"]["tempo_map"].items()
    if len(tempos) > 1:
        warnings.append("only the first tempo of project.tempo_map is used")
    return Labels(
        tempo=tempos[0]["bpm"].number(float, 1, 1000, default=DEFAULT_BPM) if tempos else DEFAULT_BPM,
        mood=mood.label("mood", warnings),
        style=root["metadata"]["style"].label("style", warnings),
        key=root["project"]["key"].label("key", warnings),
    )


def _clip_notes(clip: _Node, program: int, encoding: Encoding) -> Iterator[Note]:
    """A clip's notes, timed in the encoding's slots from the start of the clip."""
    for note in clip["notes"].items():
        start_beat = note["start_beat"].number(float, 0, MAX_QUARTERS)
        duration_beats = note["duration_beat"].number(float, 0, MAX_QUARTERS)
        pitch = note["pitch"].number(int, 0, 127)
        velocity = note["velocity"].number(int, 0, 127)
        start = round(encoding.slots * start_beat)
        length = max(1, round(encoding.slots * duration_beats))
        pitch = min(max(pitch, encoding.pitches[0]), encoding.pitches[-1])
        yield Note(start, start + length, pitch, velocity, program)


def _shifted(notes: list[Note], slots: int) -> list[Note]:
    return [note._replace(start=note.start + slots, end=note.end + slots) for note in notes]


def _track_notes(
    track: _Node, clips: _Node, program: int, encoding: Encoding, max_notes: int, warnings: list[str]
) -> list[Note]:
    """The notes of a track's timeline, in order, with each clip looped and moved to its bar."""
    notes: list[Note] = []
    for entry in track["timeline"].items():
        clip_name = str(entry["ref"].value)
        clip = clips[clip_name]
        if clip.value is None:
            warnings.append(f"{entry.path} is left out: the clip library has no {clip_name[:40]!r}")
            continue
        clip_notes = list(_clip_notes(clip, program, encoding))
        first_bar = entry["start_bar"].number(float, 1, MAX_BARS, default=1) - 1
        clip_bars = clip["length_bars"].number(float, 0, MAX_BARS, default=4)
        loops = entry["loop_count"].number(int, 1, MAX_BARS, default=1)
        if not clip_notes:
            continue
        if len(notes) + loops * len(clip_notes) > max_notes:
            raise Unusable(f"over the limit of {MAX_NOTES:,} notes")
        for loop in range(loops):
            start = round((first_bar + loop * clip_bars) * 4 * encoding.slots)
            notes += _shifted(clip_notes, start)
    return sorted(notes)


def _sections(root: _Node, encoding: Encoding, warnings: list[str]) -> list[tuple[str | None, int, float]]:
    """Each section's label, first slot and end. A song that lists none is one section without a label."""
    slots_per_bar = 4 * encoding.slots
    sections: list[tuple[str | None, int, float]] = []
    for section in root["arrangement"]["sections"].items():
        first_bar = section["bar_start"].number(int, 1, MAX_BARS)
        last_bar = section["bar_end"].number(int, first_bar, MAX_BARS)
        name = section["name"].label("section", warnings)
        sections.append((name, (first_bar - 1) * slots_per_bar, last_bar * slots_per_bar))
    return sections or [(None, 0, float("inf"))]


def _samples(root: _Node, encoding: Encoding, warnings: list[str]) -> Iterator[tuple[Song, Labels]]:
    labels = _labels(root, warnings)
    sections = _sections(root, encoding, warnings)
    notes_left = MAX_NOTES  # the limit is for all tracks together
    for track in root["tracks"].items():
        role = track["role"].label("role", warnings)
        instrument = ROLE_INSTRUMENTS.get(role or "", "piano")
        clips = root["libraries"]["clip_library"]
        notes = _track_notes(track, clips, first_program(instrument), encoding, notes_left, warnings)

        starts = [note.start for note in notes]
        used = 0  # sections may overlap, so a note may count more than once
        for name, begin, end in sections:
            inside = notes[bisect.bisect_left(starts, begin) : bisect.bisect_left(starts, end)]
            used += len(inside)
            if used > notes_left:
                raise Unusable(f"over the limit of {MAX_NOTES:,} notes")
            if inside:
                tempos = [(0, labels.tempo or DEFAULT_BPM)]
                song = Song(_shifted(inside, -begin), tempos=tempos, division=encoding.slots, on_grid=True)
                yield song, replace(labels, instrument=instrument, role=role, section=name)
        if used < len(notes):
            warnings.append(f"{track.path} has notes outside every section, which are left out")
        notes_left -= max(used, len(notes))


def read_session(
    path: Path, encoding: Encoding, text_encoding: str = "utf-8"
) -> tuple[list[tuple[Song, Labels]], list[str]]:
    """The samples, and warnings on what is left out. Raises Unusable, with the reason."""
    warnings: list[str] = []
    if not path.is_file():
        raise Unusable("not a regular file")
    try:
        root = _Node(parse_json(read_text(path, MAX_CHARACTERS, text_encoding), path))
        if not isinstance(root.value, dict):
            raise Unusable(f"expected a JSON object, found {type(root.value).__name__}")
        samples = list(_samples(root, encoding, warnings))
    except UserError as error:
        reason = str(error).replace(f"{path}: ", "").replace(f"{path}:", "line ")  # the caller names the file
        kind = Undecodable if "--text_encoding" in reason else Unusable
        raise kind(reason.rstrip(".")) from None
    return samples, list(dict.fromkeys(warnings))
