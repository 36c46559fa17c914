"""The last mile, in the real llama.cpp and Ollama: their ids, prompts and replies against transformers'."""

import json
import os
import shutil
import subprocess
import urllib.request

import gguf
import pytest
import sentencepiece
import torch
import transformers

import korean_llm.export
import muse_sft.export
import muse_sft.train
from common.cli.errors import Halt, UserError
from common.export import gguf_file, llama_cpp
from common.models import hf
from common.models.config import DecoderConfig
from common.models.hf_folder import ModelFolder
from common.models.reference import Decoder
from korean_llm import prepare, pretrain, tokenizer
from tests.korean_llm.conftest import TEXT
from tests.korean_llm.data.test_corpora import random_texts
from tests.muse_sft.helpers import MODEL as QWEN
from tests.muse_sft.helpers import call, chat, edited_model, write_rows
from tests.support import free_port, wait_for
from tests.test_docs import ROOT, shell

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
ROWS = [chat("계절은?", "1. 봄\n2. 여름"), chat("빵집은?", "산 아래", "꽃은?", "벚꽃 🙂")]
SMALL = ["--d_model=64", "--n_layers=2", "--n_heads=4", "--n_kv_heads=2", "--d_ffn=96", "--max_seq_len=128"]


def fine_tune(model, folder, *flags, steps=70):
    data = ["--dataset", write_rows(folder / "rows.jsonl", ROWS), "--per_device_train_batch_size", 2]
    quiet = ["--report_to", "none", "--dataloader_num_workers", 0, "--gradient_accumulation_steps", 1]
    call(muse_sft.train, "--model", model, "--output_dir", folder / "chat", *data, *quiet, "--max_steps", steps, *flags)
    return folder / "chat"


def chain(folder, *flags):
    """From a tokenizer in `folder` to a chat run, with no flag that names the tokenizer or its size again."""
    call(
        prepare,
        "--input",
        TEXT,
        "--tokenizer",
        folder,
        "--output",
        folder / "train.bin",
        "--workers=1",
        "--val_split=0",
    )
    run = ["--train_data", folder / "train.bin", "--checkpoint_dir", folder / "base", "--report_to=none"]
    call(pretrain, *SMALL, *run, "--max_steps=3", "--batch_size=1")
    return fine_tune(folder / "base", folder, "--learning_rate=5e-3", *flags)


@pytest.fixture(scope="module")
def default_chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    call(tokenizer, "--input", TEXT, "--vocab_size", 600, "--output_dir", folder)
    return chain(folder)


def assert_llama_cpp_agrees(folder, kind, texts=(), conversations=ROWS):
    """Returns the greedy replies to the conversations without their last message."""
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = []
    with llama_cpp.serving(folder / f"model-{kind}.gguf", 256) as server:
        for text in texts:
            assert server.ids(text) == their_tokenizer(text).input_ids
        for messages in (row["messages"][:-1] for row in conversations):
            ids = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
            assert server.chat_ids(messages) == ids
            reply = model.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :].tolist()
            assert server.greedy(ids, 20, ModelFolder.open(folder).stop_ids) == reply
            replies.append(their_tokenizer.decode(reply).strip())
    return replies


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0"])
def test_the_default_chain_arrives_intact(default_chat, tmp_path, capsys, kind):
    call(muse_sft.export, "--model", default_chat, "--output_dir", tmp_path, "--gguf", kind)
    assert "llama.cpp's ids are those of training" in capsys.readouterr().err
    replies = assert_llama_cpp_agrees(tmp_path, kind, random_texts(30))
    assert replies == ["1. 봄\n2. 여름<|im_end|>", "벚꽃 🙂<|im_end|>"]
    with llama_cpp.serving(tmp_path / f"model-{kind}.gguf", 256) as server:
        (choice,) = server.ask("/v1/chat/completions", {"messages": ROWS[0]["messages"][:1], "temperature": 0})[
            "choices"
        ]
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("1. 봄\n2. 여름", "stop")
    types = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / f"model-{kind}.gguf").tensors
    }
    assert (types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (kind.upper(), "F32")


def test_an_export_holds_the_model_and_nothing_of_its_run(default_chat, tmp_path):
    call(muse_sft.export, "--model", default_chat, "--output_dir", tmp_path)
    names = {"args.json", "chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} == names | {
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
    }
    assert not [path for path in tmp_path.glob("*.json") if str(default_chat.parent) in path.read_text()]
    ids = torch.arange(20)[None]
    assert torch.equal(muse_sft.load(tmp_path)(ids), muse_sft.load(default_chat)(ids))


@needs_llama_cpp
def test_the_originals_tokenizer_is_taught_newlines_and_chat_tokens(tmp_path):
    lines = iter([*TEXT.read_text().splitlines(), "1. 2. ? 계절은 user assistant"])
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "normalization_rule_name": "nfkc"}
    with open(tmp_path / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, vocab_size=270, **ids)
    call(muse_sft.export, "--model", chain(tmp_path), "--output_dir", tmp_path / "final", "--gguf", "f16")
    final = ModelFolder.open(tmp_path / "final")
    added = final.json("added_tokens.json")  # which llama.cpp's own converter reads
    assert added == {"<|im_start|>": 526, "<|im_end|>": 527}
    with llama_cpp.serving(tmp_path / "final/model-f16.gguf", 256) as server:
        prompt = server.chat_ids(ROWS[0]["messages"][:1])
        assert [token for token in prompt if token >= 270] == [526, 280, 527, 280, 526, 280]  # 280 is the newline
        assert final.tokenizer().decode(server.greedy(prompt, 20, final.stop_ids)).strip() == "1. 봄\n2. 여름"


@needs_llama_cpp
def test_a_tiny_qwen3_with_an_adapter(tmp_path):
    adapter = fine_tune(QWEN, tmp_path, "--train_type=lora", "--learning_rate=1e-2", "--template=chatml", steps=30)
    call(muse_sft.export, "--model", adapter, "--output_dir", tmp_path / "final", "--gguf", "f16")
    assert_llama_cpp_agrees(tmp_path / "final", "f16", random_texts(30))
    ids = torch.arange(20)[None]
    torch.testing.assert_close(muse_sft.load(tmp_path / "final")(ids), muse_sft.load(adapter)(ids))


@needs_llama_cpp
@pytest.mark.exhaustive
def test_smollm2_with_an_adapter(tmp_path):
    try:
        base = ModelFolder.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    except UserError as error:
        pytest.skip(f"needs the hub: {error}")
    adapter = fine_tune(base.path, tmp_path, "--train_type=lora", "--learning_rate=1e-3", steps=3)
    call(muse_sft.export, "--model", adapter, "--output_dir", tmp_path / "final", "--gguf", "f16")
    questions = [chat("What is the capital of France?", ""), chat("Name a flower.", "A rose.", "And a tree?", "")]
    assert_llama_cpp_agrees(tmp_path / "final", "f16", random_texts(30), questions)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "qwen2": ({"qkv_bias": True, "tied": False}, None),
    "biases": ({"qkv_bias": True, "out_bias": True, "ffn_bias": True}, None),
    "llama3": ({}, {"rope_type": "llama3", **LLAMA3}),
    "linear": ({}, {"rope_type": "linear", "factor": 4.0}),
    "yarn": ({"qk_norm": True}, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}),
}


def random_model(folder, options, rope_scaling=None):
    config = DecoderConfig(535, 64, 2, 4, 2, 16, 96, **options)
    raw = {**hf.config_json(config), "max_position_embeddings": 2048, "rope_scaling": rope_scaling}
    edited_model(folder, "config.json", lambda own: (own.clear(), own.update(raw)))
    weights = {
        name: torch.randn_like(weight) * 0.3 + ("norm" in name) for name, weight in Decoder(config).state_dict().items()
    }
    hf.write_weights(folder, config, weights)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("name", VARIANTS)
def test_each_option_of_the_decoder_reaches_llama_cpp(tmp_path, name):
    model = random_model(tmp_path / "model", *VARIANTS[name])
    call(muse_sft.export, "--model", model, "--output_dir", tmp_path / "final", "--gguf", "f16", "--check", "false")
    prompt = torch.randint(400, (100,))
    expected = transformers.AutoModelForCausalLM.from_pretrained(model)(prompt[None]).logits[0, -1].log_softmax(0)
    with llama_cpp.serving(tmp_path / "final/model-f16.gguf", 256) as server:
        best = server.log_probabilities(prompt.tolist(), 10)
    assert list(best.values()) == pytest.approx(expected[list(best)].tolist(), abs=0.1)


@needs_llama_cpp
@pytest.mark.parametrize("fault", ["weights", "tokenizer"])
def test_the_exports_own_check_catches_a_fault(tmp_path, monkeypatch, fault):
    if fault == "weights":
        monkeypatch.setattr(gguf_file, "_interleaved", lambda weight, _: weight)
    else:
        monkeypatch.setattr(
            gguf.GGUFWriter, "add_token_merges", lambda self, _: self.add_array("tokenizer.ggml.merges", ["x y"])
        )
    model = random_model(tmp_path / "model", {})
    with pytest.raises(Halt, match="is not the model's choice" if fault == "weights" else "reads text in another way"):
        call(muse_sft.export, "--model", model, "--output_dir", tmp_path / "final", "--gguf", "f16")


@needs_llama_cpp
def test_a_pretrained_model_is_exported_with_its_sampling(default_chat, tmp_path, capsys):
    call(korean_llm.export, "--checkpoint", default_chat.with_name("base"), "--output", tmp_path, "--gguf", "q8_0")
    assert "llama.cpp's ids are those of training" in capsys.readouterr().err
    parameters = ["num_ctx 128", "temperature 0.8", "top_k 50", "top_p 0.9", "repeat_penalty 1.0", 'stop "</s>"']
    lines = ["FROM ./model-q8_0.gguf", *(f"PARAMETER {one}" for one in parameters), 'TEMPLATE """{{ .Prompt }}"""']
    assert (tmp_path / "Modelfile").read_text().splitlines() == lines


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_prompts_and_replies_as_transformers_does(default_chat, tmp_path):
    final = tmp_path / "final"
    call(muse_sft.export, "--model", default_chat, "--output_dir", final, "--gguf", "f16", "--check", "false")
    address = f"127.0.0.1:{free_port()}"
    env = {**os.environ, "HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(messages, **more):
        body = {"model": "ours", "messages": messages, "stream": False, "options": {"temperature": 0}, **more}
        return json.load(local.open(f"http://{address}/api/chat", json.dumps(body).encode()))

    server = subprocess.Popen(["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: not subprocess.run(["ollama", "list"], env=env, capture_output=True).returncode)
        subprocess.run(
            ["ollama", "create", "ours", "-f", final / "Modelfile"], env=env, check=True, capture_output=True
        )
        theirs = transformers.AutoTokenizer.from_pretrained(final)
        for row in ROWS:
            *messages, reply = row["messages"]
            assert ask(messages)["message"]["content"].strip() == reply["content"]
            for given in (messages, [{"role": "system", "content": '{{ "짧게" }}'}, *messages]):
                expected = theirs.apply_chat_template(given, add_generation_prompt=True, tokenize=False)
                assert ask(given, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected
    finally:
        server.terminate()
        server.wait()


@pytest.mark.exhaustive
def test_the_recipe_leads_from_articles_to_a_gguf(tmp_path):
    texts = [
        *TEXT.read_text().strip().split("\n\n"),
        *TEXT.with_stem("korean_llm_books").read_text().strip().split("\n\n"),
    ]
    write_rows(tmp_path / "articles.jsonl", [{"title": text[:6], "text": text} for text in texts * 2])
    shell(f"bash '{ROOT}/scripts/korean_recipe.sh' toy out articles.jsonl", tmp_path)
    scores = json.loads((tmp_path / "out/scores_chat.json").read_text())
    assert list(scores) == ["out/base", "out/annealed", "out/chat"]
    assert scores["out/base"] == json.loads((tmp_path / "out/scores_base.json").read_text())["out/base"]
    assert gguf.GGUFReader(tmp_path / "out/final/model-q8_0.gguf").fields["llama.vocab_size"].contents() == 600
    trained_on = "".join((tmp_path / f"out/data/{name}.jsonl").read_text() for name in ("articles", "leads", "chats"))
    held_out = [json.loads(line)["text"] for line in (tmp_path / "out/data/held_out.jsonl").read_text().splitlines()]
    assert len(held_out) == 6 and not [text for text in held_out if text.split("다.")[0] in trained_on]
