"""Writes the folder to hand on: the model with its adapter merged and its whole tokenizer, and no training state.

With --gguf it adds a file for llama.cpp, and a Modelfile for Ollama.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.export.folder import FILES, GgufFlags, add_gguf, check_gguf
from common.io import files
from common.io.outputs import check_output, overwrite_option
from common.models.hf_folder import DTYPES
from common.models.model_folder import is_plain_model, open_model, recorded_args

# What `generate` and swift need of args.json to prompt as in training. The rest names the team's files and machines.
PROMPT_ARGS = (
    *("template", "system", "use_chat_template", "add_non_thinking_prefix", "loss_scale"),
    *("chat_layout", "control_tokens", "model_type"),
)


@dataclass(frozen=True)
class ExportFlags:
    """The model."""

    model: str = option(REQUIRED, "A run folder, a checkpoint, an adapter or a hub id.", aliases=["--ckpt_dir"])
    output_dir: Path = option(REQUIRED, "A new or empty folder.")
    adapters: str | None = option(
        None, "A LoRA checkpoint to put on the model. It may stand in for --model.", value="DIR"
    )
    torch_dtype: str | None = option(None, "The type of the weights. Default: the model's.", choices=DTYPES)
    overwrite: bool = overwrite_option("an earlier export")


def _is_export(folder: Path) -> bool:
    return is_plain_model(folder, also=FILES)


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.export", __doc__, ExportFlags, GgufFlags).read(argv)
    flags = build(ExportFlags, given, {"model": given.adapters} if "adapters" in given else {})
    gguf_flags = build(GgufFlags, given)
    model = open_model(flags.model, flags.adapters)
    output = flags.output_dir
    check_output(output, "--output_dir", _is_export, overwrite=flags.overwrite, inputs=[model.path, model.adapter])

    from common.models.weights import read_weights, saved_dtype, write_model

    dtype = saved_dtype(model, flags.torch_dtype)
    args = {key: value for key, value in recorded_args(model).items() if key in PROMPT_ARGS}
    with files.atomic(output.absolute(), folder=True) as folder:
        write_model(folder, model, read_weights(model, merged_dtype=dtype), dtype)
        if args:
            files.write_json(folder / "args.json", args)
        add_gguf(folder, gguf_flags)
    log.say(f"Wrote {output}, from {model.adapter or model.path}, in {dtype}.")
    check_gguf(output, gguf_flags)


if __name__ == "__main__":
    run_command(main)
