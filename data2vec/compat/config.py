"""From a YAML file and overrides to one job's checked settings, and back to the `cfg` of a checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from common.cli.errors import UserError, nearest
from common.cli.flags import as_data, build, convert, find_config, keys_of
from common.cli.yaml_file import read_yaml
from common.io.files import user_path
from data2vec.compat.hydra import Interpolation, Keys, Override, flatten, nest
from data2vec.settings import (
    FINETUNING,
    GROUP,
    GROUPS,
    IMAGE,
    PRETRAINING,
    Decoding,
    Dropouts,
    Masking,
    Network,
    Objective,
    Optimization,
    Output,
)

T = TypeVar("T")
HERE = Path(__file__).parent.parent  # the package's folder
LOG_FILE = "hydra_train.log"
FAIRSEQ_FOLDERS = ("config/v2", "config/vision/finetuning")
# Keys of ours, which fairseq would refuse to find in a checkpoint's `cfg`.
OWN_KEYS = (
    "augment.",
    "probe.",
    "task.image_column",
    "task.label_column",
    "hydra.",
    "model.cls_rows",
    "task.image_bits",
    "task.fairseq_images",
    "task.max_bad_share",
    "optimizer.decay_1d",
    "criterion.loss_weights.",
    "common.report_to",
    "common.comet_project",
)
ALSO_UNUSED = ("hydra.", "job_logging_cfg.", "model.pretrained_model_args", IMAGE + "decoder.final_layer_norm")
MASK_COPIES = ("patch_size", "mask_prob", "mask_prob_adjust", "mask_length", "inverse_mask")
# fairseq keeps some values under two names: {the copy: the key that is read}.
COPIES = {
    PRETRAINING: {
        "optimization.lr": GROUP + "lr_float",
        "task.input_size": IMAGE + "input_size",
        IMAGE + "embed_dim": "model.embed_dim",
        "task.seed": "common.seed",
        "model.seed": "common.seed",
        "model.max_update": "optimization.max_update",
        "task.precompute_mask_config.clone_batch": "model.clone_batch",
        **{f"task.precompute_mask_config.{name}": IMAGE + name for name in MASK_COPIES},
        **{f"model.modalities.{kind}.num_alibi_heads": "model.num_heads" for kind in ("audio", "image", "text")},
        **{f"model.modalities.{kind}.model_depth": "model.depth" for kind in ("audio", "image", "text")},
    },
    FINETUNING: {"optimization.lr": GROUP + "lr_float", "model.data": "task.data"},
}


@functools.cache
def fairseq_keys(kind: str, role: str) -> dict[str, Any]:
    """The `fixed` or `unused` keys of a kind of model, with their values."""
    table = read_yaml(HERE / "fairseq_keys.yaml")
    return {**flatten(table["both"][role], ""), **flatten(table[kind][role], "")}


def values_of(*groups: Any) -> dict[str, Any]:
    """Some groups of settings as plain data, by dotted key."""
    values = {}
    for group in groups:
        for field, value in zip(dataclasses.fields(group), as_data(group).values()):
            values[field.metadata["key"]] = value
    return values


@dataclass(frozen=True)
class Config:
    """One job. `config[Masking]` is that group of settings."""

    kind: str
    groups: Mapping[type, Any]
    given: Keys  # what the file and the overrides say
    file_keys: Keys  # what the file alone says
    notices: tuple[str, ...] = ()

    def __getitem__(self, group: type[T]) -> T:
        return self.groups[group]

    @property
    def values(self) -> dict[str, Any]:
        return values_of(*self.groups.values())

    def as_yaml(self) -> str:
        return yaml.safe_dump(_plain(nest(self.given)), sort_keys=False, allow_unicode=True)

    def as_cfg(self, resolved: Mapping[str, Any]) -> dict[str, Any]:
        """fairseq's nested `cfg`. `resolved` holds the values that are known only once the run has started."""
        values = {**self.values, **resolved}
        unused = {key: self.given.get(key, value) for key, value in fairseq_keys(self.kind, "unused").items()}
        copies = {copy: values[source] for copy, source in COPIES[self.kind].items()}
        copies["optimization.lr"] = [copies["optimization.lr"]]
        theirs = {key: value for key, value in values.items() if not key.startswith(OWN_KEYS)}
        return _plain(nest({**unused, **fairseq_keys(self.kind, "fixed"), **theirs, **copies}))


def _plain(tree: Any) -> Any:
    """A copy that holds only JSON's types."""
    return json.loads(json.dumps(tree, default=str))


def read_config(folder: str | None, name: str) -> tuple[Keys, list[str]]:
    """The keys of a config, and notices. The presets stand in for fairseq's own folders where those are absent."""
    notices = []
    config_dir = None if folder is None else user_path(folder)
    if config_dir is None:
        path = find_config(name, HERE / "presets")
    elif config_dir.is_dir():
        path = config_dir / name
        if not path.is_file():
            path = config_dir / f"{name}.yaml"
        if not path.is_file():
            available = [file.stem for file in config_dir.glob("*.yaml")]
            raise UserError(f"{path} does not exist.{nearest(path.stem, available)}")
    elif config_dir.as_posix().endswith(FAIRSEQ_FOLDERS):
        path = find_config(name, HERE / "presets")
        notices.append(f"There is no folder {config_dir}, so the built-in {path.stem} is used.")
    else:
        raise UserError(f"--config-dir {folder} is not a folder. Leave it out to use a preset.")
    return flatten(read_yaml(path), str(path)), notices


def compose(file_keys: Keys, overrides: Sequence[Override] = (), notices: Sequence[str] = ()) -> Config:
    """One job's checked config, from the file's keys and the command line's overrides."""
    # Apply the overrides to a copy of the file's keys.
    keys = Keys(file_keys.source)
    for key, value in file_keys.items():
        keys.put(key, value, file_keys.where(key))
    for override in overrides:
        override.apply(keys)
    kind = keys.get("model._name")
    if kind not in (PRETRAINING, FINETUNING):
        where = keys.where("model._name")
        raise UserError(f"{where}: model._name is {kind}, but must be {PRETRAINING} or {FINETUNING}.")

    # Resolve ${...} in the keys that are read.
    _normalise(keys, kind)
    unused = _unused_keys(keys, kind)
    default_groups = [group() for group in GROUPS[kind]]
    defaults = {**fairseq_keys(kind, "unused"), **values_of(*default_groups)}
    interpolation = Interpolation(keys, defaults)
    keys.update({key: interpolation.value(key) for key in keys if key not in unused})

    # Refuse what is not implemented, and tell of what is ignored.
    refuse_unimplemented(keys, fairseq_keys(kind, "fixed"))
    notices = [*notices, *_merge_copies(keys, kind)]
    ignored = [key for key in unused if key not in defaults or not _same(keys[key], defaults[key])]
    if ignored:
        notices.append(f"These keys have no meaning here: {', '.join(ignored)}.")

    # Build and check the settings.
    no_dropout = dict.fromkeys(keys_of(Dropouts), 0.0) if kind == FINETUNING else {}
    groups: dict[type, Any] = {group: build(group, None, keys, no_dropout) for group in GROUPS[kind]}
    config = Config(kind, groups, keys, file_keys, tuple(notices))
    _check(config)
    return config


def _normalise(keys: Keys, kind: str) -> None:
    """Gives each value one spelling, and drops those that say nothing."""
    known = _known(kind)
    if isinstance(keys.get("lr_scheduler"), str):
        keys.put("lr_scheduler._name", keys.pop("lr_scheduler"), keys.where("lr_scheduler"))
    betas = keys.get(GROUP + "optimizer.adam_betas")
    if isinstance(betas, str):
        keys[GROUP + "optimizer.adam_betas"] = [beta.strip() for beta in betas.strip("()[]").split(",")]
    for key, value in list(keys.items()):
        empty_group = value in (None, {}) and any(name.startswith(key + ".") for name in known)
        unset_lr = key == GROUP + "lr_float" and value is None
        if value == "???" or empty_group or unset_lr:
            del keys[key]


def _known(kind: str) -> set[str]:
    return {*keys_of(*GROUPS[kind]), *COPIES[kind], *fairseq_keys(kind, "fixed")}


def _unused_keys(keys: Keys, kind: str) -> list[str]:
    """Refuses unknown keys, and returns those of fairseq's that mean nothing here."""
    known = _known(kind)
    meaningless = fairseq_keys(kind, "unused")
    unused = [key for key in keys if key not in known]
    for key in unused:
        if key in meaningless or key.startswith(ALSO_UNUSED):
            continue
        children = sorted(name for name in known if name.startswith(key + "."))
        if children:
            raise UserError(f"{keys.where(key)}: {key} is {keys[key]!r}, but must hold keys, such as {children[-1]}.")
        raise UserError(f"{keys.where(key)}: unknown key {key}.{nearest(key, [*known, *meaningless])}")
    return unused


def _same(value: Any, other: Any) -> bool:
    """Whether two values agree, if one of them may still be the command line's text."""
    try:
        return float(value) == float(other)
    except (TypeError, ValueError, OverflowError):
        return str(value).lower() == str(other).lower()


def refuse_unimplemented(keys: Keys, fixed: Mapping[str, Any]) -> None:
    for key, only in fixed.items():
        if key in keys and not _same(keys[key], only):
            raise UserError(
                f"{keys.where(key)}: {key} is {keys[key]}, which is not implemented. Use {json.dumps(only)}."
            )


def _merge_copies(keys: Keys, kind: str) -> list[str]:
    """Makes one value of two names. The command line wins over the file, and `lr_float` over `optimization.lr`."""
    notices = []
    for copy, source in COPIES[kind].items():
        if copy not in keys:
            continue
        value = keys[copy]
        is_lr = copy == "optimization.lr"
        if is_lr:
            value = convert(value, tuple[float], f"{keys.where(copy)}: {copy}")[0]
        if source not in keys or (keys.typed(copy) and not keys.typed(source)):
            keys.put(source, value, keys.where(copy))
        elif keys.typed(copy) == keys.typed(source) and not _same(value, keys[source]):
            if not is_lr:
                raise UserError(f"{keys.where(copy)}: {copy} is {value}, but {source} is {keys[source]}. Set just one.")
            notices.append(f"{source} is {keys[source]}, and wins over {copy}.")
        del keys[copy]
    return notices


def check_network(net: Network, where: str) -> None:
    if net.size % net.patch:
        raise UserError(f"{where}: input_size is {net.size}, which is not a multiple of patch_size ({net.patch}).")
    if net.hidden_size % net.heads or net.hidden_size % 4:
        raise UserError(
            f"{where}: embed_dim is {net.hidden_size}, but must divide by 4 and by num_heads ({net.heads})."
        )


def _check(config: Config) -> None:
    where = config.given.where
    optimization = config[Optimization]
    if not (optimization.max_update or optimization.max_epoch):
        raise UserError(f"{config.given.source}: set optimization.max_update or optimization.max_epoch.")
    if config.kind == FINETUNING:
        return
    net = config[Network]
    masking = config[Masking]
    decoding = config[Decoding]
    check_network(net, config.given.source)
    top_layers = config[Objective].top_layers
    if top_layers > net.depth:
        key = "model.average_top_k_layers"
        raise UserError(f"{where(key)}: {key} is {top_layers}, but model.depth is only {net.depth}.")
    if net.hidden_size % decoding.groups or decoding.width % decoding.groups:
        raise UserError(
            f"{where(IMAGE + 'decoder.decoder_groups')}: decoder_groups is {decoding.groups}, but must divide both "
            f"embed_dim ({net.hidden_size}) and decoder_dim ({decoding.width})."
        )
    visible = masking.visible(net.patches)
    if not 0 < visible < net.patches:
        raise UserError(
            f"{where(IMAGE + 'mask_prob')}: mask_prob {masking.prob} leaves {visible} of {net.patches} patches "
            "visible, but some must be visible and some hidden."
        )


@dataclass(frozen=True)
class Outputs:
    """The output folders of a job. They carry no date, so that the same command finds its run again."""

    folder: Path  # logs, metrics.jsonl and resume/
    checkpoints: Path
    sweep: str = ""  # what tells this job from the others of its sweep

    @staticmethod
    def of(config: Config, multirun: bool = False, number: int = 0, sweep: str = "") -> Outputs:
        """The folders of a job. In a sweep, `number` is its index and `sweep` its label."""
        output = config[Output]
        job_folder = str(number) if sweep else ""

        # With a folder of Hydra's, a relative save_dir lies inside it.
        if not output.save_dir.is_absolute():
            if multirun and output.sweep_dir:
                folder = output.sweep_dir / str(number)
                return Outputs(folder, folder / output.save_dir, sweep)
            if output.run_dir:
                folder = output.run_dir / job_folder
                return Outputs(folder, folder / output.save_dir, sweep)

        folder = output.save_dir
        if config.kind == FINETUNING and "checkpoint.save_dir" not in config.given:
            folder = folder / "finetune"  # the default folder may hold the pretraining run
        folder = folder / job_folder
        return Outputs(folder, folder, sweep)

    def restore_file(self, output: Output) -> Path | None:
        """`checkpoint.restore_file`, unless it is the run's own last checkpoint, from which it goes on anyway."""
        default = Output().restore
        own_files = {(folder / default).resolve() for folder in (self.checkpoints, output.save_dir)}
        if output.restore == default or output.restore.resolve() in own_files:
            return None
        return output.restore
