"""Songs to ids and back, windows, labels and augmentation."""

import random
import subprocess
import sys
from json import loads

import mido
import numpy as np
import pytest

from modelw.data.encoding import BOS, EOS, UNPITCHED
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels, key_of, label, mood_of, style_of
from modelw.data.midi_read import read_midi
from modelw.data.midi_write import write_midi
from modelw.data.sampler import augmented, transposed
from modelw.data.song import DRUMS, Note, Song
from modelw.settings import Augmentation
from tests.support import run, shared

MULTITRACK = Multitrack()
both = pytest.mark.parametrize("encoding", [MULTITRACK, Original()], ids=lambda encoding: encoding.name)


def random_song(seed, metres=None):
    """On the multitrack grid, with triplets, drums, and changes of tempo and metre."""
    rng, notes = random.Random(seed), []
    for _ in range(150):
        start, program = rng.choice([60, 80, 160]) * rng.randrange(120), rng.choice([DRUMS, 0, 25, 33, 127])
        notes.append(
            Note(start, start + 20 * rng.randint(1, 48), rng.randrange(128), 4 * rng.randrange(32) + 2, program)
        )
    metres = metres or [(0, (3, 4)), (2880, (7, 8)), (4560, (4, 4)), (6480, (6, 8))]
    return Song(notes, [(0, 97), (1000, 141), (2880, 60)], metres)


@pytest.mark.parametrize("seed", range(3))
def test_multitrack_keeps_everything_on_its_grid(seed, tmp_path):
    song = random_song(seed)
    back = MULTITRACK.decode(MULTITRACK.encode(song, Labels()))
    assert (sorted(back.notes), back.tempos, back.metres) == (sorted(song.notes), song.tempos, song.metres)
    write_midi(back, tmp_path / "a.mid")
    again = read_midi(tmp_path / "a.mid")
    assert sorted((note.start, *note[2:]) for note in again.notes) == sorted((n.start, *n[2:]) for n in song.notes)
    assert again.metres == song.metres and [(tick, round(bpm)) for tick, bpm in again.tempos] == song.tempos


def test_odd_metres_move_no_note():
    rng = random.Random(0)
    for _ in range(60):
        ticks = [0, *sorted(rng.sample(range(1, 9000), 3))]
        song = random_song(0, [(tick, (rng.choice([1, 5, 13, 35, 255]), 2 ** rng.randrange(7))) for tick in ticks])
        assert sorted(MULTITRACK.decode(MULTITRACK.encode(song, Labels())).notes) == sorted(song.notes)


def test_a_bar_cut_short_by_a_change_gets_its_own_metre():
    bars = MULTITRACK.bars(Song([Note(4000, 4100, 60, 64, 0)], metres=[(0, (4, 4)), (2400, (3, 4))]))
    assert [bar.metre for bar in bars] == [(4, 4), (1, 4), (3, 4), (3, 4)]


def test_times_round_to_the_nearest_slot():
    song = Song([Note(479, 955, 60, 64, 0), Note(1919, 2000, 62, 64, 0)])
    assert [note[:2] for note in MULTITRACK.decode(MULTITRACK.encode(song, Labels())).notes] == [
        (480, 960),
        (1920, 2000),
    ]


@both
@pytest.mark.parametrize("limit", [32, 70, 300, 5000])
def test_windows_hold_the_whole_song(encoding, limit):
    song, labels = random_song(1), Labels(None, None, "sad", "pop", "a_minor", "lead", "verse")
    windows = [[number & ~UNPITCHED for number in window] for window in encoding.windows(song, labels, limit)]
    assert max(map(len, windows)) <= limit and (len(windows) > 1) == (limit < 5000)
    assert [EOS in window for window in windows] == [False] * (len(windows) - 1) + [True]
    assert all(window[0] == BOS and window[9] == encoding.bar for window in windows)

    def sounds(ids):
        return [(note.pitch, note.velocity, note.end - note.start, note.program) for note in encoding.decode(ids).notes]

    assert sum(map(sounds, windows), []) == sounds(encoding.encode(song, labels))


def test_a_window_starts_with_the_tempo_and_metre_in_force():
    notes = [Note(240 * n, 240 * n + 100, 60, 64, 25) for n in range(60)]
    song = Song(notes, [(0, 100), (2000, 150)], [(0, (3, 4))])
    last = MULTITRACK.decode(MULTITRACK.windows(song, Labels(), 64)[-1])
    assert (last.tempos, last.metres) == ([(0, 150)], [(0, (3, 4))])
    ids = MULTITRACK.encode(song, Labels())[:-1]
    recent = MULTITRACK.recent(ids, 64)
    kept = MULTITRACK.decode(recent)
    assert len(recent) <= 64 and recent[-40:] == ids[-40:]
    assert (kept.tempos, kept.metres, kept.notes[0].start) == ([(0, 150)], [(0, (3, 4))], 0)


@both
def test_any_ids_decode_to_a_valid_file(encoding, tmp_path):
    rng, total = random.Random(0), 0
    blocks = [*encoding.blocks.values(), range(-3, 6), range(len(encoding), len(encoding) + 3)]
    for case in range(150):
        ids = [rng.choice(rng.choice(blocks) if case % 2 else range(len(encoding))) for _ in range(rng.randrange(200))]
        write_midi(song := encoding.decode(ids), tmp_path / "a.mid")
        midi = mido.MidiFile(tmp_path / "a.mid")
        kinds = [message.type for track in midi.tracks for message in track if message.time >= 0]
        assert kinds.count("note_on") == kinds.count("note_off") == len(song.notes)
        total += len(song.notes)
    assert total > 1000


def test_the_original_encoding_honours_its_instrument_and_defaults():
    encoding = Original()
    tokens = ["INST_DRUMS", "SEP", "BAR", "POS_32", "PITCH_36", "BAR", "VEL_3", "PITCH_38", "DUR_1", "EOS", "PITCH_40"]
    notes = encoding.decode([encoding.vocabulary[f"<{token}>"] for token in tokens]).notes
    assert notes == [Note(480, 960, 36, 80, DRUMS), Note(1920, 2010, 38, 80, DRUMS)]


def test_a_switch_removes_its_block():
    encoding = Original(["use_mood_condition"])
    assert (len(encoding), encoding.vocabulary["<STYLE_TRAP>"]) == (418, 55)
    assert encoding.header(Labels(120, "piano", "sad")) == [1, 18, 38, 3]


@both
def test_transposing_moves_notes_and_key_but_not_drums(encoding):
    top = encoding.pitches[-1]
    song = Song([Note(0, 90, 36, 64, DRUMS), Note(480, 570, 36, 64, 0), Note(960, 990, top - 4, 64, 0)])
    [window] = encoding.windows(song, Labels(key="a_minor"), 64)
    for asked, made, key in [(-3, -3, "F#_MINOR"), (6, 4, "C#_MINOR")]:
        ids = (transposed(np.array(window), encoding, asked) & ~UNPITCHED).tolist()
        assert [note.pitch for note in encoding.decode(ids).notes] == [36, 36 + made, top - 4 + made]
        assert ("KEY", key) in encoding.known(ids)


def test_augmentation_scales_all_tempos_and_hides_labels():
    [window] = MULTITRACK.windows(random_song(0), Labels(mood="sad"), 5000)
    how, seen = Augmentation(False, tempo_range=(2, 2), label_dropout=0.5), set()
    for seed in range(30):
        ids = augmented(np.array(window), MULTITRACK, how, random.Random(seed)).tolist()
        seen.add((tuple(bpm for _, bpm in MULTITRACK.decode(ids).tempos), MULTITRACK.ids["MOOD", "SAD"] in ids))
    assert seen == {(tempos, mood) for tempos in [(97, 141, 60), (194, 282, 120)] for mood in (True, False)}


def test_labels():
    assert [label("key", text) for text in ("A minor", "Bb", "F#m", "c_major", "H")] == [
        *("a_minor", "a#_major", "f#_minor", "c_major", None)
    ]
    assert (label("style", "Hip-Hop"), label("style", "R&B"), label("section", "verse_A")) == ("hiphop", "rnb", "verse")
    assert (mood_of("sad/Epic_Battle.mid"), mood_of("x.mid")) == ("epic", None)
    assert [style_of(name) for name in ("Lo-Fi/a.mid", "pop/my_trap.mid", "popcorn.mid")] == ["lofi", "trap", None]
    assert key_of([Note(0, 1, pitch, 64, 0) for pitch in (57, 57, 57, 59, 60, 60, 62, 64, 64, 65)]) == "a_minor"


def test_real_songs_come_back_in_fewer_tokens_than_remi(tmp_path):
    songs, scorer = shared("data", "midi"), shared("tools", "midi_f1.py")
    places = ["--data_dir", songs, "--cache_dir", tmp_path, "--roundtrip_dir", tmp_path / "back"]
    assert loads(run("modelw.prepare", *places).out)["midi"]["tokens_per_note"] <= 4.32
    scores = subprocess.run([sys.executable, scorer, songs, tmp_path / "back", "--json"], capture_output=True)
    assert loads(scores.stdout)["f1"] >= 0.99
