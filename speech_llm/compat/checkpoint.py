"""The original's checkpoints, read and written: `NAME.pt` is one flat dict of tensors, and `NAME.yaml` its sidecar."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from common.cli.errors import UserError
from common.cli.yaml_file import read_yaml
from common.io import files
from common.io.outputs import json_with
from common.io.tensors import Damaged, load_pt, unwrapped
from common.models import hf
from common.models.config import DecoderConfig
from common.models.layout import Layout
from common.resume import checkpoints
from common.resume.checkpoints import CheckpointFolder
from common.resume.state import State
from common.train.validation import FINGERPRINT, SINCE_STEP
from speech_llm.compat.config import SPEAKER_GROUPS, Hyperparameters, Lm
from speech_llm.data.sampler import EPOCH
from speech_llm.models.model import SpeechModel

NAME = re.compile(r"init|epoch_\d+_(?:whole|step_\d+)")
FORMAT_KEY = "quintet_format"  # in a sidecar, it marks the checkpoint as ours
FORMAT = 1
BEST = "best.json"
is_best_mark = json_with("checkpoint", "val_loss")
ENCODER = "speaker_encoder."
AFFINE = "spk_embed_affine_layer."
TEXT_HEAD = "llm.model.lm_head.weight"
TEXT_EMBEDDING = "llm.model.model.embed_tokens.weight"


def read_file(path: Path) -> tuple[dict[str, Tensor], int, int]:
    """The tensors under the original's names, the epoch and the step. DDP's and DeepSpeed's wrapping is removed."""
    saved = unwrapped(load_pt(path), path)
    tensors = unwrapped(saved["module"], path) if "module" in saved else saved
    epoch = saved.get("epoch", -1)
    step = saved.get("step", 0)
    if type(epoch) is not int or type(step) is not int or epoch < -1 or step < 0:
        raise UserError(f"{path}: epoch and step must be whole numbers, not {epoch!r} and {step!r}.")
    kept = {}
    for name, value in tensors.items():
        if isinstance(value, Tensor) and not name.endswith("inv_freq"):
            kept[name] = value
    if "llm_decoder.weight" not in kept:
        raise UserError(f"{path} is not a CosyVoice2 language model: it has no llm_decoder.weight.")
    return kept, epoch, step


def fitted(lm: Lm, theirs: Mapping[str, Tensor]) -> Lm:
    """`lm` with the width and depth of the file's speaker encoder, which no config of the original states."""
    bias = theirs.get(f"{ENCODER}init.bias")
    if bias is None or bias.numel() % SPEAKER_GROUPS:
        return lm
    blocks = {name.split(".")[2] for name in theirs if name.startswith(f"{ENCODER}attn.")}
    return replace(lm, speaker_width=bias.numel(), speaker_blocks=len(blocks))


def layout(qwen: DecoderConfig, lm: Lm) -> Layout:
    """The decoder has Hugging Face's names under `llm.model.`; every other tensor has the same name as ours."""
    decoder = hf.layout(replace(qwen, tied=True)).pieces
    with torch.device("meta"):
        model = SpeechModel(qwen, lm)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    pieces = {name: {name: shape} for name, shape in shapes.items()}
    for name, parts in decoder.items():
        pieces[f"llm.{name}"] = {f"llm.model.{part}": shape for part, shape in parts.items()}
    return Layout(pieces)


def _new_speaker(qwen: DecoderConfig, lm: Lm, seed: int) -> dict[str, Tensor]:
    """Randomly initialised weights for the speaker encoder and its projection. The global rng is left as it was."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        small = SpeechModel(replace(qwen, layers=0, vocab_size=1), lm)
    return {name: tensor for name, tensor in small.state_dict().items() if name.startswith((ENCODER, AFFINE))}


def to_ours(
    theirs: Mapping[str, Tensor],
    qwen: DecoderConfig,
    hparams: Hyperparameters,
    source: Path,
    tell: Callable[[str], Any],
) -> dict[str, Tensor]:
    """All weights of the model, under our names. Only the speaker encoder's may be missing; `tell` logs a note."""
    lm = hparams.lm
    names = layout(qwen, lm)
    kept = {name: tensor for name, tensor in theirs.items() if name != TEXT_HEAD}
    has_encoder = any(name.startswith(ENCODER) for name in theirs)
    if not lm.use_speaker_encoder:
        kept = {name: tensor for name, tensor in kept.items() if not name.startswith((ENCODER, AFFINE))}
        if has_encoder:
            tell(f"{source} was trained with a speaker encoder, which is left out: use_speaker_encoder is off.")
    elif not has_encoder:
        speaker = _new_speaker(qwen, lm, hparams.train.seed)
        new = {name: tensor for name, tensor in speaker.items() if name not in kept}
        tell(f"{source} lacks {len(new)} speaker tensors, which start fresh: {', '.join(new)}.")
        kept |= new
    return names.to_ours(kept, source)


def _zero_affine(width: int, lm: Lm) -> dict[str, Tensor]:
    """A speaker projection of zeros. The fork's strict `load_state_dict` wants one even where nothing uses it."""
    return {f"{AFFINE}weight": torch.zeros(width, lm.spk_embed_dim), f"{AFFINE}bias": torch.zeros(width)}


def to_theirs(ours: Mapping[str, Tensor], names: Layout, hparams: Hyperparameters) -> dict[str, Tensor]:
    theirs = names.to_theirs(ours)
    theirs[TEXT_HEAD] = theirs[TEXT_EMBEDDING]
    if not hparams.fork:
        return theirs
    width = theirs[TEXT_HEAD].shape[1]
    return _zero_affine(width, hparams.lm) | theirs  # a trained projection replaces the zeros


def sidecar(path: Path) -> dict[str, Any]:
    """A checkpoint's NAME.yaml. Empty if that is missing or is not plain data: the checkpoint is whole without it."""
    try:
        return read_yaml(path.with_suffix(".yaml"))
    except UserError:
        return {}


def _named(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.pt") if NAME.fullmatch(path.stem))


def foreign_sidecars(folder: Path) -> list[Path]:
    """The files that have a sidecar's name, but no checkpoint, and that are not ours."""
    named = [path for path in folder.glob("*.yaml") if NAME.fullmatch(path.stem)]
    return [path for path in named if not path.with_suffix(".pt").exists() and FORMAT_KEY not in sidecar(path)]


def is_checkpoint(path: Path) -> bool:
    try:
        read_file(path)
    except UserError:
        return False
    return True


def _step(path: Path) -> int:
    step = sidecar(path).get("step")
    if isinstance(step, int):
        return step
    try:
        _, _, step = read_file(path)
    except Damaged:
        return 0
    return step


def _companions(path: Path) -> list[Path]:
    return [path.with_suffix(".yaml")]


def folder_of(run_folder: Path) -> CheckpointFolder:
    numbered = r"epoch_\d+_step_(\d+)\.pt"
    return CheckpointFolder(run_folder, numbered, rf"({NAME.pattern})\.pt", _step, _companions, "--checkpoint {}")


def ranking_keys(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a run's extra state, or of a sidecar, that says which validation losses compare."""
    return {key: saved[key] for key in (FINGERPRINT, SINCE_STEP) if key in saved}


def ranked(folder: Path) -> dict[Path, float]:
    """The validated checkpoints with their losses, best first. Those from before a change of --cv_data are left out."""
    losses = {}
    since_step = 0
    for path in _named(folder):
        info = sidecar(path)
        results = info.get("loss_dict")
        loss = results.get("loss") if isinstance(results, dict) else None
        if isinstance(loss, float) and math.isfinite(loss) and info.get("tag") == "CV":
            losses[path] = loss
            since_step = max(since_step, info.get(SINCE_STEP, 0))
    if since_step:
        losses = {path: loss for path, loss in losses.items() if _step(path) > since_step}
    return dict(sorted(losses.items(), key=lambda item: item[1]))


def choose(path: Path) -> Path:
    """The checkpoint that a user means: a file itself, or a folder's best, else its llm.pt, else its newest."""
    if not path.is_dir():
        return path
    steps = folder_of(path).found()
    newest_first = sorted(steps, key=lambda checkpoint: -steps[checkpoint])
    candidates = [*ranked(path), *path.glob("llm.pt"), *newest_first]
    if candidates:
        return candidates[0]
    raise UserError(f"{path} holds no llm.pt, init.pt or epoch_*.pt.")


def save(path: Path, content: Mapping[str, Any]) -> None:
    with files.atomic(path) as temporary, open(temporary, "wb") as file:
        torch.save(dict(content), file)


def write(path: Path, tensors: Mapping[str, Tensor], info: Mapping[str, Any]) -> None:
    """Saves a checkpoint with `info` as its sidecar. That goes first, so that no checkpoint is ever without one."""
    stamp = {"save_time": time.strftime("%d/%m/%Y %H:%M:%S"), FORMAT_KEY: FORMAT}
    files.write_text(path.with_suffix(".yaml"), yaml.safe_dump({**info, **stamp}, allow_unicode=True))
    save(path, {**tensors, "epoch": info["epoch"], "step": info["step"]})


def mark_best(folder: Path, losses: Mapping[Path, float]) -> None:
    """Names the first of `losses`, as `ranked` orders them, in best.json."""
    if losses:
        best = next(iter(losses))
        files.write_json(folder / BEST, {"format": FORMAT, "checkpoint": best.name, "val_loss": losses[best]})
    else:
        files.remove(folder / BEST)


def prune(folder: Path, losses: Mapping[Path, float], keep: int, given: Path | None) -> None:
    """Of our own whole-epoch checkpoints, leaves the `keep` newest and the `keep` best, and the user's --checkpoint."""
    ours = [path for path in _named(folder) if path.stem.endswith("whole") and FORMAT_KEY in sidecar(path)]
    best = list(losses)[:keep]
    checkpoints.prune(sorted(ours, key=_step), keep=keep, spare=[*best, given], companions=_companions)


def read_state(path: Path, qwen: DecoderConfig, hparams: Hyperparameters, tell: Callable[[str], Any]) -> State:
    """A checkpoint to resume. It has no optimizer state, and the run goes on with the next epoch."""
    theirs, epoch, step = read_file(path)
    hparams = replace(hparams, lm=fitted(hparams.lm, theirs))
    weights = to_ours(theirs, qwen, hparams, path, tell)
    return State(weights, step=step, position=(epoch + 1) * EPOCH, extra_state=ranking_keys(sidecar(path)))
