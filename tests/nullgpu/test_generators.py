"""Each trainer really saves and resumes at a small size; then its checkpoint generates and is evaluated."""

import pytest

from tests.nullgpu.conftest import ARCHITECTURES
from tests.nullgpu.inputs import COMMANDS
from tests.support import ROOT, run

TOKENS = 40
SYNCS_A_TOKEN = {"korean_llm": 1 / 8, "muse_sft": 1 / 8, "modelw": 1, "speech_llm": 1 / 8}
# What makes the usual command small, with a place for its last step. Then the commands that open the run.
RUNS = {
    "korean_llm": (
        "--config small.yaml --max_steps {steps}",
        f"korean_llm.generate --checkpoint run --prompt 봄 --max_new_tokens {TOKENS}",
        "korean_llm.evaluate --checkpoint run --data few.bin",
    ),
    "muse_sft": (
        "--model ../data/tiny_qwen3 --add_version false --max_steps {steps}",
        f"muse_sft.generate --ckpt_dir run --input_path ../data/requests.jsonl --output_dir sung "
        f"--max_new_tokens {TOKENS}",
        "muse_sft.evaluate --model run --dataset ../data/songs.jsonl#2",
    ),
    "modelw": (
        "--model_size cpu --max_seq_len 2048 --max_steps {steps}",
        f"modelw.api run --output song.mid --max_length {TOKENS}",
        "modelw.evaluate run --data_dir ../data/midi --cache_dir ../data/cache",
    ),
    "speech_llm": (
        "--config tiny --qwen_pretrain_path ../data/tiny_qwen2 "
        "--train_data ../data/speech/00001.wav --max_epoch {steps}",
        "speech_llm.generate --checkpoint run --text faced --reference ../data/speech/00002.wav",
        "speech_llm.evaluate --checkpoint run --data ../data/speech/00003.wav",
    ),
    "data2vec": (
        "--config-name tiny optimization.max_update={steps}",
        None,
        "data2vec.features --checkpoint run --data ../data/images/val --out features.npz --workers 0",
    ),
}
QUICK = [("muse_sft", "H100"), ("speech_llm", "T4")]
PAIRS = [
    pytest.param(name, gpu, marks=() if (name, gpu) in QUICK else pytest.mark.exhaustive)
    for name in RUNS
    for gpu in ARCHITECTURES
]


def write_korean_files(folder):
    run("korean_llm.tokenizer", "--input", ROOT / "scripts/demos/korean_llm.txt", "--vocab_size", 520, cwd=folder)
    sizes = "vocab_size: 520, d_model: 128, n_layers: 2, n_heads: 2, n_kv_heads: 1, d_ffn: 256, max_seq_len: 128"
    (folder / "small.yaml").write_text(f"{{{sizes}, use_fp8: true}}")
    (folder / "few.bin").write_bytes((folder.parent / "data" / "tokens.bin").read_bytes()[:1000])


def assert_no_slow_attention(totals):
    assert not {"MATH", "CUDNN_ATTENTION"} & totals["sdpa_calls"].keys()


@pytest.mark.parametrize(("name", "gpu"), PAIRS)
def test_a_run_resumes_and_its_model_is_used(null, tmp_path, name, gpu):
    small, generate, evaluate = RUNS[name]
    if name == "korean_llm":
        write_korean_files(tmp_path)
    # Each command would start a process for its trials, which other tests cover. Its import takes longer than all else.
    in_process = "tests.nullgpu.biased none"
    null(f"{in_process} {COMMANDS[name]} {small.format(steps=1)}", gpu)
    resumed = null(f"{in_process} {COMMANDS[name]} {small.format(steps=2)}", gpu)
    assert "Resuming from" in resumed.out and "as saved with the run" in resumed.out
    assert len(resumed.of("step")) == 1

    (totals,) = null(f"{in_process} {evaluate}", gpu).of("exit")
    assert totals["blas_launches"] > 0
    assert_no_slow_attention(totals)
    if generate:
        (totals,) = null(f"{in_process} {generate}", gpu).of("exit")
        tokens = totals["graph_launches"]  # each is one replay of a CUDA graph
        assert tokens >= 30 and totals["graph_captures"] == 1
        assert totals["triton_compiles"] <= 4
        assert_no_slow_attention(totals)
        # A longer run tells what a token costs, without loading the model.
        longer = generate.replace(str(TOKENS), "104").replace("faced", "facedfaced").replace("sung", "long")
        (more,) = null(f"{in_process} {longer.replace('song.mid', 'long.mid')}", gpu).of("exit")
        more_tokens = more["graph_launches"] - tokens
        print(f"{name}: {more['syncs'] - totals['syncs']} syncs in {more_tokens} more tokens")
        assert more_tokens >= 30 and more["syncs"] - totals["syncs"] <= SYNCS_A_TOKEN[name] * more_tokens
