"""Wrong tokenizers, token files and checkpoints are named, and right ones in another form are taken."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

from common.cli.errors import Halt, UserError
from common.data.token_file import open_tokens, sidecar
from common.models.fused_decoder import FusedDecoder
from korean_llm import evaluate, export, generate, prepare, tokenizer
from korean_llm.compat import checkpoint
from korean_llm.data.sources import Corpus
from korean_llm.data.tokenizer import EOS, encode_in_parts, open_vocabulary
from korean_llm.recipe import train
from korean_llm.settings import read_settings
from tests.korean_llm.conftest import TEXT
from tests.support import ROOT, losses, run

PRETRAIN = "korean_llm.pretrain"
CONFIG = """
model: {vocab_size: 540, d_model: 32, n_layers: 1, n_heads: 2, d_ffn: 64, max_seq_len: 16}
train: {batch_size: 2, max_steps: 4, warmup_steps: 1, lr: 3e-3, save_interval: 1, report_to: none}
"""
IDS = np.random.default_rng(0).integers(4, 60_000, 500)


def call(command, *args):
    command.main(list(map(str, args)))


def prepare_file(text, vocabulary, output, *flags):
    call(
        prepare, "--input", text, "--tokenizer", vocabulary, "--output", output, "--val_split=0", "--workers=1", *flags
    )


@pytest.fixture(scope="module")
def flags(corpus, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "a.yaml"
    config.write_text(CONFIG)
    return ["--config", config, "--train_data", corpus / "train.bin"]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    run(PRETRAIN, *flags, "--checkpoint_dir", out)
    return out


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Another tokenizer, and its train.bin."""
    folder = tmp_path_factory.mktemp("other")
    call(tokenizer, "--input", TEXT, "--vocab_size", 510, "--output_dir", folder)
    prepare_file(TEXT, folder, folder / "train.bin")
    return folder


def test_every_command_refuses_another_tokenizer(trained, flags, corpus, other, tmp_path):
    commands = [
        (export, "--tokenizer", other, "--output", tmp_path / "out"),
        (generate, "--tokenizer", other, "--prompt", "봄"),
        (evaluate, "--tokenizer", other, "--data", corpus / "train.bin"),
        (evaluate, "--data", other / "train.bin"),
    ]
    for command, *args in commands:
        with pytest.raises(UserError, match="different tokenizers"):
            call(command, "--checkpoint", trained, *args)
    for args in (["--val_data", other / "train.bin"], ["--train_data", other / "train.bin", "--resume", trained]):
        assert "different tokenizers" in run(PRETRAIN, *flags, *args, "--checkpoint_dir", tmp_path, status=2).err


def test_a_sidecar_of_the_first_release_still_warns(trained, other, tmp_path, capsys):
    path = shutil.copyfile(other / "train.bin", tmp_path / "old.bin")
    old = json.loads(sidecar(other / "train.bin").read_text())
    del old["pieces"]
    sidecar(path).write_text(json.dumps(old))
    call(evaluate, "--checkpoint", trained, "--data", path, "--stride", 16)
    assert "different tokenizer files" in capsys.readouterr().err


def test_each_form_of_one_tokenizer_is_taken(trained, corpus, tmp_path, capsys):
    call(export, "--checkpoint", trained, "--tokenizer", corpus, "--output", tmp_path)
    sampling = ["--prompt", "봄", "--seed", 0]
    capsys.readouterr()
    call(generate, "--checkpoint", tmp_path, "--tokenizer", corpus / "tokenizer.json", *sampling)
    from_export = capsys.readouterr()
    its_json = tmp_path / "tokenizer.json"
    call(generate, "--checkpoint", trained / "checkpoint-0000004/model.pt", "--tokenizer", its_json, *sampling)
    assert capsys.readouterr() == from_export and "tokenizer" not in from_export.err


def test_an_export_suits_the_originals_loader_and_transformers_4(trained, corpus, tmp_path):
    call(export, "--checkpoint", trained, "--tokenizer", corpus, "--output", tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert config["model_input_names"] == ["input_ids", "attention_mask"] and config["bos_token"] == "</s>"


def test_a_new_tokenizer_json_gives_the_models_ids(corpus):
    theirs = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer.json"))
    assert theirs.encode(TEXT.read_text()).ids == open_vocabulary(corpus).encode(TEXT.read_text())


@pytest.mark.parametrize("text", ["a</s>b", "</s>", "봄 <s><pad><unk> 끝", "a\0b"])
def test_special_tokens_stay_text_in_a_tokenizer_json(corpus, text):
    vocabulary = open_vocabulary(corpus / "tokenizer.json")
    assert vocabulary.encode(text) == open_vocabulary(corpus).encode(text)
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_a_bpe_tokenizer_cannot_merge_text_into_the_end_token(tmp_path):
    vocab = {piece: number for number, piece in enumerate(["<", "/", "</s>", "s", ">", "</", "s>"])}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("<", "/"), ("s", ">"), ("</", "s>")]))
    bpe.add_special_tokens(["</s>"])
    bpe.save(str(tmp_path / "tokenizer.json"))
    assert open_vocabulary(tmp_path).encode("</s>") == [5, 6]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (IDS.astype("<u4").tofile, "32 or 64 bits"),
        (IDS.astype(">u4").tofile, "32 or 64 bits"),
        ((IDS * 2).astype("<i4").tofile, "32 or 64 bits"),
        (IDS.astype("<i8").tofile, "32 or 64 bits"),
        (lambda path: np.save(path, IDS.astype("<u2")), "a .npy file"),
        (lambda path: torch.save(torch.tensor(IDS), path), "a zip archive"),
        (lambda path: shutil.copyfile(TEXT, path), "it is text"),
    ],
)
def test_what_is_no_token_file_is_refused(tmp_path, write, message):
    write(tmp_path / "a.npy")
    with pytest.raises(UserError, match=message):
        open_tokens(tmp_path / "a.npy")


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("spaces", [" ", ""])
def test_a_long_document_is_encoded_in_parts_with_the_same_ids(corpus, monkeypatch, name, spaces):
    monkeypatch.setattr("korean_llm.data.tokenizer.PART", 300)
    encode = open_vocabulary(corpus / name).encode
    text = spaces.join(TEXT.read_text().split() * 3)
    parts = list(encode_in_parts(encode, text))
    assert len(parts) > 3 and sum(parts, []) == encode(text)


def test_prepare_replaces_other_tokens_only_if_told_and_clears_its_partial_file(corpus, other, tmp_path):
    path = tmp_path / "a-b.bin"
    partials = [tmp_path / ".partial-0123abcd-a-b.bin", tmp_path / ".partial-0123abcd-b.bin"]
    for partial in partials:
        partial.touch()
    for _ in range(2):
        prepare_file(TEXT, corpus, path)
    assert [partial.exists() for partial in partials] == [False, True]
    with pytest.raises(UserError, match="holds other tokens"):
        prepare_file(TEXT, other, path)
    assert open_tokens(path)[:].tolist() == open_tokens(corpus / "train.bin")[:].tolist()
    prepare_file(TEXT, other, path, "--overwrite")
    assert (
        open_tokens(path)[:].tolist() == open_tokens(other / "train.bin")[:].tolist()
        and open_tokens(path)[:][-1] == EOS
    )


@pytest.mark.parametrize(("name", "val"), [("3b_pretrain", "3b_pretrain_val"), ("pretrain_train", "pretrain_val")])
def test_the_validation_files_name_replaces_a_whole_word(name, val):
    assert prepare.PrepareSettings(Path(f"{name}.bin")).validation == Path(f"{val}.bin")


def test_json_lines_as_people_save_them(tmp_path, capsys):
    (tmp_path / "a.ndjson").write_text('{"Text": "가", "title": "x"}\n{"text": null}\n\ufeff{"text": "나"}\n')
    assert list(Corpus((str(tmp_path),)).read()) == ["가", "나"]
    notes = capsys.readouterr().err
    assert "1 empty documents" in notes and "title (1)" in notes


def test_resume_goes_back_to_the_best_only_when_asked_twice(trained, flags, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    best = shutil.copytree(out / "checkpoint-0000001", out / checkpoint.BEST)
    flags = [*flags, "--checkpoint_dir", out, "--resume", best, "--max_steps", 5]
    result = run(PRETRAIN, *flags)
    assert "after step 4" in result.out and "add --fresh" in result.out and not (out / "superseded").exists()
    assert "The lr jumps from 0.0003 to 0.000695 at step 5" in result.out
    assert "after step 1" in run(PRETRAIN, *flags, "--fresh").out


def test_a_lone_checkpoint_names_a_new_lr_and_starts_new_data_at_its_start(trained, flags, tmp_path):
    alone = shutil.copytree(trained / "checkpoint-0000001", tmp_path / "alone")
    (IDS[:96] % 540).astype("<u2").tofile(tmp_path / "b.bin")  # 6 windows
    more = ["--train_data", tmp_path / "b.bin", "--lr", 1.5e-3, "--checkpoint_dir", tmp_path / "new"]
    result = run(PRETRAIN, *flags, *more, "--resume", alone)
    assert "The lr jumps from 0.003 to 0.0015 at step 2" in result.out and "epochs: 1.00" in result.out
    assert checkpoint.progress(tmp_path / "new/checkpoint-0000004").position == 6


def test_break_out_of_train_keeps_the_checkpoint(flags, tmp_path):
    for step in train(read_settings([*map(str, flags), "--checkpoint_dir", str(tmp_path)])):
        if step.number == 2:
            break
    assert list(checkpoint.folder_of(tmp_path).numbered().values()) == [1, 2]


def test_the_advice_after_running_out_of_memory_gives_the_same_run(trained, flags, tmp_path, monkeypatch):
    flags = [*map(str, flags), "--checkpoint_dir", str(tmp_path)]
    with pytest.raises(Halt, match="the host ran out of memory") as failure:
        for step in train(read_settings(flags)):
            if step.number == 2:
                monkeypatch.setattr(FusedDecoder, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    advice = re.search(r"need less: (.*)\.", str(failure.value))[1].replace("; or", "").split()
    assert "after step 2" in run(PRETRAIN, *flags, *advice).out
    assert losses(tmp_path) == pytest.approx(losses(trained), rel=1e-5)


def test_a_model_that_no_gpu_could_build_whole_is_planned_in_shards(flags, tmp_path):
    (tmp_path / "a.yaml").write_text("{vocab_size: 32000, d_model: 16384, n_layers: 8, n_heads: 128, max_seq_len: 16}")
    plan = ["--dry_run", "--plan_for", "64xH100", "--config", tmp_path / "a.yaml"]
    out = run(PRETRAIN, *flags, *plan, cwd=tmp_path).out
    assert "Parameters: 26," in out and "engine fsdp" in out and "may not fit in memory" not in out


def test_the_launch_script_keeps_the_originals_settings_and_the_users_config(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$@ $NCCL_ALGO ib=$NCCL_IB_DISABLE"\n')
    python.chmod(0o755)

    def launch(**variables):
        env = {"PATH": os.environ["PATH"], "PYTHON": str(python), **variables}
        command = ["bash", ROOT / "scripts/launch_korean_3b.sh"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout

    recipe = "--max_steps 57000 --batch_size 4 --grad_accum 8 --lr 1.5e-4 --warmup_steps 2000 --seed 42"
    assert launch().endswith(f"{recipe} Ring ib=1\n")
    assert launch(CONFIG="a.yaml", LR="2e-4", NNODES="2", NCCL_ALGO="Tree").endswith("run1 --lr 2e-4 Tree ib=\n")
