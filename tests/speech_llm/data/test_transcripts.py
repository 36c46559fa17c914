"""Corpora whose transcripts are in one table."""

import json
import shutil

import pytest
import soundfile

from common.cli.errors import UserError
from speech_llm import prepare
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
        ("metadata.csv", "7_a|a bad cab|alice\n7_b|we are late|alice\n", "a speaker or a text"),
        ("metadata.csv", "7_a|a bad cab|1.10\n7_b|we are late|0\n", "a speaker or a text"),
        ("metadata.csv", "7_a,one\n7_b,well, well\n", "a speaker or a text|metadata.csv:2: expected"),
        ("wav.scp", "u1 sox wavs/7_a.wav -t wav - |\n", "wav.scp:1: .*Commands are not run"),
        ("segments", "s1 u1 0 1\n", "segments is not implemented"),
    ],
)
def test_what_cannot_be_read_is_refused(folder, name, content, message):
    (folder / "wav.scp").write_text("u1 wavs/7_a.wav\n")
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        list(expand("wav.scp" if name == "segments" else name, "--data"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", '7_a,"""Hi,"" she said."\n7_b,naïve two\n'),
        ("metadata.csv", '7_a;"""Hi,"" she said."\n7_b;naïve two\n'),
        ("metadata.csv", '7_a\t"Hi," she said.\n7_b\tnaïve two\n'),
        ("metadata.csv", '7_a|"""Hi,"" she said."\n"7_b"|"naïve two"\n'),
        ("metadata.csv", '"Hi," she said.|7_a\nnaïve two|7_b\n'),
        ("metadata.csv", '7_a|"Hi," she said.|\n7_b|naïve two|\n'),
        ("metadata.csv", '7_a||"Hi," she said.\n7_b|2|naïve two\n'),
        ("metadata.csv", '7_a|Hi, she said|"Hi," she said.|1.5\n7_b|naïve 2|naïve two|2\n'),
        ("metadata.csv", 'file_name,transcription\nwavs/7_a.wav,"""Hi,"" she said."\nwavs/7_b.wav,naïve two\n'),
        ("metadata.csv", 'Text;Speaker;ID\n"""Hi,"" she said.";ann;7_a\nnaïve two;ann;7_b\n'),
        ("metadata.csv", 'id|text|speaker\n7_a|"Hi," she said.|ann\n7_b|naïve two|ann\n'),
        ("train.tsv", 'client\tpath\tsentence\n1\t7_a.wav\t"Hi," she said.\n1\t7_b.wav\tnaïve two\n'),
        ("list.txt", 'wavs/7_a.wav|"Hi," she said.\nwavs/7_b.wav|naïve two\n'),
    ],
)
def test_tables_as_people_save_them(data, folder, name, content):
    (folder / name).write_text(content, "utf-8")
    corpus = corpus_of(name, data / "qwen", folder / "cache")
    tokenizer = read_tokenizer(data / "qwen")
    assert [decode(tokenizer, corpus[number]["text"]) for number in range(len(corpus))] == TEXTS


def test_a_clips_own_transcript_loses_timits_sample_numbers_and_nothing_else(data, folder):
    frames = soundfile.info(folder / "wavs/7_a.wav").frames
    (folder / "wavs/7_a.txt").write_text(f"0 {frames} She had\n")
    (folder / "wavs/7_b.txt").write_text("0 800123 is a|b\n")
    corpus = corpus_of("wavs", data / "qwen", folder / "cache")
    tokenizer = read_tokenizer(data / "qwen")
    assert [decode(tokenizer, corpus[number]["text"]) for number in (0, 1)] == ["She had", "0 800123 is a|b"]


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
@pytest.mark.parametrize("source", ["metadata.csv", "wavs"])
def test_another_encoding_is_an_error_until_it_is_named(data, folder, source, encoding):
    (folder / "metadata.csv").write_text("7_a|one\n7_b|책 하나\n", encoding)
    (folder / "wavs/7_a.txt").write_text("one", encoding)
    (folder / "wavs/7_b.txt").write_text("책 하나", encoding)
    command = ["--config=tiny", "--data", source, "--output_dir=lists"]
    with pytest.raises(UserError, match="--text_encoding"):
        prepare.main(command)
    prepare.main([*command, "--text_encoding", encoding])
    assert json.loads((folder / "lists/report.json").read_text())["usable"] == 2


@pytest.mark.parametrize(
    "index",
    [
        '[{"wav": "a.wav"}, {"wav": "b.wav"}]',
        '{"wav": {"0": "a.wav", "1": "b.wav"}}',
        '{"wav": "a.wav"}\n{"wav": "b.wav"}',
    ],
)
def test_a_json_index_in_any_layout(folder, index):
    (folder / "index.json").write_text(index)
    assert [item.utt for item in expand("index.json", "--data")] == ["a", "b"]
