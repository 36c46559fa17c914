"""Held-out songs never train, and too many skipped files stop a run."""

import json
import shutil

import mido
import pytest

from common.cli.errors import UserError
from modelw import evaluate, trainer
from modelw.data.cache import SongCache, Tokenising, cached, find_files
from modelw.data.encoding_multitrack import Multitrack
from scripts.demos.modelw_data import write_songs
from tests.modelw.data.test_data import session
from tests.modelw.tiny import flags, midi_bytes
from tests.support import ROOT, losses


def words(*values):
    return [str(value) for value in values]


def cache_of(folder):
    return SongCache(cached(folder, Tokenising("midi", Multitrack(), 96, 0), folder.parent / "cache", 0))


def held_out_names(folder, train_share=0.75):
    mask = cache_of(folder).split_by_hash(train_share)
    return {name for name, held_out in zip(find_files(folder, [".mid"], ""), mask) if held_out}


def test_a_folder_that_grows_keeps_its_split(tmp_path):
    folder = write_songs(tmp_path / "songs", count=40, bars=2)
    before = held_out_names(folder)
    old = {path.name for path in folder.iterdir()}
    write_songs(folder, count=60, bars=2)
    assert 5 <= len(before) <= 15 and held_out_names(folder) & old == before


def test_a_song_that_is_saved_again_under_another_name_stays_on_its_side(songs, tmp_path):
    folder = shutil.copytree(songs, tmp_path / "songs")
    before = held_out_names(folder)
    for path in list(folder.iterdir()):
        midi = mido.MidiFile(path)
        midi.ticks_per_beat *= 2
        for track in reversed(midi.tracks):
            for message in track:
                message.time *= 2
        midi.save(folder / f"epic {path.name}")
    assert held_out_names(folder) == before | {f"epic {name}" for name in before}

    # Under the split of a stored run, copies are left out of training.
    cache = cache_of(folder)
    is_held_out = cache.split_by_place(0.75)
    said = []
    train, _ = cache.windows_of(is_held_out, said.append)
    trained = cache.digests[cache.firsts.searchsorted(train, "right") - 1]
    assert set(trained).isdisjoint(cache.digests[is_held_out]) and "also in the validation set" in said[0]


def test_evaluate_scores_no_trained_song_after_the_folder_has_changed(songs, trained, tmp_path, capfd):
    def report(folder):
        evaluate.main(words(trained, "--data_dir", folder, "--cache_dir", tmp_path / "cache"))
        return json.loads(capfd.readouterr().out)

    folder = shutil.copytree(songs, tmp_path / "songs")
    held_out = held_out_names(folder)
    before = report(folder)
    for path in sorted(folder.iterdir()):
        if path.name not in held_out:
            path.rename(path.with_name(f"0{path.name}"))
    assert report(folder) == before
    for name in held_out:
        (folder / name).unlink()
    with pytest.raises(UserError, match="none of these songs is held out"):
        report(folder)


def test_short_songs_stop_a_run_only_under_the_default_limit_and_macos_files_never(tmp_path):
    folder = write_songs(tmp_path / "songs", count=2, bars=6)
    command = words(*flags(folder, tmp_path / "run"), "--dry_run")
    for number in range(9):
        (folder / f"._{number}.mid").write_bytes(b"\0\5\26\7")
    with pytest.raises(SystemExit, match="0"):
        trainer.main(command)
    for number in range(3):
        (folder / f"{number}.mid").write_bytes(midi_bytes("00 903c40 60 803c00"))
    with pytest.raises(UserError, match="3 of 5 files.*A lower --min_seq_len"):
        trainer.main(command)
    with pytest.raises(SystemExit, match="0"):
        trainer.main([*command, "--min_seq_len=63"])


def test_a_session_that_does_not_decode_is_an_error(songs, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.json").write_text(json.dumps(session()))
    (tmp_path / "k.json").write_text(json.dumps({**session(), "title": "노래"}, ensure_ascii=False), "cp949")
    command = words(*flags(songs, tmp_path / "out/run"), "--session_dir", tmp_path, "--min_seq_len=0", "--dry_run")
    command += words("--cache_dir", tmp_path.with_name(f"{tmp_path.name}-cache"))
    with pytest.raises(UserError, match="k.json: line 1: this is not UTF-8 text.*--text_encoding"):
        trainer.main(command)
    with pytest.raises(SystemExit, match="0"):
        trainer.main([*command, "--text_encoding=cp949"])


def test_a_stored_run_goes_on_under_the_corrected_reading_of_ports(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/modelw/stored/stopped", tmp_path / "case")
    monkeypatch.chdir(folder)
    command = " ".join(json.loads((folder / "case.json").read_text())["command"]).split()[1:]
    notes = "00 903c40 60 803c00"
    (folder / "songs/sad_001.mid").write_bytes(midi_bytes(notes))
    with pytest.raises(UserError, match="another model or data set"):
        trainer.main(command)
    (folder / "songs/sad_001.mid").write_bytes(midi_bytes("00 ff210101 00 c03a" + notes, notes))
    for steps in (6, 8):
        trainer.main([*command, f"--max_steps={steps}"])
    assert len(losses(folder / "run")) == 8 and (folder / "run/train.log").read_text().count("corrected reading") == 1
