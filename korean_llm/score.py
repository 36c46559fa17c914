"""Scores models side by side: bits per byte, multiple choice, and how they reply.

It prints JSON, keyed by model, on stdout, and a table on stderr. Under a launcher the ranks share the work.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.cli.options import RunOptions, device_option, precision_option, text_encoding_option
from common.dist import find_world
from common.io.files import user_path
from common.io.outputs import check_output, is_png
from common.models.model_folder import is_korean_checkpoint, open_model
from common.score.inputs import ScoreFlags, ScoreInputs
from common.score.text_io import TextIO

if TYPE_CHECKING:
    from torch import Tensor

    from common.cluster.group import Group
    from common.models.config import DecoderConfig


@dataclass(frozen=True)
class ScoreSettings:
    """The models."""

    models: tuple[str, ...] = option(
        REQUIRED, "Checkpoints, run folders, Hugging Face folders, hub ids or adapters.", aliases=["--model"]
    )
    tokenizer: Path | None = option(None, "For the checkpoints that carry none, such as the original's.")
    plot: Path | None = option(None, "Draws the scores into this PNG.", value="FILE")
    text_encoding: str = text_encoding_option()
    device: str | None = device_option()
    precision: str = precision_option()


class Found(NamedTuple):
    text_io: TextIO
    read: Callable[[], tuple[DecoderConfig, Mapping[str, Tensor]]]


def _find(name: str, tokenizer: Path | None) -> Found:
    """A model without its weights, so that a wrong name shows before any model is scored."""
    from common.models.weights import decoder_config, read_weights
    from korean_llm.compat import checkpoint
    from korean_llm.data.fingerprint import Fingerprint, require_same
    from korean_llm.data.tokenizer import open_vocabulary, tokenizer_in
    from korean_llm.infer.decoding import text_io_of

    given = user_path(name)
    path = checkpoint.locate(given) if given.exists() else given
    if not is_korean_checkpoint(path):
        model = open_model(name)
        config = decoder_config(model)
        return Found(TextIO.of(model), lambda: (config, read_weights(model)))
    vocabulary = open_vocabulary(None if tokenizer_in(path) else tokenizer, path, given)
    require_same(Fingerprint.of_tokenizer(vocabulary), checkpoint.tokenizer_of(path), log.note)
    sizes, _, _ = checkpoint.describe(path)
    if vocabulary.size > sizes.vocab_size:
        raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but {path} has {sizes.vocab_size}.")
    return Found(text_io_of(vocabulary, sizes.max_seq_len), lambda: checkpoint.read_model(path)[:2])


def _add_forgetting(scores: dict[str, dict[str, Any]]) -> None:
    """The rise in bits per byte over the first model's."""
    first, *others = scores.values()
    for later in others:
        for key in [key for key in first if key.startswith("text/")]:
            later[key.replace("/bits_per_byte", "/forgetting")] = later[key] - first[key]


def _score_all(settings: ScoreSettings, inputs: ScoreInputs, group: Group, device: str | None) -> None:
    from common.infer.inference import frozen_weights, open_decoder
    from common.score import display, scorecard
    from common.score.runners import WholeModel

    found = {name: _find(name, settings.tokenizer) for name in settings.models}
    scorecard.check_task_names(inputs)
    scores = {}
    for name, model in found.items():
        if group.world.main:
            log.note(f"Scoring {name}.")
        runner = WholeModel(open_decoder(*model.read(), device, settings.precision), group)
        with frozen_weights():
            scores[name] = scorecard.score(runner, model.text_io, inputs)
        del runner
    if not group.world.main:
        return
    _add_forgetting(scores)
    log.say(json.dumps(scores, ensure_ascii=False, indent=2))
    display.show_table(scores)
    if settings.plot:
        display.plot(scores, settings.plot)


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("korean_llm.score", __doc__, ScoreSettings, ScoreFlags).read(argv)
    settings = build(ScoreSettings, given)
    if settings.plot:
        check_output(settings.plot, "--plot", is_png, overwrite=True)
    inputs = ScoreInputs.read(build(ScoreFlags, given), settings.text_encoding)
    if not inputs:
        raise UserError("there is nothing to score on. Give --text, --tasks or --prompts.")

    from common.cluster.group import Group, joined

    world = find_world(os.environ)
    if world.size == 1:
        _score_all(settings, inputs, Group(), settings.device)
        return
    with joined(world, RunOptions(), cpu=settings.device == "cpu") as group:
        _score_all(settings, inputs, group, str(group.device))


if __name__ == "__main__":
    run_command(main)
