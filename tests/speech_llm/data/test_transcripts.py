"""Corpora whose transcripts are in one table."""

import shutil

import pytest

from common.cli.errors import UserError
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import decode, read_tokenizer
from tests.speech_llm.helpers import corpus_of

TEXTS = ['"Hi," she said.', "naïve two"]
LAYOUTS = {
    "LJSpeech": ("metadata.csv", {"metadata.csv": '7_a|"Hi," she said.|\n\n7_b|naïve 2|naïve two\n'}, "lj"),
    "LibriTTS": ("7.trans.tsv", {"7.trans.tsv": '7_a\tx\t"Hi," she said.\n7_b\tnaïve 2\tnaïve two\n'}, "7"),
    "LibriSpeech": ("7.trans.txt", {"7.trans.txt": '7_a "Hi," she said.\n7_b naïve two'}, "7"),
    "Kaldi": (
        "wav.scp",
        {
            "wav.scp": "u1 wavs/7_a.wav\nu2\twavs/7_b.wav\n",
            "text": 'u2 naïve two\nu1  "Hi," she said.\n',
            "utt2spk": "u1 ann\nu2 ann\n",
        },
        "ann",
    ),
}


@pytest.fixture
def folder(data, tmp_path, monkeypatch):
    (tmp_path / "lj/wavs").mkdir(parents=True)
    for name in ("7_a", "7_b"):
        for suffix in (".wav", "_fsq.pt"):
            shutil.copy(data / f"corpus/low_00000{suffix}", tmp_path / f"lj/wavs/{name}{suffix}")
    monkeypatch.chdir(tmp_path / "lj")
    return tmp_path / "lj"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_layout_gives_its_texts_and_speakers(data, folder, layout, encoding, newline):
    source, contents, speaker = LAYOUTS[layout]
    for name, content in contents.items():
        (folder / name).write_text(content, encoding, newline=newline)
    corpus = corpus_of(source, data / "qwen", folder / "cache")
    tokenizer = read_tokenizer(data / "qwen")
    assert [decode(tokenizer, corpus[number]["text"]) for number in range(len(corpus))] == TEXTS
    assert corpus.table["spk"].to_pylist() == [speaker] * 2


def test_an_edited_table_is_read_again_and_what_it_lacks_is_counted(data, folder):
    (folder / "metadata.csv").write_text("7_a|one\n7_b|two\n")
    before = corpus_of("metadata.csv", data / "qwen", folder / "cache")
    (folder / "metadata.csv").write_text("7_a|three\n7_b|\n7_c|four\n")
    after = corpus_of("metadata.csv", data / "qwen", folder / "cache")
    assert (len(before[0]["text"]), len(after[0]["text"])) == (3, 5)
    assert set(after.skipped) == {"no transcript", "unreadable audio"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "7_a|one\n7_b\n", "metadata.csv:2: expected an id"),
        ("metadata.csv", "7_a|one\n7_a|two\n", "metadata.csv:2: the id 7_a appears twice"),
        ("metadata.csv", "wavs/7_a.wav|one|ann\n", "a speaker or a text"),
        ("wav.scp", "u1 sox wavs/7_a.wav -t wav - |\n", "wav.scp:1: .*Commands are not run"),
        ("segments", "s1 u1 0 1\n", "segments is not implemented"),
    ],
)
def test_what_cannot_be_read_is_refused(folder, name, content, message):
    (folder / "wav.scp").write_text("u1 wavs/7_a.wav\n")
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        list(expand("wav.scp" if name == "segments" else name, "--data"))
