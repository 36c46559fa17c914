"""The scorecard's --text is held out. Leaving it out of training would change the run's numbers, so it is refused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from common.cli.errors import UserError
from common.data.token_file import TokenFile
from muse_sft.data.cache import conversation_digest
from muse_sft.data.conversation import Conversation, Round
from muse_sft.data.dataset import Dataset, Numbers
from muse_sft.data.tokenizer import Encoder

LONG_LINE = 64  # characters; a shorter line, such as a heading, may well occur in two documents


def _with_long_lines(documents: Sequence[str]) -> set[str]:
    """A .txt is scored by paragraphs, and trained on by lines."""
    return {*documents, *(line for text in documents for line in text.split("\n") if len(line) >= LONG_LINE)}


def _refusal(count: int, where: object) -> UserError:
    return UserError(
        f"--text: {count:,} of its documents or lines are in {where}, so they would be trained on. "
        "Take them out of one of the two."
    )


def refuse_in_rows(documents: Sequence[str], rows: Dataset) -> None:
    talks = (Conversation(None, [Round("", text)]) for text in _with_long_lines(documents))
    found = np.flatnonzero(np.isin(rows.digests, np.fromiter(map(conversation_digest, talks), np.uint64)))
    if len(found):
        raise _refusal(len(set(rows.digests[found])), rows.files[rows.picks[found[0], 0]].path)


def _documents_of(tokens: TokenFile, end_id: int, lengths: set[int]) -> Iterator[Numbers]:
    """The documents of these lengths, each with its end token."""
    ids = np.zeros(0, tokens.dtype)
    for number in range(tokens.blocks):
        ids = np.concatenate([ids, tokens.block(number)])
        bounds = np.append(0, np.flatnonzero(ids == end_id) + 1)
        for index in np.flatnonzero(np.isin(np.diff(bounds), list(lengths))):
            yield ids[bounds[index] : bounds[index + 1]]
        ids = ids[max(bounds[-1], len(ids) - max(lengths)) :]  # the document that goes on in the next block


def refuse_in_tokens(documents: Sequence[str], tokens: TokenFile, encoder: Encoder) -> None:
    """`encoder` is that of plain text. Documents may or may not have its start token."""
    starts = len(encoder.template.format.start)
    rows = [encoder.row(Conversation(None, [Round("", text)])).ids for text in _with_long_lines(documents)]
    wanted = {tuple(ids[skipped:].tolist()) for ids in rows for skipped in (0, starts)}
    if not wanted:
        return
    candidates = _documents_of(tokens, encoder.end_id, set(map(len, wanted)))
    found = wanted.intersection(tuple(ids.tolist()) for ids in candidates)
    if found:
        raise _refusal(len(found), tokens.path)
