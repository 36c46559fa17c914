"""Shows the rows of a data set as training sees them.

It prints `input_ids` and `labels` as JSON lines, or coloured text. For a pair, they are those of the chosen side,
and `rejected_input_ids` and `rejected_labels` follow.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import Parser, build, option
from muse_sft.data.dataset import read_dataset
from muse_sft.data.opening import open_encoder
from muse_sft.data.tokenizer import Encoder, Row
from muse_sft.settings import RLHF_TYPES, DataFlags, data_flags, pair_flags

GREEN = "\x1b[32m"
DIM = "\x1b[2m"
PLAIN = "\x1b[0m"
TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class ViewFlags:
    """Output."""

    color: bool = option(False, "Text instead of JSON: green has loss, dim has none.", aliases=["--colour"])
    limit: int | None = option(None, "Show only this many rows.", least=1, value="ROWS")
    rlhf_type: str | None = option(None, "Read the rows as pairs, as this method does.", choices=RLHF_TYPES)


def coloured(row: Row, encoder: Encoder) -> str:
    """The row's text, green where it has loss. Control characters in the data are shown escaped."""
    parts = []
    tokens = zip(row.ids.tolist(), row.labels >= 0)
    for has_loss, run in itertools.groupby(tokens, key=lambda pair: pair[1]):
        text = encoder.decode([token for token, _ in run], controls=True)
        text = TERMINAL_CODES.sub(lambda match: repr(match[0])[1:-1], text)
        colour = GREEN if has_loss else DIM
        parts.append(colour + text + PLAIN)
    return "".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.inspect", __doc__, DataFlags, ViewFlags).read(argv)
    view = build(ViewFlags, given)
    encoder, flags = open_encoder(pair_flags(given, view.rlhf_type) if view.rlhf_type else data_flags(given))
    with read_dataset(encoder.for_pairs() if view.rlhf_type else encoder, flags) as data:
        for index, (file_number, row_number) in enumerate(data.picks[: view.limit].tolist()):
            file = data.files[file_number]
            line = int(file.index["line"][row_number])
            sides = dict(zip(("", "rejected_"), data.pair(index) if view.rlhf_type else [data[index]]))
            shown: dict[str, object] = {"file": str(file.path), "line": line, "row": row_number}
            for side, row in sides.items():
                if view.color:
                    counts = f"{len(row.ids)} tokens, {(row.labels >= 0).sum()} with loss"
                    print(f"{file.path}:{line}: {'rejected, ' if side else ''}{counts}")
                    print(coloured(row, encoder))
                shown |= {f"{side}input_ids": row.ids.tolist(), f"{side}labels": row.labels.tolist()}
                if row.weighted:
                    shown["loss_scale"] = row.loss.tolist()
            if not view.color:
                print(json.dumps(shown))
    for remark in data.report():
        log.note(remark)


if __name__ == "__main__":
    run_command(main)
