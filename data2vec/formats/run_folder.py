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
        """The folders of a job. In a sweep, `number` is its index and `sweep` its label."""
        output = config[Output]
        job_folder = str(number) if sweep else ""

        # With a folder of Hydra's, a relative save_dir lies inside it.
        if not output.save_dir.is_absolute():
            if multirun and output.sweep_dir:
                folder = output.sweep_dir / str(number)
                return Outputs(folder, folder / output.save_dir, sweep)
            if output.run_dir:
                folder = output.run_dir / job_folder
                return Outputs(folder, folder / output.save_dir, sweep)

        folder = output.save_dir
        if config.kind == FINETUNING and "checkpoint.save_dir" not in config.given:
            folder = folder / "finetune"  # the default folder may hold the pretraining run
        folder = folder / job_folder
        return Outputs(folder, folder, sweep)

    def restore_file(self, output: Output) -> Path | None:
        """`checkpoint.restore_file`, unless it is the run's own last checkpoint, from which it goes on anyway."""
        default = Output().restore
        own_files = {(folder / default).resolve() for folder in (self.checkpoints, output.save_dir)}
        if output.restore == default or output.restore.resolve() in own_files:
            return None
        return output.restore
