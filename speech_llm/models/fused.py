"""The fused speech model, which gives the results of `model.py` sooner, and the cost of training either."""

from __future__ import annotations

import functools
import math
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from common.models import cost
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from common.models.lora import Lora
from common.train.job import ModelSpec
from quintet_kernels import Plan, graphs, head_loss
from speech_llm.compat.config import Lm
from speech_llm.data.sampler import BucketSampler
from speech_llm.models.model import SpeechModel

# For a CUDA graph, the number of crops and their frames are padded to multiples of these.
CROP_STEP = 4
FRAME_STEP = 64
SPEAKER_BYTES = 24  # of activations in a block of the speaker encoder, per frame and channel


class FusedSpeechModel(SpeechModel):
    """It has the fused decoder and head, and can replay the speaker encoder as a CUDA graph."""

    llm: FusedDecoder

    def speaker_vectors(self, crops: Tensor, frames: Tensor) -> Tensor:
        count = len(crops)
        if graphs.enabled():
            more_crops = graphs.padded_size(count, CROP_STEP) - count
            more_frames = graphs.padded_size(crops.shape[1], FRAME_STEP) - crops.shape[1]
            crops = F.pad(crops, (0, 0, 0, more_frames, 0, more_crops))
            frames = F.pad(frames, (0, more_crops), value=1)
        (vectors,) = graphs.section([self.speaker_encoder], self._encode_crops, crops, frames)
        return vectors[:count]

    def _encode_crops(self, crops: Tensor, frames: Tensor) -> list[Tensor]:
        dtype = self.llm.plan.dtype
        with nullcontext() if dtype == torch.float32 else torch.autocast(crops.device.type, dtype):
            return [self.speaker_encoder(crops, frames)]

    def cross_entropy(self, h: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The head and the loss run in chunks, so the full logits never exist."""
        head = self.llm_decoder
        loss, _, correct = head_loss(h, targets, head.weight, self.llm.plan, head.bias, self.lm.lsm_weight)
        return loss, correct


def build_model(
    qwen: DecoderConfig, lm: Lm, plan: Plan, activation_checkpointing: bool = False, lora: Lora | None = None
) -> SpeechModel:
    """The plain model if the plan asks for it, and else the fused one."""
    model_class = SpeechModel if plan.plain else FusedSpeechModel
    return model_class(qwen, lm, plan, activation_checkpointing, lora)


def _speaker_bytes(sampler: BucketSampler) -> int:
    """The speaker encoder's activations. A crop is at most `max_length` seconds, and no longer than its clip."""
    hparams = sampler.hparams
    lm = hparams.lm
    if not lm.use_speaker_encoder:
        return 0
    crop_seconds = sampler.most_utterances * hparams.crop.max_length
    seconds = min(crop_seconds, sampler.most_speech / hparams.codec.spec.tokens_per_second) / sampler.pieces
    frames = seconds * hparams.crop.num_crops * hparams.mel.sampling_rate / hparams.mel.hop_size
    return int(frames * lm.speaker_blocks * lm.speaker_width * SPEAKER_BYTES)


def speech_model(qwen: DecoderConfig, sampler: BucketSampler) -> ModelSpec:
    """The model to train, with its memory, FLOPs and kernel shapes on the sampler's batches."""
    lm = sampler.hparams.lm
    qwen = replace(qwen, tied=True)
    batch_size = math.ceil(sampler.mean_utterances / sampler.pieces)

    def activation_bytes(plan: Plan, checkpointing: bool) -> int:
        decoder = cost.activation_bytes(qwen, sampler.most_tokens, plan, checkpointing, lm.classes, varlen=True)
        return decoder + _speaker_bytes(sampler)

    return ModelSpec(
        build=functools.partial(build_model, qwen, lm),
        blocks=lambda model: list(model.llm.layers),
        activation_bytes=activation_bytes,
        flops=cost.flops_per_token(qwen, sampler.mean_length, lm.classes),
        shapes=cost.kernel_shapes(qwen, batch_size, math.ceil(sampler.mean_length), classes=lm.classes),
        cuda_graphs=True,
    )
