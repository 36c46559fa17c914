"""What a resumed run carries over about its data: where the blend stands, and which labels were trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from common.train.run import Run
from modelw.data.encoding import PREFIXES, Encoding
from modelw.data.feed import Source, samples_before
from modelw.data.labels import CHOICES
from modelw.formats.checkpoint import Checkpoint
from modelw.settings import Augmentation


class Past(NamedTuple):
    """What the state or checkpoint that a run goes on from says about its data."""

    notes: Mapping[str, Any]
    position: int
    resumed: bool


def past_of(run: Run) -> Past:
    if run.origin.record:
        notes = dict(run.notes)
        first_ratio = run.recorded["settings"]["session_blend_ratio"]
        notes.setdefault("blend", {"ratio": str(first_ratio), "start": [0, 0]})  # release 0.1.0 kept no such note
        return Past(notes, run.origin.record["position"], resumed=True)
    if run.origin.checkpoint:
        saved = Checkpoint(run.origin.checkpoint).saved
        return Past(saved.get("notes", {}), saved.get("position") or 0, resumed=True)
    return Past({}, 0, resumed=False)


def blend_start(past: Past, data: str, ratio: Fraction) -> tuple[int, int]:
    """The samples that each source had given when `ratio` took effect. `data` is the data's fingerprint."""
    blend = past.notes.get("blend")
    if not blend or past.notes.get("data") != data:
        return (0, 0)
    start = tuple(blend["start"])
    if Fraction(blend["ratio"]) == ratio:
        return start
    return samples_before(past.position, Fraction(blend["ratio"]), start)


def trained_labels(
    past: Past, data: str, sources: Sequence[Source], encoding: Encoding, augmentation: Augmentation
) -> dict[str, list[str]] | None:
    """The words of each kind of label in all data so far. None if the model once trained on data that is unknown."""
    same_data = past.notes.get("data") == data
    earlier = past.notes.get("labels")
    if same_data and "labels" in past.notes:
        return earlier
    if past.resumed and not same_data and earlier is None:
        return None

    seen = {encoding.meanings[token] for source in sources for token in source.corpus.first_ids(source.train)}
    labels = {}
    for kind, prefix in PREFIXES.items():
        words = {word for word in CHOICES[kind] if (prefix, word.upper()) in seen}
        if kind == "key" and augmentation.pitch_augment:  # transposing keeps only the mode
            modes = tuple(word.partition("_")[2] for word in words)
            words = {word for word in CHOICES[kind] if word.endswith(modes)}
        if earlier:
            words.update(earlier[kind])
        labels[kind] = sorted(words)
    return labels
