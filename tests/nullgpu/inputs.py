"""Data for the five trainers at their real model sizes. `python -m tests.nullgpu.inputs FOLDER` writes it."""

import json
import random
import struct
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common.models import hf
from common.models.fused_decoder import FusedDecoder
from muse_sft import add_tokens
from scripts.bench.muse_sft_case import QWEN3_MUSIC
from scripts.bench.speech_llm_case import QWEN2
from scripts.demos import modelw_data, muse_sft_data, speech_llm_data

# Each trainer's main path, from a folder beside `data`. Loader processes would only cost time.
COMMANDS = {
    "korean_llm": "korean_llm.pretrain --config 3b_pretrain --train_data ../data/tokens.bin --checkpoint_dir run",
    "muse_sft": "muse_sft.train --model ../data/qwen3 --dataset ../data/songs.jsonl --output_dir run "
    "--max_length 15000 --per_device_train_batch_size 1 --gradient_accumulation_steps 8 --report_to none",
    "modelw": "modelw.trainer --model_size base --data_dir ../data/midi --cache_dir ../data/cache "
    "--checkpoint_dir run --num_workers 0 --wandb_project=",
    "speech_llm": "speech_llm.train --config config --qwen_pretrain_path ../data/qwen2 --train_data ../data/speech "
    "--cv_data ../data/speech/00000.wav --model_dir run --num_workers 0 --comet_disabled",
    "data2vec": "data2vec.train --config-name base_images_only_task task.data=../data/images "
    "checkpoint.save_dir=run dataset.num_workers=0",
}


def enlarge(folder, sizes):
    """Gives a Hugging Face folder these sizes. Its weights become a sparse file of zeros, which takes no disk."""
    raw = json.loads((folder / "config.json").read_text()) | sizes
    (folder / "config.json").write_text(json.dumps(raw))
    config = hf.decoder_config(raw, folder)
    with torch.device("meta"):
        weights = hf.layout(config).to_theirs(FusedDecoder(config).state_dict())
    header = {}
    end = 0
    for name, weight in weights.items():
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end + 2 * weight.numel()]}
        end += 2 * weight.numel()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def write_muse(folder, rng):
    muse_sft_data.write_stock_model(folder / "stock", {**muse_sft_data.TINY, "torch_dtype": "bfloat16"})
    for name in ("qwen3", "tiny_qwen3"):
        add_tokens.main(["--model", str(folder / "stock"), "--output_dir", str(folder / name), "--codebook_size", "32"])
    enlarge(folder / "qwen3", QWEN3_MUSIC)
    sections = [(name, move) for name in muse_sft_data.FIRST_CODES for move in muse_sft_data.MOVES]
    songs = [muse_sft_data.song(rng.choices(sections, k=rng.randint(100, 200))) for _ in range(24)]
    muse_sft_data.write_songs(folder / "songs.jsonl", songs)
    muse_sft_data.write_songs(folder / "requests.jsonl", [muse_sft_data.song(sections[:3], sung=False)])


def write_speech(folder, rng):
    for name in ("qwen2", "tiny_qwen2"):
        speech_llm_data.write_qwen(folder / name, speech_llm_data.TINY)
    enlarge(folder / "qwen2", QWEN2)
    for number in range(120):
        count = rng.randint(50, 300)  # 2 to 12 s
        text = "".join(rng.choices(speech_llm_data.LETTERS, k=count // 7 + rng.randint(1, 5)))
        tokens = rng.choices(range(64), k=count)
        speech_llm_data.write_utterance(folder / "speech" / f"{number:05}.wav", text, tokens, "low", number)


def write_images(folder):
    for split in ("train", "val"):
        for number in range(128):
            path = folder / "images" / split / "ab"[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (64, 64), (number, 0, 0)).save(path)


def write_inputs(folder):
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    np.random.default_rng(0).integers(500, size=2_000_000, dtype=np.uint16).tofile(folder / "tokens.bin")
    write_muse(folder, rng)
    write_speech(folder, rng)
    write_images(folder)
    modelw_data.write_songs(folder / "midi", count=12, bars=640)


if __name__ == "__main__":
    write_inputs(Path(sys.argv[1]))
