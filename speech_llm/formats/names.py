"""The original's `llm.pt`: one flat dict of tensors, perhaps with `epoch` and `step`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.formats.names import Layout
from common.io.tensors import load_pt, unwrapped
from common.models import hf
from common.models.decoder import DecoderConfig
from speech_llm.formats.config import SPEAKER_GROUPS, Lm, Recipe
from speech_llm.models.model import SpeechModel

ENCODER = "speaker_encoder."
AFFINE = "spk_embed_affine_layer."
TEXT_HEAD = "llm.model.lm_head.weight"
TEXT_EMBEDDING = "llm.model.model.embed_tokens.weight"


def read_file(path: Path) -> tuple[dict[str, Tensor], int, int]:
    """The tensors under the original's names, the epoch and the step. DDP's and DeepSpeed's wrapping is removed."""
    saved = unwrapped(load_pt(path), path)
    tensors = unwrapped(saved["module"], path) if "module" in saved else saved
    epoch = saved.get("epoch", -1)
    step = saved.get("step", 0)
    if type(epoch) is not int or type(step) is not int or epoch < -1 or step < 0:
        raise UserError(f"{path}: epoch and step must be whole numbers, not {epoch!r} and {step!r}.")
    kept = {}
    for name, value in tensors.items():
        if isinstance(value, Tensor) and not name.endswith("inv_freq"):
            kept[name] = value
    if "llm_decoder.weight" not in kept:
        raise UserError(f"{path} is not a CosyVoice2 language model: it has no llm_decoder.weight.")
    return kept, epoch, step


def fitted(lm: Lm, theirs: Mapping[str, Tensor]) -> Lm:
    """`lm` with the width and depth of the file's speaker encoder, which no config of the original states."""
    bias = theirs.get(f"{ENCODER}init.bias")
    if bias is None or bias.numel() % SPEAKER_GROUPS:
        return lm
    blocks = {name.split(".")[2] for name in theirs if name.startswith(f"{ENCODER}attn.")}
    return replace(lm, speaker_width=bias.numel(), speaker_blocks=len(blocks))


def layout(qwen: DecoderConfig, lm: Lm) -> Layout:
    """The decoder has Hugging Face's names under `llm.model.`; every other tensor has the same name as ours."""
    decoder = hf.layout(replace(qwen, tied=True)).pieces
    with torch.device("meta"):
        model = SpeechModel(qwen, lm)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    pieces = {name: {name: shape} for name, shape in shapes.items()}
    for name, parts in decoder.items():
        pieces[f"llm.{name}"] = {f"llm.model.{part}": shape for part, shape in parts.items()}
    return Layout(pieces)


def _new_speaker(qwen: DecoderConfig, lm: Lm, seed: int) -> dict[str, Tensor]:
    """Randomly initialised weights for the speaker encoder and its projection. The global rng is left as it was."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        small = SpeechModel(replace(qwen, layers=0, vocab_size=1), lm)
    return {name: tensor for name, tensor in small.state_dict().items() if name.startswith((ENCODER, AFFINE))}


def to_ours(
    theirs: Mapping[str, Tensor], qwen: DecoderConfig, recipe: Recipe, source: Path, tell: Callable[[str], Any]
) -> dict[str, Tensor]:
    """All weights of the model, under our names. Only the speaker encoder's may be missing; `tell` logs a note."""
    lm = recipe.lm
    names = layout(qwen, lm)
    kept = {name: tensor for name, tensor in theirs.items() if name != TEXT_HEAD}
    has_encoder = any(name.startswith(ENCODER) for name in theirs)
    if not lm.use_speaker_encoder:
        kept = {name: tensor for name, tensor in kept.items() if not name.startswith((ENCODER, AFFINE))}
        if has_encoder:
            tell(f"{source} was trained with a speaker encoder, which is left out: use_speaker_encoder is off.")
    elif not has_encoder:
        speaker = _new_speaker(qwen, lm, recipe.train.seed)
        new = {name: tensor for name, tensor in speaker.items() if name not in kept}
        tell(f"{source} lacks {len(new)} speaker tensors, which start fresh: {', '.join(new)}.")
        kept |= new
    return names.to_ours(kept, source)


def spare_affine(width: int, lm: Lm) -> dict[str, Tensor]:
    """A speaker projection of zeros. The fork's strict `load_state_dict` wants one even where nothing uses it."""
    return {f"{AFFINE}weight": torch.zeros(width, lm.spk_embed_dim), f"{AFFINE}bias": torch.zeros(width)}


def to_theirs(ours: Mapping[str, Tensor], names: Layout, recipe: Recipe) -> dict[str, Tensor]:
    theirs = names.to_theirs(ours)
    theirs[TEXT_HEAD] = theirs[TEXT_EMBEDDING]
    if not recipe.fork:
        return theirs
    width = theirs[TEXT_HEAD].shape[1]
    return spare_affine(width, recipe.lm) | theirs  # a trained projection replaces the zeros
