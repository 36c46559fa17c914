"""MODEL-W's checkpoints, read and written: `checkpoint_stepN.pt` and `best_model.pt`."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch

from common.cli.errors import UserError
from common.cli.flags import build
from common.io import files
from common.io.tensors import Damaged, load_pt, unwrapped
from common.models.config import DecoderConfig
from common.models.layout import Layout, decoder_layout
from common.models.reference import rope_frequencies
from common.resume.checkpoints import CheckpointFolder
from common.resume.state import State
from common.train.optim import AdamW
from modelw.data.encoding import MIN_WINDOW, Encoding
from modelw.data.encoding_original import Original
from modelw.data.tokenizer import from_config, read_tokenizer, with_reading
from modelw.settings import Settings, Shape

BEST = "best_model.pt"
NAMES = {
    "embedding": "embed_tokens.weight",
    "attn_norm": "layers.{n}.attn_norm.weight",
    "qkv": [f"layers.{{n}}.attn.{part}_proj.weight" for part in "qkv"],
    "out": "layers.{n}.attn.out_proj.weight",
    "ffn_norm": "layers.{n}.ff_norm.weight",
    "gate_up": ["layers.{n}.ff.gate_proj.weight", "layers.{n}.ff.up_proj.weight"],
    "down": "layers.{n}.ff.down_proj.weight",
    "norm": "norm.weight",
    "head": "lm_head.weight",
}
# For what MODEL-W or an earlier release saved without these keys.
EARLIER_EXTRA_STATE = {"midi_reading": "plain", "cache_format": 1, "held_out_up_to": None}
# Keys of MODEL-W's config that decide nothing here.
OTHER_CONFIG = {
    "n_tempo_tokens": 32,
    "n_instrument_tokens": 17,
    "n_mood_tokens": 16,
    "use_flash_attention": True,
    "gradient_checkpointing": True,
}


def decoder_config(shape: Shape, vocab_size: int) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=vocab_size,
        hidden_size=shape.d_model,
        layers=shape.n_layers,
        heads=shape.n_heads,
        kv_heads=shape.n_heads,
        head_size=shape.d_model // shape.n_heads,
        intermediate_size=shape.d_ff * 2 // 3,
        eps=torch.finfo(torch.float32).eps,
        tied=shape.tie_weights,
        embedding_dropout=shape.dropout,
        attention_dropout=shape.dropout,
        ffn_dropout=shape.dropout,
        init_std=shape.init_std,
    )


def _groups(layout: Layout) -> list[list[str]]:
    """The optimizer's two groups: the matrices, then the norms."""
    matrices = [name for name, shape in layout.shapes.items() if len(shape) == 2]
    norms = [name for name, shape in layout.shapes.items() if len(shape) == 1]
    return [matrices, norms]


def step_file(folder: Path, step: int) -> Path:
    return folder / f"checkpoint_step{step}.pt"


def _step_of_best(path: Path) -> int:
    try:
        return int(load_pt(path)["global_step"])
    except (Damaged, KeyError, TypeError):
        return 0  # so it is tried last, and its fault is named then


def folder_of(run_folder: Path) -> CheckpointFolder:
    return CheckpointFolder(run_folder, r"checkpoint_step(\d+)\.pt", BEST, _step_of_best, flag="--resume {}")


def locate(path: Path) -> Path:
    """A folder means its best model, or else its newest checkpoint."""
    if not path.exists():
        raise UserError(f"the checkpoint {path} does not exist.")
    if not path.is_dir() or (path / "state.json").is_file():
        return path
    if (path / BEST).exists():
        return path / BEST
    newest = folder_of(path).newest()
    if newest is None:
        raise UserError(f"{path} holds neither {BEST} nor a checkpoint_stepN.pt.")
    return newest


class Checkpoint:
    """A `.pt` file. Ours name their encoding; MODEL-W's is in `tokenizer`, by default the folder beside the file."""

    def __init__(self, path: Path, tokenizer: Path | None = None) -> None:
        path = locate(path)
        saved = load_pt(path)
        self.path = path
        self.saved = saved
        if not isinstance(saved, dict) or "model_state_dict" not in saved or not isinstance(saved.get("config"), dict):
            raise UserError(f"{path} is not a modelw checkpoint: it lacks model_state_dict or config.")
        try:
            self.shape = build(Shape, None, saved["config"])
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        self.max_seq_len = max(MIN_WINDOW, int(saved["config"].get("max_seq_len", 2048)))
        # MODEL-W's own best loss is not taken over, because it was measured on other windows.
        self.extra_state = EARLIER_EXTRA_STATE | saved.get("notes", {})
        self.midi_reading = self.extra_state["midi_reading"]
        self.labels = self.extra_state.get("labels")  # the words that it trained on, by kind, if they are known
        self.programs = self.extra_state.get("programs")  # likewise its instruments, the most used first
        self.encoding = with_reading(self._encoding(tokenizer), self.midi_reading)
        vocab_size = saved["config"].get("vocab_size")
        if vocab_size != len(self.encoding):
            raise UserError(
                f"{path} has {vocab_size} tokens, but the encoding {self.encoding.name} has {len(self.encoding)}. "
                "Put the run's own tokenizer/ folder beside it."
            )
        self.config = decoder_config(self.shape, len(self.encoding))
        self.layout = decoder_layout(self.config, NAMES)

    def _encoding(self, tokenizer: Path | None) -> Encoding:
        given = read_tokenizer(tokenizer) if tokenizer else None
        if "tokenizer_config" in self.saved:
            own = from_config(self.saved["tokenizer_config"], self.path)
            if given and given.vocabulary != own.vocabulary:
                raise UserError(
                    f"--tokenizer_path {tokenizer} is another tokenizer ({given.name}, {len(given)} tokens) than the "
                    f"one that {self.path} was trained with ({own.name}, {len(own)} tokens). Leave the flag out."
                )
            return own
        beside = self.path.parent / "tokenizer"
        return given or (read_tokenizer(beside) if beside.is_dir() else Original())

    @property
    def inherited(self) -> dict[str, Any]:
        """The settings that a run takes from here unless they are given."""
        values = {**dataclasses.asdict(self.shape), "max_seq_len": self.max_seq_len, "encoding": self.encoding.name}
        values["midi_reading"] = self.midi_reading
        scheduler = self.saved.get("scheduler_state_dict") or {}
        if scheduler.get("base_lrs"):
            values["learning_rate"] = scheduler["base_lrs"][0]
        return values

    def weights(self) -> dict[str, torch.Tensor]:
        theirs = unwrapped(self.saved["model_state_dict"], self.path)
        derived = (".rope.inv_freq", "lm_head.weight") if self.config.tied else (".rope.inv_freq",)
        learned = {name: tensor for name, tensor in theirs.items() if not name.endswith(derived)}
        return self.layout.to_ours(learned, self.path)

    def state(self) -> State:
        state = State(self.weights(), step=int(self.saved.get("global_step", 0)), position=self.saved.get("position"))
        optimizer = self.saved.get("optimizer_state_dict")
        if optimizer:
            matrices, norms = _groups(self.layout)
            self.layout.adam_to_ours(optimizer, matrices + norms, state, self.path)
        state.extra_state = dict(self.extra_state)
        return state


def write(settings: Settings, encoding: Encoding, adamw: AdamW, state: State) -> None:
    """Writes `checkpoint_stepN.pt`, which also becomes `best_model.pt` if its step is the best."""
    train = settings.train
    config = decoder_config(settings.shape, len(encoding))
    layout = decoder_layout(config, NAMES)

    # MODEL-W also stores a tied head, and each layer's RoPE frequencies.
    weights = layout.to_theirs(state.weights)
    weights.setdefault("lm_head.weight", weights["embed_tokens.weight"])
    for layer in range(config.layers):
        weights[f"layers.{layer}.attn.rope.inv_freq"] = rope_frequencies(config)
    optimizer, scheduler = layout.optimizer_files(
        state, adamw, _groups(layout), train.learning_rate, train.weight_decay
    )
    saved = {
        "model_state_dict": weights,
        "optimizer_state_dict": optimizer,
        "scheduler_state_dict": scheduler,
        "config": {
            "vocab_size": config.vocab_size,
            "max_seq_len": settings.data.max_seq_len,
            **dataclasses.asdict(settings.shape),
            **OTHER_CONFIG,
        },
        "global_step": state.step,
        "best_val_loss": state.extra_state.get("best_val_loss", math.inf),
        "encoding": encoding.name,
        "tokenizer_config": encoding.config,
        "position": state.position,
        "notes": state.extra_state,
    }
    path = step_file(train.checkpoint_dir, state.step)
    with files.atomic(path) as temporary, open(temporary, "wb") as file:
        torch.save(saved, file)
    if state.extra_state.get("best_step") == state.step:
        files.link(path, path.with_name(BEST))
