"""From text tokens to speech tokens, whole or while the text still arrives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from common.infer.kv_cache import Cache
from common.infer.sampling import require_finite
from quintet_kernels import Rows
from speech_llm.data.sequences import SOS, TASK
from speech_llm.formats.config import Sampling
from speech_llm.models.model import SpeechModel

FEWEST, MOST = 2, 20  # speech tokens for each text token
GREEDY = Sampling(top_k=1, win_size=0)
FIRST_CAPACITY = 1023


def sample(logits: Tensor, earlier: Sequence[int], s: Sampling, dice: torch.Generator) -> int:
    """Repetition-aware: a draw from the nucleus, made again from all tokens if it has been frequent lately."""
    probabilities = logits.softmax(0)
    likeliest, tokens = (x[: s.top_k] for x in probabilities.sort(descending=True, stable=True))
    count = 1 + int((likeliest.cumsum(0)[:-1] < s.top_p).sum())
    token = int(tokens[torch.multinomial(likeliest[:count], 1, generator=dice)])
    if s.win_size and earlier[-s.win_size :].count(token) >= s.win_size * s.tau_r:
        return int(torch.multinomial(probabilities, 1, generator=dice))
    return token


class Speaker:
    """One utterance in the making. `voice` is SPK [D]; a model with a speaker encoder gets zeros without it."""

    def __init__(
        self, model: SpeechModel, voice: Tensor | None, sampling: Sampling, seed: int = 0, cached: bool = True
    ) -> None:
        self.model, self.sampling, self.dice = model, sampling, torch.Generator().manual_seed(seed)
        self.special = model.llm_embedding.weight.detach()
        self.cache = Cache(model.llm, 1, FIRST_CAPACITY) if cached else None
        self.inputs = [self.special[SOS]]
        if model.lm.use_speaker_encoder:
            self.inputs.append(torch.zeros_like(self.special[SOS]) if voice is None else voice.detach())
        self.tokens: list[int] = []
        self.ended = False  # by EOS, and not by the limit

    def _feed(self, table: Tensor, ids: Sequence[int]) -> None:
        self.inputs += [table.detach()[one] for one in ids]

    def _hidden(self) -> Tensor:
        if self.cache is None:
            x = torch.stack(self.inputs)
            return self.model.llm(x, Rows.uniform(1, len(x), x.device))[-1]
        if len(self.inputs) > self.cache.capacity:  # the length of streamed text is not known beforehand
            self.cache = Cache(self.model.llm, 1, 2 * len(self.inputs))
        new = torch.stack(self.inputs[self.cache.lengths[0] :])
        return (self.cache.step(new) if len(new) == 1 else self.cache.extend(0, new))[-1]

    @torch.no_grad()
    def _next(self, may_end: bool) -> bool:
        """Adds a token, unless it is EOS."""
        logits = self.model.logits(self._hidden()).cpu()
        require_finite(logits)
        eos = self.model.lm.speech_token_size
        first_forbidden = eos + 1 if may_end else eos
        logits[first_forbidden:] = -math.inf
        token = sample(logits, self.tokens, self.sampling, self.dice)
        self.ended = token == eos
        if not self.ended:
            self.tokens.append(token)
            self._feed(self.model.speech_embedding.weight, [token])
        return not self.ended

    def _tail(self, text: Sequence[int], speech: Sequence[int], length: int) -> Iterator[int]:
        self._feed(self.model.llm.embedding.weight, text)
        self._feed(self.special, [TASK])
        self._feed(self.model.speech_embedding.weight, speech)
        while len(self.tokens) < MOST * length and self._next(len(self.tokens) >= FEWEST * length):
            yield self.tokens[-1]

    def say(
        self, text: Sequence[int], prompt_text: Sequence[int] = (), prompt_speech: Sequence[int] = ()
    ) -> Iterator[int]:
        """The unistream layout."""
        return self._tail([*prompt_text, *text], prompt_speech, len(text))

    def stream(
        self, pieces: Iterable[Sequence[int]], prompt_text: Sequence[int] = (), prompt_speech: Sequence[int] = ()
    ) -> Iterator[int]:
        """The bistream layout: a block of speech follows as soon as a block of text is there."""
        (n, m), text, given, length = self.model.lm.mix_ratio, list(prompt_text), list(prompt_speech), 0
        for piece in pieces:
            text, length = [*text, *piece], length + len(piece)
            while len(text) >= n:
                self._feed(self.model.llm.embedding.weight, text[:n])
                self._feed(self.model.speech_embedding.weight, given[:m])
                for _ in range(m - len(given[:m])):
                    self._next(may_end=False)
                    yield self.tokens[-1]
                text, given = text[n:], given[m:]
        yield from self._tail(text, given, length)
