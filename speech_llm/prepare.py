"""Tokenises and checks a corpus, and writes train.list and cv.list.

It prints the hours, speakers and problems as JSON.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.cli.options import text_encoding_option
from common.data.dropped import max_bad_share_option
from common.io import files
from common.io.outputs import IsKind, check_output, json_with, overwrite_option
from speech_llm.compat.config import Backbone, CodecChoice, Config, read_config
from speech_llm.data.sources import MAX_PATH, Recording, expand, located, recording, with_tokens_of
from speech_llm.settings import CV_SHARE, INDEX_WORKERS, S3_MODEL

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from speech_llm.data.selection import Utterances


@dataclass(frozen=True)
class Prepare:
    """The corpus and the lists."""

    data: tuple[Path, ...] = option(REQUIRED, "Folders, recordings, lists, transcript tables, JSON indexes or shards.")
    output_dir: Path = option(REQUIRED, "For train.list, cv.list, report.json, problems.txt and the index.")
    overwrite: bool = overwrite_option("a list")
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()
    config: str = option("config", "The config or preset whose filter is applied.")
    qwen_pretrain_path: Path | None = option(
        None, "The Qwen2 folder; with it, text lengths are checked too.", value="DIR"
    )
    cv_share: float = option(CV_SHARE, "Share of recordings, and of shards, to validate on.", least=0, most=0.5)
    seed: int = option(1986, "Of that choice.", least=0)
    make_tokens: bool | None = option(None, "Write missing and outdated token files. Default: only for Mimi.")
    token_dir: Path | None = option(None, "Keep the token files here, and not beside the recordings.", value="DIR")
    s3_model: str = option(S3_MODEL, "s3tokenizer's model, or the path of its ONNX file.")
    batch_size: int = option(16, "Clips that the codec takes at once.", least=1)
    device: str | None = option(None, "Where it runs: cpu, cuda or cuda:N.")
    num_workers: int = option(INDEX_WORKERS, "Processes that read the corpus.", least=1)


def summary(corpus: Utterances, codec: CodecChoice) -> dict[str, Any]:
    """The content of report.json."""
    names = corpus.table["spk"].to_pylist()
    speaker_hours: dict[str, float] = {}
    for row in corpus.rows.tolist():
        name = names[row]
        speaker_hours[name] = speaker_hours.get(name, 0) + corpus.all_seconds[row] / 3600
    top_speakers = sorted(speaker_hours.items(), key=lambda item: -item[1])[:20]

    # Tokens of another tokenizer or another recording load without complaint, and teach nothing.
    pairs = zip(corpus.lengths.tolist(), corpus.all_seconds[corpus.rows].tolist())
    wrong_token_rate = sum(codec.spec.has_other_length(tokens, seconds) for tokens, seconds in pairs)
    return {
        "format": 1,
        "found": len(names),
        "hours_found": float(corpus.all_seconds.sum()) / 3600,
        "speakers_found": len(set(names)),
        "usable": len(corpus),
        "hours": corpus.hours,
        "speakers": len(speaker_hours),
        "problems": {reason: len(rows) for reason, rows in corpus.skipped.items()},
        f"not_{codec.spec.tokens_per_second:g}_tokens_a_second": wrong_token_rate,
        "hours_of_top_speakers": dict(top_speakers),
    }


def _split(items: Sequence[Any], digests: Sequence[int], flags: Prepare) -> tuple[list[Any], list[Any]]:
    """The items to train on and to validate on, by a hash of their sound. A corpus that grows keeps its split."""
    from common.data.held_out import digest, split_by_hash

    is_held_out = split_by_hash([digest(f"{flags.seed} {one}".encode()) for one in digests], flags.cv_share)
    return list(itertools.compress(items, ~is_held_out)), list(itertools.compress(items, is_held_out))


def _shard_digests(corpus: Utterances) -> dict[Path, int]:
    """Each shard that has a usable utterance, with the lowest digest of its sounds."""
    digests: dict[Path, int] = {}
    for name, digest in zip(corpus.table["wav"].take(corpus.rows).to_pylist(), corpus.digests):
        shard, _, row = name.rpartition(" row ")
        if row.isdecimal():
            digests[Path(shard)] = min(digest, digests.get(Path(shard), digest))
    return digests


def _first_line(path: Path) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.readline(MAX_PATH).strip()


def _is_list(path: Path) -> bool:
    """Checks that a file opens with a path, as a list does."""
    return path.is_file() and (os.path.isabs(_first_line(path)) or os.path.exists(_first_line(path)))


def _check_outputs(flags: Prepare) -> None:
    """The lists need --overwrite. The report and the problems may be refreshed."""
    outputs: dict[str, IsKind] = {
        **dict.fromkeys(("train.list", "cv.list"), _is_list),
        **dict.fromkeys(("train.json", "cv.json"), lambda path: path.is_file() and _first_line(path).startswith("{")),
        "report.json": json_with("usable", "problems"),
        "problems.txt": lambda path: path.is_file() and "\t" in _first_line(path),
    }
    for name, is_kind in outputs.items():
        overwrite = flags.overwrite or name in ("report.json", "problems.txt")
        check_output(flags.output_dir / name, "--output_dir", is_kind, overwrite=overwrite, inputs=flags.data)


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


def _in_token_dir(recordings: list[Recording], token_dir: Path, codec: CodecChoice) -> list[Recording]:
    """The recordings with their token files in that folder, except where a JSON index has named one."""
    from common.data.token_files import path_under

    return [
        item._replace(token_path=path_under(token_dir, item.wav, codec.spec))
        if item.token_path == recording(item.wav).token_path
        else item
        for item in recordings
    ]


def _make_tokens(recordings: list[Recording], flags: Prepare, codec: CodecChoice) -> int:
    from common.cluster.hardware import inference_device
    from common.data.token_files import TokenFile, write_token_files
    from common.models.codec import Encoder, open_codec
    from speech_llm.models.s3 import S3Encoder

    device = inference_device(flags.device)

    def open_encoder() -> Encoder:
        return open_codec(codec.spec, device, "--codec") if codec.is_mimi else S3Encoder(flags.s3_model, device)

    token_files = [TokenFile(item.wav, with_tokens_of(item, codec).token_path) for item in recordings]
    return write_token_files(token_files, codec.spec, open_encoder, flags.batch_size)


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
    _check_outputs(flags)
    from speech_llm.data.cache import Indexer, open_index
    from speech_llm.data.selection import Utterances

    # Find the recordings and shards.
    items: list[Recording | Path] = []
    for source in flags.data:
        items.extend(expand(str(source), "--data", flags.text_encoding))
    recordings = [located(item) for item in items if isinstance(item, Recording)]
    if flags.token_dir:
        recordings = _in_token_dir(recordings, flags.token_dir, codec)
    shards = list(dict.fromkeys(item for item in items if isinstance(item, Path)))
    if flags.make_tokens or (flags.make_tokens is None and codec.is_mimi):
        log.note(f"Made {_make_tokens(recordings, flags, codec):,} token files.")

    # Index and filter them, as training does.
    tokenizer, vocab_size = _text_vocabulary(config)
    if vocab_size is None:
        log.note("Without --qwen_pretrain_path the limits on text tokens are not checked; training checks them.")
    indexer = Indexer(
        tokenizer,
        keep_audio=False,
        cache=folder / "cache",
        workers=flags.num_workers,
        codec=codec,
        text_encoding=flags.text_encoding,
    )
    index_files = indexer.build([*recordings, *shards])
    corpus = Utterances(open_index(index_files), config.hparams, vocab_size)

    # Report.
    problems = []
    for reason, rows in corpus.skipped.items():
        for row in rows:
            problems.append(f"{reason}\t{_on_one_line(corpus.detail(row))}\n")
    files.write_text(folder / "problems.txt", "".join(problems))
    report = summary(corpus, codec)
    files.write_json(folder / "report.json", report)
    print(json.dumps(report, indent=2))
    data_name = ", ".join(str(source) for source in flags.data)
    log.note("\n".join(corpus.report(data_name)))
    corpus.require_enough_usable(data_name, flags.max_bad_share, config.is_preset)
    corpus.codec_checksum(data_name)

    # Split, and write the lists. In the index, the rows of shards follow the recordings.
    usable = [recordings[row] for row in corpus.rows.tolist() if row < len(recordings)]
    train, cv = _split(usable, corpus.digests[: len(usable)], flags)
    shard_digests = _shard_digests(corpus)
    train_shards, cv_shards = _split(list(shard_digests), list(shard_digests.values()), flags)
    if not cv and not cv_shards:
        log.note(f"No whole file is held out. cv.list is train.list, so `train` holds out {CV_SHARE:.0%} of its rows.")
        cv = train
        cv_shards = train_shards
    _write_list(folder / "train.list", train, train_shards)
    _write_list(folder / "cv.list", cv, cv_shards)


if __name__ == "__main__":
    run_command(main)
