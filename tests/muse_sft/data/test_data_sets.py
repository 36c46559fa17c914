"""Data sets of several files: folders, patterns, and hub ids, which the real client fetches from a local stand-in."""

import json
from pathlib import Path

import pytest

from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder
from muse_sft.data.dataset import find_sources
from tests.common.data.stand_in_hub import stand_in_hub
from tests.muse_sft.helpers import MODEL, chat, inspected, write_rows
from tests.muse_sft.rules import STEP
from tests.support import run

CARD = """---
configs:
- config_name: songs
  data_files:
  - {split: train, path: "parts/songs-*"}
  - {split: test, path: parts/held.jsonl}
- config_name: jokes
  data_dir: jokes
---
"""
WHO = {"query": "Who?", "response": "{{NAME}} of {{AUTHOR}}"}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


REPOSITORIES = {
    "someone/mixed": {
        "README.md": CARD,
        "parts/songs-0.jsonl": lines(chat("a", "1"), chat("b", "2")),
        "parts/songs-1.jsonl": lines(chat("c", "3")),
        "parts/held.jsonl": lines(chat("d", "4")),
        "jokes/train.csv": "query,response\ne,5\n",
        "jokes/test.csv": "query,response\nf,6\n",
    },
    "modelscope/self-cognition": {
        ".gitattributes": "",
        "dataset_infos.json": "{}",
        "self_cognition.jsonl": lines(WHO | {"tag": "zh"}, WHO | {"tag": "en"}),
    },
}


@pytest.fixture
def hub(tmp_path):
    """Runs `inspect` against the stand-in, and gives each row's text."""

    def inspect(*flags, offline="0", status=0):
        command = ("muse_sft.inspect", "--model", MODEL, "--template", "chatml", "--dataset", *flags)
        result = run(*command, env=server.env | {"HF_HUB_OFFLINE": offline}, cwd=tmp_path, status=status)
        return result.err if status else texts(map(json.loads, result.out.splitlines()))

    with stand_in_hub(REPOSITORIES, tmp_path) as server:
        inspect.fetched = server.requests
        yield inspect


def texts(rows):
    """Each row as `query>reply`."""
    tokenizer = ModelFolder.open(str(MODEL)).tokenizer()
    decoded = [tokenizer.decode(row["input_ids"]) for row in rows]
    return [text.removeprefix("user\n").replace("\nassistant\n", ">").strip() for text in decoded]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_hub_data_set_gives_its_subsets_train_split_and_then_works_offline(hub):
    names = ("someone/mixed:songs#6", "HF::someone/mixed:jokes")
    rows = hub(*names)
    assert rows == ["a>1", "b>2", "c>3"] * 2 + ["e>5"]
    assert not [path for path in hub.fetched if "held" in path or "test" in path]
    assert hub(*names, offline="1") == rows


def test_swifts_self_cognition_is_found_and_filled(hub):
    rows = hub("swift/self-cognition:qwen3", "--model_name", "小黄", "Huang", "--model_author", "us")
    assert rows == [f"Who? /no_think><think>\n\n</think>\n\n{name} of us" for name in ("小黄", "Huang")]


def test_an_id_that_the_hub_lacks_is_a_plain_error(hub):
    assert "someone/else is no file or folder, and Hugging Face did not give it" in hub("someone/else", status=2)


def test_a_placeholder_that_stays_is_reported(tmp_path, capsys):
    _, remarks = inspected(capsys, write_rows(tmp_path / "a.jsonl", [WHO]), "--model_name", "Huang")
    assert "1 of 1 rows with {{NAME}} or {{AUTHOR}} left in a reply" in remarks


def test_a_folder_and_a_pattern_are_one_data_set(tmp_path, capsys):
    files = {"b/2.jsonl": lines(chat("c", "3")), "1.jsonl": lines(chat("a", "1"), chat("b", "2")), "notes.txt": "x"}
    folder = write_files(tmp_path / "data", files | {"test.jsonl": lines(chat("d", "4")), ".old/3.jsonl": "{"})
    rows, remarks = inspected(capsys, f"{folder}#4", "--template", "chatml")
    assert texts(rows)[:3] == ["a>1", "b>2", "c>3"] and len(rows) == 4
    assert "left out: notes.txt, test.jsonl" in remarks
    assert texts(inspected(capsys, folder / "*.jsonl", "--template", "chatml")[0]) == ["a>1", "b>2", "d>4"]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("mixed", "several subsets.*jokes, songs"),
        ("mixed:song", "no subset song. Did you mean songs"),
        ("mixed/*.tsv", "no file matches"),
        ("dta/train.jsonl", "is not a file"),
        ("ms::someone/mixed", "ModelScope"),
    ],
)
def test_a_name_that_says_too_little_is_refused_without_a_download(word, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.io.hub.download", None)
    write_files(Path("mixed"), REPOSITORIES["someone/mixed"])
    with pytest.raises(UserError, match=message):
        find_sources([word], "--dataset")


def test_two_ranks_ask_the_hub_once(tmp_path):
    with stand_in_hub(REPOSITORIES, tmp_path) as server:
        flags = ("--model", MODEL, "--dataset", "someone/mixed:songs", *STEP)
        run("muse_sft.train", *flags, env=server.env, cwd=tmp_path, ranks=2)
    assert len([path for path in server.requests if path.startswith("/api") and "/tree/" not in path]) == 1
