"""The scorecard: against lm-eval and transformers, on several ranks, and inside pretraining."""

import json
import math
import random
import shutil

import pytest
import torch
import transformers

from common.cli.errors import UserError
from common.score.scorecard import repeated_trigrams
from korean_llm import evaluate, export, pretrain, score
from tests.effects import changed_weights
from tests.korean_llm.conftest import TEXT
from tests.korean_llm.test_mistakes import call, prepare_file
from tests.muse_sft.helpers import MODEL as QWEN
from tests.support import ROOT, losses, rows, run

BOOKS = ROOT / "scripts/demos/korean_llm_books.txt"
MODEL = ["--d_model=32", "--n_layers=2", "--n_heads=4", "--n_kv_heads=2", "--d_ffn=64", "--max_seq_len=48"]
QUIET = ["--batch_size=2", "--warmup_steps=1", "--lr=1e-2", "--report_to=none"]
PROMPTS = ["봄이 오면", "산 아래", "아이들은", "바람이 불 때마다 꽃잎이", "첫"]


def write_rows(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """The flags of a scorecard. Some questions are empty, end in a space, or are longer than the Korean context."""
    folder, rng, words = tmp_path_factory.mktemp("card"), random.Random(0), TEXT.read_text().split()

    def phrase(least, most):
        return " ".join(rng.choices(words, k=rng.randint(least, most)))

    questions = [
        {
            "question": phrase(0, 14) + " " * (n % 7 == 3),
            "choices": [phrase(1, 3) for _ in range(2 + n % 3)],
            "answer": n % 2,
        }
        for n in range(40)
    ]
    questions = [one for one in questions if one["question"] != " "]
    write_rows(folder / "quiz.jsonl", questions)
    write_rows(folder / "books.jsonl", [{"text": text} for text in BOOKS.read_text().strip().split("\n\n")])
    (folder / "prompts.txt").write_bytes("\r\n\r\n".join(PROMPTS).encode("utf-8-sig"))
    files = {"--text": "books.jsonl", "--tasks": "quiz.jsonl", "--prompts": "prompts.txt"}
    return [*(word for flag, name in files.items() for word in (flag, folder / name)), "--reply_tokens", 12]


@pytest.fixture(scope="module")
def trained(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    flags = ["--train_data", corpus / "train.bin", "--max_steps", 60, "--save_interval", 30]
    call(pretrain, *MODEL, *QUIET, *flags, "--checkpoint_dir", folder / "run")
    call(export, "--checkpoint", folder / "run", "--output", folder / "llama")
    return folder


def scored(capsys, *flags):
    capsys.readouterr()
    call(score, *flags)
    return list(json.loads(capsys.readouterr().out).values())


def assert_same_scores(found, expected):
    assert found["prompts/samples"] == expected["prompts/samples"]
    numbers = {key: value for key, value in expected.items() if isinstance(value, float) and "forgetting" not in key}
    assert len(numbers) == 13 and {key: found[key] for key in numbers} == pytest.approx(numbers, rel=1e-5)


def lm_eval_results(model, tasks, manager=None, **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(pretrained=str(model), device="cpu", dtype="float32", batch_size=8, **options)
    return lm_eval.simple_evaluate(theirs, tasks=tasks, task_manager=manager, bootstrap_iters=10)["results"]


@pytest.mark.parametrize("name", ["korean", "qwen"])
def test_the_scores_are_lm_evals(trained, card, capsys, name):
    from lm_eval.tasks import TaskManager

    from scripts.bench.scorecard import lm_eval_tasks

    model, folder, length = (trained / "run", trained / "llama", 48) if name == "korean" else (QWEN, QWEN, 100)
    (ours,) = scored(capsys, "--models", model, *card[:4], "--score_length", length)
    tasks = lm_eval_tasks(card[1], card[3])
    theirs = lm_eval_results(folder, list(tasks.values()), TaskManager(include_defaults=False), max_length=length)
    assert ours["text/books/bits_per_byte"] == pytest.approx(theirs["text"]["bits_per_byte,none"], rel=1e-5)
    for key in ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr"):
        assert ours[f"tasks/quiz/{key}"] == pytest.approx(theirs["choices"][f"{key},none"], rel=1e-12)


@pytest.mark.exhaustive
def test_lm_evals_own_task_gets_its_own_figures(trained, capsys, monkeypatch):
    import datasets

    from common.score import harness

    rng, words = random.Random(1), TEXT.read_text().split()
    columns = {key: rng.choices(words, k=30) for key in ("premise", "alternative_1", "alternative_2")}
    table = datasets.Dataset.from_dict({**columns, "question": ["원인"] * 30, "label": rng.choices([0, 1], k=30)})
    splits = datasets.DatasetDict(dict.fromkeys(("train", "validation", "test"), table))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    (ours,) = scored(capsys, "--models", trained / "run", "--tasks", "kobest_copa")
    theirs = lm_eval_results(trained / "llama", ["kobest_copa"], harness._task_manager())["kobest_copa"]
    assert [ours[f"tasks/kobest_copa/{key}"] for key in ("acc", "f1")] == [theirs["acc,none"], theirs["f1,none"]]
    with pytest.raises(UserError, match="neither a file nor a task of lm-eval.*kobest_copa"):
        call(score, "--models", trained / "run", "--tasks", "kobest_cpa")


@pytest.mark.parametrize("name", ["korean", "qwen"])
def test_replies_are_transformers_and_are_counted(trained, card, capsys, name):
    folder = trained / "llama" if name == "korean" else QWEN
    (ours,) = scored(capsys, "--models", folder, *card[4:])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    replies = []
    for prompt in PROMPTS:
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        replies.append(model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :])
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    assert [(sample["prompt"], sample["greedy"]) for sample in ours["prompts/samples"]] == list(zip(PROMPTS, texts))
    stops = torch.tensor(model.generation_config.eos_token_id)
    assert ours["prompts/greedy/ended"] == sum(bool(torch.isin(reply[-1], stops)) for reply in replies) / 5
    assert ours["prompts/greedy/tokens"] == sum(map(len, replies)) / 5
    assert ours["prompts/greedy/characters"] == sum(map(len, texts)) / 5


def test_repeated_trigrams():
    assert [repeated_trigrams(text) for text in ("", "가 나", "가 나 다 라", "가 나 다\n가 나 다 가")] == [0, 0, 0, 0.4]


def test_models_stand_side_by_side_on_any_number_of_ranks(trained, card, tmp_path, capsys):
    models = [trained / "run/checkpoint-0000030", trained / "run", trained / "llama"]
    result = run("korean_llm.score", "--models", *models, *card, "--plot", tmp_path / "a.png", ranks=2)
    early, late, exported = json.loads(result.out).values()
    assert list(json.loads(result.out)) == list(map(str, models))
    assert_same_scores(late, exported)
    assert_same_scores(late, scored(capsys, "--models", trained / "run", *card, "--score_batch_size", 1)[0])
    key = "text/books/bits_per_byte"
    assert late["text/books/forgetting"] == late[key] - early[key] and "text/books/forgetting" not in early
    (line,) = [line for line in result.err.splitlines() if line.startswith(key)]
    assert line.split()[1:] == [f"{one[key]:.3f}" for one in (early, late, exported)]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ranks", "how"), [(1, ["--kernels=plain"]), (2, ["--engine=zero1"]), (2, ["--engine=fsdp"])])
def test_pretraining_logs_the_same_scores_and_keeps_its_numbers(corpus, card, tmp_path, capsys, ranks, how):
    flags = [*MODEL, *QUIET, *how, "--dropout=0.1", "--train_data", corpus / "train.bin", "--max_steps=4"]
    run("korean_llm.pretrain", *flags, "--checkpoint_dir", tmp_path / "plain", ranks=ranks)
    scoring = [*card, "--eval_interval=2", "--eval_on_start"]
    result = run("korean_llm.pretrain", *flags, *scoring, "--checkpoint_dir", tmp_path / "run", ranks=ranks)
    assert losses(tmp_path / "run") == losses(tmp_path / "plain")
    assert not changed_weights(tmp_path / "run", tmp_path / "plain") and "Scorecard: books, 5 documents" in result.out
    logged = rows(tmp_path / "run", "tasks/quiz/acc")
    assert [row["step"] for row in logged] == [0, 2, 4]
    assert_same_scores(logged[-1], scored(capsys, "--models", tmp_path / "run", *card)[0])


def test_scored_text_is_never_trained_on(corpus, tmp_path):
    (tmp_path / "seen.txt").write_text(TEXT.read_text().split("\n\n")[1])
    flags = [*MODEL[:-1], "--max_seq_len=8", *QUIET, "--train_data", corpus / "train.bin", "--max_steps=1"]
    flags += ["--text", tmp_path / "seen.txt", "--checkpoint_dir", tmp_path / "run"]
    with pytest.raises(UserError, match="--text: 1 of its documents are in .*train.bin"):
        call(pretrain, *flags)
    prepare_file(tmp_path / "seen.txt", corpus, tmp_path / "seen.bin")
    call(pretrain, *flags, "--val_data", tmp_path / "seen.bin")
    assert "are left out of training" in (tmp_path / "run/train.log").read_text()


@pytest.mark.parametrize("how", [[], ["--document_mask", "--val_tokens=100"]])
def test_validation_gives_bits_per_byte_and_evaluate_repeats_it(corpus, tmp_path, capsys, how):
    prepare_file(BOOKS, corpus, tmp_path / "books.bin")
    tokens = (tmp_path / "books.bin").stat().st_size // 2
    data = ["--train_data", corpus / "train.bin", "--val_data", tmp_path / "books.bin"]
    length = [] if how else [f"--max_seq_len={tokens - 1}"]  # one window has the whole file
    call(pretrain, *MODEL, *length, *QUIET, *data, *how, "--max_steps=2", "--checkpoint_dir", tmp_path / "run")
    (logged,) = rows(tmp_path / "run", "val_loss")
    capsys.readouterr()
    call(evaluate, "--checkpoint", tmp_path / "run", "--data", tmp_path / "books.bin", "--as_in_training")
    again = json.loads(capsys.readouterr().out)
    assert [again["loss"], again["bits_per_byte"]] == pytest.approx([logged["val_loss"], logged["val_bits_per_byte"]])
    if not how:
        size = sum(len(text.encode()) for text in BOOKS.read_text().strip().split("\n\n"))
        assert size - 9 <= again["bytes"] <= size  # less the first token
        assert logged["val_bits_per_byte"] == pytest.approx(
            logged["val_loss"] * (tokens - 1) / math.log(2) / again["bytes"]
        )


def test_a_run_takes_its_vocabulary_from_the_token_files_and_keeps_its_tokenizer(corpus, tmp_path):
    moved = shutil.copytree(corpus, tmp_path / "moved")
    flags = [*MODEL, *QUIET, "--train_data", moved / "train.bin", "--checkpoint_dir"]
    call(pretrain, *flags, tmp_path / "given", "--max_steps=1", "--vocab_size=544")
    call(pretrain, *flags, tmp_path / "run", "--max_steps=1")
    (moved / "tokenizer.model").unlink()
    (moved / "tokenizer.json").unlink()
    for name, size in (("run", 520), ("given", 544)):
        call(pretrain, *flags, tmp_path / name, "--max_steps=2")
        saved = tmp_path / name / "checkpoint-0000002"
        assert f"vocab_size: {size}\n" in (saved / "config.yaml").read_text()
        assert (saved / "tokenizer.model").read_bytes() == (corpus / "tokenizer.model").read_bytes()


@pytest.mark.parametrize(
    ("flag", "record", "message"),
    [
        ("--tasks", {"question": "q", "choices": ["a", "b"], "answer": 2}, "a.jsonl:1: `answer` is 2"),
        ("--tasks", {"question": "q", "choices": ["a", "b"], "answer": "B"}, "a.jsonl:1: `answer` is 'B'"),
        ("--tasks", {"question": "q", "choices": ["a", ""], "answer": 0}, "a.jsonl:1: `choices` must be"),
        ("--tasks", {"question": "q", "choices": ["a", "가" * 99], "answer": 0}, "but must have 1 to 48"),
        ("--text", {"body": "a"}, "a.jsonl:1: this record has no `text`"),
        ("--text", {"text": " "}, "holds nothing to score on"),
        ("--prompts", {"messages": [{"role": "assistant", "content": "a"}]}, "a.jsonl:1: there is no message"),
    ],
)
def test_bad_items_are_named(trained, tmp_path, flag, record, message):
    with pytest.raises(UserError, match=message):
        call(score, "--models", trained / "run", flag, write_rows(tmp_path / "a.jsonl", [record]))
