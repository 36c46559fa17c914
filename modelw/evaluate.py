"""Prints a checkpoint's validation loss, or the quality scores of MIDI files, as JSON.

It also compares the distributions of generated notes with those of the training set: for a checkpoint it samples
songs, and for a folder it needs --data_dir.
"""

from __future__ import annotations

import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, as_data, build, convert, option
from common.cli.options import device_option, precision_option
from common.data.dropped import max_bad_share_option
from common.io import files
from common.io.outputs import check_output, json_with
from common.io.text import read_json_object
from modelw.data.cache import SongCache, Tokenising, cached, find_files
from modelw.data.encoding import UNPITCHED
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.midi_read import SUFFIXES, read_midi
from modelw.data.song import Song, Unusable
from modelw.infer.distributions import Distributions, compare
from modelw.infer.quality import WEIGHTS, Limits, score

if TYPE_CHECKING:
    from modelw.data.sampler import Source
    from modelw.infer.decoding import Composer

# The most of the training set that is read for its distributions. They are evenly spread over it.
COMPARED_WINDOWS = 2000
COMPARED_FILES = 500
SAMPLE_TOKENS = 512
DATA_KEYS = (
    "data_dir",
    "session_dir",
    "session_blend_ratio",
    "cache_dir",
    "min_seq_len",
    "train_split",
    "max_bad_share",
    "text_encoding",
)


@dataclass(frozen=True)
class Scoring:
    """For a folder of MIDI files."""

    output: Path = option(Path("midi_quality_results.json"), "Where the JSON is also written.")
    metadata: Path | None = option(None, "A metadata.json with prompts; by default in the folder or its parent.")

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in (".json", ".txt", ""):
            raise UserError(f"--output {self.output} must end in .json, as the scores are written as JSON.")


@dataclass(frozen=True)
class HeldOut:
    """For a checkpoint. The defaults are those in the settings.json beside it, else the trainer's."""

    data_dir: Path | None = option(None, "MIDI files. A folder of songs is compared with these too.")
    session_dir: Path | None = option(None, "Session JSON files.")
    session_blend_ratio: float | None = option(None, "0 leaves sessions out, and 1 MIDI files.", least=0, most=1)
    cache_dir: Path | None = option(None, "Where tokenised files are kept.")
    min_seq_len: int | None = option(None, "Songs of fewer tokens are skipped.", least=0, value="TOKENS")
    train_split: float | None = option(
        None,
        "0 scores all songs. For MODEL-W's own checkpoints, the share that trained.",
        least=0,
        most=1,
        value="SHARE",
    )
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str | None = option(None, "The encoding of the session files, such as cp949.", check=" ".encode)
    batch_size: int = option(8, "Windows or songs at a time.", least=1)
    num_samples: int = option(16, "Songs to generate and compare with the training set; 0 is none.", least=0)
    seed: int = option(0, "Of those songs.", least=0)
    tokenizer_path: Path | None = option(None, "A tokenizer folder. Default: the checkpoint's own.", value="DIR")
    device: str | None = device_option()
    precision: str = precision_option()


def _prompt(entry: Any, source: str) -> dict[str, Any]:
    """The checked prompt of a sample's JSON entry. `source` names the entry in errors."""
    prompt = None
    if isinstance(entry, dict):
        prompt = entry.get("prompt") or {}
    if not isinstance(prompt, dict):
        raise UserError(f"{source} must be an object whose prompt is an object.")
    tempo = convert(prompt.get("tempo"), float | None, f"{source}: tempo")
    if tempo is None:
        return prompt
    return {**prompt, "tempo": int(tempo) if tempo.is_integer() else tempo}


def _first_file(*paths: Path) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _listed_prompts(folder: Path, given: Path | None) -> dict[str, dict[str, Any]]:
    """The prompts of a metadata.json, by file stem."""
    path = given or _first_file(folder / "metadata.json", folder.resolve().parent / "metadata.json")
    if not path:
        return {}
    samples = read_json_object(path).get("samples")
    if not isinstance(samples, list):
        raise UserError(f"{path} has no list of samples.")
    prompts = {}
    for index, entry in enumerate(samples):
        where = f"{path}: samples[{index}]"
        prompt = _prompt(entry, where)
        number = convert(entry.get("id"), int, f"{where}.id")
        prompts[f"gen_{number:08}"] = prompt
    return prompts


def _record(path: Path, prompt: dict[str, Any] | None, limits: Limits) -> dict[str, Any]:
    """One MIDI file's scores. Without a `prompt`, it is read from the song's file in tokens/, if there is one."""
    if prompt is None:
        name = Path("tokens", f"{path.stem}.json")
        tokens_file = _first_file(path.parent / name, path.absolute().parent.parent / name)
        if tokens_file:
            prompt = _prompt(read_json_object(tokens_file), str(tokens_file))
    record = {"path": str(path), "valid": False, "error": "empty_midi", "prompt": prompt}
    try:
        song = read_midi(path, as_played=False)  # the scores are MODEL-W's
        if song.notes:
            return {**record, "valid": True, "error": None, **score(song, prompt or {}, limits)}
    except Unusable as reason:
        log.note(f"{path}: {reason}")
        record["error"] = "parse_error"
        record["reason"] = str(reason)
    return {**record, "accepted": False, "hard_failures": [record["error"]]}


def _songs_in(folder: Path, flag: str, most: int | None = None) -> Iterator[Song]:
    names = find_files(folder, SUFFIXES, flag)
    names = names[:: math.ceil(len(names) / (most or len(names)))]
    for name in log.progress(names, f"Reading {folder}", len(names)):
        try:
            song = read_midi(folder / name)
            Multitrack().bars(song)
        except Unusable as reason:
            log.note(f"{folder / name} is not compared: {reason}")
        else:
            yield song


def folder_scores(folder: Path, scoring: Scoring, limits: Limits, data_dir: Path | None = None) -> dict[str, Any]:
    """The quality scores of each MIDI file in a folder, their summary, and how the folder differs from `data_dir`."""
    names = find_files(folder, SUFFIXES, "the folder")
    prompts = _listed_prompts(folder, scoring.metadata)
    records = []
    for name in log.progress(names, "Scoring", len(names)):
        prompt = prompts.get(Path(name).stem)
        records.append(_record(folder / name, prompt, limits))

    valid = [record for record in records if record["valid"]]
    without_failures = [record for record in records if not record["hard_failures"]]
    accepted = [record for record in valid if record["accepted"]]
    summary = {
        "total_files": len(records),
        "valid_files": len(valid),
        "invalid_files": len(records) - len(valid),
        "hard_validity_rate": round(len(without_failures) / len(records), 4),
        "acceptance_rate": round(len(accepted) / max(1, len(valid)), 4),
        "hard_failure_counts": Counter(failure for record in records for failure in record["hard_failures"]),
    }
    for name in ("composite_score", *list(WEIGHTS)[1:]):
        values = [record[name] for record in valid if record[name] is not None]
        summary[f"mean_{name}"] = round(sum(values) / len(values), 4) if values else None
    result = {"config": {"midi_dir": str(folder), **as_data(scoring, limits)}, "summary": summary, "files": records}
    if data_dir:
        training = Distributions.of(_songs_in(data_dir, "--data_dir", COMPARED_FILES))
        result["distributions"] = compare(Distributions.of(_songs_in(folder, "the folder")), training)
    else:
        log.note("Give --data_dir to compare these songs' distributions with the training set's.")
    return result


def sampled_distributions(composer: Composer, sources: Sequence[Source], options: HeldOut) -> dict[str, Any]:
    """Generates songs from the headers of training windows, and compares them with such windows.

    Under --train_split 0 no song trains, and all are compared.
    """
    from modelw.infer.decoding import Request

    encoding = composer.encoding
    windows = []
    for source in sources:
        numbers = source.train if len(source.train) else source.held_out
        numbers = numbers[:: max(1, math.ceil(len(numbers) / COMPARED_WINDOWS))]
        windows += [(source.songs.window(number) & ~UNPITCHED).tolist() for number in numbers]
    rng = random.Random(options.seed)
    requests = [
        Request(encoding.header_labels(rng.choice(windows)), seed=rng.getrandbits(64))
        for _ in range(options.num_samples)
    ]
    songs = []
    pieces = composer.stream(requests, min(options.batch_size, len(requests)))
    for piece in log.progress(pieces, "Generating", len(requests)):
        bar_lines = [index for index, token in enumerate(piece.ids) if token == encoding.bar]
        end = bar_lines[-1] if len(bar_lines) > 1 else None  # the last bar may be cut short
        songs.append(encoding.decode(piece.ids[:end]))
    return compare(Distributions.of(songs), Distributions.of(map(encoding.decode, windows)))


def held_out_loss(path: Path, options: HeldOut) -> dict[str, Any]:
    """A checkpoint's loss on the validation windows, and how its songs differ from the training windows."""
    import numpy as np
    import torch

    from common.data.sampler import Batch
    from common.infer.inference import open_decoder, sum_losses
    from modelw.compat.checkpoint import Checkpoint
    from modelw.data.opening import was_trained_on
    from modelw.data.sampler import Pick, Source, load_plain, validation_batches
    from modelw.infer.decoding import Composer
    from modelw.infer.prompts import Decoding
    from modelw.settings import Data

    saved = Checkpoint(path, options.tokenizer_path)
    model = open_decoder(saved.config, saved.weights(), options.device, options.precision)

    # Find the songs that the run held out.
    settings_file = saved.path.with_name("settings.json")
    run_settings = read_json_object(settings_file) if settings_file.is_file() else {}
    given = {key: getattr(options, key) for key in DATA_KEYS if getattr(options, key) is not None}
    data = build(Data, None, given, run_settings)
    trained_share = run_settings.get("train_split", data.train_split)
    if options.train_split and (options.train_split != trained_share or saved.extra_state["held_out_up_to"]):
        log.note(f"--train_split {options.train_split} is not used: the songs are those that the run held out.")
        data = replace(data, train_split=trained_share)
    sources = []
    for kind, folder in data.folders.items():
        tokenising = Tokenising(kind, saved.encoding, saved.max_seq_len, data.min_seq_len, data.text_encoding)
        songs = SongCache(cached(folder, tokenising, data.cache_dir, data.num_workers))
        songs.tell_warnings(log.note)
        is_own = was_trained_on(saved.extra_state, kind, songs)
        if not (is_own and "data" in saved.extra_state):
            songs.require_enough_usable(folder, data.max_bad_share, may_be_short=True)
        bounds = saved.extra_state["held_out_up_to"]
        if options.train_split == 0:
            is_held_out = songs.is_usable
        elif bounds is not None:  # no song up to the bound has trained, however the folder has changed since
            is_held_out = songs.is_usable & (songs.digests <= np.uint64(bounds.get(kind, 2**64 - 1)))
        elif is_own:
            is_held_out = songs.split_by_place(data.train_split)
        else:
            raise UserError(
                f"{folder} has changed since {saved.path} was trained, and that run's split goes by the list of files. "
                "Restore the folder, or give one of songs that the model never saw, with --train_split 0."
            )
        sources.append(Source(kind, songs, *songs.windows_of(is_held_out, tell=lambda line: None)))
    micro_batches = validation_batches(sources, options.batch_size)
    if not micro_batches:
        raise UserError("none of these songs is held out. --train_split 0 scores all.")

    # Sum the loss, and count each token for the unigram baseline.
    counts = torch.zeros(len(saved.encoding), dtype=torch.float64)

    def load_and_count(micro_batch: Sequence[Pick]) -> Batch:
        batch = load_plain(sources, micro_batch)
        counts.add_(torch.bincount(batch.inputs["labels"], minlength=len(counts)))
        return batch

    totals = sum_losses(model, map(load_and_count, micro_batches), len(micro_batches), "Evaluating")
    loss = totals["loss"]
    tokens = totals["denominator"]
    result = {
        "checkpoint": str(saved.path),
        "encoding": saved.encoding.name,
        "windows": sum(map(len, micro_batches)),
        "tokens": int(tokens),
        "val_loss": loss / tokens,
        "perplexity": math.exp(min(loss / tokens, 700)),
        "accuracy": totals["correct"] / tokens,
        "unigram_entropy": float(torch.special.entr(counts / tokens).sum()),  # the best loss without any context
    }
    if options.num_samples and math.isfinite(loss):
        composer = Composer.of(saved, model, Decoding(max_length=SAMPLE_TOKENS))
        result["distributions"] = sampled_distributions(composer, sources, options)
    return result


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("modelw.evaluate", __doc__, HeldOut, Scoring, Limits)
    parser.usage = "%(prog)s CHECKPOINT|MIDI_DIR [flags]"
    parser.add_argument("path", help="A .pt file or a run's folder; or a folder of MIDI files.")
    flags = parser.read(argv)
    path = files.user_path(flags.path)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise UserError(f"{path} is one MIDI file. Give the folder that holds it.")
    is_model = not path.is_dir() or any(path.glob("best_model.pt")) or any(path.glob("checkpoint_step*.pt"))
    options = build(HeldOut, flags)
    scoring = build(Scoring, flags)
    limits = build(Limits, flags)
    inapplicable = as_data(scoring, limits) if is_model else as_data(options).keys() - {"data_dir"}
    for name in sorted(inapplicable):
        if name in flags:
            raise UserError(f"--{name} has no meaning for {path}, a {'checkpoint' if is_model else 'MIDI folder'}.")
    if is_model:
        result = held_out_loss(path, options)
    else:
        check_output(
            scoring.output, "--output", json_with("summary", "files"), overwrite=True, inputs=[scoring.metadata]
        )
        result = folder_scores(path, scoring, limits, options.data_dir)
        files.write_json(scoring.output, result)
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    run_command(main)
