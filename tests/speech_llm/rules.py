"""speech_llm's cases for tests/test_rules.py."""

import shutil

import torch

from common.data.token_files import Origin, save_tokens
from tests.support import ROOT, Refused, Writes

STORED = ROOT / "tests/speech_llm/stored/stopped"
MODEL = ["--checkpoint", "run/init.pt"]
NO_VALIDATION = "It has no validation data."
NO_DATA_SET = "It reads no data set."


def stored(folder):
    """Five clips in corpus/, a Qwen folder, a config, and a model in run/."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True)


def training(model_dir, train_data="corpus", cv_data="corpus/low_0.wav"):
    places = ["--train_data", train_data, "--cv_data", cv_data, "--model_dir", model_dir]
    return ["--config=config.yaml", "--qwen_pretrain_path=qwen", "--max_epoch=1", "--report_to=none", *places]


def preparing(output_dir, data="corpus"):
    return ["--config=config.yaml", "--data", data, "--output_dir", output_dir, "--num_workers=1"]


def without_most_tokens(folder, *arguments):
    stored(folder)
    for name in ("high_1", "high_3", "low_2"):
        (folder / f"corpus/{name}_fsq.pt").unlink()
    return Refused(arguments, "3 of 5 utterances", [*arguments, "--max_bad_share=0.6"])


def with_stale_tokens(folder, arguments):
    stored(folder)
    for path in shutil.copytree(folder / "corpus", folder / "stale").glob("*_fsq.pt"):
        save_tokens(path, torch.load(path), Origin(recording="another", codec="any"))
    return Refused(arguments("stale"), "tokens of another recording", arguments("corpus"))


def run_folder(folder):
    stored(folder)
    names = ["speech_llm.json", "best.json", "epoch_7_whole.yaml", "samples/step_9_0.wav", "settings.json"]
    return Writes("new", training, files=names, overwrite=False, is_run=True)


def training_data_inside_the_validation_data(folder):
    stored(folder)
    shutil.copytree(folder / "corpus", folder / "copies", ignore=shutil.ignore_patterns("low_0*"))
    return Refused(training("new", "copies", "corpus"), "also in the validation set", training("new", "copies"))


def training_without_tokens(folder):
    return without_most_tokens(folder, *training("new"))


def training_on_stale_tokens(folder):
    return with_stale_tokens(folder, lambda data: training("new", data))


def lists(folder):
    stored(folder)
    return Writes("lists", preparing, files=["train.list", "cv.list", "cv.json", "report.json", "problems.txt"])


def preparing_without_tokens(folder):
    return without_most_tokens(folder, *preparing("lists"))


def preparing_stale_tokens(folder):
    return with_stale_tokens(folder, lambda data: preparing("lists", data))


def tokens(folder):
    stored(folder)
    prompt = ["--prompt_text=a", "--prompt_tokens=corpus/low_0_fsq.pt"]
    inputs = [folder / "run/init.pt", folder / "corpus/low_0_fsq.pt"]
    return Writes("a.pt", lambda path: [*MODEL, "--text=a", *prompt, "--output", path], inputs)


def other_tokenizer(folder):
    stored(folder)
    (shutil.copytree(folder / "qwen", folder / "other") / "added_tokens.json").write_text('{"<new>": 256}')
    arguments = [*MODEL, "--text=a", "--qwen_pretrain_path"]
    return Refused([*arguments, "other"], "has another tokenizer", [*arguments, "qwen"])


def exported(folder):
    stored(folder)
    names = ["llm.pt", "speech_llm.json"]
    return Writes("out", lambda path: [*MODEL, "--output", path], [folder / "run/init.pt"], names)


def evaluating_without_tokens(folder):
    return without_most_tokens(folder, *MODEL, "--data=corpus")


def evaluating_stale_tokens(folder):
    return with_stale_tokens(folder, lambda data: [*MODEL, "--data", data])


CASES = {
    "train": {
        "writes": run_folder,
        "held_out": training_data_inside_the_validation_data,
        "dropped": training_without_tokens,
        "derived": training_on_stale_tokens,
    },
    "prepare": {
        "writes": lists,
        "held_out": "It makes its own split, by a hash of each recording's sound: see test_held_out.py.",
        "dropped": preparing_without_tokens,
        "derived": preparing_stale_tokens,
    },
    "generate": {"writes": tokens, "held_out": NO_VALIDATION, "dropped": NO_DATA_SET, "derived": other_tokenizer},
    "export": {
        "writes": exported,
        "held_out": NO_VALIDATION,
        "dropped": NO_DATA_SET,
        "derived": "It copies the checkpoint's speech_llm.json along, and reads nothing else that is derived.",
    },
    "evaluate": {
        "writes": "Only --wer writes, and needs a codec and a recogniser: test_sound.py holds it to this rule.",
        "held_out": "It scores the one set that it is given.",
        "dropped": evaluating_without_tokens,
        "derived": evaluating_stale_tokens,
    },
}
