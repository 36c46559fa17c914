"""The plan: which kernels run on a device by default, and in what precision. `autotune` then refines that."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import torch

from quintet_kernels import old_torch, reference, toolchain
from quintet_kernels.choices import ADD_MATMUL, ADDMM, REFERENCE, Kernel
from quintet_kernels.operand import FP8, Blocks, Form

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# torch.cuda.is_bf16_supported() is true on every HIP build, so these chips are told by name.
HIP_WITHOUT_BF16 = ("gfx900", "gfx906")
# The first compute capability with bf16 and flash attention, with FP8, and with the tensor memory accelerator.
AMPERE = 80
ADA = 89
HOPPER = 90


@dataclass(frozen=True)
class Hardware:
    """What matters of a device. `arch` is the compute capability as in sm_90, on CUDA only."""

    kind: str = "cpu"  # cpu, cuda or hip
    name: str = "CPU"
    arch: int = 0
    bf16: bool = True
    memory: int = 0
    triton: bool = False
    triton_problem: str = ""  # why the installation cannot build kernels that this GPU could run

    @staticmethod
    def of(device: torch.device) -> Hardware:
        if device.type != "cuda":
            return Hardware()
        card = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            chip = getattr(card, "gcnArchName", "gfx906")  # an unnamed chip is taken for the oldest
            return Hardware("hip", card.name, bf16=not chip.startswith(HIP_WITHOUT_BF16), memory=card.total_memory)
        arch = card.major * 10 + card.minor
        if arch < AMPERE:
            return Hardware("cuda", card.name, arch, bf16=False, memory=card.total_memory)
        problem = toolchain.triton_problem()
        return Hardware("cuda", card.name, arch, memory=card.total_memory, triton=not problem, triton_problem=problem)


class Forms(NamedTuple):
    """The forms in which row kernels hand their results to a layer's matmuls."""

    input: Form  # x, for the output
    grad: Form  # dy, for both gradients
    again: Form  # x, for the weight's gradient


@dataclass(frozen=True)
class Plan:
    """How ops run. The default is the reference ops, the plain PyTorch reference of each op, in fp32."""

    dtype: torch.dtype = torch.float32  # of activations and matmuls
    triton: bool = False
    fp8: str | None = None  # "rows": a scale a row; "mx": a power of two for each 32 values
    cudnn: bool = False  # by default, attention goes to cuDNN at the shapes where that is faster
    notices: tuple[str, ...] = ()
    vendor: bool = False  # by default, FP8 matmuls and attention are the vendor's
    choices: Mapping[str, Kernel] = field(default_factory=dict, hash=False)  # by op; they win over the defaults
    plain: bool = False  # the model is plain PyTorch under autograd, and calls no op of this package
    compiled: bool = False  # and its blocks run under torch.compile

    def chosen(self, *ops: str) -> Kernel | None:
        """The choice for the first of `ops` that has one."""
        for op in ops:
            if op in self.choices:
                return self.choices[op]
        return None

    @property
    def ops(self) -> ModuleType:
        """The kernels or their reference ops: two modules with the same functions."""
        return _kernels_without(self._dropped) if self.triton else reference

    @functools.cached_property
    def _dropped(self) -> frozenset[str]:
        return frozenset(op for op, kernel in self.choices.items() if kernel == REFERENCE and hasattr(reference, op))

    @property
    def forms(self) -> Forms:
        if self.fp8 == "mx":
            return Forms(input=Blocks.ROWS, grad=Blocks.BOTH, again=Blocks.COLUMNS)
        form = FP8 if self.fp8 else self.dtype
        return Forms(input=form, grad=form, again=form)

    def __str__(self) -> str:
        width = next(name for name, dtype in DTYPES.items() if dtype == self.dtype)
        recipe = {None: width, "rows": f"FP8 (a scale a row) with {width}", "mx": f"MXFP8 with {width}"}[self.fp8]
        if self.triton:
            return f"Triton kernels, {recipe}"
        if self.plain:
            return f"the plain model{' under torch.compile' if self.compiled else ''}, {recipe}"
        name = "PyTorch reference ops"
        return f"{name}, emulated {recipe}" if self.fp8 else f"{name}, {recipe}"


@functools.cache
def _kernels_without(dropped: frozenset[str]) -> ModuleType:
    """The Triton kernels, with its reference in the place of each that is `dropped`."""
    kernels = importlib.import_module("quintet_kernels.gpu")
    if not dropped:
        return kernels
    mixed = ModuleType("kernels_and_references")
    for name in kernels.__all__:
        setattr(mixed, name, getattr(reference if name in dropped else kernels, name))
    return mixed


def choose_plan(
    hardware: Hardware, precision: str = "auto", kernels: str = "auto", wants_fp8: bool = False, mx: bool = False
) -> Plan:
    """The table's plan for a device. `wants_fp8` and `mx` come from the config; a request that cannot run raises."""
    cpu = hardware.kind == "cpu"
    interpreted = cpu and kernels in ("triton", "vendor") and toolchain.interpreting()
    if not interpreted:
        _require_kernels(hardware, kernels)
    if precision == "bf16" and not hardware.bf16:
        raise ValueError(f"--precision bf16: {hardware.name} has no bf16. Use --precision fp16.")
    if precision == "fp8" and FP8 is None:
        raise ValueError(f"--precision fp8: torch {torch.__version__} has no FP8.")
    if precision == "fp16" and cpu and not old_torch.cpu_has_fp16():
        raise ValueError(f"--precision fp16: torch {torch.__version__} has no fp16 on a CPU. Use --precision fp32.")
    notices = []
    plain = kernels in ("plain", "compile")
    only_reference = plain or kernels == "torch"
    if plain and precision == "fp8":
        raise ValueError(f"--precision fp8: --kernels {kernels} has no FP8. --kernels torch emulates it.")

    # Whose kernels. Without the tensor memory accelerator our matmuls and attention load one element at a time.
    tuned = not only_reference and precision != "fp32"
    triton = kernels == "triton" or (tuned and (hardware.triton or interpreted))
    vendor = tuned and kernels == "vendor"
    if tuned and kernels == "auto" and hardware.arch >= AMPERE:
        vendor = hardware.arch < HOPPER or not triton
    if tuned and hardware.kind == "cuda" and not hardware.triton:
        notices.append(f"The Triton kernels and FP8 are off: {_why_no_triton(hardware)}.")

    # The type of activations.
    if precision in DTYPES:
        dtype = DTYPES[precision]
    elif cpu and not triton:
        dtype = torch.float32
    else:
        dtype = torch.bfloat16 if hardware.bf16 else torch.float16

    # The FP8 recipe.
    fp8 = None
    if precision == "fp8" or (precision == "auto" and wants_fp8):
        has_fp8 = triton and (cpu or hardware.arch >= ADA)
        can_emulate = not plain and (cpu or only_reference)
        if has_fp8 or (can_emulate and precision == "fp8"):
            has_mx = not triton or hardware.arch // 10 == 10
            fp8 = "mx" if mx and has_mx else "rows"
            if mx and not has_mx:
                notices.append(f"MXFP8 needs a B200; {hardware.name} runs FP8 with a scale a row instead.")
        elif not hardware.triton_problem or can_emulate or plain:
            hint = " (--precision fp8 emulates it)" if can_emulate else ""
            notices.append(f"FP8 was asked for, but this path on {hardware.name} has none{hint}.")

    adds_in_fp32 = tuned and hardware.kind == "cuda" and toolchain.has_fp32_addmm()
    return Plan(
        dtype=dtype,
        triton=triton,
        fp8=fp8,
        cudnn=tuned and kernels != "triton" and hardware.arch >= HOPPER,
        notices=tuple(notices),
        vendor=vendor,
        choices={ADD_MATMUL: ADDMM} if adds_in_fp32 else {},
        plain=plain,
        compiled=kernels == "compile",
    )


def _why_no_triton(hardware: Hardware) -> str:
    return hardware.triton_problem or f"they need an NVIDIA GPU from the A100 on, and this is {hardware.name}"


def _require_kernels(hardware: Hardware, kernels: str) -> None:
    if kernels == "triton" and not hardware.triton:
        raise ValueError(f"--kernels triton cannot run: {_why_no_triton(hardware)}. Or use --kernels torch.")
    if kernels == "vendor" and hardware.arch < AMPERE:
        raise ValueError(
            f"--kernels vendor needs an NVIDIA GPU from the A100 on, and this is {hardware.name}. Use --kernels torch."
        )
