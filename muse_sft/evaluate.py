"""Prints a model's loss and token accuracy as JSON.

The labels are made as the checkpoint's args.json says that they were in training, unless a flag says otherwise.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import Parser, build, option
from common.cli.options import device_option, precision_option
from common.models.hf_folder import ModelFolder
from common.models.model_folder import open_model, recorded_args
from muse_sft.compat.korean_run import as_hf_folder
from muse_sft.data.dataset import Dataset, read_dataset
from muse_sft.data.opening import open_encoder
from muse_sft.settings import DataFlags, data_flags

RECORDED = (
    *("system", "loss_scale", "add_non_thinking_prefix", "control_tokens", "max_length", "truncation_strategy"),
    *("model_name", "model_author", "agent_template", "chat_layout", "use_chat_template"),
)


@dataclass(frozen=True)
class DeviceFlags:
    """Computing."""

    batch_size: int = option(1, "Rows at a time. The result does not depend on it.", least=1)
    device: str | None = device_option()
    precision: str = precision_option()


def measure(folder: ModelFolder, rows: Dataset, flags: DeviceFlags) -> dict[str, float]:
    """The loss and token accuracy of the model in `folder` on `rows`."""
    from common.data.sampler import chunks
    from common.infer.inference import open_decoder, sum_losses
    from common.models.weights import decoder_config, read_weights
    from muse_sft.data.sampler import load_rows

    model = open_decoder(decoder_config(folder), read_weights(folder), flags.device, flags.precision)
    micro_batches = chunks(range(len(rows)), flags.batch_size)
    batches = (load_rows(rows, indices, sequence_means=True) for indices in micro_batches)
    totals = sum_losses(model, batches, len(micro_batches))
    tokens = totals["denominator"]
    return {
        "eval_loss": totals["mean_loss"] / rows.labelled_rows,
        "eval_token_acc": totals["correct"] / tokens,
        "token_mean_loss": totals["loss"] / tokens,
        "rows": len(rows),
        "labelled_tokens": int(tokens),
    }


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.evaluate", __doc__, DataFlags, DeviceFlags).read(argv)
    flags = data_flags(given)
    device_flags = build(DeviceFlags, given)
    model = open_model(as_hf_folder(flags.model), *flags.adapters)

    # Read the flags again, with the checkpoint's own as defaults.
    recorded = {key: value for key, value in recorded_args(model).items() if key in RECORDED and value is not None}
    if recorded.get("agent_template") != "hermes":  # swift records formats that we lack even where no row has tools
        recorded.pop("agent_template", None)
    for key in ("model_name", "model_author"):
        if recorded.get(key) == [None, None]:  # as swift 3 records none
            del recorded[key]
    if "use_chat_template" in given:  # then the rows are of another kind, and so is their default
        recorded.pop("truncation_strategy", None)
    flags = data_flags(given, recorded)
    adapters = (str(model.adapter),) if model.adapter else ()
    encoder, flags = open_encoder(replace(flags, model=str(model.path), adapters=adapters))

    with read_dataset(encoder, flags) as rows:
        rows.require_enough_kept("--dataset", model.config.get("max_position_embeddings"))
        rows.require_labels("--dataset")
        for remark in rows.report():
            log.note(remark)
        print(json.dumps(measure(encoder.model, rows, device_flags)))


if __name__ == "__main__":
    run_command(main)
