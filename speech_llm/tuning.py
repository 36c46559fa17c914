"""LoRA for the speech model, as for adding a voice: adapters on Qwen2's layers, while the pretrained weights stay."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.models import lora
from common.models.decoder import DecoderConfig
from common.models.lora import Lora
from quintet_kernels import Plan
from speech_llm.formats.config import Lm
from speech_llm.models.model import SpeechModel
from speech_llm.settings import Flags

DECODER = "llm."
SAMPLED_VALUES = 1024  # of each tensor, for the checksum


def _module_of(name: str) -> str:
    return name.partition(".")[0]


@dataclass(frozen=True)
class Tuning:
    qwen: DecoderConfig
    lm: Lm
    spec: Lora
    start: Mapping[str, Tensor]  # the pretrained weights
    saved: frozenset[str]  # of those, the speech modules that train whole

    @staticmethod
    def of(flags: Flags, qwen: DecoderConfig, lm: Lm, start: Mapping[str, Tensor], fresh: set[str]) -> Tuning:
        """`fresh` names the modules in `start` that have random weights. They train, as do those that it lacks."""
        if not start:
            raise UserError("--train_type lora needs weights to adapt: --pretrained_model or --qwen_pretrain_path.")
        spec = Lora(
            targets=lora.find_modules(qwen, flags.target_modules, "--target_modules"),
            rank=flags.lora_rank,
            alpha=flags.lora_alpha,
            dropout=flags.lora_dropout,
            rslora=flags.use_rslora,
        )
        if not all(module.endswith("_proj") for module in spec.targets):
            raise UserError("--target_modules takes only the linear layers of Qwen2's blocks, such as q_proj.")
        return Tuning(qwen, lm, spec, start, frozenset({*flags.modules_to_save, *fresh}))

    def frozen(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.start.items() if _module_of(name) not in self.saved}

    def first_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.start.items() if _module_of(name) in self.saved}

    def build(self, plan: Plan, recompute: bool) -> SpeechModel:
        model = SpeechModel(self.qwen, self.lm, plan, recompute, self.spec)
        for name in self.frozen():
            model.get_parameter(name).requires_grad_(False)
        return model

    def merged(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All weights of the plain model that computes what the adapted one does."""

        def of_decoder(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name.removeprefix(DECODER): weights[name] for name in weights if name.startswith(DECODER)}

        decoder = lora.merged(self.qwen, self.spec, of_decoder(self.start), of_decoder(trained))
        others = {name: tensor for name, tensor in {**self.start, **trained}.items() if not name.startswith(DECODER)}
        return {DECODER + name: tensor for name, tensor in decoder.items()} | others

    def identity(self) -> dict[str, Any]:
        """What a resumed run must match: its state does not hold the frozen weights."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.frozen().items()):
            digest.update(tensor.flatten()[:SAMPLED_VALUES].to(torch.float32).numpy().tobytes())
        return {"LoRA's scale": self.spec.scale, "the checksum of the frozen weights": digest.hexdigest()[:16]}
