"""Each trainer at its real size on each GPU: what a steady step may ask of the device, and the memory that it takes."""

import pytest

from tests.nullgpu.conftest import ARCHITECTURES
from tests.nullgpu.inputs import COMMANDS

# Where the usual command does not fit the card.
SMALLER = {
    ("korean_llm", "T4"): "--config small",
    ("korean_llm", "L40S"): "--config small --use_fp8",
}
# The most launches of a steady step on one rank, without CUDA graphs.
LAUNCHES = {
    "korean_llm": {"T4": 1460, "A100": 8100, "L40S": 920, "H100": 10000, "B200": 9000},
    "muse_sft": {"T4": 42000, "A100": 7300, "L40S": 7300, "H100": 6400, "B200": 6400},
    "modelw": {"T4": 14700, "A100": 1680, "L40S": 1680, "H100": 1580, "B200": 1580},
    "speech_llm": {"T4": 5950, "A100": 1500, "L40S": 1500, "H100": 1400, "B200": 1400},
    "data2vec": {"T4": 1220, "A100": 1010, "L40S": 1010, "H100": 990, "B200": 990},
}
# What the kernels that an H100 chooses launch on top of that, in each layer of eight micro-batches.
VENDOR_LAUNCHES = {
    # scaled_mm takes four weight gradients, each with a scale and an addition, and three long sums with their scales.
    ("korean_llm", "H100"): (4 * 2 + 3) * 32 * 8,
    # cudnn_padded pads each row and cuts it again, in both directions.
    ("muse_sft", "H100"): 6 * 28 * 8,
}
DDP_SYNCS = 10  # of its own, when it rebuilds its buckets and times its first steps
MOST_CUDNN_PLANS = 12  # padded rows of 3,000 to 6,000 tokens come in no more lengths
# Each trainer and each GPU once. The other pairs are exhaustive.
QUICK = [("korean_llm", "H100"), ("muse_sft", "T4"), ("modelw", "A100"), ("speech_llm", "B200"), ("data2vec", "L40S")]
PAIRS = [
    pytest.param(name, gpu, marks=() if (name, gpu) in QUICK else pytest.mark.exhaustive)
    for name in COMMANDS
    for gpu in ARCHITECTURES
]


def command(name, gpu):
    return f"{COMMANDS[name]} {SMALLER.get((name, gpu), '')} --cuda_graphs false"


def assert_sound(result):
    assert "Dropped" not in result.out
    assert result.peak == pytest.approx(result.estimate, rel=0.05)
    for step in result.of("step"):
        assert "MATH" not in step["sdpa_calls"], "attention that holds all its scores"
        if step["step"] > 1:
            assert step["triton_compiles"] == 0
            assert "CUDNN_ATTENTION" not in step["sdpa_new_shapes"] or "attention: cudnn_padded" in result.out
    for totals in result.of("exit"):
        assert totals["sdpa_new_shapes"].get("CUDNN_ATTENTION", 0) <= MOST_CUDNN_PLANS


@pytest.mark.parametrize(("name", "gpu"), PAIRS)
def test_a_new_run_on_one_rank(null, name, gpu):
    result = null(command(name, gpu), gpu, STEPS=3)
    assert_sound(result)
    assert len(result.of("step")) == 3
    for step in result.of("step")[1:]:
        assert step["syncs"] == 1, step["sync_sites"]
        assert step["pageable_copies"] == 1
        assert step["launches"] <= LAUNCHES[name][gpu] + VENDOR_LAUNCHES.get((name, gpu), 0)
        assert step["nccl_calls"] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "gpu"), VENDOR_LAUNCHES)
def test_our_own_kernels_launch_no_more_than_the_table_allows(null, name, gpu):
    result = null(f"{command(name, gpu)} --kernels triton", gpu, STEPS=2)
    assert_sound(result)
    assert result.of("step", step=2)[0]["launches"] <= LAUNCHES[name][gpu]


@pytest.mark.parametrize(("name", "gpu"), PAIRS)
@pytest.mark.exhaustive
def test_a_resumed_run_on_two_ranks(null, name, gpu):
    result = null(f"{command(name, gpu)} --engine ddp", gpu, ranks=2, STEPS=2, RESUMED=1)
    assert_sound(result)
    assert len(result.of("step", step=2)) == 2
    for step in result.of("step"):
        assert step["nccl_bytes"] == pytest.approx(4 * result.parameters, rel=0.001), "each gradient once, in fp32"
        assert step["syncs"] <= 1 + DDP_SYNCS


@pytest.mark.parametrize("gpu", ["H100", pytest.param("B200", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("flags", ["", pytest.param("--grad_accum 1", marks=pytest.mark.exhaustive)])
def test_the_main_job_starts_on_two_ranks_within_74_gib(null, gpu, flags):
    result = null(f"{COMMANDS['korean_llm']} {flags}", gpu, ranks=2, STEPS=3)
    assert_sound(result)
    assert result.peak <= (65 if gpu == "H100" else 74)
    assert ("engine zero1" if gpu == "H100" else "engine ddp") in result.out
    assert all("Triton kernels" in step["kernels"] and "FP8" in step["kernels"] for step in result.of("step"))


@pytest.mark.exhaustive
def test_ddp_settles_to_one_sync_a_step(null):
    result = null(f"{COMMANDS['korean_llm']} --config tiny --grad_accum 2", ranks=2, STEPS=13)
    assert [step["syncs"] for step in result.of("step", step=13)] == [1, 1]


@pytest.mark.parametrize(
    ("gpu", "flags"),
    [
        ("B200", "--kernels vendor"),
        pytest.param("H100", "--kernels vendor", marks=pytest.mark.exhaustive),
        pytest.param("H100", "--kernels torch", marks=pytest.mark.exhaustive),
        pytest.param("H100", "--recompute true", marks=pytest.mark.exhaustive),
    ],
)
def test_the_main_job_on_other_paths(null, gpu, flags):
    result = null(f"{COMMANDS['korean_llm']} --grad_accum 2 {flags}", gpu, STEPS=2)
    assert_sound(result)
    if "vendor" in flags:
        assert not {"_gemm", "_mx_gemm", "forward"} & result.of("exit")[0]["compiled"].keys()
        assert "FP8" in result.of("step")[0]["kernels"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fsdp_divides_the_main_job(null, optimizer):
    result = null(f"{COMMANDS['korean_llm']} --grad_accum 2 --engine fsdp --optimizer {optimizer}", ranks=2, STEPS=2)
    assert_sound(result)
    assert "returned a view" not in result.err
    # Each micro-batch gathers the blocks twice in bf16 and the rest once in fp32, and scatters gradients in fp32.
    moved = 2 * (4 + 4) * result.parameters
    if optimizer == "muon":  # each matrix is gathered in bf16, and its update is broadcast in fp32
        moved += (2 + 4) * (result.parameters - 64_000 * 2560)
    assert result.of("step", step=2)[0]["nccl_bytes"] == pytest.approx(moved, rel=0.001)


@pytest.mark.exhaustive
def test_zero1_with_muon_exchanges_each_gradient_and_weight_once(null):
    result = null(f"{COMMANDS['korean_llm']} --grad_accum 2 --engine zero1 --optimizer muon", ranks=2, STEPS=2)
    assert_sound(result)
    for step in result.of("step", step=2):
        assert step["nccl_bytes"] == pytest.approx(8 * result.parameters, rel=0.001)
        assert step["syncs"] <= 1 + DDP_SYNCS
