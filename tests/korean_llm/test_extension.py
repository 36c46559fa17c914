"""`tokenizer --extend`, and going on from a model with its longer vocabulary."""

import random
import shutil
import string

import pytest
import torch
import transformers

import korean_llm
from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder
from korean_llm import export, pretrain, tokenizer
from tests.effects import changed_weights, last_state
from tests.korean_llm.conftest import TEXT
from tests.korean_llm.data.test_corpora import random_texts
from tests.korean_llm.test_mistakes import call, prepare_file
from tests.muse_sft.helpers import MODEL
from tests.support import losses, run
from tests.test_export import assert_llama_cpp_agrees, needs_llama_cpp

OLD = ModelFolder.open(MODEL).tokenizer()
FIRST = OLD.get_vocab_size()
NEW = 150


@pytest.fixture(scope="module")
def longer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    (folder / "a.txt").write_text(TEXT.read_text() + "\nzqzq봄 zqzq눈 zqzq꽃\n" * 40)
    call(
        tokenizer,
        "--extend",
        MODEL,
        "--input",
        folder / "a.txt",
        "--add_pieces",
        NEW,
        "--output_dir",
        folder / "pieces",
    )
    prepare_file(TEXT, folder / "pieces", folder / "train.bin")
    return folder


def flags(longer):
    return ["--init_from", MODEL, "--train_data", longer / "train.bin", "--max_seq_len=32", "--batch_size=2"]


def test_old_ids_keep_their_meaning_and_english_its_ids(longer):
    new = transformers.AutoTokenizer.from_pretrained(longer / "pieces")
    assert len(new) == FIRST + NEW and new.chat_template == ModelFolder.open(MODEL).chat_template
    assert new.convert_ids_to_tokens(list(range(FIRST))) == [OLD.id_to_token(number) for number in range(FIRST)]
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*string.printable, " the", "zqzq", "<|im_end|>"], k=40))
        assert new.encode(text) == OLD.encode(text).ids
    ids = new.encode(TEXT.read_text())
    assert new.decode(ids) == TEXT.read_text() and len(ids) < len(OLD.encode(TEXT.read_text())) / 1.5


def test_new_rows_start_as_the_mean_of_their_old_pieces(longer, tmp_path):
    call(pretrain, *flags(longer), "--lr=0", "--max_steps=1", "--checkpoint_dir", tmp_path)
    old, grown = korean_llm.load(MODEL).embedding.weight, korean_llm.load(tmp_path).embedding.weight
    new = ModelFolder.open(tmp_path / "checkpoint-0000001").tokenizer()
    assert len(grown) == FIRST + NEW and torch.equal(grown[:FIRST], old[:FIRST])
    whole_words = [number for number in range(FIRST, FIRST + NEW) if "\ufffd" not in new.decode([number])]
    assert len(whole_words) > 50
    for number in whole_words:
        torch.testing.assert_close(grown[number], old[OLD.encode(new.decode([number])).ids].mean(0))


@pytest.mark.parametrize(("ranks", "how"), [(1, "--optimizer=muon"), (2, "--engine=fsdp")])
def test_the_new_rows_train_alone_at_first_and_the_run_resumes(longer, tmp_path, ranks, how):
    def train(name, *more):
        schedule = ["--lr_schedule=constant", "--warmup_steps=0", "--new_rows_steps=3", "--report_to=none", how]
        run("korean_llm.pretrain", *flags(longer), *schedule, "--checkpoint_dir", tmp_path / name, *more, ranks=ranks)
        return tmp_path / name

    early, base = last_state(train("parts", "--max_steps=2")).weights, korean_llm.load(MODEL).state_dict()
    table = early["embedding.weight"]
    assert [name for name in base if not torch.equal(early[name][:FIRST], base[name][:FIRST])] == []
    late = last_state(train("parts", "--max_steps=4")).weights
    assert [name for name in base if torch.equal(late[name][:FIRST], base[name][:FIRST])] == []
    whole = train("whole", "--max_steps=4")
    assert losses(whole) == losses(tmp_path / "parts") and not changed_weights(whole, tmp_path / "parts")
    assert losses(whole, "lr") == [1e-3, 1e-3, 1e-3, 3e-4] and (late["embedding.weight"] != table)[FIRST:].all()


@needs_llama_cpp
def test_llama_cpp_reads_the_longer_tokenizer(longer, tmp_path):
    call(pretrain, *flags(longer), "--max_steps=1", "--checkpoint_dir", tmp_path / "run")
    call(export, "--checkpoint", tmp_path / "run", "--output", tmp_path / "final", "--gguf=f16")
    assert_llama_cpp_agrees(tmp_path / "final", "f16", random_texts(30), conversations=[])


def test_mistakes(longer, corpus, tmp_path):
    given = ["--input", TEXT, "--output_dir", tmp_path / "out", "--extend"]
    with pytest.raises(UserError, match="--add_pieces is 8,000, but the corpus gives only"):
        call(tokenizer, *given, MODEL)
    with pytest.raises(UserError, match="has no byte-level BPE"):
        call(tokenizer, *given, corpus)
    with pytest.raises(UserError, match="would replace"):
        call(
            tokenizer,
            "--input",
            TEXT,
            "--extend",
            shutil.copytree(MODEL, tmp_path / "m"),
            "--output_dir",
            tmp_path / "m",
        )
    with pytest.raises(UserError, match="--new_rows_steps needs --init_from"):
        call(pretrain, "--train_data", longer / "train.bin", "--new_rows_steps=1", "--checkpoint_dir", tmp_path / "run")
