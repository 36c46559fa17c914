"""Writes an llm.pt for the original's strict loaders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from common.io.outputs import check_output, overwrite_option

if TYPE_CHECKING:
    from torch import Tensor

OTHER_FORMATS = (".safetensors", ".onnx", ".gguf", ".bin", ".pth", ".ckpt")


@dataclass(frozen=True)
class Export:
    """The checkpoint and the output."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, or a run's folder (its best).")
    output: Path = option(REQUIRED, "The .pt file to write, or a folder for llm.pt.")
    average: int = option(
        1, "Average this many of the folder's checkpoints, those of lowest validation loss.", least=1, value="COUNT"
    )
    stock: bool = option(False, "For stock CosyVoice's loader; only a model without a speaker encoder fits it.")
    overwrite: bool = overwrite_option("the exported model")

    def __post_init__(self) -> None:
        if self.output.suffix.lower() in OTHER_FORMATS and not self.output.is_dir():
            raise UserError(f"--output {self.output} must end in .pt, the only format that is written, or be a folder.")


def _sources(flags: Export) -> list[Path]:
    """The checkpoints to average."""
    from speech_llm.compat import checkpoint

    if flags.average == 1:
        return [checkpoint.choose(flags.checkpoint)]
    # An epoch's last step may have been saved under two names.
    by_step = {checkpoint.sidecar(path).get("step"): path for path in checkpoint.ranked(flags.checkpoint)}
    if len(by_step) < flags.average:
        raise UserError(f"--average {flags.average}: {flags.checkpoint} holds {len(by_step)} validated checkpoints.")
    return list(by_step.values())[: flags.average]


def _average(sources: list[Path], stock: bool) -> dict[str, Tensor]:
    """The mean of the checkpoints' tensors, computed in fp64. With `stock`, only those of stock CosyVoice."""
    import torch

    from common.io.tensors import check_shapes
    from speech_llm.compat.checkpoint import AFFINE, ENCODER, TEXT_EMBEDDING, TEXT_HEAD, read_file

    models = [read_file(path)[0] for path in sources]
    shapes = {name: tensor.shape for name, tensor in models[0].items()}
    for path, model in zip(sources, models):
        check_shapes(model, shapes, path)
        for name, tensor in model.items():
            if not tensor.isfinite().all():
                raise UserError(f"{path}: {name} is not finite. Export a checkpoint from before the run diverged.")
    if stock and any(name.startswith(ENCODER) for name in shapes):
        raise UserError(f"--stock: {sources[0]} was trained with a speaker position, which stock CosyVoice lacks.")

    tensors = {}
    for name in shapes:
        if stock and name.startswith(AFFINE):
            continue
        tensors[name] = torch.stack([model[name].double() for model in models]).mean(0).float()

    # Tie an equal head and embedding again, so that the file stores them once.
    if TEXT_HEAD in tensors and TEXT_EMBEDDING in tensors and tensors[TEXT_HEAD].equal(tensors[TEXT_EMBEDDING]):
        tensors[TEXT_HEAD] = tensors[TEXT_EMBEDDING]
    return tensors


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Export, "speech_llm.export", __doc__, argv)
    from speech_llm.compat import checkpoint
    from speech_llm.infer import loading

    sources = _sources(flags)
    output = flags.output if flags.output.suffix == ".pt" else flags.output / "llm.pt"
    check_output(output, "--output", checkpoint.is_checkpoint, overwrite=flags.overwrite, inputs=sources)

    # The file that describes the model goes along.
    setup = sources[0].with_name(loading.FILE)
    copy = output.with_name(loading.FILE)
    if setup.exists() and not (copy.is_file() and setup.read_bytes() == copy.read_bytes()):
        check_output(copy, "--output", loading.is_setup, overwrite=flags.overwrite)
    tensors = _average(sources, flags.stock)
    checkpoint.save(output, tensors)
    if setup.exists():
        files.write_text(copy, setup.read_text(encoding="utf-8"))
    log.say(f"Wrote {output}, from {', '.join(path.name for path in sources)}.")


if __name__ == "__main__":
    run_command(main)
