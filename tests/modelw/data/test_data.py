"""Sessions, the cache, the split and the blend."""

import json
import random
import shutil
from fractions import Fraction

import pytest

from modelw.data.cache import SongCache, Tokenising, cached, find_files
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import Labels
from modelw.data.sampler import Source, WindowSampler
from modelw.data.session import read_session
from modelw.data.song import Unusable
from modelw.settings import Augmentation
from tests.support import run

ENCODING = Multitrack()
TOKENISING = Tokenising("midi", ENCODING, 96, 64)


def session():
    note = {"pitch": 40, "start_beat": 1.5, "duration_beat": 0.5, "velocity": 90}
    sections = [{"name": "intro", "bar_start": 1, "bar_end": 2}, {"name": "verse_A", "bar_start": 3, "bar_end": 6}]
    return {
        "metadata": {"style": "polka"},
        "project": {"key": "Eb minor", "tempo_map": [{"bpm": 140}]},
        "semantic_song_labels": {"mood": [["calm", 0.1], ["dark", 0.6], ["sad", 0.6]]},
        "arrangement": {"sections": sections},
        "libraries": {"clip_library": {"low": {"length_bars": 2, "notes": [note]}}},
        "tracks": [{"role": "bass", "timeline": [{"ref": "low", "start_bar": 2, "loop_count": 4}, {"ref": "gone"}]}],
    }


def read(tmp_path, value, encoding=ENCODING):
    (tmp_path / "s.json").write_text(json.dumps(value))
    return read_session(tmp_path / "s.json", encoding)


@pytest.mark.parametrize(("encoding", "length"), [(ENCODING, 240), (Original(), 270)], ids=["multitrack", "original"])
def test_clips_are_looped_and_placed_in_inclusive_sections(tmp_path, encoding, length):
    (intro, verse), warnings = read(tmp_path, session(), encoding)
    assert verse[1] == Labels(140, "bass", "dark", None, "d#_minor", "bass", "verse")
    for sample, starts in [(intro, [2640]), (verse, [2640, 6480])]:
        notes = encoding.decode(encoding.encode(*sample)).notes
        assert notes == [(start, start + length, 40, 90, 32) for start in starts]
    assert all(
        any(words in warning for warning in warnings) for words in ("'polka'", "'gone'", "outside every section")
    )


def test_without_sections_a_track_is_one_sample(tmp_path):
    [(song, labels)], _ = read(tmp_path, {**session(), "arrangement": None})
    assert len(song.notes) == 4 and labels.section is None


def test_a_bad_value_is_named(tmp_path):
    value = session()
    value["libraries"]["clip_library"]["low"]["notes"][0]["pitch"] = "C4"
    with pytest.raises(Unusable, match=r"clip_library.low.notes\[0\].pitch is 'C4'"):
        read(tmp_path, value)


def test_any_wrong_value_gives_samples_or_a_reason(tmp_path):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    outcomes = set()
    for at in range(len(list(places(session())))):
        for wrong in (None, "x", -1, 1e30, float("nan"), [], [[]], {"a": 1}, True):
            holder, key = list(places(value := session()))[at]
            holder[key] = wrong
            (tmp_path / "s.json").write_text(json.dumps(value))
            result = Tokenising("session", ENCODING, 96, 0).tokenise(tmp_path, "s.json")
            assert result.windows or result.warnings[0].startswith("skipped s.json: ")
            outcomes.add(bool(result.windows))
    assert outcomes == {True, False}


def test_the_cache_is_reused_until_files_or_recipe_change(songs, tmp_path):
    data = shutil.copytree(songs, tmp_path / "data")
    first = cached(data, TOKENISING, tmp_path, 0)
    ids, made = (first / "ids.bin").read_bytes(), (first / "ids.bin").stat().st_ino
    assert cached(data, TOKENISING, tmp_path, 0) == first and (first / "ids.bin").stat().st_ino == made
    (first / "ids.bin").write_bytes(ids[:10])
    assert (cached(data, TOKENISING, tmp_path, 0) / "ids.bin").read_bytes() == ids
    assert cached(data, Tokenising("midi", Original(), 96, 64), tmp_path, 0) != first
    (data / "happy_000.mid").write_text("<html>")
    changed, said = SongCache(cached(data, TOKENISING, tmp_path, 0)), []
    changed.tell_warnings(said.append)
    assert said == ["skipped happy_000.mid: not a MIDI file (no MThd header)"] and changed.index["skipped"] == 1


def test_workers_do_not_change_the_tokens(songs, tmp_path):
    report = json.loads(
        run("modelw.prepare", "--data_dir", songs, "--cache_dir", tmp_path / "a", "--max_seq_len=96").out
    )
    parallel, serial = tmp_path / report["midi"]["cache"], cached(songs, TOKENISING, tmp_path / "b", 0)
    assert SongCache(parallel).index == SongCache(serial).index


def test_files_are_found_once_at_any_depth(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/x.MIDI", "a b.mid", "c.txt"):
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_files(tmp_path, (".mid", ".midi"), "--data_dir") == ["a/x.MIDI", "a b.mid"]


def test_round_trips_never_replace_the_data(songs, tmp_path):
    result = run("modelw.prepare", "--data_dir", songs, "--cache_dir", tmp_path, "--roundtrip_dir", songs, status=2)
    assert "would write into --data_dir" in result.err


def test_the_split_of_a_stored_run_is_the_originals(songs, tmp_path):
    corpus, order = SongCache(cached(songs, TOKENISING, tmp_path, 0)), list(range(12))
    random.Random(42).shuffle(order)
    for windows, files in zip(corpus.windows_of(corpus.split_by_place(0.8), print), (order[:9], order[9:])):
        assert windows.tolist() == [n for file in sorted(files) for n in range(*corpus.firsts[file : file + 2])]


def test_the_blend_has_its_ratio_and_an_epoch_has_each_window_once(songs, tmp_path):
    corpus = SongCache(cached(songs, TOKENISING, tmp_path, 0))
    source, plain = (
        Source("midi", corpus, *corpus.windows_of(corpus.split_by_hash(0.5), print)),
        Augmentation(False, tempo_augment=False, label_dropout=0),
    )
    sampler = WindowSampler([source, source], Fraction(3, 10), ENCODING, plain, 1, 5, 20, 96)
    picks = [pick for part in sampler.indices(0).micro_batches for pick in part]
    assert sorted(picks) == [(0, n) for n in range(70)] + [(1, n) for n in range(30)]
    count, wanted = len(source.train), sorted(corpus.window(number)[:-1].tolist() for number in source.train)
    epochs = [[sampler.load([(0, epoch * count + n)]).inputs["ids"].tolist() for n in range(count)] for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == wanted and epochs[0] != epochs[1]
