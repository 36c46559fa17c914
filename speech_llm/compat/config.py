"""The hyperparameters of the model, its data and its training, as read from the original's config."""

from __future__ import annotations

import argparse
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.cli.errors import UserError, intended, nearest
from common.cli.flags import as_data, build, convert, find_config, keys_of, option
from common.cli.yaml_file import Section, subsection
from common.models.codec import MIMI_BOOK_SIZE, CodecSpec, absolute_model
from speech_llm.compat.hyperyaml import Call, Document

PRESETS = Path(__file__).parent.parent / "presets"
SPEAKER_GROUPS = 32
REFERENCE_STAGE = "extract_reference_mel_from_speech"
STAGES = ("tokenize", "filter", "resample", REFERENCE_STAGE, "shuffle", "sort", "batch", "individual_file_opener")
IDLE_STAGES = ("parquet_opener", "compute_fbank", "compute_whisper_fbank", "parse_embedding", "padding")
# Read by hand below, or without effect on the language model.
OTHER_KEYS = {"llm", "sampling", "feat_extractor", "sample_rate", "optim_conf", "scheduler_conf", "total_iters"}
OTHER_KEYS |= {"speaker_encoder_config", "speaker_encoder_path", "max_conditioning_inputs", "token_latent_ratio"}

COSYVOICE_TOKENS_PER_SECOND = 25
COSYVOICE_SUFFIX = "_fsq.pt"

# Hidden size, layers, heads, key/value heads and intermediate size. `large` has the shape of Qwen2.5-0.5B.
SIZES = {
    "tiny": (128, 3, 4, 2, 384),
    "small": (384, 8, 6, 2, 1536),
    "base": (768, 12, 12, 4, 3072),
    "large": (896, 24, 14, 2, 4864),
}


@dataclass(frozen=True)
class CodecChoice:
    """The codec; the values under the config's llm come before these defaults.

    Mimi gives a code of each book for every frame. They are interleaved, and code c of book b is token 2048 b + c.
    """

    codec: str = option("cosyvoice2", "Whose tokens are used.", choices=("cosyvoice2", "mimi"))
    codebooks: int | None = option(None, "Mimi's books, each 12.5 tokens a second. Default: 2.", least=1, most=32)
    codec_model: str | None = option(None, "Mimi's hub id or folder. Default: kyutai/mimi.", value="MODEL")

    def __post_init__(self) -> None:
        if not self.is_mimi and (self.codebooks or self.codec_model):
            raise UserError("codebooks and codec_model are settings of Mimi. Add --codec mimi, or leave them out.")

    @property
    def is_mimi(self) -> bool:
        return self.codec == "mimi"

    @property
    def books(self) -> int:
        """The tokens in one frame."""
        if self.is_mimi:
            return self.codebooks or 2
        return 1

    @property
    def spec(self) -> CodecSpec:
        return CodecSpec(self.codec, self.books, self.codec_model)

    @property
    def suffix(self) -> str:
        """The suffix of a recording's token file. Each codec has its own, so that one corpus serves them all."""
        return f"_{self.spec.label}.pt" if self.is_mimi else COSYVOICE_SUFFIX


@dataclass(frozen=True)
class Backbone:
    """The first weights of a new model; the values under the config's llm come before these defaults."""

    model_size: str | None = option(
        None, "Random weights of this size. Text is read as bytes, unless a Qwen folder is named.", choices=tuple(SIZES)
    )
    codec_embeddings: bool = option(False, "Start the speech embedding from Mimi's codebook vectors, not at random.")


def preset_json(model_size: str, vocab_size: int) -> dict[str, Any]:
    """A size preset as Qwen2's config.json."""
    hidden_size, layers, heads, kv_heads, intermediate_size = SIZES[model_size]
    return {
        "model_type": "qwen2",
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate_size,
        "tie_word_embeddings": True,
        "initializer_range": hidden_size
        ** -0.5,  # the speech embeddings start at unit variance, and the layers must keep up
    }


@dataclass(frozen=True)
class Lm:
    """The language model: the arguments of the config's `llm`."""

    speech_token_size: int = option(6561, "Codes of the speech tokenizer.", least=1, most=2**20)
    mix_ratio: tuple[int, int] = option((5, 15), "Text and speech tokens in a bistream block.", least=1)
    length_normalized_loss: bool = True
    lsm_weight: float = option(0.0, "Label smoothing.", least=0, most=1)
    use_speaker_encoder: bool = False
    spk_embed_dim: int = option(192, "Size of the speaker vector.", least=1, most=2**14)
    speaker_width: int = option(512, "Of a new speaker encoder.", least=SPEAKER_GROUPS, most=2**14)
    speaker_blocks: int = option(6, "Of a new speaker encoder.", least=1, most=1000)
    llm_input_size: int | None = None
    llm_output_size: int | None = None

    @property
    def classes(self) -> int:
        """The speech codes, then EOS, MASK and FILL."""
        return self.speech_token_size + 3

    @property
    def mask_token(self) -> int:
        """The input in place of a dropped token. CosyVoice2 has this token and never uses it."""
        return self.speech_token_size + 1


@dataclass(frozen=True)
class Sampling:
    """Sampling; the config's values come before these defaults."""

    top_p: float = option(
        0.8, "Draw from the likeliest tokens up to this total probability.", least=0, most=1, value="MASS"
    )
    top_k: int = option(
        25, "Draw from at most this many tokens; 1 with --win_size 0 is greedy.", least=1, value="TOKENS"
    )
    win_size: int = option(10, "How many recent tokens are searched for a repeat; 0 is off.", least=0)
    tau_r: float = option(
        0.1, "A token that fills this share of them is drawn again, from all tokens.", least=0, value="SHARE"
    )


@dataclass(frozen=True)
class Limits:
    """The limits on utterances: the `filter` and `resample` stages."""

    min_length: float = 10  # in frames of 10 ms
    max_length: float = 10240
    token_min_length: int = 1
    token_max_length: int = 200
    min_output_input_ratio: float = 0.0005
    max_output_input_ratio: float = 1.0
    resample_rate: int = option(22050, "The rate that mels are made at.", least=1000, most=192_000)
    min_sample_rate: int = 16000


@dataclass(frozen=True)
class Crop:
    """The reference crops that the speaker encoder hears."""

    min_length: float = option(2.0, "Seconds.", least=0.1)
    max_length: float = option(6.0, "Seconds.", least=0.1)
    num_crops: int = option(2, "Crops of each utterance.", least=1, most=64)
    training: bool = True


@dataclass(frozen=True)
class Mel:
    """The mel spectrogram of those crops."""

    n_fft: int = option(1920, "Samples.", least=2, most=2**16)
    num_mels: int = option(80, "Bands; the speaker encoder takes 80.", choices=(80,))
    sampling_rate: int = option(24000, "Hz.", least=1000)
    hop_size: int = option(480, "Samples.", least=1)
    win_size: int = option(1920, "Samples.", least=2)
    fmin: float = 0.0
    fmax: float | None = 8000.0
    center: bool = False


@dataclass(frozen=True)
class Batching:
    """Batches; the config's values come before these defaults."""

    batch_type: str = option("static", "dynamic fills a batch by length.", choices=("static", "dynamic"))
    batch_size: int = option(16, "Utterances in a static batch.", least=1)
    max_frames_in_batch: int = option(
        12000, "Limit of longest x count in a dynamic batch, in frames.", least=1, value="FRAMES"
    )
    sort_size: int = option(500, "Utterances that are sorted by length together.", least=1)


@dataclass(frozen=True)
class Train:
    """Training; the config's train_conf comes before these defaults."""

    optim: str = option("adamw", "The optimizer.", choices=("adam", "adamw"))
    lr: float = option(5e-5, "The peak learning rate.", least=0)
    betas: tuple[float, float] = option((0.9, 0.999), "Adam's betas.", least=0, most=0.999999)
    eps: float = option(1e-8, "Adam's epsilon.", least=1e-30, most=1)
    weight_decay: float | None = option(None, "Of all parameters. Default: 0.01 for adamw, 0 for adam.", least=0)
    scheduler: str = option("constantlr", "constantlr or warmuplr; only a stock CosyVoice config heeds it.")
    warmup_steps: int = option(500, "Updates over which the lr rises.", least=0)
    max_epoch: int = option(2000, "Epochs.", least=1)
    grad_clip: float = option(1.0, "Limit of the gradient's norm; 0 is off.", least=0, value="NORM")
    accum_grad: int = option(1, "Batches of each rank in an update.", least=1, most=2**20, value="BATCHES")
    token_dropout: float = option(
        0.0, "Share of the speech inputs that are hidden, so that the model must read the text.", least=0, most=0.99
    )
    log_interval: int = option(5, "Batches between log lines.", least=1, value="BATCHES")
    save_per_step: int = option(
        2000, "Updates between checkpoints, beside those of epochs; 0 or less is never.", value="STEPS"
    )
    seed: int = option(1986, "Of new weights, data order, crops, layouts and token dropout.", least=0, most=2**63 - 1)


@dataclass(frozen=True)
class Hyperparameters:
    """All hyperparameters of a config."""

    lm: Lm
    sampling: Sampling
    limits: Limits
    crop: Crop
    mel: Mel
    batching: Batching
    train: Train
    fork: bool  # a config of learnable-speech, not of stock CosyVoice
    codec: CodecChoice = CodecChoice()
    backbone: Backbone = Backbone()

    @property
    def frames_per_token(self) -> int:
        """The fork batches by latent frames, and stock by mel frames."""
        return 3 if self.fork else 2

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Hyperparameters:
        """The inverse of `as_data`."""
        sections = {}
        for name, kind in typing.get_type_hints(Hyperparameters).items():
            if name != "fork" and name in data:  # an earlier release saved no codec or backbone
                sections[name] = build(kind, None, data[name])
        return Hyperparameters(**sections, fork=data["fork"])


@dataclass(frozen=True)
class Config:
    """A config file: its hyperparameters, the folders that it names, and warnings for the log."""

    hparams: Hyperparameters
    qwen: Path | None
    tokenizer: Path | None
    warnings: tuple[str, ...]
    is_preset: bool  # its filter is then not the user's own choice

    def needs_qwen(self) -> Path:
        if self.qwen is None:
            raise UserError("--qwen_pretrain_path is required, as the config names no Qwen2 folder and no model_size.")
        return self.qwen


def _arguments(value: Any, where: str) -> Section:
    if value is None:
        return Section(where)
    if not isinstance(value, Call) or not isinstance(value.arguments, Section):
        raise UserError(f"{where}: expected a !new: or !name: tag with `key: value` lines under it.")
    return value.arguments


def _inner_arguments(section: Section, key: str) -> Section:
    return _arguments(section.get(key), section.where(key))


def _stages(document: Document) -> dict[str, Section]:
    """The arguments of each stage of `data_pipeline`, by its short name."""
    where = document.top.where("data_pipeline")
    pipeline = document.get("data_pipeline")
    known = STAGES + IDLE_STAGES
    if not isinstance(pipeline, list) or not all(isinstance(stage, Call) for stage in pipeline):
        raise UserError(f"{where}: data_pipeline must be a list of !name: stages.")
    for stage in pipeline:
        if stage.short not in known:
            raise UserError(f"{where}: the stage {stage.name} is not implemented.{nearest(stage.short, known)}")
    return {stage.short: _arguments(stage, where) for stage in pipeline}


def _seed(document: Document, path: Path) -> Section:
    """The argument of a top-level `torch.manual_seed`, as a section with the key `seed`."""
    section = Section(str(path))
    for call in document.top.values():
        if isinstance(call, Call) and call.name == "torch.manual_seed" and isinstance(call.arguments, list):
            arguments = document.resolved(call.arguments)
            if arguments:
                section["seed"] = arguments[0]
    return section


def _check(hparams: Hyperparameters, path: Path) -> None:
    lm = hparams.lm
    mel = hparams.mel
    sample_rate = hparams.limits.resample_rate
    scheduler = hparams.train.scheduler
    if hparams.backbone.codec_embeddings and not hparams.codec.is_mimi:
        raise UserError(f"{path}: codec_embeddings needs --codec mimi. Add that, or pass --codec_embeddings false.")
    if lm.speaker_width % SPEAKER_GROUPS:
        raise UserError(f"{path}: speaker_width must be a multiple of {SPEAKER_GROUPS}.")
    if hparams.crop.min_length > hparams.crop.max_length:
        raise UserError(f"{path}: the reference's min_length is above its max_length.")
    if lm.use_speaker_encoder and mel.center:
        raise UserError(f"{path}: center: True is not implemented.")
    if max(mel.win_size, mel.hop_size) > mel.n_fft:
        raise UserError(f"{path}: win_size and hop_size must be at most n_fft.")
    highest = mel.sampling_rate / 2
    if lm.use_speaker_encoder and not 0 <= mel.fmin < (mel.fmax or highest) <= highest:
        raise UserError(
            f"{path}: the mel's fmin is {mel.fmin} and its fmax {mel.fmax}, but they must rise within 0 to "
            f"{highest:g} Hz, half of its sampling_rate."
        )
    if lm.use_speaker_encoder and sample_rate != mel.sampling_rate:
        raise UserError(f"{path}: resample_rate is {sample_rate}, but the mel's sampling_rate is {mel.sampling_rate}.")
    if not hparams.fork and scheduler not in ("constantlr", "warmuplr"):
        raise UserError(f"{path}: the scheduler {scheduler} is not implemented; use constantlr or warmuplr.")


def _with_codec(hparams: Hyperparameters, codec: CodecChoice) -> Hyperparameters:
    """Mimi decides the number of speech tokens. Its folder is made absolute, as the run records it."""
    if not codec.is_mimi:
        return hparams
    codec = replace(codec, codec_model=absolute_model(codec.codec_model))
    return replace(hparams, codec=codec, lm=replace(hparams.lm, speech_token_size=codec.books * MIMI_BOOK_SIZE))


def read_config(name: str, qwen: Path | None = None, flags: argparse.Namespace | None = None) -> Config:
    """A config by path or preset name. `flags` win over its codec, size, batching and training values."""
    path = find_config(name, PRESETS)
    document = Document(path, {"qwen_pretrain_path": str(qwen)} if qwen else {})
    warnings: list[str] = []

    # Find the three parts that matter: llm, data_pipeline and train_conf.
    where = document.top.where("llm")
    model = document.get("llm")
    if not isinstance(model, Call) or model.short != "Qwen2LM":
        found = model.name if isinstance(model, Call) else "missing, or not a !new: tag"
        raise UserError(f"{where}: llm is {found}; only cosyvoice.llm.llm.Qwen2LM is implemented.")
    llm = _arguments(model, where)
    stages = _stages(document)
    train_conf = document.get("train_conf")
    if not isinstance(train_conf, Section):
        raise UserError(f"{document.top.where('train_conf')}: train_conf must hold `key: value` lines.")

    def stage(name: str) -> Section:
        return stages.get(name, Section())

    def read(kind: Any, *sections: Section, flags: argparse.Namespace | None = None) -> Any:
        """Builds the dataclass `kind`. An unknown key is an error if it looks like a typo, and else a warning."""
        known = keys_of(kind)
        spellings = sorted(known | keys_of(CodecChoice, Backbone))
        for section in sections:
            for key in section:
                if key in spellings or key in OTHER_KEYS:
                    continue
                close = intended(str(key), spellings)
                if close:
                    raise UserError(f"{section.where(key)}: unknown key {key}. Did you mean {close}?")
                warnings.append(f"{section.where(key)}: {key} has no effect here.")
        return build(kind, flags, *sections)

    # Read the hyperparameters.
    seed = _seed(document, path)
    optim_conf = subsection(train_conf, "optim_conf")
    scheduler_conf = subsection(train_conf, "scheduler_conf")
    hparams = Hyperparameters(
        lm=read(Lm, llm),
        sampling=read(Sampling, _inner_arguments(llm, "sampling")),
        limits=read(Limits, stage("filter"), stage("resample")),
        crop=read(Crop, stage(REFERENCE_STAGE)),
        mel=read(Mel, _inner_arguments(stage(REFERENCE_STAGE), "feat_extractor")),
        batching=read(Batching, stage("batch"), stage("sort"), flags=flags),
        train=read(Train, train_conf, optim_conf, scheduler_conf, seed, flags=flags),
        fork="use_speaker_encoder" in llm or "individual_file_opener" in stages,
        backbone=build(Backbone, flags, llm),
    )
    stated_size = hparams.lm.speech_token_size
    hparams = _with_codec(hparams, build(CodecChoice, flags, llm))
    if "speech_token_size" in llm and stated_size != hparams.lm.speech_token_size:
        warnings.append(f"speech_token_size is {hparams.lm.speech_token_size}, as the codec has that many tokens.")
    _check(hparams, path)
    if hparams.fork and hparams.train.scheduler != "constantlr":
        warnings.append(
            f"scheduler {hparams.train.scheduler} has no effect: as in the fork, the lr warms up and stays."
        )

    # Find the folders of Qwen's weights and tokenizer. The flag wins over both.
    pretrain_path = _inner_arguments(llm, "llm").get("pretrain_path")
    token_path = _inner_arguments(stage("tokenize"), "get_tokenizer").get("token_path")
    weights_dir = qwen or convert(pretrain_path or None, Path | None, f"{path}: the Qwen folder")
    tokenizer_dir = qwen or convert(token_path or None, Path | None, f"{path}: the Qwen folder")
    return Config(hparams, weights_dir, tokenizer_dir or weights_dir, tuple(warnings), path.parent == PRESETS)


def flat(hparams: Hyperparameters) -> dict[str, Any]:
    """All values under dotted names, for the banner."""
    values = {}
    for name, section in as_data(hparams).items():
        if isinstance(section, dict):
            for key, value in section.items():
                values[f"{name}.{key}"] = value
    return values
