"""The banner, the original's TRAIN and CV log lines, and the trackers."""

from __future__ import annotations

import math
from collections.abc import Mapping

from common.cli.flags import defaults_of
from common.cli.options import LoraOptions, Service, Tracking, chosen_trackers
from common.train.job import Banner, Step
from common.train.loop import Trainer
from common.train.run import Run
from speech_llm.compat.config import flat
from speech_llm.data.sampler import EPOCH, BucketSampler
from speech_llm.models.lora import Adaptation
from speech_llm.settings import Flags, Settings


def banner(settings: Settings, sampler: BucketSampler, adaptation: Adaptation | None) -> Banner:
    """Of the config's values, it shows those that a flag has set."""
    tokens = sampler.per_step * sampler.mean_utterances * sampler.mean_length
    values = flat(sampler.hparams)
    from_config = {key: values[key] for key in values if key.partition(".")[2] not in settings.given}
    return Banner(
        batch=f"{sampler.per_step} x about {sampler.mean_utterances:,.1f} utterances = {tokens:,.0f} tokens a step",
        epochs=sampler.hparams.train.max_epoch,
        lines=[f"LoRA: {adaptation.lora.describe()}"] if adaptation else [],
        defaults=defaults_of(Flags, LoraOptions) | from_config,
        smaller_batch=f"--batch_pieces {2 * sampler.pieces}" if sampler.pieces < sampler.most_utterances else "",
    )


def tracking(run: Run, flags: Flags) -> Tracking:
    """TensorBoard and Comet, unless --report_to names others. --comet_disabled wins over it."""
    default = ["tensorboard"] if flags.comet_disabled else ["tensorboard", "comet"]
    trackers = chosen_trackers(flags.report_to, default)
    if "comet" in trackers and flags.comet_disabled:
        run.log.warn("--report_to names comet, but --comet_disabled turns it off.")
        trackers.remove("comet")
    comet = Service("comet", flags.comet_project, flags.comet_experiment_name)
    return Tracking.of(trackers, flags.tensorboard_dir or run.folder / "tensorboard", comet)


def utterances(step: Step) -> int:
    """The number of utterances in a step."""
    return sum(len(numbers) for _, numbers in step.indices.micro_batches)


def log_step(trainer: Trainer, step: Step, position: int, interval: int) -> None:
    """Logs the TRAIN line of the step that began at `position`, if it is due.

    As in the original, the `interval` counts one rank's batches within the epoch.
    """
    run = trainer.run
    batches_before = (position % EPOCH) // run.world.size
    batches = batches_before + math.ceil(run.split["count"] / run.world.size)
    if batches // interval == batches_before // interval and not step.last:
        return
    accuracy = step.sums["correct"] / step.sums["targets"]
    speed = utterances(step) / step.metrics["seconds"]
    run.log.info(
        f"TRAIN Batch {step.indices.epoch}/{batches} step {step.number} loss {step.loss:.6f} acc {accuracy:.6f} "
        f"lr {step.lr:.8f} grad_norm {step.grad_norm:.6f} rank 0 utterances/s {speed:,.1f}"
    )
    metrics = {"loss": step.loss, "acc": accuracy, "lr": step.lr, "grad_norm": step.grad_norm}
    trainer.log(scalars={f"TRAIN/{name}": value for name, value in metrics.items()})


def log_validation(trainer: Trainer, step: Step, results: Mapping[str, float], is_best: bool) -> None:
    loss = results["loss"]
    accuracy = results["acc"]
    mark = " (best so far)" if is_best else ""
    trainer.run.log.info(f"CV Epoch {step.indices.epoch} step {step.number} loss {loss:.6f} acc {accuracy:.6f}{mark}")
    trainer.log({"val_loss": loss, "val_acc": accuracy}, scalars={"CV/loss": loss, "CV/acc": accuracy})
