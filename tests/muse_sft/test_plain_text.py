"""Plain documents: alone, as `swift pt` trains on them, and mixed into chats against forgetting."""

import json
import re
import signal

import numpy as np
import pytest
import torch

import muse_sft
from common.cli.errors import UserError
from common.data import token_file
from common.models.hf_folder import ModelFolder
from muse_sft import evaluate, recipe, train
from muse_sft.settings import read_flags
from tests.muse_sft.helpers import call, chat, chat_model, here, inspected, newest, write_rows
from tests.support import losses, run

DOCUMENTS = [f"{number} 봄은 삼월에 옵니다. " * (1 + number % 4) + "Fine." for number in range(12)]
CHATS = [chat(f"Hello {number}", "be brief") for number in range(7)]
PLAIN = ("--use_chat_template", "false")
EOS = 2


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    chat_model(folder / "model")
    (folder / "text.txt").write_text("\r\n".join(DOCUMENTS), encoding="utf-8-sig")
    write_rows(folder / "chats.jsonl", CHATS)
    return folder


def ids_of(files, documents=DOCUMENTS):
    tokenizer = ModelFolder.open(files / "model").tokenizer()
    return [[*tokenizer.encode(text).ids, EOS] for text in documents]


def write_tokens(files, path, ids, shift=0):
    vocabulary = ModelFolder.open(files / "model").tokenizer().get_vocab()
    pieces = sorted(vocabulary, key=vocabulary.get)[shift:]
    record = {"tokenizer": "x", "pieces": token_file.pieces_checksum(pieces), "eos": EOS, "vocab_size": len(pieces)}
    with token_file.writing_tokens(path, token_file.TOKEN, record) as file:
        file.write(np.array(ids, "<u2").tobytes())
    return path


def test_a_document_is_its_tokens_and_an_end_token_and_all_have_loss(files, tmp_path, capsys):
    flags = ("--model", files / "model", "--dataset", files / "text.txt", *PLAIN)
    folder = here(train, tmp_path, *flags, "--max_steps", 1, "--learning_rate", 0)
    model = muse_sft.load(files / "model")
    rows = [torch.tensor([ids]) for ids in ids_of(files)]
    expected = sum(model(ids[:, :-1], ids[:, 1:])[0].item() for ids in rows) / sum(ids.numel() - 1 for ids in rows)
    assert losses(folder) == pytest.approx([expected], abs=1e-5)

    capsys.readouterr()
    call(evaluate, "--model", folder, "--dataset", files / "text.txt")  # the checkpoint knows how it was trained
    assert json.loads(capsys.readouterr().out)["token_mean_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("length", [7, 8, 9, 16])
def test_long_documents_are_split_and_no_token_with_loss_is_lost_but_each_rows_first(files, capsys, length):
    rows, remarks = inspected(capsys, files / "text.txt", *PLAIN, "--max_length", length, model=files / "model")
    expected = [ids[start : start + length] for ids in ids_of(files) for start in range(0, len(ids) - 1, length)]
    assert [row["input_ids"] for row in rows] == expected and "are split into" in remarks
    assert [row["labels"] for row in rows] == [[-100, *ids[1:]] for ids in expected]


def test_a_split_document_is_held_out_whole(files, tmp_path):
    flags = ["--model", files / "model", "--dataset", files / "text.txt", *PLAIN, "--max_length", 8]
    flags += ["--split_dataset_ratio", 0.3, "--output_dir", tmp_path]
    with recipe.open_inputs(read_flags(None, list(map(str, flags)))) as inputs:
        lines = [set(rows.gather([rows.files[0].index["line"]])) for rows in (inputs.train_rows, inputs.val_rows)]
        written = [row["messages"][-1]["content"] for row in inputs.val_rows.as_messages(inputs.encoder)]
    assert not lines[0] & lines[1] and written == [DOCUMENTS[line - 1] for line in sorted(lines[1])]


def trained_rows(files, tmp_path, steps, *more):
    """The ids and labels of each step's sequences."""
    flags = ["--model", files / "model", "--dataset", files / "chats.jsonl", "--output_dir", tmp_path / "run"]
    flags += ["--gradient_accumulation_steps", 10, "--dry_run", *more]
    found = []
    with recipe.open_inputs(read_flags(None, list(map(str, flags)))) as inputs:
        position = 0
        for _ in range(steps):
            step = inputs.sampler.indices(position)
            position = step.position
            batches = [inputs.sampler.load(rows).inputs for rows in step.micro_batches]
            found.append([(batch["ids"].tolist(), batch["labels"].tolist()) for batch in batches])
    return found


@pytest.mark.parametrize("kind", ["text", "tokens"])
def test_an_epoch_has_every_chat_once_and_its_share_of_new_windows(files, tmp_path, kind):
    stream = [token for ids in ids_of(files) for token in ids]
    source = files / "text.txt" if kind == "text" else write_tokens(files, tmp_path / "text.bin", stream)
    (chats,) = trained_rows(files, tmp_path, 1)
    length = round(np.mean([len(ids) for ids, _ in chats]))
    windows = [stream[start : start + length] for start in range(0, len(stream) - length + 1, length)]
    epochs = len(windows) // 3
    assert epochs > 2

    seen = []
    for rows in trained_rows(files, tmp_path, epochs, "--pretrain_data", source):  # the ratio is 0.3 by default
        assert len(rows) == 10 and sorted(row for row in rows if row in chats) == sorted(chats)
        for ids, labels in (row for row in rows if row not in chats):
            assert labels == ids[1:]
            seen.append(ids)
    assert all(seen.count(window) <= windows.count(window) for window in seen)


def test_replay_never_reads_a_validation_document(files, tmp_path):
    val = write_rows(tmp_path / "val.jsonl", [{"text": text} for text in DOCUMENTS[1:]])
    (rows,) = trained_rows(files, tmp_path, 1, "--pretrain_data", files / "text.txt", "--val_dataset", val)
    assert [ids for ids, labels in rows if labels == ids[1:]] == ids_of(files, DOCUMENTS[:1]) * 3


def test_data_that_must_not_be_replayed_is_refused(files, tmp_path):
    stream = [token for ids in ids_of(files) for token in ids]
    (tmp_path / "held.txt").write_text(DOCUMENTS[5], encoding="utf-8")
    scored = ("--text", tmp_path / "held.txt")
    cases = {
        "another tokenizer": [write_tokens(files, tmp_path / "a.bin", stream, shift=1)],
        "token 1 has id 999": [write_tokens(files, tmp_path / "b.bin", [5, 999, 5])],
        "does not exist": [tmp_path / "c.bin"],
        f"1 of its documents or lines are in {tmp_path}": [write_tokens(files, tmp_path / "d.bin", stream), *scored],
        f"1 of its documents or lines are in {files}": [files / "text.txt", *scored],
        "also in --val_dataset": [files / "text.txt", "--val_dataset", files / "text.txt"],
    }
    for message, flags in cases.items():
        with pytest.raises(UserError, match=re.escape(message)):
            trained_rows(files, tmp_path, 1, "--pretrain_data", *flags)
    with pytest.raises(UserError, match="--pretrain_mix_ratio needs --pretrain_data"):
        trained_rows(files, tmp_path, 1, "--pretrain_mix_ratio", 0.3)
    with pytest.raises(UserError, match="1 of its documents or lines"):
        trained_rows(files, tmp_path, 1, "--dataset", files / "text.txt", *PLAIN, *scored)


@pytest.mark.exhaustive
def test_packed_replay_goes_on_after_a_stop_on_another_number_of_ranks_and_only_on_the_same_text(files, tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes((files / "text.txt").read_bytes())
    flags = ["--model", files / "model", "--dataset", files / "chats.jsonl", "--pretrain_data", text, "--max_steps", 6]
    flags += ["--packing", "true", "--packing_length", 40, "--gradient_accumulation_steps", 2, "--learning_rate", 0.01]
    flags += ["--report_to", "none", "--output_dir"]
    run("muse_sft.train", *flags, tmp_path / "a", ranks=2)
    run("tests.muse_sft.interrupted", 2, int(signal.SIGTERM), *flags, tmp_path / "b", ranks=2, status=75)
    text.write_text("Hello there " * 50)
    assert "pretrain_data was" in run("muse_sft.train", *flags, tmp_path / "b", status=2).err
    text.write_bytes((files / "text.txt").read_bytes())
    run("muse_sft.train", *flags, tmp_path / "b")
    assert losses(newest(tmp_path / "b")) == pytest.approx(losses(newest(tmp_path / "a")), abs=1e-5)
