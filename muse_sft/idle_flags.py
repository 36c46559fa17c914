"""The flags of `swift sft` that are accepted with a notice, because they change nothing that is learnt."""

from __future__ import annotations

from dataclasses import dataclass

from common.cli.flags import option

TEXT_ONLY = "These models have no vision tower."
OWN_LOADER = "The loader needs no tuning."


@dataclass(frozen=True)
class IdleFlags:
    """Accepted for swift's sake; they have no effect."""

    attn_impl: str | None = option(None, "Attention always runs on fused kernels.")
    use_liger_kernel: bool | None = option(None, "The kernels are fused already.")
    padding_free: bool | None = option(None, "Rows are never padded.")
    use_logits_to_keep: bool | None = option(None, "The head always runs at labelled positions only.")
    lazy_tokenize: bool | None = option(None, "Data is tokenised once, into a cache on disk.")
    load_from_cache_file: bool | None = option(None, "The cache is keyed on content, so it is always safe to use.")
    check_model: bool | None = option(None, "Nothing is checked online.")
    use_hf: bool | None = option(None, "A hub id always means Hugging Face.")
    ddp_timeout: int | None = option(None, "See --peer_seconds.")
    streaming: bool | None = option(None, "The whole data set is fetched, tokenised to disk and shuffled first.")
    shuffle_buffer_size: int | None = option(None, "All rows are shuffled.")
    val_dataset_shuffle: bool | None = option(None, "The validation loss does not depend on the order.")
    remove_unused_columns: bool | None = option(None, "Columns that are not used are counted, and left out.")
    packing_num_proc: int | None = option(None, "One process packs, in seconds.")
    dataloader_pin_memory: bool | None = option(None, OWN_LOADER)
    dataloader_persistent_workers: bool | None = option(None, OWN_LOADER)
    dataloader_prefetch_factor: int | None = option(None, OWN_LOADER)
    gradient_checkpointing_kwargs: str | None = option(None, "Checkpointing is never reentrant.")
    use_cce: bool | None = option(None, "The loss is computed in chunks already.")
    tuner_backend: str | None = option(None, "LoRA is built in, and writes PEFT's files.")
    torch_compile: bool | None = option(None, "The kernels are fused already.")
    tf32: bool | None = option(None, "--precision decides the type of products.")
    torch_empty_cache_steps: int | None = option(None, "The allocator keeps its memory.")
    ddp_backend: str | None = option(None, "The device decides.")
    ddp_find_unused_parameters: bool | None = option(None, "Every parameter that trains is used.")
    zero_hpz_partition_size: int | None = option(None, "--engine hsdp shards within each node.")
    max_shard_size: str | None = option(None, "Shards have up to 5 GB.")
    create_checkpoint_symlink: bool | None = option(None, "A run folder stands for its last or best checkpoint.")
    save_on_each_node: bool | None = option(None, "All nodes must see the output folder.")
    disable_tqdm: bool | None = option(None, "Training prints lines, and no progress bar.")
    freeze_vit: bool | None = option(None, TEXT_ONLY)
    freeze_aligner: bool | None = option(None, TEXT_ONLY)
    vit_gradient_checkpointing: bool | None = option(None, TEXT_ONLY)
    max_pixels: int | None = option(None, TEXT_ONLY)
    swanlab_project: str | None = option(None, "SwanLab is not logged to.")
    swanlab_exp_name: str | None = option(None, "SwanLab is not logged to.")
