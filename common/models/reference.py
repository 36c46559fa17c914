"""The decoder of the four language models in plain PyTorch: RMSNorm, RoPE, grouped-query attention and SwiGLU.

This file is the definition. `--kernels plain` trains it as it stands, so an edit here is an experiment.
The other kernels run `fused_decoder.py`, which has the same parameters and is tested against this model.

B batch, T tokens, D hidden size, H query heads, G key/value heads, K head size, V vocabulary.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.models.config import DecoderConfig

# Sequences that are packed end to end without padding: their `lengths` and `starts`, and the tokens' `positions`.
Sequences = Any
# A loss other than cross-entropy: from each label's log-probability to the summed loss, and other sums to log.
Objective = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]


def yarn_share(config: DecoderConfig) -> Tensor:
    """How much of each frequency YaRN scales, [K / 2]: a ramp from none of the fastest to all of the slowest."""
    yarn = config.yarn
    assert yarn

    def dimension(turns: float) -> float:
        """The one that makes so many turns in the original context."""
        period = yarn.original_max_position_embeddings / turns
        return config.head_size / 2 * math.log(period / (2 * math.pi), config.rope_theta)

    low = max(dimension(yarn.beta_fast), 0)
    high = min(dimension(yarn.beta_slow), config.head_size - 1)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    dimensions = torch.arange(config.head_size // 2, device="cpu")
    return ((dimensions - low) / (high - low or 0.001)).clamp(0, 1)


def rope_frequencies(config: DecoderConfig) -> Tensor:
    """RoPE's inverse frequencies, [K / 2], with Llama 3's, YaRN's or linear scaling if the config has it."""
    exponents = torch.arange(0, config.head_size, 2, device="cpu").float() / config.head_size
    frequencies = 1 / config.rope_theta**exponents
    if config.rope_scaling:  # low frequencies are divided by `factor`, high ones are kept, and the rest are blended
        factor, low, high, original_length = config.rope_scaling
        turns = original_length * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    if config.yarn:
        scaled = yarn_share(config)
        frequencies = frequencies * (1 - scaled + scaled / config.yarn.factor)
    return frequencies / (config.rope_linear_factor or 1)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding: rotates each pair of values, one from each half of a head, by its angle."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True)


@torch.compiler.disable  # each batch has other lengths, and would be compiled again
def packed_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, sequences: Sequences) -> Tensor:
    """Causal attention within each of the packed sequences."""
    by_sequence = zip(*(x.split(sequences.lengths, dim=2) for x in (q, k, v)))
    return torch.cat([causal_attention(q, k, v, dropout) for q, k, v in by_sequence], dim=2)


class Block(nn.Module):
    """A pre-norm transformer block: attention, then a SwiGLU feed-forward network."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.attn_norm = nn.RMSNorm(config.hidden_size, config.eps)
        self.qkv = nn.Linear(config.hidden_size, sum(config.qkv_sizes), config.qkv_bias)
        self.q_norm = nn.RMSNorm(config.head_size, config.eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(config.head_size, config.eps) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(config.heads * config.head_size, config.hidden_size, config.out_bias)
        self.ffn_norm = nn.RMSNorm(config.hidden_size, config.ffn_eps or config.eps)
        self.gate_up = nn.Linear(config.hidden_size, 2 * config.intermediate_size, config.ffn_bias)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, config.ffn_bias)
        # These weights each stack several matrices, which Muon and the checkpoints take apart.
        self.stacked_sizes = {"qkv.weight": config.qkv_sizes, "gate_up.weight": (config.intermediate_size,) * 2}

    def attention(self, x: Tensor, cos: Tensor, sin: Tensor, sequences: Sequences | None) -> Tensor:
        config = self.config
        heads = self.qkv(x).float().unflatten(-1, (-1, config.head_size)).transpose(1, 2)  # [B, H + 2G, T, K]
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        q = rope(self.q_norm(q), cos, sin)
        k = rope(self.k_norm(k), cos, sin)
        dropout = config.attention_dropout if self.training else 0.0
        y = packed_attention(q, k, v, dropout, sequences) if sequences else causal_attention(q, k, v, dropout)
        return self.out(y.transpose(1, 2).flatten(2))  # [B, T, D]

    def feed_forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        y = self.down(F.silu(gate) * up)
        return F.dropout(y, self.config.ffn_dropout, self.training)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, sequences: Sequences | None) -> Tensor:
        x = x + self.attention(self.attn_norm(x), cos, sin, sequences)
        return x + self.feed_forward(self.ffn_norm(x))


class Decoder(nn.Module):
    """A language model: the embedding, the blocks, a last norm, and the output head."""

    block_class: Any = Block
    frequencies: Tensor

    def __init__(self, config: DecoderConfig, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = activation_checkpointing
        with torch.device("meta"):  # only the shapes; the values are drawn below
            self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
            self.layers = nn.ModuleList(self.block_class(config) for _ in range(config.layers))
            self.norm = nn.RMSNorm(config.hidden_size, config.eps)
            self.head = None if config.tied else nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        weights = {name: self.initial_weight(name, param.shape) for name, param in self.named_parameters()}
        self.load_state_dict(weights, assign=True)
        self.register_buffer("frequencies", rope_frequencies(config), persistent=False)

    def initial_weight(self, name: str, shape: torch.Size) -> Tensor:
        """Biases start at zero, the norms' gains at one, and matrices at normal random values."""
        if name.endswith("bias"):
            return torch.zeros(shape)
        return torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=self.config.init_std)

    def embed(self, ids: Tensor, sequences: Sequences | None = None) -> Tensor:
        x = self.embedding(ids).float()
        if self.training and self.config.neftune_alpha:  # uniform noise of at most alpha / sqrt(length x D)
            lengths = sequences.starts.diff().long() if sequences else ids.new_full([1], ids.shape[-1])
            bounds = self.config.neftune_alpha / (lengths * self.config.hidden_size).sqrt()
            bounds = bounds.repeat_interleave(lengths, output_size=ids.shape[-1])
            x = x + torch.empty_like(x).uniform_(-1, 1) * bounds[:, None]
        return x

    def rotations(self, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each layer, RoPE's cosines and sines, [T, K / 2]. A layer without RoPE turns by an angle of 0."""
        config = self.config
        angles = positions[:, None] * self.frequencies
        turn = (angles.cos(), angles.sin())
        if config.yarn:
            turn = (turn[0] * config.yarn.attention_factor, turn[1] * config.yarn.attention_factor)
        no_turn = (torch.ones_like(angles), torch.zeros_like(angles)) if config.layers_without_rope else turn
        return [turn if config.has_rope(layer) else no_turn for layer in range(config.layers)]

    def hidden_states(self, x: Tensor, sequences: Sequences | None = None) -> Tensor:
        """Embeddings to final hidden states, in one shape: [B, T, D], or [T, D] for packed `sequences`."""
        positions = sequences.positions if sequences else torch.arange(x.shape[1], device=x.device)
        h = x.view(-1, positions.shape[0], x.shape[-1])  # packed sequences are a batch of one
        h = F.dropout(h, self.config.embedding_dropout, self.training)
        for block, (cos, sin) in zip(self.layers, self.rotations(positions)):
            if self.activation_checkpointing and torch.is_grad_enabled():
                h = checkpoint(block, h, cos, sin, sequences, use_reentrant=False)
            else:
                h = block(h, cos, sin, sequences)
        return self.norm(h).view(x.shape)

    def logits(self, h: Tensor) -> Tensor:
        logits = F.linear(h, self.embedding.weight) if self.head is None else self.head(h)
        return logits.float()

    def cross_entropy(self, h: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss, each label's loss, and whether each arg-max is correct. A negative label is ignored."""
        logits = self.logits(h)  # [labels, V]
        losses = F.cross_entropy(logits, labels.clamp_min(-1), ignore_index=-1, reduction="none")
        if weights is not None:
            losses = losses * weights
        return losses.sum(), losses.detach(), (logits.argmax(-1) == labels).float()

    def objective_loss(self, h: Tensor, labels: Tensor, objective: Objective) -> tuple[Tensor, dict[str, Tensor]]:
        return objective(-F.cross_entropy(self.logits(h), labels, reduction="none"))

    def forward(
        self,
        ids: Tensor,
        labels: Tensor | None = None,
        sequences: Sequences | None = None,
        labelled: Tensor | None = None,
        loss_weights: Tensor | None = None,
        mean_weights: Tensor | None = None,
        objective: Objective | None = None,
    ) -> Any:
        """Logits [B, T, V] for ids [B, T]. With `labels`, the summed loss and a dict of other sums to log.

        A label is the token that follows its position. Given the indices of the `labelled` positions, `labels` holds
        only theirs, and the head skips the rest. `loss_weights` multiply each label's loss. `mean_weights` do so in a
        second sum that has no gradient, such as that of each sequence's mean loss. An `objective`, such as DPO's,
        takes the place of cross-entropy.
        """
        x = self.embed(ids.flatten() if sequences else ids, sequences)
        h = self.hidden_states(x, sequences)
        if labelled is not None:
            h = h.flatten(0, -2).index_select(0, labelled)
        if labels is None:
            return self.logits(h)
        if objective is not None:
            return self.objective_loss(h.flatten(0, -2), labels.flatten(), objective)
        loss, losses, correct = self.cross_entropy(h.flatten(0, -2), labels.flatten(), loss_weights)
        sums = {"correct": correct.sum()}
        if mean_weights is not None:
            sums["mean_loss"] = (losses * mean_weights.flatten()).sum()
        return loss, sums
