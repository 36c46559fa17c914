"""Training ops. Each runs on our Triton kernels, the vendor's, or its plain PyTorch twin, as its `Plan` says.

The ops:
attention   Grouped-query attention over packed rows
head        The output head with its cross-entropy, in chunks
layer_norm  Residual + LayerNorm
layers      The fused runs of a transformer block, with their gradients
low_rank    LoRA's adapters beside a linear layer
products    A linear layer's three matrix products, in each recipe
promotion   Which FP8 matmuls add up their sums in fp32
sdpa        torch's attention, kept off its slow paths

What they run on:
twins       The plain PyTorch reference of each kernel
fused       Some twins again, for torch.compile
gpu/        The Triton kernels
graphs/     CUDA graphs of a model's sections
old_torch   What torch 1.13 lacks
vendor      cuBLASLt, cuBLAS, flash attention and cuDNN, on our operands

What they pass around:
operand     A matrix on its way into a product, with its FP8 scales
overlap     The multiprocessors that matmuls leave to NCCL
rows        Packed sequences, and their rotary angles
weights     The cache of converted weights, and gradients added in place

Choosing:
check       Compares whole layers with their twins, for a bug report
choices     The names of ops and of kernels
plan        The defaults for a device
race/       Checks and times each op's candidates at start-up
shapes      The sizes at which a model calls the ops
toolchain   What the installed torch, Triton and C compiler allow
"""

from quintet_kernels.attention import attention
from quintet_kernels.head import TrainedRows, head_loss
from quintet_kernels.layer_norm import add_layer_norm
from quintet_kernels.layers import Linear, Norm, add_norm, block_tail, linear, norm_qkv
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
