"""Every kernel compiles ahead of time, with the tiles that would be launched, and fits its architecture."""

import json
import os
import subprocess
import sys

import pytest

from quintet_kernels.choices import Kernel

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
EVERYWHERE = {
    *("forward", "backward_q", "backward_kv", "_add_norm", "_norm_backward", "_swiglu", "_swiglu_backward"),
    *("_rotate", "_rotate_backward", "_cross_entropy", "_add_layer_norm", "_layer_norm_backward", "_sum_partials"),
}
ROW_SCALED = {"_gemm", "_quantize", "_weight_peaks", "_quantize_weight", "_transpose_gradient", "_transpose_input"}
FP8_MATMUL = {89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}


def compiled(arch, *flags):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "scripts.bench.compile", "--arch", str(arch), "--json", *flags]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def assert_fits(kernel, arch):
    assert kernel["shared"] <= SHARED_MEMORY_KIB[arch] * 1024 and kernel["tensor_memory"] <= 512, kernel


@pytest.mark.parametrize(
    "arch", [80, pytest.param(89, marks=pytest.mark.slow), 90, pytest.param(100, marks=pytest.mark.exhaustive)]
)
def test_kernels_compile_and_fit(arch):
    kernels = compiled(arch)
    fp8 = ROW_SCALED if arch >= 89 else set()
    mx = {"_mx_gemm", "_mx_quantize", "_mx_swiglu_backward"} if arch == 100 else set()
    assert {kernel["name"] for kernel in kernels} == EVERYWHERE | fp8 | mx
    for kernel in kernels:
        matmuls = " ".join(kernel["matmuls"])
        assert_fits(kernel, arch)
        assert not kernel["warp_specialized"], "that is never the default"
        if kernel["name"] == "_gemm":
            assert FP8_MATMUL[arch] in matmuls and ("e4m3" in matmuls or "f8f6f4" in matmuls), kernel
        if kernel["name"] == "_mx_gemm":
            assert "kind::mxf8f6f4.block_scale" in matmuls, kernel
            assert "tcgen05.cp" in matmuls, "exponents that pass through registers make each step wait"
        if "mx" in kernel["name"] or "gemm" in kernel["name"]:
            assert not kernel["spilled"], kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [89, 90])
def test_promoted_candidates_fit_and_add_in_fp32(arch):
    """Triton can drop a promotion without a word. A real one adds each value of the tile once in each step."""
    fast = {"output 3840x2560", "output 2560x2560", "output 13824x2560", "input_grad 2560x2560", "input_grad 2560x6912"}
    kernels = compiled(arch, "--candidates")
    assert len({kernel["op"] for kernel in kernels}) == 12
    for kernel in kernels:
        assert_fits(kernel, arch)
        assert not kernel["spilled"] and FP8_MATMUL[arch] in " ".join(kernel["matmuls"]), kernel
        ((rows, columns, _, _, warps, _),) = Kernel.parse(kernel["candidate"]).tiles
        values_a_thread = rows * columns // (32 * warps)
        assert kernel["fp32_adds"] == (0 if kernel["op"] in fast else values_a_thread), kernel


@pytest.mark.exhaustive
def test_the_b200s_warp_specialised_candidates_fit_and_use_its_tensor_cores():
    kernels = compiled(100, "--candidates")
    for kernel in kernels:
        assert_fits(kernel, 100)
        assert not kernel["spilled"], kernel
        assert kernel["matmuls"] and all(name.startswith("tcgen05") for name in kernel["matmuls"]), kernel
        if kernel["name"] == "_mx_gemm":
            matmuls = " ".join(kernel["matmuls"])
            assert "kind::mxf8f6f4.block_scale" in matmuls and "tcgen05.cp" in matmuls, kernel
    ops = {kernel["op"] for kernel in kernels}
    assert len(ops) == 12 + 3 and {"attention 64", "attention 80", "attention 128"} < ops
    assert {kernel["op"] for kernel in kernels if kernel["warp_specialized"]} == ops
