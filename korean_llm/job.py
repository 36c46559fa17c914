"""What the loop is handed: the model, the token windows, and the optimiser with its lr schedule."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from common.cli.flags import as_data
from common.cli.report_to import chosen_trackers, services
from common.formats.resume_state import KEPT, State
from common.models.decoder import DecoderConfig, LanguageModel
from common.train.job import Job
from common.train.optim import Adam, Rate
from common.train.run import Run
from korean_llm import schedule
from korean_llm.data.feed import Windows
from korean_llm.data.opening import TrainingData, open_training_data, open_windows, position_in
from korean_llm.formats import checkpoint, names
from korean_llm.formats.base_model import Base
from korean_llm.schedule import FINAL_RATE
from korean_llm.settings import Settings, Train

__all__ = ["FINAL_RATE", "job_and_data", "make_job", "open_windows", "saved_progress", "starting_point"]
SAVED_BYTES = 12  # a parameter takes in a checkpoint: itself and Adam's two moments, in fp32


def _adamw(train: Train) -> Adam:
    def weight_decay(name: str, param: Tensor) -> float:
        return train.weight_decay if names.decays(name, param.ndim) else 0.0

    def lr(steps_done: int) -> float:
        return schedule.learning_rate(train, steps_done)

    def embedding_lr(steps_done: int) -> float:
        return train.embedding_lr_scale * lr(steps_done)

    def own_lr(name: str) -> Rate | None:
        return embedding_lr if name == "embedding.weight" and train.embedding_lr_scale != 1 else None

    return Adam(
        rate=lr,
        decay=weight_decay,
        betas=checkpoint.BETAS,
        eps=checkpoint.EPS,
        clip=train.max_grad_norm,
        own_rate=own_lr,
    )


def _smaller_batch_flags(train: Train) -> str:
    """Flags for a smaller micro-batch with the same global batch, or "" if it is already 1."""
    if train.batch_size == 1:
        return ""
    if train.batch_size % 2:
        return f"--batch_size 1 --grad_accum {train.batch_size * train.grad_accum}"
    return f"--batch_size {train.batch_size // 2} --grad_accum {2 * train.grad_accum}"


def saved_progress(run: Run) -> State:
    """The step, data position and notes of what the run resumes from."""
    record = run.origin.record
    if record:
        return State(weights={}, step=record["step"], position=record["position"], notes=record["notes"])
    if run.origin.checkpoint:
        return checkpoint.progress(run.origin.checkpoint)
    return State(weights={}, position=0)


def starting_point(run: Run, data: Windows) -> State:
    """`saved_progress` for a run on the one file `data`. Other data than a checkpoint's starts at 0."""
    start = saved_progress(run)
    return replace(start, position=position_in(run, start, data))


def _disk_line(config: DecoderConfig, s: Settings, train: Train) -> str:
    milestones = train.max_steps // train.milestone_interval if train.milestone_interval else 0
    if train.lr_schedule == "wsd":
        milestones += 1
    best = 1 if s.files.val_data else 0
    saves = train.keep_checkpoints + milestones + best + KEPT + 1  # the last is being written
    gigabytes = SAVED_BYTES * config.parameters / 1e9
    return f"Disk: up to {saves} checkpoints and states of {gigabytes:,.3g} GB, {saves * gigabytes:,.4g} GB in all"


def _banner(s: Settings, train: Train, config: DecoderConfig, data: TrainingData, end: int) -> tuple[str, ...]:
    tokens = train.max_steps * data.feed.per_step * s.model.max_seq_len
    lines = [f"Tokens: {tokens:,} in all, {tokens / config.parameters:,.1f} a parameter", *data.banner(end)]
    if data.feed.eos is not None:
        rows = f"a token's row has {data.attended_length():,.0f} tokens on average"
        lines.append(f"Document mask: documents end with id {data.feed.eos}; {rows}")
    return (*lines, schedule.describe(train), _disk_line(config, s, train))


def job_and_data(run: Run, s: Settings, te: bool, base: Base | None = None) -> tuple[Job, TrainingData, Train]:
    """The job, its token files, and the `train` settings with the length in steps."""
    seq_len = s.model.max_seq_len
    config = names.decoder_config(s.model, te, base.hf_config if base else None)
    micro_batches = run.micro_batches(s.train.batch_size, s.train.grad_accum)
    start = saved_progress(run)
    data = open_training_data(run, s, micro_batches, start)
    per_step = data.feed.per_step
    train = schedule.with_length(s.train, per_step * seq_len)
    end = data.position + (train.max_steps - start.step) * per_step
    banner = _banner(s, train, config, data, end)
    if base:
        saved_as = "Hugging Face folders" if names.needs_hf_folder(s.model, base.hf_config) else "the original's"
        banner = (f"First weights: {base.folder}; checkpoints are {saved_as}", *banner)
    trackers = chosen_trackers(train.report_to, default=["tensorboard"])
    job = Job(
        build=functools.partial(LanguageModel, replace(config, init_std=train.init_std)),
        blocks=lambda model: list(model.layers),
        feed=data.feed,
        adam=_adamw(train),
        steps=train.max_steps,
        seed=train.seed,
        identity={**s.model.shape, "train_data": data.fingerprint, "seed": train.seed},
        settings=as_data(s.files, s.model, train, s.options),
        batch=f"{per_step} windows of {seq_len} = {per_step * seq_len:,} tokens a step",
        epochs=end / data.feed.count,
        activations=functools.partial(config.activations, train.batch_size * seq_len, ragged=train.document_mask),
        smaller_batch=_smaller_batch_flags(train),
        flops=config.flops(data.attended_length()),
        pretrained=(lambda: checkpoint.read_model(Path(base.folder))[1]) if base else None,
        wants_fp8=s.model.use_fp8,
        mx=train.fp8_format == "MXFP8",
        loader_workers=2 if run.group.device.type == "cuda" else 0,  # reads from a network disk hide behind the GPU
        board=run.folder / "tensorboard" if "tensorboard" in trackers else None,
        services=services(trackers),
        shapes=config.shapes(train.batch_size, seq_len, ragged=train.document_mask),
        banner=banner,
        items_per_step=per_step * seq_len,
    )
    return job, data, train


def make_job(run: Run, s: Settings, te: bool) -> Job:
    """The job that the settings `s` describe. `te` means that the model has TransformerEngine's layout."""
    return job_and_data(run, s, te)[0]
