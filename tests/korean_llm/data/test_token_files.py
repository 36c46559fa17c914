"""Held-out documents are never trained on, and a token file is what it was when the run began."""

import os
import random
import resource

import numpy as np
import pytest

from common.cli.errors import UserError
from common.data import token_file
from common.data.token_file import TOKEN, open_tokens, write_sidecar
from common.models.fused_decoder import FusedDecoder
from korean_llm import merge, prepare
from korean_llm.data import scan
from korean_llm.data.tokenizer import EOS, open_vocabulary
from korean_llm.recipe import train as steps
from korean_llm.settings import read_settings
from tests.effects import record_inputs
from tests.korean_llm.test_life import MODEL, QUIET, log_of, train
from tests.korean_llm.test_mistakes import call
from tests.support import losses, run
from tests.test_stored_runs import copy_of, read_case


def write(path, documents):
    np.array([token for document in documents for token in (*document, EOS)], TOKEN).tofile(path)
    write_sidecar(path, TOKEN, {"tokenizer": "a", "eos": EOS})
    return path


def split(corpus, folder, texts, *flags):
    """The texts of the training and the validation file."""
    folder.mkdir()
    (folder / "a.txt").write_text("\n\n".join(texts))
    files = ["--input", folder / "a.txt", "--tokenizer", corpus, "--output", folder / "train.bin"]
    call(prepare, *files, "--workers", 1, *flags)
    decode = open_vocabulary(corpus).decode
    parts = [open_tokens(folder / name)[:] for name in ("train.bin", "val.bin")]
    return [[decode(one.tolist()) for one in np.split(ids, np.flatnonzero(ids == EOS)[:-1] + 1)] for ids in parts]


def test_copies_fall_on_one_side_and_a_corpus_that_grows_keeps_its_split(corpus, tmp_path):
    texts = [f"봄 {number}" for number in range(400)]
    _, before = split(corpus, tmp_path / "a", texts[:200], "--val_split", 0.2)
    trained, after = split(corpus, tmp_path / "b", texts[::-1] * 2, "--val_split", 0.2)
    assert sorted(trained + after) == sorted(texts * 2) and not set(trained) & set(after)
    assert set(before) == set(after) & set(texts[:200]) and 25 < len(before) < 55


def test_a_small_corpus_gets_both_files_whatever_its_hashes(corpus, tmp_path):
    for seed in range(12):
        parts = split(corpus, tmp_path / str(seed), ["봄", "여름", "봄"], "--val_split", 0.5, "--seed", seed)
        assert sorted(parts) == [["봄", "봄"], ["여름"]]


def test_overwrite_deletes_a_stale_validation_file_but_no_other(corpus, tmp_path):
    split(corpus, tmp_path / "a", [f"봄 {number}" for number in range(20)], "--val_split", 0.3)
    (tmp_path / "b.txt").write_text("여름")
    flags = ["--tokenizer", corpus, "--output", tmp_path / "a/train.bin", "--val_split=0", "--workers=1", "--overwrite"]
    call(prepare, *flags, "--input", tmp_path / "b.txt")
    assert (tmp_path / "a/val.bin").exists()
    call(prepare, *flags, "--input", tmp_path / "a/a.txt")
    assert not list(tmp_path.glob("a/val.bin*"))


def test_copies_are_found_across_the_ends_of_blocks(tmp_path, monkeypatch):
    rng = random.Random(0)
    for block in range(7, 40):
        monkeypatch.setattr(token_file, "BLOCK", block)
        monkeypatch.setattr(scan, "BLOCK", block)
        documents = [[rng.randint(3, 4) for _ in range(rng.randint(1, 6))] for _ in range(60)]
        held_out = scan.HeldOutDocuments([open_tokens(write(tmp_path / "val.bin", documents[:12]))], EOS)
        rng.shuffle(shuffled := list(documents))
        tokens = open_tokens(write(tmp_path / "train.bin", shuffled))
        ends = np.cumsum([len(one) + 1 for one in shuffled])
        expected = [(end - len(one) - 1, end) for one, end in zip(shuffled, ends) if one in documents[:12]]
        assert [copy[:2] for number in range(tokens.blocks) for copy in held_out.copies_in(tokens, number)] == expected


def test_a_document_that_is_in_both_sets_is_left_out_of_training(tmp_path):
    documents = [range(10, 23), range(100, 120), range(30, 39), range(200, 203), range(40, 46)]
    flags = [*MODEL, "--train_data", write(tmp_path / "a.bin", documents), "--max_steps", 4]
    flags += ["--val_data", write(tmp_path / "b.bin", [range(300, 309), documents[3], documents[1]])]
    inputs = record_inputs(FusedDecoder, train, tmp_path / "run", *flags)
    seen = {int(token) for batch in inputs.training for key in ("ids", "labels") for token in batch[key].flatten()}
    assert seen - {-1, 0, EOS} == {*documents[0], *documents[2], *documents[4]}
    assert "2 documents of" in log_of(tmp_path / "run")
    run("korean_llm.pretrain", *QUIET, *flags, "--batch_size", 1, "--checkpoint_dir", tmp_path / "two", ranks=2)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "run"), rel=1e-5)
    with pytest.raises(UserError, match="every document of"):
        train(tmp_path / "all", *flags, "--val_data", write(tmp_path / "c.bin", documents[::-1]))


def test_a_stored_run_keeps_its_two_sets_but_its_branch_does_not(tmp_path):
    folder = copy_of("korean_llm/stored/stopped_mixture", tmp_path)
    case = read_case(folder)
    command = [*" ".join(case["command"]).split(), "--val_data", "books.bin"]
    for _ in range(2):
        assert "keeps its two sets" in run(*command, cwd=folder).out
    assert losses(folder / "run") == pytest.approx(case["unbroken"]["loss"], rel=1e-5)
    branch = ["--resume", "run", "--checkpoint_dir", "branch"]
    assert "also in --val_data" in run(*command, *branch, cwd=folder, status=2).err


def change_one_token(path):
    """One that the fingerprint does not sample."""
    before = token_file.fingerprint(open_tokens(path))
    with open(path, "r+b") as file:
        file.seek(2 * 5000)
        file.write(b"\x01\x00")
    assert token_file.fingerprint(open_tokens(path)) == before


def test_a_rerun_notices_one_changed_token(tmp_path):
    paths = [tmp_path / "a.bin", tmp_path / "b.bin"]
    for seed, path in enumerate(paths):
        np.random.default_rng(seed).integers(3, 540, 500_000).astype(TOKEN).tofile(path)
    flags = [*MODEL, "--train_data", paths[0], "--val_data", paths[1], "--val_tokens", 8, "--max_steps"]
    train(tmp_path / "run", *flags, 1)
    change_one_token(paths[1])
    assert list(train(tmp_path / "run", *flags, 2).glob("superseded/*/checkpoint-best"))
    change_one_token(paths[0])
    with pytest.raises(UserError, match="a.bin has changed since"):
        train(tmp_path / "run", *flags, 3)


@pytest.mark.parametrize("spoil", [lambda path: os.truncate(path, 20), lambda path: write(path, [range(4, 101)])])
def test_a_file_may_be_touched_during_a_run_but_not_cut_or_changed(tmp_path, spoil):
    path = write(tmp_path / "a.bin", [range(3, 100)])
    flags = [*QUIET, *MODEL, "--train_data", str(path), "--max_steps", "40", "--checkpoint_dir", str(tmp_path / "run")]
    with pytest.raises(UserError, match="a.bin was cut or changed"):
        for step in steps(read_settings(flags)):
            if step.number == 1:
                os.utime(path, (0, 0))
            if step.number == 10:
                spoil(path)
    assert step.number >= 10


def test_more_files_than_may_be_open(tmp_path):
    paths = [write(tmp_path / f"{number}.bin", [[3 + number] * 9]) for number in range(300)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert len(losses(train(tmp_path / "run", *MODEL, "--train_data", *paths, "--max_steps", 2))) == 2
        call(merge, *paths, tmp_path / "all")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(open_tokens(tmp_path / "all")) == 3000 and "280 more files" in log_of(tmp_path / "run")


def test_a_vocabulary_that_does_not_fit_names_the_flag(corpus, tmp_path):
    flags = [*MODEL, "--dry_run", "--train_data"]
    with pytest.raises(UserError, match="pass --vocab_size 520"):
        train(tmp_path, *flags, corpus / "train.bin", "--vocab_size", 519)
    with pytest.raises(UserError, match="Set --vocab_size"):  # it has no sidecar
        train(tmp_path, *flags, corpus / "val.bin", "--vocab_size", 300)
    out = run("korean_llm.pretrain", *flags, corpus / "train.bin", "--vocab_size", 5000, cwd=tmp_path).out
    assert "--vocab_size 520 would save them" in out
