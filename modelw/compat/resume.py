"""Resuming: the settings that a run inherits, what it records about its data, and its best checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.io import files
from common.resume.search import Record, Resume
from common.train.loop import Trainer
from common.train.run import Run
from common.train.validation import BestScore
from modelw.compat import checkpoint
from modelw.compat.checkpoint import Checkpoint
from modelw.data.cache import FORMAT
from modelw.data.encoding import PREFIXES, Encoding
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.labels import CHOICES
from modelw.data.opening import fingerprint
from modelw.data.sampler import Source, WindowSampler, samples_before
from modelw.data.song import DRUMS
from modelw.data.tokenizer import ENCODINGS, from_config, read_tokenizer, with_reading, write_tokenizer
from modelw.settings import WIDTHS, Data, Settings, Train

FIXED = (*WIDTHS, "tie_weights", "encoding")  # the settings that a checkpoint's weights depend on
INHERITED = (*FIXED, "dropout", "init_std", "max_seq_len", "learning_rate", "midi_reading")


def upgrade(record: Record) -> None:
    """Gives the resume state of an earlier release today's keys."""
    settings = record["run"]["settings"]
    record["notes"] = checkpoint.EARLIER_EXTRA_STATE | record["notes"]
    record["notes"].setdefault("blend", {"ratio": str(settings["session_blend_ratio"]), "start": [0, 0]})
    settings.setdefault("midi_reading", record["notes"]["midi_reading"])


def how(train: Train) -> Resume:
    given = train.resume
    if given and given.is_dir():
        given = checkpoint.locate(given)
    return Resume(checkpoint.folder_of(train.checkpoint_dir), lambda path: Checkpoint(path).state(), given, upgrade)


def inherit(run: Run, settings: Settings) -> tuple[Settings, Encoding]:
    """The settings in force, and the tokenizer. A resumed run inherits what the flags and the config leave open."""
    resumed = run.resumed
    for warning in settings.warnings:
        run.log.warn(warning)
    if resumed.state:
        inherited = {key: resumed.settings[key] for key in INHERITED}
        encoding = from_config(resumed.identity["tokenizer"], resumed.state)
    elif resumed.checkpoint:
        saved = Checkpoint(resumed.checkpoint)
        inherited = saved.inherited
        encoding = saved.encoding
    else:
        return settings, with_reading(ENCODINGS[settings.data.encoding](), settings.data.midi_reading)

    settings = Settings(settings.flags, inherited)
    now = as_data(settings.shape, settings.data)
    changes = [f"{key} was {inherited[key]} and is now {now[key]}" for key in FIXED if inherited[key] != now[key]]
    if changes:
        raise UserError(
            f"{resumed.path} belongs to another model: {'; '.join(changes)}. "
            "Leave out what changes it, or start a new run with another --checkpoint_dir or with --fresh."
        )
    encoding = with_reading(encoding, settings.data.midi_reading)
    if isinstance(encoding, Multitrack) and not encoding.as_played and "midi" in settings.data.folders:
        run.log.warn(
            "This run goes on reading MIDI as it began, without legato repeats, the sustain pedal, other drum channels "
            "or whole mood words. For those, --resume its checkpoint in a new folder with --midi_reading played."
        )
    return settings, encoding


def _data_name(sources: Sequence[Source]) -> str:
    return fingerprint({source.kind: source.songs for source in sources})


def identity(data: Data, sampler: WindowSampler) -> dict[str, Any]:
    return {
        "tokenizer": sampler.encoding.config,
        "max_seq_len": data.max_seq_len,
        "train_split": data.train_split,
        "data": _data_name(sampler.sources),
    }


def _has_same_data(run: Run, sources: Sequence[Source]) -> bool:
    return run.resumed.extra_state.get("data") == _data_name(sources)


def blend(run: Run, data: Data, sources: Sequence[Source]) -> tuple[Fraction, tuple[int, int]]:
    """The share of sessions, and the samples that each source had given when that share took effect."""
    if len(sources) == 1:
        return Fraction(0), (0, 0)
    ratio = Fraction(str(data.session_blend_ratio))
    saved = run.resumed.extra_state.get("blend")
    if not saved or not _has_same_data(run, sources):
        return ratio, (0, 0)
    saved_ratio = Fraction(saved["ratio"])
    start = tuple(saved["start"])
    if saved_ratio == ratio:
        return ratio, start
    return ratio, samples_before(run.resumed.position or 0, saved_ratio, start)


def _trained_labels(run: Run, sampler: WindowSampler) -> dict[str, list[str]] | None:
    """The words of each kind of label in all data so far. None if the model once trained on data that is unknown."""
    saved = run.resumed.extra_state
    same_data = _has_same_data(run, sampler.sources)
    earlier = saved.get("labels")
    if same_data and "labels" in saved:
        return earlier
    if run.resumed.path and not same_data and earlier is None:
        return None

    meanings = sampler.encoding.meanings
    seen = {meanings[token] for source in sampler.sources for token in source.songs.first_ids(source.train)}
    labels = {}
    for kind, prefix in PREFIXES.items():
        words = {word for word in CHOICES[kind] if (prefix, word.upper()) in seen}
        if kind == "key" and sampler.augmentation.pitch_augment:  # transposing keeps only the mode
            modes = tuple(word.partition("_")[2] for word in words)
            words = {word for word in CHOICES[kind] if word.endswith(modes)}
        if earlier:
            words.update(earlier[kind])
        labels[kind] = sorted(words)
    return labels


def _trained_programs(run: Run, sampler: WindowSampler) -> list[int] | None:
    """The programs in all data so far, the most used first. None if they are unknown, or the encoding has none."""
    encoding = sampler.encoding
    same_data = _has_same_data(run, sampler.sources)
    earlier = run.resumed.extra_state.get("programs")
    if same_data and "programs" in run.resumed.extra_state:
        return earlier
    if not isinstance(encoding, Multitrack) or (run.resumed.path and not same_data and earlier is None):
        return None

    counts = np.sum([source.songs.token_counts(source.train, len(encoding)) for source in sampler.sources], axis=0)
    uses = Counter(dict(enumerate(counts[encoding.block("PROGRAM")].tolist())))
    uses[DRUMS] = int(counts[encoding.block("DRUM")].sum())
    programs = [program for program, count in uses.most_common() if count]
    return list(dict.fromkeys([*programs, *(earlier or ())]))


def extra_state(run: Run, data: Data, sampler: WindowSampler) -> dict[str, Any]:
    """The JSON that a rerun, and the commands that open a checkpoint, need about the data."""
    bounds = {source.kind: source.held_out_up_to for source in sampler.sources}
    return {
        "cache_format": FORMAT,
        "held_out_up_to": None if None in bounds.values() else bounds,
        "data": _data_name(sampler.sources),
        "midi_reading": data.midi_reading,
        "blend": {"ratio": str(sampler.ratio), "start": list(sampler.start)},
        "labels": run.group.on_main(lambda: _trained_labels(run, sampler)),
        "programs": run.group.on_main(lambda: _trained_programs(run, sampler)),
    }


def best_score(trainer: Trainer) -> BestScore:
    """The best validation loss. It starts anew on other validation data, and in another folder."""
    run = trainer.run
    step = trainer.progress.step
    now = trainer.job.identity
    best = BestScore(trainer.extra_state, companions=("best_step",), patience_key="stale")
    best_step = trainer.extra_state.get("best_step")
    data_before = run.resumed.extra_state.get("data", now["data"])
    if data_before != now["data"]:
        best.reset(f"The data was {data_before} and is now {now['data']}", run, step)
    elif run.resumed.checkpoint and best_step and not checkpoint.step_file(run.folder, best_step).exists():
        best.reset(f"The best checkpoint so far is not in {run.folder}", run, step)
    best.measure_on(
        f"{now['data']} at train_split {now['train_split']} and max_seq_len {now['max_seq_len']}", run, step
    )
    return best


def arrange_folder(trainer: Trainer, encoding: Encoding) -> None:
    """Makes tokenizer/ and best_model.pt this run's. Another run's tokenizer moves to superseded/."""
    run = trainer.run
    tokenizer_dir = run.folder / "tokenizer"
    if tokenizer_dir.exists():
        try:
            is_same = read_tokenizer(tokenizer_dir).config == encoding.config
        except UserError:
            is_same = False
        if not is_same:
            tokenizer_dir.rename(run.archive.place(tokenizer_dir))
    write_tokenizer(encoding, tokenizer_dir)

    best_step = trainer.extra_state.get("best_step")
    best_file = run.folder / checkpoint.BEST
    if best_step is None and best_file.exists():
        # MODEL-W's best model, which our first validation replaces. Its numbered copy may have been deleted.
        numbered = checkpoint.step_file(run.folder, run.checkpoints.found()[best_file])
        if not numbered.exists():
            files.link(best_file, numbered)
    elif best_step and not best_file.exists():
        # The run went back to an earlier checkpoint, and the later best model was moved away.
        numbered = checkpoint.step_file(run.folder, best_step)
        if numbered.exists():
            files.link(numbered, best_file)
