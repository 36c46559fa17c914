"""Corpora and tokenizers as they come, and a `prepare` that is stopped."""

import gzip
import json
import random
import shutil

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import tokenizers

from common.cli.errors import UserError
from common.data.token_file import described, open_tokens
from korean_llm import merge, prepare, tokenizer
from korean_llm.data import unfinished
from korean_llm.data.sources import Corpus
from korean_llm.data.tokenizer import CHAT_TOKENS, Pieces, open_vocabulary
from tests.korean_llm.conftest import TEXT
from tests.korean_llm.test_mistakes import call, prepare_file

DOCUMENTS = TEXT.read_text().strip().split("\n\n")
LINES = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
CODE = "def f(x):\n        if x > 12345:\n            return 2026\n\n"


def write_corpus(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.table({"id": range(len(DOCUMENTS)), "text": DOCUMENTS})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=3)
    elif path.suffix == ".arrow":
        new = pyarrow.ipc.new_stream if "stream" in path.name else pyarrow.ipc.new_file
        with new(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    elif path.suffix == ".zst":
        path.write_bytes(pyarrow.compress(LINES, "zstd", asbytes=True))
    else:
        path.write_bytes(gzip.compress(LINES))
    return path


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "file.arrow", "a.jsonl.zst", "c4.json.gz"])
def test_each_format_in_a_nested_folder_gives_the_same_tokens_and_a_cut_one_an_error(corpus, tmp_path, name):
    path = write_corpus(tmp_path / "in" / "ko" / "train" / name)
    (tmp_path / "in" / "dataset_info.json").write_text('{\n"a": 1\n}')
    prepare_file(tmp_path / "in", corpus, tmp_path / "x.bin")
    assert open_tokens(tmp_path / "x.bin")[:].tolist() == open_tokens(corpus / "train.bin")[:].tolist()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{name}: damaged"):
        list(Corpus((str(path),)).read())


def test_a_few_bad_records_are_dropped_and_named_unless_strict(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"3\n" + LINES + b'{"text": 3}\n{"text": "cut')
    assert list(Corpus((str(path),)).read()) == DOCUMENTS
    notes = capsys.readouterr().err
    assert "3 bad records" in notes and all(f"a.jsonl:{line}: " in notes for line in (1, 12, 13))
    with pytest.raises(UserError, match="a.jsonl:1: not a JSON object"):
        list(Corpus((str(path),), strict=True).read())
    with pytest.raises(UserError, match="10 of 10 records .* no text in 'body'. Its fields are id, text"):
        list(Corpus((str(write_corpus(tmp_path / "a.parquet")),), text_key="body").read())


def test_many_bad_records_are_an_error_unless_allowed(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(LINES * 21 + b'{"text": 3}\n' * 190)
    with pytest.raises(UserError, match="190 of 400 records .* --max_bad_share 0.48"):
        list(Corpus((str(path),)).read())
    assert list(Corpus((str(path),), max_bad_share=0.48).read()) == DOCUMENTS * 21


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_text_that_does_not_decode_is_an_error_that_names_the_flag(tmp_path, encoding):
    document = '<doc id="1">\n봄이 오면\n</doc>'
    path = tmp_path / "a.txt"
    path.write_bytes(f"{document}\n\n{document}".encode(encoding))
    with pytest.raises(UserError, match="--text_encoding"):
        list(Corpus((str(path),), max_bad_share=1).read())
    assert list(Corpus((str(path),), text_encoding=encoding).read()) == [document] * 2


def test_a_zstd_window_that_is_too_large_is_not_called_damage(tmp_path):
    frame = bytes.fromhex("28b52ffd 00 a8") + (len(LINES) << 3 | 1).to_bytes(3, "little") + LINES
    (tmp_path / "a.jsonl.zst").write_bytes(frame)
    with pytest.raises(UserError, match="window of over 128 MiB"):
        list(Corpus((str(tmp_path),)).read())


def test_a_folder_means_its_train_split_once(tmp_path):
    write_corpus(tmp_path / "train.jsonl.gz")
    (tmp_path / "train.jsonl").write_bytes(LINES)
    (tmp_path / "test.jsonl").write_text('{"text": "시험"}')
    assert list(Corpus((str(tmp_path),)).read()) == DOCUMENTS
    assert list(Corpus((f"{tmp_path}@test",)).read()) == ["시험"]


def test_linked_folders_are_read_and_hidden_ones_are_not(tmp_path):
    for name, text in {"corpus/wiki/a.txt": "wiki", "corpus/.copies/a.txt": "copy", "news/b.txt": "news"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "corpus/news").symlink_to(tmp_path / "news")
    (tmp_path / "corpus/wiki2").symlink_to(tmp_path / "corpus/wiki")
    assert list(Corpus((str(tmp_path / "corpus"),)).read()) == ["news", "wiki"]


def test_a_tokenizers_start_token_and_side_files_give_transformers_ids(corpus, tmp_path):
    import transformers

    model = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer.json"))
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    model.save(str(tmp_path / "tokenizer.json"))
    added = {"520": {"content": "새말", "normalized": False, "special": False}}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "a.txt").write_text("봄 새말 끝")
    expected = [*transformers.AutoTokenizer.from_pretrained(tmp_path)("봄 새말 끝").input_ids, 2]
    assert expected[0] == 1 and 520 in expected
    for _ in range(2):  # without a tokenizer.model, and with one
        prepare_file(tmp_path / "a.txt", tmp_path, tmp_path / "a.bin")
        assert open_tokens(tmp_path / "a.bin")[:].tolist() == expected
        assert described(tmp_path / "a.bin")["pieces"] == described(corpus / "train.bin")["pieces"]
        shutil.copy(corpus / "tokenizer.model", tmp_path)


def test_added_words_without_a_tokenizer_json_are_refused(corpus, tmp_path):
    shutil.copy(corpus / "tokenizer.model", tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"새말": 520}')
    (tmp_path / "a.txt").write_text("봄 새말 끝")
    with pytest.raises(UserError, match="added_tokens.json adds 새말 .* pass --tokenizer .*tokenizer.model"):
        prepare_file(tmp_path / "a.txt", tmp_path, tmp_path / "a.bin")
    prepare_file(tmp_path / "a.txt", tmp_path / "tokenizer.model", tmp_path / "a.bin")
    assert open_tokens(tmp_path / "a.bin")[:].tolist() == [*Pieces(corpus / "tokenizer.model").encode("봄 새말 끝"), 2]


@pytest.mark.parametrize("cause", ["interrupt", "damage"])
def test_prepare_goes_on_after_a_stop(corpus, tmp_path, monkeypatch, capsys, cause):
    inputs = [write_corpus(tmp_path / "in" / name) for name in ("a.parquet", "b.json.gz", "c.jsonl.zst")]
    flags = ["--input", tmp_path / "in/*", "--tokenizer", corpus, "--val_split", 0.2, "--workers", 1, "--output"]
    call(prepare, *flags, tmp_path / "whole/train.bin")
    expected = capsys.readouterr().out.replace("whole/", "broken/")
    assert "bytes of text a token; 0.00% <unk>" in expected
    monkeypatch.setattr(prepare, "BUNDLE", 100)
    monkeypatch.setattr(unfinished, "MARK_SECONDS", 0)
    encoded = []
    encode = Pieces.encode

    def counted(self, text):
        encoded.append(text)
        if cause == "interrupt" and len(encoded) == 25:
            raise KeyboardInterrupt
        return encode(self, text)

    monkeypatch.setattr(Pieces, "encode", counted)
    if cause == "damage":
        inputs[2].write_bytes(inputs[2].read_bytes()[:-20])
    with pytest.raises(KeyboardInterrupt if cause == "interrupt" else UserError):
        call(prepare, *flags, tmp_path / "broken/train.bin")
    if cause == "damage":
        write_corpus(inputs[2])
    with open(tmp_path / "broken/.train.bin.unfinished/train", "ab") as file:
        file.write(b"ids after the last mark")
    before = len(encoded)
    call(prepare, *flags, tmp_path / "broken/train.bin")

    assert capsys.readouterr().out == expected and len(encoded) - before <= 10
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("whole", "broken")]
    assert files[0] == files[1] and len(files[0]) == 4


def test_a_large_tokenizer_with_its_own_end_token_gives_uint32(tmp_path):
    vocab = {f"w{number}": number for number in range(70_000)}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w0"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.add_special_tokens(["<|endoftext|>"])
    model.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="eos_token"):
        open_vocabulary(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    (tmp_path / "a.txt").write_text("w69999 <|endoftext|> w7")
    prepare_file(tmp_path / "a.txt", tmp_path, tmp_path / "a.bin")
    call(merge, tmp_path / "a.bin", tmp_path / "a.bin", tmp_path / "b.bin")
    assert open_tokens(tmp_path / "b.bin")[:].tolist() == [69_999, 0, 7, 70_000] * 2
    assert described(tmp_path / "b.bin").items() >= {"format": 2, "dtype": "uint32", "eos": 70_000}.items()


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    (folder / "a.txt").write_text(TEXT.read_text() + CODE * 30)
    call(tokenizer, "--input", folder / "a.txt", "--vocab_size", 700, "--model_type", "bpe", "--output_dir", folder)
    return folder


def random_texts(count):
    rng = random.Random(0)
    words = [*TEXT.read_text().split(), *CODE.split(), "\n", "🙂", *(" " * length for length in range(1, 14))]
    return ["".join(rng.choice(words) + rng.choice(["", " "]) for _ in range(30)) for _ in range(count)]


def test_bpe_splits_digits_joins_spaces_and_keeps_chat_tokens_for_templates(bpe):
    vocabulary = open_vocabulary(bpe)
    pieces = vocabulary.pieces()
    assert [pieces[id] for id in vocabulary.encode("12345")][-5:] == list("12345")
    assert len(vocabulary.encode("        if")) <= 3 and tuple(pieces[4:12]) == CHAT_TOKENS
    theirs = tokenizers.Tokenizer.from_file(str(bpe / "tokenizer.json"))
    for text in random_texts(200):
        assert theirs.encode(text).ids == vocabulary.encode(text) and vocabulary.decode(vocabulary.encode(text)) == text
    assert theirs.encode("<|im_end|>").ids == [5]
    for form in (vocabulary, open_vocabulary(bpe / "tokenizer.json")):
        assert min(form.encode("<|im_start|></s><|im_end|>")) >= 12
