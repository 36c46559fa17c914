"""Preference tuning at the Korean model's 2.39B parameters, on pairs of 2,048 tokens a side."""

import pytest

from scripts.demos import muse_sft_data
from tests.nullgpu.inputs import enlarge

KOREAN_3B = {
    "model_type": "llama",
    "vocab_size": 64_000,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 80,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
COMMAND = (
    "muse_sft.rlhf --model model --dataset pairs.jsonl --output_dir run --max_length 2048 --truncation_strategy right "
    "--gradient_accumulation_steps 2 --dataloader_num_workers 0 --report_to none"
)


def write_inputs(folder, sizes):
    muse_sft_data.write_stock_model(folder / "model")
    enlarge(folder / "model", sizes)
    pairs = [{"prompt": f"{number:02}" * 120, "chosen": "x" * 3000, "rejected": "y" * 3000} for number in range(12)]
    muse_sft_data.write_songs(folder / "pairs.jsonl", pairs)


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [1, 2])
def test_dpo_of_the_korean_model_fits_80_gb(null, tmp_path, pairs):
    write_inputs(tmp_path, KOREAN_3B)
    result = null(f"{COMMAND} --per_device_train_batch_size {pairs} --gradient_checkpointing false", STEPS=2)
    (step,) = result.of("step", step=2)
    print(
        f"{result.parameters:,} parameters, {pairs} pairs: peak {result.peak} GiB, estimated {result.estimate}; {step}"
    )
    assert result.parameters == pytest.approx(2.39e9, rel=0.005)
    assert result.peak < 80e9 / 2**30 - 1
    assert result.peak == pytest.approx(result.estimate, rel=0.05)
    assert (step["syncs"], step["pageable_copies"], step["triton_compiles"]) == (1, 1, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "ranks", "flags"),
    [
        ("H100", 2, "--precision fp8 --engine fsdp"),
        ("A100", 2, "--train_type lora --engine ddp"),
        ("T4", 1, "--rlhf_type orpo --gradient_checkpointing true"),
    ],
)
def test_the_loss_never_waits_for_the_device(null, tmp_path, gpu, ranks, flags):
    write_inputs(tmp_path, {**KOREAN_3B, "num_hidden_layers": 2, "vocab_size": 4096})
    result = null(f"{COMMAND} {flags}", gpu, ranks=ranks, STEPS=2)
    steps = result.of("step", step=2)
    assert len(steps) == ranks
    assert not [site for step in steps for site in step["sync_sites"] if "muse_sft/" in site or "models/" in site]
