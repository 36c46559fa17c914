"""Tar and Parquet shards give what a folder of the same images gives."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from common.cli.errors import UserError
from data2vec import evaluate, features
from data2vec.data import parquet, sources
from data2vec.data.images import Reader, Unreadable
from data2vec.data.shard_index import CODECS, Columns, Place, unpack
from data2vec.data.sources import find_subset, scan
from scripts.bench.data2vec_shards import WRITERS
from tests.data2vec.runs import assert_same_end, finetune, pretrain
from tests.support import losses

# The `shapes` validation images, as datasets 5.2 (`Dataset.to_parquet`) and webdataset 1.0 (`TarWriter`) wrote them.
SHIPPED = Path(__file__).parent / "shipped"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    return tmp_path / "caches"


@pytest.fixture(scope="module", params=WRITERS)
def packed(request, shapes, tmp_path_factory):
    """`shapes`, shuffled into shards that are named as on the Hugging Face Hub."""
    root = tmp_path_factory.mktemp("packed")
    for subset, word, count in (("train", "train", 3), ("val", "validation", 1)):
        folder = scan(shapes / subset)
        order = Random(0).sample(range(len(folder)), len(folder))
        for number in range(count):
            path = root / "data" / f"{word}-{number:05}-of-{count:05}.{request.param}"
            WRITERS[request.param](path, folder, order[number::count])
    return root


def contents(folder):
    return [folder.source(index).read() for index in range(len(folder))]


def put_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def put_parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def test_pretraining_equals_the_folders_and_resumes_exactly(packed, pretrained, tmp_path):
    pretrain(packed, tmp_path, "optimization.max_epoch=1", f"task.local_cache_path={tmp_path / 'copies'}")
    pretrain(packed, tmp_path, "dataset.num_workers=1")
    assert_same_end(tmp_path, pretrained)
    for key in ("loss", "knn_accuracy"):
        assert losses(tmp_path, key)[-2:] == losses(pretrained, key)[-2:]
    assert "task.local_cache_path is not used for shards" in (tmp_path / "hydra_train.log").read_text()


def test_fine_tuning_evaluate_and_features_equal_the_folders(packed, shapes, pretrained, tmp_path, capsys):
    results = {}
    for name, data in (("folder", shapes), ("shards", packed)):
        finetune(data, tmp_path / name, pretrained, "optimization.max_update=3")
        flags = ["--checkpoint", str(tmp_path / name), "--data", str(data)]
        features.main([*flags, "--subset", "val", "--out", f"{tmp_path}/{name}.npz"])
        capsys.readouterr()
        evaluate.main([*flags, "--methods", "head", "knn"])
        results[name] = {**json.loads(capsys.readouterr().out), "checkpoint": None}
    assert_same_end(tmp_path / "shards", tmp_path / "folder")
    assert results["shards"] == results["folder"]
    ours, theirs = (np.load(tmp_path / f"{name}.npz") for name in ("shards", "folder"))
    assert np.array_equal(ours["features"], theirs["features"]) and np.array_equal(ours["labels"], theirs["labels"])
    assert ours["paths"][0].startswith("validation-00000") and ours["paths"][0].endswith("/00000.png")


@pytest.mark.parametrize(("pattern", "label"), [("*.parquet", None), ("*.tar", "name"), ("*.tar", None)])
def test_files_from_the_real_writers(shapes, pattern, label):
    folder = scan(shapes / "val")
    shipped = scan(*SHIPPED.glob(pattern), columns=Columns(label=label))
    assert shipped.labels.tolist() == [0, 1, 2, 3, 4]
    assert shipped.classes == (tuple("01234") if (pattern, label) == ("*.tar", None) else folder.classes)
    for index in range(5):
        assert Reader().read(shipped.source(index)).tobytes() == Reader().read(folder.source(index)).tobytes()


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_any_page_layout_gives_the_bytes_that_were_written(tmp_path, compression, version):
    rng = Random(compression + version)
    for trial in range(6):
        sizes = rng.choices([1, 70, 3000, 65532, 150_000], [4, 4, 4, 1, 1], k=20)
        values = [rng.randbytes(size) if size % 7 else rng.randbytes(7) * (size // 7) for size in sizes]
        values = rng.choices([*values, bytes(100_000), b"", None, None], k=40) + [b"same"] * 20
        structs = [None if rng.random() < 0.1 else {"bytes": value, "path": None} for value in values]
        if trial % 3 == 0:
            table = pa.table({"image": structs})
            values = [struct and struct["bytes"] for struct in structs]
        else:
            values = [value or b"" for value in values] if trial % 3 == 1 else values
            table = pa.table([values], pa.schema([pa.field("image", pa.large_binary(), nullable=trial % 3 != 1)]))
        path = tmp_path / f"{trial}.parquet"
        pq.write_table(
            table,
            path,
            compression=compression,
            data_page_version=version,
            use_dictionary=trial < 3,
            row_group_size=rng.choice([7, 100]),
            write_batch_size=rng.choice([2, 1024]),
            data_page_size=rng.choice([100, 2**20]),
            dictionary_pagesize_limit=rng.choice([5000, 2**20]),
        )
        folder = scan(path)
        assert len(folder) == len(values)
        for index, value in enumerate(values):
            if value:
                assert folder.source(index).read() == value
            else:
                with pytest.raises(Unreadable, match="holds no bytes"):
                    Reader().read(folder.source(index))


def test_an_image_is_read_without_the_rest_of_its_snappy_page(tmp_path):
    rng = Random(0)
    images = [rng.randbytes(60_000) + b"compressible" * 4000 for _ in range(30)]
    folder = scan(put_parquet(tmp_path / "a.parquet", image=images))
    assert contents(folder) == images
    assert Place(*folder.places.T).unpacked.max() <= 3 * 2**16 and "costs unpacking" not in str(folder)
    pq.write_table(pa.table({"image": images}), tmp_path / "b.parquet", compression="zstd")
    assert "Each image costs unpacking 3 MiB" in str(scan(tmp_path / "b.parquet"))


def test_snappy_that_copies_from_an_earlier_block_is_unpacked_whole():
    first_block = (2**16).to_bytes(4, "little") + Random(0).randbytes(2**16 - 4)
    literal = bytes([61 << 2]) + (2**16 - 1).to_bytes(2, "little") + first_block
    copy_of_the_last_four = bytes([3 << 2 | 2, 4, 0])
    stored = b"\x84\x80\x04" + literal + copy_of_the_last_four
    page = parquet._Page.read(io.BytesIO(stored), len(stored), CODECS.index("snappy"), 2**16 + 4)
    place = page.next_value()
    assert unpack(stored[place.start :][: place.stored], place.codec, place.unpacked) == first_block + first_block[-4:]


def test_a_tars_samples(tmp_path):
    members = [
        ("./b.cls", b"\xef\xbb\xbf2\r\n"),
        ("a.JPEG", b"a"),
        ("./b.png", b"b"),
        ("._a.JPEG", b"a Mac's"),
        ("a.json", b'{"label": 0}'),
        ("README.md", b""),
        ("a.jpeg", b"the same key again"),
        ("고양이/" + "long" * 40 + ".jpg", b"long"),
    ]
    folder = scan(put_tar(tmp_path / "a.tar", members))
    assert contents(folder) == [b"the same key again", b"long", b"a", b"b"]
    assert (folder.labels.tolist(), folder.classes, folder.others[0]) == ([-1, -1, 0, 2], ("0", "1", "2"), 2)
    with pytest.raises(UserError, match="a.tar/a.jpeg has no label.*task.label_column"):
        folder.labelled()


def test_hard_links_and_16_bit_colour_in_a_tar(tmp_path):
    Image.fromarray(np.full((4, 4), 4095, np.uint16)).save(tmp_path / "a.png")
    os.link(tmp_path / "a.png", tmp_path / "b.png")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("a.png", "b.png"):
            tar.add(tmp_path / name, name)
    folder = scan(tmp_path / "a.tar")
    assert [Reader(bits=12).read(folder.source(index)).getpixel((0, 0)) for index in (0, 1)] == [(255, 255, 255)] * 2


def test_several_images_or_labels_are_chosen_by_name(tmp_path):
    tar = put_tar(tmp_path / "a.tar", [("1.jpg", b"photo"), ("1.seg.png", b"mask"), ("1.txt", b"cat\n")])
    table = put_parquet(tmp_path / "a.parquet", **{"jpg": [b"photo"], "mask": [b"mask"], "txt": ["cat"]})
    for path in (tar, table):
        with pytest.raises(UserError, match="task.image_column"):
            scan(path)
        folder = scan(path, columns=Columns("jpg", "txt"))
        assert (contents(folder), folder.classes) == ([b"photo"], ("cat",))
        for columns in (Columns("jgp"), Columns("jpg", "absent")):
            with pytest.raises(UserError, match="Did you mean jpg|hold no images|absent"):
                scan(path, columns=columns)


def test_class_names_keep_their_numbers(tmp_path):
    def put(name, classes, labels):
        info = {"info": {"features": {"fine": {"_type": "ClassLabel", "names": classes}}}}
        table = pa.table({"img": [b"x"] * len(labels), "fine": labels}, metadata={"huggingface": json.dumps(info)})
        pq.write_table(table, tmp_path / name)
        return tmp_path / name

    first = put("a.parquet", ["tench", "crane", "crane"], [2, 0, -1, 1])
    folder = scan(first)
    assert (folder.classes, folder.labels.tolist()) == (("tench", "crane", "crane (2)"), [-1, 0, 1, 2])
    with pytest.raises(UserError, match="b.parquet names its classes differently"):
        scan(first, put("b.parquet", ["crane", "tench"], [0]))
    with pytest.raises(UserError, match="has the label 2, but classes are numbered from 0 to 1"):
        scan(put("c.parquet", ["crane", "tench"], [2]))


def test_subsets_are_told_by_a_word_in_the_path(tmp_path):
    names = ["in1k-train-0.tar", "default/train/0.tar", "pretrain.tar", "in1k-validation-0.tar", "eval-0.tar"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_subset(tmp_path, "train") == [tmp_path / name for name in names[:2]]
    assert find_subset(tmp_path, "val") == find_subset(tmp_path, "valid") == [tmp_path / names[3]]
    assert find_subset(tmp_path, "test") == [tmp_path / "eval-0.tar"]
    assert find_subset(tmp_path, "pretrain") == [tmp_path / "pretrain.tar"]


def test_archives_beside_images(shapes, tmp_path):
    data = shutil.copytree(shapes / "val", tmp_path / "data")
    put_tar(data / "unpacked.tar", [("a.jpg", b"a")])
    assert len(scan(data)) == 5 and scan(data).others[0] == 1
    put_tar(data / "ring" / "a.tar", [("a.jpg", b"a")])
    with pytest.raises(UserError, match="both shards and loose images"):
        scan(data / "ring")
    (tmp_path / "zipped").mkdir()
    put_tar(tmp_path / "zipped" / "a.tar.gz", [("a.jpg", b"a")], "w:gz")
    with pytest.raises(UserError, match="a.tar.gz cannot be read in place"):
        scan(tmp_path / "zipped")


def test_the_index_is_kept_until_its_shard_changes(tmp_path, cache, monkeypatch):
    path = put_tar(tmp_path / "a.tar", [("a.jpg", b"old")])
    scan(path, keep_index=False)
    assert not cache.exists()
    before = scan(path)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "index_tar", None)
        assert contents(scan(path)) == [b"old"]
    [entry] = cache.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:-30])
    assert contents(scan(path)) == [b"old"]

    put_tar(path, [("a.cls", b"0"), ("a.jpg", b"new")])
    os.utime(path, ns=(1, 1))
    assert contents(scan(path)) == [b"new"]
    with pytest.raises(UserError, match="a.tar has changed since this command began"):
        Reader().read_or_skip(before.source(0))


def test_several_processes_give_the_same_index(packed, monkeypatch):
    alone = scan(packed, keep_index=False)
    monkeypatch.setattr(sources, "PARALLEL_BYTES", 0)
    together = scan(packed)
    assert together.digest == alone.digest and np.array_equal(together.places, alone.places)


def test_a_shard_that_is_cut_short_is_refused(packed, tmp_path):
    [shard] = packed.rglob("validation*")
    data = shard.read_bytes()
    used = len(data.rstrip(b"\0"))
    for length in [0, 100, *range(512, used, 512)]:
        (tmp_path / shard.name).write_bytes(data[:length])
        with pytest.raises(UserError, match=f"{shard.name} is damaged"):
            scan(tmp_path / shard.name, keep_index=False)


def test_a_changed_byte_in_a_page_is_an_error_or_leaves_the_count(packed, tmp_path):
    [shard] = packed.rglob("validation*")
    rng = Random(0)
    refused = 0
    for position in range(4, 104):
        data = bytearray(shard.read_bytes())
        data[position] ^= rng.randrange(1, 256)
        (tmp_path / shard.name).write_bytes(data)
        try:
            assert len(scan(tmp_path / shard.name, keep_index=False)) == 5
        except UserError:
            refused += 1
    assert refused > 5


def test_a_touched_shard_is_read_on(packed, tmp_path):
    folder = scan(shutil.copytree(packed, tmp_path / "data"))
    before = contents(folder)
    os.utime(folder.shards[0].path, ns=(1, 1))
    assert contents(folder) == before


def test_a_folder_of_shards_means_what_its_card_says(tmp_path):
    for name in ("small/a.parquet", "small/b.parquet", "large/a.parquet", "train/a.parquet", "train/a.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_subset(tmp_path, "train") == [tmp_path / "train/a.parquet"]  # one format
    (tmp_path / "README.md").write_text(
        """---
configs:
- {config_name: small, default: true, data_files: {train: small/*, validation: small/b.parquet}}
- {config_name: large, data_files: large/*}
---"""
    )
    assert find_subset(tmp_path, "train") == [tmp_path / "small/a.parquet"]
    assert find_subset(tmp_path, "val") == [tmp_path / "small/b.parquet"]
    assert find_subset(Path(f"{tmp_path}:large"), "train") == [tmp_path / "large/a.parquet"]


def test_half_a_download_is_refused(packed, tmp_path):
    data = shutil.copytree(packed, tmp_path / "data")
    next(data.rglob("train-00001*")).unlink()
    with pytest.raises(UserError, match="has only 2 of the 3 files"):
        pretrain(data, tmp_path / "out")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": [bytes(2**21)]}, "unpacks to 2,097,1.., over the limit"),
        ({"image": [b"x"] * 256, "label": ["long" * 2**14] * 256}, "column label is over the limit of 4,096"),
        ({"image": [{"bytes": b"x", "path": "long" * 2**14}]}, "column image.path is over the limit of 4,096"),
        ({"image": pa.nulls(10**5, pa.binary())}, "100,000 rows .* more than its bytes"),
    ],
    ids=["page", "label", "name", "rows"],
)
def test_a_small_parquet_file_cannot_unpack_past_the_limits(tmp_path, monkeypatch, columns, message):
    monkeypatch.setattr(parquet, "LARGE_PAGE_BYTES", 2**20)
    with pytest.raises(UserError, match=message):
        scan(put_parquet(tmp_path / "a.parquet", **columns))


def mutated_parquet(rng):
    """A small valid shard with a few bytes changed, and its number of rows."""
    rows = [{"bytes": rng.randbytes(rng.choice([0, 5, 90])) * 3, "path": "a.png"} for _ in range(rng.randint(1, 9))]
    file = io.BytesIO()
    pq.write_table(
        pa.table({"image": rows, "label": range(len(rows))}),
        file,
        compression=rng.choice(["none", "snappy", "zstd", "gzip", "brotli", "lz4"]),
        data_page_version=rng.choice(["1.0", "2.0"]),
        use_dictionary=rng.random() < 0.5,
        row_group_size=rng.choice([3, 100]),
        write_statistics=False,
    )
    data = bytearray(file.getvalue())
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(rng.choice([60, len(data)]))
        patch = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\xff" * rng.randint(1, 9)])
        data[start : start + len(patch)] = patch
    return data, len(rows)


def read_or_refuse(path, data, rows):
    """Returns whether the shard was read. Anything but its rows or a clear error fails."""
    path.write_bytes(data)
    try:
        folder = scan(path, keep_index=False)
    except UserError as error:
        assert str(path.parent) in str(error)
        return False
    assert len(folder) == rows
    for index in range(rows):
        assert Reader(warn=lambda line: None).read_or_skip(folder.source(index)) is None
    return True


def test_any_damage_to_parquet_gives_its_rows_or_a_clear_error(tmp_path):
    read = [read_or_refuse(tmp_path / "a.parquet", *mutated_parquet(Random(seed))) for seed in range(300)]
    assert 30 < sum(read) < 270


def test_an_unknown_codec_is_an_error_and_no_abort(tmp_path):
    path = put_parquet(tmp_path / "a.parquet", image=[b"x"])
    name_then_snappy = b"\x18\x05image\x15\x02"
    path.write_bytes(path.read_bytes().replace(name_then_snappy, name_then_snappy[:-1] + bytes([2 * 53])))
    with pytest.raises(UserError, match="its compression, number 53"):
        scan(path)
