"""How the MIDI transformer is trained: a decoder learns to predict a song's next token, after a header of labels.

The model is `common/models/reference.py`, and the step is `common/train/loop.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.models.cost import language_model
from common.train.job import Job, Step
from common.train.loop import Trainer
from common.train.optim import AdamW, matrices_only
from common.train.run import launched, open_run
from common.train.schedules import warmup_cosine
from common.train.setup import build_trainer
from common.train.validation import BestScore
from modelw.compat import checkpoint, report, resume
from modelw.data.opening import open_sources
from modelw.data.sampler import Source, WindowSampler, load_plain, validation_batches
from modelw.settings import Settings, Train

MAX_LOADERS = 2  # a batch is only sliced and shifted, so more would idle


def adamw(train: Train) -> AdamW:
    """AdamW with a linear warm-up and a cosine decay. Only the matrices and the embedding have weight decay."""
    peak_lr = train.learning_rate
    min_lr = train.min_learning_rate
    floor = 0.1 if min_lr is None else min_lr / peak_lr
    if floor > 1:
        raise UserError(f"min_learning_rate ({min_lr}) is above learning_rate ({peak_lr}).")
    return AdamW(
        lr_schedule=lambda step: peak_lr * warmup_cosine(step, train.warmup_steps, train.max_steps, floor),
        weight_decay=matrices_only(train.weight_decay),
        betas=(0.9, 0.95),
        eps=1e-8,
        max_grad_norm=train.grad_clip,
    )


def validate(trainer: Trainer, sources: Sequence[Source], batch_size: int, best: BestScore) -> bool:
    """Logs the mean loss of the held-out songs' tokens. Returns whether that is the best so far."""
    sums = trainer.evaluate(validation_batches(sources, batch_size), functools.partial(load_plain, sources))
    loss = sums["loss"] / sums["denominator"]
    accuracy = sums["correct"] / sums["denominator"]
    is_best = best.update(loss)
    report.log_validation(trainer, loss, accuracy, is_best)
    return is_best


def stops_early(trainer: Trainer, train: Train, best: BestScore) -> bool:
    """Early stopping: returns whether the patience has run out, and logs it if so."""
    stops = train.early_stopping and best.scores_since_best >= train.early_stopping_patience
    if stops:
        trainer.run.log.info(f"Stopping early: {best.scores_since_best} validations in a row brought no new best.")
    return stops


def train(settings: Settings) -> Generator[Step, None, None]:
    """Trains, and yields each step once it has been logged, validated and saved."""
    with (
        launched(settings.options) as launch,
        open_run(launch, settings.train.checkpoint_dir, resume.how(settings.train)) as run,
    ):
        # A resumed run takes its tokenizer, and the settings that are not given, from what it resumes.
        settings, encoding = resume.inherit(run, settings)
        train = settings.train
        data = settings.data

        # The data: songs are tokenised and cut at bars into windows. MIDI files and sessions are blended at a ratio.
        sources = open_sources(run, data, encoding)
        validates = any(len(source.held_out) for source in sources)
        ratio, blend_start = resume.blend(run, data, sources)
        sampler = WindowSampler(
            sources=sources,
            ratio=ratio,
            encoding=encoding,
            augmentation=settings.augmentation,
            seed=train.seed,
            batch_size=train.batch_size,
            micro_batches=run.micro_batches(train.batch_size, train.gradient_accumulation_steps),
            max_seq_len=data.max_seq_len,
            start=blend_start,
        )

        # The model: windows are packed without padding, and each attends only to itself.
        config = checkpoint.decoder_config(settings.shape, len(encoding))
        max_tokens = train.batch_size * data.max_seq_len
        model = language_model(config, train.batch_size, sampler.mean_length, max_tokens=max_tokens, cuda_graphs=True)

        job = Job(
            model=model,
            sampler=sampler,
            optimizer=adamw(train),
            steps=train.max_steps,
            seed=train.seed,
            identity=resume.identity(data, sampler),
            settings=as_data(settings.shape, data, settings.augmentation, train),
            banner=report.banner(settings, sampler),
            read_checkpoint=lambda path: checkpoint.Checkpoint(path).state(),
            extra_state=resume.extra_state(run, data, sampler),
            tracking=report.tracking(run, train),
            loader_workers=min(data.num_workers, MAX_LOADERS),
            kept_checkpoints=train.kept_checkpoints(validates),
        )
        trainer = build_trainer(run, job)
        best = resume.best_score(trainer)
        run.group.on_main(lambda: resume.arrange_folder(trainer, encoding))
        write_checkpoint = functools.partial(checkpoint.write, settings, encoding, job.optimizer)
        if not validates:
            run.log.warn(f"No file is held out, so nothing is validated, and {checkpoint.BEST} is the latest.")

        has_stopped = stops_early(trainer, train, best)  # a rerun must not go on after an early stop
        for step in [] if has_stopped else trainer:
            if step.every(train.log_every):
                report.log_step(trainer, step)

            is_due = step.every(train.save_every)
            is_best = is_due and not validates
            if validates and step.every(train.eval_every):
                is_best = validate(trainer, sources, train.batch_size, best)
            if is_best:
                trainer.extra_state["best_step"] = step.number

            has_stopped = stops_early(trainer, train, best)
            if is_due or is_best or has_stopped:
                trainer.save(write_checkpoint)
            yield step
            if has_stopped:
                break
        trainer.saver.finish()
        run.log.info(f"Done after step {trainer.progress.step}. Checkpoints are in {run.folder}.")
