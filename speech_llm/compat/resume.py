"""Starting and resuming: a run's first weights, its identity, and the checkpoints that it saves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.io import files
from common.models import hf
from common.models.codec import open_codec
from common.resume.search import Record, Resume
from common.resume.state import State
from common.train.loop import Trainer
from common.train.run import Run
from common.train.validation import FINGERPRINT, BestScore
from speech_llm.compat import checkpoint
from speech_llm.compat.config import preset_json
from speech_llm.data.cache import FORMAT
from speech_llm.data.opening import separates_sets
from speech_llm.data.selection import Utterances
from speech_llm.data.tokenizer import keeps_ids
from speech_llm.infer import loading
from speech_llm.infer.loading import Setup
from speech_llm.models.lora import Adaptation
from speech_llm.models.model import embedding_from_codec
from speech_llm.settings import Flags, Settings

# The fields of the decoder's config, and of the config's llm, that a resumed run must match.
QWEN_KEYS = (
    *("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "head_size", "intermediate_size", "rope_theta"),
    *("rope_scaling", "eps", "qkv_bias", "out_bias", "ffn_bias", "qk_norm", "tied", "attention_dropout", "init_std"),
)
LM_KEYS = ("speech_token_size", "use_speaker_encoder", "spk_embed_dim", "speaker_width", "speaker_blocks")


def upgrade(record: Record) -> None:
    """Gives the resume state of an earlier release today's keys."""
    identity = record["run"]["identity"]
    renamed = {
        "width": "hidden_size",
        "hidden": "intermediate_size",
        "LoRA's scale": "lora_scale",
        "the checksum of the frozen weights": "frozen_weights",
    }
    for old, new in renamed.items():
        identity.setdefault(new, identity.pop(old, None))
    for constant in ("ffn_eps", "embedding_dropout", "ffn_dropout"):
        identity.pop(constant, None)
    identity.setdefault("separates_sets", False)
    record["notes"].setdefault("index_format", 1)


def how(flags: Flags, setup: Setup) -> Resume:
    def read_progress(path: Path) -> State:
        return checkpoint.read_state(path, setup.qwen, setup.hparams, tell=lambda line: None)

    return Resume(checkpoint.folder_of(flags.model_dir), read_progress, flags.checkpoint, upgrade)


def checkpoint_reader(run: Run, setup: Setup) -> Callable[[Path], State]:
    def read(path: Path) -> State:
        run.log.warn(f"{path} has no optimizer state: Adam starts anew, with the next epoch.")
        return checkpoint.read_state(path, setup.qwen, setup.hparams, run.log.warn)

    return read


def inherit(run: Run, settings: Settings, setup: Setup) -> Setup:
    """The setup in force. The speaker encoder keeps its sizes in the state or the weights that the run starts from."""
    resumed = run.resumed
    lm = setup.hparams.lm
    for warning in settings.config.warnings:
        run.log.warn(warning)
    hidden_size = setup.qwen.hidden_size
    if any(size not in (None, hidden_size) for size in (lm.llm_input_size, lm.llm_output_size)):
        run.log.warn(f"llm_input_size and llm_output_size can only be Qwen's hidden_size, so {hidden_size} is used.")

    weights = resumed.checkpoint or settings.flags.pretrained_model
    if resumed.identity:
        lm = replace(lm, **{key: resumed.identity[key] for key in ("speaker_width", "speaker_blocks")})
    elif weights:
        lm = checkpoint.fitted(lm, checkpoint.read_file(weights)[0])
    setup = replace(setup, hparams=replace(setup.hparams, lm=lm))

    folder = weights.parent if weights else None
    if resumed.state:
        folder = resumed.source_folder
    if folder and loading.is_setup(folder / loading.FILE):
        setup = _with_trained_tokenizer(run, setup, folder / loading.FILE)
    return setup


def _with_trained_tokenizer(run: Run, setup: Setup, path: Path) -> Setup:
    """Trained weights keep their codec, and their tokenizer if the given one would give their ids to other text."""
    trained = Setup.read(path)
    setup = replace(setup, codec_checksum=trained.codec_checksum)
    if keeps_ids(setup.tokenizer, trained.tokenizer):
        return setup
    run.log.warn(f"The model was trained with another tokenizer than the given one, and keeps its own, from {path}.")
    size = setup.hparams.backbone.model_size
    qwen_json = preset_json(size, trained.tokenizer.get_vocab_size()) if size else setup.qwen_json
    return replace(setup, qwen_json=qwen_json, tokenizer=trained.tokenizer)


def first_weights(run: Run, settings: Settings, setup: Setup) -> dict[str, Tensor]:
    """The weights of a new run: --pretrained_model's, none for a size preset, or else Qwen's without its text head."""
    path = settings.flags.pretrained_model
    if path:
        tensors, _, _ = checkpoint.read_file(path)
        return checkpoint.to_ours(tensors, setup.qwen, setup.hparams, path, run.log.warn)
    speech = {}
    if setup.hparams.backbone.codec_embeddings:
        vectors = open_codec(setup.codec, torch.device("cpu"), "codec_embeddings").code_vectors()
        shape = (setup.hparams.lm.classes, setup.qwen.hidden_size)
        speech["speech_embedding.weight"] = embedding_from_codec(vectors, shape, setup.hparams.train.seed)
    if setup.hparams.backbone.model_size:
        return speech
    qwen = hf.read_weights(settings.config.needs_qwen(), setup.qwen)
    return speech | {f"llm.{name}": tensor for name, tensor in qwen.items() if name != "head.weight"}


def adaptation(run: Run, settings: Settings, setup: Setup) -> Adaptation | None:
    """LoRA with its base, or None if every weight trains."""
    flags = settings.flags
    if flags.train_type != "lora":
        return None
    if run.resumed.checkpoint:
        raise UserError(
            f"{run.folder} has no resume state, and {run.resumed.checkpoint} holds no adapters. "
            "Pass it as --pretrained_model, with a new --model_dir."
        )
    trained_whole = set(flags.modules_to_save)
    if flags.pretrained_model:
        stored, _, _ = checkpoint.read_file(flags.pretrained_model)
        if not any(name.startswith(checkpoint.ENCODER) for name in stored):  # stock CosyVoice has none
            trained_whole |= {"speaker_encoder", "spk_embed_affine_layer"}
    elif setup.hparams.backbone.codec_embeddings:
        trained_whole.add("speech_embedding")
    base = first_weights(run, settings, setup)
    return Adaptation.of(settings.lora, setup.qwen, setup.hparams.lm, base, trained_whole)


def identity(run: Run, setup: Setup, training: Utterances, adaptation: Adaptation | None) -> dict[str, Any]:
    """The model's sizes, the data and its order, and under LoRA the frozen weights, which no resume state holds."""
    hparams = setup.hparams
    return {
        **{key: getattr(setup.qwen, key) for key in QWEN_KEYS},
        **{key: getattr(hparams.lm, key) for key in LM_KEYS},
        **as_data(hparams.batching),
        "train_data": training.fingerprint,
        "separates_sets": separates_sets(run),
        "seed": hparams.train.seed,
        "frames_per_token": hparams.frames_per_token,
        "lora_scale": adaptation.lora.scale if adaptation else None,
        "frozen_weights": adaptation.checksum() if adaptation else None,
    }


class CheckpointWriter:
    """Saves checkpoints as the original does, marks the best, and prunes. Under LoRA they are of the merged model."""

    def __init__(self, trainer: Trainer, flags: Flags, setup: Setup, adaptation: Adaptation | None) -> None:
        self.trainer = trainer
        self.run = trainer.run
        self.flags = flags
        self.setup = setup
        self.adaptation = adaptation
        self.layout = checkpoint.layout(setup.qwen, setup.hparams.lm)

    def begin(self, validation: Utterances) -> None:
        """Describes the model in the run's folder, and saves init.pt if the run is new."""
        run = self.run
        step = self.trainer.progress.step
        extra_state = self.trainer.extra_state
        extra_state["index_format"] = FORMAT
        has_other_validation = extra_state.get(FINGERPRINT, validation.fingerprint) != validation.fingerprint
        BestScore(extra_state).measure_on(validation.fingerprint, run, step)
        run.group.on_main(lambda: self._arrange_folder(has_other_validation))
        if step == 0 and not run.group.on_main((run.folder / "init.pt").exists):
            self.save("init", epoch=-1, results={})
            self.trainer.saver.finish()

    def _arrange_folder(self, has_other_validation: bool) -> None:
        """Writes speech_llm.json and best.json. What the run would replace or prune goes to superseded/ first."""
        run = self.run
        folder = run.folder
        losses = checkpoint.ranked(folder)
        setup_file = folder / loading.FILE
        if loading.is_setup(setup_file) and (run.archive.path or (has_other_validation and losses)):
            files.link(setup_file, run.archive.place(setup_file))  # so that the superseded checkpoints load
        if has_other_validation and losses:
            best = next(iter(losses))
            for path in (best, best.with_suffix(".yaml")):
                files.link(path, run.archive.place(path))
            run.log.info(f"{best.name} is kept in {run.archive.path}.")

        foreign = checkpoint.foreign_sidecars(folder)
        for path, is_ours in ((setup_file, loading.is_setup), (folder / checkpoint.BEST, checkpoint.is_best_mark)):
            if path.exists() and not is_ours(path):
                foreign.append(path)
        for path in folder.glob("samples/step_*_*.wav"):
            number = path.stem.split("_")[1]
            if number.isdecimal() and int(number) > self.trainer.progress.step:
                foreign.append(path)
        for path in foreign:
            path.rename(run.archive.place(path))
        if foreign:
            run.log.info(f"{len(foreign)} files that this run would replace are kept in {run.archive.path}.")
        files.write_text(setup_file, self.setup.as_text())
        checkpoint.mark_best(folder, losses)

    def save(self, name: str, epoch: int, results: dict[str, float]) -> None:
        """Saves NAME.pt, with the validation `results` in its sidecar."""
        hparams = self.setup.hparams
        folder = self.run.folder
        sidecar = {
            **as_data(self.flags, hparams.train),
            **checkpoint.ranking_keys(self.trainer.extra_state),
            "epoch": epoch,
            "loss_dict": results,
            "tag": "CV" if results else "TRAIN",
        }

        def write(state: State) -> None:
            weights = self.adaptation.merged(state.weights) if self.adaptation else state.weights
            progress = {"step": state.step, "lr": self.trainer.job.optimizer.lr_schedule(state.step)}
            checkpoint.write(
                folder / f"{name}.pt", checkpoint.to_theirs(weights, self.layout, hparams), sidecar | progress
            )
            losses = checkpoint.ranked(folder)
            checkpoint.mark_best(folder, losses)
            checkpoint.prune(folder, losses, self.flags.keep_epochs, self.run.resumed.given)
            self.run.log.info(f"Saved {folder / name}.pt")

        self.trainer.save(write)
