"""Loads the same images from a folder, a tar file and Parquet, and indexes a shard at two sizes. Prints JSON."""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from common.cli.errors import run_command
from common.cli.flags import option, parse
from data2vec.compat.config import compose, read_config
from data2vec.data.folder import Folder
from data2vec.data.images import Reader
from data2vec.data.sampler import Batches, Epochs
from data2vec.data.sources import scan
from data2vec.settings import Masking, Network, Unlabelled, Views
from scripts.bench.data2vec_case import write_photos

BATCH = 16
# Run in a process of its own, whose peak memory is then that of one scan.
INDEXING = """
import json, pathlib, re, sys, time
import pyarrow.parquet
from data2vec.data.sources import scan
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
def seconds():
    began = time.process_time()
    scan(pathlib.Path(sys.argv[1]))
    return round(time.process_time() - began, 3)
before = peak()
print(json.dumps({"cpu_s": seconds(), "added_peak_mib": round(peak() - before, 1), "cached_cpu_s": seconds()}))
"""


@dataclass(frozen=True)
class Settings:
    """Flags."""

    data: Path | None = option(None, "A folder of images. Default: generated JPEGs of ImageNet's usual size.")
    images: int = option(1000, "How many to load, and to index; ten times as many are indexed too.", least=1)
    preset: str = option("base_images_only_task", "The pretraining recipe, which sets the crop's size and the masks.")


def write_tar(path: Path, folder: Folder, indices: Sequence[int]) -> None:
    """A WebDataset shard: each image under its name in the folder, and its class's number in a .cls file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for index in indices:
            name = Path(folder.name(index))
            parts = {name: folder.path(index).read_bytes(), name.with_suffix(".cls"): b"%d" % folder.labels[index]}
            for part, data in parts.items():
                member = tarfile.TarInfo(str(part))
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def write_parquet(path: Path, folder: Folder, indices: Sequence[int], **options: Any) -> None:
    """A shard as on the Hugging Face Hub: row groups of 100 images, with pyarrow's default snappy and dictionaries."""
    features = {"image": {"_type": "Image"}, "label": {"names": folder.classes, "_type": "ClassLabel"}}
    schema = pa.schema(
        {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, schema, **options) as writer:
        for start in range(0, len(indices), 100):
            group = indices[start : start + 100]
            images = [{"bytes": folder.path(index).read_bytes(), "path": folder.path(index).name} for index in group]
            writer.write_table(pa.table({"image": images, "label": folder.labels[list(group)]}, schema))


WRITERS = {"tar": write_tar, "parquet": write_parquet}


def loading(folders: dict[str, Folder], preset: str) -> dict[str, float]:
    """Images a CPU second in one shuffled epoch of pretraining. The sources take turns at each batch."""
    config = compose(read_config(None, preset)[0])
    loaders = {name: Batches(folder, Reader(), config[Network], config[Views]) for name, folder in folders.items()}
    count = len(folders["folder"])
    order = Epochs(count, BATCH, 1, seed=1, reshuffle=True, loader=loaders["folder"].centred)
    names = list(folders)
    seconds = dict.fromkeys(names, 0.0)
    for step in range(order.steps):
        [part] = order.indices(step * BATCH).micro_batches
        names.append(names.pop(0))  # whichever comes first finds the processor's caches cold
        for name in names:
            began = time.process_time()
            loaders[name].masked(part, config[Masking], config[Unlabelled])
            seconds[name] += time.process_time() - began
    return {name: round(count / total, 1) for name, total in seconds.items()}


def indexing(shard: Path) -> dict[str, float]:
    result = subprocess.run([sys.executable, "-c", INDEXING, shard], check=True, capture_output=True, text=True)
    return {"shard_mib": round(shard.stat().st_size / 2**20), **json.loads(result.stdout)}


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "scripts.bench.data2vec_shards", __doc__, argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["XDG_CACHE_HOME"] = temporary
        folder = scan(settings.data or write_photos(scratch / "photos", settings.images))
        indices = sorted(torch.randperm(len(folder))[: settings.images].tolist())
        folders = {"folder": folder.select(torch.tensor(indices).numpy())}
        indexed = {}
        for kind, write in WRITERS.items():
            for times in (10, 1):
                shard = scratch / f"shard.{kind}"
                write(shard, folder, indices * times)
                indexed[f"{kind} {times}x"] = indexing(shard)
            folders[kind] = scan(shard)
        speeds = loading(folders, settings.preset)
    shares = {kind: round(speeds[kind] / speeds["folder"], 3) for kind in WRITERS}
    print(json.dumps({"images_per_s_a_core": speeds, "of_the_folders": shares, "indexing": indexed}, indent=2))


if __name__ == "__main__":
    run_command(main)
