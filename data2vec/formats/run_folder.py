"""Where a job writes. Folders carry no date, so that the same command finds its run again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from data2vec.formats.config import Config
from data2vec.settings import FINETUNING, Output


@dataclass(frozen=True)
class Outputs:
    folder: Path  # logs, metrics.jsonl and resume/
    checkpoints: Path
    sweep: str = ""  # what tells this job from the others of its sweep

    @staticmethod
    def of(config: Config, multirun: bool = False, number: int = 0, sweep: str = "") -> Outputs:
        output, own = config[Output], str(number) if sweep else ""
        top = (output.sweep_dir or output.run_dir) if multirun else output.run_dir
        if top and not output.save_dir.is_absolute():
            folder = top / (str(number) if multirun and output.sweep_dir else own)
            return Outputs(folder, folder / output.save_dir, sweep)
        apart = config.kind == FINETUNING and "checkpoint.save_dir" not in config.given
        folder = output.save_dir / ("finetune" * apart) / own
        return Outputs(folder, folder, sweep)

    def restore_file(self, output: Output) -> Path | None:
        """`checkpoint.restore_file`, unless it is the run's own last checkpoint, from which it goes on anyway."""
        last = Output().restore
        own = {(folder / last).resolve() for folder in (self.checkpoints, output.save_dir)}
        return None if output.restore == last or output.restore.resolve() in own else output.restore
