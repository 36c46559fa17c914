"""Tokenises and checks a corpus, and writes train.list and cv.list.

It prints the hours, speakers and problems as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.io import files
from speech_llm.compat.config import COSYVOICE_TOKENS_PER_SECOND, Backbone, CodecChoice, Config, read_config
from speech_llm.data.sources import Recording, expand, located, recording, with_tokens_of
from speech_llm.settings import INDEX_WORKERS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from speech_llm.data.selection import Utterances

MIMI_BATCH_SECONDS = 120  # of padded sound; the encoder needs about 30 MB for each


@dataclass(frozen=True)
class Prepare:
    """The corpus and the lists."""

    data: tuple[Path, ...] = option(REQUIRED, "Folders, recordings, lists, transcript tables, JSON indexes or shards.")
    output_dir: Path = option(REQUIRED, "For train.list, cv.list, report.json, problems.txt and the index.")
    config: str = option("config", "The config or preset whose filter is applied.")
    qwen_pretrain_path: Path | None = option(
        None, "The Qwen2 folder; with it, text lengths are checked too.", value="DIR"
    )
    cv_share: float = option(0.02, "Share of recordings, and of shards, to validate on.", least=0, most=0.5)
    seed: int = option(1986, "Of that choice.", least=0)
    make_tokens: bool | None = option(None, "Write missing token files beside the recordings. Default: only for Mimi.")
    s3_model: str = option("speech_tokenizer_v2_25hz", "s3tokenizer's model, or the path of its ONNX file.")
    batch_size: int = option(16, "Clips that the codec takes at once.", least=1)
    device: str | None = option(None, "Where it runs: cpu, cuda or cuda:N.")
    num_workers: int = option(INDEX_WORKERS, "Processes that read the corpus.", least=1)


def summary(corpus: Utterances, tokens_per_second: float = COSYVOICE_TOKENS_PER_SECOND) -> dict[str, Any]:
    """The content of report.json."""
    import numpy as np

    names = corpus.table["spk"].to_pylist()
    speaker_hours: dict[str, float] = {}
    for row in corpus.rows.tolist():
        name = names[row]
        speaker_hours[name] = speaker_hours.get(name, 0) + corpus.all_seconds[row] / 3600
    top_speakers = sorted(speaker_hours.items(), key=lambda item: -item[1])[:20]

    # Tokens of another tokenizer or another recording load without complaint, and teach nothing.
    seconds = corpus.all_seconds[corpus.rows]
    tolerance = (0.12 + 0.1 * seconds) * tokens_per_second
    wrong_token_rate = np.abs(corpus.lengths - tokens_per_second * seconds) > tolerance
    return {
        "format": 1,
        "found": len(names),
        "hours_found": float(corpus.all_seconds.sum()) / 3600,
        "speakers_found": len(set(names)),
        "usable": len(corpus),
        "hours": corpus.hours,
        "speakers": len(speaker_hours),
        "problems": {reason: len(rows) for reason, rows in corpus.skipped.items()},
        f"not_{tokens_per_second:g}_tokens_a_second": int(wrong_token_rate.sum()),
        "hours_of_top_speakers": dict(top_speakers),
    }


def _split(items: list[Any], flags: Prepare) -> tuple[list[Any], list[Any]]:
    """The items to train on and to validate on, each in their given order."""
    from common.data.sampler import permutation, seed_of

    cv_count = 0
    if flags.cv_share and len(items) > 1:
        cv_count = max(1, round(len(items) * flags.cv_share))
    order = permutation(len(items), seed_of(flags.seed))
    held_out = set(order[:cv_count].tolist())
    train = [item for number, item in enumerate(items) if number not in held_out]
    cv = [items[number] for number in sorted(held_out)]
    return train, cv


def _write_list(path: Path, recordings: list[Recording], shards: list[Path]) -> None:
    """Recordings that a line cannot describe, as their companions lie elsewhere, go into a JSON index."""
    lines = []
    entries = []
    for item in recordings:
        if item == located(recording(item.wav)) and item.wav.isprintable():
            lines.append(item.wav)
        else:
            entries.append(item._asdict())
    lines += [str(shard) for shard in shards]
    if entries:
        index = path.with_suffix(".json").absolute()
        files.write_json(index, {"data": entries})
        lines.append(str(index))
    files.write_text(path, "".join(f"{line}\n" for line in lines))


def _on_one_line(text: str) -> str:
    """With escapes in place of control characters, as a file's name may hold a newline or a tab."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _make_tokens(recordings: list[Recording], flags: Prepare, codec: CodecChoice) -> int:
    from common.cluster.hardware import inference_device
    from speech_llm.data.token_files import S3Encoder, write_missing
    from speech_llm.models.codec import open_codec

    device = inference_device(flags.device)
    if not codec.is_mimi:
        seconds = flags.batch_size * S3Encoder.max_seconds
        return write_missing(recordings, lambda: S3Encoder(flags.s3_model, device), flags.batch_size, seconds)
    recordings = [with_tokens_of(item, codec) for item in recordings]
    return write_missing(recordings, lambda: open_codec(codec, device, "--codec"), flags.batch_size, MIMI_BATCH_SECONDS)


def _text_vocabulary(config: Config) -> tuple[Tokenizer | None, int | None]:
    """The tokenizer and the model's number of text tokens, as far as the config names them."""
    from common.models import hf
    from speech_llm.data.tokenizer import read_tokenizer
    from speech_llm.infer.loading import Setup

    if config.hparams.backbone.model_size:
        setup = Setup.of(config)
        return setup.tokenizer, setup.qwen.vocab_size
    tokenizer = read_tokenizer(config.tokenizer) if config.tokenizer else None
    vocab_size = hf.read_config(config.qwen)[0].vocab_size if config.qwen else None
    return tokenizer, vocab_size


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("speech_llm.prepare", __doc__, Prepare, CodecChoice, Backbone).read(argv)
    flags = build(Prepare, given)
    config = read_config(flags.config, flags.qwen_pretrain_path, given)
    codec = config.hparams.codec
    folder = flags.output_dir
    outputs = {(folder / name).resolve() for name in ("train.list", "train.json", "cv.list", "cv.json")}
    for source in flags.data:
        if source.resolve() in outputs:
            raise UserError(f"--data {source} would be overwritten. Choose another --output_dir.")
    from speech_llm.data.cache import Indexer, open_index
    from speech_llm.data.selection import Utterances

    # Find the recordings and shards.
    items: list[Recording | Path] = []
    for source in flags.data:
        items.extend(expand(str(source), "--data"))
    recordings = [located(item) for item in items if isinstance(item, Recording)]
    shards = list(dict.fromkeys(item for item in items if isinstance(item, Path)))
    if flags.make_tokens or (flags.make_tokens is None and codec.is_mimi):
        log.note(f"Made {_make_tokens(recordings, flags, codec):,} token files.")

    # Index and filter them, as training does.
    tokenizer, vocab_size = _text_vocabulary(config)
    if vocab_size is None:
        log.note("Without --qwen_pretrain_path the limits on text tokens are not checked; training checks them.")
    indexer = Indexer(tokenizer, keep_audio=False, cache=folder / "cache", workers=flags.num_workers, codec=codec)
    index_files = indexer.build([*recordings, *shards])
    corpus = Utterances(open_index(index_files), config.hparams, vocab_size)

    # Report.
    problems = []
    for reason, rows in corpus.skipped.items():
        for row in rows:
            problems.append(f"{reason}\t{_on_one_line(corpus.detail(row))}\n")
    files.write_text(folder / "problems.txt", "".join(problems))
    report = summary(corpus, codec.tokens_per_second)
    files.write_json(folder / "report.json", report)
    print(json.dumps(report, indent=2))
    data_name = ", ".join(str(source) for source in flags.data)
    log.note("\n".join(corpus.report(data_name)))

    # Split, and write the lists. In the index, the rows of shards follow the recordings.
    usable = [recordings[row] for row in corpus.rows.tolist() if row < len(recordings)]
    train, cv = _split(usable, flags)
    train_shards, cv_shards = _split(shards, flags)
    if not cv and not cv_shards:
        log.note("Nothing is held out, so cv.list is the same as train.list.")
        cv = train
        cv_shards = train_shards
    _write_list(folder / "train.list", train, train_shards)
    _write_list(folder / "cv.list", cv, cv_shards)


if __name__ == "__main__":
    run_command(main)
