"""A run that takes a second, and MIDI files from bytes."""

import struct

from tests.support import run

SHAPE = ["--d_model=32", "--n_heads=2", "--n_layers=2", "--d_ff=64", "--max_seq_len=96", "--learning_rate=0.01"]
SCHEDULE = [
    *("--batch_size=2", "--gradient_accumulation_steps=2", "--max_steps=6", "--warmup_steps=2", "--save_every=3"),
    *("--eval_every=2", "--log_every=2", "--train_split=0.75", "--num_workers=0", "--wandb_project="),
]


def flags(songs, folder):
    places = ["--data_dir", songs, "--checkpoint_dir", folder, "--cache_dir", folder.parent / "cache"]
    return [*SHAPE, *SCHEDULE, *places]


def train(songs, folder, *more, module="modelw.trainer", **how):
    return run(module, *flags(songs, folder), *more, **how)


def midi_bytes(*tracks, form=1, division=96):
    """Each track is its events in hex, without the end."""
    bodies = [bytes.fromhex(track + "00 ff2f00") for track in tracks]
    chunks = [b"MTrk" + struct.pack(">I", len(body)) + body for body in bodies]
    return b"MThd" + struct.pack(">IHHH", 6, form, len(tracks), division) + b"".join(chunks)
