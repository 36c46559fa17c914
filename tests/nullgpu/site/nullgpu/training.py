"""The hooks in the training loop: a line for each step, sums that can be divided by, and a pretended resume."""

import multiprocessing
import os
import sys

from nullgpu import counts


def patch_loop(loop):
    plain_step = loop.Trainer.train_step
    plain_evaluate = loop.Trainer.evaluate
    plain_save = loop.Saver._save
    done = 0

    def step(self, *args, **kwargs):
        nonlocal done
        if self.run.group.device.type != "cuda":
            return plain_step(self, *args, **kwargs)
        if not done:
            counts.report("start", **counts.since(counts.Mark()))
        with counts.measure() as used:
            result = plain_step(self, *args, **kwargs)
        done += 1
        counts.report("step", step=done, items=result.items, kernels=str(self.engine.plan), **used)
        if done == counts.setting("STEPS"):
            leave()
        return result

    def evaluate(self, *args, **kwargs):
        return {name: total or 1.0 for name, total in plain_evaluate(self, *args, **kwargs).items()}

    def save(self):
        """With NULLGPU_SAVE=0 nothing is saved, not even a checkpoint that a trainer writes before its first step."""
        if counts.setting("SAVE", 1):
            plain_save(self)
        else:
            self._checkpoints.clear()

    loop.Saver._save = save
    loop.Trainer.train_step = step
    loop.Trainer.evaluate = evaluate


def leave():
    """Ends the process before the trainer's last save, which would fill host memory and the disk with zeros."""
    counts.report_exit()
    for loader in multiprocessing.active_children():
        loader.kill()
    sys.stdout.flush()
    os._exit(0)


def patch_engine(engine):
    import torch

    plain_totals = engine.Engine.all_reduce
    plain_restore = engine.Engine.load_optimizer_state

    def totals(self, sums):
        """The trainers divide by sums that they read from the device. A gradient norm of 2 makes them clip."""
        values, norm = plain_totals(self, sums)
        if self.group.device.type != "cuda":
            return values, norm
        return {name: value or 1.0 for name, value in values.items()}, 2.0

    def load_optimizer_state(self, state):
        """With NULLGPU_RESUMED=1, Adam's moments exist before the first step, without their gigabytes on disk."""
        if counts.setting("RESUMED"):
            for name, param in self.optimizer.updated.items():
                self.optimizer.restore(name, torch.zeros_like(param), torch.zeros_like(param), 1)
        plain_restore(self, state)

    engine.Engine.all_reduce = totals
    engine.Engine.load_optimizer_state = load_optimizer_state


def patch_memory(memory):
    """The pretended machine has a disk to match its GPUs."""
    memory._disk_shortage = lambda *_: ""


def patch_inference(inference):
    plain = inference.sum_losses

    def sum_losses(*args, **kwargs):
        return {name: total or 1.0 for name, total in plain(*args, **kwargs).items()}

    inference.sum_losses = sum_losses
