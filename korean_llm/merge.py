"""Joins token files end to end."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser
from common.data.token_file import check_token_output, described, open_tokens, sidecar, tokenizer_path, writing_tokens
from common.io.files import user_path
from korean_llm.data.fingerprint import Fingerprint, require_same


def _refuse(message: str) -> None:
    raise UserError(f"files of different tokenizers are not merged. {message}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("korean_llm.merge", __doc__)
    parser.usage = "%(prog)s IN... OUT"
    parser.add_argument("inputs", nargs="+", type=user_path, metavar="IN", help="Token files of one tokenizer.")
    parser.add_argument("output", type=user_path, metavar="OUT", help="The new file.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUT if it exists.")
    flags = parser.read(argv)
    # The last match of a glob is easily taken for OUT.
    check_token_output(flags.output, "OUT", flags.overwrite, [*flags.inputs, *map(sidecar, flags.inputs)])
    inputs = [open_tokens(path) for path in flags.inputs]
    total = sum(len(tokens) for tokens in inputs)

    # A file without a sidecar has an unknown tokenizer. It may be merged, and then the result's is unknown too.
    prints = [Fingerprint.of_token_file(path) for path in flags.inputs]
    known = sorted((one for one in prints if one.file), key=lambda one: not one.pieces)
    for other in known[1:]:
        require_same(known[0], other, _refuse)
    merged = known[0] if len(known) == len(prints) else Fingerprint(flags.output)
    dtype = inputs[0].dtype
    for path, tokens in zip(flags.inputs, inputs):
        if tokens.dtype != dtype:
            _refuse(f"{flags.inputs[0]} holds {dtype.name} ids, and {path} {tokens.dtype.name}.")
    tokenizer: dict[str, object] = {**merged.record, "path": tokenizer_path(flags.inputs[0])}
    for key in ("eos", "vocab_size"):
        values = {described(path).get(key) for path in flags.inputs} - {None}
        tokenizer[key] = values.pop() if len(values) == 1 else None

    with writing_tokens(flags.output, dtype, tokenizer) as out:
        for path in log.progress(flags.inputs, "files", len(flags.inputs)):
            with open(path, "rb") as file:
                shutil.copyfileobj(file, out)
    log.say(f"Wrote {flags.output}: {total:,} tokens.")


if __name__ == "__main__":
    run_command(main)
