"""Times the scorecard beside lm-eval on a CPU, in fp32, and prints both programs' figures as JSON.

Both have their model loaded before the clock starts. lm-eval gets our malloc setting, and its best batch size.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, option, parse


@dataclass(frozen=True)
class Flags:
    """Flags."""

    text: Path = option(REQUIRED, "JSON lines with a `text`.", value="FILE")
    tasks: tuple[Path, ...] = option(REQUIRED, "JSON lines of question, choices and answer.", value="FILE")
    model: str = option("HuggingFaceTB/SmolLM2-135M", "A Hugging Face folder or hub id.")
    length: int = option(1024, "The window.", least=2, value="TOKENS")
    batch_sizes: tuple[int, ...] = option((1, 8), "lm-eval's, of which the fastest counts.", value="SIZE")


def lm_eval_tasks(text: Path, questions: Path) -> dict[str, dict[str, Any]]:
    """The two files as lm-eval's task configs."""
    import datasets

    def task(name: str, path: Path, metrics: Sequence[str], **config: Any) -> dict[str, Any]:
        records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        splits = datasets.DatasetDict(test=datasets.Dataset.from_list(records))
        metric_list = [{"metric": metric} for metric in metrics]
        return dict(config, task=name, custom_dataset=lambda **_: splits, test_split="test", metric_list=metric_list)

    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    fields = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    return {
        "text": task("text", text, ["bits_per_byte"], **rolling),
        "choices": task("choices", questions, ["acc", "acc_norm"], output_type="multiple_choice", **fields),
    }


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    begun = time.perf_counter()
    result = work()
    return time.perf_counter() - begun, result


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Flags, "scripts.bench.scorecard", __doc__, argv)
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from common.cluster.group import Group
    from common.cluster.host import keep_freed_memory
    from common.infer.inference import frozen_weights, open_decoder
    from common.models.model_folder import open_model
    from common.models.weights import decoder_config, read_weights
    from common.score.inputs import ScoreFlags, ScoreInputs
    from common.score.runners import WholeModel
    from common.score.scorecard import score
    from common.score.text_io import TextIO

    keep_freed_memory()
    folder = open_model(flags.model)
    runner = WholeModel(open_decoder(decoder_config(folder), read_weights(folder), "cpu", "fp32"), Group())
    peer = HFLM(pretrained=str(folder.path), device="cpu", dtype="float32", max_length=flags.length)
    evaluate = partial(lm_eval.simple_evaluate, peer, task_manager=TaskManager(include_defaults=False))
    parts = {"text": (ScoreFlags(text=(flags.text,)), lm_eval_tasks(flags.text, flags.tasks[0])["text"])}
    for path in flags.tasks:
        parts[path.stem] = (ScoreFlags(tasks=(str(path),)), lm_eval_tasks(flags.text, path)["choices"])
    results = {}
    for name, (score_flags, task) in parts.items():
        inputs = ScoreInputs.read(replace(score_flags, score_length=flags.length))
        with frozen_weights():
            seconds, ours = timed(partial(score, runner, TextIO.of(folder), inputs))
        peer_seconds = {}
        for peer.batch_size_per_gpu in flags.batch_sizes:
            peer_seconds[peer.batch_size], theirs = timed(partial(evaluate, tasks=[dict(task)], bootstrap_iters=10))
        results[name] = {
            "quintet": {"seconds": seconds, **ours},
            "lm-eval": {"seconds by batch size": peer_seconds, **theirs["results"][task["task"]]},
            "ratio of times": seconds / min(peer_seconds.values()),
        }
    log.say(json.dumps(results, indent=2))


if __name__ == "__main__":
    run_command(main)
