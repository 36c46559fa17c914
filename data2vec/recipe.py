"""How data2vec 2.0 is pretrained: a student ViT sees a few patches, and predicts the features of the rest.

The targets come from a teacher that sees the whole image, and whose weights are a moving average of the student's.
The ViT is `models/reference.py`, the targets and the loss are `models/pretrainer.py`, and the step is
`common/train/loop.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import Diverged
from common.train.job import Job, ModelSpec, Step
from common.train.loop import Trainer
from common.train.optim import AdamW, LrSchedule
from common.train.run import Launch
from common.train.schedules import warmup_cosine
from common.train.setup import build_trainer
from common.train.sharding import local
from data2vec.compat import resume
from data2vec.compat.checkpoint import Checkpoints
from data2vec.compat.config import Config, Outputs, values_of
from data2vec.compat.report import Report, banner, tracking, weight_norms
from data2vec.compat.schedule import Schedule, first_loss_scale, is_multiple, run_length
from data2vec.data import opening
from data2vec.data.sampler import Batches
from data2vec.infer.validation import knn_probe, validate
from data2vec.models.encoder import blocks_of
from data2vec.models.pretrainer import Pretrainer, pretraining_activations, pretraining_flops, pretraining_shapes
from data2vec.settings import (
    Data,
    Decoding,
    Dropouts,
    Masking,
    Network,
    Objective,
    Optimization,
    Output,
    Unlabelled,
)
from quintet_kernels import old_torch

COLLAPSE_AFTER = 5000  # updates


def lr_schedule(settings: Optimization, total_steps: int, scale: float = 1.0) -> LrSchedule:
    """A linear warm-up and a cosine decay, between min_lr and `scale` times the peak lr."""
    lr_range = settings.lr * scale - settings.min_lr
    return lambda step: settings.min_lr + lr_range * warmup_cosine(step, settings.warmup, total_steps)


def adamw(settings: Optimization, total_steps: int) -> AdamW:
    def weight_decay(name: str, param: Tensor) -> float:
        """Norms and biases do not decay, unless optimizer.decay_1d asks for fairseq's way."""
        return settings.weight_decay if param.ndim > 1 or settings.decay_1d else 0.0

    return AdamW(
        lr_schedule=lr_schedule(settings, total_steps),
        weight_decay=weight_decay,
        betas=settings.betas,  # (0.9, 0.95) in every preset
        eps=settings.eps,
        max_grad_norm=settings.clip_norm,
    )


def ema_decay(objective: Objective, update: int) -> float:
    """The decay of the EMA update that follows `update`. It moves linearly from ema_start to ema_end."""
    progress = min(update / objective.ema_updates, 1) if objective.ema_updates else 1
    return objective.ema_start + (objective.ema_end - objective.ema_start) * progress


@torch.no_grad()
def update_teacher(model: Any, decay: float) -> None:
    """The EMA update: teacher = decay * teacher + (1 - decay) * student. Under FSDP2 each rank averages its shard."""
    teacher = [local(param) for param in model.teacher.parameters()]
    student = [local(param) for param in model.encoder.parameters()]
    old_torch.foreach_lerp_(teacher, student, 1 - decay)


def stop_if_collapsed(trainer: Trainer, step: Step, objective: Objective, checkpoints: Checkpoints) -> None:
    """Collapse: constant features are easy to predict, so the loss can fall while the model learns nothing."""
    if step.number <= COLLAPSE_AFTER:
        return
    for name, minimum in (("target_var", objective.min_target_var), ("pred_var", objective.min_pred_var)):
        if step.sums[name] < minimum * step.denominator:
            path = checkpoints.save_crash(trainer)
            raise Diverged(
                f"{name} is {step.sums[name] / step.denominator:.4g} at update {step.number}, under model.min_{name} "
                f"({minimum}): the features have collapsed. {path} holds them. A lower lr usually helps."
            )


def pretraining_model(config: Config, objective: Objective) -> ModelSpec:
    net = config[Network]
    dropouts = config[Dropouts]
    masking = config[Masking]
    decoding = config[Decoding]
    batch_size = config[Data].batch_size
    return ModelSpec(
        build=functools.partial(Pretrainer, net, dropouts, masking, decoding, objective),
        blocks=blocks_of,
        activation_bytes=functools.partial(pretraining_activations, net, masking, decoding, batch_size),
        flops=pretraining_flops(net, masking, decoding),
        shapes=pretraining_shapes(net, masking, batch_size, dropouts.attention),
        cuda_graphs=True,
    )


def train(config: Config, outputs: Outputs, launch: Launch) -> Iterator[Step]:
    """Pretrains, and yields each step once it has been logged, validated and saved."""
    data = config[Data]
    net = config[Network]
    masking = config[Masking]
    task = config[Unlabelled]
    visible_patches = masking.visible(net.patches)
    masked_patches = net.patches - visible_patches
    with resume.open_output(config, outputs, launch) as run:
        # The data: a random crop of each image, under several masks that share one pass of the teacher.
        images = opening.open_unlabelled(run, config)
        resume.adopt_corrected_reading(run, config, images)
        probe_images = opening.open_probe_images(run, config, images.train)
        batches = Batches(images.train, images.reader, net, resume.views(run, config), data.seed)
        load = functools.partial(batches.masked, masking=masking, task=task)
        sampler = opening.shuffled_epochs(run, config, images.train, load)
        steps, schedule_steps = run_length(run, config[Optimization], sampler)

        # The model and the optimizer. By default the teacher's decay rises for as long as the lr schedule lasts.
        objective = replace(config[Objective], cls_rows=resume.cls_rows(run, config))
        if objective.ema_updates is None:
            objective = replace(objective, ema_updates=schedule_steps)
        model = pretraining_model(config, objective)
        optimizer = adamw(config[Optimization], schedule_steps)

        # Checkpoints have fairseq's layout, and both they and the resume states record the values in force.
        settings = {
            **config.values,
            **values_of(objective),
            **values_of(batches.views),
            "task.image_bits": images.reader.bits,
        }
        resolved = {**values_of(objective), "optimization.max_update": schedule_steps}
        extra_state = {"cls_rows": objective.cls_rows}
        checkpoints = Checkpoints(run, config, net, None, model, optimizer, images, resolved, extra_state)
        job = Job(
            model=replace(model, pretrained=checkpoints.first_weights),
            sampler=sampler,
            optimizer=optimizer,
            steps=steps,
            seed=data.seed,
            identity=resume.identity(config, outputs, net, images),
            settings=settings,
            banner=banner(run, config, sampler, steps, settings),
            read_checkpoint=checkpoints.read_state,
            extra_state=extra_state,
            tracking=tracking(run, config[Output]),
            loader_workers=data.workers,
            unit="images",
            skipped_steps_count=False,
            loss_scale=first_loss_scale(
                run, config[Optimization], sampler, terms_per_image=masking.clones * masked_patches
            ),
            kept_checkpoints=checkpoints.count_at_end(steps, sampler.steps),
        )
        trainer = build_trainer(run, job)
        best_by_probe = config[Output].best_metric == "knn_accuracy"
        checkpoints.begin(trainer, scored=probe_images if best_by_probe else images.validation)
        schedule = Schedule(trainer, config, images.train)
        report = Report(trainer, config, sampler)

        if probe_images and trainer.progress.step == 0:
            knn_probe(report, 1, probe_images, batches)
        for step in trainer:
            due = schedule.after(step)

            # The optimizer has moved the student, and the teacher follows.
            if not step.skipped:
                update_teacher(trainer.model, ema_decay(objective, step.number))
                decay_before = ema_decay(objective, step.number - 1)  # which is the one that fairseq logs
                report.add(step, {"ema_decay": 1000 * decay_before, "masked_pct": 1 - visible_patches / net.patches})
                stop_if_collapsed(trainer, step, objective, checkpoints)
            if due.interval_line or due.epoch_line:
                report.log_steps(step, due, weight_norms(trainer))

            # The loss says little about the features, as its targets move. A k-NN vote on labelled images does.
            scores = {}
            if images.validation and due.validation:
                val_batches = replace(batches, folder=images.validation)
                load_val = functools.partial(val_batches.masked, masking=masking, task=task, training=False)
                scores.update(validate(report, due.epoch, images.validation, load_val))
            if probe_images and (due.checkpoint or is_multiple(step, task.probe_updates)):
                scores.update(knn_probe(report, due.epoch, probe_images, batches))

            if due.checkpoint or step.stopping:
                checkpoints.save(trainer, due, scores)
            yield step
            if due.out_of_time:
                schedule.stop_for_time()
                return
