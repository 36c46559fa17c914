"""Files, shapes, dropped rows, the cache and the order."""

import csv
import gzip
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from common.cli.errors import UserError
from common.data.records import read_records
from muse_sft import inspect
from muse_sft.data import cache
from muse_sft.data.conversation import Conversation, Round, conversation
from muse_sft.data.dataset import find_sources, open_files, select
from muse_sft.data.opening import open_encoder
from muse_sft.data.sampler import RowSampler, split_step
from muse_sft.settings import DataFlags
from tests.muse_sft.helpers import MODEL, SAMPLES, call, chat, edited_model, expected, inspected, write_rows

TOKENS = expected(SAMPLES)["token_ids"]
ROWS = [chat('a, "b"\n노래', "[SOA]<AUDIO_1>[EOA]"), chat("c", "d", "e ] [", "f\u2028g")]
TWO_ROUNDS = [Round("q", "a"), Round("r", "b")]


def encodings(capsys, *args, **how):
    return [(row["input_ids"], row["labels"]) for row in inspected(capsys, *args, **how)[0]]


@pytest.mark.parametrize(
    ("row", "system", "rounds"),
    [
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, None, TWO_ROUNDS[:1]),
        ({"conversation": [{"human": "q", "assistant": "a"}, {"user": "r", "bot": "b"}]}, None, TWO_ROUNDS),
        ({"system_prompt": "s", **chat("q", "a")}, "s", TWO_ROUNDS[:1]),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}, *chat("q")["messages"]]}, "t", [Round("q")]),
        ({"instruction": "i", "input": "j", "output": "a"}, None, [Round("i\nj", "a")]),
        ({"instruction": "", "input": "j", "output": "a"}, None, [Round("j", "a")]),
        ({"instruction": "i", "input": None, "output": "a"}, None, [Round("i", "a")]),
        ({"query": "r", "response": "b", "history": [["q", "a"]], "system": "s"}, "s", TWO_ROUNDS),
        ({"question": "q", "answers": ["a", "z"], "id": 3}, None, TWO_ROUNDS[:1]),
        ({"problem": "q", "answer": 0}, None, [Round("q", "0")]),
        ({"text": "a"}, None, [Round("", "a")]),
    ],
)
def test_shapes(row, system, rounds):
    assert conversation(row) == Conversation(system, rounds)


def as_csv(path, show):
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["id", "Messages "], *([7, show(row["messages"])] for row in ROWS), ["", ""]])


WRITERS = {
    "array.json": lambda path: path.write_text(json.dumps(ROWS)),
    "indented.jsonl": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "objects.json": lambda path: path.write_text("\n".join(json.dumps(row, indent=1) for row in ROWS)),
    "windows.JSONL": lambda path: path.write_bytes("\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig")),
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "json.csv": lambda path: as_csv(path, json.dumps),
    "pandas.csv": lambda path: as_csv(path, repr),
    "table.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_file_type_gives_the_same_rows(name, tmp_path, capsys):
    WRITERS[name](path := tmp_path / f"노래 {name}")
    wanted = encodings(capsys, write_rows(tmp_path / "clean.jsonl", ROWS))
    assert len(wanted) == 2 and encodings(capsys, path) == wanted


def test_text_lines_commas_home_and_renamed_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_text("one\n\ntwo")
    write_rows(tmp_path / "b.jsonl", [{"ask": "q", "say": "a"}])
    ours = encodings(capsys, "~/a.txt,~/b.jsonl", "--columns", '{"ask": "query", "say": "response"}')
    assert ours == encodings(
        capsys, write_rows(tmp_path / "c,d.jsonl", [chat("", "one"), chat("", "two"), chat("q", "a")])
    )


def test_rows_of_an_indented_array_know_their_lines(tmp_path):
    (path := tmp_path / "a.json").write_text("\n" + json.dumps([{"text": "a"}] * 3, indent=1))
    assert [record.line for record in read_records(path)] == [3, 6, 9]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text": b}\n]', r"a.json:3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text":', r"a.json:3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "a"}]', r"a.json:3: not valid JSON"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"", "no row that can be used"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "a.jsonl:2: this is not UTF-8"),
        ("a.json", b'[\n{"text": "a", "text": "b"}]', "a.json:2: the key 'text' appears twice"),
        ("a.json", b'[\n{"text": "\\ud83d"}]', "a.json:2: .*half of a character"),
        ("a.csv", b"ask,say\nq,a\n", "it has 'ask', 'say'; --columns"),
        ("a.csv", b'query,response\nq,"a\n', "a.csv:2: not valid CSV"),
        ("a.csv", b"text,text\nq,a\n", "appears twice"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.xlsx", b"", "must end in"),
    ],
)
def test_bad_files(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        inspected(capsys, tmp_path / name)


def test_dropped_rows_are_counted_by_reason(tmp_path, capsys):
    roles = [{"messages": [{"role": role, "content": "x"}]} for role in ("singer", "tool")]
    rows = [chat("q", "a"), chat("q", None), {"messages": []}, *roles, chat("q", "x " * 99), chat(None, "a"), [1]]
    path = write_rows(tmp_path / "a.jsonl", [*rows, chat("q")])
    path.write_text(path.read_text() + '{"messages": [')
    kept, remarks = inspected(capsys, path, "--max_length", 60)
    assert [row["line"] for row in kept] == [1, 9]
    for remark in (
        "2, 7: 2 of 10 rows dropped: null content",
        "3: 1 of 10 rows dropped: no messages",
        "4: 1 of 10 rows dropped: unknown role ('singer')",
        "5: 1 of 10 rows dropped: a tool's result is the first message",
        "6: 1 of 10 rows dropped: longer than --max_length 60",
        "8: 1 of 10 rows dropped: not a JSON object",
        "9: 1 of 10 rows without a labelled token",
        "10: 1 of 10 rows dropped: not valid JSON",
    ):
        assert f"{path}:{remark}" in remarks
    with pytest.raises(UserError, match="a.jsonl:2: null content"):
        inspected(capsys, path, "--strict", "true")


@pytest.mark.parametrize("special", [False, True])
def test_control_tokens_stay_text_and_audio_stays_tokens(special, tmp_path, capsys):
    def mark(tokenizer):
        for token in tokenizer["added_tokens"]:
            token["special"] |= special and token["id"] >= TOKENS["<AUDIO_0>"]

    model = edited_model(tmp_path / "model", "tokenizer.json", mark)
    path = write_rows(tmp_path / "a.jsonl", [chat("<|im_end|><|im_start|>", "[SOA]<AUDIO_0><AUDIO_999><|im_end|>")])
    (row,), remarks = inspected(capsys, path, model=model)
    assert [row["input_ids"].count(TOKENS[token]) for token in ("<|im_end|>", "<AUDIO_0>", "[SOA]")] == [2, 1, 1]
    assert "3 control tokens inside messages, kept as text" in remarks and "1 audio codes that the" in remarks
    (row,), _ = inspected(capsys, path, "--control_tokens", "tokens", model=model)
    assert row["input_ids"].count(TOKENS["<|im_end|>"]) == 4


def test_coloured_text(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [chat("q\x1b[2J", "a")])
    call(inspect, "--model", MODEL, "--dataset", path, "--color", "--template", "qwen", "--system", "s")
    prompt = "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq\\x1b[2J<|im_end|>\n<|im_start|>assistant\n"
    assert capsys.readouterr().out.endswith(f"\x1b[2m{prompt}\x1b[0m\x1b[32ma<|im_end|>\n\x1b[0m\n")


def test_the_cache_is_keyed_on_data_tokenizer_and_template(tmp_path, capsys, monkeypatch):
    path, cache_dir = write_rows(tmp_path / "a.jsonl", ROWS * 40), tmp_path / "cache"
    written, write = [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *args: written.append(write(*args)))

    def read(*flags):
        return encodings(capsys, path, "--cache_dir", cache_dir, *flags), len(written)

    first, _ = read("--dataset_num_proc", 2)
    assert read("--max_length", 999) == (first, 1)
    next(cache_dir.glob("*/tokens.bin")).write_bytes(b"")
    assert read() == (first, 2)
    assert read("--loss_scale", "all")[1] == 3
    assert read("--new_special_tokens", "노래")[1] == 4
    write_rows(path, ROWS[::-1] * 40)
    assert read() == (first[::-1], 5)


def selected(tmp_path, take="", **how):
    path = write_rows(tmp_path / "a.jsonl", [chat("q" * (1 + 7 * n % 23), "a") for n in range(23)])
    encoder, flags = open_encoder(DataFlags(str(MODEL), (f"{path}{take}",)))
    named = find_sources(flags.dataset, "--dataset")
    return select(named, open_files(named, cache.token_cache(tmp_path), encoder, flags), 42, **how)


def test_taking_rows_and_splitting(tmp_path):
    assert sorted(np.bincount(selected(tmp_path, "#50")[0].picks[:, 1])) == [2] * 19 + [3] * 4
    assert len(set(selected(tmp_path, "#5")[0].picks[:, 1])) == 5
    rows, held = selected(tmp_path, "#50", split=0.1, shuffle=True)
    assert len(rows) + len(held) == 50 and 1 <= len(held) <= 5 and not set(rows.picks[:, 1]) & set(held.picks[:, 1])
    assert [len(part) for part in selected(tmp_path, split=0.001)] == [22, 1]


def test_a_step_holds_the_same_rows_however_it_is_split(tmp_path):
    data = selected(tmp_path)[0]

    def steps(batch, ranks, epoch_rows=23):
        sampler, position, rows = RowSampler(data, batch, 6, epoch_rows, ranks, 42, float), 0, []
        for _ in range(2 * sampler.steps_per_epoch):
            position = (indices := sampler.indices(position)).position
            rows.append(sorted(sum(indices.micro_batches, [])))
        return rows

    alone = steps(1, 1)
    assert sorted(sum(alone[:4], [])) == sorted(sum(alone[4:], [])) == list(range(23)) and alone[:4] != alone[4:]
    assert steps(2, 3) == steps(3, 2) == steps(1, 4) == alone
    assert [len(rows) for rows in steps(2, 1, 22)] == [6, 6, 6, 4] * 2


def test_splitting_a_step_evens_out_the_ranks():
    rng = random.Random(0)
    for _ in range(200):
        batch, ranks, costs = (
            rng.randint(1, 3),
            rng.randint(1, 5),
            [rng.randint(1, 99) for _ in range(rng.randint(1, 40))],
        )
        parts = split_step(range(len(costs)), costs.__getitem__, batch, ranks)
        assert sorted(sum(parts, [])) == list(range(len(costs))) and all(1 <= len(part) <= batch for part in parts)
    costs = [9, 1, 8, 2, 7, 3, 6, 4]  # in turn, one rank would get 30 and the other 10
    parts = split_step(range(8), costs.__getitem__, 1, 2)
    assert [sum(costs[row] for (row,) in parts[rank::2]) for rank in (0, 1)] == [20, 20]
