"""A song's sections, from lyrics with [Verse] marks, or with their times from an LRC or JSON file."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import UserError
from common.cli.flags import convert
from common.io.text import parse_json, read_text

MAX_CHARACTERS = 100_000  # of a file
MAX_SECTIONS = 200
INTRO = "Intro"
MARK = re.compile(r"\[(?!desc:)([^\[\]]+)\]\s*", re.IGNORECASE)
DESCRIPTION = re.compile(r"\[desc:([^\[\]]*)\]\s*", re.IGNORECASE)
TIME = re.compile(r"\[(\d{1,3}):([0-5]?\d)(?:[.:](\d{1,3}))?\]\s*")
WORD_TIME = re.compile(r"<\d+:\d+(?:[.:]\d+)?>")  # of enhanced LRC
TAG = re.compile(r"\[(ar|al|ti|au|by|re|ve|id|la|lr|length|offset|tool|genre|style|#):(.*)\]", re.IGNORECASE)


@dataclass(frozen=True)
class Section:
    name: str
    description: str = ""
    lines: tuple[str, ...] = ()
    start: float = 0.0  # seconds
    end: float | None = None  # by default the next section's start, or the recording's end


class TimedSong(NamedTuple):
    style: str  # empty if the file names none
    sections: list[Section]


class _Line(NamedTuple):
    number: int
    text: str
    seconds: float = 0.0


def _is_heading(text: str) -> bool:
    return bool(MARK.match(text) or DESCRIPTION.match(text))


def _sections(lines: Iterable[_Line], path: Path) -> list[Section]:
    """A line may open with [NAME], which starts a section, and with [desc:TEXT], which describes the present one."""
    sections: list[Section] = []
    for number, text, seconds in lines:
        if mark := MARK.match(text):
            sections.append(Section(mark[1].strip(), start=seconds))
            text = text[mark.end() :]
        if text and not sections:
            raise UserError(f"{path}:{number}: this line is in no section. Put a mark such as [Verse] before it.")
        if description := DESCRIPTION.match(text):
            sections[-1] = replace(sections[-1], description=description[1].strip())
            text = text[description.end() :]
        if text:
            sections[-1] = replace(sections[-1], lines=(*sections[-1].lines, text))
    return sections


def _with_intro(sections: list[Section], path: Path) -> list[Section]:
    """Each of Muse's songs opens with an intro, which lasts up to the next section and may be empty."""
    if not 0 < len(sections) <= MAX_SECTIONS:
        raise UserError(f"{path} has {len(sections)} sections, but a song needs from 1 to {MAX_SECTIONS}.")
    if sections[0].name.lower().startswith(INTRO.lower()):
        return [replace(sections[0], start=0.0), *sections[1:]]
    return [Section(INTRO), *sections]


def _lines(path: Path, encoding: str) -> list[_Line]:
    text = read_text(path, MAX_CHARACTERS, encoding)
    return [_Line(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]


def read_lyrics(path: Path, encoding: str = "utf-8") -> list[Section]:
    """The sections of lyrics to sing. The times of an LRC or JSON file play no part."""
    if path.suffix.lower() in (".lrc", ".json"):
        return read_timed(path, encoding).sections
    return _with_intro(_sections(_lines(path, encoding), path), path)


def _timed_lines(lines: Iterable[_Line], path: Path, offset: float) -> list[_Line]:
    """An LRC file's lines in the order of their times. A heading without a time takes that of the next line."""
    timed: list[_Line] = []
    headings: list[_Line] = []
    for number, text, _ in lines:
        times = []
        while time := TIME.match(text):
            times.append(60 * int(time[1]) + float(f"{time[2]}.{time[3] or 0}"))
            text = text[time.end() :]
        text = " ".join(WORD_TIME.sub("", text).split())
        if times:
            timed += [heading._replace(seconds=times[0]) for heading in headings]
            timed += [_Line(number, text, seconds) for seconds in times]
            headings = []
        elif DESCRIPTION.fullmatch(text) and timed and not headings:
            timed.append(_Line(number, text, timed[-1].seconds))
        elif _is_heading(text):
            headings.append(_Line(number, text))
        elif text:
            raise UserError(f"{path}:{number}: this line has no time, such as [01:23.45].")
    if headings:
        raise UserError(f"{path}:{headings[0].number}: this mark has no time, and no line with one follows.")
    in_order = sorted(timed, key=lambda line: line.seconds)
    return [line._replace(seconds=max(0.0, line.seconds - offset)) for line in in_order]


def _as_verses(lines: Iterable[_Line]) -> list[_Line]:
    """Marks for a file that has none: a verse starts at the first line, and after each line without words."""
    marked = []
    verses = 0
    is_in_verse = False
    for line in lines:
        if line.text and not is_in_verse:
            verses += 1
            marked.append(line._replace(text=f"[Verse {verses}]"))
        is_in_verse = bool(line.text)
        marked.append(line)
    return marked


def _read_lrc(path: Path, encoding: str) -> TimedSong:
    lines = _lines(path, encoding)
    tags = {tag[1].lower(): tag[2].strip() for line in lines if (tag := TAG.fullmatch(line.text))}
    offset = convert(tags.get("offset") or 0, float, f"{path}: offset") / 1000  # a positive one makes all sooner
    timed = _timed_lines([line for line in lines if not TAG.fullmatch(line.text)], path, offset)
    if not any(MARK.match(line.text) for line in timed):
        timed = _as_verses(timed)
    return TimedSong(tags.get("style") or tags.get("genre") or "", _sections(timed, path))


def _joined(value: Any, separator: str, what: str) -> str:
    """A text, or a list of texts as one."""
    parts = value if isinstance(value, list) else [value or ""]
    if not all(isinstance(part, str) for part in parts):
        raise UserError(f"{what} must be a text or a list of texts.")
    return separator.join(parts).strip()


def _json_section(entry: Any, where: str) -> Section:
    if not isinstance(entry, dict):
        raise UserError(f"{where} is not a JSON object.")

    def value(*keys: str) -> Any:
        return next((entry[key] for key in keys if key in entry), None)

    name = _joined(value("name", "section"), " ", f"{where}: name")
    start = convert(value("start", "startS"), float | None, f"{where}: start")
    end = convert(value("end", "endS"), float | None, f"{where}: end")
    if not name or start is None:
        raise UserError(f"{where} needs a name, and a start in seconds.")
    if start < 0 or (end is not None and end < start):
        raise UserError(f"{where} runs from {start} to {end} s.")
    text = _joined(value("lyrics", "text"), "\n", f"{where}: lyrics")
    if mark := MARK.match(text):  # the lyrics may repeat the section's name
        text = text[mark.end() :]
    lines = tuple(line.strip() for line in text.splitlines() if line.strip())
    return Section(name, _joined(value("desc", "description"), " ", f"{where}: desc"), lines, start, end)


def _read_json(path: Path, encoding: str) -> TimedSong:
    song = parse_json(read_text(path, MAX_CHARACTERS, encoding), path)
    if not isinstance(song, dict) or not isinstance(song.get("sections"), list):
        raise UserError(f'{path}: expected an object with a list under "sections".')
    sections = [_json_section(entry, f"{path}: section {number}") for number, entry in enumerate(song["sections"], 1)]
    for number, (before, section) in enumerate(zip(sections, sections[1:]), 2):
        if section.start < (before.end or before.start):
            raise UserError(f"{path}: section {number} starts at {section.start} s, inside or before the one above.")
    return TimedSong(_joined(song.get("style"), ", ", f"{path}: style"), sections)


def read_timed(path: Path, encoding: str = "utf-8") -> TimedSong:
    """The style and the sections of a recording."""
    song = _read_json(path, encoding) if path.suffix.lower() == ".json" else _read_lrc(path, encoding)
    return song._replace(sections=_with_intro(song.sections, path))
