"""What the core says about odd input, and that it reads ordinary input as it was meant."""

import dataclasses
import json
import warnings
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from common import dist, plot
from common.cli.errors import UserError, nearest, run_command
from common.cli.flags import Parser
from common.cli.log import Log
from common.cli.options import RunOptions
from common.cli.yaml_file import parse_yaml
from common.io.text import read_json_lines
from common.models import hf
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from common.train import setup
from quintet_kernels import Plan

SMALL = DecoderConfig(vocab_size=20, hidden_size=16, layers=1, heads=2, kv_heads=1, head_size=8, intermediate_size=24)


@pytest.mark.parametrize(
    ("typed", "known"),
    [
        ("--min_lr", "--lr"),
        ("--min_lr", "--max_lr"),
        ("--max_seq_len", "--max_steps"),
        ("--lora_rank", "--dry_run"),
        ("--rlhf_type", "--torch_dtype"),
        ("qwen3_thinking", "qwen3_nothinking"),
        ("--top_k", "--top_p"),
        ("--adam_beta3", "--adam_beta1"),
        ("--lr", "--lr_scheduler_type"),
        ("--encoder_layers", "--decoder_layers"),
        ("--use_gpu", "--use_cpu"),
    ],
)
def test_a_name_with_another_meaning_is_not_suggested(typed, known):
    assert "Did you mean" not in nearest(typed, [known])


@pytest.mark.parametrize("typed", ["--warmupsteps", "--Warmup-Steps", "--wramup_step", "--warmup_stepss"])
def test_a_slip_is_corrected(typed):
    assert nearest(typed, ["--warmup_steps", "--warmup_ratio"]) == " Did you mean --warmup_steps?"


def test_a_boolean_flag_leaves_a_positional_word_alone():
    parser = Parser("x", None, RunOptions)
    parser.add_argument("checkpoint", nargs="?")
    assert vars(parser.read(["--dry-run", "a.pt"])) == {"checkpoint": "a.pt", "dry_run": "true"}
    assert vars(parser.read(["--fresh", "False", "a.pt"])) == {"checkpoint": "a.pt", "fresh": "False"}


def test_yaml_numbers_are_decimal():
    assert parse_yaml("[010, -007, 1_000, 0x10, 0, 1:30]", "a") == [10, -7, 1000, 16, 0, "1:30"]


def test_joined_files_may_each_have_a_bom(tmp_path):
    (tmp_path / "a.jsonl").write_text('\ufeff{"a": 1}\r\n\ufeff{"a": 2}\n', encoding="utf-8")
    assert list(read_json_lines(tmp_path / "a.jsonl")) == [(1, {"a": 1}), (2, {"a": 2})]


def test_a_file_name_cannot_steer_the_terminal_or_forge_a_line(capsys):
    Log().warn("한\x1b[2J\nb.mid is skipped")
    assert capsys.readouterr().out.endswith("] 한\\x1b[2J\\nb.mid is skipped\n")


def test_a_reversed_slurm_range_is_named():
    with pytest.raises(UserError, match=r"\[3-1\], which runs backwards"):
        dist.expand_hosts("n[3-1]")


@pytest.mark.parametrize(("terminal", "size"), [(True, 1), (False, 2)])
def test_an_interactive_slurm_shell_is_one_process_but_its_sruns_tasks_are_not(monkeypatch, terminal, size):
    monkeypatch.setattr(dist, "_has_terminal", lambda: terminal)
    env = dict.fromkeys(["SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_JOB_ID", "SLURM_PTY_PORT"], "0")
    assert dist.find_world({**env, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n1"}).size == size


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_a_lack_of_host_memory_is_one_line(capsys, allocate):
    with pytest.raises(SystemExit, match="1"):
        run_command(allocate)
    (line,) = capsys.readouterr().err.splitlines()
    assert "ran out of memory" in line


@pytest.mark.parametrize(("width", "message"), [(1, "limit of 100 tensors"), (10**12, "too large to build")])
def test_a_model_without_end_is_refused(monkeypatch, width, message):
    monkeypatch.setattr(setup, "MAX_TENSORS", 100)
    job = SimpleNamespace(build=lambda *_: [torch.nn.Linear(width, width) for _ in range(10**12)])
    with pytest.raises(UserError, match=message):
        setup._meta_model(job, Plan())


def test_plot_finds_versions_and_draws_any_name(tmp_path, capsys):
    folder = tmp_path / "한글 $_^$" / "v0"
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text('{"step": 1, "$_^$": 2}\n{"step": 2, "$_^$": "text"}\n')
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*Glyph")
        plot.main([str(folder.parent), "--output", str(tmp_path / "a.png"), "--keys", "$_^$"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_head_of_its_own_is_not_dropped_on_the_configs_word(tmp_path):
    hf.write_weights(tmp_path, SMALL, FusedDecoder(SMALL).state_dict(), whole=True)
    assert "head.weight" not in hf.read_weights(tmp_path, SMALL)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    tensors["lm_head.weight"][0, 0] += 1
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="lm_head.weight differs from the embedding. Set it to false"):
        hf.read_weights(tmp_path, SMALL)
    untied = hf.read_weights(tmp_path, dataclasses.replace(SMALL, tied=False))
    assert torch.equal(untied["head.weight"], tensors["lm_head.weight"])


@pytest.mark.parametrize("options", [{"rope_scaling": (8.0, 1.0, 4.0, 16.0)}, {"qk_norm": True}, {"qkv_bias": True}])
def test_a_written_config_loses_nothing(tmp_path, options):
    torch.manual_seed(0)
    config = dataclasses.replace(SMALL, init_std=0.3, **options)
    model = FusedDecoder(config).eval()
    (tmp_path / "config.json").write_text(json.dumps(hf.config_json(config)))
    hf.write_weights(tmp_path, config, model.state_dict(), whole=True)
    assert hf.read_config(tmp_path)[0] == config
    ids = torch.randint(20, (1, 30))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=0)
