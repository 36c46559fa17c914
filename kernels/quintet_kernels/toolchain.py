"""What the installed torch, Triton and C compiler allow."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shutil

import torch


def triton_problem() -> str:
    """Why our kernels cannot be built here, or "" if they can. Whether they are right is for the start-up check."""
    if importlib.util.find_spec("triton") is None:
        return f"torch {torch.__version__} is installed without triton"
    try:
        importlib.import_module("quintet_kernels.gpu")
    except (ImportError, AttributeError) as error:
        return f"the installed triton is older than 3.5, or broken ({error})"
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return f"Triton needs a C compiler, but CC is {named!r}, which is no program. Correct or unset it"
    if named is None and not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and none is on the PATH. Install gcc and Python's headers, or set CC"
    return ""


def has_fp32_addmm() -> bool:
    """Whether `torch.addmm` takes `out_dtype`."""
    return "dtype_out" in torch.ops.aten.addmm.overloads()


def interpreting() -> bool:
    """Whether Triton's interpreter runs the kernels, on the CPU."""
    return importlib.util.find_spec("triton") is not None and importlib.import_module("triton").knobs.runtime.interpret
