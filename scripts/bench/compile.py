"""Compiles, without a GPU, the kernels that the trainers launch, and reports shared memory, registers and spills."""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

import quintet_kernels as qk
from common.cli.errors import run_command
from common.cli.flags import option, parse
from common.models.config import DecoderConfig
from common.models.cost import kernel_shapes
from common.models.fused_decoder import FusedDecoder
from quintet_kernels.autotune.candidates import entries
from quintet_kernels.choices import ATTENTION, INPUT_GRAD, OUTPUT, REFERENCE, TRITON, WEIGHT_GRAD, Kernel
from quintet_kernels.gpu import tiles

# The most shared memory that one block may ask for, and the multiprocessors of the usual card.
ARCHITECTURES = {80: (163 * 1024, 108), 89: (99 * 1024, 128), 90: (227 * 1024, 132), 100: (227 * 1024, 148)}
TENSOR_CORE = r"\b(?:tcgen05\.(?:mma|cp)|wgmma\.mma_async|mma\.sync)[\w.:]*"
FP32_ADD = r"^\s*add(?:\.rn)?\.f32\b"
CASTS = ("quantize", "quantize_weight", "transpose_pair")
KOREAN = DecoderConfig(64000, 2560, 1, 32, 8, 80, 6912)
MUSE = DecoderConfig(1001, 1024, 1, 16, 8, 128, 3072, qk_norm=True)
MODELW = DecoderConfig(434, 512, 1, 8, 8, 64, 1365, attention_dropout=0.1)


@dataclass(frozen=True)
class Settings:
    """Flags."""

    arch: int = option(90, "The compute capability.", choices=tuple(ARCHITECTURES))
    candidates: bool = option(False, "Instead, each candidate for an FP8 matmul, and each that is warp-specialised.")
    json: bool = option(False, "Print JSON instead of a table.")


def compile_instead(arch: int, compiled: dict[str, Any]) -> None:
    """From now on a launch only compiles, for `arch`, and leaves its outputs unwritten."""
    target = GPUTarget("cuda", arch, 32)
    launch = triton.JITFunction.run
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    tiles.describe = lambda device: (arch, ARCHITECTURES[arch][1])  # type: ignore[assignment]

    def run(self: Any, *args: Any, warmup: bool, **options: Any) -> None:
        kernel = launch(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = run


def launch_everything(arch: int) -> None:
    """Two micro-batches of a layer of each model, the second adding in place. Meta tensors cost no arithmetic."""
    bf16 = qk.Plan(torch.bfloat16, True)
    row_scaled = "rows" if arch >= 89 else None
    recipes = list(dict.fromkeys([None, row_scaled, "mx" if arch == 100 else None]))
    with torch.device("meta"):
        for config, fp8 in [*((KOREAN, recipe) for recipe in recipes), (MUSE, None), (MODELW, None)]:
            model = FusedDecoder(config, replace(bf16, fp8=fp8)).to("meta")
            ids = torch.zeros(2, 512, dtype=torch.long)
            for _ in range(2):
                with qk.accumulate_in_place():
                    model(ids, ids)[0].backward()
        x, weight, bias = (torch.zeros(shape, requires_grad=True) for shape in ((80, 768), 768, 768))
        normed = qk.add_layer_norm(x, x.bfloat16(), weight, bias, 1e-6, bf16)[1]
        qkv = qk.linear(normed, x.new_zeros(2304, 768), x.new_zeros(2304), replace(bf16, fp8=row_scaled))
        qk.attention(qkv, qk.Rows.uniform(2, 40, x.device), 12, 12, bf16, causal=False).sum().backward()


def _launch_linear(plan: qk.Plan, shape: qk.LinearShape, tokens: int) -> None:
    """Two micro-batches, the second adding in place."""
    x = torch.zeros(tokens, shape.inputs, dtype=plan.dtype, requires_grad=True)
    weight = torch.nn.Parameter(torch.zeros(shape.outputs, shape.inputs))
    for _ in range(2):
        with qk.accumulate_in_place():
            qk.linear(x, weight, None, plan).sum().backward()


def launch_candidates(arch: int) -> Iterator[tuple[str, Kernel]]:
    """Launches the candidates at the models' shapes, and yields each one's op and kernel after its launches."""
    device = torch.device("meta")
    bf16 = qk.Plan(torch.bfloat16, True)
    references_elsewhere = dict.fromkeys([OUTPUT, INPUT_GRAD, WEIGHT_GRAD, *CASTS], REFERENCE)
    if arch >= 89:
        fp8 = replace(bf16, fp8="mx" if arch == 100 else "rows")
        for entry in entries(fp8, kernel_shapes(KOREAN, 4, 4096, varlen=False), arch, device):
            for kernel in entry.candidates:
                if entry.linear and kernel.name == TRITON.name:
                    plan = replace(fp8, choices={**references_elsewhere, entry.op: kernel})
                    _launch_linear(plan, entry.linear, entry.tokens)
                    yield entry.op, kernel
    for config in (KOREAN, MUSE, MODELW):
        entry = entries(bf16, kernel_shapes(config, 2, 512), arch, device)[0]
        for kernel in entry.candidates:
            if kernel.tiles and tiles.is_warp_specialized(kernel.tiles[0], tiles.ATTENTION_SIZES):
                qkv = torch.zeros(1024, sum(config.qkv_sizes), dtype=bf16.dtype)
                plan = replace(bf16, choices={ATTENTION: kernel})
                rows = qk.Rows.uniform(2, 512, device)
                qk.attention(qkv, rows, config.heads, config.kv_heads, plan, dropout=config.attention_dropout)
                yield f"{ATTENTION} {config.head_size}", kernel


def describe_candidates(arch: int, compiled: dict[str, Any]) -> list[dict[str, Any]]:
    rows = []
    with torch.device("meta"):
        for op, candidate in launch_candidates(arch):
            rows += [{**describe(kernel), "op": op, "candidate": str(candidate)} for kernel in compiled.values()]
            compiled.clear()
    return rows


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    matmuls = sorted(set(re.findall(TENSOR_CORE, kernel.asm["ptx"])))
    sizes = {"shared": kernel.metadata.shared, "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0}
    return {
        "name": kernel.name,
        **sizes,
        "registers": registers,
        "spilled": spilled,
        "matmuls": matmuls,
        "fp32_adds": len(re.findall(FP32_ADD, kernel.asm["ptx"], re.MULTILINE)),
        "warp_specialized": "ttg.warp_specialize" in kernel.asm["ttgir"],
    }


def as_line(row: dict[str, Any]) -> str:
    usage = f"{row['shared'] / 1024:5.1f} KiB shared {row['registers']:4} registers {row['spilled']:5} B spilled"
    name = f"{row['op']:24}{row['candidate']:46}" if "op" in row else f"{row['name']:22}"
    return f"{name}{usage}  {' '.join(row['matmuls'][-1:])}"


def main(argv: Sequence[str] | None = None) -> int:
    settings = parse(Settings, "scripts.bench.compile", __doc__, argv)
    compiled: dict[str, Any] = {}
    compile_instead(settings.arch, compiled)
    if settings.candidates:
        rows = describe_candidates(settings.arch, compiled)
    else:
        launch_everything(settings.arch)
        rows = [describe(kernel) for kernel in compiled.values()]
    if settings.json:
        print(json.dumps(rows))
    else:
        print("\n".join(map(as_line, rows)))
    return int(any(row["shared"] > ARCHITECTURES[settings.arch][0] for row in rows))


if __name__ == "__main__":
    run_command(main)
