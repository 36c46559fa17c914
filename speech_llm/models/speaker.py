"""The learnable speaker encoder. Padding is masked, so a voice does not depend on its batch.

B crops, T frames, C width. The 1x1 convolutions keep the original's shapes, and run as matmuls.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quintet_kernels import sdpa
from speech_llm.compat.config import SPEAKER_GROUPS

BANDS = 80  # of the mel spectrogram
HEADS = 8


def _pointwise(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """A 1x1 convolution over [B, T, C]."""
    return F.linear(x, conv.weight.squeeze(2), conv.bias)


class SpeakerBlock(nn.Module):
    """GroupNorm and self-attention, with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(SPEAKER_GROUPS, width)
        self.qkv = nn.Conv1d(width, 3 * width, 1)
        self.proj_out = nn.Conv1d(width, width, 1)
        for param in self.proj_out.parameters():
            nn.init.zeros_(param)

    def forward(self, h: Tensor, real: Tensor, shares: Tensor) -> Tensor:
        """[B, T, C] -> [B, T, C]. `real` [B, T] is false at padding.

        `shares` [B, T, 1, 1] is each value's weight in its group's statistics, which span channels and time.
        """
        # GroupNorm that leaves out the padding.
        x = h.unflatten(2, (SPEAKER_GROUPS, -1))  # [B, T, groups, C / groups]
        x = x - (x * shares).sum((1, 3), keepdim=True)
        inverse_std = ((x.square() * shares).sum((1, 3), keepdim=True) + self.norm.eps).rsqrt()
        x = x * inverse_std

        # The norm's scale and bias, then attention over the real frames.
        qkv = _pointwise(self.qkv, torch.addcmul(self.norm.bias, x.flatten(2), self.norm.weight))
        q, k, v = qkv.unflatten(2, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)  # each [B, heads, T, C / heads]
        y = sdpa(q, k, v, real[:, None, None])
        return h + _pointwise(self.proj_out, y.transpose(1, 2).flatten(2))


class SpeakerEncoder(nn.Module):
    def __init__(self, width: int, blocks: int, size: int) -> None:
        super().__init__()
        self.init = nn.Conv1d(BANDS, width, 1)
        self.attn = nn.ModuleList(SpeakerBlock(width) for _ in range(blocks))
        self.output_proj = nn.Linear(width, size)

    def forward(self, mels: Tensor, frames: Tensor) -> Tensor:
        """Padded mels [B, T, 80] with their lengths [B] -> unit vectors [B, size]."""
        h = _pointwise(self.init, mels).float()  # [B, T, C]
        real = torch.arange(h.shape[1], device=h.device) < frames[:, None]
        group_sizes = frames[:, None] * (h.shape[2] // SPEAKER_GROUPS)  # the real values in a GroupNorm group
        shares = (real / group_sizes)[:, :, None, None]
        for block in self.attn:
            h = block(h, real, shares)
        first_frame = h[:, 0]
        return F.normalize(self.output_proj(first_frame).float(), dim=1)
