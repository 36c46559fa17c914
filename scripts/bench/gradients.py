"""The error of FP8 weight gradients on a decoder's real operands, for our kernel and for `scaled_mm`.

Random operands hide an accumulator that cuts its sums toward zero, because their errors cancel. So a few layers of the
2.39B model train on real tokens, on the reference ops, and each weight's gradient is computed in three ways:

exact      dy.T @ x in fp32, from operands that were never rounded to FP8
reference  the same sum in fp32, from the FP8 operands. Its distance from `exact` is FP8's own rounding
kernels    the FP8 operands on the tensor cores. Their distance from `reference` is the accumulator's error
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import quintet_kernels as qk
from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.data.sampler import steps_from, to_device
from common.data.token_file import open_tokens
from common.io.files import write_json, write_text
from common.models.fused_decoder import FusedDecoder
from korean_llm.compat.names import decoder_config
from korean_llm.data.windows import Windows
from korean_llm.settings import read_settings
from quintet_kernels.choices import REFERENCE, SCALED_MM, TRITON, WEIGHT_GRAD, Kernel
from quintet_kernels.matmul import Plain, matmuls
from quintet_kernels.operand import Operand
from scripts.bench.kernels import kernel_device
from scripts.bench.report import markdown
from scripts.bench.worker import machine

KERNELS = (TRITON, SCALED_MM)
Operands = dict[str, tuple[Tensor, Tensor]]  # dy [N, out] and x [N, in], by the name of the weight


@dataclass(frozen=True)
class Settings:
    """Flags."""

    train_data: Path = option(REQUIRED, "A token file.")
    config: str = option("3b_pretrain", "The preset or YAML file that gives the layers' shape and the peak rate.")
    layers: int = option(4, "How many layers are built.", least=1)
    batch_size: int = option(4, "Windows in a step. A weight's gradient sums over all their tokens.", least=1)
    steps: int = option(60, "The gradients are measured at initialisation, and after this many steps.", least=1)
    output: Path = option(Path("bench_out"), "The folder for gradients.json and gradients.md.")


def backward_with_operands(model: nn.Module, loss: Tensor) -> Operands:
    """Runs the backward pass, and returns what it multiplied for each linear layer's gradient."""
    names = {param: name.removesuffix(".weight") for name, param in model.named_parameters()}
    operands = {}
    weight_grads = Plain.weight_grads

    def recording(self: Plain, dy: Operand, x: Operand, weight: Tensor, bias: Tensor | None) -> Any:
        operands[names[weight]] = (dy.data.clone(), x.data.clone())  # type: ignore[index]
        return weight_grads(self, dy, x, weight, bias)

    with mock.patch.object(Plain, "weight_grads", recording):
        loss.backward()
    return dict(reversed(operands.items()))


def real_operands(s: Settings, device: torch.device) -> Iterator[tuple[int, Operands]]:
    """The steps done and the operands, at initialisation and at the end of a warm-up of `s.steps`."""
    preset = read_settings([f"--train_data={s.train_data}", f"--config={s.config}"])
    config = replace(decoder_config(preset.model, False), layers=s.layers)
    torch.manual_seed(0)
    with device:
        model = FusedDecoder(config, qk.choose_plan(qk.Hardware.of(device), kernels="torch")).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    data = Windows(open_tokens(s.train_data), preset.model.max_seq_len, s.batch_size)
    for done, draw in zip(range(s.steps + 1), steps_from(data, 0)):
        batch = data.load(draw.micro_batches[0])
        total_loss, _ = model(**to_device(batch, device))
        loss = total_loss / batch.denominator
        if done in (0, s.steps):
            yield done, backward_with_operands(model, loss)
        else:
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = preset.train.lr * (done + 1) / s.steps
        optimizer.step()
        optimizer.zero_grad()


def fp8_plans(hardware: qk.Hardware) -> dict[str, qk.Plan]:
    """The plan of each FP8 recipe that the device has."""
    plans = [qk.choose_plan(hardware, "fp8", "triton", mx=mx) for mx in (False, True)]
    return {"MXFP8" if plan.fp8 == "mx" else "FP8": plan for plan in plans if plan.fp8}


def weight_gradient(plan: qk.Plan, kernel: Kernel, dy: Operand, x: Operand, shape: Sequence[int]) -> Tensor:
    """The gradient as a training step makes it: `kernel` adds it into the weight's `.grad`."""
    weight = nn.Parameter(torch.empty(shape, device=dy.data.device))
    grad = weight.grad = torch.zeros_like(weight)
    with qk.accumulate_in_place():
        matmuls(replace(plan, choices={WEIGHT_GRAD: kernel})).weight_grads(dy, x, weight, None)
    return grad


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """A NaN counts as infinite, so that it is the largest error and over any limit."""
    error = float((found - wanted).norm() / wanted.norm())
    return math.inf if math.isnan(error) else error


def errors(plan: qk.Plan, dy: Tensor, x: Tensor) -> dict[str, Any]:
    """FP8's own rounding, and for each kernel the error of its accumulator and its whole error against fp32."""
    exact = dy.float().T @ x.float()
    dy_fp8 = plan.ops.quantize(dy, plan.forms.grad)
    x_fp8 = plan.ops.quantize(x, plan.forms.again)
    summed_in_fp32 = weight_gradient(plan, REFERENCE, dy_fp8, x_fp8, exact.shape)
    found = {str(kernel): weight_gradient(plan, kernel, dy_fp8, x_fp8, exact.shape) for kernel in KERNELS}
    return {
        "rounding": relative_error(summed_in_fp32, exact),
        "accumulator": {name: relative_error(grad, summed_in_fp32) for name, grad in found.items()},
        "whole": {name: relative_error(grad, exact) for name, grad in found.items()},
    }


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """For each kind of matrix, the largest error of any layer."""
    groups: dict[tuple[str, str, str], list[list[float]]] = {}
    for row in rows:
        key = (row["recipe"], str(row["steps"]), row["weight"].rpartition(".")[2])
        groups.setdefault(key, []).append([row["rounding"], *row["accumulator"].values(), *row["whole"].values()])
    header = ["Recipe", "After steps", "Matrix", "FP8's rounding"]
    header += [f"{kind}, {kernel}" for kind in ("Accumulator", "Against fp32") for kernel in KERNELS]
    lines = [[*key, *(f"{max(column):.1e}" for column in zip(*layers))] for key, layers in groups.items()]
    return markdown(header, lines)


def main(argv: Sequence[str] | None = None) -> None:
    s = parse(Settings, "scripts.bench.gradients", __doc__, argv)
    device = kernel_device()
    hardware = qk.Hardware.of(device)
    plans = fp8_plans(hardware)
    if not plans:
        raise UserError(f"{hardware.name} has no FP8.")
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on
    rows = []
    for done, operands in real_operands(s, device):
        for recipe, plan in plans.items():
            for name, (dy, x) in operands.items():
                rows.append({"recipe": recipe, "steps": done, "weight": name, "tokens": len(x), **errors(plan, dy, x)})
    described = f"The relative error of sums over {rows[0]['tokens']:,} tokens, in the worst of {s.layers} layers."
    text = f"### Weight gradients\n\n{described} {machine(device)}\n\n{table(rows)}"
    write_json(s.output / "gradients.json", {"machine": machine(device), "errors": rows})
    write_text(s.output / "gradients.md", text)
    log.say(text)


if __name__ == "__main__":
    run_command(main)
