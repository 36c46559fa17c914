"""How the Korean language model is pretrained: a Llama-style decoder learns to predict the next token.

The model is `common/models/reference.py`, and the step is `common/train/loop.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from common.cli.flags import as_data
from common.cli.options import Tracking, chosen_trackers
from common.models.cost import flops_per_token, language_model
from common.score import scorecard
from common.train import schedules
from common.train.job import Job, Step
from common.train.loop import Trainer
from common.train.optim import AdamW, LrSchedule
from common.train.run import launched, open_run
from common.train.setup import build_trainer
from common.train.validation import BestScore
from korean_llm.compat import report, resume
from korean_llm.compat.grown import TABLES
from korean_llm.data.opening import open_data, refuse_scored_text
from korean_llm.data.windows import Windows
from korean_llm.infer.decoding import text_io_of
from korean_llm.settings import PretrainSettings, Train


def lr_schedule(train: Train) -> LrSchedule:
    """A linear warm-up to the peak, and then a decay to the floor: by default along a cosine, to a tenth."""
    warmup = train.warmup_steps
    floor = train.lr_floor

    def lr(step: int) -> float:
        if train.lr_schedule == "constant" or step < warmup:
            return train.lr * schedules.warmup_constant(step, warmup)
        if train.lr_schedule == "cosine":
            return train.lr * schedules.warmup_cosine(step, warmup, train.max_steps, floor)
        if train.lr_schedule == "linear":
            remaining = schedules.warmup_linear(step, warmup, train.max_steps)
        else:
            remaining = schedules.warmup_stable_decay(step, warmup, train.max_steps, train.steps_of_decay)
        return train.lr * (floor + (1 - floor) * remaining)

    return lr


def adamw(train: Train) -> AdamW:
    lr = lr_schedule(train)

    def weight_decay(name: str, param: Tensor) -> float:
        """Only the blocks' matrices decay: not the norms, the biases, the embedding or the head."""
        return train.weight_decay if name.startswith("layers.") and param.ndim > 1 else 0.0

    def embedding_lr(step: int) -> float:
        return train.embedding_lr_scale * lr(step)

    return AdamW(
        lr_schedule=lr,
        weight_decay=weight_decay,
        betas=(0.9, 0.95),
        eps=1e-8,
        max_grad_norm=train.max_grad_norm,
        own_lr_schedule=lambda name: embedding_lr if name == "embedding.weight" else None,
    )


def new_rows_first(optimizer: AdamW, train: Train, first_new_id: int) -> AdamW:
    """Under an extended tokenizer, the first steps train only the new pieces' rows of the embedding and the head."""
    steps = train.new_rows_steps

    def after(first_lr: float, later: LrSchedule) -> LrSchedule:
        return lambda step: first_lr if step < steps else later(step)

    table_lr = {name: after(train.new_rows_lr, optimizer.schedule_of(name)) for name in TABLES}
    others_lr = after(0.0, optimizer.lr_schedule)
    return replace(
        optimizer,
        lr_schedule=after(train.new_rows_lr, optimizer.lr_schedule),
        own_lr_schedule=lambda name: table_lr.get(name, others_lr),
        frozen_rows=lambda name, step: first_new_id if name in TABLES and step < steps else 0,
    )


def validate(
    trainer: Trainer, files: Mapping[str, Windows], max_tokens: int | None, byte_counts: dict[str, int]
) -> bool:
    """Logs the mean loss of each file's tokens, and of all. Returns whether that is the best so far."""
    sums = {name: trainer.evaluate(windows.in_file_order(max_tokens), windows.load) for name, windows in files.items()}
    loss = sum(one["loss"] for one in sums.values()) / sum(one["denominator"] for one in sums.values())
    is_best = trainer.progress.step > 0 and BestScore(trainer.extra_state).update(loss)  # step 0 is never saved
    report.log_validation(trainer, sums, byte_counts, is_best)
    return is_best


def train(settings: PretrainSettings) -> Iterator[Step]:
    """Trains, and yields each step once it has been logged, validated and saved."""
    files = settings.files
    with (
        launched(settings.options) as launch,
        open_run(launch, files.checkpoint_dir, resume.how(files), files.log_file, settings.notices) as run,
    ):
        # The model is new, or that of --init_from, or the one that a resumed run began with.
        start = resume.starting_model(run, settings)
        settings = replace(settings, model=start.model)
        config = replace(start.config, init_std=settings.train.init_std)
        seq_len = start.model.max_seq_len

        # The data: token files are cut into windows, shuffled for each epoch, and mixed by their weights.
        micro_batches = run.micro_batches(settings.train.batch_size, settings.train.grad_accum)
        data = open_data(run, settings, micro_batches)
        tokens_per_step = data.sampler.per_step * seq_len
        train = settings.train.with_length(tokens_per_step)

        # Checkpoints carry the tokenizer, and with it validation gives bits per byte and the scorecard.
        tokenizer = resume.own_tokenizer(run, settings, start)
        byte_counts = data.validation_bytes(tokenizer, train.val_tokens) if tokenizer else {}
        scorecard.check_task_names(settings.scorecard)
        if tokenizer and settings.scorecard.texts:
            refuse_scored_text(run, data, settings.scorecard.documents, tokenizer)

        model = language_model(
            config,
            train.batch_size,
            seq_len,
            varlen=train.document_mask,  # each document then attends only to itself
            flops=flops_per_token(config, data.attended_length()),
            pretrained=start.read_weights,
            wants_fp8=start.model.use_fp8,
            wants_mxfp8=train.fp8_format == "MXFP8",
        )
        optimizer = adamw(train)
        if start.base and train.new_rows_steps:
            optimizer = new_rows_first(optimizer, train, start.base.first_new_id)
        job = Job(
            model=model,
            sampler=data.sampler,
            optimizer=optimizer,
            steps=train.max_steps,
            seed=train.seed,
            identity={**start.model.shape, "train_data": data.fingerprint, "seed": train.seed},
            settings=as_data(files, start.model, train),
            banner=report.banner(run, settings, train, start, data),
            read_checkpoint=resume.checkpoint_reader(run, start, data),
            extra_state=resume.extra_state(run, settings, train, start, data),
            tracking=Tracking.of(chosen_trackers(train.report_to, ["tensorboard"]), run.folder / "tensorboard"),
            loader_workers=2 if run.group.device.type == "cuda" else 0,  # reads from a network disk hide behind the GPU
            items_per_step=tokens_per_step,
            kept_checkpoints=train.kept_checkpoints(validates=bool(data.validation)),
        )
        trainer = build_trainer(run, job)
        checkpoints = resume.CheckpointWriter(run, job, train, start, tokenizer)
        if data.validation_changed:
            BestScore(trainer.extra_state).reset("A validation file has changed", run, trainer.progress.step)
        if data.validation:
            BestScore(trainer.extra_state).measure_on(data.validation_fingerprint, run, trainer.progress.step)

        def evaluate() -> bool:
            is_best = bool(data.validation) and validate(trainer, data.validation, train.val_tokens, byte_counts)
            if tokenizer and settings.scorecard:
                scorecard.log_scores(trainer, text_io_of(tokenizer, seq_len), settings.scorecard)
            return is_best

        if train.eval_on_start and trainer.progress.step == 0:
            evaluate()
        since_last_line: list[Step] = []
        for step in trainer:
            trainer.extra_state["loss"] = step.loss  # the original's checkpoints hold it
            since_last_line.append(step)
            if step.every(train.log_interval):
                report.log_steps(trainer, since_last_line)
                since_last_line = []

            is_best = step.every(train.eval_interval) and evaluate()
            is_due = step.every(train.save_interval) or train.is_milestone(step.number) or step.stopping
            if is_due or is_best:
                trainer.save(checkpoints.writer(numbered=is_due, best=is_best))
            yield step
