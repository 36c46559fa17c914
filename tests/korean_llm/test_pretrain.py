import json
import os
import random
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import korean_llm
from common.cli.errors import UserError
from common.data import sampler
from common.dist import World
from common.models.fused_decoder import FusedDecoder
from common.resume.state import saved_states
from korean_llm import evaluate, generate, settings
from korean_llm.compat import checkpoint
from korean_llm.compat.names import decoder_config, layout
from korean_llm.data.windows import Windows
from tests.support import ROOT, free_port, losses, rows, run, wait_for
from tests.trackers import StandIns, comet_points, wandb_points

PRETRAIN = "korean_llm.pretrain"
MODEL = "model: {vocab_size: 540, d_model: 32, n_layers: 2, n_heads: 2, d_ffn: 64, max_seq_len: 16, bias: true}\n"


@pytest.fixture
def flags(corpus, tmp_path):
    (tmp_path / "tiny.yaml").write_text(MODEL + "train: {batch_size: 2, max_steps: 4, warmup_steps: 1, lr: 3e-3}")
    return [
        "--config",
        tmp_path / "tiny.yaml",
        "--train_data",
        corpus / "train.bin",
        "--checkpoint_dir",
        tmp_path / "run",
    ]


@pytest.mark.parametrize(("preset", "count"), [("3b_pretrain", 2_386_987_520), ("korean_3b_fp8", 3_015_355_392)])
def test_presets_have_the_published_sizes(preset, count):
    model = settings.read_settings(["--train_data", "x", "--config", preset]).model
    with torch.device("meta"):
        assert sum(x.numel() for x in FusedDecoder(decoder_config(model, False)).parameters()) == count


def test_the_order_is_the_same_for_any_split():
    rng = random.Random(0)
    for _ in range(100):
        count, ranks, batch, accumulation = rng.randint(1, 40), rng.randint(1, 4), rng.randint(1, 3), rng.randint(1, 3)
        tokens, size = np.zeros(count, "<u2"), ranks * batch * accumulation
        order = [i for epoch in range(3 * size) for i in sampler.permutation(count, 7 + epoch).tolist()]
        split = Windows(tokens, 1, batch, ranks * accumulation, 7)
        for step, draw in zip(range(3), sampler.steps_from(split, 0)):
            others = rng.randint(1, 5)  # as after a resume on another number of ranks
            dealt = [sampler.shard(draw.micro_batches, World(rank=rank, size=others)) for rank in range(others)]
            seen = [i for shares in zip(*dealt, strict=True) for part, dummy in shares if not dummy for i in part]
            assert seen == order[step * size : (step + 1) * size]


def test_the_last_window_ignores_the_target_past_the_file():
    batch = Windows(np.array([1, 2, 40000, 4], "<u2"), 2, 2).load([0, 1])
    assert batch.inputs["labels"].tolist() == [[2, 40000], [4, -1]] and batch.denominator == 3


def test_log_line_validation_board_and_pruning(flags, corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = tmp_path / "run"
    (out / "checkpoint-0000001_BACKUP").mkdir(parents=True)
    intervals = ["--save_interval", 1, "--keep_checkpoints", 2, "--eval_interval", 3, "--log_interval", 2]
    result = run(PRETRAIN, *flags, *intervals, "--val_data", corpus / "val.bin", ranks=2)
    line = (
        r"\] \[INFO\] step       2 \| loss (\S+) \| lr 2\.\d\de-03 \| gnorm \S+ \| tok/s [\d,]+ \| mem \S+GB \| epoch 0"
    )
    assert float(re.search(line, result.out)[1]) == pytest.approx(sum(losses(out)[:2]) / 2, abs=1e-4)
    assert len(re.findall(line, (out / "train.log").read_text())) == 1
    names = ["checkpoint-0000001_BACKUP", "checkpoint-0000003", "checkpoint-0000004", "checkpoint-best"]
    assert sorted(path.name for path in out.glob("checkpoint-*")) == names
    tags = {"train/loss", "train/lr", "train/grad_norm", "train/tokens_per_sec", "val/loss", "val/bits_per_byte"}
    assert set(EventAccumulator(str(out / "tensorboard")).Reload().Tags()["scalars"]) == tags

    data = Windows(np.fromfile(corpus / "val.bin", "<u2"), 16, 1)
    batch = data.load(range(data.count))
    assert [row["step"] for row in rows(out, "val_loss")] == [3, 4]
    assert losses(out, "val_loss")[-1] == pytest.approx(
        korean_llm.load(out)(**batch.inputs)[0].item() / batch.denominator
    )


def test_our_checkpoint_alone_resumes_exactly(flags, tmp_path):
    run(PRETRAIN, *flags, "--save_interval", 2)
    run(PRETRAIN, *flags, "--checkpoint_dir", tmp_path / "b", "--resume", tmp_path / "run/checkpoint-0000002")
    assert losses(tmp_path / "b") == losses(tmp_path / "run")[2:]


def test_older_checkpoints_with_separate_projections_and_wrapper_prefixes_load(case, tmp_path):
    source = next(iter(checkpoint.folder_of(case).numbered()))
    model, text = korean_llm.load(source), (source / "config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text)
    old = layout(checkpoint._tensors(source)[0], False, separate_qkv=True).to_theirs(model.state_dict())
    torch.save({f"_orig_mod.{name}": x for name, x in old.items()}, tmp_path / "model.pt")
    ids = torch.arange(5)[None]
    assert any("q_proj" in name for name in old) and torch.equal(korean_llm.load(tmp_path)(ids), model(ids))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  d_modle: 8", r"a.yaml:2: unknown key d_modle. Did you mean d_model"),
        ("model: {}\ntrain:\n  grad_accum: 8", "a.yaml:3: .*Did you mean grad_accum_steps"),
        ("n_heads: 24\nn_kv_heads: 5", "a.yaml:2: n_kv_heads is 5.*1, 2, 3, 4, 6, 8, 12, 24"),
        ("use_hybrid: true", "use_hybrid .* not implemented"),
        ("d_model: 36", "must be even"),
        ("model: 3", "must hold `key: value` lines"),
    ],
)
def test_config_mistakes(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        settings.read_settings(["--train_data", "x", "--config", str(tmp_path / "a.yaml")])


@pytest.mark.parametrize("flag", ["--train_data", "--val_data"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bytes(101), "truncated"),
        (bytes(10), "at least 16"),
        (bytes(80) + b"\x1c\x02", "token 40 has id 540"),
        (None, "No such"),
    ],
)
def test_bad_token_files_stop_the_run_before_it_starts(flags, tmp_path, flag, data, message):
    if data:
        (tmp_path / "bad.bin").write_bytes(data)
    result = run(PRETRAIN, *flags, flag, tmp_path / "bad.bin", status=2)
    assert "bad.bin" in result.err and message in result.err and not (tmp_path / "run/metrics.jsonl").exists()


def test_another_models_checkpoint_is_refused(flags, case):
    assert (
        "vocab_size is"
        in run(PRETRAIN, *flags, "--resume", next(iter(checkpoint.folder_of(case).numbered())), status=2).err
    )


@pytest.mark.exhaustive
def test_emulated_fp8_follows_the_fp32_curve(tmp_path):
    # A chain in which each token has four successors: its loss settles near ln 4, and never at zero.
    rng, tokens = np.random.default_rng(0), [0]
    successors = rng.integers(0, 64, (64, 4))
    for choice in rng.integers(0, 4, 60_000):
        tokens.append(successors[tokens[-1], choice])
    np.array(tokens, "<u2").tofile(tmp_path / "chain.bin")
    (tmp_path / "a.yaml").write_text(
        "{vocab_size: 64, d_model: 64, n_layers: 2, n_heads: 2, d_ffn: 96, max_seq_len: 32}"
    )
    flags = ["--config", tmp_path / "a.yaml", "--train_data", tmp_path / "chain.bin", "--max_steps", 200]
    modes = {"fp32": "--precision fp32", "rows": "--precision fp8 --fp8_format HYBRID", "mx": "--precision fp8"}
    for name, mode in modes.items():
        run(PRETRAIN, *flags, "--lr", 3e-3, "--warmup_steps", 20, *mode.split(), "--checkpoint_dir", tmp_path / name)
    exact, *emulated = (np.array(losses(tmp_path / name)) for name in modes)
    assert exact[-10:].mean() < 0.5 * exact[0]
    for curve in emulated:
        assert 0 < np.abs(curve / exact - 1).max() < 0.02


@pytest.mark.exhaustive
def test_the_command_runs_on_the_real_kernels(flags, tmp_path):
    launcher = [sys.executable, "-m"] + ([] if torch.cuda.is_available() else ["tests.kernels.interpreter"])
    command = [*launcher, PRETRAIN, *flags, "--use_fp8", "--kernels", "triton", "--max_steps", 3]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0 and "Kernels: Triton kernels" in result.stdout, result.stdout + result.stderr
    run(PRETRAIN, *flags, "--max_steps", 3, "--precision", "fp32", "--checkpoint_dir", tmp_path / "reference")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "reference"), rel=2e-3)
    assert losses(tmp_path / "run", "grad_norm") == pytest.approx(losses(tmp_path / "reference", "grad_norm"), rel=0.05)


@pytest.mark.parametrize("pipeline", ["script", "grep | tee"])
def test_a_signal_to_the_whole_pipeline_still_saves(flags, corpus, tmp_path, pipeline):
    env = {**os.environ, "PYTHON": sys.executable, "NPROC": "2", "MASTER_PORT": str(free_port())}
    command = ["bash", ROOT / "scripts/launch_korean_3b.sh", *flags, "--val_data", corpus / "val.bin"]
    if pipeline != "script":  # as in the original's script, where the signal kills what stdout goes to
        command = [
            "bash",
            "-c",
            '"$@" 2>&1 | grep --line-buffered -v x | tee a.log',
            "-",
            sys.executable,
            "-m",
            PRETRAIN,
            *flags,
        ]
    command += ["--max_steps", 10**6, "--log_interval", 1, "--grad_accum", 1]
    out = tmp_path / "run"
    process = subprocess.Popen(list(map(str, command)), cwd=tmp_path, env=env, start_new_session=True)
    try:
        wait_for(lambda: (out / "metrics.jsonl").exists() and rows(out))
    finally:
        os.killpg(process.pid, signal.SIGTERM)
    wait_for(lambda: "Stopped by SIGTERM" in (out / "train.log").read_text())
    step = rows(out)[-1]["step"]
    assert list(saved_states(out).values())[-1] == list(checkpoint.folder_of(out).numbered().values())[-1] == step
    assert process.wait(120) == (75 if pipeline == "script" else -signal.SIGTERM)


def test_other_validation_data_gets_its_own_best(flags, corpus, tmp_path):
    np.random.default_rng(0).integers(540, size=200).astype("<u2").tofile(tmp_path / "noise.bin")
    run(PRETRAIN, *flags, "--val_data", corpus / "val.bin")
    more = ["--resume", tmp_path / "run" / "checkpoint-0000004", "--max_steps", 5, "--checkpoint_dir", tmp_path / "b"]
    result = run(PRETRAIN, *flags, *more, "--val_data", tmp_path / "noise.bin")
    assert losses(tmp_path / "b", "val_loss")[0] > losses(tmp_path / "run", "val_loss")[0]
    assert (tmp_path / "b" / "checkpoint-best").is_dir() and "best checkpoint is chosen anew" in result.out


def test_the_resumed_checkpoint_is_spared_in_a_rerun_too(flags, tmp_path):
    out = tmp_path / "run"
    saving = [*flags, "--save_interval", 1, "--keep_checkpoints", 1]
    run(PRETRAIN, *saving, "--max_steps", 1)
    run(PRETRAIN, *saving, "--max_steps", 2, "--resume", out / "checkpoint-0000001")
    run(PRETRAIN, *saving)
    assert list(checkpoint.folder_of(out).numbered().values()) == [1, 4]


def test_the_real_trackers_go_on_in_one_offline_run(flags, tmp_path):
    out = tmp_path / "run"
    flags = [*flags, "--log_interval", 1, "--report_to", "wandb", "comet"]
    run(PRETRAIN, *flags, "--max_steps", 2, ranks=2)
    run(PRETRAIN, *flags)
    expected = dict(enumerate(losses(out), 1))
    starts = [{step: expected[step] for step in steps} for steps in ((1, 2), (3, 4))]
    run_id = json.loads((out / "trackers.json").read_text())["run_id"]

    wandb_files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in wandb_files] == [f"run-{run_id}.wandb"] * 2
    assert [wandb_points(path, "train/loss") for path in wandb_files] == starts
    archives = sorted(out.glob("comet/*.zip"), key=lambda path: path.stat().st_mtime)
    assert [comet_points(path, "train/loss") for path in archives] == [(run_id, points) for points in starts]
    assert not (out / "tensorboard").exists()


def test_a_dry_run_names_the_trackers_and_a_fresh_run_is_new_to_them(flags, tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    flags = [*flags, "--max_steps", 1, "--report_to", "tensorboard", "wandb", "comet"]
    out = run(PRETRAIN, *flags, "--dry_run").out
    assert f"Trackers: TensorBoard in {tmp_path / 'run' / 'tensorboard'}; Weights & Biases; Comet" in out
    assert not libraries.calls("wandb", "start") and not (tmp_path / "run").exists()
    run(PRETRAIN, *flags)
    run(PRETRAIN, *flags, "--fresh")
    assert len({call["id"] for call in libraries.calls("wandb", "start")}) == 2


def test_evaluate_and_generate_take_a_precision_and_refuse_nan(flags, corpus, tmp_path, capsys):
    run(PRETRAIN, *flags)
    model = ["--checkpoint", str(tmp_path / "run"), "--device", "cpu"]
    found = []
    for precision in ("fp32", "bf16"):
        evaluate.main([*model, "--data", str(corpus / "train.bin"), "--stride=16", "--precision", precision])
        found.append(json.loads(capsys.readouterr().out)["loss"])
    assert found[0] != found[1] and found[0] == pytest.approx(found[1], rel=0.01)

    path = tmp_path / "run" / "checkpoint-0000004" / "model.pt"
    weights = torch.load(path, weights_only=True)
    weights["norm.weight"][0] = torch.nan
    torch.save(weights, path)
    with pytest.raises(UserError, match="not finite"):
        generate.main([*model, "--tokenizer", str(corpus), "--prompt", "봄", "--precision", "bf16"])
