"""Prints a model's loss, perplexity and bits per byte on a token file."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import RunOptions, device_option, precision_option
from common.data.token_file import BLOCK, open_tokens, stray_id
from common.dist import World, find_world
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.tokenizer import open_vocabulary, text_bytes, tokenizer_in

if TYPE_CHECKING:
    from common.cluster.group import Group
    from common.data.sampler import Batch


@dataclass(frozen=True)
class EvaluateSettings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, a run's folder or a Llama folder.", value="DIR")
    data: Path = option(REQUIRED, "The token file.", value="FILE")
    tokenizer: Path | None = option(None, "The file's tokenizer, for bits per byte. Default: the checkpoint's.")
    seq_len: int | None = option(None, "The window. Default: 2048, or the model's context if shorter.", least=1)
    stride: int | None = option(None, "How far the window moves. Default: a quarter of it.", least=1)
    as_in_training: bool = option(
        False, "Repeat the log's val_loss: the run's own windows, --document_mask and --val_tokens."
    )
    batch_size: int = option(4, "Windows at a time.", least=1)
    device: str | None = device_option()
    precision: str = precision_option()


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(EvaluateSettings, "korean_llm.evaluate", __doc__, argv)
    if settings.as_in_training and (settings.seq_len or settings.stride):
        raise UserError("--as_in_training takes the run's own windows, and no --seq_len or --stride.")
    world = find_world(os.environ)
    if world.size == 1:
        _evaluate(settings, None)
        return
    from common.cluster.group import joined

    with joined(world, RunOptions(), cpu=settings.device == "cpu") as group:
        _evaluate(replace(settings, device=str(group.device)), group)


def _evaluate(settings: EvaluateSettings, group: Group | None) -> None:
    """Under a launcher, each rank of the `group` scores its share of the windows."""
    tokens = open_tokens(settings.data, 2)
    from korean_llm.compat.checkpoint import locate, tokenizer_of, validation_windows
    from korean_llm.infer.decoding import open_model, sliding_windows, summed_loss

    source = locate(settings.checkpoint)
    vocabulary = open_vocabulary(settings.tokenizer, source) if settings.tokenizer or tokenizer_in(source) else None
    prints = [Fingerprint.of_token_file(settings.data), tokenizer_of(settings.checkpoint)]
    if vocabulary:
        prints.append(Fingerprint.of_tokenizer(vocabulary))
    for first, second in itertools.combinations(prints, 2):
        require_same(first, second, log.note)

    # Check the window and the ids against the model.
    model, context = open_model(settings.checkpoint, settings.device, settings.precision)
    seq_len = settings.seq_len or min(2048, context)
    stride = settings.stride or max(1, seq_len // 4)
    if settings.as_in_training:
        windows, max_tokens = validation_windows(source, tokens, settings.batch_size)
        seq_len = stride = windows.length
    if stride > seq_len:
        raise UserError(f"--stride is {stride}, which would skip tokens: the window is {seq_len}.")
    if seq_len > context:
        log.note(f"--seq_len {seq_len} is longer than the {context} tokens that the model was trained on.")
    tokenizer_size = vocabulary.size if vocabulary else model.config.vocab_size
    for block in range(tokens.blocks):
        error = stray_id(tokens.path, tokens.block(block), min(model.config.vocab_size, tokenizer_size), block * BLOCK)
        if error:
            raise UserError(f"{error} The file was made with another tokenizer.")

    # Score the run's own windows, or every token but the first.
    if settings.as_in_training:
        micro_batches = windows.in_file_order(max_tokens)
        load: Callable[[Sequence[int]], Batch] = windows.load
        byte_count = windows.target_bytes(vocabulary, max_tokens) if vocabulary else 0
    else:
        micro_batches, load = sliding_windows(tokens, seq_len, stride, settings.batch_size)
        byte_count = text_bytes(tokens[:], vocabulary) if vocabulary else 0
    world = group.world if group else World()
    own = summed_loss(model, micro_batches[world.rank :: world.size], load)
    nats, scored_tokens = group.sum(*own) if group else own
    if not world.main:
        return
    loss = nats / scored_tokens
    result = {"loss": loss, "perplexity": math.exp(loss), "tokens": int(scored_tokens)}
    if byte_count > 0:
        result["bits_per_byte"] = nats / math.log(2) / byte_count
        result["bytes"] = byte_count
    log.say(json.dumps({**result, "seq_len": seq_len, "stride": stride}))


if __name__ == "__main__":
    run_command(main)
