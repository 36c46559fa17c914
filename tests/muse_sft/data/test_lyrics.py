"""Lyrics files, and the requests that they become."""

import json

import pytest

from common.cli.errors import UserError
from muse_sft.data.lyrics import Section, read_lyrics, read_timed
from muse_sft.data.music import section_requests
from muse_sft.data.phonemes import phonemes_of


def saved(path, text, encoding="utf-8"):
    path.write_text(text, encoding, newline="")
    return path


def test_lyrics_become_muses_requests(tmp_path):
    text = "[Verse 1][desc:Soft piano.]\nLet the music\n\n take  control \n[Chorus]\n[desc: Loud]\nsoul\n[Outro]\n"
    sections = read_lyrics(saved(tmp_path / "a.txt", text))
    assert read_lyrics(saved(tmp_path / "b.txt", text.replace("\n", "\r\n"), "utf-8-sig")) == sections
    assert section_requests("Pop, Piano.", sections, True, "a") == [
        "Please generate a song in the following style:Pop, Piano.\nNext, I will tell you the requirements and lyrics "
        "for the song fragment to be generated, section by section.\n[Intro][desc:]",
        "[Verse 1][desc:Soft piano.][lyrics:\nLet the music\ntake control]"
        "[phoneme:\nL EH T sp DH AH sp M Y UW Z IH K sp\nT EY K sp K AH N T R OW L sp]",
        "[Chorus][desc:Loud][lyrics:\nsoul][phoneme:\nS OW L sp]",
        "[Outro][desc:]",
    ]


def test_a_users_text_ends_no_field_and_is_no_token():
    [request] = section_requests("a]\n[SOA]", [Section("Intro", "<think>", ("b [EOA]<AUDIO_1>",))], False, "a")
    assert "style:a) (SOA).\n" in request and request.endswith("[desc:(think)][lyrics:\nb (EOA)(AUDIO_1)]")


@pytest.mark.parametrize(
    ("line", "phonemes"),
    [  # from Muse's published examples
        ("在城市的霓虹下，", "z ai sp ch eng sh iii sp d e sp n i h ong sp x ia sp"),
        ("迎接每一个新的夜晚，", "ing j ie sp m ei sp i g e sp x in sp d e sp ie uan sp"),
        ("就让音乐响起，", "j iou r ang sp in y ve sp x iang q i sp"),
        ("相信自己能飞得更高，", "x iang x in sp z ii j i sp n eng sp f ei d e sp g eng sp g ao sp"),
        ("与世界共舞，", "v sp sh iii j ie sp g ong u sp"),
        ("放下那些抱怨，", "f ang x ia sp n a x ie sp b ao van sp"),
        ("we’ve come alive", "W IY sp V IY sp K AH M sp AH L AY V sp"),
        ("let's survive", "L EH T sp EH S sp S ER V AY V sp"),
    ],
)
def test_phonemes_are_muses(line, phonemes):
    assert phonemes_of(line) == phonemes


def test_phonemes_of_unusual_words():
    assert phonemes_of("Café 2 neonheart") == "K AH F EY sp T UW sp N IY AA N HH AA R T sp"
    with pytest.raises(UserError, match="a.txt: phonemes are made only for English and Chinese"):
        section_requests("pop", [Section("Verse", lines=("봄",))], True, "a.txt")


def test_an_lrc_file(tmp_path):
    text = (
        "[ti:A song]\n[genre:Folk]\n[offset:+500]\n[Verse][desc:slow]\n[00:05.50]<00:05.50>one <00:06.00>two\n"
        "[00:10.5][01:00.500][Chorus]\n[00:11][01:01.00]la\n[00:20.50][Bridge]\n[desc:drums]\n"
    )
    assert read_timed(saved(tmp_path / "a.lrc", text)) == (
        "Folk",
        [
            Section("Intro"),
            Section("Verse", "slow", ("one two",), 5),
            Section("Chorus", "", ("la",), 10),
            Section("Bridge", "drums", (), 20),
            Section("Chorus", "", ("la",), 60),
        ],
    )
    unmarked = read_timed(saved(tmp_path / "b.lrc", "[00:01.00]a\n[00:02.00]b\n[00:03.00]\n[00:09.00]c\n"))
    assert unmarked.sections[1:] == [Section("Verse 1", "", ("a", "b"), 1), Section("Verse 2", "", ("c",), 9)]


def test_a_json_file(tmp_path):
    sections = [
        {"name": "Intro", "start": 0.5, "desc": "pads"},
        {"section": "Verse 1", "startS": 4, "endS": 9.5, "text": "[Verse 1]\na\nb"},
    ]
    song = read_timed(saved(tmp_path / "a.json", json.dumps({"style": ["Pop", "Sad"], "sections": sections})))
    assert song == ("Pop, Sad", [Section("Intro", "pads"), Section("Verse 1", "", ("a", "b"), 4, 9.5)])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\nwords\n[Verse]", "a.txt:2: this line is in no section"),
        ("a.txt", "", "has 0 sections"),
        ("a.txt", "[Verse]\n" * 201, "has 201 sections"),
        ("a.lrc", "[00:01.00]a\nb", "a.lrc:2: this line has no time"),
        ("a.lrc", "[00:01.00][Verse]\n[Outro]", "a.lrc:2: this mark has no time"),
        ("a.lrc", "[offset:soon]\n[00:01.00]a", "offset"),
        ("a.json", "[]", "expected an object"),
        ("a.json", '{"sections": [{"name": "A"}]}', "section 1 needs a name, and a start"),
        ("a.json", '{"sections": [{"name": "A", "start": NaN}]}', "a.json"),
        ("a.json", '{"sections": [{"name": "A", "start": 0, "lyrics": 3}]}', "lyrics must be a text"),
        ("a.json", '{"sections": [{"name": "A", "start": 2}, {"name": "B", "start": 1}]}', "section 2 starts at"),
    ],
)
def test_mistakes_are_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_lyrics(saved(tmp_path / name, text))
