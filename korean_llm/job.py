"""What the loop is handed: the model, the token windows, and the optimiser with its lr schedule."""

from __future__ import annotations

import functools
from pathlib import Path

from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.report_to import chosen_trackers, services
from common.formats.resume_state import State
from common.models.decoder import LanguageModel
from common.train.job import Job
from common.train.optim import Adam
from common.train.run import Run
from common.train.schedules import warmup_cosine
from korean_llm.data import token_file
from korean_llm.data.feed import Windows
from korean_llm.formats import checkpoint, names
from korean_llm.settings import Model, Settings, Train

FINAL_RATE = 0.1  # the last lr, as a share of the peak


def open_windows(run: Run, path: Path, model: Model, *batching: int) -> Windows:
    """A token file as windows, checked for ids past the vocabulary. `batching` is passed on to `Windows`."""
    trained_on = run.recorded.get("identity", {}).get("train_data")
    tokens = token_file.open_tokens(path, model.max_seq_len, check_kind=trained_on is None)
    if trained_on == token_file.fingerprint(tokens):
        doubt = token_file.wrong_kind(path)
        if doubt:
            run.log.warn(f"{doubt} The run goes on as it began.")
    else:
        tokens = token_file.open_tokens(path, model.max_seq_len)
        if run.options.dry_run:  # rank 0 is alone
            own_error = token_file.stray_id(path, tokens, model.vocab_size)
        else:
            own_error = token_file.stray_id(path, tokens, model.vocab_size, share=run.world.rank, shares=run.world.size)
        for error in run.group.gather(own_error):
            if error:
                raise UserError(error)
    return Windows(tokens, model.max_seq_len, *batching)


def _adamw(train: Train) -> Adam:
    def lr(steps_done: int) -> float:
        return train.lr * warmup_cosine(steps_done, train.warmup_steps, train.max_steps, FINAL_RATE)

    def weight_decay(name: str, param: Tensor) -> float:
        return train.weight_decay if names.decays(name, param.ndim) else 0.0

    return Adam(rate=lr, decay=weight_decay, betas=checkpoint.BETAS, eps=checkpoint.EPS, clip=train.max_grad_norm)


def _smaller_batch_flags(train: Train) -> str:
    """Flags for a smaller micro-batch with the same global batch, or "" if it is already 1."""
    if train.batch_size == 1:
        return ""
    if train.batch_size % 2:
        return f"--batch_size 1 --grad_accum {train.batch_size * train.grad_accum}"
    return f"--batch_size {train.batch_size // 2} --grad_accum {2 * train.grad_accum}"


def starting_point(run: Run, data: Windows) -> State:
    """The step, data position and notes that the run starts from. Other data than a checkpoint's starts at 0."""
    record = run.origin.record
    if record:
        return State(weights={}, step=record["step"], position=record["position"], notes=record["notes"])
    if not run.origin.checkpoint:
        return State(weights={}, position=0)
    start = checkpoint.progress(run.origin.checkpoint)
    if start.position is None:  # the original's
        start.position = start.step * data.per_step
    trained_on = start.notes.get("train_data") or run.earlier.get("identity", {}).get("train_data")
    if trained_on and trained_on != token_file.fingerprint(data.tokens):
        start.position = 0
    return start


def make_job(run: Run, s: Settings, te: bool) -> Job:
    """The job that the settings `s` describe. `te` means that the model has TransformerEngine's layout."""
    train = s.train
    seq_len = s.model.max_seq_len
    config = names.decoder_config(s.model, te)
    micro_batches = run.micro_batches(train.batch_size, train.grad_accum)
    data = open_windows(run, s.files.train_data, s.model, train.batch_size, micro_batches, train.seed)
    start = starting_point(run, data)
    windows_in_all = (start.position or 0) + (train.max_steps - start.step) * data.per_step
    trackers = chosen_trackers(train.report_to, default=["tensorboard"])
    return Job(
        build=functools.partial(LanguageModel, config),
        blocks=lambda model: list(model.layers),
        feed=data,
        adam=_adamw(train),
        steps=train.max_steps,
        seed=train.seed,
        identity={**s.model.shape, "train_data": token_file.fingerprint(data.tokens), "seed": train.seed},
        settings=as_data(s.files, s.model, train, s.options),
        batch=f"{data.per_step} windows of {seq_len} = {data.per_step * seq_len:,} tokens a step",
        epochs=windows_in_all / data.count,
        activations=functools.partial(config.activations, train.batch_size * seq_len),
        smaller_batch=_smaller_batch_flags(train),
        flops=config.flops(seq_len),
        wants_fp8=s.model.use_fp8,
        mx=train.fp8_format == "MXFP8",
        loader_workers=2 if run.group.device.type == "cuda" else 0,  # reads from a network disk hide behind the GPU
        board=run.folder / "tensorboard" if "tensorboard" in trackers else None,
        services=services(trackers),
        shapes=config.shapes(train.batch_size, seq_len, ragged=False),
    )
