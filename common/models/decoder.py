"""The decoder of the four language models: RMSNorm, RoPE, grouped-query attention and SwiGLU on packed rows.

N tokens, D width, F hidden width, H query heads, G key/value heads, K head size, V vocabulary.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import quintet_kernels as qk
from common.cli.errors import UserError
from quintet_kernels import Plan, Rope, Rows, graphs
from quintet_kernels.attention import takes_bounded_rows
from quintet_kernels.choices import TWIN
from quintet_kernels.head import head_bytes
from quintet_kernels.layers import ALIGNMENT

Attend = Callable[[int, Tensor], Tensor]  # (layer, qkv [N, (H + 2G) K]) -> [N, H K]
TWINS = Plan()  # the reference ops: plain PyTorch in fp32
MAX_SIZES = {"vocab_size": 2**24, "width": 2**17, "layers": 1024, "heads": 2**12, "head_size": 2**17, "hidden": 2**20}


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int  # the feed-forward (FFN) width
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] | None = None  # Llama 3's factor, low and high frequency factors, first length
    eps: float = 1e-6
    ffn_eps: float | None = None  # of the feed-forward norm, where it differs
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    qk_norm: bool = False
    tied: bool = True  # the output head is the embedding
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.0
    init_std: float = 0.02

    def __post_init__(self) -> None:
        for name, limit in MAX_SIZES.items():
            size = getattr(self, name)
            if size > limit:
                what = "feed-forward width" if name == "hidden" else name
                raise UserError(f"the model has {size:,} for its {what}, over the limit of {limit:,}.")

    @property
    def qkv_rows(self) -> tuple[int, int, int]:
        """The output widths of q, k and v, which are the rows of the fused qkv weight."""
        kv_width = self.kv_heads * self.head_size
        return self.heads * self.head_size, kv_width, kv_width

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return sum(param.numel() for param in LanguageModel(self).parameters())

    def flops(self, length: float, classes: int | None = None) -> float:
        """Forward and backward for one token in a row of `length`, with causal attention counted as half."""
        q_width = self.qkv_rows[0]
        linears = self.width * (sum(self.qkv_rows) + q_width + 3 * self.hidden)
        attention = length * q_width
        head = self.width * (classes or self.vocab_size)
        return 6 * (self.layers * (linears + attention) + head)

    def shapes(
        self, rows: int, length: int, ragged: bool = True, classes: int | None = None, training: bool = True
    ) -> qk.Shapes:
        """The sizes at which a micro-batch of `rows` x `length` tokens calls the ops."""
        hidden = math.ceil(self.hidden / ALIGNMENT) * ALIGNMENT  # as `block_tail` pads it
        linears = (
            qk.LinearShape(sum(self.qkv_rows), self.width, self.qkv_bias),
            qk.LinearShape(self.width, self.qkv_rows[0], self.out_bias),
            qk.LinearShape(2 * hidden, self.width, self.ffn_bias),
            qk.LinearShape(self.width, hidden, self.ffn_bias),
        )
        attention = qk.AttentionShape(
            rows=rows,
            length=length,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            ragged=ragged,
            dropout=self.attention_dropout if training else 0.0,
            backward=training,
        )
        return qk.Shapes(
            width=self.width,
            linears=linears,
            attentions=(attention,),
            hidden=hidden,
            qk_norm=self.qk_norm,
            classes=classes or self.vocab_size,
        )

    def activations(
        self,
        tokens: int,
        plan: Plan,
        recompute: bool,
        classes: int | None = None,
        ragged: bool = False,
        frozen_head: bool = False,
    ) -> int:
        """Bytes that a micro-batch holds at its peak. `recompute` is activation checkpointing.

        A `ragged` micro-batch has rows of several lengths.
        """
        size = torch.finfo(plan.dtype).bits // 8
        queries = self.qkv_rows[0]
        qkv = sum(self.qkv_rows)

        # What a block saves for each token: two fp32 residuals, qkv, attention's output, and gate and up.
        block = 8 * self.width + size * (qkv + queries + 2 * self.hidden) + 4 * self.heads
        if self.qk_norm:
            block += size * qkv
        if not (plan.triton or plan.dtype == torch.bfloat16) and self.kv_heads < self.heads:
            block += 2 * size * queries  # without flash attention, k and v are repeated for each query head
        if ragged and not (plan.triton or plan.vendor):
            block += size * queries  # the reference op saves each row's output, and all of them joined
        if self.ffn_dropout:
            block += self.width
        saved = self.layers * (4 + size) * self.width if recompute else self.layers * block

        # The peak comes in the head, or in the last block's backward pass, where the reference ops work in fp32.
        head = head_bytes(tokens, classes or self.vocab_size, self.width, plan, frozen_head)
        head += tokens * (4 + 3 * size) * self.width
        fused_swiglu = plan.triton and plan.chosen("swiglu_backward") != TWIN
        swiglu = 4 * size if fused_swiglu else 28 + 2 * size
        backward = tokens * ((4 + 2 * size) * self.width + swiglu * self.hidden)
        if recompute:
            backward += tokens * block
        return tokens * saved + max(head, backward)


class Weights(nn.Module):
    """A parameter named `weight`, and perhaps a `bias`. The fused ops do the computing."""

    def __init__(self, *shape: int, std: float = 0.0, bias: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.std = std
        self.has_bias = bias
        initial = self.initial_weights()
        self.weight = nn.Parameter(initial["weight"])
        self.bias = nn.Parameter(initial["bias"]) if bias else None
        # `lora` sets these: a linear layer's adapters by name, and the rows of a table that train.
        self.adapters: nn.ModuleDict | None = None
        self.token_rows: Any = None

    def initial_weights(self) -> dict[str, Tensor]:
        """New tensors on the default device. A model that was built on `meta` draws them again once it is sharded."""
        is_gain = len(self.shape) == 1  # of a norm
        weight = torch.ones(self.shape) if is_gain else torch.empty(self.shape).normal_(std=self.std)
        return {"weight": weight, "bias": torch.zeros(self.shape[0])} if self.has_bias else {"weight": weight}

    @property
    def linear(self) -> qk.Linear:
        return qk.Linear(self.weight, None if self.bias is None else self.bias.float())

    @property
    def low_rank(self) -> list[Any]:
        """The adapters, as the fused ops take them."""
        return [] if self.adapters is None else [adapter.operands for adapter in self.adapters.values()]


class Block(nn.Module):
    """A pre-norm transformer block: attention, then a SwiGLU feed-forward."""

    def __init__(self, c: DecoderConfig, index: int) -> None:
        super().__init__()
        self.config = c
        self.index = index
        self.fused_rows = {"qkv.weight": c.qkv_rows, "gate_up.weight": (c.hidden, c.hidden)}
        self.attn_norm = Weights(c.width)
        self.qkv = Weights(sum(c.qkv_rows), c.width, std=c.init_std, bias=c.qkv_bias)
        if c.qk_norm:
            self.q_norm = Weights(c.head_size)
            self.k_norm = Weights(c.head_size)
        self.out = Weights(c.width, c.qkv_rows[0], std=c.init_std, bias=c.out_bias)
        self.ffn_norm = Weights(c.width)
        self.gate_up = Weights(2 * c.hidden, c.width, std=c.init_std, bias=c.ffn_bias)
        self.down = Weights(c.width, c.hidden, std=c.init_std, bias=c.ffn_bias)

    def forward(
        self, x: Tensor, branch: Tensor | None, rope: Rope, attend: Attend, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        """The residual add is fused into the next RMSNorm, so this returns `(residual, ffn_output)` without adding.

        `x` and `branch` are that pair from the block before, each [N, D]. The first block has no `branch`.
        """
        config = self.config
        # The kernels take gains and biases in fp32, but FSDP2 gathers all of a block in 16 bits.
        attn_norm = qk.Norm(self.attn_norm.weight.float(), config.eps)
        ffn_norm = qk.Norm(self.ffn_norm.weight.float(), config.ffn_eps or config.eps)
        qk_gains = (self.q_norm.weight.float(), self.k_norm.weight.float()) if config.qk_norm else None

        # x += branch; qkv = RoPE(QK-norm(qkv(norm(x))))
        x, qkv = qk.norm_qkv(x, branch, attn_norm, self.qkv.linear, rope, qk_gains, plan, self.qkv.low_rank)
        attended = attend(self.index, qkv)  # [N, (H + 2G) K] -> [N, H K]
        # x += out(attended); branch = down(SwiGLU(gate_up(norm(x))))
        adapters = (self.out.low_rank, self.gate_up.low_rank, self.down.low_rank)
        x, branch = qk.block_tail(
            x, attended, self.out.linear, ffn_norm, self.gate_up.linear, self.down.linear, plan, adapters
        )
        return x, F.dropout(branch, config.ffn_dropout, self.training)


def rope_frequencies(c: DecoderConfig) -> Tensor:
    """RoPE's inverse frequencies, [K / 2], with Llama 3's scaling if the config has it."""
    exponents = torch.arange(0, c.head_size, 2, device="cpu").float() / c.head_size
    frequencies = 1 / c.rope_theta**exponents
    if c.rope_scaling:  # low frequencies are divided by `factor`, high ones are kept, and those between are blended
        factor, low, high, original_length = c.rope_scaling
        turns = original_length * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies


class Decoder(nn.Module):
    """Ids [N] or embeddings [N, D] to normed hidden states [N, D].

    `plan` says which kernels run, and may be replaced at any time. `recompute` is activation checkpointing.
    """

    frequencies: Tensor

    def __init__(self, config: DecoderConfig, plan: Plan = TWINS, recompute: bool = False) -> None:
        super().__init__()
        self.config = config
        self.plan = plan
        self.recompute = recompute
        self.embedding = Weights(config.vocab_size, config.width, std=config.init_std)
        self.layers = nn.ModuleList(Block(config, index) for index in range(config.layers))
        self.norm = Weights(config.width)
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)

    def embed(self, ids: Tensor) -> Tensor:
        embedded = F.embedding(ids, self.embedding.weight).float()  # a frozen table may have 16 bits
        token_rows = self.embedding.token_rows
        return embedded if token_rows is None else token_rows(ids, embedded)

    def hidden(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The final hidden states. `attend` computes a layer's attention: within packed rows, or over a KV cache."""
        config = self.config
        plan = self.plan
        x = x.float() if x.is_floating_point() else self.embed(x)  # [N, D]
        x = F.dropout(x, config.embedding_dropout, self.training)
        angles = positions[:, None] * self.frequencies  # [N, K / 2]
        rope = Rope(angles.cos(), angles.sin(), config.heads, config.kv_heads)
        branch = None
        for block in self.layers:
            if self.recompute and torch.is_grad_enabled():
                x, branch = checkpoint(block, x, branch, rope, attend, plan, use_reentrant=False)
            else:
                x, branch = block(x, branch, rope, attend, plan)
        return qk.add_norm(x, branch, qk.Norm(self.norm.weight, config.eps), plan)

    def run_rows(self, x: Tensor, rows: Rows) -> Tensor:
        """Hidden states of packed `rows`, with causal attention within each row."""
        if graphs.enabled() and takes_bounded_rows(self.plan, self.config.head_size):
            return self._run_padded_rows(x, rows)
        config = self.config
        dropout = config.attention_dropout if self.training else 0.0

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return qk.attention(qkv, rows, config.heads, config.kv_heads, self.plan, dropout=dropout)

        return self.hidden(x, rows.positions, attend)

    def _run_padded_rows(self, x: Tensor, rows: Rows) -> Tensor:
        """The blocks as a CUDA graph. Filler rows pad the batch to one of a few sizes; they get no gradient."""
        x = x if x.is_floating_point() else self.embed(x)
        padded, longest = graphs.padded_rows(rows)
        fillers = len(padded.positions) - len(x)

        def blocks(x: Tensor, starts: Tensor, positions: Tensor) -> list[Tensor]:
            return [self.run_rows(x, Rows.bounded(starts, positions, longest))]

        inputs = (F.pad(x, (0, 0, 0, fillers)), padded.starts, padded.positions)
        (h,) = graphs.section([self.layers, self.norm], blocks, *inputs, key=longest)
        return h[: len(x)]

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        return self.run_rows(x, rows)


class LanguageModel(Decoder):
    """The decoder with an output head."""

    embedding_noise = 0.0  # NEFTune's alpha, in training

    def __init__(self, config: DecoderConfig, plan: Plan = TWINS, recompute: bool = False) -> None:
        super().__init__(config, plan, recompute)
        if not config.tied:
            self.head = Weights(config.vocab_size, config.width, std=config.init_std)

    @staticmethod
    def from_weights(
        config: DecoderConfig, weights: Mapping[str, Tensor], device: torch.device | str = "cpu"
    ) -> LanguageModel:
        """An fp32 model in eval mode, without the time that random weights would take."""
        with torch.device("meta"):
            model = LanguageModel(config)
        copies = {name: weight.to(device, torch.float32, copy=True) for name, weight in weights.items()}
        model.load_state_dict(copies, assign=True)
        return model.to(device).eval()

    @property
    def table(self) -> Tensor:
        """The output head's weight, [V, D]."""
        return self.embedding.weight if self.config.tied else self.head.weight

    @property
    def trained_rows(self) -> qk.TrainedRows | None:
        """Under LoRA, the rows that stand in for some of `table`."""
        token_rows = (self.embedding if self.config.tied else self.head).token_rows
        return None if token_rows is None else qk.TrainedRows(token_rows.ids, token_rows.weight)

    def logits(self, h: Tensor) -> Tensor:
        plan = Plan(self.plan.dtype)
        logits = qk.linear(h, self.table, None, plan).float()
        rows = self.trained_rows
        if rows is None:
            return logits
        return logits.index_copy(-1, rows.ids, qk.linear(h, rows.weight, None, plan).float())

    def _noisy_embeddings(self, ids: Tensor, rows: Rows) -> Tensor:
        """NEFTune: uniform noise of at most alpha / sqrt(the row's length x D)."""
        lengths = rows.starts.diff().long()
        bounds = self.embedding_noise / (lengths * self.config.width).sqrt()
        x = self.embed(ids)
        return x + torch.empty_like(x).uniform_(-1, 1) * bounds.repeat_interleave(lengths, output_size=len(x))[:, None]

    def forward(  # type: ignore[override]
        self,
        ids: Tensor,
        labels: Tensor | None = None,
        rows: Rows | None = None,
        at: Tensor | None = None,
        shares: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        """Logits for `ids`, which is [B, T], or [N] with `rows`. With `labels`, the summed loss and other sums.

        A label is the target of its own position, or negative. Given `at`, the indices of the labelled positions,
        `labels` holds just theirs and the head skips the rest. The sums are `right`, the count of correct arg-maxes,
        and, given a share for each label, `shared_loss`. `weights` multiply each label's loss.
        """
        rows = rows or Rows.uniform(ids.shape[0], ids.shape[1], ids.device)
        x = ids.flatten()
        if self.training and self.embedding_noise:
            x = self._noisy_embeddings(x, rows)
        h = self.run_rows(x, rows)  # [N, D]
        if at is not None:
            h = h.index_select(0, at)
        if labels is None:
            shape = ids.shape if at is None else at.shape
            return self.logits(h).view(*shape, -1)

        loss = qk.head_loss(h, labels.flatten(), self.table, self.plan, rows=self.trained_rows, token_weights=weights)
        sums = {"right": loss.right.sum()}
        if shares is not None:
            sums["shared_loss"] = (loss.each * shares.flatten()).sum()
        return loss.total, sums
