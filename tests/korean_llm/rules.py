"""The cases by which tests/test_rules.py holds each command to the four rules."""

import itertools
import json
import shutil

from tests.korean_llm.conftest import TEXT
from tests.support import Refused, Writes, run

MODEL = ["--vocab_size=540", "--d_model=8", "--n_layers=1", "--n_heads=2", "--n_kv_heads=1", "--d_ffn=16"]
STEP = [*MODEL, "--max_seq_len=8", "--max_steps=1", "--batch_size=1", "--report_to=none"]
DOCUMENTS = TEXT.read_text().strip().split("\n\n")
NO_VALIDATION = "It has no training and validation data."
NO_DATA_SET = "It reads no data set."
WHOLE_FILES = "It reads token files, which are taken whole or refused."
PRINTS = "It only prints."


def text(folder):
    return shutil.copyfile(TEXT, folder / "text.txt")


def tokenizer(folder, size=520):
    run("korean_llm.tokenizer", "--input", TEXT, "--vocab_size", size, "--output_dir", folder / f"pieces{size}")
    return folder / f"pieces{size}"


def tokens(folder, size=520):
    """A training file, with `val` in place of `train` for its validation file."""
    path = folder / f"train_{size}.bin"
    flags = ["--tokenizer", tokenizer(folder, size), "--output", path, "--val_split", 0.3, "--workers", 1]
    run("korean_llm.prepare", "--input", TEXT, *flags)
    return path


def trained(folder):
    run("korean_llm.pretrain", *STEP, "--train_data", tokens(folder), "--checkpoint_dir", folder / "trained")
    return folder / "trained"


def tokenizer_files(folder):
    flags = ["--input", text(folder), "--vocab_size", 520, "--output_dir"]
    names = ["tokenizer.model", "tokenizer.json", "tokenizer.vocab"]
    return Writes("pieces", lambda path: [*flags, path], [folder / "text.txt"], names)


def token_file(*flags):
    def case(folder):
        pieces = tokenizer(folder)
        given = ["--input", text(folder), "--tokenizer", pieces, "--val_split", 0.5, "--workers", 1, *flags]
        seeds = itertools.count()  # the same tokens may be written again without --overwrite

        def arguments(path):
            other = ["--output", f"{path.stem}{next(seeds)}.bin"] if "--val_output" in flags else []
            return [*other, "--seed", next(seeds), *given, path]

        return Writes("a.bin", arguments, [folder / "text.txt", pieces / "tokenizer.model"])

    return case


def merged_file(folder):
    first = tokens(folder)
    return Writes("all.bin", lambda path: [first, first, path], [first, folder / "train_520.bin.json"])


def run_folder(folder):
    flags = [*STEP, "--train_data", tokens(folder), "--val_data", "val_520.bin", "--checkpoint_dir"]
    inputs = [folder / "train_520.bin"]
    return Writes("run", lambda path: [*flags, path], inputs, ["checkpoint-best"], overwrite=False, is_run=True)


def log_file(folder):
    flags = [*STEP, "--train_data", tokens(folder), "--log_file"]
    return Writes("notes.txt", lambda path: [*flags, path], [folder / "train_520.bin"], overwrite=False)


def exported_model(folder):
    flags = ["--checkpoint", trained(folder), "--tokenizer", folder / "pieces520", "--output"]
    return Writes("llama", lambda path: [*flags, path], [folder / "trained", folder / "pieces520"])


def glob_with_the_validation_file(folder):
    flags = [*STEP, "--val_data", "val_520.bin", "--train_data"]
    return Refused([*flags, "*.bin"], "val_520.bin is also in --val_data", [*flags, tokens(folder)])


def copied_validation_file(folder):
    flags = [*STEP, "--val_data", "val_520.bin", "--train_data", tokens(folder)]
    return Refused([*flags, shutil.copyfile(folder / "val_520.bin", folder / "copy.bin")], "also in --val_data", flags)


def stale_validation_file(folder):
    tokens(folder)
    (folder / "train_520.bin").unlink()
    (folder / "train_520.bin.json").unlink()
    flags = ["--input", TEXT, "--tokenizer", "pieces520", "--val_split", 0, "--workers", 1, "--output"]
    return Refused([*flags, "train_520.bin"], "val_520.bin holds documents", [*flags, "all.bin"])


def bad_records(*more):
    def case(folder):
        tokenizer(folder)
        rows = [{"text": document} for document in DOCUMENTS] + [{"body": "a"}] * 11
        (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["--input", "a.jsonl", *more]
        return Refused(flags, "a.jsonl:11: this record has no text", [*flags, "--max_bad_share", 0.53])

    return case


def other_tokenizer(*flags):
    """The last flag takes a file or folder of the model's tokenizer, with `{}` for its size, or of another."""

    def case(folder):
        trained(folder)
        tokens(folder, 510)
        *fixed, last = flags
        return Refused([*fixed, last.format(510)], "different tokenizers", [*fixed, last.format(520)])

    return case


def score_plot(folder):
    flags = ["--models", trained(folder), "--text", text(folder), "--score_limit=1", "--plot"]
    return Writes("scores.png", lambda path: [*flags, path], [folder / "text.txt"], overwrite=False)


def scored_with_another_tokenizer(folder):
    case = other_tokenizer("--models", "trained", "--text", TEXT, "--score_limit=1", "--tokenizer", "pieces{}")(folder)
    for carried in folder.glob("trained/*/tokenizer.*"):
        carried.unlink()
    return case


CASES = {
    "tokenizer": {
        "writes": tokenizer_files,
        "held_out": NO_VALIDATION,
        "dropped": bad_records("--vocab_size", 520),
        "derived": "It reads only text.",
    },
    "prepare": {
        "writes": [token_file("--output"), token_file("--val_output")],
        "held_out": stale_validation_file,
        "dropped": bad_records("--tokenizer", "pieces520", "--output", "a.bin", "--workers", 1),
        "derived": "It reads only text and a tokenizer, which its files record.",
    },
    "merge": {
        "writes": merged_file,
        "held_out": "It has one output. `pretrain` leaves out the validation documents that were merged into it.",
        "dropped": WHOLE_FILES,
        "derived": lambda folder: Refused(
            [tokens(folder), tokens(folder, 510), "a.bin"], "different tokenizers", ["train_520.bin", "a.bin"]
        ),
    },
    "pretrain": {
        "writes": [run_folder, log_file],
        "held_out": [glob_with_the_validation_file, copied_validation_file],
        "dropped": WHOLE_FILES,
        "derived": other_tokenizer(*STEP, "--init_from", "trained", "--train_data", "train_{}.bin"),
    },
    "evaluate": {
        "writes": PRINTS,
        "held_out": NO_VALIDATION,
        "dropped": WHOLE_FILES,
        "derived": other_tokenizer("--checkpoint", "trained", "--stride=8", "--data", "val_{}.bin"),
    },
    "generate": {
        "writes": PRINTS,
        "held_out": NO_VALIDATION,
        "dropped": NO_DATA_SET,
        "derived": other_tokenizer("--checkpoint", "trained", "--prompt", "봄", "--tokenizer", "pieces{}"),
    },
    "score": {
        "writes": score_plot,
        "held_out": NO_VALIDATION,
        "dropped": "A bad record is an error, since scores compare only on the same items.",
        "derived": scored_with_another_tokenizer,
    },
    "export": {
        "writes": exported_model,
        "held_out": NO_VALIDATION,
        "dropped": NO_DATA_SET,
        "derived": other_tokenizer("--checkpoint", "trained", "--output", "llama", "--tokenizer", "pieces{}"),
    },
}
