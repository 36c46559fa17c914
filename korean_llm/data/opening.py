"""Opening and checking a run's token files, and where in them it goes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from common.cli.errors import UserError
from common.formats.resume_state import State
from common.train.run import Run
from korean_llm.data import token_file
from korean_llm.data.feed import Windows, document_lengths
from korean_llm.data.file_lists import Source, short_names
from korean_llm.data.mixture import RESOLUTION, Mixture, Phase, whole_weights
from korean_llm.data.tokenizer import EOS
from korean_llm.settings import Model, Settings

JOINED = "; "  # between the fingerprints of a run's files
SAMPLED_WINDOWS = 64  # of each file, for the mean length of a document


def open_windows(run: Run, path: Path, model: Model, *batching: int, eos: int | None = None) -> Windows:
    """A token file as windows, checked for ids past the vocabulary. `batching` is passed on to `Windows`."""
    trained_on = run.recorded.get("identity", {}).get("train_data", "")
    tokens = token_file.open_tokens(path, model.max_seq_len, check_kind=not trained_on)
    if token_file.fingerprint(tokens) in trained_on.split(JOINED):
        doubt = token_file.wrong_kind(path) if tokens.dtype == token_file.TOKEN else ""
        if doubt:
            run.log.warn(f"{doubt} The run goes on as it began.")
    else:
        tokens = token_file.open_tokens(path, model.max_seq_len)
        if run.options.dry_run:  # rank 0 is alone
            own_error = token_file.stray_id(path, tokens, model.vocab_size)
        else:
            own_error = token_file.stray_id(path, tokens, model.vocab_size, share=run.world.rank, shares=run.world.size)
        for error in run.group.gather(own_error):
            if error:
                raise UserError(error)
    return Windows(tokens, model.max_seq_len, *batching, eos=eos)  # type: ignore[misc]


def masking_token(s: Settings) -> int | None:
    """Under --document_mask, the id that ends a document: by flag, else by the sidecars, else that of `</s>`."""
    if not s.train.document_mask:
        return None
    if s.train.eos_id is not None:
        return s.train.eos_id
    recorded: dict[Any, Path] = {}
    for path in (*s.files.train_paths, *s.files.val_paths):
        recorded.setdefault(token_file.described(path).get("eos"), path)
    recorded.pop(None, None)
    if len(recorded) > 1:
        each = ", ".join(f"{eos} in {path}" for eos, path in recorded.items())
        raise UserError(f"--document_mask: the files end their documents with different ids: {each}.")
    return next(iter(recorded), EOS)


@dataclass(frozen=True)
class TrainingData:
    """The files of --train_data, each under the fingerprint of its tokens."""

    paths: dict[str, Path]
    windows: dict[str, Windows]
    feed: Windows | Mixture
    phase: Phase
    position: int  # where this start begins

    @property
    def fingerprint(self) -> str:
        return JOINED.join(sorted(self.windows))

    @property
    def notes(self) -> dict[str, Any]:
        """What the run saves of it."""
        notes: dict[str, Any] = {"train_data": self.fingerprint}
        if isinstance(self.feed, Mixture):
            notes["mixture"] = asdict(self.phase)
        return notes

    def banner(self, end: int) -> list[str]:
        """A line for each file. `end` is the position at which the run ends."""
        drawn = self.phase.drawn(max(end, self.position))
        lines = []
        for key, windows in self.windows.items():
            share = self.phase.weights[key] / RESOLUTION
            epochs = drawn.get(key, 0) / windows.count
            size = f"{len(windows.tokens):,} tokens"
            lines.append(f"Data: {self.paths[key]}, {size}, share {share:.1%}, {epochs:,.2f} epochs")
        return lines

    def attended_length(self) -> float:
        """The length of the row that a token is in, on average: a window's, or under a mask a document's."""
        length = 0.0
        for key, windows in self.windows.items():
            if windows.eos is None:
                return windows.length
            sample = [window for part in windows.in_file_order(SAMPLED_WINDOWS * windows.length) for window in part]
            ids = np.stack([windows.read(window)[:-1] for window in sample])
            token_mean = np.square(document_lengths(ids, windows.eos)).sum() / ids.size
            length += token_mean * self.phase.weights[key] / RESOLUTION
        return length


def _weights(sources: Sequence[Source], keys: Mapping[Path, str], windows: Mapping[str, Windows]) -> dict[str, int]:
    weights = {}
    for source in sources:
        sizes = {keys[path]: windows[keys[path]].count for path in source.paths}
        scale = Fraction(1) if source.weight is None else Fraction(str(source.weight)) / sum(sizes.values())
        for key, size in sizes.items():
            weights[key] = size * scale
    return whole_weights(weights)


def _saved_phase(run: Run, start: State, first_key: str) -> Phase:
    """A run on one file has saved no phase. One that names no file either, as the original's, is on the first."""
    if "mixture" in start.notes:
        return Phase(**start.notes["mixture"])
    trained_on = start.notes.get("train_data") or run.earlier.get("identity", {}).get("train_data") or first_key
    return Phase({trained_on: RESOLUTION}, position=0, drawn_before={})


def _saved_position(start: State, per_step: int) -> int:
    return start.step * per_step if start.position is None else start.position  # the original saves none


def position_in(run: Run, start: State, data: Windows) -> int:
    """How many windows of this file the run has had."""
    key = token_file.fingerprint(data.tokens)
    return _saved_phase(run, start, key).drawn(_saved_position(start, data.per_step)).get(key, 0)


def open_training_data(run: Run, s: Settings, micro_batches: int, start: State) -> TrainingData:
    """`start` is the run's progress so far. Each file goes on where it was, and a new one starts at its start."""
    eos = masking_token(s)
    paths: dict[str, Path] = {}
    windows = {}
    for path in s.files.train_paths:
        opened = open_windows(run, path, s.model, s.train.batch_size, micro_batches, s.train.seed, eos=eos)
        key = token_file.fingerprint(opened.tokens)
        if key in paths:
            raise UserError(f"--train_data: {paths[key]} and {path} hold the same tokens. Name one, with more weight.")
        paths[key] = path
        windows[key] = opened
    weights = _weights(s.files.sources, {path: key for key, path in paths.items()}, windows)

    first_key, first = next(iter(windows.items()))
    if len(windows) == 1 and "mixture" not in start.notes:
        whole_run = Phase(weights, position=0, drawn_before={})
        return TrainingData(paths, windows, first, whole_run, position_in(run, start, first))
    position = _saved_position(start, first.per_step)
    phase = _saved_phase(run, start, first_key).then(weights, position)
    return TrainingData(paths, windows, Mixture(windows, phase), phase, position)


def open_validation_data(run: Run, s: Settings) -> dict[str, Windows]:
    """The files of --val_data, each under its name in the metrics."""
    paths = s.files.val_paths
    eos = masking_token(s)
    opened = [open_windows(run, path, s.model, s.train.batch_size, eos=eos) for path in paths]
    return dict(zip(short_names(paths), opened))
