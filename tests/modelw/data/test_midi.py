"""Reading and writing MIDI files."""

import contextlib
import json
import os
import random

import mido
import pytest

from modelw.data import midi_read
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels
from modelw.data.midi_read import parse_midi, read_midi
from modelw.data.midi_write import write_midi
from modelw.data.song import DRUMS, Note, Song, Unusable
from modelw.infer.quality import Limits, score
from tests.modelw.tiny import midi_bytes
from tests.support import run, shared

TWO_NOTES = "00 903c40 60 803c00 00 903e50 60 803e00"
THOSE = [Note(0, 96, 60, 64, 0), Note(96, 192, 62, 80, 0)]
PLAIN = midi_bytes(TWO_NOTES)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PLAIN, id="plain"),
        pytest.param(b"RIFF\0\0\0\0RMIDdata\0\0\0\0" + PLAIN + b"LIST\0\0\0\0", id="riff"),
        pytest.param(PLAIN[:14] + b"XFIH\0\0\0\2ab" + PLAIN[14:], id="unknown chunk"),
        pytest.param(PLAIN[:21] + b"\x04" + PLAIN[22:], id="length too short"),
        pytest.param(PLAIN[:18] + b"\xff" + PLAIN[19:], id="length too long"),
        pytest.param(PLAIN[:11] + b"\x00" + PLAIN[12:], id="wrong track count"),
        pytest.param(midi_bytes("00 903c40 60 3c00 00 ff0100 00 3e50 60 3e00"), id="running status past a meta event"),
        pytest.param(midi_bytes("00 ff5103000000 00 ff580400021808" + TWO_NOTES), id="tempo 0 and metre 0/4"),
        pytest.param(midi_bytes("00 ff590212ff 00 b007c8 00 f0027ef7" + TWO_NOTES), id="bad key, big byte, sysex"),
        pytest.param(midi_bytes("00 ff01044d54726b" + TWO_NOTES), id="MTrk in a text"),
    ],
)
def test_what_players_accept_gives_the_same_song(data):
    song = parse_midi(data)
    assert (song.notes, song.tempos, song.metres) == (THOSE, [(0, 120)], [(0, (4, 4))])


def test_a_cut_track_keeps_its_whole_events_and_says_so():
    song = parse_midi(PLAIN[:-9])
    assert song.notes == THOSE[:1] and "track 1 is cut short" in song.warnings[0]


def test_a_note_struck_again_before_its_note_off_survives():
    assert [note[:2] for note in parse_midi(midi_bytes("00 903c40 60 903c40 00 803c00 60 803c00")).notes] == [
        (0, 96),
        (96, 192),
    ]


def test_a_program_comes_from_the_own_track_else_from_any():
    song = parse_midi(midi_bytes("00 c018", TWO_NOTES, "00 c021" + TWO_NOTES, "00 c905 00 992440"))
    assert [note.program for note in song.notes] == [24, 33, 33, 33, DRUMS]


def test_smpte_time_is_real_time():
    song = parse_midi(midi_bytes("00 ff51030f4240 8768 903c40 00 803c00", division=0xE728))
    assert song.bpm == 60 and song.clock()(song.notes[0].start) == pytest.approx(1.0)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(Unusable, match="40,000 quarter notes"):
        parse_midi(midi_bytes("ffffff7f 903c40"))
    with pytest.raises(Unusable, match="division is 0"):
        parse_midi(midi_bytes(TWO_NOTES, division=0))
    with pytest.raises(Unusable, match="20,000 bars"):
        Multitrack().bars(Song([Note(480 * 30000, 480 * 30001, 60, 64, 0)], metres=[(0, (1, 32))]))
    os.mkfifo(tmp_path / "pipe.mid")
    with pytest.raises(Unusable, match="not a regular file"):
        read_midi(tmp_path / "pipe.mid")
    with open(tmp_path / "big.mid", "wb") as file:
        file.truncate(midi_read.MAX_BYTES + 1)
    with pytest.raises(Unusable, match="16 MiB"):
        read_midi(tmp_path / "big.mid")
    monkeypatch.setattr(midi_read, "MAX_NOTES", 1)
    with pytest.raises(Unusable, match="limit of 1 notes"):
        parse_midi(PLAIN)


def test_damaged_bytes_give_a_song_or_a_reason():
    whole = midi_bytes("00 ff510307a120 00 ff580403021808 60 ff5103061a80", "00 c118" + TWO_NOTES * 3, "00 992440")
    rng, encodings, read = random.Random(0), (Multitrack(), Original()), 0
    for _ in range(1500):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice([0, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        with contextlib.suppress(Unusable):
            song = parse_midi(bytes(data))
            assert all(0 <= note.start <= note.end and 0 <= note.pitch < 128 for note in song.notes)
            for encoding in encodings:
                assert all(len(window) <= 32 for window in encoding.windows(song, Labels(), 32))
            if song.notes and read % 20 == 0:
                assert 0 <= score(song, {}, Limits())["composite_score"] <= 1
            read += 1
    assert read > 1000


def test_overlapping_and_touching_notes_all_sound(tmp_path):
    spans = [(0, 960), (480, 700), (700, 800), (700, 900)]
    write_midi(Song([Note(*span, 60, 64, 0) for span in spans]), tmp_path / "a.mid")
    assert [note[:2] for note in read_midi(tmp_path / "a.mid").notes] == [(0, 480), (480, 700), (700, 900), (700, 900)]


def test_more_programs_than_channels_play_right(tmp_path):
    notes = [Note(240 * (n // 20), 240 * (n // 20) + 200, 20 + n, 64, n % 40 - 1) for n in range(100)]
    write_midi(Song(notes), tmp_path / "a.mid")
    programs, heard = {9: DRUMS}, {}
    for message in mido.MidiFile(tmp_path / "a.mid"):  # all tracks merged, as a synthesiser gets them
        if message.type == "program_change":
            programs[message.channel] = message.program if message.channel != 9 else DRUMS
        elif message.type == "note_on":
            heard[message.note] = programs[message.channel]
    assert heard == {note.pitch: note.program for note in notes}


def test_the_awkward_files(tmp_path):
    folder = shared("data", "midi_awkward")
    result = run("modelw.prepare", "--data_dir", folder, "--cache_dir", tmp_path, "--roundtrip_dir", tmp_path / "back")
    for name, wanted in json.loads((folder / "expected.json").read_text()).items():
        if wanted["notes"] == "skip":
            assert f"skipped {name}: " in result.err and not (tmp_path / "back" / name).exists()
            continue
        for song in (read_midi(folder / name), read_midi(tmp_path / "back" / name)):
            programs = ["drums" if note.program == DRUMS else note.program for note in song.notes]
            onsets = [[note.start / song.division, note.pitch, program] for note, program in zip(song.notes, programs)]
            assert sorted(onsets, key=lambda onset: onset[:2]) == wanted["onsets"], name


@pytest.mark.parametrize(
    ("tracks", "programs"),
    [
        pytest.param(["00 c001", "00 ff210101 00 c03a" + TWO_NOTES, TWO_NOTES], [58, 1], id="numbered"),
        pytest.param(["00 c001", "00 c03a 00 ff210101" + TWO_NOTES, TWO_NOTES], [58, 1], id="port after program"),
        pytest.param(["00 ff090141 00 c001", "00 ff090142 00 c03a" + TWO_NOTES, "00 ff090141" + TWO_NOTES], [58, 1]),
        pytest.param(["00 c001", "00 ff210101" + TWO_NOTES], [1], id="a set-up track for the only port"),
        pytest.param(["00 b0007f 00 c000 00 ff210101" + TWO_NOTES, TWO_NOTES], [DRUMS, 0], id="bank before port"),
    ],
)
def test_each_port_has_its_own_programs(tracks, programs):
    assert [note.program for note in parse_midi(midi_bytes(*tracks)).notes[::2]] == programs
