"""Tensors that several ranks have saved, each some of the rows. They are joined only when they are asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


class Pieces(Mapping[str, Tensor]):
    """The pieces are mapped files, so a rank that takes only its own rows reads no others."""

    def __init__(self) -> None:
        self._pieces: dict[str, dict[int, Tensor]] = {}  # by name and first row

    def add(self, name: str, first_row: int, piece: Tensor) -> None:
        self._pieces.setdefault(name, {})[first_row] = piece

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __getitem__(self, name: str) -> Tensor:
        pieces = self._pieces[name]
        return pieces[0] if len(pieces) == 1 else torch.cat([pieces[first] for first in sorted(pieces)])

    def rows(self, name: str, rows: slice) -> Tensor:
        parts = []
        for first, piece in sorted(self._pieces[name].items()):
            parts.append(piece[max(0, rows.start - first) : max(0, rows.stop - first)])
        return torch.cat(parts)

    def on_meta(self) -> dict[str, Tensor]:
        """Each whole tensor's shape, without its values."""
        shapes = {}
        for name, pieces in self._pieces.items():
            shape = list(pieces[0].shape)
            if len(pieces) > 1:
                shape[0] = sum(map(len, pieces.values()))
            shapes[name] = torch.empty(shape, device="meta")
        return shapes


def rows_of(tensors: Mapping[str, Tensor], name: str, rows: slice) -> Tensor:
    return tensors.rows(name, rows) if isinstance(tensors, Pieces) else tensors[name][rows]


def shapes_of(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Tensors of the same shapes, for which nothing has to be joined."""
    return tensors.on_meta() if isinstance(tensors, Pieces) else tensors
