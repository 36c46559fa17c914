"""Which weights a run trains: all of them, all but the frozen ones, or LoRA's."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from common.cli.errors import UserError
from common.formats import peft
from common.formats.names import Layout
from common.models import hf, lora
from common.models.decoder import DecoderConfig, LanguageModel
from common.models.lora import EMBEDDING, HEAD, Lora
from muse_sft.data.music import MARKERS
from muse_sft.data.tokenizer import Encoder
from muse_sft.formats.hf_folder import ModelFolder
from muse_sft.formats.weights import decoder_config, in_transformers_order, read_base_weights, read_weights
from muse_sft.settings import TrainFlags
from quintet_kernels import Plan


@dataclass(frozen=True)
class Tuning:
    model: ModelFolder
    config: DecoderConfig  # its head is untied from the embedding if LoRA trains either whole
    seed: int = 0
    lora: Lora | None = None
    frozen: tuple[str, ...] = ()  # without LoRA: the tensors that stay as they are, under our names
    remarks: tuple[str, ...] = ()

    def build(self, plan: Plan, recompute: bool) -> LanguageModel:
        if self.lora:
            return lora.adapted(LanguageModel, self.config, self.lora, plan, recompute)
        model = LanguageModel(self.config, plan, recompute)
        for name in self.frozen:
            model.get_parameter(name).requires_grad_(False)
        return model

    @cached_property
    def layout(self) -> Layout:
        """The tensors that train, under our names and those of a checkpoint."""
        if self.lora:
            return peft.layout(self.config, self.lora)
        pieces = hf.layout(self.config).pieces
        return Layout({name: parts for name, parts in pieces.items() if name not in self.frozen})

    def _split_base(self) -> tuple[dict[str, Tensor], ...]:
        assert self.lora
        return lora.split_base(self.config, self.lora, read_base_weights(self.model, self.config, self.seed))

    def base_weights(self) -> dict[str, Tensor]:
        """What LoRA leaves frozen."""
        frozen, _ = self._split_base()
        return frozen

    def first_weights(self) -> dict[str, Tensor]:
        """What a new run starts from, beside the frozen base. New adapters are not among them."""
        if not self.lora:
            return read_weights(self.model, self.seed)
        if self.model.adapter:
            _, trained = peft.read_adapter(self.model.adapter, self.config)
        elif self.lora.saved or self.lora.tokens:
            _, trained = self._split_base()
        else:
            trained = {}
        return trained

    def identity(self) -> dict[str, Any]:
        """What a resumed run must match. The shapes of its tensors are checked anyway."""
        if self.lora:
            return {"LoRA's scale": self.lora.scale, "the checksum of --model": self.model.fingerprint()}
        return {"the frozen tensors": list(self.frozen)} if self.frozen else {}

    def replica_bytes(self) -> int:
        """Under LoRA: the base in 16 bits, and 18 bytes for each parameter that trains."""
        base = sum(math.prod(shape) for shape in hf.layout(self.config).shapes.values())
        return 2 * base + 18 * sum(math.prod(shape) for shape in self.layout.shapes.values())


def _search(pattern: str | None, flag: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern or "(?!)")  # an unset one matches nothing
    except re.error as error:
        raise UserError(f"--{flag} {pattern} is not a regular expression: {error}.") from None


def _named(names: list[str], prefixes: tuple[str, ...], pattern: str | None, flag: str) -> set[str]:
    """The tensors whose names start with one of `prefixes`, or hold a match of `pattern`."""
    chosen = set(filter(_search(pattern, f"{flag}_regex").search, names))
    if pattern and not chosen:
        raise UserError(f"--{flag}_regex {pattern} matches no tensor. Their names are like {names[1]}.")
    for prefix in prefixes:
        matches = {name for name in names if name.startswith(prefix)}
        if not matches:
            raise UserError(f"--{flag}: no tensor's name starts with {prefix}. They are like {names[0]}, {names[1]}.")
        chosen |= matches
    return chosen


def _frozen_tensors(config: DecoderConfig, flags: TrainFlags) -> tuple[str, ...]:
    layout = hf.layout(config)
    shapes = layout.shapes
    names = in_transformers_order(shapes)

    # The share is counted from the embedding on, and rounded down to whole fused matrices.
    sizes = np.cumsum([math.prod(shapes[name]) for name in names])
    leading = {name for name, size in zip(names, sizes) if size <= sizes[-1] * flags.freeze_parameters_ratio}
    frozen = {part for parts in layout.pieces.values() if leading.issuperset(parts) for part in parts}
    frozen |= _named(names, flags.freeze_parameters, flags.freeze_parameters_regex, "freeze_parameters")
    frozen -= _named(names, flags.trainable_parameters, flags.trainable_parameters_regex, "trainable_parameters")
    if len(frozen) == len(names):
        raise UserError("every tensor is frozen. --trainable_parameters names those that train all the same.")

    for parts in layout.pieces.values():
        if not frozen.issuperset(parts) and not frozen.isdisjoint(parts):
            raise UserError(f"{', '.join(parts)} are one matrix here. Freeze all of them, or none.")
    return tuple(name for name, parts in layout.pieces.items() if frozen.issuperset(parts))


def _token_ids(encoder: Encoder, flags: TrainFlags) -> tuple[int, ...]:
    """The tokens whose rows train: all that the base lacks, and the music's if the flag says so."""
    model = encoder.model
    base = ModelFolder.open(str(model.path))
    ids = set(range(base.size("vocab_size"), model.size("vocab_size")))
    if model.texts["tokenizer.json"] != base.texts["tokenizer.json"]:  # new tokens may also take spare rows
        ids |= set(encoder.known.tolist()) - set(base.tokenizer().get_vocab().values())
    if flags.train_audio_tokens:
        if not encoder.is_code.any():
            raise UserError(f"--train_audio_tokens: {model.path} has none. muse_sft.add_tokens adds them.")
        markers = [encoder.tokenizer.token_to_id(marker) for marker in MARKERS]
        ids |= {*np.flatnonzero(encoder.is_code).tolist(), *(marker for marker in markers if marker is not None)}
    return tuple(sorted(ids))


def _new_lora(encoder: Encoder, config: DecoderConfig, flags: TrainFlags) -> Tuning:
    saved = lora.find_modules(config, flags.modules_to_save, "--modules_to_save")
    if flags.target_regex:
        targets = tuple(filter(_search(flags.target_regex, "target_regex").fullmatch, lora.places(config)))
    else:
        targets = lora.find_modules(config, flags.target_modules, "--target_modules")
    targets = tuple(module for module in targets if module not in saved)
    if not targets:
        raise UserError("no layer gets an adapter. Their whole names are like model.layers.0.self_attn.q_proj.")

    remarks = []
    tokens = _token_ids(encoder, flags)
    if config.tied and (EMBEDDING in saved or HEAD in saved):
        if tokens and not (EMBEDDING in saved and HEAD in saved):
            raise UserError(
                "--modules_to_save: with tokens that train, name both embed_tokens and lm_head, or neither."
            )
        config = replace(config, tied=False)
        remarks.append("As in PEFT, --modules_to_save unties the head from the embedding.")
    if EMBEDDING in saved and HEAD in saved:
        tokens = ()
    elif encoder.is_code.any() and not tokens:
        remarks.append("The audio tokens' rows are frozen. If they are new, pass --train_audio_tokens true.")

    spec = Lora(
        targets=targets,
        rank=flags.lora_rank,
        alpha=flags.lora_alpha,
        dropout=flags.lora_dropout,
        rslora=flags.use_rslora,
        saved=saved,
        tokens=tokens,
    )
    lora.check(config, spec, "--target_modules or --modules_to_save")
    return Tuning(encoder.model, config, flags.seed, spec, remarks=tuple(remarks))


def choose_tuning(encoder: Encoder, flags: TrainFlags) -> Tuning:
    model = encoder.model
    config = decoder_config(model)
    if flags.train_type == "full":
        remarks = (f"The adapter {model.adapter} is merged into its base, and all of that trains.",)
        frozen = _frozen_tensors(config, flags)
        return Tuning(model, config, flags.seed, frozen=frozen, remarks=remarks if model.adapter else ())
    if not model.adapter:
        return _new_lora(encoder, config, flags)

    spec, _ = peft.read_adapter(model.adapter, config)
    is_whole = EMBEDDING in spec.saved
    if not is_whole and not set(_token_ids(encoder, flags)) <= set(spec.tokens):
        raise UserError(f"{model.adapter} does not train these tokens' rows. Start anew from its muse_sft.merge.")
    remarks = (f"The adapter {model.adapter} trains on, with its own rank, scale, dropout and modules.",)
    return Tuning(model, config, flags.seed, spec, remarks=remarks)
