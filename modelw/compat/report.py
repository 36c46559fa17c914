"""The banner, the log lines, and the trackers with MODEL-W's names for the metrics."""

from __future__ import annotations

from common.cli.flags import defaults_of
from common.cli.options import Service, Tracking, chosen_trackers
from common.train.job import Banner, Step, halved_batch
from common.train.loop import Trainer
from common.train.run import Run
from modelw.data.sampler import WindowSampler
from modelw.settings import GROUPS, Settings, Train


def banner(settings: Settings, sampler: WindowSampler) -> Banner:
    train = settings.train
    windows = sampler.micro_batches * train.batch_size
    split = f"{sampler.micro_batches} x {train.batch_size}"
    flags = "--batch_size {} --gradient_accumulation_steps {}"
    return Banner(
        batch=f"{windows} windows of up to {settings.data.max_seq_len} tokens ({split})",
        epochs=sampler.epochs(train.max_steps * windows),
        defaults=defaults_of(*GROUPS),
        smaller_batch=halved_batch(flags, train.batch_size, train.gradient_accumulation_steps),
    )


def tracking(run: Run, train: Train) -> Tracking:
    trackers = chosen_trackers(train.report_to, default=["wandb"] if train.wandb_project else [])
    if "wandb" in trackers and not train.wandb_project:
        run.log.warn("--report_to names wandb, but an empty --wandb_project turns it off.")
        trackers.remove("wandb")
    wandb = Service("wandb", train.wandb_project, train.wandb_run_name)
    return Tracking.of(trackers, run.folder / "tensorboard", wandb)


def log_step(trainer: Trainer, step: Step) -> None:
    samples = sum(map(len, step.indices.micro_batches))
    samples_per_s = samples / step.metrics["seconds"]
    trainer.log(scalars={"train/loss": step.loss, "train/lr": step.lr, "train/samples_per_sec": samples_per_s})
    trainer.run.log.info(
        f"Step {step.number}/{trainer.job.steps}: train/loss {step.loss:.4f}, train/lr {step.lr:.2e}, "
        f"{samples_per_s:.1f} samples/s, {step.metrics['tokens_per_s']:,.0f} tokens/s"
    )


def log_validation(trainer: Trainer, loss: float, accuracy: float, is_best: bool) -> None:
    trainer.log({"val_loss": loss, "val_accuracy": accuracy}, scalars={"val/loss": loss})
    ending = ", a new best" if is_best else ""
    trainer.run.log.info(f"Step {trainer.progress.step}: val/loss {loss:.4f}{ending}")
