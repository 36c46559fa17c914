"""`generate --prompt` and `--interactive`."""

import io
import json
import shutil

import pytest

import muse_sft.train
from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder
from muse_sft import generate
from muse_sft.infer.prompts import Prompter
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


def test_a_chat_has_the_models_own_context_and_sampling(model, tmp_path, capsys):
    folder = shutil.copytree(next(model.glob("v0-*/checkpoint-80")), tmp_path / "model")

    def reply(file, changes, *flags):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        call(generate, "--model", folder, "--prompt", "b", "--max_new_tokens", 30, *flags)
        return capsys.readouterr()

    hot = reply("generation_config.json", {"do_sample": False}, "--temperature", 9, "--top_k", 7, "--top_p", 1).out
    assert hot != "other\n" == reply("generation_config.json", {"temperature": 9, "top_k": 7, "top_p": 1}).out
    assert reply("generation_config.json", {"do_sample": True}).out == hot
    assert reply("generation_config.json", {}, "--temperature", 0).out == "other\n"

    context = len(Prompter.of(ModelFolder.open(folder)).prompt({}, [{"role": "user", "content": "b"}])) + 1
    cut = reply("config.json", {"max_position_embeddings": context})
    assert f"cut after 1 tokens, by the context of {context} tokens" in cut.err
