"""Training ops. Each runs on our Triton kernels, the vendor's, or its plain PyTorch reference, as its `Plan` says."""

from quintet_kernels.attention import attention
from quintet_kernels.head import TrainedRows, head_loss
from quintet_kernels.layers import Linear, Norm, add_layer_norm, add_norm, block_tail, linear, norm_qkv
from quintet_kernels.low_rank import Adapter
from quintet_kernels.overlap import overlap_with_nccl
from quintet_kernels.plan import Hardware, Plan, choose_plan
from quintet_kernels.rows import Rope, Rows
from quintet_kernels.sdpa import sdpa
from quintet_kernels.shapes import AttentionShape, LinearShape, Shapes
from quintet_kernels.weights import accumulate_in_place, cached_weights

__all__ = [
    "Adapter",
    "AttentionShape",
    "Hardware",
    "Linear",
    "LinearShape",
    "Norm",
    "Plan",
    "Rope",
    "Rows",
    "Shapes",
    "TrainedRows",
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
    "overlap_with_nccl",
    "sdpa",
]
