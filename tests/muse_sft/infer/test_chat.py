"""`generate --prompt` and `--interactive`."""

import io

import pytest

import muse_sft.train
from common.cli.errors import UserError
from muse_sft import generate
from tests.muse_sft.helpers import MODEL, call, chat, write_rows

ROWS = [chat("a", "하나", "b", "two"), chat("b", "other"), {"system": "s", **chat("b", "third")}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    data = ("--dataset", write_rows(folder / "rows.jsonl", ROWS), "--template", "chatml", "--learning_rate", 0.01)
    steps = ("--max_steps", 80, "--per_device_train_batch_size", 3, "--gradient_accumulation_steps", 1)
    quiet = ("--report_to", "none", "--dataloader_num_workers", 0)
    call(muse_sft.train, "--model", MODEL, "--output_dir", folder / "run", *data, *steps, *quiet)
    return folder / "run"


def test_a_prompt_gets_its_reply_without_song_checks(model, capsys):
    call(generate, "--model", model, "--prompt", "b", "--system", "s")
    assert tuple(capsys.readouterr()) == ("third\n", "")


def test_a_conversation_remembers_until_it_is_cleared(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\nb\n/clear\nb\n/exit\na\n"))
    call(generate, "--model", model, "--prompt", "a", "--interactive")
    assert capsys.readouterr().out == "하나\ntwo\nother\n"


def test_a_cut_reply_is_said_to_be(model, capsys):
    call(generate, "--model", model, "--prompt", "b", "--max_new_tokens", 1)
    out, err = capsys.readouterr()
    assert "other".startswith(out.strip()) and "was cut" in err


def test_a_chat_writes_no_file(model):
    with pytest.raises(UserError, match="take no --input_path"):
        call(generate, "--model", model, "--prompt", "b", "--output_dir", "out")
