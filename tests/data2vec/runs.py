"""Small runs, in this process or as a command."""

import json
import os
import signal
import sys

import torch

from common.cli.errors import run_command
from common.resume.state import read_state, saved_states
from data2vec import train
from data2vec.compat.checkpoint import Checkpoints
from data2vec.compat.schedule import Schedule

TRAIN, FAULTY = "data2vec.train", "tests.data2vec.runs"
IMAGE, GROUP = "model.modalities.image.", "optimizer.groups.default."
SHORT = [
    "optimization.max_update=6",
    "dataset.batch_size=8",
    f"{GROUP}lr_scheduler.warmup_updates=2",
    "common.log_interval=2",
    "common.tensorboard_logdir=null",
]
SMALL = ["model.embed_dim=16", "model.depth=2", "model.average_top_k_layers=2", f"{IMAGE}prenet_depth=1"]


def pretraining(data, out, *more):
    fixed = [f"task.data={data}", f"checkpoint.save_dir={out}", "checkpoint.save_interval_updates=2"]
    return ["--config-name", "tiny", *SHORT, *SMALL, f"{IMAGE}decoder.decoder_dim=8", *fixed, *map(str, more)]


def finetuning(data, out, pretrained, *more):
    fixed = [
        f"task.data={data}",
        f"checkpoint.save_dir={out}",
        f"model.model_path={pretrained}",
        "dataset.num_workers=0",
    ]
    return ["-cn", "mae_imagenet_clean", *SHORT, *fixed, *map(str, more)]


def pretrain(*args):
    train.main(pretraining(*args))


def finetune(*args):
    train.main(finetuning(*args))


def final_state(out):
    return read_state(list(saved_states(out))[-1])


def assert_same_end(out, expected):
    ours, theirs = final_state(out), final_state(expected)
    assert (ours.step, ours.position) == (theirs.step, theirs.position)
    for part in ("weights", "exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(getattr(ours, part), getattr(theirs, part), rtol=0, atol=0)


def log_lines(out, kind):
    mark = f"[{kind}][INFO] - "
    return [
        json.loads(line.split(mark)[1]) for line in (out / "hydra_train.log").read_text().splitlines() if mark in line
    ]


def _with_signal():
    """The trainer, which sends itself signal $SIGNAL after update $AFTER, or while it saves update $SAVING."""
    number, log, save = signal.Signals[os.environ["SIGNAL"]], Schedule.after, Checkpoints._write

    def logging(self, step):
        world = self.trainer.run.world
        if str(step.number) == os.environ.get("AFTER") and world.rank == world.size - 1:
            os.kill(os.getpid(), number)
        return log(self, step)

    def saving(self, names, data):
        if str(data["optimizer_history"][-1]["num_updates"]) == os.environ.get("SAVING"):
            os.kill(os.getpid(), number)
        save(self, names, data)

    Schedule.after, Checkpoints._write = logging, saving
    return train.main(sys.argv[1:])


if __name__ == "__main__":
    run_command(_with_signal)
