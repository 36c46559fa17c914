"""The utterances of an index that pass the config's filter, and why the others do not."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.cli.errors import UserError
from common.data.audio import can_resample
from common.data.dropped import require_enough_kept
from speech_llm.compat.config import Hyperparameters
from speech_llm.data.cache import NO_TOKENS, OTHER_RECORDING, UNDECODABLE

REPEATED = "listed again"


class Utterances:
    """The usable utterances of an index. `lengths` counts their speech tokens, and `text_lengths` their text tokens.

    `vocab_size` is None for an index without text tokens, whose limits then go unchecked.
    """

    def __init__(self, table: pa.Table, hparams: Hyperparameters, vocab_size: int | None) -> None:
        self.table = table
        self.all_seconds = self._numbers("samples") / self._numbers("rate")
        text_lengths = pc.list_value_length(table["text"]).to_numpy()
        speech_lengths = pc.list_value_length(table["speech"]).to_numpy()
        usable = np.ones(len(table), bool)
        self.skipped: dict[str, np.ndarray] = {}  # each row under the first reason that applies
        faults = dict(self._faults(hparams, vocab_size))
        self.filters = dict(self._filters(hparams, text_lengths, vocab_size))
        for reason, mask in (faults | self.filters).items():
            newly_skipped = mask & usable
            if newly_skipped.any():
                self.skipped[reason] = np.flatnonzero(newly_skipped)
                usable &= ~newly_skipped
        self.rows = np.flatnonzero(usable)
        self.text_lengths = text_lengths[self.rows]
        self.lengths = speech_lengths[self.rows]

    def _numbers(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy()

    def _faults(self, hparams: Hyperparameters, vocab_size: int | None) -> Iterator[tuple[str, np.ndarray]]:
        """Each reason why an utterance cannot be used, with a mask of the rows that it applies to."""
        table = self.table
        first_occurrence = pc.index_in(table["wav"], table["wav"].combine_chunks()).to_numpy()
        yield REPEATED, first_occurrence != np.arange(len(table))
        problems = [problem for problem in table["problem"].unique().to_pylist() if problem]
        for problem in sorted(problems):
            yield problem, pc.equal(table["problem"], problem).to_numpy()
        codes = hparams.lm.speech_token_size
        yield f"a speech token not below speech_token_size ({codes})", self._numbers("top_speech") >= codes
        if vocab_size:
            yield f"a text token outside the model's {vocab_size}", self._numbers("top_text") >= vocab_size
        sample_rates = self._numbers("rate")
        target = hparams.limits.resample_rate
        unusual = [rate for rate in np.unique(sample_rates).tolist() if not can_resample(rate, target)]
        yield "an unusual sample rate", np.isin(sample_rates, unusual)

    def _filters(
        self, hparams: Hyperparameters, text_lengths: np.ndarray, vocab_size: int | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The same for the config's limits."""
        limits = hparams.limits
        sample_rates = self._numbers("rate")
        frames = self._numbers("samples") * 100 / sample_rates  # of 10 ms
        yield f"shorter than {limits.min_length / 100:g} s", frames < limits.min_length
        yield f"longer than {limits.max_length / 100:g} s", frames > limits.max_length
        if vocab_size:
            yield f"fewer than {limits.token_min_length} text tokens", text_lengths < limits.token_min_length
            yield f"more than {limits.token_max_length} text tokens", text_lengths > limits.token_max_length
            ratio = text_lengths / np.maximum(frames, 1e-9)
            yield "too little text for its length", ratio < limits.min_output_input_ratio
            yield "too much text for its length", ratio > limits.max_output_input_ratio
        too_low = (sample_rates < limits.min_sample_rate) & (sample_rates != limits.resample_rate)
        yield f"sampled below {limits.min_sample_rate} Hz", too_low

    def subset(self, mask: np.ndarray) -> Utterances:
        subset = copy.copy(self)
        subset.rows = self.rows[mask]
        subset.text_lengths = self.text_lengths[mask]
        subset.lengths = self.lengths[mask]
        return subset

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = int(self.rows[number])
        return {name: self.table[name][row].as_py() for name in ("wav", "text", "speech", "audio")}

    @property
    def speakers(self) -> list[str]:
        return self.table["spk"].take(self.rows).to_pylist()

    @property
    def hours(self) -> float:
        return float(self.all_seconds[self.rows].sum()) / 3600

    @property
    def fingerprint(self) -> str:
        """A checksum of the content and its order, wherever the files lie."""
        digest = hashlib.sha256(self._numbers("checksum")[self.rows].tobytes()).hexdigest()[:16]
        return f"{len(self)} utterances ({digest})"

    @property
    def digests(self) -> list[int]:
        """A hash of each utterance's sound."""
        return self._numbers("digest")[self.rows].tolist()

    @property
    def has_corrections(self) -> bool:
        return bool(self._numbers("corrected").any())

    def codec_checksum(self, name: object, expected: str = "") -> str:
        """The checksum of the one codec that made the tokens, which must be the `expected` one. "" is unknown."""
        checksums = {expected, *self.table["codec"].take(self.rows).unique().to_pylist()} - {""}
        if len(checksums) > 1:
            raise UserError(
                f"{name} has tokens of other codec weights than the model or the rest of the data. "
                "`prepare` with the right --codec_model makes them again."
            )
        return min(checksums, default="")

    def require_enough_usable(self, name: object, max_bad_share: float | None, is_preset: bool = False) -> None:
        """Raises if too much is skipped. The user's own filter may drop any share, and a preset's up to half."""
        if UNDECODABLE in self.skipped:
            raise UserError(self.detail(self.skipped[UNDECODABLE][0]))
        skipped = {reason: rows for reason, rows in self.skipped.items() if reason != REPEATED}
        total = len(self.table) - len(self.skipped.get(REPEATED, ()))

        def require(counted: dict[str, np.ndarray], max_share: float | None) -> None:
            if counted:
                reason = max(counted, key=lambda reason: len(counted[reason]))
                cause = f"The most common cause is {reason!r}, as in {self.detail(counted[reason][0])}"
                require_enough_kept(sum(map(len, counted.values())), total, f"utterances of {name}", cause, max_share)

        require({reason: rows for reason, rows in skipped.items() if reason not in self.filters}, max_bad_share)
        if is_preset:
            require(skipped, max(max_bad_share or 0, 0.5))

    def detail(self, row: int) -> str:
        """The error that indexing met in this row, or else its file's name."""
        return self.table["detail"][int(row)].as_py() or self.table["wav"][int(row)].as_py()

    def report(self, name: object) -> list[str]:
        """Lines for the log. Raises if nothing is left."""
        skips = [
            f"Skipped {len(rows):,}: {reason}. The first: {self.detail(rows[0])}"
            for reason, rows in self.skipped.items()
        ]
        if not len(self):
            lines = [f"{name} has no usable utterance among {len(self.table):,}.", *skips]
            if NO_TOKENS in self.skipped or OTHER_RECORDING in self.skipped:
                lines.append("`quintet speech_llm prepare --make_tokens` makes missing tokens.")
                lines.append("If it has made them, give this command the same --codec and --codebooks.")
            raise UserError("\n".join(lines))
        return [f"{name}: {len(self):,} utterances, {self.hours:,.3f} hours.", *skips]
