"""How the speech model is trained: from a text and a voice, Qwen2's decoder learns to predict the next speech token.

The model is `speech_llm/models/model.py`, and the step is `common/train/loop.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from common.train import schedules
from common.train.job import Job, Step
from common.train.loop import Trainer
from common.train.optim import AdamW, LrSchedule
from common.train.run import launched, open_run
from common.train.setup import build_trainer
from common.train.validation import BestScore
from speech_llm.compat import report, resume
from speech_llm.compat.config import Hyperparameters
from speech_llm.data.opening import open_data
from speech_llm.data.sampler import BucketSampler, load_micro_batch, validation_batches
from speech_llm.data.selection import Utterances
from speech_llm.infer.listening import SampleWriter
from speech_llm.infer.loading import Setup
from speech_llm.models.fused import speech_model
from speech_llm.settings import Settings


def lr_schedule(hparams: Hyperparameters) -> LrSchedule:
    """The fork warms up linearly and then stays. Stock CosyVoice is constant, or decays by the inverse square root."""
    train = hparams.train

    def lr(step: int) -> float:
        if hparams.fork:
            return train.lr * schedules.warmup_constant(step, train.warmup_steps, start=1e-4)
        if train.scheduler == "constantlr":
            return train.lr
        return train.lr * schedules.warmup_inverse_sqrt(step, train.warmup_steps)

    return lr


def adamw(hparams: Hyperparameters) -> AdamW:
    """AdamW or Adam with torch's defaults. All parameters decay, also the norms and the biases."""
    train = hparams.train
    is_adamw = train.optim == "adamw"
    default_decay = 0.01 if is_adamw else 0.0
    weight_decay = default_decay if train.weight_decay is None else train.weight_decay
    return AdamW(
        lr_schedule=lr_schedule(hparams),
        weight_decay=lambda name, param: weight_decay,
        betas=train.betas,  # by default (0.9, 0.999)
        eps=train.eps,
        max_grad_norm=train.grad_clip,
        decoupled=is_adamw,
    )


def validate(trainer: Trainer, step: Step, validation: Utterances, sampler: BucketSampler) -> dict[str, float]:
    """Logs and returns the loss and the accuracy, with each clip's centre crop and the unistream layout."""
    hparams = sampler.hparams
    micro_batches = validation_batches(validation, hparams, sampler.pieces)
    sums = trainer.evaluate(micro_batches, functools.partial(load_micro_batch, validation, hparams))
    results = {"loss": sums["loss"] / sums["denominator"], "acc": sums["correct"] / sums["targets"]}
    is_best = BestScore(trainer.extra_state).update(results["loss"])
    report.log_validation(trainer, step, results, is_best)
    return results


def train(settings: Settings) -> Iterator[Step]:
    """Trains, and yields each step once it has been logged, validated and saved."""
    flags = settings.flags
    setup = Setup.of(settings.config)  # the hyperparameters, Qwen's sizes and the tokenizer
    with launched(settings.options) as launch, open_run(launch, flags.model_dir, resume.how(flags, setup)) as run:
        setup = resume.inherit(run, settings, setup)
        hparams = setup.hparams

        # The data: utterances of similar length share a batch, and half of them interleave text and speech.
        training, validation = open_data(run, settings, setup)
        setup = replace(setup, codec_checksum=training.codec_checksum(flags.train_data, setup.codec_checksum))
        batches_per_step = run.micro_batches(1, hparams.train.accum_grad)
        sampler = BucketSampler(training, hparams, batches_per_step, flags.batch_pieces)
        steps = run.resumed.step + sampler.steps_left(run.resumed.position or 0)

        # The model starts from --pretrained_model, from Qwen's weights, or at random. LoRA freezes what it is given.
        model = replace(
            speech_model(setup.qwen, sampler), pretrained=lambda: resume.first_weights(run, settings, setup)
        )
        adaptation = resume.adaptation(run, settings, setup)
        if adaptation:
            model = adaptation.applied_to(model, sampler.most_tokens)

        job = Job(
            model=model,
            sampler=sampler,
            optimizer=adamw(hparams),
            steps=steps,
            seed=hparams.train.seed,
            identity=resume.identity(run, setup, training, adaptation),
            settings=settings.in_force(hparams),
            banner=report.banner(settings, sampler, adaptation),
            read_checkpoint=resume.checkpoint_reader(run, setup),
            tracking=report.tracking(run, flags),
            loader_workers=flags.num_workers,
            kept_checkpoints=settings.kept_checkpoints(steps),
        )
        samples = SampleWriter(run, setup, validation, flags.audio_samples, adaptation)
        trainer = build_trainer(run, job)
        checkpoints = resume.CheckpointWriter(trainer, flags, setup, adaptation)
        checkpoints.begin(validation)

        position = trainer.progress.position
        for step in trainer:
            report.log_step(trainer, step, position, hparams.train.log_interval)
            position = step.indices.position

            # Each checkpoint is validated: one at the end of an epoch, and one every save_per_step steps.
            epoch = step.indices.epoch
            names = []
            if hparams.train.save_per_step > 0 and step.number % hparams.train.save_per_step == 0:
                names.append(f"epoch_{epoch}_step_{step.number}")
            if step.indices.ends_epoch:
                names.append(f"epoch_{epoch}_whole")
            if names:
                results = validate(trainer, step, validation, sampler)
                samples.write(trainer, results["loss"])
                for name in names:
                    checkpoints.save(name, epoch, results)
            yield step
