"""Legato repeats, the sustain pedal, drum parts and mood words. A quarter note is 96 (0x60) ticks."""

import pytest

from modelw.data.cache import SongCache, Tokenising, cached
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import mood_of
from modelw.data.midi_read import parse_midi
from modelw.data.song import DRUMS, Song
from tests.modelw.tiny import midi_bytes

LEGATO = "00 903c40 60 903c40 02 803c00 5e 903c40 02 803c00 60 803c00"
PEDALLED = "00 b0407f 00 903c40 10 803c00 70 b04000"
GS_RESET = "00 f00a4110421240007f0041f7"


def spans(*tracks, as_played=True):
    return sorted(note[:2] for note in parse_midi(midi_bytes(*tracks), as_played).notes)


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        pytest.param([LEGATO], [(0, 98), (96, 194), (192, 290)], id="legato"),
        pytest.param(["00 903c40 60 903c40 02 803c00 5e 903c40 02 803c00 60 b00700"], [(0, 98), (96, 194), (192, 290)]),
        pytest.param(["00 903c40 60 903c40 30 803c00 30 903c40 30 803c00"], [(0, 144), (96, 144), (192, 240)]),
        pytest.param(["00 903c40 00 903c40 05 803c00 ff00 b00700"], [(0, 5), (0, 5)], id="doubled, one note-off"),
        pytest.param(["00 903c40 60 903c40 ff00 b00700"], [(0, 96), (96, 480)], id="never released"),
        pytest.param([PEDALLED], [(0, 128)], id="pedal"),
        pytest.param(["00 903c40 10 803c00", "00 b0407f 60 b04000"], [(0, 96)], id="pedal in another track"),
        pytest.param(["00 903c40 10 803c00", "00 ff210101 00 b0407f 60 b04000"], [(0, 16)], id="on another port"),
        pytest.param(["00 b1407f 00 903c40 10 803c00 70 b14000"], [(0, 16)], id="on another channel"),
        pytest.param(["00 b0407f 00 903c40 10 803c00 10 903c40 10 803c00 10 b07900"], [(0, 32), (32, 64)]),
        pytest.param(["00 b0407f 00 903c40 10 803c00 00 b04000 00 b0407f 60 b04000"], [(0, 16)], id="pedal changed"),
        pytest.param(["00 b9407f 00 992440 10 892400 70 b94000"], [(0, 16)], id="drums have no pedal"),
    ],
)
def test_notes_last_as_long_as_they_are_played(tracks, expected):
    assert spans(*tracks) == expected


def test_the_plain_reading_is_pretty_midis():
    assert spans(LEGATO, as_played=False) == [(0, 98), (96, 98), (192, 194)]
    assert spans(PEDALLED, as_played=False) == [(0, 16)]


@pytest.mark.parametrize(
    ("setup", "channel", "program"),
    [
        pytest.param("00 b2007f 00 c200", 2, DRUMS, id="XG bank"),
        pytest.param("00 f00843104c08020702f7", 2, DRUMS, id="XG part mode"),
        pytest.param("00 b20078 00 c200", 2, DRUMS, id="GM2 bank"),
        pytest.param("00 f00a41104212401a15020ff7", 10, DRUMS, id="GS part 11"),
        pytest.param("00 f00a411042124013150216f7", 2, DRUMS, id="GS part 3"),
        pytest.param("00 f00a41104212401015001bf7 00 c905", 9, 5, id="GS melody on channel 10"),
        pytest.param(GS_RESET + "00 b2007f 00 c205", 2, 5, id="GS bank 127"),
        pytest.param("00 b2007f 00 c200 01 b20000 00 c205", 2, 5, id="back to a melody"),
        pytest.param("00 b90000 00 c905", 9, DRUMS, id="bank 0 on channel 10"),
    ],
)
def test_drum_parts(setup, channel, program):
    data = midi_bytes(setup, f"10 9{channel:x}2440 10 8{channel:x}2400")
    assert parse_midi(data).notes[0].program == program
    assert (parse_midi(data, as_played=False).notes[0].program == DRUMS) == (channel == 9)


def test_a_mood_is_a_whole_word_except_in_the_original():
    names = ["funeral_march.mid", "unhappy.mid", "Edward.mid", "MySadSong2.mid", "DARKNESS 3.mid"]
    assert [mood_of(name) for name in names] == [None, None, None, "sad", "dark"]
    for encoding in (Original(), Multitrack(as_played=False)):
        assert encoding.labels(Song([]), "Edward.mid").mood == "epic"


def test_each_reading_has_its_own_cache(tmp_path):
    (tmp_path / "a.mid").write_bytes(midi_bytes(PEDALLED))
    lengths = []
    for encoding in (Multitrack(as_played=False), Multitrack()):
        corpus = SongCache(cached(tmp_path, Tokenising("midi", encoding, 64, 0), tmp_path / "cache", 0))
        lengths += [note.end for note in encoding.decode(corpus.window(0).tolist()).notes]
    assert lengths == [80, 640]
