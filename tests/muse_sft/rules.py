"""The cases by which tests/test_rules.py holds each command to the four rules."""

import shutil

from common.io.tensors import save_safetensors
from tests.muse_sft.helpers import MODEL, chat, weights, write_rows
from tests.muse_sft.songs import PREPARE_CASES
from tests.support import Refused, Writes, run

ROWS = [chat(f"q{number}", f"[SOA]<AUDIO_{number}>[EOA]") for number in range(8)]
PAIRS = [row | {"rejected_response": "[SOA][SOA]"} for row in ROWS]
STEP = ["--max_steps", 1, "--gradient_accumulation_steps", 1, "--report_to", "none", "--dataloader_num_workers", 0]
NO_VALIDATION = "It has no training and validation data."
NO_DATA_SET = "It reads no data set."
ALL_OR_NOTHING = "A malformed song stops it, so none is dropped."
PRINTS = "It prints its result, and adds to a --cache_dir only entries that are named by their checksums."


def data(folder, name="rows.jsonl", rows=ROWS):
    return write_rows(folder / name, rows)


def own_model(folder, name="model"):
    model = shutil.copytree(MODEL, folder / name, copy_function=shutil.copyfile)
    model.chmod(0o755)
    return model


def adapter(folder):
    flags = ["--train_type", "lora", "--add_version", "false", "--output_dir", folder / "lora"]
    run("muse_sft.train", "--model", own_model(folder), "--dataset", data(folder), *STEP, *flags)
    return folder / "lora" / "checkpoint-1"


def new_model(folder):
    model = own_model(folder)
    return Writes("music", lambda path: ["--model", model, "--output_dir", path, "--codebook_size", 70], [model])


def merged_model(folder):
    trained = adapter(folder)
    return Writes("merged", lambda path: ["--adapters", trained, "--output_dir", path], [trained, folder / "model"])


def code_files(folder):
    songs = data(folder, rows=ROWS[:2])
    return Writes("codes", lambda path: ["--input_path", songs, "--output_dir", path], [songs], ["rows_000001.pt"])


def generated_songs(folder):
    songs = data(folder, rows=ROWS[:1])
    flags = ["--model", MODEL, "--input_path", songs, "--max_new_tokens", 2, "--output_dir"]
    return Writes("sung", lambda path: [*flags, path], [songs], ["generate_multi_model.jsonl"], overwrite=False)


def run_folder(folder, rows=ROWS):
    model = own_model(folder)
    rows = data(folder, rows=[*rows, {}])
    flags = ["--model", model, "--dataset", rows, "--split_dataset_ratio", 0.2, "--add_version", "false", *STEP]
    names = ["args.json", "dropped_rows.jsonl", "val_dataset.jsonl", "logging.jsonl"]
    return Writes(
        "run", lambda path: [*flags, "--output_dir", path], [rows, model], names, overwrite=False, is_run=True
    )


def copied_validation_file(folder, rows=ROWS):
    flags = ["--model", MODEL, "--val_dataset", data(folder, "val.jsonl", rows[:2]), *STEP]
    flags += ["--dataset", data(folder, rows=rows)]
    return Refused([*flags, data(folder, "copy.jsonl", rows[:2])], "also in --val_dataset", flags)


def unknown_roles(*more, rows=ROWS):
    def case(folder):
        bad = [rows[0] | {"messages": [{"role": "singer", "content": "a"}]}] * 9
        flags = ["--model", MODEL, "--dataset", data(folder, rows=rows + bad), *more]
        return Refused(flags, "rows.jsonl:9: unknown role", [*flags, "--max_bad_share", 0.53])

    return case


def run_folder_for_pairs(folder):
    return run_folder(folder, PAIRS)


def copied_file_of_pairs(folder):
    return copied_validation_file(folder, PAIRS)


def other_base_for_pairs(folder):
    return other_base("--dataset", data(folder, "pairs.jsonl", PAIRS), *STEP)(folder)


def other_base(*more):
    def case(folder):
        flags = ["--adapters", adapter(folder), *more]
        tensors = weights(MODEL)
        tensors["model.layers.0.mlp.up_proj.weight"][3, 3] += 1
        save_safetensors(own_model(folder, "other") / "model.safetensors", tensors)
        return Refused([*flags, "--model", "other"], "was trained on other weights", [*flags, "--model", MODEL])

    return case


def replaced_base(folder):
    refused = other_base()(folder)
    shutil.copyfile(folder / "other/model.safetensors", folder / "model/model.safetensors")
    flags = ["--model", folder / "lora", "--output_dir", "music", "--codebook_size", 70]
    fixed = ["--model", MODEL, *flags[2:]]
    return Refused(flags, refused.message, fixed)


CASES = {
    "prepare": PREPARE_CASES,
    "train": {
        "writes": run_folder,
        "held_out": copied_validation_file,
        "dropped": unknown_roles(*STEP),
        "derived": other_base("--dataset", "rows.jsonl", *STEP),
    },
    "rlhf": {
        "writes": run_folder_for_pairs,
        "held_out": copied_file_of_pairs,
        "dropped": unknown_roles(*STEP, rows=PAIRS),
        "derived": other_base_for_pairs,
    },
    "evaluate": {
        "writes": PRINTS,
        "held_out": NO_VALIDATION,
        "dropped": unknown_roles(),
        "derived": other_base("--dataset", "rows.jsonl"),
    },
    "inspect": {
        "writes": PRINTS,
        "held_out": NO_VALIDATION,
        "dropped": "It is the tool that shows which rows are dropped, however many they are.",
        "derived": other_base("--dataset", "rows.jsonl"),
    },
    "generate": {
        "writes": generated_songs,
        "held_out": NO_VALIDATION,
        "dropped": ALL_OR_NOTHING,
        "derived": other_base("--prompt", "q", "--max_new_tokens", 1),
    },
    "merge": {"writes": merged_model, "held_out": NO_VALIDATION, "dropped": NO_DATA_SET, "derived": other_base()},
    "export": {
        "writes": merged_model,
        "held_out": NO_VALIDATION,
        "dropped": NO_DATA_SET,
        "derived": other_base("--output_dir", "final"),
    },
    "add_tokens": {"writes": new_model, "held_out": NO_VALIDATION, "dropped": NO_DATA_SET, "derived": replaced_base},
    "codes": {
        "writes": code_files,
        "held_out": NO_VALIDATION,
        "dropped": ALL_OR_NOTHING,
        "derived": "It reads only the songs' text.",
    },
}
