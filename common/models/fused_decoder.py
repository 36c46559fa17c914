"""The fused decoder: the parameters and the results of `reference.py`, computed by the ops of `quintet_kernels`.

N tokens, D hidden size, H query heads, G key/value heads, K head size, V vocabulary.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import quintet_kernels as qk
from common.models.config import DecoderConfig
from common.models.reference import Block, Decoder, Objective
from common.models.shared_prefixes import SharedPrefixes
from quintet_kernels import Plan, Rope, Rows, graphs
from quintet_kernels.attention import takes_bounded_rows

Attend = Callable[[int, Tensor], Tensor]  # (layer, qkv [N, (H + 2G) K]) -> [N, H K]
FP32 = Plan()  # the reference ops in fp32
PLAIN = Plan(plain=True)


def _linear(layer: nn.Linear) -> qk.Linear:
    return qk.Linear(layer.weight, None if layer.bias is None else layer.bias.float())


def _adapters(layer: nn.Linear) -> list[Any]:
    """The layer's LoRA adapters, as the fused ops take them."""
    return [adapter.operands for adapters in layer.children() for adapter in adapters.children()]


def _gain(norm: Any) -> Tensor:
    """The kernels take gains and biases in fp32, but FSDP2 gathers all of a block in 16 bits."""
    return norm.weight.float()


class FusedBlock(Block):
    def forward(  # type: ignore[override]
        self, x: Tensor, branch: Tensor | None, rope: Rope, attend: Callable[[Tensor], Tensor], plan: Plan
    ) -> tuple[Tensor, Tensor]:
        """The residual add is fused into the next RMSNorm, so this returns `(residual, ffn_output)` without adding.

        `x` and `branch` are that pair from the block before, each [N, D]. The first block has no `branch`.
        """
        config = self.config
        attn_norm = qk.Norm(_gain(self.attn_norm), config.eps)
        ffn_norm = qk.Norm(_gain(self.ffn_norm), config.ffn_eps or config.eps)
        qk_gains = (_gain(self.q_norm), _gain(self.k_norm)) if config.qk_norm else None

        # x += branch; qkv = RoPE(QK-norm(qkv(norm(x))))
        x, qkv = qk.norm_qkv(x, branch, attn_norm, _linear(self.qkv), rope, qk_gains, plan, _adapters(self.qkv))
        attended = attend(qkv)  # [N, (H + 2G) K] -> [N, H K]
        # x += out(attended); branch = down(SwiGLU(gate_up(norm(x))))
        adapters = (_adapters(self.out), _adapters(self.gate_up), _adapters(self.down))
        x, branch = qk.block_tail(
            x, attended, _linear(self.out), ffn_norm, _linear(self.gate_up), _linear(self.down), plan, adapters
        )
        return x, F.dropout(branch, config.ffn_dropout, self.training)


class FusedDecoder(Decoder):
    """`plan` says which kernels run, and may be replaced at any time."""

    block_class = FusedBlock

    def __init__(self, config: DecoderConfig, plan: Plan = FP32, activation_checkpointing: bool = False) -> None:
        super().__init__(config, activation_checkpointing)
        self.plan = plan

    def run_blocks(self, x: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Ids [N] or embeddings [N, D] to final hidden states. `attend` works on packed sequences or a KV cache."""
        config = self.config
        plan = self.plan
        x = x.float() if x.is_floating_point() else self.embed(x)  # [N, D]
        x = F.dropout(x, config.embedding_dropout, self.training)
        branch = None
        for index, (block, (cos, sin)) in enumerate(zip(self.layers, self.rotations(positions))):
            rope = Rope(cos, sin, config.heads, config.kv_heads)
            inputs = (x, branch, rope, functools.partial(attend, index), plan)
            if self.activation_checkpointing and torch.is_grad_enabled():
                x, branch = checkpoint(block, *inputs, use_reentrant=False)
            else:
                x, branch = block(*inputs)
        return qk.add_norm(x, branch, qk.Norm(self.norm.weight, config.eps), plan)

    def hidden_states(self, x: Tensor, sequences: Rows | None = None) -> Tensor:
        if sequences is None:
            uniform = Rows.uniform(x.shape[0], x.shape[1], x.device)
            return self.hidden_states(x.flatten(0, 1), uniform).view(x.shape)
        if isinstance(sequences, SharedPrefixes):
            return self._shared_hidden_states(x, sequences)
        if graphs.enabled() and takes_bounded_rows(self.plan, self.config.head_size):
            return self._graphed_hidden_states(x, sequences)
        return self.run_blocks(x, sequences.positions, lambda layer, qkv: self._attention(qkv, sequences))

    def _attention(self, qkv: Tensor, sequences: Rows) -> Tensor:
        config = self.config
        dropout = config.attention_dropout if self.training else 0.0
        return qk.attention(qkv, sequences, config.heads, config.kv_heads, self.plan, dropout=dropout)

    def _shared_hidden_states(self, x: Tensor, sequences: SharedPrefixes) -> Tensor:
        """A prefix that two sequences share passes the linear layers once. Only attention sees both copies."""
        distinct = sequences.distinct

        def attend(layer: int, qkv: Tensor) -> Tensor:
            attended = self._attention(qkv.index_select(0, sequences.sources), sequences)
            return attended.index_select(0, distinct)

        h = self.run_blocks(x.index_select(0, distinct), sequences.positions.index_select(0, distinct), attend)
        return h.index_select(0, sequences.sources)

    def _graphed_hidden_states(self, x: Tensor, sequences: Rows) -> Tensor:
        """The blocks as a CUDA graph. Dummy sequences pad the batch to one of a few sizes; they get no gradient."""
        padded, longest = graphs.padded_rows(sequences)
        padding = len(padded.positions) - len(x)

        def blocks(x: Tensor, starts: Tensor, positions: Tensor) -> list[Tensor]:
            return [self.hidden_states(x, Rows.bounded(starts, positions, longest))]

        inputs = (F.pad(x, (0, 0, 0, padding)), padded.starts, padded.positions)
        (h,) = graphs.section([self.layers, self.norm], blocks, *inputs, key=longest)
        return h[: len(x)]

    def _head(self) -> tuple[Tensor, qk.TrainedRows | None]:
        """The output head's weight [V, D], and under LoRA the trained rows that stand in for some of it."""
        head = self.embedding if self.head is None else self.head
        rows = getattr(head, "token_rows", None)
        return head.weight, None if rows is None else qk.TrainedRows(rows.ids, rows.weight)

    def logits(self, h: Tensor) -> Tensor:
        plan = Plan(self.plan.dtype)  # the head is never in FP8
        weight, rows = self._head()
        logits = qk.linear(h, weight, None, plan).float()
        if rows is None:
            return logits
        return logits.index_copy(-1, rows.ids, qk.linear(h, rows.weight, None, plan).float())

    def cross_entropy(self, h: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The head and the loss run in chunks, so the full logits never exist."""
        weight, rows = self._head()
        return qk.head_loss(h, labels, weight, self.plan, rows=rows, token_weights=weights)

    def objective_loss(self, h: Tensor, labels: Tensor, objective: Objective) -> tuple[Tensor, dict[str, Tensor]]:
        """The head runs twice, so that here too the full logits never exist.

        The first pass gives the log-probabilities, and so the loss and its slope in each of them. By the chain rule,
        cross-entropy with those slopes as its weights has the objective's gradient. That is the second pass.
        """
        with torch.no_grad():
            log_probs = -self.cross_entropy(h, labels, None)[1]
        if not torch.is_grad_enabled():
            return objective(log_probs)
        loss, sums = objective(log_probs.requires_grad_())
        (slopes,) = torch.autograd.grad(loss, log_probs)
        scale = slopes.abs().max().clamp_min(1e-30)  # the kernels get weights near 1, as small ones underflow fp16
        weighted = scale * self.cross_entropy(h, labels, -slopes / scale)[0]
        value = loss.detach() + (weighted - weighted.detach())  # the objective's value, with that gradient
        return value, {name: total.detach() for name, total in sums.items()}


def build_decoder(config: DecoderConfig, plan: Plan, activation_checkpointing: bool = False) -> Decoder:
    """The plain decoder if the plan asks for it, and else the fused one."""
    if plan.plain:
        return Decoder(config, activation_checkpointing)
    return FusedDecoder(config, plan, activation_checkpointing)


def load_decoder(
    config: DecoderConfig, weights: Mapping[str, Tensor], device: torch.device | str = "cpu", plan: Plan = PLAIN
) -> Any:
    """An fp32 decoder in eval mode with a copy of these weights. It is the plain one, unless a `plan` says else."""
    with torch.device("meta"):
        model = build_decoder(config, plan)
    copies = {name: weight.to(device, torch.float32, copy=True) for name, weight in weights.items()}
    model.load_state_dict(copies, assign=True)
    return model.to(device).eval()
