"""What a run chooses beside the original's config: its codec, and a size in place of Qwen's weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import option

COSYVOICE_TOKENS_PER_SECOND = 25
COSYVOICE_SUFFIX = "_fsq.pt"
MIMI_FRAMES_PER_SECOND = 12.5
MIMI_BOOK_SIZE = 2048

# Width, layers, heads, key/value heads and feed-forward width. `large` has the shape of Qwen2.5-0.5B.
SIZES = {
    "tiny": (128, 3, 4, 2, 384),
    "small": (384, 8, 6, 2, 1536),
    "base": (768, 12, 12, 4, 3072),
    "large": (896, 24, 14, 2, 4864),
}


@dataclass(frozen=True)
class CodecChoice:
    """The codec; the values under the config's llm come before these defaults.

    Mimi gives a code of each book for every frame. They are interleaved, and code c of book b is token 2048 b + c.
    """

    codec: str = option("cosyvoice2", "Whose tokens are used.", choices=("cosyvoice2", "mimi"))
    codebooks: int | None = option(None, "Mimi's books, each 12.5 tokens a second. Unset: 2.", least=1, most=32)
    codec_model: str | None = option(None, "Mimi's hub id or folder. Unset: kyutai/mimi.")

    def __post_init__(self) -> None:
        if not self.is_mimi and (self.codebooks or self.codec_model):
            raise UserError("codebooks and codec_model are settings of Mimi. Add --codec mimi, or leave them out.")

    @property
    def is_mimi(self) -> bool:
        return self.codec == "mimi"

    @property
    def books(self) -> int:
        """The tokens in one frame."""
        if self.is_mimi:
            return self.codebooks or 2
        return 1

    @property
    def tokens_per_second(self) -> float:
        return MIMI_FRAMES_PER_SECOND * self.books if self.is_mimi else COSYVOICE_TOKENS_PER_SECOND

    @property
    def suffix(self) -> str:
        """Of the token file beside a recording. Each codec has its own, so that one corpus serves them all."""
        return f"_mimi{self.books}.pt" if self.is_mimi else COSYVOICE_SUFFIX

    def check(self, tokens: Sequence[int], source: object) -> None:
        """Refuses tokens that are not whole frames of this codec, with each book in its turn."""
        if not self.is_mimi:
            return
        in_turn = all(token // MIMI_BOOK_SIZE == index % self.books for index, token in enumerate(tokens))
        if len(tokens) % self.books or not in_turn:
            raise UserError(f"{source}: these are not the tokens of Mimi with {self.books} codebooks.")


@dataclass(frozen=True)
class Backbone:
    """A start without Qwen's weights; model_size under the config's llm comes before this default."""

    model_size: str | None = option(
        None, "Random weights of this size. Text is read as bytes, unless a Qwen folder is named.", choices=tuple(SIZES)
    )


def preset_json(model_size: str, vocab_size: int) -> dict[str, Any]:
    """A size preset as Qwen2's config.json."""
    width, layers, heads, kv_heads, ffn_width = SIZES[model_size]
    return {
        "model_type": "qwen2",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn_width,
        "tie_word_embeddings": True,
        "initializer_range": width**-0.5,  # the speech embeddings start at unit variance, and the layers must keep up
    }
