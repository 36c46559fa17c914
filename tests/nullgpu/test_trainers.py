"""Each trainer at its real size on each GPU: what a steady step may ask of the device, and the memory that it takes."""

import pytest

from tests.nullgpu.conftest import ARCHITECTURES
from tests.nullgpu.inputs import COMMANDS

# Where the usual command does not fit the card.
SMALLER = {
    ("korean_llm", "T4"): "--config small",
    ("korean_llm", "L40S"): "--config small --use_fp8",
}
# The most launches of a steady step on one rank.
LAUNCHES = {
    "korean_llm": {"T4": 99999, "A100": 99999, "L40S": 99999, "H100": 99999, "B200": 99999},
    "muse_sft": {"T4": 99999, "A100": 99999, "L40S": 99999, "H100": 99999, "B200": 99999},
    "modelw": {"T4": 99999, "A100": 99999, "L40S": 99999, "H100": 99999, "B200": 99999},
    "speech_llm": {"T4": 99999, "A100": 99999, "L40S": 99999, "H100": 99999, "B200": 99999},
    "data2vec": {"T4": 99999, "A100": 99999, "L40S": 99999, "H100": 99999, "B200": 99999},
}
# Each trainer and each GPU once. The other pairs are exhaustive.
QUICK = [("korean_llm", "H100"), ("muse_sft", "T4"), ("modelw", "A100"), ("speech_llm", "B200"), ("data2vec", "L40S")]
PAIRS = [
    pytest.param(name, gpu, marks=() if (name, gpu) in QUICK else pytest.mark.exhaustive)
    for name in COMMANDS
    for gpu in ARCHITECTURES
]


def command(name, gpu):
    return f"{COMMANDS[name]} {SMALLER.get((name, gpu), '')}"


def assert_sound(result):
    assert "Dropped" not in result.out
    assert result.peak == pytest.approx(result.estimate, rel=0.05)
    for step in result.of("step"):
        assert "MATH" not in step["sdpa_calls"], "attention that holds all its scores"
        if step["step"] > 1:
            assert step["triton_compiles"] == 0
            assert "CUDNN_ATTENTION" not in step["sdpa_new_shapes"]


@pytest.mark.parametrize(("name", "gpu"), PAIRS)
def test_a_new_run_on_one_rank(null, name, gpu):
    result = null(command(name, gpu), gpu, STEPS=3)
    print("@@", name, gpu, result.peak, result.estimate, [s["launches"] for s in result.of("step")])
    assert_sound(result)
    assert len(result.of("step")) == 3
    for step in result.of("step")[1:]:
        assert step["syncs"] == 1, step["sync_sites"]
        assert step["pageable_copies"] == 1
        assert step["launches"] <= LAUNCHES[name][gpu]
        assert step["nccl_calls"] == 0


@pytest.mark.parametrize(("name", "gpu"), PAIRS)
def test_a_resumed_run_on_two_ranks(null, name, gpu):
    result = null(command(name, gpu), gpu, ranks=2, STEPS=2, RESUMED=1)
    print(
        "@@2",
        name,
        gpu,
        result.peak,
        result.estimate,
        [(s["syncs"], s["nccl_bytes"] / 4 / result.parameters) for s in result.of("step")],
    )
    assert_sound(result)
    assert len(result.of("step", step=2)) == 2
    for step in result.of("step"):
        assert step["nccl_bytes"] == pytest.approx(4 * result.parameters, rel=0.001), "each gradient once, in fp32"
