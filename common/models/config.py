"""The sizes and options of the decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from common.cli.errors import UserError

MAX_SIZES = {
    "vocab_size": 2**24,
    "hidden_size": 2**17,
    "layers": 1024,
    "heads": 2**12,
    "head_size": 2**17,
    "intermediate_size": 2**20,
}


class Yarn(NamedTuple):
    """YaRN, which stretches RoPE over a longer context. The names are those of config.json."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # multiplies q and k
    beta_fast: float = 32.0  # a frequency with more turns than this in the original context is kept
    beta_slow: float = 1.0  # one with fewer is divided by `factor`
    truncate: bool = True  # round those two bounds to whole dimensions


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int  # of the feed-forward network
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
    neftune_alpha: float = 0.0  # the strength of the noise on the embeddings in training
    rope_linear_factor: float | None = None  # linear RoPE scaling: positions are divided by it
    yarn: Yarn | None = None
    layers_without_rope: tuple[int, ...] | None = None  # SmolLM3 has no position encoding in every fourth

    def __post_init__(self) -> None:
        for name, limit in MAX_SIZES.items():
            size = getattr(self, name)
            if size > limit:
                raise UserError(f"the model has {size:,} for its {name}, over the limit of {limit:,}.")

    def has_rope(self, layer: int) -> bool:
        return layer not in (self.layers_without_rope or ())

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The output sizes of q, k and v, which are the rows of one weight."""
        kv_size = self.kv_heads * self.head_size
        return self.heads * self.head_size, kv_size, kv_size
