"""The scores of one model, under flat keys such as `text/NAME/bits_per_byte` and `tasks/NAME/acc`.

Text and multiple choice are scored as lm-eval scores them.
"""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from common.cli.errors import UserError
from common.data.sampler import seed_of
from common.infer.generation import Request
from common.infer.sampling import Sampling
from common.models.fused_decoder import FusedDecoder
from common.score.inputs import LONGEST_WINDOW, Message, Question, ScoreFlags, ScoreInputs
from common.score.runners import Continuation, Decoding, Runner, ThroughForward, WholeModel
from common.score.text_io import TextIO

if TYPE_CHECKING:
    from common.train.loop import Trainer

SAMPLES = "prompts/samples"  # the one score that is no number
LOGGED_SAMPLES = 2
LOGGED_CHARACTERS = 200


def repeated_trigrams(text: str) -> float:
    """The share of a text's word 3-grams that have occurred in it before. Words compare across tokenizers."""
    words = text.split()
    trigrams = list(zip(words, words[1:], words[2:]))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def _mean_with_error(name: str, values: Sequence[float]) -> dict[str, float]:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return {name: statistics.fmean(values), f"{name}_stderr": error}


class Scorer:
    """A model that is asked in text."""

    def __init__(self, runner: Runner, text_io: TextIO, flags: ScoreFlags) -> None:
        self.runner = runner
        self.text_io = text_io
        self.flags = flags
        self.window = flags.score_length or min(text_io.context, LONGEST_WINDOW)

    def _windows(self, document: str) -> Iterator[Continuation]:
        """Each token is scored once. The last window reaches back, so that it is as long as the others."""
        ids = (self.text_io.prefix_id, *self.text_io.encode(document))
        for first in range(1, len(ids), self.window):
            end = min(first + self.window, len(ids))
            yield Continuation(ids[max(0, end - 1 - self.window) : first], ids[first:end])

    def document_log_likelihoods(self, documents: Sequence[str]) -> list[float]:
        windows = [list(self._windows(document)) for document in documents]
        scores = iter(self.runner.log_likelihoods([window for of_document in windows for window in of_document]))
        return [math.fsum(next(scores) for _ in of_document) for of_document in windows]

    def _continuation(self, context: str, continuation: str) -> Continuation:
        """Both are tokenised as one text, which is then cut where the context alone would end."""
        context_ids = self.text_io.context_ids(context.rstrip())
        targets = self.text_io.encode(context + continuation)[len(self.text_io.encode(context.rstrip())) :]
        targets = targets or self.text_io.encode(continuation)  # it has merged into the context's last token
        if not 0 < len(targets) <= self.window:
            raise UserError(
                f"the choice {continuation[:40]!r} has {len(targets):,} tokens, but must have 1 to {self.window:,}."
            )
        return Continuation(tuple(context_ids[len(targets) - self.window - 1 :]), tuple(targets))

    def log_likelihoods(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Of each continuation after its context. A context that is too long loses its start."""
        return self.runner.log_likelihoods([self._continuation(*pair) for pair in pairs])

    def are_greedy(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """Whether greedy decoding gives each continuation."""
        items = [self._continuation(*pair) for pair in pairs]
        requests = [Request(item.context, len(item.targets)) for item in items]
        decoding = Decoding(Sampling(0), (), self.text_io.known_ids, self.flags.score_batch_size)
        return [tuple(reply) == item.targets for reply, item in zip(self.runner.replies(requests, decoding), items)]

    def replies(self, prompts: Sequence[list[int]], sampling: Sampling, max_tokens: int) -> list[list[int]]:
        """A reply stops at the model's context. A prompt that would fill it keeps half of it, from its end."""
        context = self.text_io.context
        requests = []
        for number, prompt in enumerate(prompts):
            ids = prompt if len(prompt) < context else prompt[-(context // 2) :]
            requests.append(Request(ids, min(max_tokens, context - len(ids)), seed_of("reply", number)))
        decoding = Decoding(sampling, self.text_io.stop_ids, self.text_io.known_ids, self.flags.score_batch_size)
        return self.runner.replies(requests, decoding)

    def text_of(self, reply: list[int]) -> str:
        return self.text_io.decode([token for token in reply if token not in self.text_io.stop_ids])


def bits_per_byte(scorer: Scorer, documents: Sequence[str]) -> float:
    nats = -math.fsum(scorer.document_log_likelihoods(documents))
    return nats / math.log(2) / sum(len(document.encode()) for document in documents)


def multiple_choice(scorer: Scorer, questions: Sequence[Question]) -> dict[str, float]:
    """`acc` takes the likeliest choice, and `acc_norm` the likeliest for each of its characters."""
    pairs = [(question.text, f" {choice}") for question in questions for choice in question.choices]
    scores = iter(scorer.log_likelihoods(pairs))
    right = []
    right_by_length = []
    for question in questions:
        likelihoods = np.array([next(scores) for _ in question.choices])
        lengths = np.array([len(choice) for choice in question.choices])
        right.append(float(likelihoods.argmax() == question.answer))
        right_by_length.append(float((likelihoods / lengths).argmax() == question.answer))
    return _mean_with_error("acc", right) | _mean_with_error("acc_norm", right_by_length)


def reply_scores(scorer: Scorer, prompts: Sequence[list[Message]]) -> dict[str, Any]:
    """Greedy, and under the model's own sampling: the replies that end, their repetition and their mean length."""
    prompt_ids = [scorer.text_io.prompt_ids(messages) for messages in prompts]
    greedy = Sampling(temperature=0)
    own = Sampling(**scorer.text_io.sampling)
    replies = {"greedy": scorer.replies(prompt_ids, greedy, scorer.flags.reply_tokens)}
    is_greedy = own.temperature == 0 and own.repetition_penalty == 1
    replies["sampled"] = replies["greedy"] if is_greedy else scorer.replies(prompt_ids, own, scorer.flags.reply_tokens)

    scores: dict[str, Any] = {}
    samples = [{"prompt": messages[-1]["content"]} for messages in prompts]
    for kind, of_kind in replies.items():
        texts = [scorer.text_of(reply) for reply in of_kind]
        scores[f"prompts/{kind}/ended"] = statistics.fmean(reply[-1] in scorer.text_io.stop_ids for reply in of_kind)
        scores[f"prompts/{kind}/repeated_3grams"] = statistics.fmean(map(repeated_trigrams, texts))
        scores[f"prompts/{kind}/characters"] = statistics.fmean(map(len, texts))
        scores[f"prompts/{kind}/tokens"] = statistics.fmean(map(len, of_kind))
        for sample, text in zip(samples, texts):
            sample[kind] = text
    return scores | {SAMPLES: samples}


def check_task_names(inputs: ScoreInputs) -> None:
    """Refuses a name that lm-eval does not know, before any time is spent on a model."""
    if inputs.task_names:
        from common.score import harness

        harness.require_known(inputs.task_names)


def score(runner: Runner, text_io: TextIO, inputs: ScoreInputs) -> dict[str, Any]:
    scorer = Scorer(runner, text_io, inputs.flags)
    scores: dict[str, Any] = {}
    for name, documents in inputs.texts.items():
        scores[f"text/{name}/bits_per_byte"] = bits_per_byte(scorer, documents)
    for name, questions in inputs.tasks.items():
        scores |= {f"tasks/{name}/{key}": value for key, value in multiple_choice(scorer, questions).items()}
    if inputs.task_names:
        from common.score import harness

        scores |= harness.score_tasks(scorer, inputs.task_names)
    if inputs.prompts:
        scores |= reply_scores(scorer, inputs.prompts)
    return scores


def runner_of(trainer: Trainer) -> Runner:
    """For the model in training. Use it inside `trainer.engine.evaluating()`."""
    engine = trainer.engine
    if isinstance(engine.model, FusedDecoder) and not engine.sharded:
        return WholeModel(engine.model, engine.group)
    return ThroughForward(engine)


def log_scores(trainer: Trainer, text_io: TextIO, inputs: ScoreInputs) -> dict[str, Any]:
    """Scores the model in training, for metrics.jsonl, the trackers and the log. All ranks call it."""
    with trainer.logger.off_the_clock(), trainer.engine.evaluating():
        scores = score(runner_of(trainer), text_io, inputs)
    numbers = {key: value for key, value in scores.items() if key != SAMPLES}
    trainer.log(scores, scalars=numbers)
    shown = [f"{key} {value:.4g}" for key, value in numbers.items() if not key.endswith("_stderr")]
    trainer.run.log.info(f"Scores at step {trainer.progress.step}: {' | '.join(shown)}")
    for sample in scores.get(SAMPLES, [])[:LOGGED_SAMPLES]:
        short = {key: text[:LOGGED_CHARACTERS] for key, text in sample.items()}
        trainer.run.log.info(f"Sample: {json.dumps(short, ensure_ascii=False)}")
    return scores
