"""Writes an llm.pt of tensors alone, which the original's strict loaders take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files


@dataclass(frozen=True)
class Export:
    """What to export."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, or a run's folder (its best).")
    output: Path = option(REQUIRED, "The .pt file to write, or a folder for llm.pt.")
    average: int = option(1, "Average this many of the folder's checkpoints, those of lowest validation loss.", least=1)
    stock: bool = option(False, "For stock CosyVoice's loader; only a model without a speaker encoder fits it.")
    overwrite: bool = option(False, "Replace an existing file.")


def _sources(flags: Export) -> list[Path]:
    from speech_llm.formats import checkpoint as checkpoints

    if flags.average == 1:
        return [checkpoints.choose(flags.checkpoint)]
    # An epoch's last step may have been saved under two names.
    distinct = {checkpoints.sidecar(path).get("step"): path for path in checkpoints.ranked(flags.checkpoint)}
    if len(distinct) < flags.average:
        raise UserError(f"--average {flags.average}: {flags.checkpoint} holds {len(distinct)} validated checkpoints.")
    return list(distinct.values())[: flags.average]


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Export, "speech_llm.export", __doc__, argv)
    import torch

    from common.io.tensors import check_shapes
    from speech_llm.formats import checkpoint as checkpoints
    from speech_llm.formats import names as weights
    from speech_llm.infer import loading

    sources, output = _sources(flags), flags.output if flags.output.suffix == ".pt" else flags.output / "llm.pt"
    if output.exists() and not flags.overwrite:
        raise UserError(f"{output} exists. Pass --overwrite, or choose another --output.")
    models = [weights.read_file(path)[0] for path in sources]
    for path, model in zip(sources, models):
        check_shapes(model, {name: x.shape for name, x in models[0].items()}, path)
    if flags.stock and any(name.startswith(weights.ENCODER) for name in models[0]):
        raise UserError(f"--stock: {sources[0]} was trained with a speaker position, which stock CosyVoice lacks.")
    names = [name for name in models[0] if not (flags.stock and name.startswith(weights.AFFINE))]
    tensors = {name: torch.stack([model[name].double() for model in models]).mean(0).float() for name in names}
    if {weights.TEXT_HEAD, weights.TEXT_EMBEDDING} <= tensors.keys():
        tied = tensors[weights.TEXT_HEAD].equal(tensors[weights.TEXT_EMBEDDING])
        tensors[weights.TEXT_HEAD] = tensors[weights.TEXT_EMBEDDING if tied else weights.TEXT_HEAD]  # stored once
    setup, copy = sources[0].with_name(loading.FILE), output.with_name(loading.FILE)
    if setup.exists() and copy.exists() and setup.read_bytes() != copy.read_bytes() and not flags.overwrite:
        raise UserError(f"{copy} describes another run. Pass --overwrite, or choose another folder.")
    checkpoints.save(output, tensors)
    if setup.exists():
        files.write_text(copy, setup.read_text(encoding="utf-8"))
    log.say(f"Wrote {output}, from {', '.join(path.name for path in sources)}.")


if __name__ == "__main__":
    run_command(main)
