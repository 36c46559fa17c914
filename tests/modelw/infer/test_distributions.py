"""Generated songs against the training set."""

import json

from modelw import evaluate
from modelw.data.midi_write import write_midi
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.distributions import Distributions, compare

EVEN = Song([Note(480 * beat, 480 * beat + 480, pitch, 64, 0) for beat, pitch in enumerate([60, 64, 67, 72])])
PILED = Song([Note(0, 480, 62, 64, 0), *(Note(1800, 1920, pitch, 64, 0) for pitch in (66, 69, 74))])


def test_a_pile_in_the_last_sixteenth_shows_as_a_number():
    report = compare(Distributions.of([PILED]), Distributions.of([EVEN]))
    assert report["distance"] == {"onset": 0.75, "density": 0, "pitch_class": 0, "duration": 0.75}
    assert report["generated"] == {
        "notes": 4,
        "share_in_last_sixteenth": 0.75,
        "most_at_one_onset": 3,
        "onset": {"1": 0.25, "16": 0.75},
        "density": {"4": 1},
        "pitch_class": {"0": 0.5, "4": 0.25, "7": 0.25},
        "duration": {"0.25": 0.75, "1": 0.25},
    }


def test_the_last_sixteenth_follows_the_metre_and_drums_have_no_pitch():
    waltz = Song([Note(1320, 1330, 36, 64, DRUMS)], metres=[(0, (3, 4))])
    report = compare(Distributions.of([waltz]), Distributions.of([EVEN]))
    assert report["generated"]["share_in_last_sixteenth"] == 1
    assert report["distance"] == {"onset": 1, "density": 1, "pitch_class": None, "duration": None}


def test_evaluate_compares_a_folder_with_the_data(tmp_path, capfd):
    write_midi(PILED, tmp_path / "new/a.mid")
    write_midi(EVEN, tmp_path / "data/a.mid")
    (tmp_path / "data/broken.mid").write_text("x")
    evaluate.main([str(tmp_path / "new"), f"--data_dir={tmp_path / 'data'}", f"--output={tmp_path / 'a.json'}"])
    out, err = capfd.readouterr()
    assert json.loads(out)["distributions"]["distance"]["onset"] == 0.75 and "broken.mid is not compared" in err


def test_evaluate_compares_a_checkpoints_songs_with_its_training_windows(trained, capfd):
    evaluate.main([str(trained), "--num_samples=2"])
    report = json.loads(capfd.readouterr().out)["distributions"]
    assert report["training"]["share_in_last_sixteenth"] == 0 and report["training"]["most_at_one_onset"] == 1
    assert set(report["training"]["duration"]) == {"0.25", "0.5", "1", "2"}
    assert report["generated"]["notes"] and report["distance"]["onset"] > 0.3  # six steps teach no rhythm
