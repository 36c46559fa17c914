"""One decoding step on a CPU in fp32, in as few calls of torch as the model allows.

With one token a row, a call's own cost is as large as its work. So this is the plain block of `reference.py` with its
weights looked up once, and without the fused ops' preparations for a backward pass. B rows, H query heads, G key/value
heads, K head size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.models.fused_decoder import Attend, FusedDecoder
from quintet_kernels import cpu

Linear = Callable[[Tensor], Tensor]


class _Block(NamedTuple):
    attn_gain: Tensor
    qkv: Linear
    qk_gains: Tensor | None  # [H + G, K]
    out: Linear
    ffn_gain: Tensor
    gate_up: Linear
    down: Linear


def can_run(decoder: FusedDecoder) -> bool:
    plan = decoder.plan
    has_adapters = any(True for layer in decoder.modules() if isinstance(layer, nn.Linear) for _ in layer.children())
    is_fp32 = plan.dtype == torch.float32 and not plan.fp8 and not plan.triton
    return is_fp32 and decoder.norm.weight.device.type == "cpu" and not has_adapters


class CpuStep:
    """`FusedDecoder.run_blocks`, for a decoder whose weights do not change. Make it inside the weight cache."""

    def __init__(self, decoder: FusedDecoder) -> None:
        self.decoder = decoder
        self.blocks = [self._block(block) for block in decoder.layers]

    def _block(self, block: Any) -> _Block:
        config = self.decoder.config
        qk_gains = None
        if config.qk_norm:
            gains = [block.q_norm.weight.expand(config.heads, -1), block.k_norm.weight.expand(config.kv_heads, -1)]
            qk_gains = torch.cat(gains)
        qkv, out, gate_up, down = (
            cpu.decoding_linear(layer.weight, layer.bias) for layer in (block.qkv, block.out, block.gate_up, block.down)
        )
        return _Block(block.attn_norm.weight, qkv, qk_gains, out, block.ffn_norm.weight, gate_up, down)

    def __call__(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self._run(x, positions, attend).clone()  # an ordinary tensor, which autograd can take

    @torch.inference_mode()
    def _run(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        decoder = self.decoder
        config = decoder.config
        width = [config.hidden_size]
        x = x.float() if x.is_floating_point() else decoder.embed(x)
        rotations = decoder.rotations(positions)
        # RoPE as x cos + (x with its halves swapped) sin, where the first half's sine is negative. Each is [B, 1, K].
        tables = {}
        for cos, sin in rotations:
            if id(cos) not in tables:  # the layers share one or two
                tables[id(cos)] = (cos.repeat(1, 2)[:, None], torch.cat([-sin, sin], 1)[:, None])

        for layer, (block, turn) in enumerate(zip(self.blocks, rotations)):
            qkv = block.qkv(F.rms_norm(x, width, block.attn_gain, config.eps))
            qk = qkv.view(len(x), -1, config.head_size)[:, : config.heads + config.kv_heads]
            normed = (
                qk if block.qk_gains is None else F.rms_norm(qk, [config.head_size], eps=config.eps) * block.qk_gains
            )
            cos, sin = tables[id(turn[0])]
            torch.addcmul(normed * cos, normed.roll(config.head_size // 2, -1), sin, out=qk)
            x = block.out(attend(layer, qkv)).add_(x)
            gate, up = block.gate_up(F.rms_norm(x, width, block.ffn_gain, config.ffn_eps or config.eps)).chunk(2, 1)
            x = block.down(F.silu(gate).mul_(up)).add_(x)
        return F.rms_norm(x, width, decoder.norm.weight, config.eps)
