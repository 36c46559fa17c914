"""Every kernel compiles ahead of time, with the tiles that would be launched, and fits its architecture."""

import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
EVERYWHERE = {
    *("forward", "backward_q", "backward_kv", "_add_norm", "_norm_backward", "_swiglu", "_swiglu_backward"),
    *("_rotate", "_rotate_backward", "_cross_entropy", "_add_layer_norm", "_layer_norm_backward", "_sum_partials"),
}
ROW_SCALED = {"_gemm", "_quantize", "_weight_peaks", "_quantize_weight", "_transpose_gradient", "_transpose_input"}
FP8_PRODUCT = {89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}


@pytest.mark.parametrize("arch", [80, pytest.param(89, marks=pytest.mark.slow), 90, 100])
def test_kernels_compile_and_fit(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "scripts.bench.compile", "--arch", str(arch), "--json"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    kernels = json.loads(result.stdout)
    fp8 = ROW_SCALED if arch >= 89 else set()
    mx = {"_mx_gemm", "_mx_quantize", "_mx_swiglu_backward"} if arch == 100 else set()
    assert {kernel["name"] for kernel in kernels} == EVERYWHERE | fp8 | mx
    for kernel in kernels:
        products = " ".join(kernel["products"])
        assert kernel["shared"] <= SHARED_MEMORY_KIB[arch] * 1024 and kernel["tensor_memory"] <= 512, kernel
        if kernel["name"] == "_gemm":
            assert FP8_PRODUCT[arch] in products and ("e4m3" in products or "f8f6f4" in products), kernel
        if kernel["name"] == "_mx_gemm":
            assert "kind::mxf8f6f4.block_scale" in products, kernel
            assert "tcgen05.cp" in products, "exponents that pass through registers make each step wait"
        if "mx" in kernel["name"] or "gemm" in kernel["name"]:
            assert not kernel["spilled"], kernel
