"""A band, a length and a metre; continuing and adding to the user's own piece; and sound."""

import shutil
from collections import Counter

import mido
import numpy as np
import pytest
import soundfile

from common.cli.errors import UserError
from modelw import api, generate
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.labels import NAMES, Labels, programs_named
from modelw.data.midi_append import open_to_append, write_appended
from modelw.data.midi_read import read_midi
from modelw.data.midi_write import write_midi
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.decoding import Request
from modelw.infer.form import Form, read_band
from modelw.infer.rendering import render
from tests.modelw.infer.test_generation import composer
from tests.modelw.tiny import midi_bytes
from tests.support import reference

needs_sound = pytest.mark.skipif(not shutil.which("fluidsynth"), reason="needs fluidsynth and a default soundfont")
BAR = 3 * 96
# Four bars of 3/4. A named guitar with pan, a bend, a pedal over the second bar line and a fade-out; and a flute.
PIECE = midi_bytes(
    "00 ff580403021808",
    "00 ff030141 00 c319 00 b30a20 00 b3075a 00 933c40 30 e30050 30 833c00 8141 934040 10 b3407f 8240 834000"
    "10 b34000 8241 934340 60 834300 00 b30700",
    "00 c549 05 954840 60 854800 8400 954a40 60 854a00",
)


@pytest.fixture
def piece(tmp_path):
    (tmp_path / "piece.mid").write_bytes(PIECE)
    return tmp_path / "piece.mid"


def write(checkpoint, output, *flags):
    api.main([str(word) for word in (checkpoint, "--output", output, "--seed=1", *flags)])
    return output


def events(path):
    """Each message with its track and tick."""
    found = Counter()
    for number, track in enumerate(mido.MidiFile(path).tracks):
        tick = 0
        for message in track:
            tick += message.time
            if message.type != "end_of_track":
                found[number, tick, bytes(message.bytes())] += 1
    return found


def new_notes(output, piece):
    return sorted((Counter(read_midi(output).notes) - Counter(read_midi(piece).notes)).elements())


def test_instruments_by_name_number_and_family():
    assert len(set(NAMES)) == 128
    assert read_band("Violin, 42,drums,Acoustic Guitar (nylon),alto-sax") == ({40}, {42}, {DRUMS}, {24}, {65})
    assert read_band("bass,flute,gunshot") == (set(range(32, 40)), {73}, {127})
    for text, message in [("violine", "Did you mean violin"), ("128", "0 to 127"), ("", "no General MIDI")]:
        with pytest.raises(UserError, match=message):
            programs_named(text, "--band")


def test_a_song_has_the_band_bars_and_metre_of_its_flags(trained, tmp_path, capfd):
    song = read_midi(write(trained, tmp_path / "a.mid", "--band=violin,42,drums", "--bars=5", "--metre=6/8"))
    assert [bar.metre for bar in Multitrack().bars(song)] == [(6, 8)] * 5
    assert {note.program for note in song.notes} == {40, 42, DRUMS}
    assert "cello: the model never trained on this instrument" in capfd.readouterr().err
    write(trained, tmp_path / "b.mid", "--band=tuba,flute", "--bars=1", "--instruments=solo")
    err = capfd.readouterr().err
    assert "--band is led by brass: the model never trained" in err and "--band flute got no note" in err


def test_a_continuation_keeps_the_piece_and_its_band_and_undoes_a_fade(trained, piece, tmp_path):
    output = write(trained, tmp_path / "a.mid", "--continue_from", piece, "--bars=6")
    new = new_notes(output, piece)
    assert events(piece) <= events(output)
    assert {note.program for note in new} <= {25, 73} and new[0].start >= 4 * BAR
    assert len(Multitrack().bars(read_midi(output))) == 10
    guitar = next(track for track in mido.MidiFile(output).tracks[3:] if "guitar" in track.name)
    assert [message.value for message in guitar if message.is_cc(7)] == [90]
    free = write(trained, tmp_path / "b.mid", "--continue_from", piece, "--bars=6", "--band=any", "--instruments=free")
    assert {note.program for note in new_notes(free, piece)} - {25, 73}


def test_an_old_model_goes_on_with_the_pieces_own_sound(tmp_path):
    write_midi(Song([Note(0, 480, 60, 64, 27)]), tmp_path / "piece.mid")
    old = reference("modelw") / "checkpoint"
    output = write(old, tmp_path / "a.mid", "--continue_from", tmp_path / "piece.mid", "--max_length=40")
    assert {note.program for note in new_notes(output, tmp_path / "piece.mid")} == {27}
    with pytest.raises(UserError, match="need one of multitrack-v1"):
        write(old, tmp_path / "b.mid", "--band=violin")


def test_from_bar_keeps_what_is_before_it_and_lets_go_of_keys_and_pedal(trained, piece, tmp_path, capfd):
    output = write(trained, tmp_path / "a.mid", "--piece", piece, "--from_bar=3", "--bars=1", "--metre=2/4")
    assert "take the place of bars 3 to 4" in capfd.readouterr().err
    own = Counter({event: count for event, count in events(output).items() if event[0] in (1, 2)})
    before = Counter(event for event in events(piece) if event[0] in (1, 2) and event[1] < 2 * BAR)
    assert before <= own and {event[1:] for event in own - before} == {(576, b"\x83\x40\x40"), (576, b"\xb3\x40\x00")}
    assert [bar.metre for bar in Multitrack().bars(read_midi(output))] == [(3, 4), (3, 4), (2, 4)]


@pytest.mark.parametrize(("name", "programs"), [("bass", range(32, 40)), ("drums", [DRUMS]), ("25", [25])])
def test_an_added_track_leaves_the_piece_as_it_is(trained, piece, tmp_path, name, programs):
    output = write(trained, tmp_path / "a.mid", "--piece", piece, "--add_track", name, "--from_bar=2")
    added = events(output) - events(piece)
    new = new_notes(output, piece)
    assert events(piece) <= events(output) and {event[0] for event in added} == {3}
    assert not Counter(read_midi(piece).notes) - Counter(read_midi(output).notes)
    [program] = {note.program for note in new}
    assert program in programs and new[0].start >= BAR and new[-1].start < 4 * BAR
    assert {message.channel for message in mido.MidiFile(output).tracks[3] if not message.is_meta}.isdisjoint({3, 5})


def test_an_added_part_depends_on_the_pieces_notes_and_the_seed():
    sampler = composer(Multitrack(), window=48)

    def part(shift, seed):
        song = Song([Note(480 * beat, 480 * beat + 480, 50 + shift + beat, 64, 48) for beat in range(24)])
        [piece] = sampler.compose(
            [
                Request(
                    Labels(120, "ensemble"),
                    seed,
                    song,
                    Form((frozenset({33}),), all_play=True, bars=6, from_bar=1, adds=True),
                )
            ]
        )
        return sampler.encoding.decode(piece.ids).notes

    assert part(5, 0) != part(0, 0) == part(0, 0) != part(0, 1)
    bars = {note.start // 1920 for note in part(0, 0)}
    assert bars == set(range(6))


def test_several_added_parts_each_get_a_track_and_a_channel(trained, piece, tmp_path):
    output = write(trained, tmp_path / "a.mid", "--piece", piece, "--add_track=33,drums,violin", "--density=2")
    assert events(piece) <= events(output)
    assert Counter(note.program for note in new_notes(output, piece)) == {33: 8, 40: 8, DRUMS: 8}
    tracks = mido.MidiFile(output).tracks[3:]
    assert [{message.channel for message in track if not message.is_meta} for track in tracks] == [{9}, {0}, {1}]


def test_mistakes_are_named_before_anything_is_written(trained, piece, tmp_path, monkeypatch):
    write_midi(Song([Note(0, 480, 60, 64, program) for program in range(15)]), tmp_path / "full.mid")
    for flags, message in [
        (["--metre=3/5"], "such as 3/4"),
        (["--add_track=bass"], "need a MIDI file"),
        (["--band=violin", "--instrument=piano"], "--band has only strings"),
        (["--bars=2", "--max_length=99"], "set the length"),
        (["--piece", piece, "--from_bar=6"], "must be 2 to 5"),
        (["--piece", piece, "--add_track=bass", "--bars=5"], "has 4 bars"),
        (["--piece", tmp_path / "full.mid", "--add_track=bass"], "all 15 melodic channels"),
        (["--soundfont", piece], "no effect without --wav"),
    ]:
        with pytest.raises(UserError, match=message):
            write(trained, tmp_path / "out/a.mid", *flags)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="^sound needs the program fluidsynth: `apt install fluidsynth`[^\n]*$"):
        write(trained, tmp_path / "out/a.wav")
    assert not (tmp_path / "out").exists()


@needs_sound
def test_a_lone_a4_peaks_at_440_hz(tmp_path):
    write_midi(Song([Note(0, 1920, 69, 100, 0)]), tmp_path / "-a.mid")
    render(tmp_path / "-a.mid", tmp_path / "a.wav")
    samples, rate = soundfile.read(tmp_path / "a.wav")
    spectrum = np.abs(np.fft.rfft(samples.mean(1)))
    assert spectrum.argmax() * rate / len(samples) == pytest.approx(440, abs=2)  # a semitone is 26 Hz
    assert 2 <= len(samples) / rate <= 7 and np.abs(samples).max() == pytest.approx(0.89, abs=1e-3)


@needs_sound
def test_each_output_holds_what_its_suffix_says(trained, piece, tmp_path):
    assert soundfile.info(write(trained, tmp_path / "a.WAV", "--bars=1")).format == "WAV"
    assert soundfile.info(write(trained, tmp_path / "a.flac", "--bars=1")).format == "FLAC"
    assert read_midi(write(trained, tmp_path / "b.mid", "--bars=1", "--wav")).notes
    assert (tmp_path / "b.wav").read_bytes() == (tmp_path / "a.WAV").read_bytes()
    loose = ["--min_notes=1", "--min_pitches=1", "--num_samples=1", "--seed=0", "--wav"]
    generate.main([str(trained), f"--output_dir={tmp_path}", f"--piece={piece}", "--add_track=bass", *loose])
    assert soundfile.info(tmp_path / "wav/gen_00000000.wav").duration > 5


@needs_sound
@pytest.mark.parametrize(("content", "message"), [(b"junk", "not a SoundFont"), (b"RIFF\4\0\0\0sfbk", "not written")])
def test_a_bad_soundfont_is_not_passed_over(trained, tmp_path, content, message):
    (tmp_path / "a.sf2").write_bytes(content)
    with pytest.raises(UserError, match=message):
        write(trained, tmp_path / "a.wav", "--bars=1", "--soundfont", tmp_path / "a.sf2")
    assert not (tmp_path / "a.wav").exists()


def continued(tmp_path, *tracks):
    """A piece that strikes a violin's C in bar 1, and one new C. Returns the messages before that, and its tick."""
    (tmp_path / "piece.mid").write_bytes(midi_bytes(*tracks))
    piece = read_midi(tmp_path / "piece.mid")
    whole = Song([Note(0, 480, 60, 64, 40), Note(1920, 2400, 60, 64, 40)])
    write_appended(open_to_append(tmp_path / "piece.mid"), piece, whole, Multitrack(), tmp_path / "a.mid")
    messages = list(mido.merge_tracks(mido.MidiFile(tmp_path / "a.mid").tracks))
    strike = max(index for index, message in enumerate(messages) if message.type == "note_on")
    assert [message.type for message in messages[strike + 1 :]] == ["note_off", "end_of_track"]
    return messages[:strike], sum(message.time for message in messages[: strike + 1])


@pytest.mark.parametrize(
    ("fade", "restored"),
    [
        pytest.param("b00700", b"\xb0\x07\x64", id="volume"),
        pytest.param("b00b00", b"\xb0\x0b\x7f", id="expression"),
        pytest.param("f0077f7f04010000f7", b"\xf0\x7f\x7f\x04\x01\x00\x7f\xf7", id="master volume"),
        pytest.param("e00000", b"\xb0\x79\x00", id="bend"),
        pytest.param("ff51031e8480", b"\xff\x51\x03\x07\xa1\x20", id="tempo"),
    ],
)
def test_what_a_piece_does_after_its_last_onset_does_not_act_on_the_new_bars(tmp_path, fade, restored):
    messages, tick = continued(tmp_path, f"00 c028 00 903c40 60 803c00 8400 {fade}")
    data = [bytes(message.bytes()) for message in messages]
    assert tick == 2 * 384 and data.index(restored) >= 3


@pytest.mark.parametrize(("length", "tick"), [("8300", 384), ("830a", 394), ("8400", 768)])
def test_a_held_last_note_does_not_end_a_new_one(tmp_path, length, tick):
    assert continued(tmp_path, f"00 c028 00 903c40 {length} 803c00")[1] == tick


def test_a_second_song_gets_the_next_free_name_and_no_picture_is_replaced(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        api.main([str(trained), "--bars=1"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["output-2.mid", "output.mid"]
    (tmp_path / "mine.png").write_bytes(b"\x89PNG")
    with pytest.raises(UserError, match="mine.png exists"):
        write(trained, tmp_path / "mine.mid", "--bars=1", "--piano_roll")
