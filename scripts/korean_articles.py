"""Makes the recipe's files from a corpus of articles. Nothing of a held-out article reaches a training file.

To train on:  articles.jsonl, leads.jsonl (their first paragraphs) and chats.jsonl (a title, and its first sentence).
Held out:     held_out.jsonl, prompts.jsonl (chats too) and next_sentence.jsonl (which of four sentences comes next).
"""

from __future__ import annotations

import json
import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.data.datasets import find_dataset
from common.data.held_out import digest
from common.data.records import SUFFIXES, BadRecord, read_records
from common.io.files import atomic, write_json
from common.io.outputs import check_output, json_with
from common.io.text import read_json_object

NAMES = ("articles", "leads", "chats", "held_out", "prompts", "next_sentence")
RECORD = "source.json"
SENTENCE_END = re.compile(r"(?<=다\.)\s+")
BRACKETS = re.compile(r"\s*\([^()]*\)")  # after a title: its hanja, its English name, dates
REQUESTS = ("{}에 대해 알려 주세요.", "{}에 대해 설명해 줘.", "{}, 한 문장으로 소개해 주세요.")
LONGEST_REPLY = 160  # characters
CHOICES = 4
QUESTIONS_AN_ARTICLE = 5


@dataclass(frozen=True)
class Flags:
    """Flags."""

    articles: str = option(REQUIRED, "A file, glob, folder or hub id of records with `title` and `text`.", value="DATA")
    output_dir: Path = option(REQUIRED, "Gets the six files.")
    held_out: str | None = option(
        None, "Held-out articles. Default: a hundred of --articles, or a fifth.", value="DATA"
    )


class Article(NamedTuple):
    title: str
    text: str

    @property
    def key(self) -> int:
        return digest(unicodedata.normalize("NFC", self.text).strip().encode())

    @property
    def paragraphs(self) -> list[str]:
        return [line.strip() for line in self.text.splitlines() if line.strip()]


def read_articles(paths: Sequence[Path]) -> Iterator[Article]:
    for path in paths:
        for record in read_records(path, known_columns=["title", "text"]):
            try:
                columns = record.columns()
            except BadRecord as bad:
                raise UserError(f"{path}:{record.line}: {bad}.") from None
            if not all(isinstance(columns.get(key), str) for key in ("title", "text")):
                raise UserError(f"{path}:{record.line}: an article needs a `title` and a `text`.")
            if columns["text"].strip():
                yield Article(columns["title"], columns["text"])


def lowest_hashes(paths: Sequence[Path]) -> list[Article]:
    """The articles to hold out, which do not depend on the order of the corpus."""
    lowest: dict[int, Article] = {}
    count = 0
    for article in read_articles(paths):
        count += 1
        lowest[article.key] = article
        if len(lowest) > 100:
            del lowest[max(lowest)]
    return [lowest[key] for key in sorted(lowest)[: count // 5]]


def chats(article: Article) -> list[dict[str, Any]]:
    """A request that names the title, answered by the first sentence; none if that is long."""
    request = REQUESTS[article.key % len(REQUESTS)].format(BRACKETS.sub("", article.title))
    reply = SENTENCE_END.split(BRACKETS.sub("", article.paragraphs[0]))[0]
    messages = [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return [{"messages": messages}] if 0 < len(reply) <= LONGEST_REPLY else []


def next_sentence_questions(articles: Sequence[Article]) -> Iterator[dict[str, Any]]:
    """The wrong choices are the sentences of other articles that are nearest in length, so length tells nothing."""
    pairs = []
    for number, article in enumerate(articles):
        by_paragraph = [SENTENCE_END.split(paragraph) for paragraph in article.paragraphs]
        own = [pair for one in by_paragraph for pair in zip(one, one[1:]) if max(map(len, pair)) <= LONGEST_REPLY]
        pairs += [(number, first, second) for first, second in own[:QUESTIONS_AN_ARTICLE]]
    rng = random.Random(0)
    for number, first, second in pairs:
        others = [sentence for other, _, sentence in pairs if other != number and sentence != second]
        rng.shuffle(others)
        choices = [second, *sorted(others, key=lambda sentence: abs(len(sentence) - len(second)))[: CHOICES - 1]]
        rng.shuffle(choices)
        yield {"question": first, "choices": choices, "answer": choices.index(second)}


def rows(paths: Sequence[Path], held_out: Sequence[Article]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with the name of its file. A training article loses the paragraphs that a held-out one has too."""
    titles = {article.title for article in held_out}
    paragraphs = {paragraph for article in held_out for paragraph in article.paragraphs}
    for article in read_articles(paths):
        kept = [paragraph for paragraph in article.paragraphs if paragraph not in paragraphs]
        if kept and article.title not in titles:
            yield "articles", {"text": "\n".join(kept)}
            yield "leads", {"text": kept[0]}
            yield from (("chats", chat) for chat in chats(article) if kept[0] == article.paragraphs[0])
    for article in held_out:
        yield "held_out", {"text": article.text}
        yield from (("prompts", chat) for chat in chats(article))
    yield from (("next_sentence", question) for question in next_sentence_questions(held_out))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.korean_articles", __doc__, argv)
    paths = find_dataset(flags.articles, SUFFIXES, "--articles")
    held_out_paths = find_dataset(flags.held_out, SUFFIXES, "--held_out") if flags.held_out else []
    source = {"files": [[path.name, path.stat().st_size] for path in (*paths, *held_out_paths)]}
    record = flags.output_dir / RECORD
    if json_with("files")(record) and read_json_object(record) == source:
        log.say(f"{flags.output_dir} was made from these articles already.")
        return
    check_output(flags.output_dir, "--output_dir", lambda path: False, overwrite=False)

    held_out = list(read_articles(held_out_paths)) if flags.held_out else lowest_hashes(paths)
    if len(held_out) < 2:
        raise UserError(f"{len(held_out)} articles would be held out, and the questions need at least two.")
    counts = dict.fromkeys(NAMES, 0)
    with atomic(flags.output_dir, folder=True) as folder, ExitStack() as stack:
        files = {name: stack.enter_context(open(folder / f"{name}.jsonl", "w", encoding="utf-8")) for name in NAMES}
        for name, row in rows(paths, held_out):
            files[name].write(json.dumps(row, ensure_ascii=False) + "\n")
            counts[name] += 1
        write_json(folder / RECORD, source)
    log.say(f"Wrote {flags.output_dir}: {', '.join(f'{name} {count:,}' for name, count in counts.items())}.")


if __name__ == "__main__":
    run_command(main)
