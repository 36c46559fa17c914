"""The autotuner as a trainer runs it, and what a user is told when the GPU or its software is not in order."""

import json

import pytest

from tests.nullgpu.inputs import COMMANDS

BIASED = "tests.nullgpu.biased"
TINY = f"{COMMANDS['korean_llm']} --config tiny --use_fp8"
PRODUCTS = {"_gemm", "_mx_gemm"}


@pytest.fixture
def cold(tmp_path):
    """The variables for a machine on which autotuning has not been run."""
    return lambda name="cache": {"TRITON_CACHE_DIR": str(tmp_path / name)}


def kernels_json(tmp_path):
    return json.loads((tmp_path / "run" / "kernels.json").read_text())


def test_rank_0_decides_for_all_and_a_resume_keeps_the_choice(null, cold, tmp_path):
    first = null(f"{BIASED} scaled_mm,cudnn {TINY} --max_steps 2", ranks=2, env=cold())
    assert "attention: cudnn; FP8 matmuls: 12 scaled_mm" in first.out and "(autotuned in" in first.out
    report = kernels_json(tmp_path)
    candidates = report["ops"]["attention"]["candidates"]
    assert {one["kernel"].split()[0] for one in candidates} == {"triton", "flash", "cudnn"}
    assert all(one["ms"] > 0 and one["error"] == 0 for one in candidates)

    # On another machine, where new timings would go the other way.
    resumed = null(f"{BIASED} flash {TINY} --max_steps 4", ranks=2, env=cold("other"))
    assert "as saved with the run" in resumed.out and "after step 2" in resumed.out
    assert kernels_json(tmp_path) == report
    for step in [*first.of("step", rank=1), *resumed.of("step")]:
        assert set(step["sdpa_calls"]) == {"CUDNN_ATTENTION"} and not PRODUCTS & step["compiled"].keys()

    moved = null(f"{BIASED} flash {TINY} --max_steps 5", "B200", env=cold("other"))
    assert "chosen anew" in moved.out and "attention: flash" in moved.out


def test_the_main_jobs_race_follows_the_h200s_timings(null, tmp_path):
    null(f"{COMMANDS['korean_llm']} --grad_accum 1", STEPS=1)
    ops = kernels_json(tmp_path)["ops"]
    times = {one["kernel"].split()[0]: one["ms"] for one in ops["attention"]["candidates"] if one["ms"]}
    assert times == pytest.approx({"triton": 3.57, "flash": 5.95, "cudnn": 3.54})
    assert ops["attention"]["choice"].startswith("triton"), "a near tie goes to the default"
    assert ops["output 13824x2560"]["choice"].startswith("triton")
    assert ops["weight_grad 13824x2560"]["choice"] == "scaled_mm"


def test_a_resume_tries_again_a_kernel_that_ran_out_of_time(null, cold, tmp_path):
    first = null(f"{BIASED} late:triton {TINY} --max_steps 1", env=cold())
    assert "did not end within" in first.out and "12 scaled_mm" in first.out
    resumed = null(f"{BIASED} triton {TINY} --max_steps 2", env=cold())
    assert "after step 1" in resumed.out and "tried again" in resumed.out
    assert "attention: triton; FP8 matmuls: 12 triton" in resumed.out and "Dropped" not in resumed.out
    report = kernels_json(tmp_path)
    again = null(f"{BIASED} flash {TINY} --max_steps 3", env=cold())
    assert "tried again" not in again.out and kernels_json(tmp_path) == report


def test_a_device_races_once_and_the_flag_skips_the_race(null, cold, tmp_path):
    assert "(autotuned in" in null(TINY, env=cold(), STEPS=1).out
    again = null(f"{TINY} --fresh", env=cold(), STEPS=1)
    assert "autotuned earlier" in again.out and "Autotuning" not in again.out
    forced = null(f"{BIASED} scaled_mm {TINY} --fresh --kernels triton", env=cold(), STEPS=1)
    assert "attention: triton; FP8 matmuls: 12 triton" in forced.out and "Autotuning" not in forced.out
    assert not any(one["ms"] for op in kernels_json(tmp_path)["ops"].values() for one in op["candidates"])
    reference = null(f"{TINY} --fresh --kernels torch", STEPS=1)
    assert not reference.of("exit")[0]["triton_launches"] and not (tmp_path / "run" / "kernels.json").exists()


@pytest.mark.parametrize(
    ("name", "gpu", "flags"),
    [
        ("korean_llm", "H100", "--grad_accum 2"),
        ("modelw", "H100", ""),
        pytest.param("korean_llm", "B200", "--grad_accum 2", marks=pytest.mark.exhaustive),
        pytest.param("muse_sft", "H100", "", marks=pytest.mark.exhaustive),
        pytest.param("speech_llm", "H100", "", marks=pytest.mark.exhaustive),
        pytest.param("data2vec", "H100", "", marks=pytest.mark.exhaustive),
        pytest.param("data2vec", "H100", "--precision fp8", marks=pytest.mark.exhaustive),
    ],
)
def test_the_race_checks_the_very_binaries_that_train(null, cold, name, gpu, flags):
    result = null(f"{BIASED} triton {COMMANDS[name]} {flags}", gpu, env=cold(), STEPS=2)
    assert result.of("start")[0]["triton_compiles"] > 0
    assert [step["compiled"] for step in result.of("step")] == [{}, {}]


@pytest.mark.exhaustive
def test_cudnn_on_ragged_rows_needs_few_plans(null, cold):
    result = null(f"{BIASED} cudnn_padded {COMMANDS['muse_sft']} --cuda_graphs false", env=cold(), STEPS=3)
    assert "attention: cudnn_padded" in result.out
    assert result.peak == pytest.approx(result.estimate, rel=0.1)
    assert 0 < result.of("exit")[0]["sdpa_new_shapes"]["CUDNN_ATTENTION"] <= 12  # for 24 rows of 3,000 to 6,000


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", ["H100", "B200"])
def test_the_main_job_compiles_and_launches_for_real(null, cold, gpu):
    result = null(f"{COMMANDS['korean_llm']} --grad_accum 2 --kernels triton", gpu, env=cold(), STEPS=2, COMPILE=1)
    assert "Dropped" not in result.out and "FP8 matmuls: 12 triton" in result.out
    assert result.of("step", step=2)[0]["tma_maps"] > 1000


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["L40S", "H100", "B200"])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("korean_llm", "--grad_accum 1 --batch_size 1"),
        ("muse_sft", ""),
        ("modelw", ""),
        ("data2vec", "--precision fp8"),
    ],
)
def test_every_candidate_compiles_and_fits(null, cold, name, flags, gpu):
    result = null(f"{BIASED} none {COMMANDS[name]} {flags}", gpu, env=cold(), STEPS=1, COMPILE=1, MIB=81000)
    assert "(autotuned in" in result.out and "Dropped" not in result.out and "no time" not in result.out


@pytest.mark.exhaustive
def test_kernels_that_fault_are_dropped_and_the_run_goes_on(null, cold):
    command = f"{COMMANDS['data2vec']} model.depth=2 model.average_top_k_layers=2"
    result = null(command, "A100", env=cold(), STEPS=2, COMPILE=1, FAULT=3)
    assert "Dropped triton" in result.out and "misaligned address" in result.out and "--kernels torch" in result.out
    assert len(result.of("step")) == 2 and not result.of("exit")[0]["triton_launches"]


def test_a_fault_in_training_says_what_to_do(null):
    null(TINY, STEPS=1)
    result = null(f"{TINY} --fresh", FAULT=3, status=1)
    assert "faulted on rank 0" in result.err and "--kernels torch" in result.err


def test_the_check_command_reports_a_fault(null):
    assert "WRONG" not in null("quintet_kernels.check", "B200").out
    result = null("quintet_kernels.check", FAULT=3, status=1)
    assert result.out.count("WRONG") == 1 and "--kernels torch" in result.out


@pytest.mark.parametrize("variables", [{"CC": "no-such-cc"}, {"PATH": "/nowhere"}], ids=["CC", "PATH"])
def test_a_missing_c_compiler_gets_one_line_and_an_estimate_that_holds(null, variables):
    command = f"{COMMANDS['korean_llm']} --grad_accum 2"
    if "CC" in variables:
        result = null(command, env=variables, STEPS=2)
        assert result.peak == pytest.approx(result.estimate, rel=0.05)
    else:
        result = null(f"{command} --dry_run --plan_for 8xB200", env=variables)
    (warning,) = [line for line in result.out.splitlines() if "[WARN]" in line]
    assert "C compiler" in warning and "Kernels: PyTorch reference ops, bf16" in result.out
    assert "C compiler" in null(f"{command} --kernels triton", env=variables, status=2).err


@pytest.mark.parametrize(
    "command",
    [TINY, f"{TINY} --dry_run", "muse_sft.evaluate --model ../data/tiny_qwen3 --dataset ../data/songs.jsonl"],
    ids=["train", "dry", "evaluate"],
)
def test_an_old_driver_gets_one_line(null, command):
    (line,) = [line for line in null(command, DRIVER=12080, status=2).err.splitlines() if "driver" in line]
    assert line.startswith("error: ") and "needs a driver for CUDA 13" in line


def test_nccls_own_cause_is_kept(null):
    cause = "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"
    result = null(f"{TINY} --kernels torch", ranks=2, NCCL_ERROR=cause, status=1)
    (line,) = [line for line in result.err.splitlines() if line.startswith("error: NCCL failed on rank 0")]
    assert cause in line and "a GPU of its own" in line


def test_gloo_on_a_wrong_interface_names_its_variable(null):
    result = null(TINY, ranks=2, env={"GLOO_SOCKET_IFNAME": "nosuch0"}, status=1)
    assert "nosuch0" in result.err and "Set GLOO_SOCKET_IFNAME" in result.err
