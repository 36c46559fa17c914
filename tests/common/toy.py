"""The smallest whole trainer: a decoder on made-up rows of unequal length, with faults that tests can switch on."""

import math
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from common.cli.errors import run_command
from common.cli.flags import REQUIRED, Parser, as_data, build, defaults_of, option
from common.cli.options import RunOptions
from common.data.sampler import StepIndices, chunks, pack, permutation
from common.io.files import atomic
from common.io.tensors import load_pt
from common.models.config import DecoderConfig
from common.models.cost import language_model
from common.resume.checkpoints import CheckpointFolder
from common.resume.search import Resume
from common.resume.state import State, saved_states
from common.train.job import Banner, Job, halved_batch
from common.train.optim import AdamW, matrices_only
from common.train.run import launched, open_run
from common.train.schedules import warmup_cosine
from common.train.setup import build_trainer


@dataclass(frozen=True)
class Settings:
    """The toy's flags."""

    out: Path = option(REQUIRED, "The output folder.")
    resume: Path | None = option(None, "A checkpoint to start from.")
    steps: int = option(6, "Steps.")
    batch: int = option(1, "Rows in a micro-batch.")
    accumulation: int = option(6, "Micro-batches a rank.")
    samples: int = option(20, "Rows in the data.")
    width: int = option(32, "The model's width.")
    lr: float = option(0.01, "The peak rate.")
    dropout: float = option(0.0, "Dropout.")
    workers: int = option(0, "Loader processes.")
    save_every: int = option(2, "Steps between checkpoints.")
    nan_at: tuple[int, ...] = option((), "Steps at which the last rank's loss is NaN.")
    spike_at: tuple[int, ...] = option((), "Steps at which the last rank's loss is a thousand times too large.")
    signal_at: tuple[int, ...] = option((), "A step, and the signal that the last rank gets during it.")
    full_disk_at: int = option(0, "The step whose checkpoint cannot be written.")
    killed_at: int = option(0, "The step at whose checkpoint the process is killed.")
    break_at: int = option(0, "The step after which the loop is left.")
    nan_weight_at: int = option(0, "The step whose update leaves a NaN in the weights.")


class Counting:
    """Each row counts upwards from its own number. An epoch's last step is short."""

    def __init__(self, samples, batch, micro_batches):
        self.samples, self.batch, self.step = samples, batch, batch * micro_batches

    def indices(self, position):
        epoch, start = divmod(position, self.samples)
        rows = permutation(self.samples, epoch)[start : start + self.step].tolist()
        return StepIndices(chunks(rows, self.batch), position + len(rows), epoch, start + len(rows) == self.samples)

    def load(self, part):
        rows = [torch.arange(row, row + 4 + row % 7) % 31 for row in part]
        return pack([row[:-1] for row in rows], [row[1:] for row in rows])


def wait_for_the_last_save(step, settings):
    """Saves run in the background, so on a busy machine a kill could overtake the one of two steps ago."""
    due = (step - 1) // settings.save_every * settings.save_every
    while max(saved_states(settings.out).values(), default=0) < due:
        time.sleep(0.01)


def add_faults(trainer, settings):
    def after_forward(module, inputs, output):
        step = trainer.progress.step + 1
        if module.training and settings.signal_at[:1] == (step,):
            if settings.signal_at[1] == signal.SIGKILL:
                wait_for_the_last_save(step, settings)
            os.kill(os.getpid(), signal.Signals(settings.signal_at[1]))
        if module.training and step in settings.spike_at:
            return output[0] * 1000, output[1]
        return (output[0] * math.nan, output[1]) if module.training and step in settings.nan_at else output

    if trainer.run.world.rank == trainer.run.world.size - 1:
        trainer.model.register_forward_hook(after_forward)


def main():
    flags = Parser("tests.common.toy", __doc__, Settings, RunOptions).read()
    s, options = build(Settings, flags), build(RunOptions, flags)
    config = DecoderConfig(31, s.width, 2, 2, 1, 16, 48, attention_dropout=s.dropout, ffn_dropout=s.dropout)

    def read(path):
        return State(**load_pt(path))

    def write(state):
        if state.step == s.killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with atomic(s.out / f"{state.step}.pt") as path:
            torch.save(vars(state), path)
            if state.step == s.full_disk_at:
                Path("/dev/full").write_text("x")

    resume = Resume(CheckpointFolder(s.out, r"(\d+)\.pt", flag="--resume {}"), read, s.resume)
    with launched(options) as launch, open_run(launch, s.out, resume) as run:
        sampler = Counting(s.samples, s.batch, run.micro_batches(s.batch, s.accumulation))
        job = Job(
            model=language_model(config, s.batch, 10, shapes=None, cuda_graphs=True),
            sampler=sampler,
            optimizer=AdamW(lambda step: s.lr * warmup_cosine(step + 1, 2, 100), matrices_only(0.1)),
            steps=s.steps,
            seed=1,
            identity={"width": s.width, "samples": s.samples},
            settings=as_data(s),
            banner=Banner(
                batch=f"{sampler.step} rows",
                epochs=s.steps / math.ceil(s.samples / sampler.step),
                defaults=defaults_of(Settings),
                smaller_batch=halved_batch("--batch {} --accumulation {}", s.batch, s.accumulation),
            ),
            read_checkpoint=read,
            loader_workers=s.workers,
        )
        trainer = build_trainer(run, job)
        add_faults(trainer, s)
        for step in trainer:
            run.log.info(f"step {step.number} rows {sum(step.indices.micro_batches, [])}")
            if step.number == s.nan_weight_at:
                trainer.model.norm.weight.data[0] = math.nan
            if step.every(s.save_every):
                sums = trainer.evaluate(chunks(range(5), s.batch), sampler.load)
                trainer.log({"val_loss": sums["loss"] / sums["denominator"]})
                trainer.save(write)
            if step.number == s.break_at:
                break


if __name__ == "__main__":
    run_command(main)
