"""LoRA against the PEFT library: the same training, each other's adapters, merging and resuming."""

import json
import re
import shutil
import signal

import peft
import pytest
import torch
import transformers

import muse_sft
import muse_sft.train
from common.cli.errors import UserError
from common.io.tensors import load_safetensors
from common.models.model_folder import find_model
from common.resume.state import read_state
from muse_sft import evaluate, generate, merge
from tests.muse_sft.helpers import MODEL, QUICK, SAMPLES, call, chat, inspected, newest, write_rows
from tests.support import losses, run, start

IDS = torch.arange(400, 530)[None]  # they include the audio tokens
STEPS = 5
PLAIN_STEPS = (
    *("--max_steps", STEPS, "--gradient_accumulation_steps", 1, "--lr_scheduler_type", "constant"),
    *("--dataset_shuffle", "false", "--train_dataloader_shuffle", "false", "--val_dataset", SAMPLES / "val.jsonl"),
    *("--add_version", "false", "--save_strategy", "steps"),
)
ADAPTERS = {
    "all layers": {"target_modules": "all-linear"},
    "q and v, rsLoRA, norms": {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "modules_to_save": ["norm"]},
    "embedding and head": {"target_modules": ["up_proj", "o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "token rows": {"target_modules": ["k_proj", "down_proj"], "trainable_token_indices": list(range(469, 535))},
}


def train(folder, *flags):
    call(muse_sft.train, *QUICK, "--output_dir", folder, *PLAIN_STEPS, *flags)
    return folder / f"checkpoint-{STEPS}"


def base_model(path=MODEL):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def peft_adapter(folder, **options):
    """A new adapter of PEFT's, whose B is not zero."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model(), peft.LoraConfig(r=4, lora_alpha=12, task_type="CAUSAL_LM", **options))
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.02)
    model.save_pretrained(folder)
    return model


def adapter_tensors(checkpoint):
    return load_safetensors(checkpoint / "adapter_model.safetensors")


@torch.no_grad()
def assert_same_logits(ours, theirs, ids=IDS):
    torch.testing.assert_close(muse_sft.load(ours)(ids), theirs.eval()(ids).logits, atol=1e-4, rtol=0)


def peft_steps(model, rows):
    """Yields each step's loss and gradient norm, under swift's optimizer."""
    params = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"params": [param for param in params if param.ndim > 1], "weight_decay": 0.1},
        {"params": [param for param in params if param.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for row in rows:
        loss = model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item()


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_from_pefts_adapter_each_step_is_pefts_and_peft_loads_the_result(name, tmp_path, capsys):
    theirs = peft_adapter(tmp_path / "start", **ADAPTERS[name])
    assert_same_logits(tmp_path / "start", theirs)
    rows, _ = inspected(capsys, SAMPLES / "train.jsonl", "--max_length", 163)
    their_losses, their_norms = zip(*peft_steps(theirs.train(), rows[:STEPS]))

    checkpoint = train(tmp_path / "run", "--adapters", tmp_path / "start")
    assert losses(tmp_path / "run") == pytest.approx(their_losses, abs=1e-5)
    assert losses(tmp_path / "run", "grad_norm") == pytest.approx(their_norms, rel=1e-4)
    assert adapter_tensors(checkpoint).keys() == adapter_tensors(tmp_path / "start").keys()
    assert_same_logits(checkpoint, peft.PeftModel.from_pretrained(base_model(), checkpoint))

    call(merge, "--adapters", tmp_path / "run")
    assert_same_logits(checkpoint, base_model(f"{checkpoint}-merged"))

    # optimizer.pt numbers the parameters as transformers does.
    moments = torch.load(checkpoint / "optimizer.pt")["state"].values()
    shapes = sorted((param.shape for param in theirs.parameters() if param.requires_grad), key=len, reverse=True)
    assert [entry["exp_avg"].shape for entry in moments] == shapes


@pytest.mark.parametrize("tied", [True, False])
def test_new_tokens_train_beside_the_adapters(tied, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(MODEL, model, copy_function=shutil.copyfile)
    model.chmod(0o755)
    stock = base_model()
    if not tied:
        stock.config.tie_word_embeddings = False
        stock.lm_head.weight = torch.nn.Parameter(stock.lm_head.weight.flip(0))
    stock.save_pretrained(model)
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "<new><new><AUDIO_1>")])
    flags = ("--model", model, "--dataset", data, "--lora_rank", 2, "--new_special_tokens", "<new>")
    checkpoint = train(tmp_path / "run", *flags, "--train_audio_tokens", "--lora_dropout", 0)

    ours = muse_sft.load(checkpoint)
    changed = ((ours.head or ours.embedding).weight[:535] != stock.lm_head.weight).any(1).nonzero()[:, 0]
    assert changed.tolist() == list(range(469, 535))
    stock.resize_token_embeddings(640, mean_resizing=False)
    assert_same_logits(checkpoint, peft.PeftModel.from_pretrained(stock, checkpoint), IDS + 6)
    assert transformers.AutoTokenizer.from_pretrained(checkpoint).encode("<new>") == [535]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("lora"), "--train_type", "lora", "--save_steps", 2)


def test_a_state_holds_only_what_trains(trained):
    state = read_state(trained.parent / "resume" / f"step-{STEPS}")
    assert state.weights.keys() == state.exp_avg.keys() and len(state.weights) == 2 * 7 * 2
    assert all(".adapters." in name for name in state.weights)


@pytest.mark.parametrize(
    "flags",
    [
        ("--lora_dropout", 0),
        ("--lora_alpha", 8),
        ("--use_rslora",),
        ("--lora_rank", 4),
        ("--target_regex", ".*0.*proj"),
    ],
)
def test_each_flag_acts(flags, trained, tmp_path):
    train(tmp_path, *flags)
    first, *later = losses(tmp_path)
    assert first == losses(trained.parent)[0]  # B is zero
    assert later != pytest.approx(losses(trained.parent)[1:], abs=1e-4)


def test_recomputing_draws_the_same_dropout(trained, tmp_path):
    again = train(tmp_path, "--train_type", "lora", "--gradient_checkpointing", "true")
    torch.testing.assert_close(adapter_tensors(again), adapter_tensors(trained), atol=0, rtol=0)


def test_a_checkpoint_resumes_without_its_run(trained, tmp_path):
    alone = shutil.copytree(trained.with_name("checkpoint-2"), tmp_path / "alone")
    resumed = train(tmp_path / "run", "--train_type", "lora", "--resume_from_checkpoint", alone)
    torch.testing.assert_close(adapter_tensors(resumed), adapter_tensors(trained), atol=0, rtol=0)
    with pytest.raises(UserError, match="scale 4.*but the flags ask for.*scale 1"):
        train(tmp_path / "other", "--lora_alpha", 8, "--resume_from_checkpoint", alone)
    with pytest.raises(UserError, match="only with --train_type lora"):
        train(tmp_path / "full", "--resume_from_checkpoint", alone)


@pytest.mark.parametrize(
    ("ranks", "engine"),
    [
        pytest.param(1, "ddp", marks=pytest.mark.slow),
        pytest.param(2, "ddp", marks=pytest.mark.exhaustive),
        pytest.param(2, "fsdp", marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_exactly(ranks, engine, tmp_path):
    """With all else that is new and random or stateful. The base has 16 bits, as on a GPU."""
    lora = ("--train_type", "lora", "--train_audio_tokens", "--bf16", "--engine", engine, "--eval_on_start")
    data = ("--packing", "--packing_length", 300, "--neftune_noise_alpha", 5, "--eval_samples", 2)
    steps = ("--max_steps", STEPS, "--gradient_accumulation_steps", 2, "--save_strategy", "steps", "--save_steps", 2)
    flags = (*QUICK, *lora, *data, *steps, "--max_new_tokens", 2, "--output_dir")
    run("muse_sft.train", *flags, tmp_path / "unbroken", ranks=ranks)
    # By the last step, the state of step 2 is whole. That of step 4 may still be being written.
    killed = start("tests.muse_sft.interrupted", STEPS, int(signal.SIGKILL), *flags, tmp_path / "killed", ranks=ranks)
    assert killed.wait().codes[-1] == -signal.SIGKILL
    assert re.search("after step [24]", run("muse_sft.train", *flags, tmp_path / "killed", ranks=ranks).out)

    unbroken, resumed = newest(tmp_path / "unbroken"), newest(tmp_path / "killed")
    for key in ("loss", "val_loss", "val_well_formed"):
        assert losses(resumed, key) == losses(unbroken, key)
    found, wanted = (adapter_tensors(find_model(str(folder))) for folder in (resumed, unbroken))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("engine", ["ddp", "zero1", "fsdp"])
def test_two_ranks_train_as_one_does(engine, kernels, tmp_path):
    flags = ("--lora_dropout", 0, "--train_audio_tokens", "--modules_to_save", "all-norm")
    train(tmp_path / "one", *flags, "--gradient_accumulation_steps", 4)
    two = (*flags, "--gradient_accumulation_steps", 2, "--engine", engine, "--output_dir", tmp_path / "two")
    run("muse_sft.train", *QUICK, *PLAIN_STEPS, *two, "--kernels", kernels, ranks=2)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)


def test_evaluate_and_generate_take_an_adapter(trained, tmp_path, capsys):
    for how in (("--model", trained), ("--adapters", trained.parent), ("--model", MODEL, "--adapters", trained)):
        call(evaluate, *how, "--dataset", SAMPLES / "val.jsonl")
        found = json.loads(capsys.readouterr().out)["eval_loss"]
        assert found == pytest.approx(losses(trained.parent, "val_loss")[-1], abs=1e-5)
    call(merge, "--adapters", trained, "--output_dir", tmp_path / "merged")
    capsys.readouterr()
    replies = []
    for how in (("--adapters", trained), ("--model", tmp_path / "merged"), ("--model", MODEL, "--history", "trained")):
        call(generate, *how, "--prompt", "Sing.", "--max_new_tokens", 12)
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target_modules", "q_prj"), "no module q_prj. Did you mean q_proj"),
        (("--target_modules", "all-linear", "lm_head"), "--modules_to_save lm_head"),
        (("--modules_to_save", "q_proj"), "shares one matrix with"),
        (("--lora_rank", 2, "--precision", "fp8"), "LoRA in FP8"),
    ],
)
def test_what_cannot_be_built_is_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *flags)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora True is not implemented"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights"),
        ({"revision": "v2"}, "revision v2"),
        ({"r": 3}, "does not fit the model"),
        ({"base_model_name_or_path": "/gone"}, "--model BASE --adapters"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(change, message, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "adapter", ignore=shutil.ignore_patterns("args.json"))
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | change))
    with pytest.raises(UserError, match=message):
        muse_sft.load(folder)


@pytest.mark.slow
def test_a_real_base_model_learns_to_chat_and_to_stop(tmp_path):
    taught = {
        "Who are you?": "I am Quintet, a small singing assistant.",
        "What is your favourite key?": "D minor, because it sounds like rain.",
        "How many strings has your harp?": "My harp has nineteen strings.",
        "Where do you practise?": "In the lighthouse, every morning.",
    }
    data = write_rows(tmp_path / "a.jsonl", [chat(*pair) for pair in taught.items()])
    steps = ("--max_steps", 40, "--per_device_train_batch_size", 4, "--gradient_accumulation_steps", 1)
    lora = ("--train_type", "lora", "--learning_rate", 1e-3, "--report_to", "none")
    model = ("--model", "HuggingFaceTB/SmolLM2-135M")
    call(muse_sft.train, *model, "--dataset", data, "--output_dir", tmp_path / "run", *steps, *lora)
    checkpoint = find_model(str(tmp_path / "run"))
    print(f"the loss falls from {losses(checkpoint.parent)[0]:.2f} to {losses(checkpoint.parent)[-1]:.2f}")
    call(merge, "--adapters", checkpoint, "--output_dir", tmp_path / "merged")

    for folder in (checkpoint, tmp_path / "merged"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        served = base_model(folder)
        if folder == checkpoint:  # under an adapter, transformers takes the stop tokens of the base
            served.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint)
        for query, reply in taught.items():
            prompt = tokenizer.apply_chat_template(chat(query)["messages"], add_generation_prompt=True)["input_ids"]
            ids = served.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
            assert tokenizer.decode(ids[0, len(prompt) :]) == reply + "<|im_end|>"
