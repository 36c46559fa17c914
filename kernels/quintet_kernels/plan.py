"""The one place that decides, from the device, which kernels run and in what precision."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch

from quintet_kernels.operand import FP8, Blocks, Form

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# torch.cuda.is_bf16_supported() is true on every HIP build, so these chips are told by name.
HIP_WITHOUT_BF16 = ("gfx900", "gfx906")
TUNED_TORCH = "2.11"


@dataclass(frozen=True)
class Hardware:
    """What matters of a device. `arch` is the compute capability as in sm_90, on CUDA only."""

    kind: str = "cpu"  # cpu, cuda or hip
    name: str = "CPU"
    arch: int = 0
    bf16: bool = True
    memory: int = 0
    triton: bool = False

    @staticmethod
    def of(device: torch.device) -> Hardware:
        if device.type != "cuda":
            return Hardware()
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            chip = getattr(card, "gcnArchName", "gfx906")  # an unnamed chip is taken for the oldest
            return Hardware("hip", card.name, 0, not chip.startswith(HIP_WITHOUT_BF16), card.total_memory)
        arch = card.major * 10 + card.minor
        triton = arch >= 80 and torch.__version__ >= TUNED_TORCH and importlib.util.find_spec("triton") is not None
        return Hardware("cuda", card.name, arch, arch >= 80, card.total_memory, triton)


class Forms(NamedTuple):
    """The forms in which row kernels hand their results to a layer's products."""

    input: Form  # x, for the output
    grad: Form  # dy, for both gradients
    again: Form  # x, for the weight's gradient


@dataclass(frozen=True)
class Plan:
    """How ops run. The default is the twins in fp32."""

    dtype: torch.dtype = torch.float32  # of activations and matrix products
    triton: bool = False
    fp8: str | None = None  # "rows": a scale a row; "mx": a power of two for each 32 values
    cudnn: bool = False  # attention goes to cuDNN at the shapes where that is faster
    notices: tuple[str, ...] = ()

    @property
    def ops(self) -> ModuleType:
        """The kernels or their twins: two modules with the same functions."""
        return importlib.import_module("quintet_kernels.gpu" if self.triton else "quintet_kernels.twins")

    @property
    def forms(self) -> Forms:
        if self.fp8 == "mx":
            return Forms(Blocks.ROWS, Blocks.BOTH, Blocks.COLUMNS)
        return Forms(*[FP8 if self.fp8 else self.dtype] * 3)

    def __str__(self) -> str:
        width = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        recipe = {None: width, "rows": f"FP8 (a scale a row) with {width}", "mx": f"MXFP8 with {width}"}[self.fp8]
        path = "Triton kernels" if self.triton else "PyTorch twins"
        return f"{path}, {'emulated ' if self.fp8 and not self.triton else ''}{recipe}"


def choose_plan(
    hardware: Hardware, precision: str = "auto", kernels: str = "auto", wants_fp8: bool = False, mx: bool = False
) -> Plan:
    """The plan for a device. `wants_fp8` and `mx` are the config's wishes; a request that cannot run raises."""
    notices = []
    cpu = hardware.kind == "cpu"
    if kernels == "triton" and not (hardware.triton or (cpu and _interpreting())):
        raise ValueError(
            f"--kernels triton needs an NVIDIA GPU from the A100 on, torch {TUNED_TORCH} and triton; "
            f"this is {hardware.name} with torch {torch.__version__}. Use --kernels torch."
        )
    if precision == "bf16" and not hardware.bf16:
        raise ValueError(f"--precision bf16: {hardware.name} has no bf16. Use --precision fp16.")
    triton = kernels == "triton" or (kernels == "auto" and hardware.triton and precision != "fp32")
    if kernels == "auto" and hardware.kind == "cuda" and not hardware.triton:
        notices.append(f"The Triton kernels need an A100 or later, torch {TUNED_TORCH} and triton: the twins run.")
    native = torch.float32 if cpu and not triton else torch.bfloat16 if hardware.bf16 else torch.float16
    dtype = DTYPES.get(precision, native)

    has_fp8 = triton and (cpu or hardware.arch >= 89)
    emulate = precision == "fp8" and (cpu or kernels == "torch")
    fp8 = None
    if precision == "fp8" or (precision == "auto" and wants_fp8):
        if has_fp8 or emulate:
            has_mx = not triton or hardware.arch // 10 == 10
            fp8 = "mx" if mx and has_mx else "rows"
            if mx and not has_mx:
                notices.append(f"MXFP8 needs a B200; {hardware.name} runs FP8 with a scale a row instead.")
        else:
            hint = " (--precision fp8 emulates it)" if cpu or kernels == "torch" else ""
            notices.append(f"FP8 was asked for, but this path on {hardware.name} has none{hint}.")
    return Plan(dtype, triton, fp8, kernels == "auto" and triton and hardware.arch >= 90, tuple(notices))


def _interpreting() -> bool:
    return importlib.util.find_spec("triton") is not None and importlib.import_module("triton").knobs.runtime.interpret
