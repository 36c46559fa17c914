"""Choosing the next token of each row from logits [B, V]."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.infer.kv_cache import on_device
from quintet_kernels.reference import argmax

NOT_FINITE = -1  # in place of an id, from logits that allow no choice


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    top_p_first: bool = False  # p is a share of all tokens' probability, as in CosyVoice, and not of the top k's
    # Repetition-aware sampling, as in VALL-E 2 and CosyVoice: a token that makes up `repetition_share` of the last
    # `repetition_window` tokens is drawn again, without top-k and top-p. A window of 0 is off.
    repetition_window: int = 0
    repetition_share: float = 0.1


@dataclass(frozen=True)
class Automaton:
    """Which tokens may come next, as a finite automaton with S states. It runs on the device."""

    allowed: Tensor  # bool [S, V]
    next_state: Tensor | None = None  # int64 [S, V]; without it the state stays

    @staticmethod
    def of_ids(ids: Iterable[int], vocab_size: int) -> Automaton:
        """One state, which allows these ids."""
        allowed = torch.zeros(1, vocab_size, dtype=torch.bool)
        allowed[0, torch.tensor(list(ids))] = True
        return Automaton(allowed)


def not_finite_error() -> UserError:
    return UserError("the model's outputs are not finite. Use an earlier checkpoint or a wider --precision.")


def require_finite(logits: Tensor) -> None:
    """Refuses NaN and infinity, from which sampling would pick token 0 as if the model had chosen it."""
    if logits.isfinite().logical_not().any():
        raise not_finite_error()


def _penalised(logits: Tensor, sampling: Sampling, seen: Tensor | None) -> Tensor:
    logits = logits.float()
    penalty = sampling.repetition_penalty
    if seen is None or penalty == 1:
        return logits
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def probabilities(logits: Tensor, sampling: Sampling, seen: Tensor | None = None) -> Tensor:
    """In this order: the penalty on the tokens `seen` (bool [B, V]), temperature, top-k, top-p.

    The token that crosses p stays. Forbid a token by setting its logit to -inf.
    """
    logits = _penalised(logits, sampling, seen)
    if sampling.temperature == 0:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1.0)
    logits = (logits - logits.amax(1, keepdim=True)) / sampling.temperature
    if not sampling.top_k and sampling.top_p >= 1:
        return logits.softmax(1)

    vocab_size = logits.shape[1]
    top_logits, top_ids = logits.topk(min(sampling.top_k or vocab_size, vocab_size))
    probs = top_logits.softmax(1)
    if sampling.top_p < 1:
        shares = logits.softmax(1).gather(1, top_ids) if sampling.top_p_first else probs
        nucleus_mask = shares.cumsum(1)[:, :-1] < sampling.top_p  # judged by the mass before each token
        probs[:, 1:] *= nucleus_mask
    return torch.zeros_like(logits).scatter_(1, top_ids, probs / probs.sum(1, keepdim=True))


def _draw(logits: Tensor, sampling: Sampling, uniforms: Tensor, seen: Tensor | None) -> Tensor:
    if sampling.temperature == 0:
        return argmax(_penalised(logits, sampling, seen))
    probs = probabilities(logits, sampling, seen)
    # Inverse transform sampling: the first possible token whose cumulative probability passes the threshold.
    cumulative = probs.double().cumsum(1)
    threshold = uniforms.to(cumulative)[:, None] * cumulative[:, -1:]
    candidates = (cumulative > threshold) & (probs > 0)
    return argmax(candidates.byte())


def sample(logits: Tensor, sampling: Sampling, uniforms: Tensor, seen: Tensor | None = None) -> Tensor:
    """One id a row, from one number in [0, 1) a row: with its own numbers, a row does not depend on its batch."""
    require_finite(logits.amax(1))  # forbidden tokens are -inf, but a NaN shows in a row's maximum
    return _draw(logits, sampling, uniforms, seen)


class Sampler:
    """Sampling for the rows of a batch, with what it must remember of each. It never waits for the device."""

    def __init__(
        self, sampling: Sampling, rows: int, stop_ids: Collection[int], automaton: Automaton, device: torch.device
    ) -> None:
        self.sampling = sampling
        self.draws = 2 if sampling.repetition_window else 1  # random numbers for each token
        self.forbidden = (~automaton.allowed).to(device)
        self.forbids = not automaton.allowed.all()
        self.next_state = None if automaton.next_state is None else automaton.next_state.to(device)
        vocab_size = automaton.allowed.shape[1]
        self.is_stop = torch.isin(torch.arange(vocab_size), torch.tensor(list(stop_ids), dtype=torch.long)).to(device)
        self.states = torch.zeros(rows, dtype=torch.long, device=device)
        self.seen = torch.zeros(rows, vocab_size, dtype=torch.bool, device=device)
        self.recent = torch.zeros(rows, sampling.repetition_window, dtype=torch.long, device=device)

    def begin(self, row: int, seen: Sequence[int], state: int) -> None:
        device = self.states.device
        window = self.sampling.repetition_window
        self.states[row].fill_(state)
        if self.sampling.repetition_penalty != 1:
            self.seen[row].zero_()
            self.seen[row].index_fill_(0, on_device(seen, device), True)
        if window:
            self.recent[row] = on_device([*[-1] * window, *seen][-window:], device)

    def __call__(self, rows: Tensor, logits: Tensor, uniforms: Tensor, may_stop: Tensor | None) -> Tensor:
        """The next id of each of `rows`, or `NOT_FINITE`. `uniforms` is [rows, draws], and `may_stop` bool [rows]."""
        sampling = self.sampling
        is_finite = logits.sum(1).isfinite()
        states = self.states[rows]
        if self.forbids:
            logits = logits.masked_fill(self.forbidden[states], -torch.inf)
        if may_stop is not None:
            logits = logits.masked_fill(self.is_stop & ~may_stop[:, None], -torch.inf)
        is_finite &= logits.amax(1).isfinite()  # or nothing is allowed

        seen = self.seen[rows] if sampling.repetition_penalty != 1 else None
        ids = _draw(logits, sampling, uniforms[:, 0], seen)
        if sampling.repetition_window:
            recent = self.recent[rows]
            repeats = (recent == ids[:, None]).sum(1) >= sampling.repetition_window * sampling.repetition_share
            ids = torch.where(repeats, _draw(logits, Sampling(), uniforms[:, 1], None), ids)
            self.recent[rows] = torch.cat([recent[:, 1:], ids[:, None]], dim=1)

        if seen is not None:
            self.seen[rows] = seen.scatter_(1, ids[:, None], True)
        if self.next_state is not None:
            self.states[rows] = self.next_state[states, ids]
        return ids.masked_fill(~is_finite, NOT_FINITE)
