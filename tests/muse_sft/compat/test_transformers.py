"""Folders that transformers wrote load here, and ours load there."""

import json
import random
import shutil

import pytest
import torch

import muse_sft
from common.cli.errors import UserError
from common.models import hf
from common.models.model_folder import find_model
from muse_sft import add_tokens
from muse_sft.compat.checkpoint import optimizer_groups
from tests.muse_sft.helpers import MODEL, call, chat, edited_model, inspected, newest, train, weights, write_rows
from tests.support import losses, run

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}


def theirs(folder):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model


@torch.no_grad()
def assert_same_logits(folder, ids, atol=1e-4):
    ours, wanted = muse_sft.load(folder)(ids), theirs(folder)(ids).logits
    torch.testing.assert_close(ours, wanted, atol=atol, rtol=0)
    return (ours - wanted).abs().max().item()


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_sharded_folders_of_each_family(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, vocab_size=540, num_key_value_heads=1, **SIZES)
    stock = transformers.AutoModelForCausalLM.from_config(config)
    for param in stock.parameters():
        torch.nn.init.normal_(param, std=0.3)
    stock.save_pretrained(tmp_path / "stock", max_shard_size="50KB")
    shutil.copyfile(MODEL / "tokenizer.json", tmp_path / "stock" / "tokenizer.json")
    assert (tmp_path / "stock" / "model.safetensors.index.json").exists()
    assert_same_logits(tmp_path / "stock", torch.randint(540, (2, 9)))
    names = [[name for name, x in stock.named_parameters() if x.ndim == ndim] for ndim in (2, 1)]
    assert list(optimizer_groups(hf.layout(muse_sft.load(tmp_path / "stock").config))) == names

    call(add_tokens, "--model", tmp_path / "stock", "--output_dir", tmp_path / "music", "--codebook_size", 80)
    assert_same_logits(tmp_path / "music", torch.arange(530, 551)[None])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, grown = stock.state_dict()[name], weights(tmp_path / "music")[name]
        assert torch.equal(grown[:540], old) and 0 < (grown[540:] - old.mean(0)).abs().max() < 0.02


def test_added_tokens_reach_the_checkpoint(tmp_path):
    flags = ("--new_special_tokens", "<NEW>", "--torch_dtype", "bfloat16", "--max_steps", 1)
    train(tmp_path, *flags)
    checkpoint = newest(tmp_path) / "checkpoint-1"
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    assert tokenizer.encode("<NEW>") == [535] and tokenizer.decode([535], skip_special_tokens=True) == "<NEW>"
    config = json.loads((checkpoint / "config.json").read_text())
    assert (config["vocab_size"], config["dtype"], config["use_cache"]) == (640, "bfloat16", True)
    assert {x.dtype for x in weights(checkpoint).values()} == {torch.bfloat16}
    assert_same_logits(checkpoint, torch.arange(500, 540)[None])


def test_add_tokens_never_shrinks_or_overwrites(tmp_path):
    call(add_tokens, "--model", MODEL, "--output_dir", tmp_path / "same", "--codebook_size", 8)
    torch.testing.assert_close(weights(tmp_path / "same"), weights(MODEL), atol=0, rtol=0)
    with pytest.raises(UserError, match="add --overwrite"):
        call(add_tokens, "--model", MODEL, "--output_dir", tmp_path / "same")
    with pytest.raises(UserError, match="is not a folder"):
        find_model(str(tmp_path / "missing"))


def test_llama3_template(tmp_path, capsys):
    names = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]

    def rename(tokenizer):
        for token, name in zip(tokenizer["added_tokens"][3:], names):
            token["content"] = name

    model = edited_model(tmp_path / "model", "tokenizer.json", rename)
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "a")])
    (row,), _ = inspected(capsys, data, "--model_type", "llama3", model=model)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"))
    prompt = "{0}{1}user{2}\n\nq{3}{1}assistant{2}\n\n".format(*names)
    assert row["labels"] == [-100] * len(tokenizer.encode(prompt)) + tokenizer.encode("a<|eot_id|>")
    assert tokenizer.decode(row["input_ids"]) == prompt + "a<|eot_id|>"
    with pytest.raises(UserError, match="needs the special token"):
        inspected(capsys, data, "--template", "llama3")


@pytest.mark.slow
def test_a_real_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = transformers.AutoTokenizer.from_pretrained(find_model(name))
    prompt = stock.apply_chat_template(chat("Sing a song about rain.")["messages"], tokenize=False)
    gap = assert_same_logits(find_model(name), torch.tensor([stock.encode(prompt)]), atol=1e-3)

    run("muse_sft.add_tokens", "--model", name, "--output_dir", tmp_path / "music")
    rng = random.Random(0)
    replies = ["".join(f"<AUDIO_{rng.randrange(8)}>" for _ in range(12)) for _ in range(28)]
    songs = [chat("[Intro][desc:Soft piano.]", f"[SOA]{reply}[EOA]") for reply in replies]
    data = ("--dataset", write_rows(tmp_path / "a.jsonl", songs[4:]))
    val = ("--val_dataset", write_rows(tmp_path / "b.jsonl", songs[:4]), "--max_length", 99)
    steps = ("--max_steps", 12, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 1)
    saving = ("--save_only_model", "true", "--save_strategy", "steps", "--eval_steps", 4)
    train(tmp_path / "out", "--model", tmp_path / "music", *data, *val, *steps, *saving, "--learning_rate", 5e-4)
    folder = newest(tmp_path / "out")
    print(f"logits differ by {gap:.1e}; loss {losses(folder)}; validation {losses(folder, 'val_loss')}")
    assert losses(folder, "val_loss")[-1] < 0.7 * losses(folder)[0]

    ids = transformers.AutoTokenizer.from_pretrained(folder / "checkpoint-12").encode("[SOA]<AUDIO_16383>[EOA]")
    assert ids == [len(stock) + at for at in (16384, 16383, 16385)]
    assert_same_logits(folder / "checkpoint-12", torch.tensor([stock.encode(prompt) + ids]), atol=1e-3)
