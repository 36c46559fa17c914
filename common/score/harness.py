"""lm-eval's own tasks, such as KoBEST's. The library builds the prompts and the metrics, and our model answers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import lm_eval
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from common.cli.errors import UserError, nearest
from common.infer.sampling import Sampling

if TYPE_CHECKING:
    from common.score.scorecard import Scorer

MAX_GENERATED = 256  # lm-eval's default


class _Model(LM):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Where a document has one continuation, as in LAMBADA, lm-eval also asks if greedy decoding gives it."""
        pairs = [request.args for request in requests]
        per_document = Counter((request.task_name, request.doc_id) for request in requests)
        asked = [number for number, one in enumerate(requests) if per_document[one.task_name, one.doc_id] == 1]
        greedy = dict(zip(asked, self.scorer.are_greedy([pairs[number] for number in asked])))
        is_greedy = [greedy.get(number, False) for number in range(len(pairs))]
        return list(zip(self.scorer.log_likelihoods(pairs), is_greedy))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return self.scorer.document_log_likelihoods([request.args[0] for request in requests])

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        options = [request.args[1] for request in requests]
        if any(option.get("do_sample") for option in options):
            raise UserError("--tasks: a task that samples its answers is not implemented.")
        limits = [option.get("max_gen_toks", MAX_GENERATED) for option in options]
        prompts = [self.scorer.text_io.context_ids(request.args[0]) for request in requests]
        answers = []
        for reply, limit, option in zip(self.scorer.replies(prompts, Sampling(0), max(limits)), limits, options):
            text = self.scorer.text_of(reply[:limit])
            ends = option.get("until", [])
            for end in filter(None, [ends] if isinstance(ends, str) else ends):
                text = text.partition(end)[0]
            answers.append(text)
        return answers


@functools.cache
def _task_manager() -> Any:
    return TaskManager()


def require_known(names: Sequence[str]) -> None:
    known = _task_manager().all_tasks
    for name in names:
        if name not in known:
            raise UserError(f"--tasks {name} is neither a file nor a task of lm-eval.{nearest(name, known)}")


def score_tasks(scorer: Scorer, names: Sequence[str]) -> dict[str, float]:
    """Every metric of the tasks, and of a group's members. Each rank builds the requests, and they share the passes."""
    unseeded = dict.fromkeys(["random_seed", "numpy_random_seed", "torch_random_seed"])  # a run's rngs stay as they are
    try:
        with contextlib.redirect_stdout(sys.stderr):
            output = lm_eval.simple_evaluate(
                model=_Model(scorer),
                tasks=list(names),
                limit=scorer.flags.score_limit,
                task_manager=_task_manager(),
                log_samples=False,
                **unseeded,
            )
    except OSError as error:  # the data sets come from the hub
        raise UserError(f"--tasks {' '.join(names)}: lm-eval could not load its data: {error}") from None
    scores = {}
    for task, metrics in output["results"].items():
        for key, value in metrics.items():
            if "," in key and isinstance(value, (int, float)):  # a metric, and after the comma its filter
                scores[f"tasks/{task}/{key.removesuffix(',none')}"] = float(value)
    return scores
