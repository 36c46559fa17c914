"""LoRA for the speech model, as for adding a voice: adapters on Qwen2's layers, while the pretrained weights stay."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cli.options import LoraOptions
from common.models import lora
from common.models.config import DecoderConfig
from common.models.lora import Lora
from common.train.job import ModelSpec
from quintet_kernels import Plan
from speech_llm.compat.config import Lm
from speech_llm.models.fused import build_model
from speech_llm.models.model import SpeechModel

DECODER = "llm."
SAMPLED_VALUES = 1024  # of each tensor, for the checksum


def _module_of(name: str) -> str:
    return name.partition(".")[0]


@dataclass(frozen=True)
class Adaptation:
    """LoRA's adapters with the weights that they adapt."""

    qwen: DecoderConfig
    lm: Lm
    lora: Lora
    base: Mapping[str, Tensor]  # the pretrained weights. The modules that it lacks are new, and train whole
    trained_whole: Collection[str]  # the speech modules of `base` that are not frozen

    @staticmethod
    def of(
        options: LoraOptions, qwen: DecoderConfig, lm: Lm, base: Mapping[str, Tensor], trained_whole: Collection[str]
    ) -> Adaptation:
        if not base:
            raise UserError("--train_type lora needs weights to adapt: --pretrained_model or --qwen_pretrain_path.")
        adapters = Lora.of(options, qwen)
        if not all(module.endswith("_proj") for module in adapters.targets):
            raise UserError("--target_modules takes only the linear layers of Qwen2's blocks, such as q_proj.")
        return Adaptation(replace(qwen, tied=True), lm, adapters, base, trained_whole)

    def frozen(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.base.items() if _module_of(name) not in self.trained_whole}

    def _first_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.base.items() if _module_of(name) in self.trained_whole}

    def _build(self, plan: Plan, activation_checkpointing: bool) -> SpeechModel:
        model = build_model(self.qwen, self.lm, plan, activation_checkpointing, self.lora)
        for name in self.frozen():
            model.get_parameter(name).requires_grad_(False)
        return model

    def applied_to(self, model: ModelSpec, tokens: int) -> ModelSpec:
        """The model with adapters. `tokens` is the size of the largest micro-batch."""

        def activation_bytes(plan: Plan, checkpointing: bool) -> int:
            adapters = lora.activation_bytes(self.qwen, self.lora, tokens, checkpointing)
            return model.activation_bytes(plan, checkpointing) + adapters

        return replace(
            model,
            build=self._build,
            activation_bytes=activation_bytes,
            flops=model.flops * lora.FLOPS_SHARE,
            pretrained=self._first_weights,
            frozen=self.frozen,
        )

    def merged(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All weights of the plain model that computes what the adapted one does."""

        def of_decoder(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name.removeprefix(DECODER): weights[name] for name in weights if name.startswith(DECODER)}

        decoder = lora.merged(self.qwen, self.lora, of_decoder(self.base), of_decoder(trained))
        others = {name: tensor for name, tensor in {**self.base, **trained}.items() if not name.startswith(DECODER)}
        return {DECODER + name: tensor for name, tensor in decoder.items()} | others

    def checksum(self) -> str:
        """A checksum of the frozen weights."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.frozen().items()):
            digest.update(tensor.flatten()[:SAMPLED_VALUES].to(torch.float32).numpy().tobytes())
        return digest.hexdigest()[:16]
