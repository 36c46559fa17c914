"""A checkpoint is served as it was trained, and the advice in our messages works when followed to the letter."""

import json
import re
import shutil
import sys

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from common.cli.errors import Halt
from common.models.fused_decoder import FusedDecoder
from common.models.model_folder import versions_in
from muse_sft import generate, recipe
from muse_sft.data.conversation import conversation
from muse_sft.data.template import FORMATS, Template, jinja_template
from muse_sft.settings import read_flags
from scripts.demos.muse_sft_data import write_stock_model
from tests.muse_sft.helpers import MODEL, call, chat, inspected, newest, write_rows
from tests.support import ROOT, losses, run

TALK = chat("Ping", "Pong", "And now", "<think>so</think>Pong again")


def train(*flags):
    return list(recipe.train(read_flags(None, [*map(str, flags), "--report_to", "none"])))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("system", [None, 'A "{{ 7 * 7 }}" {% raw %} \\n 노래\n'])
def test_the_chat_template_renders_what_training_saw(name, system):
    template = Template(name, system)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with_system = [{"role": "system", "content": "Mine."}, *TALK["messages"]]
    for messages in (TALK["messages"], with_system, TALK["messages"][:3]):
        asks = messages[-1]["role"] == "user"
        served = tokenizer.apply_chat_template(
            messages, chat_template=jinja_template(template), tokenize=False, add_generation_prompt=asks
        )
        trained = "".join(piece.text for piece in template.pieces(conversation({"messages": messages})))
        assert served == trained + ("<think>\n" if asks and name == "qwen3_thinking" else "")


def test_a_base_model_becomes_a_chat_model_that_stops_and_keeps_its_tokenizers_files(tmp_path, capsys):
    base = tmp_path / "base"
    write_stock_model(base)
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    end_of_text = tokenizer["added_tokens"][0]
    (base / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": [end_of_text]}))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"eos_token_id": end_of_text["id"]}))
    others = {"tokenizer.tiktoken": b"\xff\x00", "additional_chat_templates/rag.txt": b"x"}
    for name, content in others.items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_bytes(content)
    data = write_rows(tmp_path / "a.jsonl", [TALK])
    flags = ["--model", base, "--dataset", data, "--output_dir", tmp_path / "out", "--template", "chatml"]

    train(*flags, "--max_steps", 1)
    assert "gets the special tokens of chatml: <|im_start|> <|im_end|>" in capsys.readouterr().err
    checkpoint = newest(tmp_path / "out") / "checkpoint-1"
    assert {name: (checkpoint / name).read_bytes() for name in others} == others
    served = AutoTokenizer.from_pretrained(checkpoint)
    stops = [served.convert_tokens_to_ids("<|im_end|>"), end_of_text["id"]]
    assert GenerationConfig.from_pretrained(checkpoint).eos_token_id == stops
    capsys.readouterr()
    (row,), _ = inspected(capsys, data, model=checkpoint)
    assert served(served.apply_chat_template(TALK["messages"], tokenize=False)).input_ids == row["input_ids"]

    places = ["--input_path", data, "--output_dir", tmp_path, "--log_path", tmp_path / "error.log"]
    call(generate, "--ckpt_dir", checkpoint, *places, "--max_new_tokens", 2)
    assert "[SOA]" not in capsys.readouterr().err


@pytest.fixture
def fails_in_step_3(tmp_path, monkeypatch):
    """Runs a command whose third step calls `fault`. Returns the command, and the message that it ends with."""
    data = write_rows(tmp_path / "a.jsonl", [chat("q" * n, "a") for n in range(1, 17)])
    flags = ["--model", MODEL, "--dataset", data, "--output_dir", tmp_path / "out", "--max_steps", 9, "--save_steps", 2]
    flags += ["--per_device_train_batch_size", 4]

    def run_with(fault):
        forward = FusedDecoder.forward
        calls = iter(range(sys.maxsize))

        def faulty(self, **inputs):
            loss, sums = forward(self, **inputs)
            return fault(loss) if next(calls) >= 2 * 4 else loss, sums

        with monkeypatch.context() as patch, pytest.raises(Halt) as halt:
            patch.setattr(FusedDecoder, "forward", faulty)
            train(*flags)
        return flags, str(halt.value)

    return run_with


def test_the_advice_after_running_out_of_memory_goes_on_with_the_run(fails_in_step_3, tmp_path):
    def exhausted(loss):
        raise torch.cuda.OutOfMemoryError

    flags, message = fails_in_step_3(exhausted)
    advice = re.search(r"--per_device_train_batch_size \d+ --gradient_accumulation_steps \d+", message)[0]
    steps = train(*flags, *advice.split())
    assert steps[0].number == 3 and len(versions_in(tmp_path / "out")) == 1
    assert sum(map(len, steps[0].indices.micro_batches)) == 16


def test_a_lower_lr_after_a_divergence_goes_on_with_the_run(fails_in_step_3, tmp_path):
    flags, _ = fails_in_step_3(lambda loss: loss * torch.nan)
    assert train(*flags, "--learning_rate", 1e-6)[0].number > 2
    assert len(versions_in(tmp_path / "out")) == 1


def test_a_run_of_the_first_release_goes_on_without_its_cache_too(tmp_path):
    stored = shutil.copytree(ROOT / "tests/muse_sft/stored/stopped", tmp_path / "stored")
    case = json.loads((stored / "case.json").read_text())
    shutil.rmtree(stored / "run" / "cache")
    result = run(*" ".join(case["command"]).split(), cwd=stored)
    assert result.out.count("An earlier release began this run") == 1
    assert len(versions_in(stored / "run")) == 1 and len(losses(newest(stored / "run"))) > 4
