"""Turns a folder of speech_llm's token files into wavs, with CosyVoice2's released flow model and vocoder.

Run it with the Python of CosyVoice's own environment, which pins an older torch. It imports nothing of Quintet.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any, NoReturn

CODES = 6561
MATCHA = "third_party/Matcha-TTS"
# The language model is not used, but CosyVoice's constructor loads it.
MODEL_FILES = (
    "cosyvoice2.yaml",
    "flow.pt",
    "hift.pt",
    "campplus.onnx",
    "speech_tokenizer_v2.onnx",
    "llm.pt",
    "CosyVoice-BlankEN",
)


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def read_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=Path, required=True, help="The folder of .pt files.")
    parser.add_argument("--output_dir", type=Path, required=True, help="Gets X.wav for each X.pt.")
    parser.add_argument("--voice", type=Path, required=True, help="A clip of the voice, of at most 30 s.")
    parser.add_argument("--cosyvoice", type=Path, required=True, help="A checkout of CosyVoice, with its submodule.")
    parser.add_argument("--model", type=Path, required=True, help="The folder of FunAudioLLM/CosyVoice2-0.5B.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a wav if it exists.")
    flags = parser.parse_args()
    if not flags.voice.is_file():
        fail(f"--voice {flags.voice} does not exist.")
    if not (flags.cosyvoice / "cosyvoice/cli/cosyvoice.py").is_file():
        fail(f"--cosyvoice {flags.cosyvoice} is not a checkout of CosyVoice.")
    if not (flags.cosyvoice / MATCHA / "matcha").is_dir():
        fail(f"{flags.cosyvoice / MATCHA} is empty. Run `git submodule update --init` in the checkout.")
    missing = [name for name in MODEL_FILES if not (flags.model / name).exists()]
    if missing:
        fail(f"--model {flags.model} lacks {', '.join(missing)}.")
    return flags


def read_tokens(path: Path) -> Any:
    """A token file as a tensor [1, T]."""
    import torch

    try:
        tokens = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises anything
        fail(f"{path} is not a token file: {type(error).__name__}.")
    is_row = isinstance(tokens, torch.Tensor) and tokens.ndim in (1, 2) and 0 < tokens.numel() == tokens.shape[-1]
    if not is_row or tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= CODES:
        fail(f"{path}: expected one row of whole numbers from 0 to {CODES - 1}.")
    return tokens.reshape(1, -1).int()


def check_output(path: Path, flags: argparse.Namespace) -> None:
    if not path.exists():
        return
    if path.samefile(flags.voice):
        fail(f"{path} is the clip in --voice. Choose another --output_dir.")
    if not path.is_file() or not path.read_bytes().startswith(b"RIFF"):
        fail(f"{path} exists, and is not a wav. Choose another --output_dir.")
    if not flags.overwrite:
        fail(f"{path} exists. Choose another --output_dir, or add --overwrite to replace it.")


def main() -> None:
    flags = read_flags()
    import soundfile
    import torch

    rows = {path: read_tokens(path) for path in sorted(flags.tokens.glob("*.pt"))}
    if not rows:
        fail(f"--tokens {flags.tokens} holds no .pt file.")
    for path in rows:
        check_output(flags.output_dir / f"{path.stem}.wav", flags)
    sys.path[:0] = [str(flags.cosyvoice), str(flags.cosyvoice / MATCHA)]
    try:
        cosy = importlib.import_module("cosyvoice.cli.cosyvoice").CosyVoice2(str(flags.model))
    except ImportError as error:
        fail(f"{error}. Run this in an environment with CosyVoice's requirements.txt.")

    # Voice conversion speaks its source's tokens in the prompt's voice. Ours take the place of the source's.
    inputs = cosy.frontend.frontend_vc(str(flags.voice), str(flags.voice), cosy.sample_rate)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    for path, tokens in rows.items():
        parts = cosy.model.tts(**{**inputs, "source_speech_token": tokens})
        wave = torch.cat([part["tts_speech"] for part in parts], dim=1)[0]
        output = flags.output_dir / f"{path.stem}.wav"
        soundfile.write(output, wave.numpy(), cosy.sample_rate)
        print(f"Wrote {output}.")


if __name__ == "__main__":
    main()
