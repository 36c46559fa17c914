"""Opening a trained model on a device, and summing its loss over batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor, nn

from common.cli import log
from common.cluster.hardware import inference_device, inference_plan
from common.cluster.host import keep_freed_memory
from common.data.sampler import Batch, to_device
from common.models.config import DecoderConfig
from quintet_kernels import Plan, Shapes, cached_weights

if TYPE_CHECKING:  # the decoder needs torch 2, and the rest of this file runs on 1.13 too
    from common.models.fused_decoder import FusedDecoder

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class OpenModel(Generic[M]):
    model: M
    device: torch.device
    plan: Plan


def open_for_inference(
    load: Callable[[torch.device, Plan], M], device: str | None, precision: str, shapes: Shapes
) -> OpenModel[M]:
    """Picks the device and the kernel plan for the flags --device and --precision, and has `load` make the model.

    On a GPU the kernels are first checked at the model's `shapes`.
    """
    chosen = inference_device(device)
    if chosen.type == "cpu":
        keep_freed_memory()
    plan = inference_plan(chosen, precision, shapes)
    return OpenModel(load(chosen, plan).eval(), chosen, plan)


def inference_shapes(config: DecoderConfig, classes: int | None = None) -> Shapes:
    """The shapes at which a decoder's kernels are checked. Their binaries do not depend on the batch."""
    from common.models.cost import kernel_shapes

    return kernel_shapes(config, batch_size=2, length=200, classes=classes, training=False)


def open_decoder(
    config: DecoderConfig, weights: Mapping[str, Tensor], device: str | None, precision: str
) -> FusedDecoder:
    """The fused decoder for generation and evaluation, as the flags --device and --precision ask."""
    from common.models.fused_decoder import load_decoder

    def load(chosen: torch.device, plan: Plan) -> FusedDecoder:
        return load_decoder(config, weights, chosen, plan)

    return open_for_inference(load, device, precision, inference_shapes(config)).model


@contextmanager
def frozen_weights() -> Iterator[None]:
    """Inside there are no gradients, and each weight is cast or quantised once, not once a batch."""
    with torch.no_grad(), cached_weights():
        yield


def sum_losses(model: nn.Module, batches: Iterable[Batch], count: int, label: str = "Batches") -> dict[str, float]:
    """Sums over `count` batches: `loss`, `denominator`, and the model's other sums. `label` names the progress bar."""
    device = next(model.parameters()).device
    totals: dict[str, float] = defaultdict(float)
    with frozen_weights():
        for batch in log.progress(batches, label, count):
            loss, sums = model(**to_device(batch, device))
            for name, value in {"loss": loss, "denominator": batch.denominator, **sums}.items():
                totals[name] += float(value)
    return dict(totals)
