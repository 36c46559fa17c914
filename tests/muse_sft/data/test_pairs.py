"""Preference pairs: their forms, their shared prompt, and the pairs from which nothing can be learnt."""

import csv
import json
import math

import pytest

from common.models.hf_folder import ModelFolder
from muse_sft import rlhf
from scripts import looping_pairs
from tests.common.models.chat_formats import KINDS, TEMPLATES, chat_folder
from tests.muse_sft.helpers import MODEL, call, chat, chat_model, here, inspected, write_rows
from tests.support import losses

ASK, GOOD = chat("Hello", "Fine.")["messages"]
BAD = {"role": "assistant", "content": "be be be"}
FORMS = [
    {"messages": [ASK, GOOD], "rejected_response": BAD["content"]},
    {"messages": [ASK, GOOD], "rejected_response": [BAD]},
    {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
    {"query": "Hello", "response": "Fine.", "rejected_response": BAD["content"]},
    {"prompt": "Hello", "chosen": "Fine.", "rejected": BAD["content"]},
    {"Question": "Hello", "Chosen": "Fine.", "Rejected": BAD["content"]},
    {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    {"prompt": "Hello", "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    {"prompt": "Hello", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},  # UltraFeedback's
    {
        "conversations": [{"from": "human", "value": "Hello"}],
        "chosen": {"from": "gpt", "value": "Fine."},
        "rejected": BAD,
    },
]
DPO = ("--rlhf_type", "dpo")


def sides(row):
    return [{key: row[side + key] for key in ("input_ids", "labels")} for side in ("", "rejected_")]


def prompt_of(side):
    labelled = [label >= 0 for label in side["labels"]]
    return side["input_ids"][: labelled.index(True)]


def test_every_form_gives_the_two_chats_that_sft_would_see(tmp_path, capsys):
    chats, _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", [{"messages": [ASK, end]} for end in (GOOD, BAD)]))
    expected = [{key: row[key] for key in ("input_ids", "labels")} for row in chats]
    rows, _ = inspected(capsys, write_rows(tmp_path / "b.jsonl", FORMS), *DPO)
    assert list(map(sides, rows)) == [expected] * len(FORMS)

    with open(tmp_path / "c.csv", "w", encoding="utf-8-sig", newline="") as file:
        cells = [["Hello", "Fine.", BAD["content"]], [json.dumps([ASK]), str([GOOD]), json.dumps([BAD])]]
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *cells])
    assert list(map(sides, inspected(capsys, tmp_path / "c.csv", *DPO)[0])) == [expected] * 2


@pytest.mark.parametrize(("method", "stretches"), [("dpo", 1), ("simpo", 1), ("orpo", 2)])
def test_earlier_replies_have_loss_only_where_swift_gives_it(tmp_path, capsys, method, stretches):
    data = write_rows(tmp_path / "a.jsonl", [chat("a", "b", "c", "d") | {"rejected_response": "e"}])
    for side in sides(inspected(capsys, data, "--rlhf_type", method)[0][0]):
        labels = side["labels"]
        assert sum(before < 0 <= label for before, label in zip(labels, labels[1:])) == stretches


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("plain", [True, False])
def test_the_prompt_has_one_set_of_ids_where_korean_would_merge_across_its_end(tmp_path, capsys, kind, plain):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    model = chat_folder(tmp_path / "model", template, kind)
    tokenizer = ModelFolder.open(model).tokenizer()
    pair = {"prompt": "답: 봄", "chosen": "은 삼월에 옵니다.", "rejected": " Hello"}
    alone = tokenizer.encode(pair["prompt"]).ids
    assert tokenizer.encode(pair["prompt"] + pair["chosen"]).ids[: len(alone)] != alone, "nothing merges"

    flags = (*DPO, "--use_chat_template", not plain)
    (row,), _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", [pair]), *flags, model=model)
    for side, reply in zip(sides(row), ("chosen", "rejected")):
        assert prompt_of(side) == alone
        assert tokenizer.decode(side["input_ids"], skip_special_tokens=False) == pair["prompt"] + pair[reply] + "</s>"


def test_whole_texts_are_parted_after_the_words_that_they_share(tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"chosen": "Hello there, be brief", "rejected": "Hello there, bean"}])
    (row,), _ = inspected(capsys, data, *DPO, "--use_chat_template", "false")
    assert [ModelFolder.open(MODEL).tokenizer().decode(prompt_of(side)) for side in sides(row)] == ["Hello there,"] * 2


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (FORMS[4] | {"rejected": "Fine."}, "the chosen and the rejected reply are equal"),
        (FORMS[4] | {"rejected": None}, "rejected is empty"),
        (FORMS[4] | {"chosen": {"a": 1}}, "content is not text"),
        ({"chosen": "a", "rejected": "b"}, "a pair without a prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK | {"content": "a"}, BAD]}, "have different prompts"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK]}, "does not end in a reply"),
        ({"messages": [ASK, GOOD]}, "no rejected reply"),
    ],
)
def test_a_bad_pair_is_counted_with_its_line(tmp_path, capsys, row, reason):
    rows, remarks = inspected(capsys, write_rows(tmp_path / "a.jsonl", [FORMS[0], row]), *DPO)
    (line,) = [line for line in remarks.splitlines() if "dropped" in line]
    assert len(rows) == 1 and "a.jsonl:2: 1 of 2 rows dropped" in line and reason in line


LONG = [
    {"prompt": "a", "chosen": "b", "rejected": "c"},
    {"prompt": "a" * 40, "chosen": "b", "rejected": "c c"},
    {"prompt": "a", "chosen": "b" * 40 + "c", "rejected": "b" * 40 + "d"},
    {"prompt": "a", "chosen": "b", "rejected": "c" * 40},
    {"prompt": "a", "chosen": "b", "rejected": " b "},  # equal once the template has trimmed them
]


@pytest.mark.parametrize(("strategy", "kept"), [("delete", [1]), ("right", [1, 4]), ("left", [1, 2])])
def test_a_pair_whose_reply_would_be_cut_away_is_dropped_and_the_rest_train(tmp_path, capsys, strategy, kept):
    model = chat_model(tmp_path / "model", TEMPLATES["inst"])
    data = write_rows(tmp_path / "a.jsonl", LONG)
    flags = ("--rlhf_type", "orpo", "--max_length", 20, "--truncation_strategy", strategy)
    rows, _ = inspected(capsys, data, *flags, model=model)
    assert [row["line"] for row in rows] == kept
    for chosen, rejected in map(sides, rows):
        assert prompt_of(chosen) == prompt_of(rejected) and max(len(chosen["labels"]), len(rejected["labels"])) <= 20

    folder = here(rlhf, tmp_path / "run", "--model", model, "--dataset", data, *flags, "--max_steps", 1)
    dropped = [json.loads(line)["line"] for line in (folder / "dropped_rows.jsonl").read_text().splitlines()]
    assert sorted(dropped + kept) == [1, 2, 3, 4, 5] and math.isfinite(losses(folder)[0])


def test_a_held_out_pair_is_not_trained_on_even_swapped_and_the_split_can_be_read_again(tmp_path, capsys):
    pairs = [{"prompt": f"q{number}", "chosen": "a", "rejected": "b"} for number in range(6)]
    swapped = [pair | {"chosen": "b", "rejected": "a"} for pair in pairs]
    data = write_rows(tmp_path / "a.jsonl", pairs + swapped)
    flags = ("--model", MODEL, "--dataset", data, "--split_dataset_ratio", 0.4, "--max_steps", 1, "--eval_samples", 1)
    folder = here(rlhf, tmp_path / "run", *flags, "--rlhf_type", "simpo")
    capsys.readouterr()
    held_out = list(map(sides, inspected(capsys, folder / "val_dataset.jsonl", *DPO)[0]))
    everything = list(map(sides, inspected(capsys, data, *DPO)[0]))
    assert 0 < len(held_out) < 12 and all(pair in everything and pair[::-1] in held_out for pair in held_out)


def test_the_recipes_pairs_reject_only_replies_that_loop(tmp_path):
    replies = {"a": "봄은 삼월에 옵니다.", "b": "축구 국가 대표 축구 국가 대표", "c": "바르바르바르드"}
    chats = write_rows(tmp_path / "chats.jsonl", [chat(prompt, "Fine.") for prompt in replies])
    samples = [{"prompt": prompt, "greedy": reply} for prompt, reply in replies.items()]
    (tmp_path / "scores.json").write_text(json.dumps({"model": {"prompts/samples": samples}}))
    call(looping_pairs, "--chats", chats, "--scores", tmp_path / "scores.json", "--output", tmp_path / "pairs.jsonl")
    pairs = [json.loads(line) for line in (tmp_path / "pairs.jsonl").read_text(encoding="utf-8").splitlines()]
    assert pairs == [chat(prompt, "Fine.") | {"rejected_response": replies[prompt]} for prompt in "bc"]
