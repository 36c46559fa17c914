"""A whole trainer on the FP8 kernels, in the interpreter."""

import pytest
import torch

from common.resume.state import PARTS, read_state
from tests.effects import changed_weights
from tests.support import losses, run, shared, start, wait_for


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="bits repeat only in the interpreter, and two GPUs are needed")
def test_a_stopped_run_on_two_ranks_goes_on_with_the_unbroken_runs_bits(tmp_path):
    flags = ["tests.common.toy", "--kernels", "triton", "--precision", "fp8", "--accumulation", 2, "--steps", 2]
    flags += ["--samples", 8, "--save_every", 100]

    def train(folder, *more, status=0):
        return run("tests.kernels.interpreter", *flags, "--out", tmp_path / folder, *more, ranks=2, status=status)

    assert "Triton kernels, FP8" in train("whole").out
    train("broken", "--signal_at", 1, 15, status=75)
    assert "after step 1" in train("broken").out
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    whole, broken = (read_state(tmp_path / name / "resume" / "step-2") for name in ("whole", "broken"))
    for part in PARTS:
        assert all(torch.equal(x, getattr(broken, part)[name]) for name, x in getattr(whole, part).items())


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="bits repeat only in the interpreter, and two GPUs are needed")
def test_the_korean_model_with_hoppers_sums_is_stopped_and_resumed_to_the_unbroken_runs_losses(tmp_path):
    corpus = shared("data", "korean", "val.jsonl.xz")
    run("korean_llm.tokenizer", "--input", corpus, "--vocab_size", 3000, "--output_dir", tmp_path, "--num_threads", 1)
    tokens = tmp_path / "train.bin"
    run("korean_llm.prepare", "--input", corpus, "--tokenizer", tmp_path, "--output", tokens, "--val_split", 0)
    flags = ["--train_data", tokens, "--vocab_size", 3000, "--d_model", 64, "--n_layers", 1, "--d_ffn", 128]
    flags += ["--n_heads", 2, "--n_kv_heads", 1, "--max_seq_len", 16, "--batch_size", 1, "--grad_accum", 2]
    flags += ["--max_steps", 4, "--warmup_steps", 1, "--lr", 1e-2, "--report_to", "none", "--log_interval", 1]

    def train(folder):
        command = ["--hopper_sums", "korean_llm.pretrain", *flags, "--kernels", "triton", "--use_fp8"]
        return start("tests.kernels.interpreter", *command, "--checkpoint_dir", tmp_path / folder, ranks=2)

    whole = train("whole").wait(900)
    assert whole.codes == [0, 0] and "Triton kernels, FP8" in whole.out, whole.text

    stopped = train("broken")
    metrics = tmp_path / "broken" / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") >= 1, 900)
    stopped.processes[1].terminate()
    assert stopped.wait().codes == [75, 75]
    done = len(losses(tmp_path / "broken"))
    resumed = train("broken").wait(900)
    assert resumed.codes == [0, 0] and done < 4 and f"after step {done}" in resumed.out, resumed.text
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert not changed_weights(tmp_path / "broken", tmp_path / "whole")

    run("korean_llm.pretrain", *flags, "--checkpoint_dir", tmp_path / "fp32", ranks=2)
    print(f"stopped after step {done}; FP8 {losses(tmp_path / 'whole')}; fp32 {losses(tmp_path / 'fp32')}")
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "fp32"), abs=0.02)
