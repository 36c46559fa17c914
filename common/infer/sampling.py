"""Choosing the next token of each row from logits [B, V]."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from common.cli.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0


def require_finite(logits: Tensor) -> None:
    """Refuses NaN and infinity, from which sampling would pick token 0 as if the model had chosen it."""
    if logits.isfinite().logical_not().any():
        raise UserError("the model's outputs are not finite. Use an earlier checkpoint or a wider --precision.")


def probabilities(logits: Tensor, sampling: Sampling, seen: Tensor | None = None) -> Tensor:
    """In this order: the penalty on the tokens `seen` (bool [B, V]), temperature, top-k, top-p.

    The token that crosses p stays. Forbid a token by setting its logit to -inf.
    """
    logits = logits.float()
    penalty = sampling.repetition_penalty
    if seen is not None and penalty != 1:
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampling.temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    logits = (logits - logits.amax(1, keepdim=True)) / sampling.temperature
    if not sampling.top_k and sampling.top_p >= 1:
        return logits.softmax(1)

    vocab_size = logits.shape[1]
    top_logits, top_ids = logits.topk(min(sampling.top_k or vocab_size, vocab_size))
    probs = top_logits.softmax(1)
    if sampling.top_p < 1:
        nucleus_mask = probs.cumsum(1)[:, :-1] < sampling.top_p  # judged by the mass before each token
        probs[:, 1:] *= nucleus_mask
    return torch.zeros_like(logits).scatter_(1, top_ids, probs / probs.sum(1, keepdim=True))


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor, seen: Tensor | None = None) -> Tensor:
    """One id a row, from one number in [0, 1) a row: with its own numbers, a row does not depend on its batch."""
    require_finite(logits.amax(1))  # forbidden tokens are -inf, but a NaN shows in a row's maximum
    probs = probabilities(logits, sampling, seen)
    # Inverse transform sampling: the first possible token whose cumulative probability passes the threshold.
    cumulative = probs.double().cumsum(1)
    threshold = uniforms.to(cumulative)[:, None] * cumulative[:, -1:]
    candidates = (cumulative > threshold) & (probs > 0)
    return candidates.byte().argmax(1)
