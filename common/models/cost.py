"""The decoder's cost before it is built: parameters, FLOPs, activation memory, and the shapes of its kernels."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

import quintet_kernels as qk
from common.models.config import DecoderConfig
from common.models.fused_decoder import build_decoder
from common.models.reference import Decoder
from common.train.job import ModelSpec
from quintet_kernels import Plan
from quintet_kernels.choices import REFERENCE
from quintet_kernels.head import head_bytes
from quintet_kernels.layers import ALIGNMENT


def parameter_count(config: DecoderConfig) -> int:
    with torch.device("meta"):
        return sum(param.numel() for param in Decoder(config).parameters())


def flops_per_token(config: DecoderConfig, length: float, classes: int | None = None) -> float:
    """Forward and backward in a sequence of `length`, with causal attention counted as half."""
    q_size = config.qkv_sizes[0]
    linears = config.hidden_size * (sum(config.qkv_sizes) + q_size + 3 * config.intermediate_size)
    attention = length * q_size
    head = config.hidden_size * (classes or config.vocab_size)
    return 6 * (config.layers * (linears + attention) + head)


def kernel_shapes(
    config: DecoderConfig,
    batch_size: int,
    length: int,
    varlen: bool = True,
    classes: int | None = None,
    training: bool = True,
) -> qk.Shapes:
    """The sizes at which a micro-batch of `batch_size` x `length` tokens calls the ops."""
    intermediate_size = math.ceil(config.intermediate_size / ALIGNMENT) * ALIGNMENT  # as `block_tail` pads it
    linears = (
        qk.LinearShape(sum(config.qkv_sizes), config.hidden_size, config.qkv_bias),
        qk.LinearShape(config.hidden_size, config.qkv_sizes[0], config.out_bias),
        qk.LinearShape(2 * intermediate_size, config.hidden_size, config.ffn_bias),
        qk.LinearShape(config.hidden_size, intermediate_size, config.ffn_bias),
    )
    attention = qk.AttentionShape(
        rows=batch_size,
        length=length,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        ragged=varlen,
        dropout=config.attention_dropout if training else 0.0,
        backward=training,
    )
    return qk.Shapes(
        hidden_size=config.hidden_size,
        linears=linears,
        attentions=(attention,),
        intermediate_size=intermediate_size,
        qk_norm=config.qk_norm,
        classes=classes or config.vocab_size,
    )


def _plain_activation_bytes(config: DecoderConfig, tokens: int, plan: Plan, checkpointing: bool, classes: int) -> int:
    """Autograd saves the inputs of every op, and the full logits exist: in fp32, their log-softmax and its gradient."""
    size = torch.finfo(plan.dtype).bits // 8
    qkv = sum(config.qkv_sizes)
    block = (8 + 2 * size) * config.hidden_size + size * (qkv + 2 * config.qkv_sizes[0] + 4 * config.intermediate_size)
    if config.qk_norm:
        block += 4 * qkv
    saved = config.layers * 4 * config.hidden_size + block if checkpointing else config.layers * block
    return tokens * (saved + 12 * classes)


def activation_bytes(
    config: DecoderConfig,
    tokens: int,
    plan: Plan,
    activation_checkpointing: bool,
    classes: int | None = None,
    varlen: bool = False,
    frozen_head: bool = False,
) -> int:
    """Bytes that a micro-batch holds at its peak. A `varlen` one has sequences of several lengths."""
    classes = classes or config.vocab_size
    if plan.plain:
        return _plain_activation_bytes(config, tokens, plan, activation_checkpointing, classes)
    size = torch.finfo(plan.dtype).bits // 8
    queries = config.qkv_sizes[0]
    qkv = sum(config.qkv_sizes)

    # A block saves for each token two fp32 residuals, qkv, attention's output, and gate and up.
    block = 8 * config.hidden_size + size * (qkv + queries + 2 * config.intermediate_size) + 4 * config.heads
    if config.qk_norm:
        block += size * qkv
    if not (plan.triton or plan.dtype == torch.bfloat16) and config.kv_heads < config.heads:
        block += 2 * size * queries  # without flash attention, k and v are repeated for each query head
    if varlen and not (plan.triton or plan.vendor):
        block += size * queries  # the reference op saves each sequence's output, and all of them joined
    if config.ffn_dropout:
        block += config.hidden_size
    saved = config.layers * (4 + size) * config.hidden_size if activation_checkpointing else config.layers * block

    # The peak comes in the head, or in the last block's backward pass, where the reference ops work in fp32.
    head = head_bytes(tokens, classes, config.hidden_size, plan, frozen_head)
    head += tokens * (4 + 3 * size) * config.hidden_size
    fused_swiglu = plan.triton and plan.chosen("swiglu_backward") != REFERENCE
    swiglu = 4 * size if fused_swiglu else 28 + 2 * size
    backward = tokens * ((4 + 2 * size) * config.hidden_size + swiglu * config.intermediate_size)
    if activation_checkpointing:
        backward += tokens * block
    return tokens * saved + max(head, backward)


def shared_prefix_bytes(config: DecoderConfig, distinct: int, tokens: int, plan: Plan, checkpointing: bool) -> int:
    """What `SharedPrefixes` add to the bytes of the `distinct` tokens: attention runs on all `tokens`."""
    size = torch.finfo(plan.dtype).bits // 8
    block = size * ((tokens - distinct) * sum(config.qkv_sizes) + tokens * config.qkv_sizes[0])
    return block if checkpointing else config.layers * block


def language_model(
    config: DecoderConfig,
    batch_size: int,
    length: float,
    *,
    varlen: bool = True,
    max_tokens: int | None = None,
    **fields: Any,
) -> ModelSpec:
    """The decoder as a model to train, on micro-batches of `batch_size` sequences of the typical `length`.

    `max_tokens` is the size of the largest micro-batch, if lengths vary. `fields` are further ones of `ModelSpec`.
    """
    tokens = max_tokens or math.ceil(batch_size * length)
    derived: dict[str, Any] = {
        "build": functools.partial(build_decoder, config),
        "blocks": lambda model: list(model.layers),
        "activation_bytes": functools.partial(activation_bytes, config, tokens, varlen=varlen),
        "flops": flops_per_token(config, length),
        "shapes": kernel_shapes(config, batch_size, math.ceil(length), varlen),
    }
    return ModelSpec(**derived | fields)
