"""The trainer's flags. A value comes from the flag, else the YAML, else the size's preset, else the checkpoint that
the run goes on from, else the default."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError, nearest
from common.cli.flags import build, find_config, keys_of, option
from common.cli.options import RunOptions, report_to_option, text_encoding_option
from common.cli.yaml_file import Section, read_yaml, subsection
from common.data.dropped import max_bad_share_option

PRESETS = Path(__file__).parent / "presets"
SIZES = ("cpu", "tiny", "small", "base", "medium", "large", "xl")
WIDTHS = ("d_model", "n_heads", "n_layers", "d_ff")
MAX_STEP_WINDOWS = 2**20
SECTIONS = ("model", "data", "training", "logging")
WITHOUT_EFFECT = {
    "name": "it only names the config",
    "vocab_size": "the encoding decides",
    "use_flash_attention": "attention is always fused",
    "gradient_checkpointing": "activation checkpointing is on when memory needs it, or with --recompute",
    "use_deepspeed": "--engine fsdp shards the model",
}


@dataclass(frozen=True)
class Presets:
    """The config."""

    model_size: str | None = option(None, "The size. Default: base.", choices=SIZES, key="size")
    config_file: str | None = option(None, "A YAML file, or a preset's name.", aliases=["--config"], value="FILE")


@dataclass(frozen=True)
class Shape:
    """The model."""

    d_model: int = option(768, "The hidden size.", least=2, most=2**15, value="SIZE")
    n_heads: int = option(12, "Attention heads.", least=1)
    n_layers: int = option(12, "Blocks.", least=1, most=1000)
    d_ff: int = option(3072, "The intermediate size is two thirds of this.", least=2, most=2**18, value="SIZE")
    dropout: float = option(0.1, "On embeddings, attention and feed-forward outputs.", least=0, most=0.99)
    tie_weights: bool = option(True, "The head is the embedding.")
    init_std: float = option(0.02, "The standard deviation of new matrices.", least=0, most=10)

    def __post_init__(self) -> None:
        if self.d_model % (2 * self.n_heads):
            raise UserError(f"d_model ({self.d_model}) must be n_heads ({self.n_heads}) times an even head size.")


@dataclass(frozen=True)
class Data:
    """The data."""

    data_dir: Path = option(Path("data/lakh_midi"), "MIDI files, at any depth.")
    session_dir: Path | None = option(None, "Session JSON files, at any depth.")
    session_blend_ratio: float = option(0.5, "The share of training samples from sessions.", least=0, most=1)
    cache_dir: Path = option(Path("cache"), "Where tokenised files are kept.")
    encoding: str = option(
        "multitrack-v1",
        "multitrack-v2 also learns to rewrite bars from what follows them; original is MODEL-W's 434 tokens.",
        choices=("multitrack-v1", "multitrack-v2", "original"),
    )
    max_seq_len: int = option(
        2048, "Tokens in a window; songs are cut at bars to fit.", least=32, most=2**17, value="TOKENS"
    )
    min_seq_len: int = option(64, "Songs of fewer tokens are skipped.", least=0, value="TOKENS")
    train_split: float = option(
        0.95, "The share of songs that train; the rest validate.", least=0, most=1, value="SHARE"
    )
    num_workers: int = option(8, "Processes that tokenise and load.", least=0)
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()
    midi_reading: str = option(
        "played",
        "played heeds legato repeats, the pedal, drum parts and whole mood words; plain is MODEL-W's way (multitrack).",
        choices=("played", "plain"),
    )

    @property
    def folders(self) -> dict[str, Path]:
        """The folder of each kind of data that the blend uses."""
        session_ratio = self.session_blend_ratio if self.session_dir else 0
        folders = {}
        if session_ratio < 1:
            folders["midi"] = self.data_dir
        if self.session_dir and session_ratio > 0:
            folders["session"] = self.session_dir
        return folders


@dataclass(frozen=True)
class Augmentation:
    """Augmentation."""

    pitch_augment: bool = option(True, "Transpose half of the samples; drums stay.")
    pitch_range: tuple[int, int] = option((-6, 6), "The lowest and highest shift, in semitones.", least=-127, most=127)
    tempo_augment: bool = option(True, "Change the tempo of half of the samples.")
    tempo_range: tuple[float, float] = option((0.8, 1.2), "The lowest and highest factor.", least=0.01, most=100)
    label_dropout: float = option(
        0.2, "How often each optional label is hidden, so that prompts may omit it (multitrack).", least=0, most=1
    )
    infill_share: float = option(
        0.5, "The share of windows whose last bars are moved to the front (multitrack-v2).", least=0, most=1
    )

    def __post_init__(self) -> None:
        for name, (low, high) in (("pitch_range", self.pitch_range), ("tempo_range", self.tempo_range)):
            if low > high:
                raise UserError(f"{name} is {low} to {high}, but the lower value must come first.")


@dataclass(frozen=True)
class Train:
    """Training."""

    batch_size: int = option(32, "Windows in a micro-batch of one process.", least=1, most=2**16)
    gradient_accumulation_steps: int = option(4, "Micro-batches a step and process.", least=1)
    learning_rate: float = option(3e-4, "The peak lr.", least=1e-12, value="LR")
    min_learning_rate: float | None = option(
        None, "The lr at the end. Default: a tenth of the peak.", least=0, value="LR"
    )
    warmup_steps: int = option(2000, "Steps of linear warm-up.", least=0)
    warmup_type: str = option(
        "linear", "Both mean a linear rise and a cosine fall.", choices=("linear", "cosine"), idle=True
    )
    max_steps: int = option(100000, "Optimizer steps.", least=1)
    weight_decay: float = option(0.1, "Of matrices and the embedding.", least=0)
    grad_clip: float = option(1.0, "The largest gradient norm; 0 is off.", least=0, value="NORM")
    use_amp: bool = option(True, "false is --precision fp32.")
    seed: int = option(42, "Of weights, order, augmentation and dropout.", least=0, most=2**63 - 1)
    checkpoint_dir: Path = option(Path("checkpoints"), "The output folder.")
    resume: Path | None = option(None, "A checkpoint to go on from, ours or MODEL-W's.")
    save_every: int = option(5000, "Steps between checkpoints.", least=1)
    eval_every: int = option(1000, "Steps between validations.", least=1)
    log_every: int = option(100, "Steps between log lines.", least=1)
    early_stopping: bool = option(False, "Stop when validation no longer improves.")
    early_stopping_patience: int = option(10, "Validations without a new best before that.", least=1)
    wandb_project: str | None = option("model-w", "For Weights & Biases, if it is installed; '' is off.")
    wandb_run_name: str | None = option(None, "The run's name there.")
    report_to: tuple[str, ...] | None = report_to_option("wandb")

    def __post_init__(self) -> None:
        windows = self.batch_size * self.gradient_accumulation_steps
        if windows > MAX_STEP_WINDOWS:
            raise UserError(
                f"batch_size x gradient_accumulation_steps is {windows:,} windows a step and process, "
                f"over the limit of {MAX_STEP_WINDOWS:,}."
            )

    def kept_checkpoints(self, validates: bool) -> int:
        """The most checkpoints that a run leaves. None is pruned, and each validation may save a new best."""
        count = self.max_steps // self.save_every + 1
        if validates:
            count += self.max_steps // self.eval_every - self.max_steps // math.lcm(self.save_every, self.eval_every)
        return count


GROUPS = (Presets, Shape, Data, Augmentation, Train)


def _sections(path: Path, warnings: list[str]) -> list[Section]:
    """A config's sections; a key counts in any of them. The data's max_seq_len comes before the model's."""
    root = read_yaml(path)
    named = {name: subsection(root, name) for name in SECTIONS}
    data = named.pop("data")
    sections = [data, subsection(data, "augmentation"), *named.values(), root]

    # Tell the user of each key that does nothing.
    known = keys_of(*GROUPS) - {"config_file"}
    for section in sections:
        for key in section:
            is_subsection = (section is root and key in SECTIONS) or (section is data and key == "augmentation")
            if key in WITHOUT_EFFECT:
                warnings.append(f"{section.where(key)}: {key} has no effect here: {WITHOUT_EFFECT[key]}.")
            elif key not in known and not is_subsection:
                warnings.append(f"{section.where(key)}: {key} is not used.{nearest(key, [*known, *SECTIONS])}")
    return sections


class Settings:
    """All settings of a run. `inherited` are the values of the checkpoint that it goes on from."""

    def __init__(self, flags: argparse.Namespace, inherited: Mapping[str, Any] | None = None) -> None:
        self.flags = flags
        self.warnings: list[str] = []
        given = build(Presets, flags)

        # Where to look for a value that no flag gives. An earlier layer wins.
        layers: list[Mapping[str, Any]] = []
        if given.config_file:
            layers += _sections(find_config(given.config_file, PRESETS), self.warnings)
        size = build(Presets, flags, *layers).model_size
        if size:
            preset = _sections(PRESETS / f"{size}.yaml", self.warnings)
            if given.model_size:  # a flag, so its widths beat the YAML's
                widths = {}
                for section in preset:
                    widths.update({key: section[key] for key in WIDTHS if key in section})
                layers.insert(0, widths)
            layers += preset
        layers.append(inherited or {})
        if "WANDB_PROJECT" in os.environ:
            layers.append({"wandb_project": os.environ["WANDB_PROJECT"]})

        self.shape = build(Shape, flags, *layers)
        self.data = build(Data, flags, *layers)
        self.augmentation = build(Augmentation, flags, *layers)
        self.train = build(Train, flags, *layers)
        self.options = build(RunOptions, flags)
        if not self.train.use_amp and self.options.precision == "auto":
            self.options = replace(self.options, precision="fp32")
