"""Opening and checking a run's token files, and where in them it goes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from common.cli.errors import UserError
from common.data import token_file
from common.data.held_out import refuse_shared_files
from common.data.token_file import TokenFile
from common.resume.search import Resumed
from common.train.run import Run
from korean_llm.data.file_lists import Source, short_names
from korean_llm.data.mixture import RESOLUTION, Mixture, Phase, whole_weights
from korean_llm.data.scan import HeldOutDocuments, scan_block
from korean_llm.data.tokenizer import EOS, Vocabulary
from korean_llm.data.windows import Windows, document_lengths
from korean_llm.settings import Model, PretrainSettings, Train

JOINED = "; "  # between the fingerprints of a run's files
BANNER_FILES = 20  # that get a line each
SAMPLED_WINDOWS = 64  # of each file, for the mean length of a document


def _open_file(run: Run, path: Path, model: Model) -> TokenFile:
    """A file that an earlier release has begun to train on is taken, even if it does not look like a token file."""
    trained_on = run.resumed.identity["train_data"] if run.resumed.state else ""
    tokens = token_file.open_tokens(path, model.max_seq_len, check_kind=not trained_on)
    if token_file.fingerprint(tokens) not in trained_on.split(JOINED):
        return token_file.open_tokens(path, model.max_seq_len)
    doubt = token_file.wrong_kind(path) if tokens.dtype == token_file.TOKEN else ""
    if doubt:
        run.log.warn(f"{doubt} The run goes on as it began.")
    return tokens


def _check_vocabulary(run: Run, paths: Sequence[Path], vocab_size: int) -> None:
    """Compares the model's rows with the tokenizer's size, where a sidecar has it."""
    sizes = {path: token_file.described(path).get("vocab_size") or 0 for path in paths}
    path = max(sizes, key=sizes.__getitem__)
    both = f"{path} was made with a tokenizer of {sizes[path]:,} ids, but the model's vocab_size is {vocab_size:,}"
    if sizes[path] > vocab_size:
        raise UserError(f"{both}. For a new model, pass --vocab_size {sizes[path]}.")
    if 0 < sizes[path] < 0.9 * vocab_size and not run.resumed.path:
        run.log.warn(f"{both}, so the other rows are never used. --vocab_size {sizes[path]} would save them.")


def _end_token(settings: PretrainSettings) -> int:
    """The id that ends a document: by flag, else by the sidecars, else that of `</s>`."""
    if settings.train.eos_id is not None:
        return settings.train.eos_id
    recorded: dict[Any, Path] = {}
    for path in (*settings.train_paths, *settings.val_paths):
        recorded.setdefault(token_file.described(path).get("eos"), path)
    recorded.pop(None, None)
    if len(recorded) > 1 and settings.train.document_mask:
        each = ", ".join(f"{eos} in {path}" for eos, path in recorded.items())
        raise UserError(f"--document_mask: the files end their documents with different ids: {each}.")
    return next(iter(recorded), EOS)


def _scan(
    run: Run, files: Sequence[TokenFile], vocab_size: int, held_out: HeldOutDocuments | None = None
) -> list[np.ndarray]:
    """Reads every token; the ranks share the work. Returns the bounds of each file's held-out documents."""
    blocks = [(number, block) for number, tokens in enumerate(files) for block in range(tokens.blocks)]
    own = blocks if run.options.dry_run else blocks[run.world.rank :: run.world.size]  # in a dry run, rank 0 is alone
    results = {(number, block): scan_block(files[number], block, vocab_size, held_out) for number, block in own}
    for of_rank in run.group.gather(results):
        results = {**results, **of_rank}

    bounds = []
    for number, tokens in enumerate(files):
        scanned = [results[number, block] for block in range(tokens.blocks)]
        for one in scanned:
            if one.error:
                raise UserError(f"{one.error} Set --vocab_size to the size of the tokenizer that made the file.")
        tokens.block_checksums = [one.checksum for one in scanned]
        bounds.append(np.array([document for one in scanned for document in one.held_out], np.int64).reshape(-1))
    return bounds


def _leave_out(run: Run, path: Path, windows: Windows, bounds: np.ndarray) -> None:
    windows.held_out = bounds
    count = int((bounds[1::2] - bounds[::2]).sum())
    if count == len(windows.tokens):
        raise UserError(f"--train_data: every document of {path} is also in --val_data, so none is left to train on.")
    if count:
        documents = f"{len(bounds) // 2:,} documents of {path} ({count / len(windows.tokens):.2%} of its tokens)"
        run.log.info(f"{documents} are also in --val_data, and are left out of training.")


def _changed(run: Run, files: Sequence[TokenFile]) -> list[Path]:
    """The files that the resumed run knows by their fingerprints, but whose tokens differ elsewhere."""
    saved = run.resumed.extra_state.get("checksums", {})
    return [one.path for one in files if saved.get(token_file.fingerprint(one), one.checksum) != one.checksum]


@dataclass(frozen=True)
class TrainingData:
    """The files of --train_data, each under the fingerprint of its tokens, and those of --val_data."""

    paths: dict[str, Path]
    windows: dict[str, Windows]
    sampler: Windows | Mixture
    phase: Phase
    position: int  # where this start begins
    checksums: dict[str, str]  # of all files' tokens, by their fingerprints
    keeps_its_split: bool  # an earlier release began the run, and left no validation data out
    validation: dict[str, Windows]  # each file under its name in the metrics
    validation_fingerprint: str
    validation_changed: bool  # since the resumed run, in tokens that the fingerprint does not sample

    @property
    def fingerprint(self) -> str:
        return JOINED.join(sorted(self.windows))

    @property
    def extra_state(self) -> dict[str, Any]:
        """The JSON that the run saves about its data."""
        extra: dict[str, Any] = {"train_data": self.fingerprint, "checksums": self.checksums}
        extra["keeps_its_split"] = self.keeps_its_split
        if isinstance(self.sampler, Mixture):
            extra["mixture"] = asdict(self.phase)
        return extra

    def banner(self, end: int) -> list[str]:
        """A line for each of the first files. `end` is the position at which the run ends."""
        drawn = self.phase.drawn(max(end, self.position))
        lines = []
        for key, windows in self.windows.items():
            share = self.phase.weights[key] / RESOLUTION
            epochs = drawn.get(key, 0) / windows.count
            size = f"{len(windows.tokens):,} tokens"
            lines.append(f"Data: {self.paths[key]}, {size}, share {share:.1%}, {epochs:,.2f} epochs")
        if len(lines) > BANNER_FILES:
            most = max(drawn.get(key, 0) / windows.count for key, windows in self.windows.items())
            lines[BANNER_FILES:] = [f"Data: {len(lines) - BANNER_FILES:,} more files; none has over {most:,.2f} epochs"]
        return lines

    def validation_bytes(self, vocabulary: Vocabulary, max_tokens: int | None) -> dict[str, int]:
        return {name: windows.target_bytes(vocabulary, max_tokens) for name, windows in self.validation.items()}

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


def _sampler(
    resumed: Resumed, windows: Mapping[str, Windows], weights: dict[str, int]
) -> tuple[Windows | Mixture, Phase, int]:
    """The sampler, its phase and its position. Each file goes on where it was, and a new one starts at its start."""
    first_key, first = next(iter(windows.items()))
    position = _saved_position(resumed, first.per_step)
    saved_phase = _saved_phase(resumed, first_key)
    if len(windows) == 1 and "mixture" not in resumed.extra_state:
        whole_run = Phase(weights, position=0, drawn_before={})
        return first, whole_run, saved_phase.drawn(position).get(first_key, 0)
    phase = saved_phase.then(weights, position)
    return Mixture(windows, phase), phase, position


def open_data(run: Run, settings: PretrainSettings, micro_batches: int) -> TrainingData:
    """Opens the files of --train_data and --val_data, and checks them against the model, the run and each other."""
    train = settings.train
    model = settings.model
    train_files = [_open_file(run, path, model) for path in settings.train_paths]
    val_files = [_open_file(run, path, model) for path in settings.val_paths]
    _check_vocabulary(run, [*settings.train_paths, *settings.val_paths], model.vocab_size)
    keeps_its_split = run.resumed.continues and run.resumed.extra_state.get("keeps_its_split", False)
    if not keeps_its_split:
        refuse_shared_files(settings.train_paths, settings.val_paths, "--train_data", "--val_data")

    eos = _end_token(settings)
    _scan(run, val_files, model.vocab_size)
    held_out_bounds = _scan(run, train_files, model.vocab_size, HeldOutDocuments(val_files, eos))
    for path in _changed(run, train_files):
        changed = f"{path} has changed since {run.resumed.path} was trained on it."
        if run.resumed.continues:
            raise UserError(f"{changed} Restore it, or go on with --resume in another --checkpoint_dir.")
        run.log.warn(changed)

    mask_eos = eos if train.document_mask else None
    paths: dict[str, Path] = {}
    windows = {}
    for tokens, bounds in zip(train_files, held_out_bounds):
        key = token_file.fingerprint(tokens)
        if key in paths:
            both = f"{paths[key]} and {tokens.path}"
            raise UserError(f"--train_data: {both} hold the same tokens. Name one, with more weight.")
        paths[key] = tokens.path
        windows[key] = Windows(tokens, model.max_seq_len, train.batch_size, micro_batches, train.seed, mask_eos)
        if not keeps_its_split:
            _leave_out(run, tokens.path, windows[key], bounds)
        elif len(bounds):
            run.log.warn(f"{tokens.path} holds documents of --val_data. This run began so, and keeps its two sets.")
    weights = _weights(settings.sources, {path: key for key, path in paths.items()}, windows)
    sampler, phase, position = _sampler(run.resumed, windows, weights)

    validation = [Windows(tokens, model.max_seq_len, train.batch_size, eos=mask_eos) for tokens in val_files]
    return TrainingData(
        paths=paths,
        windows=windows,
        sampler=sampler,
        phase=phase,
        position=position,
        checksums={token_file.fingerprint(tokens): tokens.checksum for tokens in (*val_files, *train_files)},
        keeps_its_split=keeps_its_split,
        validation=dict(zip(short_names(settings.val_paths), validation)),
        validation_fingerprint=_validation_fingerprint(val_files, train),
        validation_changed=bool(_changed(run, val_files)),
    )


def refuse_scored_text(run: Run, data: TrainingData, documents: Sequence[str], vocabulary: Vocabulary) -> None:
    """Raises if the scorecard's text would be trained on. Leaving it out instead would change the run's numbers."""
    first = [] if vocabulary.bos in (None, vocabulary.eos) else [vocabulary.bos]
    texts: list[Any] = [[*first, *vocabulary.encode(document), vocabulary.eos] for document in documents]
    files: list[Any] = [windows.tokens for windows in data.windows.values()]
    found = _scan(run, files, vocab_size=2**32, held_out=HeldOutDocuments([], vocabulary.eos, texts))
    for (key, windows), bounds in zip(data.windows.items(), found):
        trained_on = np.setdiff1d(bounds[::2], windows.held_out[::2])
        if len(trained_on):
            raise UserError(
                f"--text: {len(trained_on):,} of its documents are in {data.paths[key]}, so they would be trained on. "
                "Take them out of one of the two, or add them to --val_data."
            )


def _validation_fingerprint(files: Sequence[TokenFile], train: Train) -> str:
    """All that a validation loss depends on, beside the model."""
    parts = sorted(map(token_file.fingerprint, files))
    if train.val_tokens:
        parts.append(f"at most {train.val_tokens:,} tokens of a file")
    if train.document_mask:
        parts.append("under a document mask")
    return ", ".join(parts)
