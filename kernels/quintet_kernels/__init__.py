"""Training ops. Each runs on Triton kernels or on their plain PyTorch twins, as its `Plan` says."""

from quintet_kernels.attention import attention
from quintet_kernels.head import head_loss
from quintet_kernels.layer_norm import add_layer_norm
from quintet_kernels.layers import Linear, Norm, add_norm, block_tail, linear, norm_qkv
from quintet_kernels.plan import Hardware, Plan, choose_plan
from quintet_kernels.rows import Rope, Rows
from quintet_kernels.sdpa import sdpa
from quintet_kernels.shapes import AttentionShape, LinearShape, Shapes
from quintet_kernels.weights import accumulate_in_place, cached_weights

__all__ = [
    "AttentionShape",
    "Hardware",
    "Linear",
    "LinearShape",
    "Norm",
    "Plan",
    "Rope",
    "Rows",
    "Shapes",
    "accumulate_in_place",
    "add_layer_norm",
    "add_norm",
    "attention",
    "block_tail",
    "cached_weights",
    "choose_plan",
    "head_loss",
    "linear",
    "norm_qkv",
    "sdpa",
]
