"""A pretrained model under an extended tokenizer: finding that tokenizer, and growing the model's tables for it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from common.data.token_file import tokenizer_path
from korean_llm.data.extension import is_extension, old_ids_of_new_pieces
from korean_llm.data.tokenizer import TokenizerJson, open_vocabulary, read_vocabulary, tokenizer_in
from korean_llm.settings import PretrainSettings

TABLES = ("embedding.weight", "head.weight")


def find_extension(model_folder: Path, settings: PretrainSettings) -> tuple[TokenizerJson, int] | None:
    """The token files' tokenizer and its first new id, if it is the model's own with more pieces."""
    own_path = tokenizer_in(model_folder)
    given = settings.files.tokenizer or tokenizer_path(settings.train_paths[0])
    if not own_path or not given or not (settings.files.tokenizer or given.is_file()):
        return None
    old = read_vocabulary(own_path)
    new = open_vocabulary(given)
    if isinstance(old, TokenizerJson) and isinstance(new, TokenizerJson):
        # Added tokens are no pieces: they cannot be spelt, and the token files' fingerprint leaves them out.
        has_new_pieces = new.model.get_vocab_size(with_added_tokens=False) > old.size
        if has_new_pieces and is_extension(old.pieces(), new.pieces()):
            return new, old.size
    return None


def with_new_rows(weights: Mapping[str, Tensor], model_folder: Path, tokenizer: Path) -> dict[str, Tensor]:
    """Each new piece's row starts as the mean of its old pieces' rows. They replace a table's spare rows."""
    old = TokenizerJson(model_folder / "tokenizer.json")
    spellings = old_ids_of_new_pieces(old.model, TokenizerJson(tokenizer).model)
    grown = dict(weights)
    for name in weights.keys() & set(TABLES):
        table = weights[name].float()
        rows = torch.stack([table[ids].mean(0) for ids in spellings])
        grown[name] = torch.cat([table[: old.size], rows, table[old.size + len(rows) :]])
    return grown
