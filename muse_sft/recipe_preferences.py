"""How a chat model learns from preferences: DPO, ORPO and SimPO make a chosen reply likelier than a rejected one.

The optimizer, the schedule and the loop are those of `recipe.py`. Only the batches and the loss differ.
Each tensor of [2, P] below holds the chosen and the rejected replies of P pairs.
"""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.sampler import chunks
from common.io import hub
from common.models import cost
from common.train.job import Job, ModelSpec, Step
from common.train.loop import Trainer
from common.train.setup import Setup, build_trainer, plan_training
from muse_sft.data.pair_sampler import Pairs, PairSampler, Replies
from muse_sft.recipe import Inputs, fit, make_job, model_spec, open_inputs
from muse_sft.reference_model import Reference, ReferencePass
from muse_sft.settings import Flags, RlhfFlags
from muse_sft.tuning import Tuning
from quintet_kernels import Plan

MAX_LOG_PROB = -1e-7  # a reply that is certain would have infinite odds
Figures = dict[str, Tensor]  # [P] each, under swift's names


def bradley_terry(margins: Tensor, label_smoothing: float) -> Tensor:
    """-log σ(margin), the loss of a model of preferences. With smoothing, that share of the labels counts as wrong."""
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


def reward_figures(rewards: Tensor, log_probs: Tensor) -> Figures:
    chosen, rejected = rewards
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": (chosen > rejected).float(),
        "rewards/margins": chosen - rejected,
        "logps/chosen": log_probs[0],
        "logps/rejected": log_probs[1],
    }


def dpo(replies: Replies, flags: RlhfFlags) -> tuple[Tensor, Figures]:
    """Direct preference optimization (Rafailov et al., 2023). A reply's reward is β log(π(y) / π_ref(y))."""
    rewards = flags.beta * (replies.log_probs - replies.reference)
    chosen, rejected = rewards
    losses = bradley_terry(chosen - rejected, flags.label_smoothing)
    return losses, reward_figures(rewards, replies.log_probs)


def simpo(replies: Replies, flags: RlhfFlags) -> tuple[Tensor, Figures]:
    """Simple preference optimization (Meng et al., 2024). The reward is β log π(y) / |y|, and must win by γ."""
    mean_log_probs = replies.log_probs / replies.lengths
    rewards = flags.beta * mean_log_probs
    chosen, rejected = rewards
    losses = bradley_terry(chosen - rejected - flags.simpo_gamma, flags.label_smoothing)
    return losses, reward_figures(rewards, mean_log_probs)


def orpo(replies: Replies, flags: RlhfFlags) -> tuple[Tensor, Figures]:
    """Odds ratio preference optimization (Hong et al., 2024). A reply's odds are p / (1 - p), for its p per token."""
    mean_log_probs = replies.log_probs / replies.lengths
    log_p = mean_log_probs.clamp_max(MAX_LOG_PROB)
    chosen, rejected = log_p - torch.log(-torch.expm1(log_p))  # the log odds
    log_sigmoid = F.logsigmoid(chosen - rejected)
    figures = {"log_odds_ratio": log_sigmoid, "log_odds_chosen": chosen - rejected}
    return -flags.beta * log_sigmoid, reward_figures(flags.beta * mean_log_probs, mean_log_probs) | figures


METHODS = {"dpo": dpo, "orpo": orpo, "simpo": simpo}


def preference_loss(replies: Replies, flags: RlhfFlags) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and the figures to log, each summed over the pairs. The loop divides by the whole step's pairs.

    Cross-entropy on the chosen replies keeps them likely: in ORPO always, else by --rpo_alpha or --cpo_alpha.
    """
    losses, figures = METHODS[flags.rlhf_type](replies, flags)
    sums = {name: values.sum() for name, values in figures.items()}
    return losses.sum() + flags.nll_weight * replies.nll, sums | {"nll_loss": replies.nll}


def pair_model_spec(tuning: Tuning, sampler: PairSampler) -> ModelSpec:
    """The decoder of `recipe.py`, on batches in which each prompt has two replies."""
    config = tuning.config
    distinct = sampler.max_tokens
    both_sides = int(np.sort(sampler.both_sides)[-sampler.batch_size :].sum())

    def activation_bytes(plan: Plan, checkpointing: bool) -> int:
        if plan.plain:
            return tuning.activation_bytes(plan, checkpointing, tokens=both_sides, varlen=True)
        once = tuning.activation_bytes(plan, checkpointing, tokens=distinct, varlen=True)
        return once + cost.shared_prefix_bytes(config, distinct, both_sides, plan, checkpointing)

    lengths = (sampler.data.lengths + sampler.data.pairs["shared"]) / 2
    typical_length = math.ceil(np.average(lengths, weights=lengths))
    sequences = max(2, round(sampler.batch_size * sampler.both_sides.mean() / typical_length))
    shapes = cost.kernel_shapes(config, sequences, typical_length)
    return replace(model_spec(tuning, sampler), activation_bytes=activation_bytes, shapes=shapes, cuda_graphs=False)


def add_reference(inputs: Inputs, job: Job, setup: Setup, reference: Reference, folder: str, *sets: Pairs) -> None:
    """Gives the pairs the reference's log-probabilities, from the cache or from a pass before the policy is built."""
    sampler = job.sampler
    assert isinstance(sampler, PairSampler)
    started = time.perf_counter()
    cache = inputs.flags.cache_dir / folder
    frozen = replace(job, model=model_spec(reference.tuning, sampler))
    reference_pass = ReferencePass(inputs.run, frozen, setup, cache, sampler.max_tokens)
    for pairs in sets:
        if len(pairs.rows):
            pairs.reference = reference_pass.log_probs(pairs)
    how = f"were computed in {time.perf_counter() - started:.1f} s, into" if reference_pass.engine else "are read from"
    inputs.run.log.info(f"The reference's log-probabilities {how} {cache}.")
    reference_pass.free()


def validation_scores(trainer: Trainer, pairs: Pairs, batch_size: int) -> dict[str, float]:
    """The loss and the rewards as means over the pairs, whatever the batch size and ranks."""
    longest_first = np.argsort(-pairs.rows.lengths, kind="stable").tolist()
    load = partial(pairs.load, nll_scale=pairs.nll_scale(longest_first))
    sums = trainer.evaluate(chunks(longest_first, batch_size), load)
    return {name: total / len(pairs.rows) for name, total in sums.items() if name not in ("denominator", "items")}


def describe(flags: RlhfFlags, reference: Reference | None) -> str:
    """The banner's line."""
    parts = [f"Preferences: {flags.rlhf_type}, beta {flags.beta:g}"]
    if flags.nll_weight:
        parts.append(f"plus {flags.nll_weight:g} x the chosen replies' cross-entropy")
    if reference:
        parts.append(f"the reference is {reference.name}")
    return "; ".join(parts)


def train(flags: Flags) -> Generator[Step, None, None]:
    """Trains, and yields each step once it has been logged, validated and saved."""
    rlhf = flags.rlhf
    assert rlhf
    with open_inputs(flags) as inputs:
        run = inputs.run

        # A sample is a pair. Its prompt passes the model once, and a step's loss is the mean over its pairs.
        loss = partial(preference_loss, flags=rlhf)
        train_pairs = Pairs(inputs.train_rows, loss, rlhf.nll_on_prompt)
        val_pairs = Pairs(inputs.val_rows, loss, rlhf.nll_on_prompt)
        sampler = PairSampler(**vars(inputs.sampler), pairs=train_pairs)
        job = make_job(inputs, sampler, pair_model_spec(inputs.tuning, sampler))

        # Only DPO has a reference. It runs first and alone, so that memory never holds two models.
        reference = None
        if rlhf.rlhf_type == "dpo":
            reference = hub.rank_0_first(run.group.on_main, partial(Reference.of, inputs.tuning, inputs.flags))
            checksum = run.group.on_main(lambda: reference.checksum)
            job = replace(job, identity={**job.identity, "reference_checksum": checksum})
        job = replace(job, banner=replace(job.banner, lines=[describe(rlhf, reference), *job.banner.lines]))
        setup = plan_training(run, job)
        if reference and not run.options.dry_run:
            add_reference(inputs, job, setup, reference, f"reference-{checksum}", train_pairs, val_pairs)

        trainer = build_trainer(run, job, setup)
        batch_size = flags.train.per_device_eval_batch_size
        yield from fit(trainer, inputs, partial(validation_scores, trainer, val_pairs, batch_size))
