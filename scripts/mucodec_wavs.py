"""Turns a folder of muse_sft's code files into 48 kHz stereo wavs, with MuCodec's released weights.

Run it with the Python of MuCodec's own environment, on an NVIDIA GPU. It imports nothing of Quintet.
MuCodec's weights are under CC BY-NC 4.0.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import zipfile
from pathlib import Path
from typing import Any, NoReturn

CODES = 16384
SAMPLE_RATE = 48000
WEIGHTS = ("ckpt/mucodec.pt", "muq_dev/muq.pt", "tools/audioldm_48k.pth")
ENCODER_LAYER = 7  # the one that the released weights were trained on


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def read_flags() -> argparse.Namespace:
    def absolute(name: str) -> Path:
        return Path(name).expanduser().absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codes", type=absolute, required=True, help="A .pt file, or a folder of them.")
    parser.add_argument("--output_dir", type=absolute, required=True, help="Gets X.wav for each X.pt.")
    parser.add_argument("--mucodec", type=absolute, required=True, help="A checkout of MuCodec, with its weights.")
    parser.add_argument("--steps", type=int, default=50, help="Of the flow's sampler; Muse takes 50.")
    parser.add_argument("--seed", type=int, default=0, help="Of its noise.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--overwrite", action="store_true", help="Replace a wav if it exists.")
    flags = parser.parse_args()
    if flags.steps < 1:
        fail("--steps must be at least 1.")
    if not (flags.mucodec / "generate.py").is_file():
        fail(f"--mucodec {flags.mucodec} is not a checkout of MuCodec.")
    missing = [name for name in WEIGHTS if not (flags.mucodec / name).is_file()]
    if missing:
        fail(f"--mucodec {flags.mucodec} lacks {', '.join(missing)}. They are at huggingface.co/yaoxunxu/mucodec.")
    return flags


def recorded_codec(path: Path) -> str:
    """Quintet names the codec in the zip comment of the files that it writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.comment)["codec_name"]
    except (zipfile.BadZipFile, ValueError, KeyError, TypeError):
        return ""


def read_codes(path: Path) -> Any:
    import torch

    try:
        codes = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises anything
        fail(f"{path} is not a file of codes: {type(error).__name__}.")
    if recorded_codec(path) not in ("", "mucodec"):
        fail(f"{path} holds the codes of {recorded_codec(path)}. `muse_sft.codes --format wav` turns those into sound.")
    is_song = isinstance(codes, torch.Tensor) and codes.shape[:-1] == (1, 1) and codes.numel() > 0
    if not is_song or codes.is_floating_point() or codes.min() < 0 or codes.max() >= CODES:
        fail(f"{path}: expected a [1, 1, T] tensor of whole numbers from 0 to {CODES - 1}.")
    return codes.long()


def check_output(path: Path, overwrite: bool) -> None:
    if not path.exists():
        return
    if not path.is_file() or not path.read_bytes().startswith(b"RIFF"):
        fail(f"{path} exists, and is not a wav. Choose another --output_dir.")
    if not overwrite:
        fail(f"{path} exists. Choose another --output_dir, or add --overwrite to replace it.")


def main() -> None:
    flags = read_flags()
    import soundfile
    import torch

    paths = [flags.codes] if flags.codes.is_file() else sorted(flags.codes.glob("*.pt"))
    songs = {flags.output_dir / f"{path.stem}.wav": read_codes(path) for path in paths}
    if not songs:
        fail(f"--codes {flags.codes} is no .pt file, and holds none.")
    for output in songs:
        check_output(output, flags.overwrite)

    os.chdir(flags.mucodec)  # it looks for muq_dev/ in the working directory
    sys.path.insert(0, str(flags.mucodec))
    try:
        module = importlib.import_module("generate")
    except ImportError as error:
        fail(f"{error}. Run this in an environment with MuCodec's requirements.txt.")
    codec = module.MuCodec(str(flags.mucodec / WEIGHTS[0]), ENCODER_LAYER, load_main_model=True, device=flags.device)

    flags.output_dir.mkdir(parents=True, exist_ok=True)
    for output, codes in songs.items():
        torch.manual_seed(flags.seed)
        wave = codec.code2sound(codes, num_steps=flags.steps)  # [2, samples]
        soundfile.write(output, wave.float().clamp(-1, 1).cpu().T.numpy(), SAMPLE_RATE)
        print(f"Wrote {output}.")


if __name__ == "__main__":
    main()
