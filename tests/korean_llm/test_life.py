"""A model's life after its first run: new starts from its weights, schedules, mixed data and milestones."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

import korean_llm
from common.cli import log
from common.cli.errors import UserError
from common.data.token_file import open_tokens
from common.models.fused_decoder import FusedDecoder
from korean_llm import evaluate, export, generate, pretrain
from korean_llm.compat import checkpoint
from korean_llm.recipe import lr_schedule
from korean_llm.settings import Train, read_settings
from tests.effects import changed_weights, last_state, record_inputs
from tests.korean_llm.test_mistakes import call, prepare_file
from tests.support import losses, rows, run, shared, start, wait_for

MODEL = ["--vocab_size=540", "--d_model=32", "--n_layers=1", "--n_heads=2", "--n_kv_heads=1", "--d_ffn=64"]
MODEL.append("--max_seq_len=8")
QUIET = ["--batch_size", "2", "--warmup_steps", "1", "--lr", "3e-3", "--report_to", "none"]


def train(folder, *flags):
    call(pretrain, *QUIET, "--checkpoint_dir", folder, *flags)
    return folder


def log_of(folder):
    return (folder / "train.log").read_text()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Three files of 15 windows. A window's first id tells which it is."""
    folder = tmp_path_factory.mktemp("sources")
    for number, name in enumerate("abc"):
        np.arange(120 * number + 10, 120 * number + 130, dtype="<u2").tofile(folder / f"{name}.bin")
    return [folder / f"{name}.bin" for name in "abc"]


def weighted(sources, *weights):
    return ["--train_data", *(f"{path}:{weight}" for path, weight in zip(sources, weights))]


@pytest.fixture(scope="module")
def finished(sources, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), *MODEL, "--train_data", sources[0], "--max_steps", 5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 0.55, 0.1]),
        ({"min_lr": 0.0}, [0, 1, 0.5, 0]),
        ({"lr_schedule": "linear", "min_lr": 0.2}, [0, 1, 0.6, 0.2]),
        ({"lr_schedule": "constant"}, [0, 1, 1, 1]),
        ({"lr_schedule": "wsd"}, [0, 1, 1, 0]),
        ({"lr_schedule": "wsd", "decay_fraction": 0.6}, [0, 1, 2 / 3, 0]),
        ({"lr_schedule": "wsd", "decay_steps": 80, "min_lr": 0.5}, [0, 1, 0.75, 0.5]),
    ],
)
def test_schedules(settings, expected):
    recipe = Train(max_steps=100, warmup_steps=20, lr=1.0, **settings)
    assert [lr_schedule(recipe)(done) for done in (0, 20, 60, 100)] == pytest.approx(expected)


def test_a_length_in_tokens_and_model_keys_as_flags(sources, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, *MODEL, *weighted(sources, 3, 2, 5), "--max_steps", 7, "--max_tokens", "1e3", "--dry_run")
    out = capsys.readouterr().out
    assert "Steps: 63;" in out and "--max_tokens replaces --max_steps" in out and "d_model=32" in out
    assert "b.bin, 120 tokens, share 20.0%, 1.67 epochs" in out and "Tokens: 1,008 in all" in out
    with pytest.raises(UserError, match="--n_heads: n_heads is 5"):
        read_settings(["--train_data", "x", "--n_heads", "5"])


def test_a_wsd_run_grows_from_its_milestone_and_milestones_stay(sources, tmp_path):
    wsd = [*MODEL, "--train_data", sources[0], "--lr_schedule", "wsd", "--decay_steps", 3, "--keep_checkpoints", 1]
    whole = train(tmp_path / "whole", *wsd, "--max_steps", 12, "--milestone_interval", 4, "--save_interval", 1)
    assert list(checkpoint.folder_of(whole).numbered().values()) == [4, 8, 9, 11, 12]

    grown = train(tmp_path / "grown", *wsd, "--max_steps", 8)
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        warnings = []
        patch.setattr(log.Log, "warn", lambda _, line: warnings.append(line))
        train(grown, *wsd, "--max_steps", 12, "--dry_run")
    advice = re.search(r"without a jump, add `(.*)`", " ".join(warnings))[1].split()
    train(grown, *wsd, "--max_steps", 12, *advice)
    assert losses(grown) == losses(whole) and "jumps" not in log_of(grown)


def test_new_weights_and_new_sources_go_on_where_each_file_was(sources, tmp_path):
    def first_ids(folder, *flags):
        inputs = record_inputs(FusedDecoder, train, folder, *MODEL, *flags)
        return [int(id) for batch in inputs.training for id in batch["ids"][:, 0]]

    seen = first_ids(tmp_path / "a", "--train_data", sources[0], "--max_steps", 2)
    mixed = ["--resume", tmp_path / "a"]
    seen += first_ids(tmp_path / "b", *mixed, *weighted(sources, 1, 1, 2), "--max_steps", 6)
    assert np.bincount((np.array(seen) - 10) // 120).tolist() == [6, 2, 4]
    seen += first_ids(tmp_path / "b", *mixed, *weighted(sources[::-1], 0, 3, 1), "--max_steps", 10)
    assert np.bincount((np.array(seen) - 10) // 120).tolist() == [8, 8, 4]
    for number, path in enumerate(sources):
        alone = first_ids(tmp_path / f"alone{number}", "--train_data", path, "--max_steps", 4)
        own = [id for id in seen if (id - 10) // 120 == number]
        assert own == alone[: len(own)]
    assert losses(tmp_path / "b", "tokens")[-1] == 10 * 16


def test_validation_by_file_under_a_cap(finished, sources, tmp_path):
    flags = ["--init_from", finished, "--train_data", sources[2], "--max_steps", 1, "--val_data", *sources[:2]]
    inputs = record_inputs(FusedDecoder, train, tmp_path, *flags, "--val_tokens", 24)
    assert [int(id) for batch in inputs.validation for id in batch["ids"][:, 0]] == [10, 50, 90, 130, 170, 210]
    (row,) = rows(tmp_path, "val_loss")
    assert row["val_loss/a"] < row["val_loss/b"]
    assert row["val_loss"] == pytest.approx((row["val_loss/a"] + row["val_loss/b"]) / 2)
    assert (tmp_path / "checkpoint-best/model.pt").samefile(tmp_path / "checkpoint-0000001/model.pt")


def test_the_mask_and_the_recipes_settings_each_act(corpus, tmp_path):
    flags = [*MODEL, "--max_seq_len", 64, "--train_data", corpus / "train.bin", "--max_steps", 1, "--warmup_steps", 0]
    plain = train(tmp_path / "plain", *flags)
    masked = train(tmp_path / "masked", *flags, "--document_mask")
    assert losses(masked) != losses(plain) and "documents end with id 2" in log_of(masked)
    assert changed_weights(train(tmp_path / "lr", *flags, "--embedding_lr_scale", 3), plain) == {"embedding.weight"}
    weights = last_state(train(tmp_path / "std", *flags, "--init_std", 0.1)).weights
    assert weights["layers.0.qkv.weight"].std() == pytest.approx(0.1, rel=0.1)


def test_init_from_takes_the_weights_alone_and_a_longer_context(finished, sources, tmp_path):
    source = shutil.copytree(finished, tmp_path / "source")
    flags = ["--train_data", sources[1], "--max_seq_len", 20, "--rope_theta", 5e4, "--config", "tiny"]
    new = train(tmp_path / "new", *flags, "--init_from", source, "--max_steps", 1)  # its one step has the lr 0
    assert not changed_weights(new, finished) and (last_state(new).step, last_state(new).updates) == (1, 1)
    assert korean_llm.load(new).config.rope_theta == 5e4 and "describes another model" in log_of(new)

    with pytest.raises(UserError, match="began with random weights"):
        train(source, "--train_data", sources[1], "--init_from", new)
    with pytest.raises(UserError, match="--d_model is 64, but the weights"):
        train(tmp_path / "other", *flags, "--init_from", source, "--d_model", 64)
    shutil.rmtree(source)
    train(new, *flags, "--init_from", source, "--max_steps", 2)
    assert len(losses(train(new, "--train_data", sources[1], "--max_steps", 3))) == 3


@pytest.mark.parametrize(
    ("family", "options", "saved_as"),
    [
        ("Qwen3", {"head_dim": 8, "tie_word_embeddings": False}, "config.json"),
        ("Qwen2", {"tie_word_embeddings": True}, "config.json"),
        ("Llama", {"tie_word_embeddings": True, "rms_norm_eps": 1e-6}, "config.yaml"),
    ],
)
def test_a_hugging_face_model_goes_on_and_comes_back_whole(corpus, tmp_path, capsys, family, options, saved_as):
    sizes = {"vocab_size": 540, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}
    config = getattr(transformers, f"{family}Config")(**sizes, **options, initializer_range=0.2, own_key=[1])
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    theirs.save_pretrained(tmp_path / "base")
    shutil.copy(corpus / "tokenizer.json", tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text('{"eos_token": "</s>", "chat_template": "own"}')

    flags = ["--train_data", corpus / "train.bin", "--max_steps", 3, "--save_interval", 2]
    inputs = record_inputs(FusedDecoder, train, tmp_path / "run", *flags, "--init_from", tmp_path / "base")
    first = inputs.training[0]
    loss = torch.nn.functional.cross_entropy(
        theirs(first["ids"]).logits.flatten(0, 1), first["labels"].flatten(), ignore_index=-1
    )
    assert losses(tmp_path / "run")[0] == pytest.approx(loss.item(), rel=1e-5)
    assert (tmp_path / "run/checkpoint-0000003" / saved_as).is_file()
    train(tmp_path / "branch", *flags, "--resume", tmp_path / "run/checkpoint-0000002")
    assert not changed_weights(tmp_path / "branch", tmp_path / "run")

    call(export, "--checkpoint", tmp_path / "branch", "--output", tmp_path / "out")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        before, after = (json.loads((tmp_path / folder / name).read_text()) for folder in ("base", "out"))
        assert before.items() <= after.items()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again(first["ids"]).logits, korean_llm.load(tmp_path / "run")(first["ids"]))

    flags = ["--train_data", corpus / "train.bin", "--max_steps", 1, "--max_seq_len", 64, "--rope_theta", 1e5]
    train(tmp_path / "long", *flags, "--init_from", tmp_path / "run")
    call(export, "--checkpoint", tmp_path / "long", "--output", tmp_path / "long_out", "--dtype", "bf16")
    longer = transformers.AutoConfig.from_pretrained(tmp_path / "long_out")
    assert (longer.max_position_embeddings, longer.rope_parameters["rope_theta"], longer.own_key) == (64, 1e5, [1])


def test_generate_streams_whole_characters_for_each_prompt(finished, corpus, tmp_path, monkeypatch):
    pieces = []
    monkeypatch.setattr(log, "say", lambda line, stream=None, end="\n": pieces.append(line + end))
    vocabulary = generate.open_vocabulary(corpus)
    reply = vocabulary.encode("강가에 🙂")

    def continuation(*_):
        for number, id in enumerate(reply):
            assert number < 3 or pieces, "text comes before the last token does"
            yield id

    monkeypatch.setattr("korean_llm.infer.decoding.continuations", lambda *_: [continuation(), continuation()])
    (tmp_path / "prompts.txt").write_text("봄\n\n눈\n")
    call(generate, "--checkpoint", finished, "--tokenizer", corpus, "--prompts", tmp_path / "prompts.txt")
    assert "".join(pieces) == "봄 강가에 🙂\n눈 강가에 🙂\n"


def test_evaluate_shares_its_windows_among_ranks(finished, sources, capsys):
    flags = ["--checkpoint", finished, "--data", sources[1]]
    call(evaluate, *flags)
    alone = json.loads(capsys.readouterr().out)
    assert json.loads(run("korean_llm.evaluate", *flags, ranks=2).out) == pytest.approx(alone)


@pytest.mark.exhaustive
def test_the_planned_run_killed_and_rerun_on_two_ranks(finished, sources, tmp_path):
    flags = [*QUIET, "--init_from", finished, *weighted(sources, 0.3, 0.2, 0.5), "--max_tokens", 240 * 32]
    flags += ["--warmup_steps", 200, "--lr", 3e-5, "--min_lr", 1e-5, "--save_interval", 50, "--checkpoint_dir"]
    whole = run("korean_llm.pretrain", *flags, tmp_path / "whole", ranks=2)
    assert "share 30.0%" in whole.out
    assert losses(tmp_path / "whole", "lr")[100::100] == pytest.approx([1.5e-5, 3e-5])
    assert losses(tmp_path / "whole", "lr")[-1] == pytest.approx(1e-5, rel=0.01)

    ranks = start("korean_llm.pretrain", *flags, tmp_path / "broken", ranks=2)
    wait_for((tmp_path / "broken/resume/step-50").exists)
    for process in ranks.processes:
        process.kill()
    assert ranks.wait().codes == [-9, -9]
    assert "Resuming from" in run("korean_llm.pretrain", *flags, tmp_path / "broken", ranks=2).out
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")
    assert not changed_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_smollm2_goes_on_in_korean(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M"
    corpus = shared("data", "korean", "val.jsonl.xz")
    prepare_file(corpus, name, tmp_path / "train.bin", "--val_split", 0.1)
    open_tokens(tmp_path / "val.bin")[:2049].tofile(tmp_path / "held_out.bin")

    def bits_per_byte(model):
        capsys.readouterr()
        scoring = ["--data", tmp_path / "held_out.bin", "--tokenizer", name, "--seq_len", 256, "--stride", 256]
        call(evaluate, "--checkpoint", model, *scoring)
        return json.loads(capsys.readouterr().out)["bits_per_byte"]

    flags = ["--init_from", name, "--train_data", tmp_path / "train.bin", "--max_seq_len", 256, "--lr", 3e-5]
    inputs = record_inputs(FusedDecoder, train, tmp_path / "run", *flags, "--max_steps", 16, "--warmup_steps", 3)
    first = inputs.training[0]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(theirs(first["ids"]).logits.flatten(0, 1), first["labels"].flatten())
    before = bits_per_byte(last_state(tmp_path / "run").extra_state["base"]["folder"])
    after = bits_per_byte(tmp_path / "run")
    print(f"first loss {losses(tmp_path / 'run')[0]} and {loss.item()}; bits per byte {before} to {after}")
    assert losses(tmp_path / "run")[0] == pytest.approx(loss.item(), rel=1e-5) and after < before

    result = tmp_path / "run/checkpoint-0000016"
    ids = transformers.AutoTokenizer.from_pretrained(result)("봄이 오면", return_tensors="pt").input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(result)(ids).logits
    torch.testing.assert_close(logits, korean_llm.load(result)(ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("fast", "usual"), [("tiny_fast", "tiny"), ("3b_fast", "3b_pretrain")])
def test_the_fast_presets_train_the_same_models_with_muon(fast, usual):
    ours, theirs = (read_settings(["--train_data=x", f"--config={name}"]) for name in (fast, usual))
    assert ours.model == theirs.model and ours.train.max_steps < theirs.train.max_steps
    assert (ours.options.optimizer, ours.options.muon_momentum, theirs.options.optimizer) == ("muon", 0.9, "adamw")
    assert read_settings(["--train_data=x", f"--config={fast}", "--optimizer=adamw"]).options.optimizer == "adamw"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_under_muon_an_anneal_from_a_milestone_is_the_unbroken_run(sources, tmp_path, ranks):
    def anneal(name, *more):
        flags = [*QUIET, *MODEL, *weighted(sources, 1, 2, 1), "--optimizer", "muon", "--lr_schedule", "wsd"]
        flags += ["--decay_steps", 4, "--max_steps", 8, "--save_interval", 1, "--checkpoint_dir", tmp_path / name]
        run("korean_llm.pretrain", *flags, *more, ranks=ranks)
        return tmp_path / name

    whole = anneal("whole")
    assert "held up to step 4, which is a milestone, then down to 0" in log_of(whole)
    assert not (whole / "resume/step-4").exists()
    moved = shutil.copytree(whole / "checkpoint-0000004", tmp_path / "moved")
    for step, source in ((4, moved), (7, whole / "checkpoint-0000007")):  # the state of step 7 is not pruned yet
        branch = anneal(f"branch{step}", "--resume", source)
        assert losses(branch) == losses(whole)[step:] and not changed_weights(branch, whole)
        assert "starts at 0" not in log_of(branch)


def test_a_tokenizers_start_token_begins_each_prompt(finished, corpus, tmp_path, monkeypatch):
    shutil.copy(corpus / "tokenizer.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    prompts = []
    monkeypatch.setattr(
        "common.infer.generation.Engine.stream", lambda _, request: prompts.append(request.prompt) or []
    )
    for folder in (corpus, tmp_path):
        call(generate, "--checkpoint", finished, "--tokenizer", folder, "--prompt", "봄")
    ids = generate.open_vocabulary(corpus).encode("봄")
    assert prompts == [ids, [1, *ids]]
