"""The small models under CUDA graphs, through torch's real capture. Without work for the GPU, graphs are faster."""

import pytest

from tests.nullgpu.inputs import COMMANDS

# The most launches of a step that records nothing.
LAUNCHES = {
    "speech_llm": 125,
    "data2vec": 55,
    "modelw": 240,
    "muse_sft": 520,
}
STEPS = {"speech_llm": 8, "data2vec": 3, "modelw": 3, "muse_sft": 5}  # until a size has come again
exhaustive = pytest.mark.exhaustive


def steady(result):
    steps = [step for step in result.of("step") if step["step"] > 1 and not step["graph_captures"]]
    assert steps
    return steps


@pytest.mark.parametrize(
    "name", ["speech_llm", "data2vec", *(pytest.param(name, marks=exhaustive) for name in ("modelw", "muse_sft"))]
)
def test_a_steady_step_launches_little(null, name):
    result = null(COMMANDS[name], STEPS=STEPS[name])
    assert "CUDA graphs: on" in result.out and "Warning" not in result.err.replace("Warning: called a sync", "")
    assert result.peak <= 1.05 * result.estimate  # it may be lower: what rests in a graph's pool is not counted
    assert not any(step["triton_compiles"] for step in result.of("step"))
    for step in steady(result):
        assert step["launches"] <= LAUNCHES[name]
        assert (step["syncs"], step["pageable_copies"]) == (1, 1)


@exhaustive
def test_muse_sft_has_graphs_although_cudnn_wins_the_race(null):
    result = null(COMMANDS["muse_sft"], STEPS=2)
    assert "attention: cudnn_padded" in result.out and "CUDA graphs: on" in result.out
    assert all(step["graph_launches"] and not step["sdpa_calls"] for step in result.of("step"))


@exhaustive
@pytest.mark.parametrize(("name", "gpu"), [("speech_llm", "A100"), ("data2vec", "T4")])
def test_two_ranks_exchange_each_gradient_once(null, name, gpu):
    result = null(f"{COMMANDS[name]} --cuda_graphs true", gpu, ranks=2, STEPS=3)
    for step in result.of("step"):
        assert step["graph_launches"]
        assert step["nccl_bytes"] == pytest.approx(4 * result.parameters, rel=0.001)


@exhaustive
@pytest.mark.parametrize(
    ("gpu", "mib", "reason"),
    [("T4", 81000, "attention kernel cannot be recorded"), ("A100", 30000, "there is no room")],
)
def test_a_run_that_cannot_have_them_says_why(null, gpu, mib, reason):
    result = null(COMMANDS["modelw"], gpu, STEPS=1, MIB=mib)
    assert reason in result.out and not result.of("exit")[0]["graph_launches"]


def test_a_broken_recording_does_not_end_the_run(null):
    result = null(f"tests.nullgpu.waiting {COMMANDS['data2vec']} model.depth=2 model.average_top_k_layers=2", STEPS=2)
    assert "A CUDA graph could not be recorded" in result.out and "CUDA graphs: off" in result.out
    assert len(result.of("step")) == 2 and not result.of("exit")[0]["graph_launches"]
