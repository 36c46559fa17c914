"""Prints a model's loss and token accuracy on data files, as JSON.

The labels are made as the checkpoint's args.json says that they were in training, unless a flag says otherwise.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import Parser, build, option
from common.cli.options import device_option, precision_option
from muse_sft.data.selection import Dataset, read_dataset
from muse_sft.data.sources import sources
from muse_sft.data.tokenizer import open_encoder
from muse_sft.formats.hf_folder import ModelFolder
from muse_sft.settings import DataFlags, data_flags

RECORDED = (
    *("system", "loss_scale", "add_non_thinking_prefix", "control_tokens", "max_length", "truncation_strategy"),
    *("model_name", "model_author", "agent_template", "chat_layout"),
)


@dataclass(frozen=True)
class DeviceFlags:
    """Computing."""

    batch_size: int = option(1, "Rows at a time. The result does not depend on it.", least=1)
    device: str | None = device_option()
    precision: str = precision_option()


def measure(folder: ModelFolder, rows: Dataset, flags: DeviceFlags) -> dict[str, float]:
    """The loss and token accuracy of the model in `folder` on `rows`."""
    from common.data.feed import chunks
    from common.infer.inference import open_language_model, sum_losses
    from muse_sft.data.feed import load_rows
    from muse_sft.formats.weights import load_model

    model = open_language_model(lambda device: load_model(folder, device), flags.device, flags.precision)
    parts = chunks(range(len(rows)), flags.batch_size)
    batches = (load_rows(rows, part, row_means=True) for part in parts)
    totals = sum_losses(model, batches, len(parts))
    tokens = totals["weight"]
    return {
        "eval_loss": totals["shared_loss"] / rows.labelled_rows,
        "eval_token_acc": totals["right"] / tokens,
        "token_mean_loss": totals["loss"] / tokens,
        "rows": len(rows),
        "labelled_tokens": int(tokens),
    }


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.evaluate", __doc__, DataFlags, DeviceFlags).read(argv)
    flags = data_flags(given)
    device_flags = build(DeviceFlags, given)
    data_sources = sources(flags.dataset, "dataset")
    model = ModelFolder.open(flags.model, *flags.adapters)

    # Read the flags again, with the checkpoint's own as defaults.
    recorded = {key: value for key, value in model.recorded.items() if key in RECORDED and value is not None}
    if recorded.get("agent_template") != "hermes":  # swift records formats that we lack even where no row has tools
        recorded.pop("agent_template", None)
    for key in ("model_name", "model_author"):
        if recorded.get(key) == [None, None]:  # as swift 3 records none
            del recorded[key]
    flags = data_flags(given, recorded)
    adapters = (str(model.adapter),) if model.adapter else ()
    encoder, flags = open_encoder(replace(flags, model=str(model.path), adapters=adapters))

    with tempfile.TemporaryDirectory() as scratch:
        rows = read_dataset(data_sources, flags.cache_dir or Path(scratch), encoder, flags)
        rows.require_labels("dataset")
        for remark in rows.report():
            log.note(remark)
        print(json.dumps(measure(encoder.model, rows, device_flags)))


if __name__ == "__main__":
    run_command(main)
