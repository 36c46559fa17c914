"""Makes preference pairs from a chat model's own loops.

The model answers the prompts of some chats greedily. Where its reply repeats itself, that reply is rejected, and the
chat's own is chosen.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.data.records import read_records
from common.io.files import write_text
from common.io.outputs import check_output
from common.io.text import read_json_object
from common.score.scorecard import SAMPLES, repeated_trigrams

LOOP = re.compile(r"(.{2,40}?)\1\1", re.DOTALL)  # three times in a row, as in a loop inside one word


@dataclass(frozen=True)
class Flags:
    """Flags."""

    chats: Path = option(REQUIRED, "Rows of `messages` that end in a reply.")
    scores: Path = option(REQUIRED, "What `korean_llm.score --prompts CHATS` printed for one model.")
    output: Path = option(REQUIRED, "The pairs, as JSON lines.")


def loops(reply: str) -> bool:
    return repeated_trigrams(reply) > 0 or bool(LOOP.search(reply))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.looping_pairs", __doc__, argv)
    check_output(flags.output, "--output", lambda path: False, overwrite=False)
    (scores,) = read_json_object(flags.scores, limit=2**30).values()
    lines = []
    for record, sample in zip(read_records(flags.chats), scores[SAMPLES]):
        chat = record.columns()
        if chat["messages"][-2]["content"] != sample["prompt"]:
            raise UserError(f"{flags.chats}:{record.line}: {flags.scores} has a reply to another prompt here.")
        if loops(sample["greedy"]):
            lines.append(json.dumps(chat | {"rejected_response": sample["greedy"]}, ensure_ascii=False) + "\n")
    if not lines:
        raise UserError(f"no reply in {flags.scores} repeats itself, so there is no pair to make.")
    write_text(flags.output, "".join(lines))
    log.say(f"Wrote {flags.output}: {len(lines):,} of {len(scores[SAMPLES]):,} replies loop.")


if __name__ == "__main__":
    run_command(main)
