"""From text to token files, and from a trained model back to text and to other programs."""

import json
import lzma
import math
import shutil
import unicodedata

import numpy as np
import pytest
import sentencepiece
import torch
import transformers

import korean_llm
from common.cli.errors import UserError
from common.data.token_file import open_tokens
from korean_llm import evaluate, export, generate, merge, prepare, tokenizer
from korean_llm.compat import checkpoint
from korean_llm.data.sources import Corpus
from korean_llm.data.tokenizer import EOS, UNK, open_vocabulary
from tests.korean_llm.conftest import TEXT
from tests.support import ROOT, run

AWKWARD = [
    "봄이 오면\n\n\t강가에",
    "ㅋㅋㅋ ㅠㅠ ㅇㅏ",
    "똠 뷁 🙂",
    "10² ㈜ … ＡＢＣ",
    "    들여쓰기  두 칸 ",
    "\n첫 줄",
]


def call(command, *args):
    command.main(list(map(str, args)))


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    call(merge, *[corpus / "train.bin"] * 32, out / "train.bin")
    config = ROOT / "scripts/demos/korean_llm.yaml"
    run("korean_llm.pretrain", "--config", config, "--train_data", out / "train.bin", "--checkpoint_dir", out)
    return out


@pytest.fixture(scope="module")
def legacy(tmp_path_factory):
    """A tokenizer with the original's options: NFKC, and no bytes."""
    prefix = tmp_path_factory.mktemp("legacy") / "tokenizer"
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    options = {"vocab_size": 260, "normalization_rule_name": "nfkc", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=TEXT, model_prefix=prefix, **options, **ids)
    return prefix.parent


@pytest.mark.parametrize("text", [*AWKWARD, "글 </s> <unk>"], ids=range(len(AWKWARD) + 1))
def test_text_survives_the_tokenizer(corpus, text):
    vocabulary = open_vocabulary(corpus)
    ids = vocabulary.encode(text)
    assert vocabulary.decode(ids) == text and min(ids) > UNK
    assert vocabulary.encode(unicodedata.normalize("NFD", text)) == ids


def test_an_existing_tokenizer_keeps_its_ids(legacy):
    theirs = sentencepiece.SentencePieceProcessor(str(legacy / "tokenizer.model"))
    assert [open_vocabulary(legacy).encode(text) for text in AWKWARD] == theirs.encode(AWKWARD)


def test_long_lines_are_cut_not_dropped(tmp_path):
    (tmp_path / "a.txt").write_text("🙂" * 5000)
    lines = list(tokenizer.sentences(Corpus((str(tmp_path),)).read(), []))
    assert "".join(lines) == "🙂" * 5000 and max(len(line.encode()) for line in lines) <= 4096


def test_every_form_of_a_corpus_gives_the_same_tokens(corpus, tmp_path, monkeypatch):
    documents, vocabulary = TEXT.read_text().strip().split("\n\n"), open_vocabulary(corpus)
    expected = [id for text in documents for id in (*vocabulary.encode(text), EOS)]
    (tmp_path / "a, b.txt").write_bytes(b"\xef\xbb\xbf" + "\n \n\n".join(documents).replace("\n", "\r\n").encode())
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress("\n".join(json.dumps({"text": x}) for x in documents).encode()))
    monkeypatch.setattr(prepare, "BUNDLE", 100)
    for name, workers in (("a, b.txt", 1), ("*.xz", 2)):
        flags = ["--tokenizer", corpus, "--output", tmp_path / "x.bin", "--val_split", 0, "--workers", workers]
        call(prepare, "--input", tmp_path / name, *flags)
        assert open_tokens(tmp_path / "x.bin")[:].tolist() == expected


def test_validation_takes_whole_documents_and_merging_joins_files(corpus, tmp_path):
    call(prepare, "--input", TEXT, "--tokenizer", corpus, "--output", tmp_path / "ko_train.bin", "--val_split", 0.2)
    train, val = (open_tokens(tmp_path / f"ko_{name}.bin")[:] for name in ("train", "val"))
    assert ((train == EOS).sum() + (val == EOS).sum(), train[-1], val[-1]) == (10, EOS, EOS)
    paths = [tmp_path / name for name in ("ko_train.bin", "ko_val.bin", "all.bin")]
    call(merge, *paths)
    assert open_tokens(paths[2])[:].tolist() == [*train, *val]
    with pytest.raises(UserError, match="all.bin exists. Choose"):
        call(merge, *paths)
    paths[2].write_bytes(paths[2].read_bytes()[:-10])
    with pytest.raises(UserError, match="truncated"):
        open_tokens(paths[2])


def test_files_of_two_tokenizers_are_not_merged(corpus, legacy, tmp_path):
    call(prepare, "--input", TEXT, "--tokenizer", legacy, "--output", tmp_path / "a.bin", "--val_split", 0)
    with pytest.raises(UserError, match="different tokenizers"):
        call(merge, corpus / "train.bin", tmp_path / "a.bin", tmp_path / "b.bin")


@pytest.mark.parametrize("command", ["prepare", "tokenizer"])
def test_a_bad_line_is_named_and_nothing_is_lost(corpus, tmp_path, command):
    (tmp_path / "a.jsonl").write_text('{"text": "가"}\n{"txet": "나"}\n')
    (tmp_path / "x.bin").write_bytes(bytes(range(64)))
    flags = (
        ["--tokenizer", corpus, "--output", tmp_path / "x.bin"] if command == "prepare" else ["--output_dir", tmp_path]
    )
    assert (
        "a.jsonl:2: this record has no text"
        in run(f"korean_llm.{command}", "--input", tmp_path / "a.jsonl", "--strict", *flags, status=2).err
    )
    assert (tmp_path / "x.bin").read_bytes() == bytes(range(64)) and len(list(tmp_path.iterdir())) == 2


def test_too_large_a_vocabulary_is_explained(tmp_path):
    with pytest.raises(UserError, match="--vocab_size 9000 cannot be trained: Vocabulary size too high"):
        call(tokenizer, "--input", TEXT, "--vocab_size", 9000, "--output_dir", tmp_path)


def test_greedy_generation_equals_uncached_decoding(trained, corpus, capsys):
    vocabulary, model = open_vocabulary(corpus), korean_llm.load(trained)
    ids = vocabulary.encode("봄이 오면")
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids]))[0, -1, : vocabulary.size].argmax()))
    call(
        generate,
        "--checkpoint",
        trained,
        "--tokenizer",
        corpus,
        "--prompt",
        "봄이 오면",
        "--temperature=0",
        "--max_new_tokens=12",
    )
    assert capsys.readouterr().out == vocabulary.decode(ids) + "\n" and "강가에" in vocabulary.decode(ids)


@pytest.mark.parametrize("stride", [7, 20])
def test_evaluate_scores_each_token_once(trained, corpus, tmp_path, capsys, stride):
    vocabulary, texts = open_vocabulary(corpus), ["봄이 오면\n강가에 🙂", "눈이 조용히 쌓인다. 아침에 배를 띄운다."]
    ids = [id for text in texts for id in (*vocabulary.encode(text), EOS)]
    np.array(ids, "<u2").tofile(tmp_path / "a.bin")
    call(
        evaluate,
        "--checkpoint",
        trained,
        "--data",
        tmp_path / "a.bin",
        "--tokenizer",
        corpus,
        "--seq_len=20",
        "--stride",
        stride,
    )
    found, model, nats = json.loads(capsys.readouterr().out), korean_llm.load(trained), 0
    for target in range(1, len(ids)):
        start = max(0, math.ceil((target - 20) / stride)) * stride
        nats -= model(torch.tensor([ids[start:target]]))[0, -1].log_softmax(0)[ids[target]].item()
    size = len("".join(texts).encode()) - len(vocabulary.decode(ids[:1]).encode())
    assert len(ids) > 28 and found["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


@pytest.mark.parametrize("kind", ["corpus", "legacy"])
def test_transformers_reproduces_an_export(trained, tmp_path, tmp_path_factory, request, kind):
    # Without train_state.pt the model records no tokenizer, and so takes either.
    copy = tmp_path_factory.mktemp("weights") / "checkpoint"
    trained = shutil.copytree(checkpoint.locate(trained), copy, ignore=shutil.ignore_patterns("train_state.pt"))
    vocabulary, ids = open_vocabulary(request.getfixturevalue(kind)), torch.randint(540, (2, 30))
    call(export, "--checkpoint", trained, "--output", tmp_path, "--tokenizer", vocabulary.path)
    logits = korean_llm.load(trained)(ids)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, logits, atol=1e-4, rtol=0
    )
    assert torch.equal(korean_llm.load(tmp_path)(ids), logits)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in [*AWKWARD, TEXT.read_text(), unicodedata.normalize("NFD", "봄이 오면")]:
        trained_ids = vocabulary.encode(text)  # what was <unk> there is now spelt in bytes
        assert theirs(text).input_ids == (pieces.encode(text) if UNK in trained_ids else trained_ids), text
    assert kind == "legacy" or [theirs.decode(theirs(text).input_ids) for text in AWKWARD] == AWKWARD
    assert pieces.id_to_piece(pieces.encode("\n")[-1]) == "<0x0A>"
    assert EOS not in open_vocabulary(tmp_path / "tokenizer.json").encode("글 </s>")


def test_export_adds_rows_for_bytes_and_reports_a_lost_epsilon(case, legacy, tmp_path, capsys):
    source = shutil.copytree(
        next(iter(checkpoint.folder_of(case / "te").numbered())), tmp_path / "te", copy_function=shutil.copyfile
    )
    weights, text = torch.load(source / "model.pt"), (source / "config.yaml").read_text()
    rows, width = weights["embedding.weight"].shape
    table = torch.randn(260, width)
    torch.save({**weights, "embedding.weight": table, "lm_head.weight": table}, source / "model.pt")
    (source / "config.yaml").write_text(text.replace(f"vocab_size: {rows}", "vocab_size: 260"))
    call(export, "--checkpoint", source, "--output", tmp_path / "out", "--tokenizer", legacy)
    notes = capsys.readouterr().err
    assert "epsilon 1e-05" in notes and "256 byte pieces" in notes
    grown = korean_llm.load(tmp_path / "out").embedding.weight
    assert len(grown) == 516 and torch.equal(grown[:260], table) and torch.equal(grown[260 + ord("\n")], table[UNK])
