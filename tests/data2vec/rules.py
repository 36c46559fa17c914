"""data2vec's cases for tests/test_rules.py."""

import shutil

from tests.data2vec.runs import finetuning, pretraining
from tests.support import ROOT, Refused, Writes, run

STORED = ROOT / "tests/data2vec/stored"
SHORT = ("optimization.max_update=1", "probe.images=0")
VALIDATING = ("dataset.disable_validation=false", "dataset.valid_subset=val")


def inputs(folder, stored="stopped-pretraining"):
    """Three classes with 9 training and 3 validation images, and a tiny model."""
    images = shutil.copytree(STORED / stored / "images", folder / "images")
    return images, shutil.copyfile(STORED / stored / "run/checkpoint_last.pt", folder / "model.pt")


def spoil(images):
    for path in sorted(images.rglob("*.png"))[:6]:
        path.write_bytes(b"<html>404</html>")


def a_run(folder):
    images, _ = inputs(folder)
    files = [".hydra/config.yaml", "checkpoint_last.safetensors", "settings.json"]
    return Writes(
        "run", lambda out: pretraining(images, out, *SHORT, "--fresh"), files=files, overwrite=False, is_run=True
    )


def one_subset_for_both(folder):
    images, model = inputs(folder)
    right = finetuning(images, folder / "run", model, SHORT[0])
    return Refused([*right, "dataset.valid_subset=train"], "also in the validation set", right)


def a_copied_shard(folder):
    shards = shutil.copytree(STORED / "stopped-shards-muon/shards", folder / "shards")
    leaky = shutil.copytree(shards, folder / "leaky")
    shutil.copyfile(leaky / "validation-0.tar", leaky / "train-1.tar")
    wrong, right = (pretraining(data, folder / "run", *SHORT, *VALIDATING) for data in (leaky, shards))
    return Refused(wrong, "so it would be trained on", right)


def broken_training_images(folder):
    images, _ = inputs(folder)
    spoil(images / "train")
    wrong = pretraining(images, folder / "run", *SHORT)
    return Refused(wrong, "task.max_bad_share=0.67", [*wrong, "task.max_bad_share=0.67"])


def a_state_of_other_images(folder):
    images, _ = inputs(folder)
    right = pretraining(images, folder / "run", *SHORT)
    run("data2vec.train", *right, cwd=folder)
    (folder / "run/hydra_train.log").unlink()  # each start appends to it
    (folder / "run/.lock").unlink()
    return Refused([*right, "dataset.train_subset=val"], "belongs to another model or data set", right)


def probing_its_own_bank(folder):
    images, model = inputs(folder)
    right = ["--checkpoint", model, "--data", images, "--methods", "knn"]
    return Refused([*right, "--valid_subset", "train"], "also in the validation set", right)


def broken_images_to_probe(folder):
    images, model = inputs(folder)
    spoil(images / "train")
    wrong = ["--checkpoint", model, "--data", images, "--methods", "knn"]
    return Refused(wrong, "--max_bad_share 0.67", [*wrong, "--max_bad_share", "0.67"])


def a_head_of_other_classes(folder):
    images, model = inputs(folder, "stopped-finetuning")
    other = shutil.copytree(images, folder / "other")
    (other / "val/disc").rename(other / "val/moon")
    wrong, right = (["--checkpoint", model, "--data", data] for data in (other, images))
    return Refused(wrong, "moon is not a class", right)


def features(folder):
    images, model = inputs(folder)
    return Writes("f.npz", lambda out: ["--checkpoint", model, "--data", images, "--out", out], inputs=[model])


def broken_images_to_encode(folder):
    images, model = inputs(folder)
    spoil(images / "train")
    wrong = ["--checkpoint", model, "--data", images / "train"]
    return Refused(wrong, "--max_bad_share 0.67", [*wrong, "--max_bad_share", "0.67"])


def an_export(folder):
    _, model = inputs(folder)
    return Writes(
        "out", lambda out: ["--checkpoint", model, "--out", out], inputs=[model, folder], files=["export.json"]
    )


def a_picture(folder):
    image = inputs(folder)[0] / "val/disc/00001.png"
    return Writes("m.png", lambda out: ["--image", image, "--out", out], inputs=[image], overwrite=False)


def a_safetensors_copy(folder):
    inputs(folder)
    return Writes("model.safetensors", lambda out: [out.with_suffix(".pt")])


NO_DATA_SET = {"held_out": "It reads no data set.", "dropped": "It reads no data set."}
WHOLE_MODEL = "A checkpoint holds the whole model, and refers to no other file."
CASES = {
    "train": {
        "writes": a_run,
        "held_out": [one_subset_for_both, a_copied_shard],
        "dropped": broken_training_images,
        "derived": a_state_of_other_images,
    },
    "evaluate": {
        "writes": "It only prints.",
        "held_out": probing_its_own_bank,
        "dropped": broken_images_to_probe,
        "derived": a_head_of_other_classes,
    },
    "features": {
        "writes": features,
        "held_out": "It learns nothing.",
        "dropped": broken_images_to_encode,
        "derived": WHOLE_MODEL,
    },
    "export": {"writes": an_export, **NO_DATA_SET, "derived": WHOLE_MODEL},
    "masks": {"writes": a_picture, **NO_DATA_SET, "derived": "It reads one image and a config."},
    "convert": {"writes": a_safetensors_copy, **NO_DATA_SET, "derived": WHOLE_MODEL},
}
