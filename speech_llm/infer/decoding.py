"""From text tokens to speech tokens: one text, several at once, or while the text still arrives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.infer.kv_cache import KVCache
from common.infer.sampling import require_finite
from speech_llm.compat.config import COSYVOICE_TOKENS_PER_SECOND, Hyperparameters, Sampling
from speech_llm.data.sequences import SOS, TASK
from speech_llm.models.fused import FusedSpeechModel

# The minimum and maximum of speech tokens for each text token.
FEWEST = 2
MOST = 20
GREEDY = Sampling(top_k=1, win_size=0)
FIRST_CAPACITY = 1023  # positions in the KV cache before it has to grow


@dataclass(frozen=True)
class Rules:
    """The constraints on generated speech tokens. The defaults are CosyVoice2's."""

    books: int = 1  # they take turns, and speech ends only after the last
    fewest: float = FEWEST
    most: int = MOST


COSYVOICE_RULES = Rules()


def rules_of(hparams: Hyperparameters) -> Rules:
    """The limits follow the codec's token rate. A size preset may read bytes, each shorter than two speech tokens."""
    scale = hparams.codec.spec.tokens_per_second / COSYVOICE_TOKENS_PER_SECOND
    fewest = 0 if hparams.backbone.model_size else FEWEST * scale
    return Rules(books=hparams.codec.books, fewest=fewest, most=round(MOST * scale))


def sample(logits: Tensor, earlier: Sequence[int], sampling: Sampling, rng: torch.Generator) -> int:
    """Repetition-aware sampling.

    Draws by top-k and top-p. If that token is frequent among the last of `earlier`, draws again from all tokens.
    """
    probabilities = logits.softmax(0)
    sorted_probabilities, sorted_tokens = probabilities.sort(descending=True, stable=True)
    top_probabilities = sorted_probabilities[: sampling.top_k]
    nucleus_size = 1 + int((top_probabilities.cumsum(0)[:-1] < sampling.top_p).sum())
    choice = torch.multinomial(top_probabilities[:nucleus_size], 1, generator=rng)
    token = int(sorted_tokens[choice])
    if sampling.win_size and earlier[-sampling.win_size :].count(token) >= sampling.win_size * sampling.tau_r:
        return int(torch.multinomial(probabilities, 1, generator=rng))
    return token


class Speaker:
    """Generates one utterance. `voice` is the speaker embedding [D]; without it, the SPK position gets zeros."""

    def __init__(
        self,
        model: FusedSpeechModel,
        voice: Tensor | None,
        sampling: Sampling,
        seed: int = 0,
        cached: bool = True,
        rules: Rules = COSYVOICE_RULES,
    ) -> None:
        self.model = model
        self.sampling = sampling
        self.rules = rules
        self.rng = torch.Generator().manual_seed(seed)
        self.special = model.llm_embedding.weight.detach()  # the embeddings of SOS and TASK
        self.cached = cached
        self.cache: KVCache | None = None  # made at the first token; `say_together` has its own
        self.inputs = [self.special[SOS]]  # the embedding of each position so far
        if model.lm.use_speaker_encoder:
            self.inputs.append(torch.zeros_like(self.special[SOS]) if voice is None else voice.detach())
        self.tokens: list[int] = []
        self.ended = False  # by EOS, and not by the limit

    def _append(self, table: Tensor, ids: Sequence[int]) -> None:
        """Appends these rows of an embedding table to the inputs."""
        self.inputs += [table.detach()[token] for token in ids]

    def _hidden(self) -> Tensor:
        """Runs the inputs that are not cached yet, and returns the last hidden state [D]."""
        if not self.cached:
            x = torch.stack(self.inputs)
            return self.model.llm.hidden_states(x[None])[0, -1]
        if self.cache is None:
            self.cache = KVCache(self.model.llm, 1, FIRST_CAPACITY)
        if len(self.inputs) > self.cache.capacity:  # the length of streamed text is not known beforehand
            self.cache = KVCache(self.model.llm, 1, 2 * len(self.inputs))
        new = torch.stack(self.inputs[self.cache.lengths[0] :])
        if len(new) == 1:
            return self.cache.step(new)[-1]
        return self.cache.extend(0, new)[-1]

    def choose(self, logits: Tensor, may_end: bool) -> bool:
        """Samples the next token and appends it. Returns False, and appends nothing, at EOS."""
        require_finite(logits)
        eos = self.model.lm.speech_token_size
        book_size = eos // self.rules.books
        book = len(self.tokens) % self.rules.books
        allowed = torch.zeros_like(logits, dtype=torch.bool)
        allowed[book * book_size : (book + 1) * book_size] = True
        allowed[eos] = may_end and book == 0
        token = sample(logits.masked_fill(~allowed, -math.inf), self.tokens, self.sampling, self.rng)
        self.ended = token == eos
        if not self.ended:
            self.tokens.append(token)
            self._append(self.model.speech_embedding.weight, [token])
        return not self.ended

    @torch.no_grad()
    def _next(self, may_end: bool) -> bool:
        return self.choose(self.model.logits(self._hidden()).cpu(), may_end)

    def may_end(self, text_length: int) -> bool:
        return len(self.tokens) >= max(1, self.rules.fewest * text_length)

    def is_done(self, text_length: int) -> bool:
        whole_frames = len(self.tokens) % self.rules.books == 0
        return self.ended or (whole_frames and len(self.tokens) >= self.rules.most * text_length)

    def begin_speech(self, text: Sequence[int], speech: Sequence[int]) -> None:
        """Appends the remaining text, TASK and the remaining prompt speech."""
        self._append(self.model.llm.embedding.weight, text)
        self._append(self.special, [TASK])
        self._append(self.model.speech_embedding.weight, speech)

    def _tail(self, text: Sequence[int], speech: Sequence[int], text_length: int) -> Iterator[int]:
        """Generates to the end, after the remaining text and prompt speech."""
        self.begin_speech(text, speech)
        while not self.is_done(text_length):
            if self._next(self.may_end(text_length)):
                yield self.tokens[-1]

    def say(
        self, text: Sequence[int], prompt_text: Sequence[int] = (), prompt_speech: Sequence[int] = ()
    ) -> Iterator[int]:
        """Generates in the unistream layout: all of the text, then all of the speech."""
        return self._tail([*prompt_text, *text], prompt_speech, len(text))

    def stream(
        self, pieces: Iterable[Sequence[int]], prompt_text: Sequence[int] = (), prompt_speech: Sequence[int] = ()
    ) -> Iterator[int]:
        """Generates in the bistream layout: a block of speech follows as soon as a block of text is there."""
        text_block, speech_block = self.model.lm.mix_ratio
        text = list(prompt_text)  # not fed yet
        speech = list(prompt_speech)
        text_length = 0  # without the prompt
        for piece in pieces:
            text.extend(piece)
            text_length += len(piece)
            while len(text) >= text_block:
                self._append(self.model.llm.embedding.weight, text[:text_block])
                # The prompt's speech fills the block as far as it goes; the rest is generated.
                given = speech[:speech_block]
                self._append(self.model.speech_embedding.weight, given)
                for _ in range(speech_block - len(given)):
                    self._next(may_end=False)
                    yield self.tokens[-1]
                text = text[text_block:]
                speech = speech[speech_block:]
        yield from self._tail(text, speech, text_length)


@torch.no_grad()
def say_together(
    speakers: Sequence[Speaker],
    texts: Sequence[Sequence[int]],
    prompt_text: Sequence[int] = (),
    prompt_speech: Sequence[int] = (),
) -> None:
    """`Speaker.say` for a batch. Each speaker has its own rng, and so gets the tokens that it would get alone."""
    model = speakers[0].model
    for speaker, text in zip(speakers, texts):
        speaker.begin_speech([*prompt_text, *text], prompt_speech)
    cache = KVCache(model.llm, len(speakers), max(len(speaker.inputs) for speaker in speakers))
    last_states = [cache.extend(row, torch.stack(speaker.inputs))[-1] for row, speaker in enumerate(speakers)]
    hidden = torch.stack(last_states)  # [B, D]
    while True:
        for speaker, text, logits in zip(speakers, texts, model.logits(hidden).cpu()):
            if not speaker.is_done(len(text)):
                speaker.choose(logits, speaker.may_end(len(text)))
        active = [not speaker.is_done(len(text)) for speaker, text in zip(speakers, texts)]
        if not any(active):
            return
        cache.reserve(max(cache.lengths) + 1)
        hidden = cache.step(torch.stack([speaker.inputs[-1] for speaker in speakers]), active)
