"""modelw's cases for tests/test_rules.py."""

import shutil

from modelw.data.encoding_original import Original
from modelw.data.tokenizer import write_tokenizer
from scripts.demos.modelw_data import write_songs
from tests.modelw.tiny import flags
from tests.support import ROOT, Refused, Writes

STORED = ROOT / "tests/modelw/stored/stopped"
MODEL = STORED / "run/best_model.pt"
ONE_STEP = ["--max_steps=1", "--n_layers=1"]
ANY_SONG = ["--num_samples=1", "--max_length=40", "--min_notes=0", "--min_pitches=0", "--min_bars=0", "--seed=0"]
NO_VALIDATION = "It has no validation data."
NO_DATA_SET = "It reads no data set."


def songs(folder):
    return write_songs(folder / "songs", count=4, bars=4)


def mostly_broken(folder, *arguments):
    for number in range(5):
        (songs(folder) / f"broken{number}.mid").write_text("<html>")
    return Refused(arguments, "5 of 9 files", [*arguments, "--max_bad_share=0.6"])


def other_tokenizer(folder, *arguments):
    write_tokenizer(Original(), folder / "other")
    return Refused([*arguments, "--tokenizer_path=other"], "is another tokenizer", arguments)


def run_folder(folder):
    data = songs(folder)
    names = ["settings.json", "tokenizer/vocab.json"]
    return Writes("run", lambda path: [*flags(data, path), *ONE_STEP], files=names, overwrite=False, is_run=True)


def broken_training_songs(folder):
    return mostly_broken(folder, *flags(folder / "songs", folder / "run"), *ONE_STEP)


def run_of_other_songs(folder):
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    shutil.copytree(folder / "songs", folder / "fewer", ignore=shutil.ignore_patterns("sad_001.mid"))
    arguments = ["--session_dir=sessions", "--train_split=0.75", "--min_seq_len=0", "--checkpoint_dir=run"]
    arguments += ["--batch_size=2", "--max_steps=5", "--num_workers=0", "--wandb_project="]
    return Refused([*arguments, "--data_dir=fewer"], "data was 4 midi files", [*arguments, "--data_dir=songs"])


def round_trips(folder):
    data = songs(folder)
    return Writes("back", lambda path: ["--data_dir", data, "--roundtrip_dir", path], [data], ["happy_000.mid"])


def broken_songs(folder):
    return mostly_broken(folder, "--data_dir=songs")


def song(folder):
    piece = songs(folder) / "happy_000.mid"
    return Writes("a.mid", lambda path: [MODEL, "--piece", piece, "--bars=1", "--output", path], [piece])


def song_with_other_tokenizer(folder):
    return other_tokenizer(folder, MODEL, "--max_length=40")


def many_songs(folder):
    return Writes("out", lambda path: [MODEL, *ANY_SONG, "--output_dir", path], [], ["metadata.json"], overwrite=False)


def songs_with_other_tokenizer(folder):
    return other_tokenizer(folder, MODEL, *ANY_SONG)


def scores(folder):
    data = songs(folder)
    metadata = folder / "metadata.json"
    metadata.write_text('{"samples": []}')
    return Writes("scores.json", lambda path: [data, "--output", path], [metadata], overwrite=False)


def grown_folder_of_a_split_by_place(folder):
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    write_songs(folder / "grown", count=5, bars=4)
    return Refused(["run", "--data_dir=grown"], "has changed since", ["run"])


def broken_validation_songs(folder):
    return mostly_broken(folder, MODEL, "--data_dir=songs", "--session_blend_ratio=0", "--train_split=0")


def loss_with_other_tokenizer(folder):
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    return other_tokenizer(folder, "run")


CASES = {
    "trainer": {
        "writes": run_folder,
        "held_out": "It makes its own split, by a hash of each song's notes: see test_held_out.py.",
        "dropped": broken_training_songs,
        "derived": run_of_other_songs,
    },
    "prepare": {
        "writes": round_trips,
        "held_out": NO_VALIDATION,
        "dropped": broken_songs,
        "derived": "Its cache is made again when a file changes.",
    },
    "api": {"writes": song, "held_out": NO_VALIDATION, "dropped": NO_DATA_SET, "derived": song_with_other_tokenizer},
    "generate": {
        "writes": many_songs,
        "held_out": NO_VALIDATION,
        "dropped": NO_DATA_SET,
        "derived": songs_with_other_tokenizer,
    },
    "evaluate": {
        "writes": scores,
        "held_out": grown_folder_of_a_split_by_place,
        "dropped": broken_validation_songs,
        "derived": loss_with_other_tokenizer,
    },
}
