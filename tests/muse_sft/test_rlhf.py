"""Preference tuning: the losses, the reference and its cache, engines, and resuming."""

import json
import math
import random
import re
import shutil
import signal

import pytest
import torch

import muse_sft
from common.cli.errors import DryRunDone, UserError
from common.models import fused_decoder
from common.models.config import DecoderConfig
from common.models.reference import Decoder
from common.models.shared_prefixes import SharedPrefixes
from muse_sft import recipe_preferences, reference_model, rlhf, train
from muse_sft.data.pair_sampler import Replies
from muse_sft.settings import RlhfFlags, read_flags
from tests.muse_sft.helpers import MODEL, call, chat_model, here, inspected, logged, newest, weights, write_rows
from tests.support import losses, run, start

WORDS = ["봄은", "삼월에", "옵니다", "오늘", "날씨는", "맑습니다", "Hello", "there", "be", "brief"]
RNG = random.Random(0)
PAIRS = [
    {key: " ".join(RNG.choices(WORDS, k=RNG.randint(2, 9))) for key in ("prompt", "chosen", "rejected")}
    for _ in range(8)
]
BARE = ["--model", "m", "--dataset", "d.jsonl"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    chat_model(folder / "model")
    write_rows(folder / "pairs.jsonl", PAIRS[:7])
    write_rows(folder / "val.jsonl", [PAIRS[7], PAIRS[7] | {"prompt": "Hello"}, PAIRS[7] | {"chosen": "봄은"}])
    return folder


def flags_for(files, *more):
    data = ("--dataset", files / "pairs.jsonl", "--val_dataset", files / "val.jsonl", "--eval_steps", 2)
    steps = ("--max_steps", 4, "--learning_rate", 3e-3, "--gradient_accumulation_steps", 4)
    return ["--model", files / "model", *data, *steps, "--rlhf_type", "dpo", "--rpo_alpha", 0.2, *more]


@pytest.fixture(scope="module")
def plain_run(files):
    return here(rlhf, files / "plain", *flags_for(files, "--kernels", "plain"))


def assert_close(folder, expected):
    for key in ("loss", "grad_norm", "val_loss", "val_rewards/margins"):
        assert losses(folder, key) == pytest.approx(losses(expected, key), rel=2e-4, abs=2e-5), key


def log_probs(model, rows):
    """Of each pair's two replies, [pairs, 2], from the plain model's full logits."""

    def of(ids, labels):
        logits = model(torch.tensor([ids]))[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()

    sides = ("", "rejected_")
    return torch.tensor([[of(row[f"{side}input_ids"], row[f"{side}labels"]) for side in sides] for row in rows])


def test_the_defaults_are_swifts():
    found = {method: read_flags(None, [*BARE, "--rlhf_type", method], "rlhf") for method in ("dpo", "orpo", "simpo")}
    values = {name: (one.rlhf.beta, one.rlhf.nll_weight, one.data.loss_scale) for name, one in found.items()}
    assert values == {"dpo": (0.1, 0, "last_round"), "orpo": (0.1, 1, "default"), "simpo": (2, 1, "last_round")}
    default = read_flags(None, BARE, "rlhf")
    assert (default.rlhf.rlhf_type, default.rlhf.simpo_gamma, default.rlhf.label_smoothing) == ("dpo", 1, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rlhf_type grpo", "not a choice"),
        ("--rlhf_type orpo --ref_model m", "orpo has no reference"),
        ("--loss_type simpo", "--loss_type simpo is not implemented for --rlhf_type dpo"),
        ("--loss_scale all", "not implemented for pairs"),
        ("--ld_alpha 0.5", "--ld_alpha 0.5 is not implemented"),
        ("--beta 0", "nothing would be learnt"),
        ("--pretrain_data a.txt", "only for muse_sft.train"),
    ],
)
def test_what_cannot_run_is_refused_by_name(flags, message):
    with pytest.raises(UserError, match=message):
        read_flags(None, [*BARE, *flags.split()], "rlhf")


def test_the_losses_by_hand_and_at_their_extremes():
    def loss(log_probs, **flags):
        values = torch.tensor(log_probs, requires_grad=True)
        replies = Replies(
            values[:, None], torch.tensor([[2.0], [4.0]]), torch.tensor([[-5.0], [-6.0]]), torch.zeros(())
        )
        total, _ = recipe_preferences.preference_loss(replies, RlhfFlags(**flags))
        assert torch.autograd.grad(total, values)[0].isfinite().all()
        return total.item()

    margin = 0.5 * ((-3 + 5) - (-8 + 6))
    smoothed = 0.9 * math.log1p(math.exp(-margin)) + 0.1 * math.log1p(math.exp(margin))
    assert loss([-3.0, -8.0], beta=0.5, label_smoothing=0.1) == pytest.approx(smoothed)
    for method in recipe_preferences.METHODS:
        for extreme in ([0.0, 0.0], [0.0, -1e4], [-1e4, 0.0]):
            assert math.isfinite(loss(extreme, rlhf_type=method))


def test_the_fused_model_gives_the_plain_ones_steps_however_they_are_split(files, plain_run, tmp_path, monkeypatch):
    monkeypatch.delattr(fused_decoder.FusedDecoder, "logits")
    monkeypatch.delattr(Decoder, "logits")  # the full logits never exist
    batch = ("--per_device_train_batch_size", 4, "--gradient_accumulation_steps", 1, "--per_device_eval_batch_size", 2)
    assert_close(here(rlhf, tmp_path, *flags_for(files, *batch, "--gradient_checkpointing", "true")), plain_run)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.003)])
def test_in_16_bits_the_steps_are_nearly_the_same(files, plain_run, tmp_path, precision, tolerance):
    folder = here(rlhf, tmp_path, *flags_for(files, "--precision", precision, "--max_steps", 1))
    for key in ("loss", "grad_norm"):
        assert losses(folder, key) == pytest.approx(losses(plain_run, key)[:1], rel=tolerance)


@pytest.mark.exhaustive
def test_the_triton_kernels_give_those_steps_under_yarn_and_without_rope_too(files, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = chat_model(tmp_path / "model", model_type="smollm3", no_rope_layers=[1, 0], rope_scaling=yarn, head_dim=16)
    flags = ["--model", model, "--dataset", f"{files / 'pairs.jsonl'}#2", "--max_steps", 2, "--learning_rate", 1e-3]
    flags += ["--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 1, "--rpo_alpha", 0.2]
    plain = here(rlhf, tmp_path / "a", *flags, "--kernels", "plain")
    flags += ["--kernels", "triton", "--precision", "fp16", "--add_version", "false", "--report_to", "none"]
    assert "Triton" in run("tests.kernels.interpreter", "muse_sft.rlhf", *flags, "--output_dir", tmp_path / "b").out
    for key in ("loss", "grad_norm"):
        assert losses(tmp_path / "b", key) == pytest.approx(losses(plain, key), rel=5e-3)


def test_a_shared_prompt_is_computed_once():
    firsts = [torch.tensor([1, 2, 3, 4]), torch.tensor([5, 6])]
    seconds = [torch.tensor([1, 2, 9]), torch.tensor([7, 6, 8])]
    model = fused_decoder.FusedDecoder(DecoderConfig(10, 16, 2, 2, 1, 8, 16, init_std=0.3))
    seen = []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    logits = model(torch.cat([*firsts, *seconds]), sequences=SharedPrefixes.of_pairs(firsts, seconds))
    assert seen == [10]
    torch.testing.assert_close(logits, torch.cat([model(ids[None])[0] for ids in (*firsts, *seconds)]))


def test_packed_pairs_give_the_loss_of_the_same_pairs_alone(files, tmp_path):
    whole = here(rlhf, tmp_path / "a", *flags_for(files, "--gradient_accumulation_steps", 7, "--max_steps", 2))
    packed = here(
        rlhf, tmp_path / "b", *flags_for(files, "--packing", "true", "--packing_length", 200, "--max_steps", 2)
    )
    assert re.search("Packing: 7 samples in [1-4] rows", (packed / "train.log").read_text())
    assert_close(packed, whole)


@pytest.mark.parametrize("tuning", ["full", "lora"])
def test_a_reference_of_another_size_gives_the_formulas_first_loss(files, tmp_path, capsys, tuning):
    other = chat_model(tmp_path / "other", seed=1, num_hidden_layers=1)
    rows, _ = inspected(capsys, files / "pairs.jsonl", "--rlhf_type", "dpo", model=files / "model")
    chosen, rejected = (log_probs(muse_sft.load(files / "model"), rows) - log_probs(muse_sft.load(other), rows))[:4].T
    flags = flags_for(files, "--ref_model", other, "--rpo_alpha", 0, "--max_steps", 1, "--train_type", tuning)
    expected = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean().item()
    assert losses(here(rlhf, tmp_path / "run", *flags)) == pytest.approx([expected], abs=1e-5)
    assert abs(expected - math.log(2)) > 0.01


def test_the_reference_has_the_adapter_only_where_swift_gives_it_one(files, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", [{"query": "Hello", "response": "봄은 봄은"}])
    sft = ("--model", files / "model", "--dataset", chats, "--lora_rank", 2, "--max_steps", 2, "--learning_rate", 0.02)
    adapter = here(train, tmp_path / "sft", *sft) / "checkpoint-2"

    def first_loss(name, *more):
        flags = flags_for(files, "--rpo_alpha", 0, "--max_steps", 1, "--train_type", "lora", *more)
        return losses(here(rlhf, tmp_path / name, *flags))[0]

    assert first_loss("both", "--adapters", adapter, "--ref_adapters", adapter) == pytest.approx(math.log(2), abs=1e-5)
    assert first_loss("model", "--model", adapter) == pytest.approx(math.log(2), abs=1e-5)
    against_the_base = first_loss("named", "--model", adapter, "--ref_model", files / "model")
    assert first_loss("base", "--adapters", adapter) == against_the_base != pytest.approx(math.log(2), abs=1e-3)


def test_a_reference_with_other_ids_is_refused(files, tmp_path):
    with pytest.raises(UserError, match="has another tokenizer than --model"):
        here(rlhf, tmp_path, *flags_for(files, "--ref_model", MODEL))


def test_the_reference_pass_goes_on_where_it_stopped_and_follows_the_weights(files, tmp_path, monkeypatch):
    computed = []
    compute = reference_model.ReferencePass._compute

    def counting(self, pairs, part):
        computed.append(len(part))
        if computed == [3, 3]:
            raise KeyboardInterrupt
        return compute(self, pairs, part)

    def parts_of(name, *more):
        before = len(computed)
        here(rlhf, tmp_path / name, *flags_for(files, "--cache_dir", tmp_path / "cache", "--max_steps", 1, *more))
        return computed[before:]

    monkeypatch.setattr(reference_model, "PART_PAIRS", 3)
    monkeypatch.setattr(reference_model.ReferencePass, "_compute", counting)
    with pytest.raises(KeyboardInterrupt):
        parts_of("a")
    assert parts_of("a") == [3, 1, 3]  # the rest of the 7 training pairs, and the 3 of validation
    assert parts_of("b", "--beta", 0.5, "--dataset_shuffle", "true") == []

    (part, *_) = sorted((tmp_path / "cache").glob("reference-*/[0-9a-f]*"), key=lambda path: path.stat().st_size)
    part.write_bytes(bytes([part.read_bytes()[0] ^ 1]) + part.read_bytes()[1:])
    assert parts_of("c") == [1]
    assert losses(tmp_path / "c") == losses(tmp_path / "a")

    other = chat_model(tmp_path / "other", seed=1)
    assert parts_of("d", "--ref_model", other) == [3, 3, 1, 3]
    chat_model(other, seed=2)
    with pytest.raises(UserError, match="reference_checksum was"):
        parts_of("d", "--ref_model", other, "--max_steps", 2)


def test_a_dry_run_names_the_method_and_writes_nothing(files, tmp_path, capsys):
    with pytest.raises(DryRunDone):
        here(rlhf, tmp_path / "run", *flags_for(files, "--dry_run"))
    assert (
        f"dpo, beta 0.1; plus 0.2 x the chosen replies' cross-entropy; the reference is {files}"
        in capsys.readouterr().out
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("engine", "tuning"),
    [*((engine, "full") for engine in ("ddp", "zero1", "fsdp", "hsdp")), ("ddp", "lora"), ("fsdp", "lora")],
)
def test_two_ranks_give_one_ranks_steps_and_a_killed_run_resumes_exactly(files, tmp_path, engine, tuning):
    flags = flags_for(files, "--train_type", tuning, "--save_steps", 2, "--report_to", "none", "--logging_steps", 1)
    flags += ["--dataloader_num_workers", 0, "--dataset_shuffle", "false", "--train_dataloader_shuffle", "false"]
    alone = here(rlhf, tmp_path / "alone", *flags)
    flags += ["--engine", engine, "--gradient_accumulation_steps", 2, "--output_dir"]
    run("muse_sft.rlhf", *flags, tmp_path / "unbroken", ranks=2)
    unbroken = newest(tmp_path / "unbroken")
    assert_close(unbroken, alone)

    # Each step is saved, and waits for the save before it. The cache goes too, so the reference runs again.
    killed = start(
        "tests.muse_sft.interrupted", 3, int(signal.SIGKILL), *flags, tmp_path / "b", "--state_minutes", 1e-9, ranks=2
    )
    assert -signal.SIGKILL in killed.wait().codes
    shutil.rmtree(tmp_path / "b" / "cache")
    assert "Resuming from" in run("muse_sft.rlhf", *flags, tmp_path / "b", ranks=2).out
    resumed = newest(tmp_path / "b")
    for key in ("loss", "grad_norm", "val_loss"):
        assert losses(resumed, key) == losses(unbroken, key)
    margins = [[row["rewards/margins"] for row in logged(folder, "loss")] for folder in (resumed, unbroken)]
    assert margins[0] == margins[1]
    name = "model.safetensors" if tuning == "full" else "adapter_model.safetensors"
    assert (resumed / "checkpoint-4" / name).read_bytes() == (unbroken / "checkpoint-4" / name).read_bytes()


@pytest.mark.parametrize("command", [train, rlhf])
def test_the_scorecard_is_the_checkpoints_and_changes_no_step(files, tmp_path, capsys, command):
    from korean_llm import score

    rows = [{"query": pair["prompt"], "response": pair["chosen"], "rejected_response": "be be"} for pair in PAIRS]
    (tmp_path / "held.txt").write_text("봄은 언제 오나요?\n\nFine.", encoding="utf-8")
    (tmp_path / "ask.txt").write_text("Hello\n봄은", encoding="utf-8")
    scoring = ["--text", tmp_path / "held.txt", "--prompts", tmp_path / "ask.txt", "--reply_tokens", 4]
    flags = ["--model", files / "model", "--dataset", write_rows(tmp_path / "rows.jsonl", rows), "--max_steps", 2]
    flags += ["--learning_rate", 0.01, "--eval_steps", 1]
    scored = here(command, tmp_path / "a", *flags, *scoring, "--eval_on_start")
    assert losses(scored) == losses(here(command, tmp_path / "b", *flags))

    capsys.readouterr()
    call(score, "--models", files / "model", scored / "checkpoint-2", *scoring)
    expected = list(json.loads(capsys.readouterr().out).values())
    for key in ("text/held/bits_per_byte", "prompts/greedy/characters"):
        assert losses(scored, key)[::2] == pytest.approx([scores[key] for scores in expected], rel=1e-5)


def test_an_unfinished_run_of_the_other_command_is_left_alone(files, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"query": "Hello", "response": "봄은", "rejected_response": "be be"}])
    flags = ["--model", files / "model", "--dataset", rows, "--max_steps", 1, "--loss_scale", "default"]
    output = here(train, tmp_path / "runs", *flags, "--add_version", "true")
    mark = newest(output) / "run.json"
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {"finished": False}))
    before = weights(mark.parent / "checkpoint-1")
    here(rlhf, output, *flags, "--add_version", "true", "--lora_dropout", 0)
    assert newest(output) != mark.parent and losses(newest(output)) == pytest.approx([math.log(2)], abs=1e-5)
    torch.testing.assert_close(weights(mark.parent / "checkpoint-1"), before, atol=0, rtol=0)
