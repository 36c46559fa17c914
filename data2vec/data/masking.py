"""Block masking for a whole batch at once. N rows, one for each mask of each image; L patches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data2vec.settings import Masking


def _covered(centres: np.ndarray, side: int, length: int) -> np.ndarray:
    """[N, L], true under any of a row's squares of `length` patches a side. `centres` is [N, squares]."""
    centre_rows, centre_columns = np.divmod(centres, side)
    row_offsets = np.arange(side) - centre_rows[..., None] + length // 2  # [N, squares, side], from the square's edge
    column_offsets = np.arange(side) - centre_columns[..., None] + length // 2
    in_rows = (row_offsets >= 0) & (row_offsets < length)
    in_columns = (column_offsets >= 0) & (column_offsets < length)
    in_square = in_rows[..., :, None] & in_columns[..., None, :]  # [N, squares, side, side]
    return in_square.any(axis=1).reshape(-1, side * side)


def draw_cells(masking: Masking, side: int, seeds: Sequence[int]) -> Tensor:
    """[N, L] patch indices: a row's visible patches, then its masked ones, both ascending. One seed for each image."""
    patches = side * side
    squares = 0
    if masking.length > 1:
        squares = max(0, int(patches * (masking.covered_share + masking.adjust) / masking.length**2))

    # Each row draws a uniform number for each square's centre, then one for each patch.
    shape = (masking.clones, squares + patches)
    uniform = np.concatenate([np.random.default_rng(seed).random(shape) for seed in seeds])
    centres = (uniform[:, :squares] * patches).astype(np.int64)
    noise = uniform[:, squares:]
    covered = _covered(centres, side, masking.length)

    # Covered patches rank first, each kind in random order: a cut at the exact count drops or adds random ones.
    ranked = np.argsort(np.where(covered, noise - 1, noise), axis=1)
    if not masking.inverse:  # the squares are what is masked, not what is visible
        ranked = ranked[:, ::-1]
    visible, masked = np.hsplit(ranked, [masking.visible(patches)])
    return torch.from_numpy(np.hstack([np.sort(visible), np.sort(masked)]))


def hidden_mask(cells: Tensor, visible: int) -> Tensor:
    """[N, L], true at the masked patches, which the student does not see."""
    return torch.ones_like(cells, dtype=torch.bool).scatter(1, cells[:, :visible], False)
