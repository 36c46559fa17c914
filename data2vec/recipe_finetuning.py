"""How the pretrained ViT is fine-tuned as a classifier: heavy augmentation, soft labels and layer-wise lr decay.

The ViT is `models/reference.py`, its head and loss are `models/classifier.py`, and the step is `common/train/loop.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.train.job import Job, ModelSpec, Step
from common.train.optim import AdamW
from common.train.run import Launch
from common.train.setup import build_trainer
from data2vec.compat import resume
from data2vec.compat.checkpoint import Checkpoints
from data2vec.compat.config import Config, Outputs, check_network, values_of
from data2vec.compat.names import is_undecayed
from data2vec.compat.report import Report, banner, tracking
from data2vec.compat.schedule import Schedule, first_loss_scale, run_length
from data2vec.data import opening
from data2vec.data.sampler import Batches
from data2vec.infer.validation import validate
from data2vec.models.classifier import Classifier, lr_scale, tuned_network
from data2vec.models.encoder import (
    blocks_of,
    build_encoder,
    encoder_activations,
    encoder_attention,
    encoder_flops,
    encoder_shapes,
)
from data2vec.recipe import lr_schedule
from data2vec.settings import Classifying, Data, Dropouts, Network, Optimization, Output
from quintet_kernels import Plan


def adamw(settings: Optimization, total_steps: int, net: Network, head: Classifying) -> AdamW:
    """Layer-wise lr decay: each block learns slower than the one after it, which preserves the early features."""
    scaled_schedule = functools.cache(functools.partial(lr_schedule, settings, total_steps))  # one for each scale

    def weight_decay(name: str, param: Tensor) -> float:
        """Norms and biases do not decay, unless a key asks for it."""
        return 0.0 if is_undecayed(name, param, head) and not settings.decay_1d else settings.weight_decay

    return AdamW(
        lr_schedule=scaled_schedule(1.0),
        own_lr_schedule=lambda name: scaled_schedule(lr_scale(name, net, head)),
        weight_decay=weight_decay,
        betas=settings.betas,  # (0.9, 0.95) in every preset
        eps=settings.eps,
        max_grad_norm=settings.clip_norm,
    )


def classifier(config: Config, net: Network, head: Classifying) -> ModelSpec:
    dropouts = config[Dropouts]
    batch_size = config[Data].batch_size
    tokens = 1 + net.patches

    def build(plan: Plan, activation_checkpointing: bool) -> Classifier:
        return Classifier(build_encoder(net, dropouts, plan, activation_checkpointing), head)

    def activation_bytes(plan: Plan, activation_checkpointing: bool) -> int:
        return encoder_activations(net, batch_size * tokens, plan, activation_checkpointing or head.frozen)

    passes = 1 if head.frozen else 3  # backward costs two forward passes
    attention = encoder_attention(net, batch_size, tokens, dropouts.attention, backward=not head.frozen)
    return ModelSpec(
        build=build,
        blocks=blocks_of,
        activation_bytes=activation_bytes,
        flops=passes * encoder_flops(net, tokens),
        shapes=encoder_shapes(net, attention),
    )


def train(config: Config, outputs: Outputs, launch: Launch) -> Iterator[Step]:
    """Fine-tunes, and yields each step once it has been logged, validated and saved."""
    data = config[Data]
    head = config[Classifying]
    with resume.open_output(config, outputs, launch) as run:
        images = opening.open_labelled(run, config)
        resume.adopt_corrected_reading(run, config, images)
        classes = list(images.train.classes)
        if head.classes not in (None, len(classes)):
            raise UserError(
                f"{config.given.where('model.num_classes')}: model.num_classes is {head.classes}, but "
                f"{images.train.root} has {len(classes)} class folders with images. Leave it out."
            )

        # The model is the pretrained student, now with drop path, and a new head. Teacher and decoder are left behind.
        pretrained_net, pretraining_cfg = resume.pretrained_architecture(run, config)
        net = tuned_network(pretrained_net, head)
        check_network(net, config.given.where("task.input_size"))
        head = replace(head, classes=len(classes), size=net.size)
        model = classifier(config, net, head)

        # The data: a random crop, RandAugment and random erasing, and then mixup or CutMix with smoothed labels.
        batches = Batches(images.train, images.reader, net, resume.views(run, config), data.seed)
        sampler = opening.shuffled_epochs(run, config, images.train, functools.partial(batches.mixed, head=head))
        steps, schedule_steps = run_length(run, config[Optimization], sampler)
        optimizer = adamw(config[Optimization], schedule_steps, net, head)

        # Checkpoints have fairseq's layout, and both they and the resume states record the values in force.
        settings = {
            **config.values,
            **values_of(head),
            **values_of(batches.views),
            "task.image_bits": images.reader.bits,
        }
        resolved = {
            **values_of(head),
            "optimization.max_update": schedule_steps,
            "model.pretrained_model_args": resume.pretrained_model_args(pretraining_cfg, net, head),
        }
        checkpoints = Checkpoints(run, config, net, head, model, optimizer, images, resolved, {"classes": classes})
        job = Job(
            model=replace(model, pretrained=checkpoints.first_weights),
            sampler=sampler,
            optimizer=optimizer,
            steps=steps,
            seed=data.seed,
            identity=resume.identity(config, outputs, net, images, head),
            settings=settings,
            banner=banner(run, config, sampler, steps, settings),
            read_checkpoint=checkpoints.read_state,
            extra_state={"network": as_data(pretrained_net), "pretraining_cfg": pretraining_cfg},
            tracking=tracking(run, config[Output]),
            loader_workers=data.workers,
            unit="images",
            skipped_steps_count=False,
            loss_scale=first_loss_scale(run, config[Optimization], sampler, terms_per_image=1),
            kept_checkpoints=checkpoints.count_at_end(steps, sampler.steps),
        )
        trainer = build_trainer(run, job)
        checkpoints.begin(trainer, scored=images.validation)
        schedule = Schedule(trainer, config, images.train)
        report = Report(trainer, config, sampler)

        for step in trainer:
            due = schedule.after(step)
            if not step.skipped:
                report.add(step, {})
            report.log_steps(step, due, {})

            scores = {}
            if images.validation and due.validation:
                val_batches = replace(batches, folder=images.validation)
                scores = validate(report, due.epoch, images.validation, val_batches.centred)

            if due.checkpoint or step.stopping:
                checkpoints.save(trainer, due, scores)
            yield step
            if due.out_of_time:
                schedule.stop_for_time()
                return
