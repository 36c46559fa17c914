"""How a chat or song model is fine-tuned: a pretrained decoder learns the next token of each reply.

The model is `common/models/reference.py`, and the step is `common/train/loop.py`.
`recipe_preferences.py` trains on pairs of replies, with the same inputs, job and loop.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from common.cli.options import Service, Tracking, chosen_trackers
from common.data.sampler import chunks
from common.io import hub
from common.models import lora
from common.models.cost import flops_per_token, language_model
from common.models.hf_folder import ModelFolder
from common.score import scorecard
from common.score.inputs import ScoreInputs
from common.score.text_io import TextIO
from common.train import schedules
from common.train.job import Job, ModelSpec, Step
from common.train.loop import Trainer
from common.train.optim import AdamW, LrSchedule, matrices_only
from common.train.run import Run, launched
from common.train.setup import build_trainer
from muse_sft.compat import resume
from muse_sft.compat.checkpoint import CheckpointWriter, read_checkpoint
from muse_sft.compat.flags import lowest_engine
from muse_sft.compat.report import Report, banner, refuse_inputs_among_records, write_records
from muse_sft.data import scored_text
from muse_sft.data.codec_record import with_codec_of_data
from muse_sft.data.dataset import Dataset, open_datasets
from muse_sft.data.opening import open_encoder
from muse_sft.data.replay import Replay, open_replay
from muse_sft.data.sampler import RowSampler, accumulation_steps, load_rows, make_sampler
from muse_sft.data.tokenizer import Encoder
from muse_sft.infer.samples import log_samples
from muse_sft.settings import Flags, TrainFlags, lr_floor
from muse_sft.tuning import Tuning, choose_tuning

MAX_LOADERS = 2  # a batch is a few reads from the cache, so more processes would only cost memory
Scores = dict[str, float]


@dataclass(frozen=True)
class Inputs:
    """What a run trains on. Its flags have every default filled in."""

    run: Run
    flags: Flags
    tuning: Tuning
    encoder: Encoder
    trained_model: ModelFolder  # the files of a checkpoint, but for its weights
    train_rows: Dataset
    val_rows: Dataset
    replay: Replay | None
    sampler: RowSampler
    scored: ScoreInputs  # the scorecard's texts, questions and prompts
    text_io: TextIO | None  # how the scorecard reads and writes, if it has anything to score


def model_spec(tuning: Tuning, sampler: RowSampler) -> ModelSpec:
    """The pretrained decoder. Under LoRA its weights are frozen, and only the adapters train."""
    lengths = sampler.data.lengths
    typical_length = float(np.average(lengths, weights=lengths))  # of the sequence that the average token is in
    is_packed = sampler.packs is not None
    sequences_per_row = max(1, int(sampler.row_lengths.mean() / typical_length)) if is_packed else 1
    return language_model(
        tuning.config,
        sampler.batch_size * sequences_per_row,
        typical_length,
        build=tuning.build,
        pretrained=tuning.first_weights,
        frozen=tuning.base_weights if tuning.lora else None,
        activation_bytes=partial(
            tuning.activation_bytes, tokens=sampler.max_tokens, varlen=sampler.batch_size > 1 or is_packed
        ),
        flops=flops_per_token(tuning.config, typical_length) * (lora.FLOPS_SHARE if tuning.lora else 1),
        cuda_graphs=True,
    )


def lr_schedule(flags: TrainFlags, steps: int) -> LrSchedule:
    """A linear warm-up to the peak, and then by default a cosine down to 0."""
    kind = flags.lr_scheduler_type
    warmup = flags.warmup_steps or math.ceil(flags.warmup_ratio * steps)
    floor = lr_floor(flags)

    def lr(step: int) -> float:
        if kind == "constant":
            return flags.learning_rate
        if kind == "constant_with_warmup":
            return flags.learning_rate * schedules.warmup_constant(step, warmup)
        if kind == "linear":
            return flags.learning_rate * schedules.warmup_linear(step, warmup, steps)
        return flags.learning_rate * schedules.warmup_cosine(step, warmup, steps, floor)

    return lr


def adamw(flags: TrainFlags, steps: int) -> AdamW:
    return AdamW(
        lr_schedule=lr_schedule(flags, steps),
        weight_decay=matrices_only(flags.weight_decay),  # the embedding too, but not norms and biases
        betas=(flags.adam_beta1, flags.adam_beta2),  # 0.9 and 0.95 by default
        eps=flags.adam_epsilon,
        max_grad_norm=flags.max_grad_norm,
    )


def validation_scores(trainer: Trainer, rows: Dataset, batch_size: int) -> Scores:
    """The loss is the mean of the rows' means, whatever the batch size and ranks."""
    longest_first = np.argsort(-rows.lengths, kind="stable").tolist()
    sums = trainer.evaluate(chunks(longest_first, batch_size), partial(load_rows, rows, sequence_means=True))
    return {"loss": sums["mean_loss"] / rows.labelled_rows, "token_acc": sums["correct"] / sums["denominator"]}


def validate(trainer: Trainer, report: Report, inputs: Inputs, measure: Callable[[], Scores]) -> float | None:
    """Logs the scorecard, what `measure` gives, and samples. Returns the loss, if there are validation rows."""
    if inputs.text_io:
        scorecard.log_scores(trainer, inputs.text_io, inputs.scored)
    if not len(inputs.val_rows):
        return None
    flags = inputs.flags.train
    rows = inputs.val_rows
    started = time.perf_counter()
    scores = measure()
    seconds = time.perf_counter() - started
    if flags.eval_samples:
        scores |= log_samples(trainer, rows, inputs.encoder, flags.eval_samples, flags.max_new_tokens)
    batches = math.ceil(len(rows) / flags.per_device_eval_batch_size / trainer.run.world.size)
    report.log_validation(scores, seconds, len(rows), batches)
    return scores["loss"]


def interval(every: float, steps: int) -> int:
    """The steps between two logs, validations or saves. A value below 1 is a fraction of all `steps`."""
    return max(1, math.ceil(every * steps)) if every < 1 else int(every)


def is_due(step: Step, strategy: str | None, every: float | None, steps: int) -> bool:
    """Whether a --save_strategy or --eval_strategy asks for this step."""
    if strategy == "steps":
        return step.every(interval(every or 1, steps))
    return strategy == "epoch" and (step.last or step.indices.ends_epoch)


def kept_checkpoints(flags: TrainFlags, steps: int, sampler: RowSampler) -> int:
    every = sampler.steps_per_epoch if flags.save_strategy == "epoch" else interval(flags.save_steps, steps)
    saved = 0 if flags.save_strategy == "no" else math.ceil(steps / every)
    limit = flags.save_total_limit or 0
    return min(saved, max(2, limit)) if limit > 0 else saved  # the best and the last always stay


@contextmanager
def open_inputs(flags: Flags) -> Iterator[Inputs]:
    """Joins the ranks, reads the model and the data, and opens the run's folder."""
    with launched(flags.options, cpu=flags.train.use_cpu) as launch:
        on_main = launch.group.on_main

        # The model: a Hugging Face folder with its tokenizer and chat template, and the weights that train in it.
        earlier_template = on_main(lambda: resume.earlier_template(replace(flags, options=launch.options)))
        encoder, data_flags = hub.rank_0_first(on_main, partial(open_encoder, flags.data, earlier_template))
        encoder = encoder.for_pairs() if flags.rlhf else encoder
        flags = replace(flags, data=data_flags)
        tuning = choose_tuning(encoder, flags)

        scored = ScoreInputs.read(flags.scores, flags.data.text_encoding)
        scorecard.check_task_names(scored)

        # The data: each conversation becomes token ids, of which only the replies have labels.
        earlier_split = on_main(lambda: resume.earlier_split(replace(flags, options=launch.options)))
        with (
            open_datasets(encoder, flags, on_main, earlier_split) as (train_rows, val_rows),
            open_replay(encoder, flags, on_main, train_rows, val_rows, scored.documents) as replay,
            resume.open_run_folder(launch, flags, tuning) as run,
        ):
            for warning in dict.fromkeys(
                [*train_rows.report(), *val_rows.report(), *(replay.remarks if replay else ())]
            ):
                run.log.warn(warning)
            refuse_inputs_among_records(run, train_rows, val_rows)
            scored_text.refuse_in_rows(scored.documents, train_rows)
            paths = [file.path for file in (*train_rows.files, *val_rows.files)]
            trained_model = with_codec_of_data(encoder.trained_model(), paths, flags.data.text_encoding)

            eval_strategy = flags.train.eval_strategy if len(val_rows) or scored else "no"
            accumulation = accumulation_steps(run, flags)
            args = replace(flags.train, gradient_accumulation_steps=accumulation, eval_strategy=eval_strategy)
            yield Inputs(
                run=run,
                flags=replace(flags, train=args),
                tuning=tuning,
                encoder=encoder,
                trained_model=trained_model,
                train_rows=train_rows,
                val_rows=val_rows,
                replay=replay,
                sampler=make_sampler(run, train_rows, replay, flags, partial(flops_per_token, tuning.config)),
                scored=scored,
                text_io=TextIO.of(trained_model) if scored else None,
            )


def make_job(inputs: Inputs, sampler: RowSampler, model: ModelSpec) -> Job:
    run = inputs.run
    flags = inputs.flags
    tuning = inputs.tuning
    args = flags.train
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * sampler.steps_per_epoch)
    trackers = chosen_trackers(args.report_to)
    services = [Service(name, run_name=args.run_name) for name in trackers]
    return Job(
        model=model,
        sampler=sampler,
        optimizer=adamw(args, steps),
        steps=steps,
        seed=args.seed,
        identity=resume.identity(run, flags, tuning, inputs.encoder, inputs.train_rows, inputs.val_rows, inputs.replay),
        settings=flags.values,
        banner=banner(args, tuning, sampler, steps, inputs.scored),
        read_checkpoint=partial(read_checkpoint, flags=args, tuning=tuning),
        extra_state={resume.EARLIER_SPLIT: list(inputs.train_rows.earlier_split)},
        tracking=Tracking.of(trackers, args.logging_dir or run.folder / "runs", *services),
        loader_workers=min(args.dataloader_num_workers, MAX_LOADERS),
        kept_checkpoints=kept_checkpoints(args, steps, sampler),
        lowest_engine=lowest_engine(args.deepspeed),
    )


def fit(trainer: Trainer, inputs: Inputs, measure: Callable[[], Scores]) -> Iterator[Step]:
    """The loop, with its logging, validation, saving and early stopping. `measure` gives the validation scores."""
    run = inputs.run
    args = inputs.flags.train
    steps = trainer.job.steps
    train_rows = inputs.train_rows
    val_rows = inputs.val_rows
    checkpoints = CheckpointWriter(run, trainer.job, args, inputs.tuning, inputs.trained_model)
    run.group.on_main(lambda: write_records(run, checkpoints.args, inputs.encoder, train_rows, val_rows))
    report = Report(trainer, inputs.sampler, resume.validation_fingerprint(val_rows) if len(val_rows) else "")
    patience = args.early_stop_interval or math.inf

    if args.eval_on_start and trainer.progress.step == 0:
        validate(trainer, report, inputs, measure)
    for step in trainer if report.best.scores_since_best < patience else ():
        report.count(step)
        if step.number == 1 or step.number % interval(args.logging_steps, steps) == 0:
            report.log_training(step)

        saves = is_due(step, args.save_strategy, args.save_steps, steps)
        if is_due(step, args.eval_strategy, args.eval_steps, steps):
            val_loss = validate(trainer, report, inputs, measure)
            is_candidate = saves or args.save_strategy == "no"  # a step that is not saved cannot be the best
            if val_loss is not None and is_candidate:
                report.keep_if_best(val_loss, checkpoints.path(step.number) if saves else None)
        if saves:
            trainer.save(checkpoints)
        yield step

        if report.best.scores_since_best >= patience:
            trainer.saver.finish()
            break

    if report.best.scores_since_best >= patience:
        run.log.info(f"Stopping early at step {trainer.progress.step}: {patience} checkpoints had no lower eval_loss.")
    if args.load_best_model_at_end:
        run.log.info(f"{run.folder} stands for its best checkpoint, {trainer.extra_state['best_model_checkpoint']}.")
    report.finish(train_rows, val_rows)


def train(flags: Flags) -> Generator[Step, None, None]:
    """Trains, and yields each step once it has been logged, validated and saved."""
    with open_inputs(flags) as inputs:
        # A step's rows are joined without padding, and its loss is the mean over all their labelled tokens.
        job = make_job(inputs, inputs.sampler, model_spec(inputs.tuning, inputs.sampler))
        trainer = build_trainer(inputs.run, job)
        batch_size = flags.train.per_device_eval_batch_size
        yield from fit(trainer, inputs, partial(validation_scores, trainer, inputs.val_rows, batch_size))
