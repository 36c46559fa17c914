"""Opening and checking a run's token files, and where in them it goes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from common.cli.errors import UserError
from common.resume.search import Resumed
from common.train.run import Run
from korean_llm.data import token_file
from korean_llm.data.file_lists import Source, short_names
from korean_llm.data.mixture import RESOLUTION, Mixture, Phase, whole_weights
from korean_llm.data.tokenizer import EOS
from korean_llm.data.windows import Windows, document_lengths
from korean_llm.settings import Model, Settings, Train

JOINED = "; "  # between the fingerprints of a run's files
SAMPLED_WINDOWS = 64  # of each file, for the mean length of a document


def open_windows(run: Run, path: Path, model: Model, *batching: int, eos: int | None = None) -> Windows:
    """A token file as windows, checked for ids past the vocabulary. `batching` is passed on to `Windows`."""
    trained_on = run.resumed.identity["train_data"] if run.resumed.state else ""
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


def masking_token(settings: Settings) -> int | None:
    """Under --document_mask, the id that ends a document: by flag, else by the sidecars, else that of `</s>`."""
    if not settings.train.document_mask:
        return None
    if settings.train.eos_id is not None:
        return settings.train.eos_id
    recorded: dict[Any, Path] = {}
    for path in (*settings.train_paths, *settings.val_paths):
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
    sampler: Windows | Mixture
    phase: Phase
    position: int  # where this start begins

    @property
    def fingerprint(self) -> str:
        return JOINED.join(sorted(self.windows))

    @property
    def extra_state(self) -> dict[str, Any]:
        """The JSON that the run saves about its data."""
        extra: dict[str, Any] = {"train_data": self.fingerprint}
        if isinstance(self.sampler, Mixture):
            extra["mixture"] = asdict(self.phase)
        return extra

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
        """The length of the sequence that a token is in, on average: a window's, or under a mask a document's."""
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


def _saved_phase(resumed: Resumed, first_key: str) -> Phase:
    """A run on one file has saved no phase. One that names no file either, as the original's, is on the first."""
    if "mixture" in resumed.extra_state:
        return Phase(**resumed.extra_state["mixture"])
    trained_on = resumed.extra_state.get("train_data") or resumed.identity.get("train_data") or first_key
    return Phase({trained_on: RESOLUTION}, position=0, drawn_before={})


def _saved_position(resumed: Resumed, per_step: int) -> int:
    return resumed.step * per_step if resumed.position is None else resumed.position  # the original saves none


def open_training_data(run: Run, settings: Settings, micro_batches: int) -> TrainingData:
    """In a resumed run, each file goes on where it was, and a new one starts at its start."""
    resumed = run.resumed
    eos = masking_token(settings)
    paths: dict[str, Path] = {}
    windows = {}
    for path in settings.train_paths:
        opened = open_windows(
            run, path, settings.model, settings.train.batch_size, micro_batches, settings.train.seed, eos=eos
        )
        key = token_file.fingerprint(opened.tokens)
        if key in paths:
            raise UserError(f"--train_data: {paths[key]} and {path} hold the same tokens. Name one, with more weight.")
        paths[key] = path
        windows[key] = opened
    weights = _weights(settings.sources, {path: key for key, path in paths.items()}, windows)

    first_key, first = next(iter(windows.items()))
    position = _saved_position(resumed, first.per_step)
    saved_phase = _saved_phase(resumed, first_key)
    if len(windows) == 1 and "mixture" not in resumed.extra_state:
        whole_run = Phase(weights, position=0, drawn_before={})
        return TrainingData(paths, windows, first, whole_run, saved_phase.drawn(position).get(first_key, 0))
    phase = saved_phase.then(weights, position)
    return TrainingData(paths, windows, Mixture(windows, phase), phase, position)


def open_validation_data(run: Run, settings: Settings) -> dict[str, Windows]:
    """The files of --val_data, each under its name in the metrics."""
    paths = settings.val_paths
    eos = masking_token(settings)
    opened = [open_windows(run, path, settings.model, settings.train.batch_size, eos=eos) for path in paths]
    return dict(zip(short_names(paths), opened))


def validation_fingerprint(files: Mapping[str, Windows], train: Train) -> str:
    """All that a validation loss depends on, beside the model."""
    parts = sorted(token_file.fingerprint(windows.tokens) for windows in files.values())
    if train.val_tokens:
        parts.append(f"at most {train.val_tokens:,} tokens of a file")
    if train.document_mask:
        parts.append("under a document mask")
    return ", ".join(parts)
