"""Documents from .txt and .jsonl files, plain or compressed, one at a time."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import REQUIRED, option
from common.io.files import user_path
from common.io.folder_walk import find_files
from common.io.text import MAX_LINE, read_json_lines, read_lines, suffix

KINDS = (".txt", ".jsonl", ".ndjson")
MAX_NAMED_FIELDS = 20


@dataclass(frozen=True)
class Corpus:
    """The corpus."""

    input: tuple[str, ...] = option(REQUIRED, "Files, folders or globs of .txt or .jsonl, perhaps .gz, .xz or .bz2.")
    text_key: str = option("text", "The field of a JSON line that holds its text.", aliases=("--hf_text_col",))
    documents: str = option("blank_line", "What ends a document in a .txt.", choices=("blank_line", "line", "file"))

    def files(self) -> list[Path]:
        """Each file once. A name that is not itself a file may be several, joined by commas."""
        names = []
        for name in self.input:
            if user_path(name).exists():
                names.append(name)
            else:
                names.extend(name.split(","))
        by_real_path = {}
        for name in names:
            if name.strip():
                for path in _matches(name.strip()):
                    by_real_path[path.resolve()] = path
        return list(by_real_path.values())

    def read(self, paths: Sequence[Path] | None = None) -> Iterator[str]:
        """The documents of the corpus. `paths` are its `files`, if the caller has listed them already."""
        unused_fields: Counter[str] = Counter()
        for path in paths or self.files():
            if suffix(path) == ".txt":
                documents = self._text_documents(path)
            else:
                documents = self._json_documents(path, unused_fields)
            empty = 0
            for text in documents:
                if text.strip():
                    yield text
                else:
                    empty += 1
            if empty:
                log.note(f"{path}: {empty:,} empty documents are left out.")
        if unused_fields:
            counts = ", ".join(f"{name} ({count:,})" for name, count in unused_fields.most_common(MAX_NAMED_FIELDS))
            log.note(f"The text is the field {self.text_key!r}. Not used, with their numbers of lines: {counts}.")

    def _json_documents(self, path: Path, unused_fields: Counter[str]) -> Iterator[str]:
        for number, row in read_json_lines(path):
            if not isinstance(row, dict):
                raise UserError(f"{path}:{number}: each line must be a JSON object with a {self.text_key!r} field.")
            key = self._key_in(row)
            if key is None:
                fields = f"Its fields are {', '.join(row)}; --text_key chooses one."
                raise UserError(f"{path}:{number}: this line has no text in {self.text_key!r}. {fields}")
            text = row.pop(key)
            if text is not None and not isinstance(text, str):
                raise UserError(f"{path}:{number}: this line has no text in {key!r}, but a {type(text).__name__}.")
            unused_fields.update(row.keys())
            yield text or ""  # null is an empty document

    def _key_in(self, row: dict[str, Any]) -> str | None:
        """--text_key, or else the one key that differs from it only in case or surrounding spaces."""
        if self.text_key in row:
            return self.text_key
        keys = [key for key in row if key.strip().lower() == self.text_key.lower()]
        return keys[0] if len(keys) == 1 else None

    def _text_documents(self, path: Path) -> Iterator[str]:
        lines: list[str] = []
        size = 0
        for number, line in read_lines(path):
            if line.strip() or self.documents == "file":
                lines.append(line)
                size += len(line)
            if size > MAX_LINE:
                raise UserError(
                    f"{path}:{number}: this document is over the limit of {MAX_LINE:,} characters. "
                    "Put blank lines between documents, or pass --documents line."
                )
            ends_document = self.documents == "line" or (self.documents == "blank_line" and not line.strip())
            if lines and ends_document:
                yield "".join(lines).rstrip("\n")
                lines = []
                size = 0
        if lines:
            yield "".join(lines).rstrip("\n")


def _files_below(root: Path) -> list[Path]:
    """The corpus files below a folder, sorted by path. What is left out is counted on stderr."""
    left_out: list[str] = []
    paths = find_files(root, lambda name: suffix(Path(name)) in KINDS, skip_unreadable=True, left_out=left_out.append)
    found = [Path(path) for path in paths]
    real_root = root.resolve()

    def place(path: Path) -> Path:
        """A folder of the corpus sorts under its own name, also if a link inside the corpus led to it first."""
        folder = path.parent.resolve()
        if folder.is_relative_to(real_root):
            return root / folder.relative_to(real_root) / path.name
        return path

    names = [Path(path).name for path in sorted(left_out)]
    reasons = {
        "files that are not .txt or .jsonl": [name for name in names if not name.startswith(".")],
        "hidden files and folders": [name for name in names if name.startswith(".")],
        "broken links and special files": [path.name for path in found if not path.is_file()],
    }
    for reason, skipped in reasons.items():
        if skipped:
            log.note(f"{root}: {len(skipped):,} {reason} are left out, such as {', '.join(skipped[:5])}.")
    return sorted(place(path) for path in found if path.is_file())


def _matches(name: str) -> list[Path]:
    """The corpus files that a folder, a file's name or a glob stands for."""
    path = user_path(name)
    if path.is_dir():
        found = _files_below(path)
    elif path.exists():
        found = [path]
    else:
        found = sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not found:
        raise UserError(f"--input {name} matches no .txt or .jsonl file.")
    for file in found:
        if suffix(file) not in KINDS:
            raise UserError(f"{file}: only .txt and .jsonl files are read, plain or as .gz, .xz or .bz2.")
    return found
