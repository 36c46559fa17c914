"""Folders and hub ids mean what they mean to `datasets`. The real hub client talks to a stand-in on loopback."""

import sys

import pytest

from common.cli.errors import UserError, run_command
from common.data.datasets import find_dataset
from common.data.records import SUFFIXES
from tests.common.data.stand_in_hub import stand_in_hub
from tests.support import run

SHARDS = [f"data/train-0000{number}-of-00003.parquet" for number in range(3)]


def card(*lines):
    return {"README.md": "---\nconfigs:\n" + "".join(f"- {line}\n" for line in lines) + "---\n"}


def found(folder, names, ending="", readme=None, **options):
    for name, text in {**dict.fromkeys(names, "x"), **(readme or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    paths = find_dataset(f"{folder}{ending}", SUFFIXES, "--data", **options)
    return [path.relative_to(folder).as_posix() for path in paths]


@pytest.mark.parametrize(
    ("taken", "others"),
    [
        (SHARDS, ["data/test-00000-of-00001.parquet", "train_stats.json"]),
        (["data/train_sft-00000-of-00001.parquet"], ["data/test_sft-00000-of-00001.parquet"]),
        (["train.parquet"], ["train.jsonl"]),
        (["data.jsonl"], ["data.json", "data.jsonl.gz", "dataset_info.json", "__MACOSX/b.jsonl", "README.txt"]),
        (["a.jsonl", "b.json"], ["c.csv", "dev.jsonl"]),
        (["train/a.csv", "train/test_tubes.csv"], ["test/train.csv"]),
        (["training_data/train.csv"], ["training_data/test.csv"]),
        (["train/data-00000-of-00001.arrow"], ["train/cache-1f.arrow", "train/state.json", "test/data.arrow"]),
    ],
)
def test_a_folder_is_its_train_split_in_one_format(taken, others, tmp_path):
    assert found(tmp_path, taken + others) == taken


def test_a_cards_patterns_subsets_and_splits(tmp_path):
    splits = "{split: train_sft, path: '*.jsonl'}, {split: test, path: [heldout/*.jsonl, kept.jsonl]}"
    readme = card(f"{{config_name: a, default: true, data_files: [{splits}]}}", "{config_name: b, data_dir: b}")
    names = ["x.jsonl", "kept.jsonl", "heldout/y.jsonl", "b/z.csv"]
    lines = []
    assert found(tmp_path, names, readme=readme, tell=lines.append) == ["x.jsonl"]
    assert lines[0].endswith("left out: b/z.csv, heldout/y.jsonl, kept.jsonl.")
    assert found(tmp_path, [], ":a/b") == ["x.jsonl", "b/z.csv"]
    assert found(tmp_path, [], ":a@test") == ["heldout/y.jsonl", "kept.jsonl"]


def test_patterns_keep_all_splits_but_no_compressed_copy(tmp_path):
    assert found(tmp_path, ["a.jsonl", "a.jsonl.gz", "test.jsonl.gz"], "/*") == ["a.jsonl", "test.jsonl.gz"]


@pytest.mark.parametrize(
    ("names", "readme", "message"),
    [
        (SHARDS[:2], None, "only 2 of the 3 files"),
        (["test.jsonl"], None, "no train split, but test"),
        ([f"data/train_{kind}-00000-of-00001.csv" for kind in ("gen", "sft")], None, "train_gen, train_sft.*@SPLIT"),
        (["a.csv"], card("{data_files: [a.csv, b.csv]}"), "its card names b.csv"),
    ],
)
def test_what_is_partial_or_unclear_is_refused(names, readme, message, tmp_path):
    with pytest.raises(UserError, match=message):
        found(tmp_path, names, readme=readme)


def main():
    for path in find_dataset(sys.argv[1], SUFFIXES, "--data"):
        print(path.read_text())


def fetch(env, name, status=0):
    result = run("tests.common.data.test_datasets", name, env=env, status=status)
    return result.err if status else result.out.split()


def test_half_a_download_is_never_used_and_a_silent_hub_is_not_waited_for(tmp_path):
    files = {"a.csv": "1", "b.csv": "2", "test.csv": "3"}
    with stand_in_hub({"some/rows": files}, tmp_path) as hub:
        hub.missing.add("b.csv")
        fetch(hub.env, "some/rows", status=2)
        assert "did not give it" in fetch(hub.env | {"HF_HUB_OFFLINE": "1"}, "some/rows", status=2)
        hub.missing.clear()
        assert fetch(hub.env, "some/rows") == ["1", "2"]
        assert not any("test.csv" in path for path in hub.requests)

        hub.requests.clear()
        hub.answers.clear()
        assert fetch(hub.env | {"HF_HUB_ETAG_TIMEOUT": "1"}, "some/rows") == ["1", "2"]
        assert len(hub.requests) == 1


def test_a_refusal_of_the_hub_keeps_its_cause(tmp_path):
    with stand_in_hub({"gated/rows": {"README.md": "", "a.csv": "1"}}, tmp_path) as hub:
        assert "Accept its licence" in fetch(hub.env, "gated/rows", status=2)
        assert "ModelScope" in fetch(hub.env, "some/other", status=2)


if __name__ == "__main__":
    run_command(main)
