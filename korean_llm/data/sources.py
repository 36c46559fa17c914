"""A corpus: its files, and their documents one at a time. What is left out is counted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import REQUIRED, option
from common.cli.options import text_encoding_option
from common.data.datasets import find_dataset
from common.data.dropped import max_bad_share_option, require_enough_kept
from common.data.records import CSV, SUFFIXES, BadRecord, Record, plain_name, read_records
from common.io.files import user_path
from common.io.text import suffix

MAX_NAMED_FIELDS = 20
MAX_NAMED_RECORDS = 20
JUDGED_AFTER = 1000  # bad records, after which a file that is mostly bad is given up
ABOUT_THE_DATA = (".json", *CSV)  # in a folder, such files are the corpus only if it has no others


@dataclass
class Tally:
    """The counts of what has been read so far, in one file or in several."""

    good: int = 0  # records
    bad: int = 0
    empty: int = 0  # documents
    faults: list[str] = field(default_factory=list)  # the first few, each with its place
    unused_fields: dict[str, int] = field(default_factory=dict)  # with their numbers of records

    def add(self, other: Tally) -> None:
        self.good += other.good
        self.bad += other.bad
        self.empty += other.empty
        self.faults = [*self.faults, *other.faults][:MAX_NAMED_RECORDS]
        self.unused_fields = dict(Counter(self.unused_fields) + Counter(other.unused_fields))


@dataclass(frozen=True)
class Corpus:
    """The corpus."""

    input: tuple[str, ...] = option(
        REQUIRED,
        "Files, globs, folders or hub ids: Parquet, Arrow, or text, JSON and CSV, perhaps .gz, .zst, .xz or .bz2.",
        value="DATA",
    )
    text_key: str = option("text", "The field or column that holds the text.", aliases=("--hf_text_col",), value="NAME")
    documents: str = option("blank_line", "What ends a document in a .txt.", choices=("blank_line", "line", "file"))
    text_encoding: str = text_encoding_option()
    max_bad_share: float | None = max_bad_share_option()
    strict: bool = option(False, "Stop at a bad record, instead of dropping and counting it.")

    def files(self) -> list[Path]:
        """The files, each once. A name that is not itself a file may be several, joined by commas."""
        names = []
        for name in self.input:
            if user_path(name).exists():
                names.append(name)
            else:
                names.extend(part.strip() for part in name.split(",") if part.strip())
        paths = [path for name in names for path in find_dataset(name, SUFFIXES, "--input", notes=ABOUT_THE_DATA)]
        return list({path.resolve(): path for path in paths}.values())

    def read(self, paths: Iterable[Path] | None = None) -> Iterator[str]:
        """The documents of the corpus. `paths` are its `files`, if the caller has listed them already."""
        total = Tally()
        for path in self.files() if paths is None else paths:
            tally = Tally()
            yield from self.texts(path, self.records(path), tally)
            self.check_file(tally, is_whole=True)
            total.add(tally)
        self.check_and_report(total)

    def records(self, path: Path) -> Iterator[Record]:
        return read_records(
            path,
            encoding=self.text_encoding,
            known_columns=[self.text_key],
            only_known=True,
            documents=self.documents,
            remark=lambda remark: log.note(f"{path}: {remark}."),
        )

    def texts(self, path: Path, records: Iterable[Record], tally: Tally) -> Iterator[str]:
        """The documents in some of a file's records. The rest is counted in `tally`."""
        is_txt = suffix(path) == ".txt"
        for record in records:
            try:
                text = self._text(record, is_txt, tally)
            except BadRecord as bad:
                fault = f"{path}:{record.line}: {str(bad).rstrip('.')}."
                if self.strict:
                    raise UserError(fault) from None
                tally.add(Tally(bad=1, faults=[fault]))
                self.check_file(tally, is_whole=False)
                continue
            tally.good += 1
            if text.strip():
                yield text
            else:
                tally.empty += 1

    def _text(self, record: Record, is_txt: bool, tally: Tally) -> str:
        columns = record.columns()
        key = self.text_key
        if is_txt and list(columns) == ["text"]:
            key = "text"
        if key not in columns:
            alike = [name for name in columns if plain_name(name) == plain_name(key)]
            if len(alike) != 1:
                fields = f"Its fields are {', '.join(columns)}; --text_key chooses one"
                raise BadRecord(f"this record has no text in {key!r}. {fields}")
            key = alike[0]

        text = columns[key]
        if isinstance(text, bytes):
            try:
                text = text.decode(self.text_encoding)
            except UnicodeError as error:
                raise UserError(f"the column {key!r}: {error}. Name its encoding with --text_encoding.") from None
        if text is not None and not isinstance(text, str):
            raise BadRecord(f"this record has no text in {key!r}, but a {type(text).__name__}")
        for name in columns.keys() - {key}:
            tally.unused_fields[name] = tally.unused_fields.get(name, 0) + 1
        return text or ""  # null is an empty document

    def check_file(self, tally: Tally, is_whole: bool) -> None:
        """Gives up a file that is mostly bad: the cause is then a flag or the file's kind, however small the file."""
        if self.max_bad_share is None and tally.bad > tally.good and (is_whole or tally.bad > JUDGED_AFTER):
            require_enough_kept(tally.bad, tally.bad + tally.good, "records of one file", tally.faults[0], None)

    def check_and_report(self, tally: Tally) -> None:
        """Raises if too much of the whole corpus is bad, and else says on stderr what was left out."""
        if tally.bad:
            total = tally.bad + tally.good
            require_enough_kept(tally.bad, total, "records of --input", tally.faults[0], self.max_bad_share)
            first = "\n".join(tally.faults)
            log.note(f"{tally.bad:,} bad records are dropped (--strict stops at one). The first:\n{first}")
        if tally.empty:
            log.note(f"{tally.empty:,} empty documents are left out.")
        if tally.unused_fields:
            commonest = Counter(tally.unused_fields).most_common(MAX_NAMED_FIELDS)
            counts = ", ".join(f"{name} ({count:,})" for name, count in commonest)
            log.note(f"The text is the field {self.text_key!r}. Not used, with their numbers of records: {counts}.")
