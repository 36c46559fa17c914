"""Indexes a WebDataset shard: a tar file in which the files KEY.jpg, KEY.cls, KEY.json and so on make one sample."""

from __future__ import annotations

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from common.cli.errors import UserError
from data2vec.data.folder import HIDDEN, is_image
from data2vec.data.shard_index import Columns, Label, Place, ShardIndex

MAX_LABEL_BYTES = 2**24  # of a sample's .cls or .json


class Member(NamedTuple):
    name: str
    place: Place | None  # None for what is no regular file


def _members(file: BinaryIO) -> Iterator[Member]:
    """The entries other than folders, from their headers alone."""
    places: dict[str, Place] = {}
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in iter(tar.next, None):
            tar.members.clear()  # type: ignore[attr-defined]  # or it would keep every header
            if member.isreg() and not member.issparse():
                places[member.name] = Place.plain(member.offset_data, member.size)
            elif member.islnk() and member.linkname in places:  # tar stores a hard-linked file once
                places[member.name] = places[member.linkname]
            if not member.isdir():
                yield Member(member.name.removeprefix("./"), places.get(member.name))
        end = tar.offset

    # tarfile takes a cut or damaged header for the end. The real end has zeros, and nothing after them.
    file.seek(end)
    tail = file.read(2**20)
    if not tail or tail.strip(b"\0"):
        raise tarfile.ReadError(f"it breaks off, or another archive follows, at byte {end:,}")


def _samples(file: BinaryIO, others: list[str]) -> list[dict[str, Member]]:
    """Each sample's files by extension, which is all after the first dot. The rest is added to `others`."""
    samples = []
    latest: dict[str, dict[str, Member]] = {}
    for member in _members(file):
        if member.place is None or any(part.startswith(HIDDEN) for part in member.name.split("/")):
            others.append(member.name)
            continue
        folder, _, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        key = f"{folder}/{stem}"
        if key not in latest or extension.lower() in latest[key]:  # a key may be used again
            latest[key] = {}
            samples.append(latest[key])
        latest[key][extension.lower()] = member
    return samples


def _image(path: Path, sample: dict[str, Member], column: str | None) -> Member | None:
    if column:
        return sample.get(column.lower())
    images = [member for member in sample.values() if is_image(member.name)]
    if len(images) > 1:
        raise UserError(
            f"{path}: {images[0].name} and {images[1].name} are one sample, as they agree up to the first dot. "
            "Set task.image_column or --image_column to the extension of the one to use."
        )
    return images[0] if images else None


def _text(file: BinaryIO, member: Member) -> str:
    assert member.place
    if member.place.size > MAX_LABEL_BYTES:
        raise ValueError(f"it is over the limit of {MAX_LABEL_BYTES:,} bytes")
    file.seek(member.place.start)
    return file.read(member.place.size).decode("utf-8-sig").strip()


def _label(path: Path, file: BinaryIO, sample: dict[str, Member], column: str | None) -> Label:
    """The label in the file with the extension `column`, or in that field of the .json; by default .cls or `label`."""
    own_file = sample.get((column or "cls").lower())
    member = own_file or sample.get("json")
    if member is None:
        return None
    try:
        text = _text(file, member)
        if own_file:
            return int(text) if text.removeprefix("-").isdecimal() else text or None
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: the label in {member.name} cannot be read: {error}.") from None
    label = fields.get(column or "label") if isinstance(fields, dict) else None
    return label if isinstance(label, (int, str)) else None


def index_tar(path: Path, columns: Columns) -> ShardIndex:
    names = []
    labels = []
    places = []
    others: list[str] = []
    with open(path, "rb") as file:
        try:
            samples = _samples(file, others)
        except tarfile.TarError as error:
            raise UserError(
                f"{path} is damaged, or is no plain tar file ({error}). A compressed one cannot be read in place."
            ) from None
        for sample in samples:
            image = _image(path, sample, columns.image)
            if image is None:
                others.extend(member.name for member in sample.values())
                continue
            names.append(image.name)
            labels.append(_label(path, file, sample, columns.label))
            places.append(image.place)
    return ShardIndex(names, labels, np.array(places, np.int64).reshape(-1, len(Place._fields)), others=others)
