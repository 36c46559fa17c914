"""Decoding one step at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from common.infer.kv_cache import KVCache
from common.infer.sampling import Sampling, require_finite, sample
from common.models.fused_decoder import FusedDecoder


class DecodingLoop:
    """Generates several sequences at once. The caller owns the stopping rule and the random numbers:

        loop.prefill(0, prompt)
        while ...:
            ids = loop.sample(uniforms)
            loop.append(ids)

    Only the first `vocab_size` ids are ever chosen. The repetition penalty acts on the ids in `penalised` (bool [V]),
    by default on all. With `on_host`, logits are sampled on the CPU, which for a small V is sooner than on a GPU.
    """

    def __init__(
        self,
        model: FusedDecoder,
        cache: KVCache,
        sampling: Sampling,
        *,
        vocab_size: int | None = None,
        penalised: Tensor | None = None,
        on_host: bool = False,
    ) -> None:
        self.model = model
        self.cache = cache
        self.sampling = sampling
        self.vocab_size = vocab_size or model.config.vocab_size
        self.device = torch.device("cpu") if on_host else cache.device
        self.penalised = None if penalised is None else penalised.to(self.device)
        rows = len(cache.lengths)
        # Each row's last hidden state [B, D], and the ids that it has had [B, V].
        self.hidden = torch.zeros(rows, model.config.hidden_size, dtype=model.plan.dtype, device=cache.device)
        self.seen = torch.zeros(rows, self.vocab_size, dtype=torch.bool, device=self.device)

    def prefill(self, row: int, prompt: Sequence[int], cached: int = 0) -> None:
        """Starts a row from `prompt`, whose first `cached` ids it holds already. The prompt's ids count as seen."""
        ids = torch.tensor(prompt, device=self.device)
        self.cache.truncate(row, cached)
        self.hidden[row] = self.cache.extend(row, ids[cached:])[-1]
        self.seen[row] = False
        self.seen[row, ids] = True

    @torch.no_grad()
    def sample(self, uniforms: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Each row's next id [B], from its own number in [0, 1), among those `allowed` (bool [V] or [B, V]).

        Logits that are not finite are a UserError.
        """
        with self.cache.weight_cache():
            logits = self.model.logits(self.hidden)
        logits = logits[:, : self.vocab_size].to(self.device)
        require_finite(logits)
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -torch.inf)
        seen = self.seen if self.penalised is None else self.seen & self.penalised
        ids = sample(logits, self.sampling, uniforms, seen)
        self.seen.scatter_(1, ids[:, None], True)
        return ids

    def append(self, ids: Tensor, active: Sequence[bool] | None = None) -> None:
        """Appends one id to each row. A row that is not `active` keeps its tokens, and its next sample is void."""
        self.hidden = self.cache.step(ids, active)
