"""The original's `llm.pt`: one flat dict of tensors, perhaps with `epoch` and `step`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import hf
from common.decoder import DecoderConfig
from common.errors import UserError
from common.layout import Layout
from common.tensors import load_pt, unwrapped
from speech_llm.model import SpeechModel
from speech_llm.recipe import SPEAKER_GROUPS, Lm, Recipe

ENCODER, AFFINE = "speaker_encoder.", "spk_embed_affine_layer."
TEXT_HEAD, TEXT_EMBEDDING = "llm.model.lm_head.weight", "llm.model.model.embed_tokens.weight"


def read_file(path: Path) -> tuple[dict[str, Tensor], int, int]:
    """The tensors under the original's names, the epoch and the step. DDP's and DeepSpeed's wrapping is removed."""
    saved = unwrapped(load_pt(path), path)
    tensors = unwrapped(saved["module"], path) if "module" in saved else saved
    epoch, step = saved.get("epoch", -1), saved.get("step", 0)
    if type(epoch) is not int or type(step) is not int or epoch < -1 or step < 0:
        raise UserError(f"{path}: epoch and step must be whole numbers, not {epoch!r} and {step!r}.")
    kept = {name: x for name, x in tensors.items() if isinstance(x, Tensor) and not name.endswith("inv_freq")}
    if "llm_decoder.weight" not in kept:
        raise UserError(f"{path} is not a CosyVoice2 language model: it has no llm_decoder.weight.")
    return kept, epoch, step


def fitted(lm: Lm, theirs: Mapping[str, Tensor]) -> Lm:
    """`lm` with the width and depth of the file's speaker encoder, which no config of the original states."""
    first = theirs.get(f"{ENCODER}init.bias")
    if first is None or first.numel() % SPEAKER_GROUPS:
        return lm
    blocks = {name.split(".")[2] for name in theirs if name.startswith(f"{ENCODER}attn.")}
    return replace(lm, speaker_width=first.numel(), speaker_blocks=len(blocks))


def layout(qwen: DecoderConfig, lm: Lm) -> Layout:
    decoder = hf.layout(replace(qwen, tied=True)).pieces
    with torch.device("meta"):
        shapes = {name: tuple(x.shape) for name, x in SpeechModel(qwen, lm).state_dict().items()}
    pieces = {name: {name: shape} for name, shape in shapes.items()}
    for name, parts in decoder.items():
        pieces[f"llm.{name}"] = {f"llm.model.{part}": shape for part, shape in parts.items()}
    return Layout(pieces)


def _new_speaker(qwen: DecoderConfig, lm: Lm, seed: int) -> dict[str, Tensor]:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        small = SpeechModel(replace(qwen, layers=0, vocab_size=1), lm)
    return {name: x for name, x in small.state_dict().items() if name.startswith((ENCODER, AFFINE))}


def to_ours(
    theirs: Mapping[str, Tensor], qwen: DecoderConfig, recipe: Recipe, source: Path, tell: Callable[[str], Any]
) -> dict[str, Tensor]:
    """All weights of the model. Only the speaker's may be missing from the file; `tell` gets their names."""
    lm, kept = recipe.lm, {name: x for name, x in theirs.items() if name != TEXT_HEAD}
    names, has_encoder = layout(qwen, lm), any(name.startswith(ENCODER) for name in theirs)
    if not lm.use_speaker_encoder:
        kept = {name: x for name, x in kept.items() if not name.startswith((ENCODER, AFFINE))}
        if has_encoder:
            tell(f"{source} was trained with a speaker encoder, which is left out: use_speaker_encoder is off.")
    elif not has_encoder:
        new = {name: x for name, x in _new_speaker(qwen, lm, recipe.train.seed).items() if name not in kept}
        tell(f"{source} lacks {len(new)} speaker tensors, which start fresh: {', '.join(new)}.")
        kept |= new
    return names.to_ours(kept, source)


def spare_affine(width: int, lm: Lm) -> dict[str, Tensor]:
    """The fork's strict loader wants this layer even where nothing uses it."""
    return {f"{AFFINE}weight": torch.zeros(width, lm.spk_embed_dim), f"{AFFINE}bias": torch.zeros(width)}


def to_theirs(ours: Mapping[str, Tensor], names: Layout, recipe: Recipe) -> dict[str, Tensor]:
    theirs = names.to_theirs(ours)
    theirs[TEXT_HEAD] = theirs[TEXT_EMBEDDING]
    return (spare_affine(theirs[TEXT_HEAD].shape[1], recipe.lm) if recipe.fork else {}) | theirs
