"""Joins token files end to end."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser
from common.io.files import user_path
from korean_llm.data.token_file import described, open_tokens, writing_tokens


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("korean_llm.merge", __doc__)
    parser.usage = "%(prog)s IN... OUT"
    parser.add_argument("inputs", nargs="+", type=user_path, metavar="IN", help="Token files of one tokenizer.")
    parser.add_argument("output", type=user_path, metavar="OUT", help="The new file.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUT if it exists.")
    flags = parser.read(argv)
    if flags.output.exists() and not flags.overwrite:  # as when a glob's last match is taken for OUT
        raise UserError(f"{flags.output} exists. Name a new file last, or pass --overwrite.")
    total = sum(len(open_tokens(path)) for path in flags.inputs)

    # A file without a sidecar has an unknown tokenizer. It may be merged, and then the result's is unknown too.
    by_tokenizer = {described(path).get("tokenizer"): path for path in flags.inputs}
    known = [path for tokenizer, path in by_tokenizer.items() if tokenizer]
    if len(known) > 1:
        raise UserError(f"{known[0]} and {known[1]} were made by different tokenizers.")
    tokenizer = next(iter(by_tokenizer)) if len(by_tokenizer) == 1 else None

    with writing_tokens(flags.output, tokenizer) as out:
        for path in log.progress(flags.inputs, "files", len(flags.inputs)):
            with open(path, "rb") as file:
                shutil.copyfileobj(file, out)
    log.say(f"Wrote {flags.output}: {total:,} tokens.")


if __name__ == "__main__":
    run_command(main)
