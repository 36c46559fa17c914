"""Block masks for a whole batch at once. N rows, L patches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data2vec.settings import Masking


def draw_cells(masking: Masking, side: int, seeds: Sequence[int]) -> Tensor:
    """[N, L]: each row's visible patches, then its hidden ones, both ascending. A seed makes one image's rows."""
    patches, length = side * side, masking.length
    squares = max(0, int(patches * (masking.covered_share + masking.adjust) / length**2)) if length > 1 else 0
    chance = np.concatenate([np.random.default_rng(seed).random((masking.clones, squares + patches)) for seed in seeds])
    centres = (chance[:, :squares] * patches).astype(np.int64)
    offsets = (np.arange(side) - centre[..., None] + length // 2 for centre in np.divmod(centres, side))
    rows, columns = ((offset >= 0) & (offset < length) for offset in offsets)  # [N, squares, side]
    covered = (rows[..., :, None] & columns[..., None, :]).any(1).reshape(-1, patches)
    # Covered cells rank first, each kind in random order: a cut at the exact count drops or adds random ones.
    ranked = np.argsort(chance[:, squares:] - covered, axis=1)
    ranked = ranked if masking.inverse else ranked[:, ::-1]
    return torch.from_numpy(np.hstack([np.sort(part) for part in np.hsplit(ranked, [masking.visible(patches)])]))


def hidden_mask(cells: Tensor, visible: int) -> Tensor:
    """[N, L], true at the hidden patches."""
    return torch.ones_like(cells, dtype=torch.bool).scatter(1, cells[:, :visible], False)
