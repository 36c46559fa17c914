"""What goes in is used or named: columns, a message's fields, files as people save them, and tokenizers."""

import json
import random
import string

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from common.cli.errors import UserError
from common.data.records import BadRecord
from common.models.hf_folder import ModelFolder
from muse_sft.data import tokenizer as pieces
from muse_sft.data.conversation import Conversation, Round, conversation
from muse_sft.data.sampler import balance
from tests.muse_sft.helpers import chat, edited_model, inspected, write_rows

ASK = {"role": "user", "content": "q"}
SAY = {"role": "assistant", "content": "a"}
PARTS = [{"type": "text", "text": ""}, {"type": "text", "text": "a"}]


def ids(capsys, *args, **how):
    return [row["input_ids"] for row in inspected(capsys, *args, **how)[0]]


@pytest.mark.parametrize(
    "row",
    [
        {"Query ": "q", " RESPONSE": "a"},
        {"user": "q", "assistant": "a"},
        {"prompt": [ASK], "completion": [SAY]},
        {"question": "q", "prompt": "q", "answer": "a", "context": ""},
        {"messages": [{"Role": "User", "Content": "q"}, {"role": "ASSISTANT ", "content": PARTS}]},
        {"messages": [ASK, SAY | {"tool_calls": [], "reasoning_content": None, "weight": 1}], "tools": " [ ] "},
    ],
)
def test_other_spellings_give_the_clean_row(row):
    assert conversation(row) == Conversation(None, [Round("q", "a")])


@pytest.mark.parametrize("field", [{"loss": "False"}, {"weight": 0}, {"loss_weight": 0}, {"loss_scale": 0.0}])
def test_a_reply_without_weight_has_no_loss(field):
    assert conversation({"messages": [ASK, SAY | field]}).rounds == [Round("q", "a", False)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"request": "q", "answer": "a"}, "without a column of prompts.*'request'"),
        ({"text": "q", "answer": "a"}, "without a column of prompts.*'text'"),
        ({"instruction": "q", "context": "c", "response": "a"}, "second column of prompts.*'context'"),
        ({"prompt": "q", "input": "c", "output": "a"}, "second column of prompts.*'input'"),
        ({"messages": json.dumps([ASK, SAY | {"content": "\ud800"}])}, "half of a character"),
        ({"messages": [ASK, SAY], "label": False}, "label is false"),
        ({"messages": [ASK, SAY], "tools": "a clock"}, "a tool is not an object"),
        ({"messages": [ASK, SAY | {"tool_calls": [{"id": "1"}]}]}, "has no name"),
        ({"messages": [ASK, SAY | {"function_call": {"name": "f", "arguments": "{cut"}}]}, "not a JSON object"),
        ({"messages": [ASK | {"Thinking": "hm"}, SAY]}, "not the assistant's"),
        ({"messages": [ASK, {"role": "assistant", "content": "<think></think>", "reasoning": "hm"}]}, "both"),
        ({"messages": [ASK, SAY | {"content": "Action Input: 1"}, {"role": "tool", "content": "2"}]}, "ReAct"),
        ({"messages": [ASK, SAY | {"loss_scale": -2}]}, "loss_scale"),
        ({"messages": [ASK, SAY | {"weight": float("nan")}]}, "weight"),
        ({"messages": [ASK, SAY, SAY | {"weight": 0}]}, "differ in loss"),
        ({"messages": [ASK | {"content": [{"type": "image", "image": "a.png"}]}, SAY]}, "not text"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(row, reason):
    with pytest.raises(BadRecord, match=reason):
        conversation(row)


def test_the_log_says_what_became_of_each_column_also_from_the_cache(tmp_path, capsys):
    rows = [{"question": "q", "answer": "a", "id": 1}] * 2 + [{"messages": [ASK | {"name": "n"}, SAY], "audios": ["x"]}]
    path = write_rows(tmp_path / "a.jsonl", [*rows, {"text": "a", "title": "t"}, {"note": "n", "response": "a"}])
    for _ in range(2):
        kept, remarks = inspected(capsys, path, "--cache_dir", tmp_path / "cache", "--columns", '{"note": "_"}')
        assert len(kept) == 5
        assert "2 of 5 rows read with 'question' as the prompt, 'answer' as the reply" in remarks
        assert "2 of 5 rows with columns that are not used: 'id'" in remarks
        assert "not used: 'audios'" in remarks and "fields of messages that are not used: 'name'" in remarks


@pytest.mark.parametrize(
    ("name", "text", "remark"),
    [
        ("a.csv", 'query;response\nq, too;a\n"r;";b\n', ""),
        ("a.tsv", "query\tresponse\nq, too\ta\nr;\tb\n", ""),
        ("a.csv", 'query, response\n"q, too", a\nr;, b\n', ""),
        ("a.csv", "sep=|\r\nquery|response\r\nq, too|a\r\nr;|b\r\n", ""),
        ("a.csv", 'My songs, 2026;\n\nQuery;Response\nq, too;a\n"r;";b\n', "line 1 is taken for a title"),
        ("a.csv", 'query,response\n"q, too",a\nquery,response\nr;,b\n', "line 3 repeats the header"),
        ("a.ndjson", '{"query": "q, too", "response": "a"}\n{"query": "r;", "response": "b"}\n', ""),
        ("a.json", '[{"query": "q, too", "response": "a", "n": 1e999}]\n[{"query": "r;", "response": "b"}]', "'n'"),
    ],
)
def test_files_as_people_save_them(name, text, remark, tmp_path, capsys):
    wanted = ids(capsys, write_rows(tmp_path / "clean.jsonl", [chat("q, too", "a"), chat("r;", "b")]))
    (tmp_path / name).write_bytes(text.encode())
    rows, remarks = inspected(capsys, tmp_path / name)
    assert [row["input_ids"] for row in rows] == wanted and remark in remarks and "dropped" not in remarks


def test_a_files_name_never_becomes_the_text(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "a")])
    for name in ("S.TXT", "s.md", "s.json"):
        (tmp_path / name).write_text("Sing.")
    wanted = ids(capsys, path, "--system", "Sing.")
    assert (
        ids(capsys, path, "--system", tmp_path / "S.TXT") == ids(capsys, path, "--system", tmp_path / "s.md") == wanted
    )
    with pytest.raises(UserError, match="s.json is a file"):
        ids(capsys, path, "--system", tmp_path / "s.json")


@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
def test_a_sentencepiece_tokenizer_gives_the_served_chats_ids(style, tmp_path, capsys):
    vocabulary = {piece: n for n, piece in enumerate(["<unk>", "▁", "\n", *string.ascii_letters, "▁P"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "P")], unk_token="<unk>"))
    if style == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/config.json").write_text('{"model_type": "llama", "vocab_size": 64}')
    row = chat("Ping", "Pong", "And now", " Pong again")
    served = "".join(f"<|im_start|>{one['role']}\n{one['content']}<|im_end|>\n" for one in row["messages"])
    path = write_rows(tmp_path / "a.jsonl", [row])
    assert ids(capsys, path, "--max_length", 99, model=tmp_path / "model") == [tokenizer.encode(served).ids]


def test_a_long_row_is_tokenised_in_chunks_with_the_same_ids(tmp_path, capsys, monkeypatch):
    words = random.Random(0).choices(["the ", "song  ", "노래", "\n", "<AUDIO_1>", "it's "], k=300)
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "".join(words))])
    whole = ids(capsys, path, "--max_length", 9999)
    monkeypatch.setattr(pieces, "CHUNK", 60)
    assert max(map(len, pieces._chunks("".join(words)))) <= 60
    assert ids(capsys, path, "--max_length", 9999) == whole


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_tokens_that_only_another_file_lists_are_tokens(file, tmp_path, capsys):
    def without_the_last(tokenizer):
        last.update(tokenizer["added_tokens"].pop())

    last = {}
    model = edited_model(tmp_path / "model", "tokenizer.json", without_the_last)
    if file == "added_tokens.json":
        (model / "tokenizer_config.json").write_text("{}")
    else:
        (model / "added_tokens.json").unlink()
    path = write_rows(tmp_path / "a.jsonl", [chat("q", last["content"])])
    assert ids(capsys, path, model=model) == ids(capsys, path)
    grown = ModelFolder.open(str(model)).with_tokens(["<new>"]).tokenizer()
    assert (grown.token_to_id(last["content"]), grown.token_to_id("<new>")) == (last["id"], last["id"] + 1)

    (model / "added_tokens.json").write_text(json.dumps({"<renamed>": last["id"] - 1}))
    assert "such as <renamed>, have ids that tokenizer.json gives to others" in inspected(capsys, path, model=model)[1]
    (model / "added_tokens.json").write_text(json.dumps({"<far>": last["id"] + 5}))
    with pytest.raises(UserError, match="added_tokens.json gives <far> the id"):
        ids(capsys, path, model=model)


def test_splitting_a_step_puts_each_row_in_the_lightest_bin_with_room():
    rng = random.Random(0)
    for _ in range(100):
        room = [rng.randint(0, 4) for _ in range(rng.randint(1, 6))]
        costs = [rng.randint(1, 5) for _ in range(sum(room))]
        expected = [[] for _ in room]
        for cost in sorted(costs, reverse=True):
            min((one for one, size in zip(expected, room) if len(one) < size), key=sum).append(cost)
        assert balance(costs, float, room) == expected
