"""LoRA at a real size: Qwen2-7B on rows of 2,048 tokens, on a card of 24 GB."""

import pytest

from scripts.bench.muse_sft_lora_case import QWEN2_7B
from scripts.demos import muse_sft_data
from tests.nullgpu.inputs import enlarge

A10_MIB = 22_731  # of the cards that are sold as 24 GB, an A10 has the least
CONTEXT_GIB = 1  # left for the CUDA context, which the null GPU does not count
COMMAND = (
    "muse_sft.train --model model --dataset rows.jsonl --output_dir run --train_type lora --max_length 2048 "
    "--truncation_strategy right --gradient_accumulation_steps 2 --dataloader_num_workers 0 --report_to none"
)


def write_inputs(folder, sizes):
    muse_sft_data.write_stock_model(folder / "model")
    enlarge(folder / "model", sizes)
    muse_sft_data.write_songs(folder / "rows.jsonl", [{"query": "q", "response": "x" * 3000}] * 8)


@pytest.mark.slow
def test_a_7b_model_fits_24_gb(null, tmp_path):
    write_inputs(tmp_path, QWEN2_7B)
    result = null(COMMAND, "A100", STEPS=2, MIB=A10_MIB)
    print(f"peak {result.peak} GiB, estimated {result.estimate}; {result.of('step')[1]['launches']} launches a step")
    assert result.peak < A10_MIB / 1024 - CONTEXT_GIB
    assert result.peak == pytest.approx(result.estimate, rel=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("graphs", ["false", "true"])
def test_a_step_exchanges_only_what_trains(null, tmp_path, graphs):
    write_inputs(tmp_path, {**QWEN2_7B, "num_hidden_layers": 2, "vocab_size": 4096})
    flags = f"--new_special_tokens '<new>' --neftune_noise_alpha 5 --cuda_graphs {graphs}"
    result = null(f"{COMMAND} {flags}", "A100", ranks=2, STEPS=2)
    if graphs == "true":
        assert result.peak <= result.estimate + result.room_for_graphs
    else:
        assert result.peak == pytest.approx(result.estimate, abs=0.15)
    for step in result.of("step", step=2):
        assert step["nccl_bytes"] == pytest.approx(4 * result.parameters, rel=0.001)
        assert not [site for site in step["sync_sites"] if "low_rank" in site or "models/" in site]
