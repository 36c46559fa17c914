"""The right result under default settings: no leak, no silent loss of data, no wrong base, no wrong prompt."""

import json
import shutil
import signal
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

import muse_sft
import muse_sft.train
from common.cli.errors import UserError
from common.models.hf_folder import ADAPTER_BASE, ModelFolder
from muse_sft import add_tokens, generate, merge
from muse_sft.data.dataset import open_datasets
from muse_sft.data.opening import default_template, open_encoder
from muse_sft.data.template import Template, jinja_template
from muse_sft.infer.prompts import Prompter
from muse_sft.settings import read_flags
from tests.muse_sft.helpers import MODEL, call, chat, edited_model, inspected, newest, write_rows
from tests.muse_sft.rules import STEP
from tests.support import ROOT, losses, run

ROWS = [chat(f"q{number}", "a" * (1 + number % 7)) for number in range(200)]
CHATML = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"


def queries(folder, *words):
    """The prompts of the training rows and of the validation rows, and the log's lines."""
    flags = read_flags(None, [str(word) for word in ("--model", MODEL, "--output_dir", folder, "--dataset", *words)])
    encoder, data = open_encoder(flags.data)
    with open_datasets(encoder, replace(flags, data=data), lambda work: work()) as sets:
        found = [[encoder.decode(rows[index].ids).split("\n")[1] for index in range(len(rows))] for rows in sets]
        return *found, "\n".join(sets[0].report())


def train(folder, *flags):
    call(muse_sft.train, *STEP, "--output_dir", folder, *flags)


def test_validation_rows_are_left_out_of_training_in_any_form(tmp_path):
    val = write_rows(tmp_path / "val.jsonl", [{"query": "q1", "response": "aa"}, {"query": "z", "response": "a"}])
    trained, held_out, log = queries(tmp_path, write_rows(tmp_path / "a.jsonl", ROWS[:4]), "--val_dataset", val)
    assert (sorted(trained), held_out) == (["q0", "q2", "q3"], ["q1", "z"]) and "1 of 4 training rows are also" in log


def test_a_split_keeps_copies_together_and_lasts_as_the_corpus_grows(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", ROWS[:100])
    trained, held_out, _ = queries(tmp_path, path, path, "--split_dataset_ratio", 0.2)
    assert len(trained) + len(held_out) == 200 and not set(trained) & set(held_out) and 20 <= len(held_out) <= 60
    _, grown, _ = queries(tmp_path, write_rows(path, ROWS[::-1]), "--split_dataset_ratio", 0.2, "--template", "chatml")
    assert set(grown) & {f"q{number}" for number in range(100)} == set(held_out)
    assert queries(tmp_path, path, "--split_dataset_ratio", 0.2, "--data_seed", 1)[1] != grown


def test_a_length_that_the_user_set_may_drop_many_rows_but_the_models_own_may_not(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat("q", "a")] * 2 + [chat("q", "x y " * 40)] * 8)
    assert len(queries(tmp_path, path, "--max_length", 50)[0]) == 2
    short = edited_model(tmp_path / "model", "config.json", lambda config: config.update(max_position_embeddings=50))
    with pytest.raises(UserError, match="8 of 10 rows of --dataset cannot be used.*a.jsonl:3: longer than"):
        queries(tmp_path, path, "--model", short)


def test_korean_excels_csv_is_read_with_its_encoding_and_refused_without(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_bytes("query,response\r\n질문,대답\r\n".encode("cp949"))
    (wanted,), _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", [chat("질문", "대답")]))
    (row,), _ = inspected(capsys, path, "--text_encoding", "cp949", "--cache_dir", tmp_path / "cache")
    assert row["input_ids"] == wanted["input_ids"]
    with pytest.raises(UserError, match="a.csv:2: .*--text_encoding"):
        inspected(capsys, path, "--cache_dir", tmp_path / "cache")


@pytest.mark.parametrize(
    ("jinja", "name"),
    [
        (CHATML, "qwen3_nothinking"),
        (CHATML + "{{ m.reasoning_content }}</think>{% if add_generation_prompt %}{% endif %}", "qwen3_nothinking"),
        (CHATML + "{{ m.content.split('</think>')[-1] }}{% if add_generation_prompt %}{% endif %}", "qwen3"),
        (CHATML + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}", "qwen3_thinking"),
        (CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think>{% endif %}", "qwen3"),
        *((jinja_template(Template(name)), name) for name in ("qwen3", "qwen3_nothinking", "qwen3_thinking")),
    ],
    ids=range(8),
)
def test_a_qwen3s_own_template_tells_whether_it_thinks(jinja, name):
    assert default_template(ModelFolder.open(MODEL).with_chat_template(jinja)) == name


@pytest.mark.parametrize(("jinja", "starts"), [("", 1), ("{{ bos_token }}" + CHATML, 1), (CHATML, 0)], ids=range(3))
def test_a_start_token_is_trained_exactly_where_it_is_served(jinja, starts, tmp_path, capsys):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "chat_template": jinja}
    model = edited_model(tmp_path / "model", "tokenizer_config.json", lambda config: config.update(settings))
    (model / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    start = tokenizer.token_to_id("<|endoftext|>")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", start)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    data = write_rows(tmp_path / "a.jsonl", ROWS[:1])
    (row,), _ = inspected(capsys, data, "--template", "chatml", model=model)
    train(tmp_path / "run", "--model", model, "--dataset", data, "--template", "chatml")

    checkpoint = newest(tmp_path / "run") / "checkpoint-1"
    served = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(ROWS[0]["messages"])
    prompt = Prompter.of(ModelFolder.open(checkpoint)).prompt({}, ROWS[0]["messages"][:1])
    assert served["input_ids"] == row["input_ids"] and row["input_ids"].count(start) == starts
    assert prompt == row["input_ids"][: len(prompt)]


def test_an_adapter_whose_base_was_pruned_does_not_take_the_runs_newest(tmp_path):
    data = ("--dataset", write_rows(tmp_path / "a.jsonl", ROWS[:4]), "--add_version", "false")
    full = ("--model", MODEL, *data, "--save_total_limit", 1, "--learning_rate", 0.01)
    train(tmp_path / "full", *full)
    train(tmp_path / "lora", "--model", tmp_path / "full", *data, "--train_type", "lora")
    train(tmp_path / "full", *full, "--max_steps", 2)
    (tmp_path / "lora/checkpoint-1" / ADAPTER_BASE).unlink()  # as in swift's adapters, and an earlier release's
    with pytest.raises(UserError, match="whose base is not found.*checkpoint-1 is not a folder"):
        call(merge, "--adapters", tmp_path / "lora")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_fewer_rows_than_its_base_gives_pefts_logits(tmp_path):
    call(
        add_tokens,
        "--model",
        MODEL,
        "--output_dir",
        tmp_path / "base",
        "--codebook_size",
        65,
        "--pad_to_multiple_of",
        64,
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs.resize_token_embeddings(536)
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    ids = torch.arange(500, 536)[None]
    torch.testing.assert_close(muse_sft.load(tmp_path / "adapter")(ids), theirs.eval()(ids).logits, atol=1e-4, rtol=0)
    for _ in range(2):
        call(merge, "--adapters", tmp_path / "adapter")
    assert sorted(path.name for path in tmp_path.glob("*merged*")) == ["adapter-merged", "adapter-merged-2"]


def test_lora_trains_the_rows_that_add_tokens_made_up(tmp_path):
    call(add_tokens, "--model", MODEL, "--output_dir", tmp_path / "music", "--codebook_size", 66)
    data = write_rows(tmp_path / "a.jsonl", [chat("q", "<AUDIO_65>")])
    train(tmp_path / "run", "--model", tmp_path / "music", "--dataset", data, "--train_type", "lora")
    before, after = (muse_sft.load(tmp_path / name).embedding.weight for name in ("music", "run"))
    assert (before != after).any(1).nonzero()[:, 0].tolist() == [535, 536]


def test_generation_spoils_no_file_of_another_kind(tmp_path):
    songs = write_rows(tmp_path / "in.jsonl", ROWS[:1])
    flags = ("--model", MODEL, "--input_path", songs, "--output_dir", tmp_path, "--max_new_tokens", 1)
    with pytest.raises(UserError, match="which this command reads"):
        call(generate, *flags, "--log_path", songs)
    (output := tmp_path / "generate_multi_model.jsonl").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="this is not a song"):
        call(generate, *flags, "--log_path", tmp_path / "error.log")
    assert output.read_text() == '{"mine": 1}'


def stored(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests/muse_sft/stored" / name, tmp_path / name, copy_function=shutil.copyfile)
    case = json.loads((folder / "case.json").read_text())
    return folder, case, " ".join(case["command"]).split()[1:]


def test_a_stored_run_keeps_its_random_split_over_further_stops(tmp_path):
    folder, case, flags = stored("packed_split", tmp_path)
    held_out = (newest(folder / "run") / "val_dataset.jsonl").read_text()
    run("tests.muse_sft.interrupted", 5, int(signal.SIGTERM), *flags, cwd=folder, status=75)
    assert "An earlier release" not in run("muse_sft.train", *flags, cwd=folder).out
    assert (newest(folder / "run") / "val_dataset.jsonl").read_text() == held_out
    assert losses(newest(folder / "run"), "val_loss") == pytest.approx(case["unbroken"]["val_loss"], rel=1e-5)


def test_a_stored_run_of_a_qwen3_that_does_not_think_goes_on_without_think_blocks(tmp_path):
    folder, case, flags = stored("lora", tmp_path)
    (folder / "model/chat_template.jinja").write_text(CHATML)
    out = run("muse_sft.train", *flags, cwd=folder).out
    assert "after step 4" in out and "template was qwen3 and is now qwen3_nothinking" in out
    assert losses(newest(folder / "run"))[:4] == case["unbroken"]["loss"][:4]


def test_a_stored_run_is_still_refused_on_changed_data(tmp_path):
    folder, _, flags = stored("lora", tmp_path)
    write_rows(folder / "train.jsonl", ROWS[:12])
    assert "dataset_checksums was" in run("muse_sft.train", *flags, cwd=folder, status=2).err


def test_a_stored_run_keeps_its_shared_rows_but_a_branch_with_other_data_does_not(tmp_path):
    folder, _, flags = stored("stopped", tmp_path)
    state = newest(folder / "run") / "resume/step-4"
    shutil.copyfile(folder / "val.jsonl", folder / "other.jsonl")
    assert "keeps its own split" in run("muse_sft.train", *flags, "--dry_run", cwd=folder).out
    branch = ("--resume_from_checkpoint", state, "--val_dataset", "other.jsonl", "--dry_run")
    result = run("muse_sft.train", *flags, *branch, cwd=folder)
    assert "1 of 10 training rows are also in the validation set, and are left out" in result.out
