"""Opens a checkpoint, with the Qwen config, tokenizer and training config that belong to it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from common.cli import log
from common.cli.errors import UserError
from common.cli.flags import as_data
from common.infer.inference import inference_shapes, open_for_inference
from common.io.outputs import json_with
from common.io.text import read_json_object
from common.models import hf
from common.models.codec import CodecSpec
from common.models.config import DecoderConfig
from common.models.fused_decoder import PLAIN
from quintet_kernels import Plan
from speech_llm.compat import checkpoint
from speech_llm.compat.config import Config, Hyperparameters, preset_json, read_config
from speech_llm.data.tokenizer import byte_tokenizer, keeps_ids, read_tokenizer
from speech_llm.models.fused import FusedSpeechModel, build_model
from speech_llm.settings import ModelFlags

FILE = "speech_llm.json"  # a Setup, beside a run's checkpoints
FORMAT = 1
is_setup = json_with("recipe", "qwen", "tokenizer")
# What a CosyVoice release has beside its llm.pt.
QWEN_FOLDERS = ("CosyVoice-BlankEN", "qwen")
CONFIGS = ("config.yaml", "cosyvoice2.yaml")


@dataclass(frozen=True)
class Setup:
    """The hyperparameters, Qwen's config and the tokenizer: all that a checkpoint needs beside its tensors."""

    hparams: Hyperparameters
    qwen_json: dict[str, Any]
    tokenizer: Tokenizer
    codec_checksum: str = ""  # of the weights that made the training tokens, if their files record it

    @property
    def qwen(self) -> DecoderConfig:
        return hf.decoder_config(self.qwen_json, "Qwen's config.json")

    @property
    def codec(self) -> CodecSpec:
        return replace(self.hparams.codec.spec, checksum=self.codec_checksum)

    @staticmethod
    def of(config: Config) -> Setup:
        model_size = config.hparams.backbone.model_size
        if model_size:
            tokenizer = read_tokenizer(config.tokenizer) if config.tokenizer else byte_tokenizer()
            return Setup(config.hparams, preset_json(model_size, tokenizer.get_vocab_size()), tokenizer)
        folder = config.needs_qwen()
        _, qwen_json = hf.read_config(folder)
        return Setup(config.hparams, qwen_json, read_tokenizer(config.tokenizer or folder))

    def as_text(self) -> str:
        parts = {"recipe": as_data(self.hparams), "qwen": self.qwen_json, "tokenizer": self.tokenizer.to_str()}
        return json.dumps({"format": FORMAT, **parts, "codec_checksum": self.codec_checksum}, ensure_ascii=False) + "\n"

    @staticmethod
    def read(path: Path) -> Setup:
        data = read_json_object(path)
        if data.get("format") != FORMAT:
            raise UserError(f"{path} has format {data.get('format')}, but this Quintet reads {FORMAT}. Upgrade it.")
        try:
            hparams = Hyperparameters.from_data(data["recipe"])
            return Setup(hparams, data["qwen"], Tokenizer.from_str(data["tokenizer"]), data.get("codec_checksum", ""))
        except Exception as error:  # the tokenizer's library raises plain Exception
            raise UserError(f"{path} is damaged: {error}.") from None


def find_setup(folder: Path, qwen: Path | None, config: str | None) -> Setup:
    """From the flags, else from our own file in `folder`, else from what a CosyVoice release has there."""
    if (folder / FILE).exists():
        setup = Setup.read(folder / FILE)
        if qwen:
            qwen_json = setup.qwen_json if setup.hparams.backbone.model_size else hf.read_config(qwen)[1]
            tokenizer = read_tokenizer(qwen)
            if not keeps_ids(tokenizer, setup.tokenizer):
                raise UserError(
                    f"{qwen} has another tokenizer than the one that the model was trained with, which is in "
                    f"{folder / FILE}. Leave out --qwen_pretrain_path."
                )
            setup = replace(setup, qwen_json=qwen_json, tokenizer=tokenizer)
        if config:
            hparams = replace(read_config(config).hparams, codec=setup.hparams.codec, backbone=setup.hparams.backbone)
            setup = replace(setup, hparams=hparams)
        return setup

    if not qwen:
        candidates = (folder / name for name in QWEN_FOLDERS)
        qwen = next((path for path in candidates if path.is_dir()), None)
    if not config:
        candidates = (folder / name for name in CONFIGS)
        config = next((str(path) for path in candidates if path.is_file()), None)
    if config is None:
        log.note(f"No config lies in {folder}, so the preset `config` is used; --config names another.")
    return Setup.of(read_config(config or "config", qwen))


def read_model(path: Path, qwen: Path | None, config: str | None) -> tuple[dict[str, torch.Tensor], Setup]:
    """The weights and their setup. The file decides whether there is a speaker encoder, and all sizes outside Qwen."""
    path = checkpoint.choose(path)
    theirs, _, _ = checkpoint.read_file(path)
    setup = find_setup(path.parent, qwen, config)

    # Fit the config to the tensors.
    speaker_bias = theirs.get(f"{checkpoint.ENCODER}output_proj.bias")
    lm = replace(
        checkpoint.fitted(setup.hparams.lm, theirs),
        speech_token_size=len(theirs["llm_decoder.weight"]) - 3,
        use_speaker_encoder=speaker_bias is not None,
        spk_embed_dim=setup.hparams.lm.spk_embed_dim if speaker_bias is None else speaker_bias.numel(),
    )
    setup = replace(setup, hparams=replace(setup.hparams, lm=lm))

    return checkpoint.to_ours(theirs, setup.qwen, setup.hparams, path, log.note), setup


def model_with(weights: Mapping[str, torch.Tensor], setup: Setup, plan: Plan = PLAIN) -> Any:
    """A model in eval mode with fp32 copies of these weights. It is the plain one, unless a `plan` says else."""
    with torch.device("meta"):
        model = build_model(setup.qwen, setup.hparams.lm, plan)
    copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
    model.load_state_dict(copies, assign=True)
    return model.eval()


def for_inference(flags: ModelFlags) -> tuple[FusedSpeechModel, Setup, torch.device]:
    """The model that the flags name, on their device and in their precision."""
    weights, setup = read_model(flags.checkpoint, flags.qwen_pretrain_path, flags.config)
    if flags.codec_model:
        codec = replace(setup.hparams.codec, codec_model=flags.codec_model)
        setup = replace(setup, hparams=replace(setup.hparams, codec=codec))

    def place(device: torch.device, plan: Plan) -> FusedSpeechModel:
        return model_with(weights, setup, plan).to(device).requires_grad_(False)

    shapes = inference_shapes(setup.qwen, classes=setup.hparams.lm.classes)
    opened = open_for_inference(place, flags.device, flags.precision, shapes)
    return opened.model, setup, opened.device
