"""The folder walk, the disk cache, and the list of checkpoints."""

import os

import pytest

from common.data.cache import DiskCache
from common.io.folder_walk import find_files
from common.resume.checkpoints import numbered_paths, prune


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(("repeats", "again"), [(False, []), (True, ["b/1.txt"])])
def test_the_walk_follows_links_and_names_what_it_leaves_out(repeats, again, tmp_path):
    touch(tmp_path, "z.txt", "a/1.txt", "a/.2.txt", ".git/3.txt", "4.bin")
    (tmp_path / "b").symlink_to(tmp_path / "a")
    left_out = []
    found = find_files(tmp_path, lambda name: name.endswith(".txt"), repeats=repeats, left_out=left_out.append)
    assert [os.path.relpath(path, tmp_path) for path in found] == ["z.txt", "a/1.txt", *again]
    assert [os.path.relpath(path, tmp_path) for path in left_out[:3]] == [".git", "4.bin", "a/.2.txt"]


def test_pruning_goes_by_number_and_spares(tmp_path):
    touch(tmp_path, "c1", "c2", "c2.yaml", "c9", "c10", "c3-backup")
    found = numbered_paths(tmp_path, r"c(\d+)")
    assert list(found.values()) == [1, 2, 9, 10]
    prune(found, keep=0, spare=[])
    assert all(path.exists() for path in found)
    prune(found, keep=1, spare=[None, tmp_path / "c1"], companions=lambda path: [path.with_suffix(".yaml")])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c1", "c10", "c3-backup"]


def is_whole(entry):
    return (entry / "data").exists()


def test_a_cache_entry_is_made_once_and_again_if_damaged(tmp_path):
    written = []

    def write(folder):
        written.append(folder)
        touch(folder, "data")

    touch(tmp_path, ".partial-of-a-killed-run/data")
    cache = DiskCache(tmp_path, is_whole)
    assert cache.get("key", write) == cache.get("key", write) == tmp_path / "key"
    assert len(written) == 1 and not list(tmp_path.glob(".partial-*"))
    (tmp_path / "key" / "data").unlink()
    assert is_whole(cache.get("key", write)) and len(written) == 2


def test_a_dry_run_reads_the_cache_and_adds_nothing(tmp_path):
    touch(tmp_path, "cache/old/data")
    cache = DiskCache(tmp_path / "cache", is_whole, scratch=tmp_path / "scratch")
    entries = [cache.get(key, lambda folder: touch(folder, "data")) for key in ("old", "new")]
    assert entries == [tmp_path / "cache" / "old", tmp_path / "scratch" / "new"]
    assert os.listdir(tmp_path / "cache") == ["old"]
