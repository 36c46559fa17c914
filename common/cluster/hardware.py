"""Devices: their peak speed for MFU, what a dry run plans for, and the plan of a command that does not train."""

from __future__ import annotations

import importlib.util
import re
import warnings
from dataclasses import replace

import torch

from common.cli import log
from common.cli.errors import UserError, nearest
from quintet_kernels import AttentionShape, Hardware, LinearShape, Plan, Shapes, choose_plan, toolchain
from quintet_kernels.autotune import cache, cpu_matmuls, tuner

GIB = 2**30
KNOWN = {
    "B200": Hardware("cuda", "B200", arch=100, bf16=True, memory=178 * GIB, triton=True),
    "H200": Hardware("cuda", "H200", arch=90, bf16=True, memory=139 * GIB, triton=True),
    "H100": Hardware("cuda", "H100", arch=90, bf16=True, memory=79 * GIB, triton=True),
    "A100": Hardware("cuda", "A100", arch=80, bf16=True, memory=79 * GIB, triton=True),
    "A100-40GB": Hardware("cuda", "A100-40GB", arch=80, bf16=True, memory=39 * GIB, triton=True),
    "L40S": Hardware("cuda", "L40S", arch=89, bf16=True, memory=44 * GIB, triton=True),
    "4090": Hardware("cuda", "4090", arch=89, bf16=True, memory=23 * GIB, triton=True),
    "T4": Hardware("cuda", "T4", arch=75, bf16=False, memory=14 * GIB),
    "DCU": Hardware("hip", "DCU", arch=0, bf16=False, memory=32 * GIB),
    "DCU-16GB": Hardware("hip", "DCU-16GB", arch=0, bf16=False, memory=16 * GIB),
    "CPU": Hardware(),
}
# Dense bf16 FLOP/s from NVIDIA's data sheets. MFU is counted against these in every precision.
PEAK_FLOPS = {"B200": 2250e12, "H200": 989e12, "H100 PCIe": 756e12, "H100": 989e12, "A100": 312e12, "L40S": 362e12}
# A small decoder, at which kernels are checked for a caller that gives no shapes.
SAMPLE_SHAPES = Shapes(
    hidden_size=160,
    linears=(LinearShape(320, 160), LinearShape(160, 160), LinearShape(512, 160), LinearShape(160, 256)),
    attentions=(AttentionShape(rows=3, length=150, heads=2, kv_heads=1, head_size=80, ragged=True),),
    intermediate_size=256,
    classes=1001,
)


def peak_flops(hardware: Hardware) -> float | None:
    for name, peak in PEAK_FLOPS.items():
        if name in hardware.name:
            return peak
    return None


def plans_for_other_torch() -> bool:
    """Whether torch is a CPU build without Triton. A run on GPUs will not use it, so it tells a dry run nothing."""
    return torch.version.cuda is None and importlib.util.find_spec("triton") is None


def imagined(text: str) -> tuple[int, Hardware]:
    """The count and kind of devices in `--plan_for 8xH100`, as the installed software would run them."""
    match = re.fullmatch(r"(?:([1-9]\d{0,5})X)?(.*)", text.upper(), re.DOTALL)
    assert match
    count, name = match.groups()
    if name not in KNOWN:
        raise UserError(f"--plan_for {text}: unknown device.{nearest(name, KNOWN)}")
    hardware = KNOWN[name]
    if hardware.triton and not plans_for_other_torch():
        problem = toolchain.triton_problem()
        hardware = replace(hardware, triton=not problem, triton_problem=problem)
    return int(count or 1), hardware


def table_plan(hardware: Hardware, *options: str | bool) -> Plan:
    """`choose_plan`, whose refusals are the user's mistakes."""
    try:
        return choose_plan(hardware, *options)  # type: ignore[arg-type]
    except ValueError as error:
        raise UserError(str(error)) from None


def checked_plan(hardware: Hardware, device: torch.device, *wishes: str | bool, shapes: Shapes | None = None) -> Plan:
    """`choose_plan` with the options `wishes`. Each kernel is then checked against its reference op, but not timed."""
    plan = table_plan(hardware, *wishes)
    if device.type != "cuda" or not tuner.is_needed(plan, hardware):
        return plan
    shapes = shapes or SAMPLE_SHAPES
    key = cache.cache_key(plan, shapes, hardware, timed=False)
    report = cache.recall(key)
    if report is None:
        log.note(f"Checking the kernels on {hardware.name}, once for this model.")
        report = cache.tune_and_remember(key, plan, shapes, hardware, device, timed=False)
    return report.apply(plan)


def require_driver() -> None:
    """Refuses GPUs that this torch cannot drive. Left alone, torch raises late, or reports that there are none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own warning says the same at length
        if torch.cuda.is_available() or not torch.cuda.device_count():
            return
        try:
            torch.cuda.init()
        except RuntimeError as error:
            cause = str(error).split(". ")[0].strip()
            raise UserError(
                f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and cannot use this GPU: "
                f"{cause}. Update the driver, or install a torch built for the CUDA version that nvidia-smi shows."
            ) from None


def inference_device(name: str | None) -> torch.device:
    """The device of a `--device` flag. Unset, it is a GPU if there is one."""
    try:
        device = torch.device(name or "cuda")
    except RuntimeError:
        raise UserError(f"--device {name}: use cpu, cuda or cuda:N.") from None
    if device.type != "cuda":
        return device
    require_driver()
    if not torch.cuda.is_available():
        if name:
            log.note(f"--device {name}: there is no GPU, so the CPU is used.")
        return torch.device("cpu")
    device = torch.device("cuda", device.index or 0)
    if device.index >= torch.cuda.device_count():
        raise UserError(f"--device {name}: this machine shows {torch.cuda.device_count()} GPUs.")
    torch.cuda.set_device(device)  # Triton launches on the current one
    return device


def inference_plan(device: torch.device, precision: str = "auto", shapes: Shapes | None = None) -> Plan:
    plan = checked_plan(Hardware.of(device), device, precision, shapes=shapes)
    if device.type == "cpu" and shapes and cpu_matmuls.is_needed(plan, shapes):
        plan = cpu_matmuls.apply(cpu_matmuls.recall_or_autotune(shapes), plan)
    for notice in plan.notices:
        log.note(notice)
    return plan
