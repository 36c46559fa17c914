"""Merges a LoRA adapter into its base, as a plain model."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.io.outputs import check_output, next_free, overwrite_option
from common.models.hf_folder import DTYPES
from common.models.model_folder import is_plain_model, open_model


@dataclass(frozen=True)
class MergeFlags:
    """Flags."""

    adapters: str = option(REQUIRED, "A LoRA checkpoint, a run folder or a hub id.", value="DIR")
    model: str | None = option(None, "Its base. Default: the one that the adapter names.")
    output_dir: Path | None = option(None, "The new folder. Default: the checkpoint's, with -merged after its name.")
    overwrite: bool = overwrite_option("the model in that folder")
    torch_dtype: str | None = option(None, "The type of the weights. Default: the base's.", choices=DTYPES)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(MergeFlags, "muse_sft.merge", __doc__, argv)
    model = open_model(flags.model or flags.adapters, flags.adapters)
    assert model.adapter
    adapter = model.adapter.absolute()
    output = flags.output_dir or adapter.with_name(f"{adapter.name}-merged")
    if not flags.output_dir and not flags.overwrite:
        output = next_free(output)
    check_output(output, "--output_dir", is_plain_model, overwrite=flags.overwrite, inputs=[model.path, adapter])

    from common.models.weights import read_weights, saved_dtype, write_model

    dtype = saved_dtype(model, flags.torch_dtype)
    with files.atomic(output.absolute(), folder=True) as temporary:
        write_model(temporary, model, read_weights(model, merged_dtype=dtype), dtype)
        if (adapter / "args.json").exists():  # it says in which template the model was trained
            shutil.copyfile(adapter / "args.json", temporary / "args.json")
    log.say(f"Wrote {output}: {model.path} with {adapter}, in {dtype}.")


if __name__ == "__main__":
    run_command(main)
