"""The utterances of an index that pass the config's filter, and why the others do not."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.cli.errors import UserError
from speech_llm.data.audio import can_resample
from speech_llm.data.cache import NO_TOKENS
from speech_llm.formats.config import Recipe

REPEATED = "listed again"


class Corpus:
    """`vocab_size` is None for an index without text tokens, whose limits then go unchecked."""

    def __init__(self, table: pa.Table, recipe: Recipe, vocab_size: int | None) -> None:
        self.table = table
        self.all_seconds = self._numbers("samples") / self._numbers("rate")
        text, speech = (pc.list_value_length(table[name]).to_numpy() for name in ("text", "speech"))
        usable = np.ones(len(table), bool)
        self.skipped: dict[str, np.ndarray] = {}
        for reason, hit in self._faults(recipe, text, vocab_size):
            if (hit := hit & usable).any():
                self.skipped[reason] = np.flatnonzero(hit)
                usable &= ~hit
        self.rows = np.flatnonzero(usable)
        self.text_lengths, self.lengths = text[self.rows], speech[self.rows]

    def _numbers(self, column: str) -> np.ndarray:
        return self.table[column].to_numpy()

    def _faults(self, recipe: Recipe, text: np.ndarray, vocab_size: int | None) -> Iterator[tuple[str, np.ndarray]]:
        limits, rates, table, codes = recipe.limits, self._numbers("rate"), self.table, recipe.lm.speech_token_size
        yield REPEATED, pc.index_in(table["wav"], table["wav"].combine_chunks()).to_numpy() != np.arange(len(table))
        for problem in sorted(filter(None, table["problem"].unique().to_pylist())):
            yield problem, pc.equal(table["problem"], problem).to_numpy()
        yield f"a speech token not below speech_token_size ({codes})", self._numbers("top_speech") >= codes
        frames = self._numbers("samples") * 100 / rates
        yield f"shorter than {limits.min_length / 100:g} s", frames < limits.min_length
        yield f"longer than {limits.max_length / 100:g} s", frames > limits.max_length
        if vocab_size:
            yield f"a text token outside the model's {vocab_size}", self._numbers("top_text") >= vocab_size
            yield f"fewer than {limits.token_min_length} text tokens", text < limits.token_min_length
            yield f"more than {limits.token_max_length} text tokens", text > limits.token_max_length
            ratio = text / np.maximum(frames, 1e-9)
            yield "too little text for its length", ratio < limits.min_output_input_ratio
            yield "too much text for its length", ratio > limits.max_output_input_ratio
        yield (
            f"sampled below {limits.min_sample_rate} Hz",
            (rates < limits.min_sample_rate) & (rates != limits.resample_rate),
        )
        unusual = [rate for rate in np.unique(rates).tolist() if not can_resample(rate, limits.resample_rate)]
        yield "an unusual sample rate", np.isin(rates, unusual)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {name: self.table[name][int(self.rows[number])].as_py() for name in ("wav", "text", "speech", "audio")}

    @property
    def hours(self) -> float:
        return float(self.all_seconds[self.rows].sum()) / 3600

    @property
    def fingerprint(self) -> str:
        """Of the content and its order, wherever the files lie."""
        digest = hashlib.sha256(self._numbers("checksum")[self.rows].tobytes()).hexdigest()[:16]
        return f"{len(self)} utterances ({digest})"

    def detail(self, row: int) -> str:
        return self.table["detail"][int(row)].as_py() or self.table["wav"][int(row)].as_py()

    def report(self, name: object) -> list[str]:
        """Lines for the log. Raises if nothing is left."""
        skips = [
            f"Skipped {len(rows):,}: {reason}. The first: {self.detail(rows[0])}"
            for reason, rows in self.skipped.items()
        ]
        if not len(self):
            hint = ["python -m speech_llm.prepare --make_tokens makes missing tokens."] * (NO_TOKENS in self.skipped)
            raise UserError("\n".join([f"{name} has no usable utterance among {len(self.table):,}.", *skips, *hint]))
        return [f"{name}: {len(self):,} utterances, {self.hours:,.3f} hours.", *skips]
