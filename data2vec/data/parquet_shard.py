"""Indexes a Parquet shard as Hugging Face's `datasets` writes it: images as {bytes, path}, and a ClassLabel."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from common.cli.errors import UserError, nearest
from data2vec.data import parquet_pages
from data2vec.data.shard_index import Columns, Place, ShardIndex

LABEL_COLUMNS = ("label", "labels")


def _leaves(parquet: Any) -> dict[str, int]:
    """The number of each stored column by its path, such as `image.bytes`."""
    return {parquet.schema.column(number).path: number for number in range(len(parquet.schema))}


def _image_column(path: Path, parquet: Any, chosen: str | None) -> tuple[str, int]:
    """The column's name, and the number of the stored column that has its bytes."""
    candidates = {}
    for leaf, number in _leaves(parquet).items():
        column = parquet.schema.column(number)
        is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
        if is_binary and not column.max_repetition_level:  # a list would hold several images a row
            candidates[leaf.removesuffix(".bytes")] = number
    if not candidates:
        raise UserError(f"{path} has no column of image files among {', '.join(parquet.schema_arrow.names)}.")
    if chosen is None and len(candidates) > 1:
        raise UserError(
            f"{path} has the columns {' and '.join(candidates)}. Set task.image_column or --image_column to one."
        )
    name = chosen or next(iter(candidates))
    if name not in candidates:
        raise UserError(f"{path} has no column of image files named {name}.{nearest(name, candidates)}")
    return name, candidates[name]


def _class_names(parquet: Any) -> dict[str, list[str]]:
    """The names of the classes of each ClassLabel column."""
    metadata = parquet.schema_arrow.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _label_column(path: Path, parquet: Any, chosen: str | None) -> str | None:
    """The chosen column; else the one with a usual name; else the only ClassLabel."""
    import pyarrow as pa

    def holds_labels(kind: Any) -> bool:
        if pa.types.is_dictionary(kind):
            kind = kind.value_type
        return pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.bool_())

    candidates = [field.name for field in parquet.schema_arrow if holds_labels(field.type)]
    if chosen:
        if chosen not in candidates:
            raise UserError(
                f"{path} has no column of whole numbers or text named {chosen}.{nearest(chosen, candidates)}"
            )
        return chosen
    for name in LABEL_COLUMNS:
        if name in candidates:
            return name
    named = [name for name in _class_names(parquet) if name in candidates]
    return named[0] if len(named) == 1 else None


def _index(path: Path, parquet: Any, columns: Columns) -> ShardIndex:
    rows = parquet.metadata.num_rows
    image, stored_column = _image_column(path, parquet, columns.image)
    label = _label_column(path, parquet, columns.label)

    names = [""] * rows
    if f"{image}.path" in _leaves(parquet):
        structs = parquet.read([f"{image}.path"], use_threads=False)[image].to_pylist()
        names = [str(struct["path"] or "") if struct else "" for struct in structs]
    labels = parquet.read([label], use_threads=False)[label].to_pylist() if label else [None] * rows

    places: list[Place] = []
    max_level = parquet.schema.column(stored_column).max_definition_level
    with open(path, "rb") as file:
        for group in range(parquet.metadata.num_row_groups):
            chunk = parquet.metadata.row_group(group).column(stored_column)
            places += parquet_pages.value_places(file, chunk, max_level)
    return ShardIndex(
        names=names,
        labels=labels,
        places=np.array(places, np.int64).reshape(rows, len(Place._fields)),
        class_names=_class_names(parquet).get(label or "", []),
    )


def index_parquet(path: Path, columns: Columns) -> ShardIndex:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: reading Parquet needs pyarrow. Run `pip install pyarrow`.") from None
    try:
        with open(path, "rb") as file:
            return _index(path, pyarrow.parquet.ParquetFile(file), columns)
    except (*parquet_pages.DAMAGE, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is damaged, or cannot be read as Parquet: {str(error).rstrip('.')}.") from None
