"""The sizes at which a model calls the ops, so that kernels can be checked and timed before the model exists."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LinearShape:
    """A linear layer that runs in the plan's recipe."""

    outputs: int
    inputs: int
    bias: bool = False


@dataclass(frozen=True)
class AttentionShape:
    """A micro-batch of `rows` sequences. If it is `ragged`, their lengths vary, and `length` is a typical one."""

    rows: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    ragged: bool = False
    causal: bool = True
    dropout: float = 0.0
    backward: bool = True


@dataclass(frozen=True)
class Shapes:
    """One block of a model, and its head. The first attention gives the micro-batch of the other ops."""

    hidden_size: int
    linears: tuple[LinearShape, ...]
    attentions: tuple[AttentionShape, ...]
    intermediate_size: int = 0  # of SwiGLU, in a block with RMSNorm and RoPE; 0 for a block with LayerNorm
    qk_norm: bool = False
    classes: int = 0  # of `head_loss`; 0 if the model does not call it

    @property
    def tokens(self) -> int:
        return self.attentions[0].rows * self.attentions[0].length

    @property
    def backward(self) -> bool:
        return self.attentions[0].backward
