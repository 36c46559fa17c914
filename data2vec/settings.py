"""The keys that this trainer reads, under fairseq's names and with fairseq's defaults."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli.errors import UserError
from common.cli.flags import option
from common.cli.options import device_option, precision_option, report_to_option
from common.data.dropped import max_bad_share_option

IMAGE = "model.modalities.image."
GROUP = "optimizer.groups.default."
# The values of model._name.
PRETRAINING = "data2vec_multi"
FINETUNING = "mae_image_classification"
POOLS = ("mean", "cls")
IMAGE_BITS = (8, 10, 12, 14, 16)
MAX_BATCH = 2**16
MIN_EPSILON = 1e-30  # a much smaller one is 0 in fp32
MAX_SIDE = 4096
BAD_SHARE_KEY = "task.max_bad_share"
RESAMPLING_KEY = "augment.resampling"
FAIRSEQ_IMAGES_HELP = "Ignore EXIF rotation and transparency, as fairseq does."
IMAGE_COLUMN_HELP = "In shards with several images a sample, the Parquet column or the tar files' extension to use."
LABEL_COLUMN_HELP = "In shards, the labels' Parquet column, extension or field of the .json. Default: cls or label."


def key(name: str, default: Any, help: str, **rules: Any) -> Any:
    """A setting that is read from the dotted config key `name`."""
    return option(default, help, key=name, **rules)


def share(name: str, default: float | None, help: str) -> Any:
    """A setting from 0 to 1."""
    return key(name, default, help, least=0, most=1)


@dataclass(frozen=True)
class Data:
    """Data."""

    root: Path | None = key("task.data", None, "The folder that holds train/ and val/, or the images or shards.")
    cache: Path | None = key("task.local_cache_path", None, "A node-local folder for copies, or slurm_tmpdir.")
    reshuffle: bool = key("task.rebuild_batches", True, "Draw a new order each epoch.")
    train_subset: str = key("dataset.train_subset", "train", "The subfolder to train on.")
    valid_subset: str = key("dataset.valid_subset", "valid", "The subfolder to validate on.")
    batch_size: int = key("dataset.batch_size", 16, "Images in a micro-batch, before cloning.", least=1, most=MAX_BATCH)
    valid_batch_size: int | None = key(
        "dataset.batch_size_valid", None, "The same in validation.", least=1, most=MAX_BATCH
    )
    workers: int = key("dataset.num_workers", 1, "Loader processes a rank.", least=0, most=256)
    no_validation: bool = key("dataset.disable_validation", False, "Never validate.")
    validate_epochs: int = key("dataset.validate_interval", 1, "Epochs between validations.", least=1)
    validate_updates: int = key("dataset.validate_interval_updates", 0, "Updates between validations.", least=0)
    validate_after: int = key("dataset.validate_after_updates", 0, "No validation before this update.", least=0)
    seed: int = key("common.seed", 1, "Seeds weights, order, crops and masks.", least=0, most=2**32)
    image_bits: int | None = key(
        "task.image_bits",
        None,
        "The bits in use in 16-bit files. Default: what the data set needs.",
        choices=IMAGE_BITS,
    )
    fairseq_images: bool = key("task.fairseq_images", False, FAIRSEQ_IMAGES_HELP)
    max_bad_share: float | None = max_bad_share_option(key=BAD_SHARE_KEY)
    image_column: str | None = key("task.image_column", None, IMAGE_COLUMN_HELP)
    label_column: str | None = key("task.label_column", None, LABEL_COLUMN_HELP)


@dataclass(frozen=True)
class Optimization:
    """Optimization."""

    max_update: int = key("optimization.max_update", 0, "Updates in all; the cosine ends here.", least=0)
    max_epoch: int = key("optimization.max_epoch", 0, "Stop after this epoch; 0 is no limit.", least=0)
    stop_hours: float = key("optimization.stop_time_hours", 0.0, "Save and stop after this long; 0 is never.", least=0)
    update_freq: tuple[int] = key(
        "optimization.update_freq", (1,), "Micro-batches a rank in an update.", least=1, most=MAX_BATCH
    )
    clip_norm: float = key("optimization.clip_norm", 0.0, "Clip the gradient's norm; 0 is off.", least=0)
    lr: float = key(GROUP + "lr_float", 1e-3, "The peak lr; optimization.lr sets it too.", least=0)
    betas: tuple[float, float] = key(GROUP + "optimizer.adam_betas", (0.9, 0.999), "Adam's.", least=0, most=0.999999)
    eps: float = key(GROUP + "optimizer.adam_eps", 1e-8, "Adam's epsilon.", least=MIN_EPSILON, most=1)
    weight_decay: float = key(GROUP + "optimizer.weight_decay", 0.0, "Decoupled weight decay.", least=0)
    warmup: int = key(GROUP + "lr_scheduler.warmup_updates", 0, "Updates of linear warm-up.", least=0)
    min_lr: float = key(GROUP + "lr_scheduler.min_lr", 0.0, "The first and the last lr.", least=0)
    decay_1d: bool = key("optimizer.decay_1d", False, "Decay norms and biases too, as fairseq does.")
    fp16: bool = key("common.fp16", False, "Train in 16 bits: bf16 where the chip has it. --precision overrides it.")
    bf16: bool = key("common.bf16", False, "The same as common.fp16.")
    init_scale: float = key("common.fp16_init_scale", 128.0, "The first loss scale in fp16.", least=1e-12)
    min_scale: float = key("common.min_loss_scale", 1e-4, "The lowest loss scale in fp16.", least=1e-12)
    scale_window: int | None = key("common.fp16_scale_window", None, "Clean updates until it doubles.", least=1)


@dataclass(frozen=True)
class Output:
    """Checkpoints and logs."""

    save_dir: Path = key("checkpoint.save_dir", Path("checkpoints"), "The output folder.")
    restore: Path = key("checkpoint.restore_file", Path("checkpoint_last.pt"), "The checkpoint to go on from.")
    start_from: Path | None = key("checkpoint.finetune_from_model", None, "Begin a new run with these weights.")
    reset_optimizer: bool = key("checkpoint.reset_optimizer", False, "Leave out its Adam state and update count.")
    reset_dataloader: bool = key("checkpoint.reset_dataloader", False, "Leave out its place in the data.")
    reset_meters: bool = key("checkpoint.reset_meters", False, "Leave out its best score and training time.")
    save_epochs: int = key("checkpoint.save_interval", 1, "Epochs between checkpoints.", least=1)
    save_updates: int = key("checkpoint.save_interval_updates", 0, "Updates between checkpoints; 0 is off.", least=0)
    keep_updates: int = key("checkpoint.keep_interval_updates", -1, "How many of those to keep; -1 is all.")
    keep_epochs: int = key("checkpoint.keep_last_epochs", -1, "How many epoch checkpoints to keep; -1 is all.")
    no_save: bool = key("checkpoint.no_save", False, "Write no .pt file; resume/ is still written.")
    no_epoch_files: bool = key("checkpoint.no_epoch_checkpoints", False, "Write no checkpoint{epoch}.pt.")
    no_last_file: bool = key("checkpoint.no_last_checkpoints", False, "Write no checkpoint_last.pt.")
    no_optimizer: bool = key("checkpoint.no_save_optimizer_state", False, "Leave Adam's state out of .pt files.")
    best_metric: str = key("checkpoint.best_checkpoint_metric", "loss", "What picks checkpoint_best.pt.")
    maximize: bool = key("checkpoint.maximize_best_checkpoint_metric", False, "Whether more of it is better.")
    log_interval: int = key("common.log_interval", 100, "Updates between log lines.", least=1)
    log_format: str | None = key("common.log_format", None, "Their form.", choices=("json", "simple", "tqdm", "none"))
    board: Path | None = key("common.tensorboard_logdir", None, "TensorBoard's folder, inside the output folder.")
    run_dir: Path | None = key("hydra.run.dir", None, "An output folder with checkpoints/ inside it.")
    sweep_dir: Path | None = key("hydra.sweep.dir", None, "The same with -m; each job adds its number.")
    report_to: tuple[str, ...] | None = report_to_option("those whose folder or project is set", key="common.report_to")
    wandb_project: str | None = key("common.wandb_project", None, "The project at Weights & Biases.")
    comet_project: str | None = key("common.comet_project", None, "The project at Comet.")


@dataclass(frozen=True)
class Cluster:
    """Ranks."""

    cpu: bool = key("common.cpu", False, "Leave the GPUs alone.")
    size: int = key("distributed_training.distributed_world_size", 1, "The number of ranks.", least=1, most=2**16)
    address: str | None = key("distributed_training.distributed_init_method", None, "tcp://HOST:PORT of rank 0.")
    port: int = key("distributed_training.distributed_port", -1, "Under srun, the port on the first host.", most=65535)
    first_rank: int = key("distributed_training.distributed_rank", 0, "Without a launcher, this node's first.", least=0)
    per_node: int | None = key(
        "distributed_training.nprocs_per_node", None, "Without a launcher, workers.", least=1, most=256
    )


@dataclass(frozen=True)
class Views:
    """Crops, for both tasks."""

    min_area: float | None = share(
        "augment.min_crop_area", None, "The smallest crop. Default: the recipe's 0.2 or 0.08."
    )
    flip: float = share("augment.flip_prob", 0.5, "The chance of a mirrored image.")
    val_crop: float | None = key(
        "augment.val_crop",
        None,
        "The side of validation's centre crop. Default: 0.875 up to 224 px.",
        least=0.1,
        most=1,
    )
    resampling: str | None = key(
        RESAMPLING_KEY,
        None,
        "Of training crops. fast is pillow up to rounding; draft also decodes large JPEGs at a smaller size. "
        "Default: as the run began; fast in a new one, or pillow with task.fairseq_images.",
        choices=("pillow", "fast", "draft"),
    )


@dataclass(frozen=True)
class Dropouts:
    """Dropout; in fine-tuning the defaults are 0."""

    attention: float = share("model.attention_dropout", 0.1, "On attention's probabilities.")
    projection: float = share("model.encoder_dropout", 0.1, "After attention's projection.")
    activation: float = share("model.activation_dropout", 0.0, "After GELU and after fc2.")
    post_mlp: float = share("model.post_mlp_drop", 0.1, "On the MLP's branch.")


@dataclass(frozen=True)
class Network:
    """Pretraining: the encoder."""

    size: int = key(IMAGE + "input_size", 224, "The side of an image; also task.input_size.", least=1, most=4096)
    patch: int = key(IMAGE + "patch_size", 16, "The side of a patch.", least=1)
    hidden_size: int = key("model.embed_dim", 768, "The hidden size.", least=4, most=2**15)
    heads: int = key("model.num_heads", 12, "Attention heads.", least=1)
    prenet_depth: int = key(IMAGE + "prenet_depth", 4, "The first blocks, never part of a target.", least=0, most=1000)
    depth: int = key("model.depth", 8, "The blocks after those.", least=1, most=1000)
    mlp_ratio: float = key("model.mlp_ratio", 4.0, "The MLP's width over the model's.", least=0.25, most=64)
    eps: float = key("model.norm_eps", 1e-6, "The norms' epsilon.", least=MIN_EPSILON, most=1)
    zero_cls: bool = key(IMAGE + "init_extra_token_zero", True, "Start the CLS token at zero.")
    prenet_first_drop: float = share(IMAGE + "start_drop_path_rate", 0.0, "Drop path of the prenet's first block.")
    prenet_last_drop: float = share(IMAGE + "end_drop_path_rate", 0.0, "Drop path of its last block.")
    first_drop: float = share("model.start_drop_path_rate", 0.0, "Drop path of the first block after the prenet.")
    last_drop: float = share("model.end_drop_path_rate", 0.0, "Drop path of the last block.")

    @property
    def side(self) -> int:
        """Patches along one side of an image."""
        return self.size // self.patch

    @property
    def patches(self) -> int:
        return self.side**2

    @property
    def blocks(self) -> int:
        return self.prenet_depth + self.depth

    @property
    def intermediate_size(self) -> int:
        """The MLP's width."""
        return int(self.hidden_size * self.mlp_ratio)

    def image_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        """The height and width that a `--size` flag asks for."""
        if len(size) > 2 or any(side % self.patch for side in size):
            given = " ".join(map(str, size))
            raise UserError(
                f"--size {given} must be a side, or a height and a width, that the patch of {self.patch} divides."
            )
        size = size or (self.size,)
        return size[0], size[-1]


@dataclass(frozen=True)
class Masking:
    """Pretraining: masks."""

    clones: int = key("model.clone_batch", 1, "Masks for each image.", least=1, most=4096)
    prob: float = share(IMAGE + "mask_prob", 0.7, "The share of masked patches.")
    adjust: float = key(IMAGE + "mask_prob_adjust", 0.0, "More squares, as they overlap.", least=-1, most=1)
    length: int = key(IMAGE + "mask_length", 5, "The side of a square, in patches.", least=1, most=4096)
    inverse: bool = key(IMAGE + "inverse_mask", False, "The squares are the visible part.")
    noise: float = key(IMAGE + "mask_noise_std", 0.01, "The noise in the decoder's masked cells.", least=0)

    @property
    def covered_share(self) -> float:
        """The share of the patches that the drawn squares cover."""
        return 1 - self.prob if self.inverse else self.prob

    def visible(self, patches: int) -> int:
        """How many of an image's patches the student sees."""
        covered = int(patches * self.covered_share)
        return covered if self.inverse else patches - covered


@dataclass(frozen=True)
class Decoding:
    """Pretraining: the decoder."""

    width: int = key(IMAGE + "decoder.decoder_dim", 384, "Its channels.", least=1, most=2**15)
    groups: int = key(IMAGE + "decoder.decoder_groups", 16, "Groups of a convolution.", least=1)
    kernel: int = key(IMAGE + "decoder.decoder_kernel", 5, "The side of a kernel.", least=1, most=64)
    layers: int = key(IMAGE + "decoder.decoder_layers", 5, "Convolutions.", least=1, most=1000)
    dropout: float = share(IMAGE + "decoder.input_dropout", 0.1, "Dropout on its input.")
    residual: bool = key(IMAGE + "decoder.decoder_residual", True, "Add each layer to its input.")


@dataclass(frozen=True)
class Objective:
    """Pretraining: targets, losses and the teacher."""

    top_layers: int = key("model.average_top_k_layers", 8, "The teacher's blocks that make a target.", least=1)
    block_outputs: bool = key("model.end_of_block_targets", False, "Take blocks' outputs, not their MLPs'.")
    instance_norm_layers: bool = key("model.instance_norm_target_layer", False, "Normalise each over the patches.")
    layer_norm_layers: bool = key("model.layer_norm_target_layer", False, "Normalise each over the channels.")
    layer_norm_mean: bool = key("model.layer_norm_targets", False, "Normalise their mean over the channels.")
    instance_norm_mean: bool = key("model.instance_norm_targets", False, "Normalise their mean over the patches.")
    beta: float = key("model.loss_beta", 0.0, "Smooth L1's beta; 0 is the squared error.", least=0)
    scale: float | None = key("model.loss_scale", None, "A factor of both losses. Default: 1 / sqrt(width).", least=0)
    regression: float = key("model.d2v_loss", 1.0, "The weight of the patch loss.", least=0)
    cls: float = key("model.cls_loss", 0.0, "The weight of the CLS loss.", least=0)
    cls_rows: int | None = key(
        "model.cls_rows", None, "A factor of the CLS loss, kept on resume. Default: batch_size x clone_batch.", least=1
    )
    regression_factor: float = key("criterion.loss_weights.IMAGE_regression", 1.0, "Scales that loss.", least=0)
    cls_factor: float = key("criterion.loss_weights.cls", 1.0, "Scales that loss.", least=0)
    ema_start: float = share("model.ema_decay", 0.999, "The teacher's first decay.")
    ema_end: float = share("model.ema_end_decay", 0.9999, "Its last decay.")
    ema_updates: int | None = key("model.ema_anneal_end_step", None, "Updates between the two. Default: all.", least=0)
    min_target_var: float = key("model.min_target_var", 0.1, "After update 5000, stop below this.", least=0)
    min_pred_var: float = key("model.min_pred_var", 0.01, "The same for the predictions.", least=0)


@dataclass(frozen=True)
class Unlabelled:
    """Pretraining: images, and the k-NN probe."""

    layout: str = key("task.dataset_type", "imagefolder", "path has no subfolders.", choices=("imagefolder", "path"))
    roots: tuple[Path, ...] | None = key("task.multi_data", None, "Several folders in place of task.data.")
    subsample: float = share("task.subsample", 1.0, "The share of the images to use.")
    beit: bool = key("task.beit_transforms", False, "Colour jitter, and crops from 0.08 of the area.")
    teacher_jitter: bool = key("task.target_transform", False, "A jitter each for student and teacher.")
    plain: bool = key("task.no_transform", False, "Only resize to a square.")
    probe_images: int = key("probe.images", 10000, "Labelled images for the k-NN probe; 0 is off.", least=0)
    probe_updates: int = key("probe.interval_updates", 5000, "Updates between probes, beside saves.", least=0)
    probe_data: Path | None = key("probe.data", None, "A folder of classes. Default: the training images.")


@dataclass(frozen=True)
class Classifying:
    """Fine-tuning."""

    pretrained: Path | None = key("model.model_path", None, "The pretrained checkpoint.")
    scratch: bool = key("model.no_pretrained_weights", False, "Take its architecture, but not its weights.")
    frozen: bool = key("model.linear_classifier", False, "Train the head alone.")
    size: int | None = key("task.input_size", None, "The side of an image. Default: as pretrained.", least=1, most=4096)
    classes: int | None = key("model.num_classes", None, "Must agree with the class folders.", least=1, most=2**20)
    pooling: str = key(
        "model.prediction_mode", "MEAN_POOLING", "What the head sees.", choices=("MEAN_POOLING", "CLS_TOKEN")
    )
    fc_norm: bool = key("model.use_fc_norm", True, "A norm before the head.")
    eps: float | None = key(
        "model.norm_eps", None, "The encoder's epsilon. Default: as pretrained.", least=MIN_EPSILON, most=1
    )
    drop_path: float = share("model.drop_path_rate", 0.1, "Drop path of the last block.")
    layer_decay: float = share("model.layer_decay", 0.65, "A block's lr over the next one's; 0 is off.")
    no_decay_blocks: bool = key("model.no_decay_blocks", True, "No weight decay on the blocks' norms and biases.")
    smoothing: float = share("model.label_smoothing", 0.1, "Label smoothing.")
    mixup: float = key("model.mixup", 0.8, "Mixup's alpha; 0 is off.", least=0)
    cutmix: float = key("model.cutmix", 1.0, "CutMix's alpha; 0 is off.", least=0)
    mix_prob: float = share("model.mixup_prob", 1.0, "The chance that a batch is mixed.")
    cut_prob: float = share("model.mixup_switch_prob", 0.5, "The chance that it is by CutMix.")
    operations: int = key("augment.rand_ops", 2, "RandAugment's draws; 0 is off.", least=0, most=100)
    magnitude: float = key("augment.rand_magnitude", 9.0, "Their strength.", least=0, most=10)
    erase: float = share("augment.erase_prob", 0.25, "The chance of random erasing.")


def size_option() -> Any:
    return option(
        (), "The images' side, or their height and width. Default: as trained.", least=1, most=MAX_SIDE, value="PIXELS"
    )


def teacher_option() -> Any:
    return option(False, "Take the teacher of a pretraining checkpoint, not the student.")


def layer_option() -> Any:
    return option(
        None, "Take the features after this many blocks, also of a fine-tuned model.", least=1, value="BLOCKS"
    )


@dataclass(frozen=True)
class Inference:
    """Running the model."""

    batch_size: int = option(128, "Images at a time.", least=1)
    workers: int = option(4, "Loader processes.", least=0, most=256)
    device: str | None = device_option()
    precision: str = precision_option()
    image_column: str | None = option(None, IMAGE_COLUMN_HELP)
    label_column: str | None = option(None, LABEL_COLUMN_HELP)
    image_bits: int | None = option(
        None, "The bits in use in 16-bit files. Default: as trained, or what the data set needs.", choices=IMAGE_BITS
    )
    fairseq_images: bool | None = option(None, f"{FAIRSEQ_IMAGES_HELP} Default: as trained.")
    max_bad_share: float | None = max_bad_share_option()
    size: tuple[int, ...] = size_option()
    teacher: bool = teacher_option()
    layer: int | None = layer_option()


SHARED = (Data, Optimization, Output, Cluster, Views, Dropouts)
GROUPS = {
    PRETRAINING: (*SHARED, Network, Masking, Decoding, Objective, Unlabelled),
    FINETUNING: (*SHARED, Classifying),
}
