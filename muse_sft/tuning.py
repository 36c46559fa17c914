"""The weights that a run trains: all of them, all but the frozen ones, or LoRA's."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from common.cli.errors import UserError
from common.models import cost, hf, lora, peft
from common.models.config import DecoderConfig
from common.models.fused_decoder import build_decoder
from common.models.hf_folder import ModelFolder, weights_checksum
from common.models.layout import Layout
from common.models.lora import EMBEDDING, HEAD, Lora
from common.models.model_folder import untrained_ids
from common.models.reference import Decoder
from common.models.weights import decoder_config, in_transformers_order, read_base_weights, read_weights
from muse_sft.data.music import MARKERS
from muse_sft.data.tokenizer import Encoder
from muse_sft.settings import Flags, TrainFlags
from quintet_kernels import Plan


@dataclass(frozen=True)
class Tuning:
    """A pretrained model, with the choice of what trains in it."""

    model: ModelFolder
    config: DecoderConfig  # its head is untied from the embedding if LoRA trains either whole
    seed: int  # of new tokens' rows
    lora: Lora | None = None
    frozen: tuple[str, ...] = ()  # without LoRA: the tensors that stay as they are, under our names
    remarks: tuple[str, ...] = ()

    def build(self, plan: Plan, activation_checkpointing: bool) -> Decoder:
        if self.lora:
            return lora.adapted(self.config, self.lora, plan, activation_checkpointing)
        model = build_decoder(self.config, plan, activation_checkpointing)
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

    @cached_property
    def base_checksum(self) -> str:
        """The checksum of the frozen base, which a LoRA checkpoint records; "" without LoRA."""
        return weights_checksum(self.model.path) if self.lora else ""

    def _split_base(self) -> tuple[dict[str, Tensor], ...]:
        assert self.lora
        return lora.split_base(self.config, self.lora, read_base_weights(self.model, self.config, self.seed))

    def base_weights(self) -> dict[str, Tensor]:
        """The weights that LoRA leaves frozen."""
        frozen, _ = self._split_base()
        return frozen

    def first_weights(self) -> dict[str, Tensor]:
        """The weights that a new run starts from, beside the frozen base. New adapters are not among them."""
        if not self.lora:
            return read_weights(self.model, self.seed)
        if self.model.adapter:
            _, trained = peft.read_adapter(self.model.adapter, self.config)
        elif self.lora.saved or self.lora.tokens:
            _, trained = self._split_base()
        else:
            trained = {}
        return trained

    def activation_bytes(self, plan: Plan, checkpointing: bool, *, tokens: int, varlen: bool) -> int:
        """The peak memory of a micro-batch of `tokens`."""
        frozen_head = self.lora is not None and HEAD not in self.lora.saved
        base = cost.activation_bytes(self.config, tokens, plan, checkpointing, varlen=varlen, frozen_head=frozen_head)
        return base + (lora.activation_bytes(self.config, self.lora, tokens, checkpointing) if self.lora else 0)

    def describe(self) -> list[str]:
        """Lines for the banner."""
        lines = list(self.remarks)
        if self.lora:
            lines.append(f"LoRA: {self.lora.describe()}")
        if self.frozen:
            lines.append(f"Frozen: {len(self.frozen)} tensors, from {self.frozen[0]} to {self.frozen[-1]}")
        return lines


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
    base = ModelFolder.open(model.path)
    ids = set(range(base.size("vocab_size"), model.size("vocab_size")))
    if model.texts.get("tokenizer.json") != base.texts.get("tokenizer.json"):  # new tokens may also take spare rows
        ids |= set(encoder.known.tolist()) - set(base.tokenizer().get_vocab().values())
    if flags.train_audio_tokens:
        if not encoder.is_code.any():
            raise UserError(f"--train_audio_tokens: {model.path} has none. muse_sft.add_tokens adds them.")
        markers = [encoder.tokenizer.token_to_id(marker) for marker in MARKERS]
        ids |= {*np.flatnonzero(encoder.is_code).tolist(), *(marker for marker in markers if marker is not None)}
    return tuple(sorted(ids))


def _new_lora(encoder: Encoder, config: DecoderConfig, flags: Flags) -> Tuning:
    saved = lora.find_modules(config, flags.train.modules_to_save, "--modules_to_save")
    if flags.train.target_regex:
        targets = tuple(filter(_search(flags.train.target_regex, "target_regex").fullmatch, lora.places(config)))
    else:
        targets = lora.find_modules(config, flags.lora.target_modules, "--target_modules")
    targets = tuple(module for module in targets if module not in saved)
    if not targets:
        raise UserError("no layer gets an adapter. Their whole names are like model.layers.0.self_attn.q_proj.")

    remarks = []
    tokens = tuple(sorted({*_token_ids(encoder, flags.train), *untrained_ids(encoder.model)}))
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

    spec = replace(Lora.of(flags.lora, config), targets=targets, saved=saved, tokens=tokens)
    lora.check(config, spec, "--target_modules or --modules_to_save")
    return Tuning(encoder.model, config, flags.train.seed, spec, remarks=tuple(remarks))


def choose_tuning(encoder: Encoder, flags: Flags) -> Tuning:
    model = encoder.model
    config = replace(decoder_config(model), neftune_alpha=flags.train.neftune_noise_alpha)
    hf.require_within_window(model.config, flags.data.max_length or 0, "--max_length", model.path / "config.json")
    if flags.train.train_type == "full":
        remarks = (f"The adapter {model.adapter} is merged into its base, and all of that trains.",)
        frozen = _frozen_tensors(config, flags.train)
        return Tuning(model, config, flags.train.seed, frozen=frozen, remarks=remarks if model.adapter else ())
    if not model.adapter:
        return _new_lora(encoder, config, flags)

    spec, _ = peft.read_adapter(model.adapter, config)
    if flags.rlhf:  # it would be noise in the rewards
        spec = replace(spec, dropout=0.0)
    is_whole = EMBEDDING in spec.saved
    if not is_whole and not set(_token_ids(encoder, flags.train)) <= set(spec.tokens):
        raise UserError(f"{model.adapter} does not train these tokens' rows. Start anew from its muse_sft.merge.")
    own = "rank, scale and modules" if flags.rlhf else "rank, scale, dropout and modules"
    remarks = (f"The adapter {model.adapter} trains on, with its own {own}.",)
    return Tuning(model, config, flags.train.seed, spec, remarks=remarks)
