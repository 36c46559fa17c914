"""Shows the rows of a data file as training sees them: `input_ids` and `labels` as JSON lines, or coloured text."""

from __future__ import annotations

import itertools
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common import log
from common.config import Parser, build, option
from common.errors import run_command
from muse_sft.dataset import read_dataset
from muse_sft.encoder import Encoder, Row, open_encoder
from muse_sft.flags import DataFlags
from muse_sft.records import sources

GREEN, DIM, PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"
TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class ViewFlags:
    """What to show."""

    color: bool = option(False, "Text instead of JSON: green has loss, dim has none.", aliases=["--colour"])
    limit: int | None = option(None, "Show only this many rows.", least=1)


def coloured(row: Row, encoder: Encoder) -> str:
    parts = []
    for loss, run in itertools.groupby(zip(row.ids.tolist(), row.labels >= 0), lambda pair: pair[1]):
        text = encoder.decode([token for token, _ in run], controls=True)
        parts.append((GREEN if loss else DIM) + TERMINAL_CODES.sub(lambda code: repr(code[0])[1:-1], text) + PLAIN)
    return "".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.inspect", __doc__, DataFlags, ViewFlags).read(argv)
    flags, view = build(DataFlags, given), build(ViewFlags, given)
    named = sources(flags.dataset, "dataset")
    encoder, flags = open_encoder(flags)
    with tempfile.TemporaryDirectory() as scratch:
        data = read_dataset(named, flags.cache_dir or Path(scratch), encoder, flags)
        for at, (file, number) in enumerate(data.picks[: view.limit].tolist()):
            corpus, row = data.corpora[file], data[at]
            line = int(corpus.index["line"][number])
            if view.color:
                print(f"{corpus.path}:{line}: {len(row.ids)} tokens, {(row.labels >= 0).sum()} with loss")
                print(coloured(row, encoder))
            else:
                place = {"file": str(corpus.path), "line": line, "row": number}
                print(json.dumps({**place, "input_ids": row.ids.tolist(), "labels": row.labels.tolist()}))
    for remark in data.report():
        log.note(remark)


if __name__ == "__main__":
    run_command(main)
