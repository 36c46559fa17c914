"""Prints a model's loss and token accuracy on data files, as JSON.

The labels are made as the checkpoint's args.json says that they were in training, unless a flag says otherwise.
"""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common import log
from common.config import Parser, build, option
from common.errors import run_command
from common.options import PRECISIONS
from muse_sft.dataset import Dataset, read_dataset
from muse_sft.encoder import open_encoder
from muse_sft.flags import DataFlags
from muse_sft.folder import ModelFolder
from muse_sft.records import sources

RECORDED = ("system", "loss_scale", "add_non_thinking_prefix", "control_tokens", "max_length", "truncation_strategy")


@dataclass(frozen=True)
class DeviceFlags:
    """Computing."""

    batch_size: int = option(1, "Rows at a time. The result does not depend on it.", least=1)
    device: str | None = option(None, "cpu, cuda or cuda:N. Unset: a GPU if there is one.")
    precision: str = option("auto", "auto is 16 bits on a GPU and fp32 on a CPU.", choices=PRECISIONS)


def measure(folder: ModelFolder, rows: Dataset, flags: DeviceFlags) -> dict[str, float]:
    import torch

    from common.feed import chunks, to_device
    from common.hardware import inference_device, inference_plan
    from muse_sft.batches import load_rows
    from muse_sft.weights import load_model
    from quintet_kernels import cached_weights

    model = load_model(folder, device := inference_device(flags.device))
    model.plan, parts = inference_plan(device, flags.precision), chunks(range(len(rows)), flags.batch_size)
    totals: dict[str, float] = defaultdict(float)
    with torch.no_grad(), cached_weights():
        for part in log.progress(parts, "Batches", len(parts)):
            loss, sums = model(**to_device(batch := load_rows(rows, part, row_means=True), device))
            for key, value in {"loss": loss, "tokens": batch.weight, **sums}.items():
                totals[key] += float(value)
    return {
        "eval_loss": totals["shared_loss"] / rows.labelled_rows,
        "eval_token_acc": totals["right"] / totals["tokens"],
        "token_mean_loss": totals["loss"] / totals["tokens"],
        "rows": len(rows),
        "labelled_tokens": int(totals["tokens"]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.evaluate", __doc__, DataFlags, DeviceFlags).read(argv)
    flags, computing = build(DataFlags, given), build(DeviceFlags, given)
    named, model = sources(flags.dataset, "dataset"), ModelFolder.open(flags.model)
    recorded = {key: value for key, value in model.recorded.items() if key in RECORDED and value is not None}
    encoder, flags = open_encoder(replace(build(DataFlags, given, recorded), model=str(model.path)))
    with tempfile.TemporaryDirectory() as scratch:
        rows = read_dataset(named, flags.cache_dir or Path(scratch), encoder, flags)
        rows.require_labels("dataset")
        for remark in rows.report():
            log.note(remark)
        print(json.dumps(measure(encoder.model, rows, computing)))


if __name__ == "__main__":
    run_command(main)
