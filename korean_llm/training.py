"""The pretraining run: its job, and its schedule of logging, validation and checkpoints."""

from __future__ import annotations

import datetime
import functools
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.report_to import chosen_trackers, services
from common.formats.resume_search import Checkpoints
from common.formats.resume_state import State
from common.models.decoder import LanguageModel
from common.train.best_score import BestScore
from common.train.job import Job
from common.train.loop import Step, Training
from common.train.optim import Adam
from common.train.run import Run, launched, open_run
from common.train.schedules import warmup_cosine
from korean_llm.data import token_file
from korean_llm.data.feed import Windows
from korean_llm.formats import checkpoint, names
from korean_llm.settings import Model, Settings

FINAL_RATE = 0.1  # of the peak


def open_windows(run: Run, path: Path, model: Model, *batching: int) -> Windows:
    """The ranks share the search for ids past the vocabulary. A resumed run has searched its training file before."""
    tokens = token_file.open_tokens(path, model.max_seq_len)
    if run.recorded.get("identity", {}).get("train_data") != token_file.fingerprint(tokens):
        share = (0, 1) if run.options.dry_run else (run.world.rank, run.world.size)
        for fault in filter(None, run.group.gather(token_file.stray_id(path, tokens, model.vocab_size, *share))):
            raise UserError(fault)
    return Windows(tokens, model.max_seq_len, *batching)


def make_job(run: Run, s: Settings, te: bool) -> Job:
    t, length, config = s.train, s.model.max_seq_len, names.decoder_config(s.model, te)
    micro_batches = run.micro_batches(t.batch_size, t.grad_accum)
    data = open_windows(run, s.files.train_data, s.model, t.batch_size, micro_batches, t.seed)
    half = f"--batch_size {t.batch_size // 2} --grad_accum {2 * t.grad_accum}"
    single = f"--batch_size 1 --grad_accum {t.batch_size * t.grad_accum}"
    trackers = chosen_trackers(t.report_to, default=["tensorboard"])
    return Job(
        build=functools.partial(LanguageModel, config),
        blocks=lambda model: list(model.layers),
        feed=data,
        adam=Adam(
            rate=lambda done: t.lr * warmup_cosine(done, t.warmup_steps, t.max_steps, FINAL_RATE),
            decay=lambda name, x: t.weight_decay * names.decays(name, x.ndim),
            betas=checkpoint.BETAS,
            eps=checkpoint.EPS,
            clip=t.max_grad_norm,
        ),
        steps=t.max_steps,
        seed=t.seed,
        identity={**s.model.shape, "train_data": token_file.fingerprint(data.tokens), "seed": t.seed},
        settings=as_data(s.files, s.model, t, s.options),
        batch=f"{data.per_step} windows of {length} = {data.per_step * length:,} tokens a step",
        epochs=t.max_steps * data.per_step / data.count,
        activations=functools.partial(config.activations, t.batch_size * length),
        smaller_batch="" if t.batch_size == 1 else single if t.batch_size % 2 else half,
        flops=config.flops(length),
        wants_fp8=s.model.use_fp8,
        mx=t.fp8_format == "MXFP8",
        loader_workers=2 if run.group.device.type == "cuda" else 0,  # reads from a network disk hide behind the GPU
        board=run.folder / "tensorboard" if "tensorboard" in trackers else None,
        services=services(trackers),
        shapes=config.shapes(t.batch_size, length, ragged=False),
    )


def report(training: Training, steps: list[Step]) -> None:
    """The original's line, which watchdog scripts parse: `lr` is the next update's, and `tok/s` is for one GPU."""
    step, device = steps[-1], training.run.group.device
    losses = [one.loss for one in steps if not one.skipped] or [math.nan]
    loss, rate = sum(losses) / len(losses), training.job.adam.rate(step.number)
    speed = sum(one.items for one in steps) / sum(one.figures["seconds"] for one in steps) / training.run.world.size
    memory = torch.cuda.memory_allocated(device) / 1e9 if device.type == "cuda" else 0.0
    line = (
        f"step {step.number:7} | loss {loss:.4f} | lr {rate:.2e} | gnorm {step.grad_norm:.3f} | tok/s {speed:,.0f} "
        f"| mem {memory:.1f}GB | epoch {step.draw.epoch}"
    )
    extras = {"peak_memory_gib": " | peak {:.1f}GiB", "mfu": " | mfu {:.1%}"}
    line += "".join(form.format(step.figures[key]) for key, form in extras.items() if key in step.figures)
    training.run.log.info(f"{line} | left {datetime.timedelta(seconds=round(step.figures['seconds_left']))}")
    values = {"loss": loss, "lr": rate, "grad_norm": step.grad_norm, "tokens_per_sec": speed}
    training.record(scalars={f"train/{name}": value for name, value in values.items()})


def validate(training: Training, data: Windows) -> bool:
    """Logs the loss a token over the whole file. Returns whether it is the best so far."""
    sums = training.evaluate(data.in_file_order(), data.load)
    loss = sums["loss"] / sums["weight"]
    training.run.log.info(f"step {training.step:7} | val_loss {loss:.4f}")
    training.record({"val_loss": loss}, scalars={"val/loss": loss})
    return BestScore(training.notes).update(loss)


def train(s: Settings) -> Iterator[Step]:
    """Runs the training, and yields each step."""
    t, folder = s.train, s.files.checkpoint_dir
    saved = Checkpoints(lambda: checkpoint.found(folder), lambda path: checkpoint.read(path, s.model), s.files.resume)
    with (
        launched(s.options) as launch,
        open_run(launch, folder, saved, s.files.log_file or folder / "train.log") as run,
    ):
        for remark in s.remarks:
            run.log.info(remark)
        te = checkpoint.has_te_layout(run.origin.checkpoint) if run.origin.checkpoint else run.notes.get("te", False)
        job = make_job(run, s, te)
        validation = open_windows(run, s.files.val_data, s.model, t.batch_size) if s.files.val_data else None
        training = Training(run, job, {"te": te})
        if validation:
            BestScore(training.notes).measure_on(token_file.fingerprint(validation.tokens), training.step, run.log)

        def write(name: str, state: State) -> None:
            checkpoint.write(folder / name, state, s.model, t, job.adam.rate(state.step))
            checkpoint.prune(folder, t.keep_checkpoints, run.origin.given_path)
            run.log.info(f"Saved {folder / name}")

        interval: list[Step] = []
        for step in training:
            interval.append(step)
            training.notes["loss"] = step.loss
            if step.number % t.log_interval == 0 or step.last:
                report(training, interval)
                interval = []
            if validation and (step.number % t.eval_interval == 0 or step.last) and validate(training, validation):
                training.checkpoint(functools.partial(write, checkpoint.BEST))
            if step.number % t.save_interval == 0 or step.last or step.stopping:
                training.checkpoint(functools.partial(write, checkpoint.name_of(step.number)))
            yield step
