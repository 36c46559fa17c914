"""A corpus: its files, and their documents one at a time. What is left out is counted."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import REQUIRED, option
from common.io.files import user_path
from common.io.folder_walk import find_files
from common.io.text import parse_json, suffix
from korean_llm.data.records import Record, json_records, table_records, text_field, text_records

KINDS = (".txt", ".jsonl", ".ndjson", ".json")  # plain or compressed
TABLES = (".parquet", ".arrow")
KINDS_IN_WORDS = ".txt, .jsonl, .json.gz, .parquet or .arrow"
MAX_NAMED_FIELDS = 20
MAX_NAMED_LINES = 20
JUDGED_AFTER = 1000  # lines, after which a file that is mostly bad is given up


@dataclass
class Tally:
    """What reading has found so far, in one file or in several."""

    good: int = 0  # lines
    bad: int = 0
    empty: int = 0  # documents
    faults: list[str] = field(default_factory=list)  # the first few, each with its place
    unused_fields: dict[str, int] = field(default_factory=dict)  # with their numbers of lines

    def add(self, other: Tally) -> None:
        self.good += other.good
        self.bad += other.bad
        self.empty += other.empty
        self.faults = [*self.faults, *other.faults][:MAX_NAMED_LINES]
        self.unused_fields = dict(Counter(self.unused_fields) + Counter(other.unused_fields))

    def require_mostly_good(self, whole_file: bool) -> None:
        """For one file. If most of it is bad, the cause is its encoding or a flag, and dropping it would hide that."""
        if self.bad > self.good and (whole_file or self.bad > JUDGED_AFTER):
            raise UserError(f"{self.faults[0]} Most of this file's lines are bad, so they are not just dropped.")


@dataclass(frozen=True)
class Corpus:
    """The corpus."""

    input: tuple[str, ...] = option(
        REQUIRED, "Files, folders or globs: Parquet, Arrow, or text and JSON lines, perhaps .gz, .zst, .xz or .bz2."
    )
    text_key: str = option("text", "The field or column that holds the text.", aliases=("--hf_text_col",))
    documents: str = option("blank_line", "What ends a document in a .txt.", choices=("blank_line", "line", "file"))
    strict: bool = option(False, "Stop at a bad line, instead of dropping and counting it.")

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
        total = Tally()
        for path in paths or self.files():
            tally = Tally()
            yield from self.texts(path, self.records(path), tally)
            tally.require_mostly_good(whole_file=True)
            total.add(tally)
        self.report(total)

    def records(self, path: Path) -> Iterator[Record]:
        if path.suffix.lower() in TABLES:
            return table_records(path, self.text_key)
        return text_records(path, self.documents) if suffix(path) == ".txt" else json_records(path)

    def texts(self, path: Path, records: Iterable[Record], tally: Tally) -> Iterator[str]:
        """The documents in some of a file's records. The rest is counted in `tally`."""
        for record in records:
            try:
                text = self._text(path, record, tally)
            except UserError as fault:
                if self.strict:
                    raise
                tally.add(Tally(bad=1, faults=[str(fault)]))
                continue
            tally.good += record.lines
            if text.strip():
                yield text
            else:
                tally.empty += 1

    def _text(self, path: Path, record: Record, tally: Tally) -> str:
        place = f"{path}:{record.line}"
        if record.fault:
            raise UserError(f"{place}: {record.fault}")
        if not record.is_json:
            return record.text
        if record.line == 1 and record.text.lstrip().startswith("["):
            raise UserError(f"{place}: this is a JSON array. Give each object a line of its own: `jq -c '.[]'`.")
        row = parse_json(record.text, path, record.line)
        if not isinstance(row, dict):
            raise UserError(f"{place}: each line must be a JSON object with a {self.text_key!r} field.")
        key = text_field(row, self.text_key)
        if key is None:
            fields = f"Its fields are {', '.join(row)}; --text_key chooses one."
            raise UserError(f"{place}: this line has no text in {self.text_key!r}. {fields}")
        text = row.pop(key)
        if text is not None and not isinstance(text, str):
            raise UserError(f"{place}: this line has no text in {key!r}, but a {type(text).__name__}.")
        for name in row:
            tally.unused_fields[name] = tally.unused_fields.get(name, 0) + 1
        return text or ""  # null is an empty document

    def report(self, tally: Tally) -> None:
        """Says on stderr what was left out."""
        if tally.bad:
            first = "\n".join(tally.faults)
            log.note(f"{tally.bad:,} bad lines are dropped (--strict stops at one). The first:\n{first}")
        if tally.empty:
            log.note(f"{tally.empty:,} empty documents are left out.")
        if tally.unused_fields:
            commonest = Counter(tally.unused_fields).most_common(MAX_NAMED_FIELDS)
            counts = ", ".join(f"{name} ({count:,})" for name, count in commonest)
            log.note(f"The text is the field {self.text_key!r}. Not used, with their numbers of lines: {counts}.")


def _is_readable(path: Path) -> bool:
    return path.suffix.lower() in TABLES or suffix(path) in KINDS


def _is_corpus_file(name: str) -> bool:
    """For the files of a folder. There a plain .json is as a rule about the data, as dataset_info.json is."""
    return _is_readable(Path(name)) and not name.lower().endswith(".json")


def _files_below(root: Path) -> list[Path]:
    """The corpus files below a folder, sorted by path. What is left out is counted on stderr."""
    left_out: list[str] = []
    paths = find_files(root, _is_corpus_file, skip_unreadable=True, left_out=left_out.append)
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
        f"files that are not {KINDS_IN_WORDS}": [name for name in names if not name.startswith(".")],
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
        raise UserError(f"--input {name} matches no {KINDS_IN_WORDS} file.")
    for file in found:
        if not _is_readable(file):
            raise UserError(
                f"{file}: only .parquet and .arrow files are read, and .txt, .jsonl and .json files, "
                "plain or as .gz, .zst, .xz or .bz2."
            )
    return found
