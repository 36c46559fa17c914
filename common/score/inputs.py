"""What a scorecard measures on: its flags, and the texts, questions and prompts of their files. It imports no torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.cli.errors import UserError
from common.cli.flags import option
from common.data.records import SUFFIXES, BadRecord, plain_name, read_records
from common.io.files import user_path
from common.io.text import read_lines, suffix

MAX_ITEMS = 1_000_000  # documents, questions or prompts in one file
MAX_CHOICES = 1000
LONGEST_WINDOW = 4096  # by default
Message = dict[str, Any]


@dataclass(frozen=True)
class ScoreFlags:
    """The scorecard."""

    text: tuple[Path, ...] = option(
        (), "Held-out text, for bits per byte: .txt, or records with a `text` field.", value="FILE"
    )
    tasks: tuple[str, ...] = option(
        (), "Multiple choice: JSON lines of question, choices and answer, or lm-eval's task names.", value="TASK"
    )
    prompts: Path | None = option(
        None, "Prompts to reply to: the lines of a .txt, or records with `prompt` or `messages`.", value="FILE"
    )
    reply_tokens: int = option(128, "The most tokens in a reply to one of --prompts.", least=1)
    score_limit: int | None = option(None, "Use only the first so many items of each file or task.", least=1)
    score_length: int | None = option(
        None, "The window for scoring. Default: the model's context, at most 4096.", least=2, value="TOKENS"
    )
    score_batch_size: int = option(16, "Replies that are generated at a time.", least=1)


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int


def _records(path: Path, flag: str, keys: Sequence[str], encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place. A bad one is an error: scores compare only on the same items."""
    if not path.is_file() or suffix(path) not in SUFFIXES:
        raise UserError(f"{flag} {path} is not a file that ends in one of {', '.join(SUFFIXES)}.")
    records = read_records(path, encoding=encoding, known_columns=keys, documents="blank_line")
    for count, record in enumerate(records, 1):
        if count > MAX_ITEMS:
            raise UserError(f"{flag} {path} is over the limit of {MAX_ITEMS:,} records.")
        try:
            columns = record.columns()
        except BadRecord as bad:
            raise UserError(f"{path}:{record.line}: {bad}.") from None
        yield f"{path}:{record.line}", {plain_name(name): value for name, value in columns.items()}


def _documents(path: Path, encoding: str) -> Iterator[str]:
    for place, columns in _records(path, "--text", ["text"], encoding):
        if not isinstance(columns.get("text"), str):
            raise UserError(f"{place}: this record has no `text`. Its fields are {', '.join(columns)}.")
        if columns["text"].strip():
            yield columns["text"]


def _questions(path: Path, encoding: str) -> Iterator[Question]:
    for place, columns in _records(path, "--tasks", ["question", "choices", "answer"], encoding):
        text, choices, answer = (columns.get(key) for key in ("question", "choices", "answer"))
        if not isinstance(text, str):
            raise UserError(f"{place}: `question` must be a text.")
        if not isinstance(choices, list) or not all(isinstance(choice, str) and choice for choice in choices):
            raise UserError(f"{place}: `choices` must be a list of texts, none of them empty.")
        if not 2 <= len(choices) <= MAX_CHOICES:
            raise UserError(f"{place}: there are {len(choices):,} choices, but there must be 2 to {MAX_CHOICES:,}.")
        if type(answer) is not int or not 0 <= answer < len(choices):
            raise UserError(f"{place}: `answer` is {answer!r}, but must be an index from 0 to {len(choices) - 1}.")
        yield Question(text, choices, answer)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _prompts(path: Path, encoding: str) -> Iterator[list[Message]]:
    """Each prompt as messages. A conversation loses its last reply."""
    if suffix(path) == ".txt":
        lines = (line.rstrip("\n") for _, line in read_lines(path, encoding=encoding))
        yield from ([{"role": "user", "content": line}] for line in lines if line.strip())
        return
    for place, columns in _records(path, "--prompts", ["prompt", "messages"], encoding):
        messages = columns.get("messages") or columns.get("prompt")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise UserError(f"{place}: a prompt is a text in `prompt`, or `messages` that have a role and a content.")
        if messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise UserError(f"{place}: there is no message to reply to.")
        yield messages


def _first(items: Iterator[Any], limit: int | None, path: Path) -> list[Any]:
    kept = [item for _, item in zip(range(limit or MAX_ITEMS + 1), items)]
    if not kept:
        raise UserError(f"{path} holds nothing to score on.")
    return kept


def _by_name(paths: Sequence[Path], flag: str) -> dict[str, Path]:
    """Each file under its name without suffixes."""
    named: dict[str, Path] = {}
    for path in paths:
        name = path.name.rpartition(suffix(path))[0] if suffix(path) in path.name else path.stem
        if named.setdefault(name or path.name, path) != path:
            raise UserError(f"{flag}: {named[name]} and {path} would both be scored as {name}. Rename one.")
    return named


def _is_task_name(word: str) -> bool:
    path = user_path(word)
    return not path.exists() and suffix(path) not in SUFFIXES and len(path.parts) == 1


@dataclass(frozen=True)
class ScoreInputs:
    """The contents of the scorecard's files. It is false if the flags ask for nothing."""

    flags: ScoreFlags
    texts: dict[str, list[str]]  # each file's documents, by its name
    tasks: dict[str, list[Question]]
    task_names: list[str]  # of lm-eval's own
    prompts: list[list[Message]]

    @staticmethod
    def read(flags: ScoreFlags, encoding: str = "utf-8") -> ScoreInputs:
        limit = flags.score_limit
        task_names = [word for word in flags.tasks if _is_task_name(word)]
        if task_names and importlib.util.find_spec("lm_eval") is None:
            raise UserError(
                f"--tasks {task_names[0]} is not a file. For lm-eval's tasks, run `pip install 'quintet[eval]'`."
            )
        text_files = _by_name(flags.text, "--text")
        task_files = _by_name([user_path(word) for word in flags.tasks if word not in task_names], "--tasks")
        return ScoreInputs(
            flags=flags,
            texts={name: _first(_documents(path, encoding), limit, path) for name, path in text_files.items()},
            tasks={name: _first(_questions(path, encoding), limit, path) for name, path in task_files.items()},
            task_names=task_names,
            prompts=_first(_prompts(flags.prompts, encoding), limit, flags.prompts) if flags.prompts else [],
        )

    def __bool__(self) -> bool:
        return bool(self.texts or self.tasks or self.task_names or self.prompts)

    @property
    def documents(self) -> list[str]:
        """The held-out text, which a trainer must not train on."""
        return [document for documents in self.texts.values() for document in documents]

    def banner(self) -> list[str]:
        """The line for a run's first screen, if there is anything to score."""
        parts = [f"{name}, {len(documents):,} documents" for name, documents in self.texts.items()]
        parts += [f"{name}, {len(questions):,} questions" for name, questions in self.tasks.items()]
        parts += [f"{name}, from lm-eval" for name in self.task_names]
        if self.prompts:
            parts.append(f"{len(self.prompts):,} prompts")
        return [f"Scorecard: {'; '.join(parts)}"] if parts else []
