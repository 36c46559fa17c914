"""From text tokens to speech tokens, on the shared engine: one text, many at once, or while the text still arrives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from common.data.sampler import seed_of
from common.infer import sampling as shared
from common.infer.generation import Engine, Request
from common.infer.sampling import Automaton
from speech_llm.compat.config import COSYVOICE_TOKENS_PER_SECOND, Hyperparameters, Sampling
from speech_llm.data.sequences import SOS, TASK
from speech_llm.models.fused import FusedSpeechModel

# The minimum and maximum of speech tokens for each text token.
FEWEST = 2
MOST = 20
GREEDY = Sampling(top_k=1, win_size=0)


@dataclass(frozen=True)
class Rules:
    """The constraints on generated speech tokens. The defaults are CosyVoice2's."""

    books: int = 1  # they take turns
    fewest: float = FEWEST
    most: int = MOST

    def in_whole_frames(self, tokens: float) -> int:
        """A number of tokens, rounded up."""
        return self.books * math.ceil(tokens / self.books)


COSYVOICE_RULES = Rules()


def rules_of(hparams: Hyperparameters) -> Rules:
    """The limits follow the codec's token rate. A size preset may read bytes, each shorter than two speech tokens."""
    scale = hparams.codec.spec.tokens_per_second / COSYVOICE_TOKENS_PER_SECOND
    fewest = 0 if hparams.backbone.model_size else FEWEST * scale
    return Rules(books=hparams.codec.books, fewest=fewest, most=round(MOST * scale))


def book_automaton(books: int, eos: int, classes: int) -> Automaton:
    """State b allows the codes of book b, and EOS.

    EOS is allowed inside a frame too, and that frame is then dropped. Were it masked there, the model's wish to end
    would go to more speech.
    """
    states = torch.arange(books)[:, None]
    tokens = torch.arange(classes)
    is_in_book = (tokens < eos) & (tokens // (eos // books) == states)
    return Automaton(allowed=is_in_book | (tokens == eos), next_state=((states + 1) % books).expand(-1, classes))


def engine_sampling(sampling: Sampling) -> shared.Sampling:
    """CosyVoice's repetition-aware sampling. Its top-p counts the probability of all tokens, not of the top k."""
    return shared.Sampling(
        temperature=0 if sampling.top_k == 1 else 1,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        top_p_first=True,
        repetition_window=sampling.win_size,
        repetition_share=sampling.tau_r,
    )


class Prompt(NamedTuple):
    """What gives an utterance its voice: a speaker embedding, and speech to continue."""

    voice: Tensor | None = None  # [D]; without it, the SPK position gets zeros
    text: Sequence[int] = ()
    speech: Sequence[int] = ()


NO_PROMPT = Prompt()


class Speech(NamedTuple):
    tokens: list[int]
    ended: bool  # by EOS, and not by the limit


class Uncached:
    """For --no_cache: an embedding and a head that ignore the engine's KV cache, and run the whole sequence again."""

    def __init__(self, model: FusedSpeechModel) -> None:
        self.model = model
        self.inputs = torch.empty(0)  # [T, D]

    def embed(self, ids: Tensor) -> Tensor:
        x = self.model.speech_embedding(ids)
        self.inputs = torch.cat([self.inputs, x])
        return x

    def head(self, cached_hidden: Tensor) -> Tensor:
        return self.model.logits(self.model.llm.hidden_states(self.inputs[None])[:, -1])


class Speaker:
    """Generates up to `rows` utterances at once. Each starts from `seed`, and so gets the tokens that it gets alone."""

    def __init__(
        self,
        model: FusedSpeechModel,
        sampling: Sampling,
        rules: Rules = COSYVOICE_RULES,
        seed: int = 0,
        rows: int = 1,
        cached: bool = True,
    ) -> None:
        self.model = model
        self.rules = rules
        self.seed = seed
        self.eos = model.lm.speech_token_size
        self.uncached = None if cached else Uncached(model)
        self.engine = Engine(
            model.llm,
            rows if cached else 1,
            engine_sampling(sampling),
            stop_ids=[self.eos],
            automaton=book_automaton(rules.books, self.eos, model.lm.classes),
            embed=self.uncached.embed if self.uncached else model.speech_embedding,
            head=self.uncached.head if self.uncached else model.logits,
        )
        self.last = Speech([], ended=False)  # of `say` or `stream`, as far as it has come

    def _embedded(self, special: Sequence[int] = (), text: Sequence[int] = (), speech: Sequence[int] = ()) -> Tensor:
        """The inputs [T, D] of text, then SOS or TASK, then speech."""
        model = self.model
        parts = ((model.llm.embedding, text), (model.llm_embedding, special), (model.speech_embedding, speech))
        return torch.cat([table.weight.detach()[list(ids)].float() for table, ids in parts])

    def _opening(self, voice: Tensor | None) -> Tensor:
        """SOS, and SPK if the model has a speaker encoder."""
        sos = self._embedded([SOS])
        if not self.model.lm.use_speaker_encoder:
            return sos
        return torch.cat([sos, torch.zeros_like(sos) if voice is None else voice.detach().view_as(sos)])

    def _request(self, inputs: Tensor, said: Sequence[int], fewest: int, most: int, reused: int = 0) -> Request:
        """For `fewest` to `most` tokens after those `said` so far."""
        if self.uncached:
            self.uncached.inputs = inputs
        return Request(
            inputs,
            max_new_tokens=most,
            min_new_tokens=max(0, fewest),
            seed=seed_of(self.seed, len(said)),
            state=len(said) % self.rules.books,
            seen=list(said),
            reused=reused,
        )

    def _limits(self, text_length: int) -> tuple[int, int]:
        """The fewest and the most tokens of an utterance."""
        rules = self.rules
        fewest = max(1, rules.fewest * text_length)
        return rules.in_whole_frames(fewest), rules.in_whole_frames(rules.most * text_length)

    def _unistream(self, text: Sequence[int], prompt: Prompt) -> Request:
        """All of the text, then all of the speech."""
        rest = self._embedded([TASK], [*prompt.text, *text], prompt.speech)
        return self._request(torch.cat([self._opening(prompt.voice), rest]), [], *self._limits(len(text)))

    def _speech(self, ids: Sequence[int]) -> Speech:
        """The whole frames among the engine's ids."""
        ended = bool(ids) and ids[-1] == self.eos
        count = len(ids) - ended
        return Speech(list(ids[: count - count % self.rules.books]), ended)

    def _whole_frames(self, ids: Iterable[int]) -> Iterator[int]:
        """Passes on each frame's tokens once it is whole."""
        so_far = []
        self.last = Speech([], ended=False)
        for token in ids:
            so_far.append(token)
            passed = len(self.last.tokens)
            self.last = self._speech(so_far)
            yield from self.last.tokens[passed:]

    def say_all(self, utterances: Iterable[tuple[Sequence[int], Prompt]]) -> Iterator[Speech]:
        """The speech of each text, in order."""
        requests = (self._unistream(text, prompt) for text, prompt in utterances)
        return map(self._speech, self.engine.complete(requests))

    def say(self, text: Sequence[int], prompt: Prompt = NO_PROMPT) -> Iterator[int]:
        """The tokens of one text, as they come."""
        return self._whole_frames(self.engine.stream(self._unistream(text, prompt)))

    def stream(self, pieces: Iterable[Sequence[int]], prompt: Prompt = NO_PROMPT) -> Iterator[int]:
        """Generates in the bistream layout: a block of speech follows as soon as a block of text is there."""
        return self._whole_frames(self._bistream(pieces, prompt))

    def _bistream(self, pieces: Iterable[Sequence[int]], prompt: Prompt) -> Iterator[int]:
        text_block, speech_block = self.model.lm.mix_ratio
        text = list(prompt.text)  # not fed yet
        speech = list(prompt.speech)
        text_length = 0  # without the prompt
        inputs = self._opening(prompt.voice)
        reused = 0  # the inputs that the engine has seen
        said: list[int] = []
        for piece in pieces:
            text.extend(piece)
            text_length += len(piece)
            while len(text) >= text_block:
                # The prompt's speech fills the block as far as it goes; the rest is generated.
                given = speech[:speech_block]
                inputs = torch.cat([inputs, self._embedded(text=text[:text_block], speech=given)])
                missing = speech_block - len(given)
                if missing:
                    for token in self.engine.stream(self._request(inputs, said, missing, missing, reused)):
                        said.append(token)
                        yield token
                    inputs = torch.cat([inputs, self._embedded(speech=said[-missing:])])
                    reused = len(inputs)
                text = text[text_block:]
                speech = speech[speech_block:]

        # The rest is as in the unistream layout.
        fewest, most = self._limits(text_length)
        most = max(most, self.rules.in_whole_frames(len(said)))
        fewest = max(fewest, self.rules.in_whole_frames(len(said)))
        if most > len(said):
            inputs = torch.cat([inputs, self._embedded([TASK], text, speech)])
            yield from self.engine.stream(self._request(inputs, said, fewest - len(said), most - len(said), reused))
