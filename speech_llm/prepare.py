"""Checks a corpus, prints its hours, speakers and problems as JSON, and writes train.list and cv.list."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io import files
from speech_llm.data.sources import Recording, expand, recording
from speech_llm.formats.config import read_config
from speech_llm.settings import INDEX_WORKERS

if TYPE_CHECKING:
    from speech_llm.data.selection import Corpus


@dataclass(frozen=True)
class Prepare:
    """The corpus and the lists."""

    data: tuple[Path, ...] = option(REQUIRED, "Folders, recordings, list files, JSON indexes or Parquet shards.")
    output_dir: Path = option(REQUIRED, "For train.list, cv.list, report.json, problems.txt and the index.")
    config: str = option("config", "The config or preset whose filter is applied.")
    qwen_pretrain_path: Path | None = option(None, "The Qwen2 folder; with it, text lengths are checked too.")
    cv_share: float = option(0.02, "Share of recordings, and of shards, to validate on.", least=0, most=0.5)
    seed: int = option(1986, "Of that choice.", least=0)
    make_tokens: bool = option(False, "Write missing _fsq.pt files beside the recordings, with s3tokenizer.")
    s3_model: str = option("speech_tokenizer_v2_25hz", "Its model, or the path of speech_tokenizer_v2.onnx.")
    batch_size: int = option(16, "Clips that it takes at once.", least=1)
    device: str | None = option(None, "Where it runs: cpu, cuda or cuda:N.")
    num_workers: int = option(INDEX_WORKERS, "Processes that read the corpus.", least=1)


def summary(corpus: Corpus) -> dict[str, Any]:
    import numpy as np

    speakers: dict[str, float] = {}
    names, usable = corpus.table["spk"].to_pylist(), corpus.rows
    for row in usable.tolist():
        speakers[names[row]] = speakers.get(names[row], 0) + corpus.all_seconds[row] / 3600
    # Tokens of another tokenizer or another recording load without complaint, and teach nothing.
    odd = np.abs(corpus.lengths - 25 * corpus.all_seconds[usable]) > 3 + 2.5 * corpus.all_seconds[usable]
    return {
        "format": 1,
        "found": len(names),
        "hours_found": float(corpus.all_seconds.sum()) / 3600,
        "speakers_found": len(set(names)),
        "usable": len(corpus),
        "hours": corpus.hours,
        "speakers": len(speakers),
        "problems": {reason: len(rows) for reason, rows in corpus.skipped.items()},
        "not_25_tokens_a_second": int(odd.sum()),
        "hours_of_top_speakers": dict(sorted(speakers.items(), key=lambda item: -item[1])[:20]),
    }


def _split(items: list[Any], flags: Prepare) -> tuple[list[Any], list[Any]]:
    from common.data.feed import permutation, seed_of

    count = max(1, round(len(items) * flags.cv_share)) if flags.cv_share and len(items) > 1 else 0
    held = set(permutation(len(items), seed_of(flags.seed))[:count].tolist())
    return [x for n, x in enumerate(items) if n not in held], [items[n] for n in sorted(held)]


def _write_list(path: Path, recordings: list[Recording], shards: list[Path]) -> None:
    """Recordings that a line cannot describe, as their companions lie elsewhere, go into a JSON index."""
    plain = [one == recording(one.wav) and one.wav.isprintable() for one in recordings]
    lines = [one.wav for one, is_plain in zip(recordings, plain) if is_plain] + [str(shard) for shard in shards]
    if others := [one._asdict() for one, is_plain in zip(recordings, plain) if not is_plain]:
        files.write_json(index := path.with_suffix(".json").absolute(), {"data": others})
        lines.append(str(index))
    files.write_text(path, "".join(f"{line}\n" for line in lines))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(Prepare, "speech_llm.prepare", __doc__, argv)
    config, folder = read_config(flags.config, flags.qwen_pretrain_path), flags.output_dir
    written = {(folder / f"{name}.{kind}").resolve() for name in ("train", "cv") for kind in ("list", "json")}
    for source in (source for source in flags.data if source.resolve() in written):
        raise UserError(f"--data {source} would be overwritten. Choose another --output_dir.")
    from common.cluster.hardware import inference_device
    from common.models import hf
    from speech_llm.data.cache import Indexer, open_index
    from speech_llm.data.s3tokenizer import make_tokens
    from speech_llm.data.selection import Corpus
    from speech_llm.data.tokenizer import read_tokenizer

    items = [item for source in flags.data for item in expand(str(source), "--data")]
    recordings = [item for item in items if isinstance(item, Recording)]
    shards = list(dict.fromkeys(item for item in items if isinstance(item, Path)))
    if flags.make_tokens:
        made = make_tokens(recordings, flags.s3_model, inference_device(flags.device), flags.batch_size)
        log.note(f"Made {made:,} token files.")
    tokenizer = read_tokenizer(config.tokenizer) if config.tokenizer else None
    vocab_size = hf.read_config(config.qwen)[0].vocab_size if config.qwen else None
    if vocab_size is None:
        log.note("Without --qwen_pretrain_path the limits on text tokens are not checked; training checks them.")
    indexer = Indexer(tokenizer, False, folder / "cache", workers=flags.num_workers)
    corpus = Corpus(open_index(indexer.build([*recordings, *shards])), config.recipe, vocab_size)
    usable = [recordings[row] for row in corpus.rows.tolist() if row < len(recordings)]
    (train, cv), (train_shards, cv_shards) = _split(usable, flags), _split(shards, flags)
    problems = (f"{reason}\t{corpus.detail(row)}\n" for reason, rows in corpus.skipped.items() for row in rows)
    files.write_text(folder / "problems.txt", "".join(problems))
    files.write_json(folder / "report.json", report := summary(corpus))
    print(json.dumps(report, indent=2))
    log.note("\n".join(corpus.report(", ".join(map(str, flags.data)))))
    if not cv and not cv_shards:
        log.note("Nothing is held out, so cv.list is the same as train.list.")
        cv, cv_shards = train, train_shards
    _write_list(folder / "train.list", train, train_shards)
    _write_list(folder / "cv.list", cv, cv_shards)


if __name__ == "__main__":
    run_command(main)
