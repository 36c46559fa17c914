"""The Triton kernels, under the names and signatures of `reference`. Only a plan that uses them imports this."""

import os

from quintet_kernels.gpu.attention import attention_backward, attention_forward
from quintet_kernels.gpu.cross_entropy import cross_entropy_
from quintet_kernels.gpu.fp8 import quantize, quantize_weight, transpose, transpose_pair
from quintet_kernels.gpu.layer_norm import add_layer_norm, layer_norm_backward
from quintet_kernels.gpu.matmul import gemm
from quintet_kernels.gpu.mxfp8 import mx_gemm
from quintet_kernels.gpu.norm import add_norm, norm_backward
from quintet_kernels.gpu.rope import rotate, rotate_backward
from quintet_kernels.gpu.silu import swiglu, swiglu_backward

# The kernels count on fused multiply-adds. Triton 3.9 warns that from 3.10 on they must be asked for.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

__all__ = [
    "add_layer_norm",
    "add_norm",
    "attention_backward",
    "attention_forward",
    "cross_entropy_",
    "gemm",
    "layer_norm_backward",
    "mx_gemm",
    "norm_backward",
    "quantize",
    "quantize_weight",
    "rotate",
    "rotate_backward",
    "swiglu",
    "swiglu_backward",
    "transpose",
    "transpose_pair",
]
