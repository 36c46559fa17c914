"""A data2vec 2.0 model as timm's VisionTransformer. It needs only timm and safetensors.

from timm_model import create_model
model = create_model()  # from the timm.json and timm.safetensors beside this file
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor


class PostNormBlock(Block):
    """norm(x + f(x)). timm's own post-norm block computes x + norm(f(x))."""

    def forward(self, x: Tensor, **attention_options: Any) -> Tensor:
        x = self.norm1(x + self.drop_path1(self.attn(x, **attention_options)))
        return self.norm2(x + self.drop_path2(self.mlp(x)))


def create_model(folder: str | Path = Path(__file__).parent, **options: Any) -> VisionTransformer:
    """The model in eval mode. `options` go to VisionTransformer, such as `drop_path_rate` or `dynamic_img_size`."""
    config = json.loads(Path(folder, "timm.json").read_text(encoding="utf-8"))
    model = VisionTransformer(block_fn=PostNormBlock, **{**config["arguments"], **options})
    model.load_state_dict(load_file(Path(folder, "timm.safetensors")))
    for name, module in model.named_modules():
        if name in config["norm_eps"]:
            module.eps = config["norm_eps"][name]
    return model.eval()
