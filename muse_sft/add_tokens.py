"""Adds the music tokens to a stock model.

They are <AUDIO_0> ..., [SOA] and [EOA], and go into its tokenizer and its embedding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.io.outputs import check_output, overwrite_option
from common.models.model_folder import NEW_ROWS, is_plain_model, open_model, untrained_ids
from muse_sft.compat.korean_run import as_hf_folder
from muse_sft.data.music import CODEBOOK_SIZE, music_tokens


@dataclass(frozen=True)
class AddFlags:
    """Flags."""

    model: str = option(REQUIRED, "A Hugging Face folder, or a hub id.")
    output_dir: Path = option(REQUIRED, "The new folder.")
    overwrite: bool = overwrite_option("the model in that folder")
    codebook_size: int = option(CODEBOOK_SIZE, "How many audio tokens to add.", least=1, most=2**20)
    pad_to_multiple_of: int = option(
        1, "Rounds a grown vocabulary up. The kernels need no rounding.", least=1, most=4096
    )
    seed: int = option(42, "Seeds the new rows, which lie close to the mean of the old ones.", least=0, most=2**32 - 1)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(AddFlags, "muse_sft.add_tokens", __doc__, argv)
    stock = open_model(as_hf_folder(flags.model))
    inputs = [stock.path, stock.adapter]
    check_output(flags.output_dir, "--output_dir", is_plain_model, overwrite=flags.overwrite, inputs=inputs)
    tokens = music_tokens(flags.codebook_size)
    music = stock.with_tokens(tokens, flags.pad_to_multiple_of)
    added = set(music.tokenizer().get_vocab().values()) - set(stock.tokenizer().get_vocab().values())

    from common.models.weights import read_weights, saved_dtype, write_model

    with files.atomic(flags.output_dir.absolute(), folder=True) as temporary:
        weights = read_weights(music, flags.seed)
        write_model(temporary, music, weights, saved_dtype(music))
        files.write_json(temporary / NEW_ROWS, {"ids": sorted({*added, *untrained_ids(stock)})})
    sizes = f"vocab_size was {stock.size('vocab_size'):,} and is now {music.size('vocab_size'):,}"
    log.say(f"Wrote {flags.output_dir}: {len(added):,} of {len(tokens):,} music tokens are new; {sizes}.")


if __name__ == "__main__":
    run_command(main)
