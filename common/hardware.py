"""Known devices: their peak speed for MFU, and what a dry run plans for."""

from __future__ import annotations

import re

import torch

from common import log
from common.errors import UserError, nearest
from quintet_kernels import Hardware, Plan, choose_plan

GIB = 2**30
KNOWN = {
    "B200": Hardware("cuda", "B200", 100, True, 178 * GIB, True),
    "H200": Hardware("cuda", "H200", 90, True, 139 * GIB, True),
    "H100": Hardware("cuda", "H100", 90, True, 79 * GIB, True),
    "A100": Hardware("cuda", "A100", 80, True, 79 * GIB, True),
    "A100-40GB": Hardware("cuda", "A100-40GB", 80, True, 39 * GIB, True),
    "L40S": Hardware("cuda", "L40S", 89, True, 44 * GIB, True),
    "4090": Hardware("cuda", "4090", 89, True, 23 * GIB, True),
    "DCU": Hardware("hip", "DCU", 0, False, 32 * GIB),
    "CPU": Hardware(),
}
# Dense bf16 FLOP/s from NVIDIA's data sheets. MFU is counted against these in every precision.
PEAK_FLOPS = {"B200": 2250e12, "H200": 989e12, "H100 PCIe": 756e12, "H100": 989e12, "A100": 312e12, "L40S": 362e12}


def peak_flops(hardware: Hardware) -> float | None:
    return next((peak for name, peak in PEAK_FLOPS.items() if name in hardware.name), None)


def imagined(text: str) -> tuple[int, Hardware]:
    """The count and kind of devices in `--plan_for 8xH100`."""
    match = re.fullmatch(r"(?:([1-9]\d{0,5})X)?(.*)", text.upper(), re.DOTALL)
    assert match
    if match[2] not in KNOWN:
        raise UserError(f"--plan_for {text}: unknown device.{nearest(match[2], KNOWN)}")
    return int(match[1] or 1), KNOWN[match[2]]


def checked_plan(hardware: Hardware, device: torch.device, *wishes: str | bool) -> Plan:
    """`choose_plan`, after which kernels that have never run on this architecture are tried against their twins."""
    try:
        plan = choose_plan(hardware, *wishes)  # type: ignore[arg-type]
    except ValueError as error:
        raise UserError(str(error)) from None
    if plan.triton and device.type == "cuda":
        from quintet_kernels.check import vetted

        plan = vetted(plan, hardware, device)
    return plan


def inference_device(name: str | None) -> torch.device:
    """The device of a `--device` flag. Unset, it is a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise UserError(f"--device {name}: use cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        log.note(f"--device {name}: there is no GPU, so the CPU is used.")
        return torch.device("cpu")
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"--device {name}: this machine shows {torch.cuda.device_count()} GPUs.")
        torch.cuda.set_device(device := torch.device("cuda", device.index or 0))  # Triton launches on the current one
    return device


def inference_plan(device: torch.device, precision: str = "auto") -> Plan:
    return checked_plan(Hardware.of(device), device, precision)
