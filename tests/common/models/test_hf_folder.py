"""A folder's tokenizer gives transformers' ids, and its checksum covers every weight."""

import json
import subprocess
import sys

import pytest
import torch
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

from common.io.tensors import save_safetensors
from common.models.hf_folder import INDEX, ModelFolder, qwen2_bpe, weights_checksum

VOCAB = {piece: number for number, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
TEXT = "ab 봄<s><x>12<end> <pad>"


@pytest.mark.parametrize("form", ["vocab and merges", "tokenizer.json", "start token", "only add_bos_token"])
def test_the_ids_are_those_of_transformers(form, tmp_path):
    listed = {"257": {"content": "<s>", "special": True}, "258": {"content": "<x>", "special": False}}
    settings = {"added_tokens_decoder": listed, "bos_token": "<s>", "eos_token": "<end>", "unk_token": None}
    settings |= {"pad_token": "<pad>", "add_bos_token": form == "only add_bos_token"}
    if form == "vocab and merges":
        (tmp_path / "vocab.json").write_text(json.dumps(VOCAB))
        (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
        settings["tokenizer_class"] = "Qwen2Tokenizer"
    else:
        tokenizer = qwen2_bpe(VOCAB, [("a", "b")])
        if form == "start token":
            tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    model = ModelFolder.open(tmp_path)
    ours = model.tokenizer().encode((model.start_token or "") + TEXT, add_special_tokens=False).ids
    assert ours == AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert model.end_token == "<end>" and (model.start_token == "<s>") == (form == "start token")


def test_the_checksum_sees_one_value_in_the_middle_but_not_the_shards(tmp_path):
    tensors = {name: torch.ones(2**19) for name in "abc"}
    save_safetensors(tmp_path / "model.safetensors", tensors)
    whole = weights_checksum(tmp_path)
    (sharded := tmp_path / "sharded").mkdir()
    for name, tensor in tensors.items():
        save_safetensors(sharded / f"{name}.safetensors", {name: tensor})
    (sharded / INDEX).write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in tensors}}))
    tensors["b"][2**18] = 2
    save_safetensors(tmp_path / "model.safetensors", tensors)
    assert weights_checksum(sharded) == whole != weights_checksum(tmp_path)


def test_it_imports_no_torch():
    code = "import sys, common.models.hf_folder, common.data.datasets; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
