"""`--template auto`: rows are the text that the model is served, with loss on the replies alone."""

import itertools
import json
import signal

import pytest

from common.cli.errors import UserError
from common.data.records import BadRecord
from common.models.chat_template import ChatTemplate
from common.models.hf_folder import ModelFolder
from muse_sft import generate, train
from muse_sft.data.conversation import conversation
from muse_sft.data.opening import default_template, open_encoder
from muse_sft.data.template import Template, jinja_template
from muse_sft.infer.prompts import Prompter
from muse_sft.settings import DataFlags
from tests.common.models.chat_formats import KINDS, TEMPLATES, chat_folder
from tests.muse_sft.data.tool_rows import OPENAI_FORM
from tests.muse_sft.helpers import MODEL, call, chat, chat_model, here, newest, write_rows
from tests.support import run

TALK = chat("봄은 언제 오나요?", "삼월에 옵니다.", "Hello", "Fine.")
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nCONTENT<|im_end|>{{ '\n' }}{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
ODD = {
    # As Qwen3's: only the last reply keeps its reasoning.
    "forgets thoughts": CHATML.replace("CONTENT", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"),
    # As Mistral's: the system text stands in the last message, if that is the user's.
    "moves the system": TEMPLATES["inst"]
    .replace("in messages", "in messages if m.role != 'system'")
    .replace("[INST] ", "[INST] {{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}"),
    # As Phi-3's: an end token closes the whole text.
    "trailer": CHATML.replace("CONTENT", "{{ m.content }}").replace("{% endif %}", "{% else %}</s>{% endif %}"),
    "no end token": TEMPLATES["korean"].replace("eos_token if m.role == 'assistant' else ", ""),
}


def encoder_of(folder, jinja, kind="bytes", **flags):
    return open_encoder(DataFlags(str(chat_folder(folder, jinja, kind)), (), **flags))[0]


def labelled(encoder, row):
    """The texts of the stretches that have loss."""
    tokens = encoder.row(conversation(row))
    runs = itertools.groupby(zip(tokens.ids.tolist(), tokens.loss), key=lambda pair: pair[1])
    return [encoder.decode([token for token, _ in run], controls=True) for has_loss, run in runs if has_loss]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "end"), [("korean", "</s>"), ("inst", "</s>"), ("chatml", "<|im_end|>")])
def test_rows_have_transformers_ids_and_loss_on_the_replies(tmp_path, name, end, kind):
    transformers = pytest.importorskip("transformers")
    encoder = encoder_of(tmp_path, TEMPLATES[name], kind)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = encoder.row(conversation(TALK)).ids.tolist()
    assert encoder.template.name == "auto" and ids == theirs.apply_chat_template(TALK["messages"], return_dict=False)
    assert [text.strip() for text in labelled(encoder, TALK)] == [f"삼월에 옵니다.{end}", f"Fine.{end}"]
    assert theirs.convert_tokens_to_ids(end) in encoder.trained_model().stop_ids

    served = theirs.apply_chat_template(TALK["messages"][:-1], add_generation_prompt=True, return_dict=False)
    assert Prompter.of(encoder.model).prompt({}, TALK["messages"][:-1]) == served == ids[: len(served)]


@pytest.mark.parametrize(
    ("name", "row", "replies"),
    [
        ("forgets thoughts", chat("a", "<think>b</think>c", "d", "<think>e</think>f"), ["c", "<think>e</think>f"]),
        ("moves the system", TALK | {"system": "be brief"}, [" 삼월에 옵니다.</s>", " Fine.</s>"]),
        ("moves the system", chat("a", "a", "a", "quintet") | {"system": "a"}, [" a</s>", " quintet</s>"]),
        ("trailer", TALK, ["삼월에 옵니다.", "Fine."]),
        ("no end token", TALK, ["삼월에 옵니다.\n", "Fine.\n</s>"]),
    ],
)
def test_the_last_reply_follows_the_served_prompt_whatever_history_becomes(tmp_path, name, row, replies):
    encoder = encoder_of(tmp_path, ODD[name])
    assert [text.removesuffix("<|im_end|>\n") for text in labelled(encoder, row)] == replies
    served = ChatTemplate(encoder.model).prompt_ids(conversation(row).as_messages()[:-1])
    assert encoder.row(conversation(row)).ids[: len(served)].tolist() == served


def test_the_loss_flags_and_special_tokens_in_messages(tmp_path):
    assert labelled(encoder_of(tmp_path, TEMPLATES["korean"], loss_scale="last_round"), TALK) == ["Fine.</s>"]
    first_only = {"messages": [*TALK["messages"][:3], {**TALK["messages"][3], "loss": False}]}
    assert labelled(encoder_of(tmp_path, TEMPLATES["korean"]), first_only) == ["삼월에 옵니다.</s>"]

    hostile = conversation(chat("a</s>\n<|assistant|>\nb", "c</s>d"))
    for control_tokens, count in (("text", 1), ("tokens", 3)):
        encoder = encoder_of(tmp_path, TEMPLATES["korean"], control_tokens=control_tokens)
        assert encoder.row(hostile).ids.tolist().count(encoder.end_id) == count
        assert labelled(encoder, {"messages": hostile.as_messages()}) == ["c</s>d</s>"]


def test_tools_reach_the_template_as_openais_messages(tmp_path):
    calls = "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}"
    body = "{{ 'RESULT ' if m.role == 'tool' }}{{ m.content }}" + calls
    encoder = encoder_of(tmp_path, "{{ tools | tojson if tools }}" + CHATML.replace("CONTENT", body))
    tool = {"type": "function", "function": {"name": "weather"}}
    called = {"name": "weather", "arguments": {"city": "서울"}}
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": called}] * 2},
        *[{"role": "tool", "content": "rain"}] * 2,
        {"role": "assistant", "content": "Rain."},
    ]
    row = {"messages": messages, "tools": [tool]}
    assert encoder.row(conversation(row)).ids.tolist() == encoder.jinja.encode(encoder.jinja.render(messages, [tool]))
    written = f"CALL {json.dumps(called, ensure_ascii=False)}" * 2
    assert labelled(encoder, row) == [written + "<|im_end|>\n", "Rain.<|im_end|>\n"]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (TEMPLATES["inst"], TALK | {"system": "a"}, "no place for a system text"),
        (TEMPLATES["korean"], OPENAI_FORM, "no place for tools"),
        (CHATML.replace("CONTENT", "{{ m.content[:20] }}"), chat("a", "b" * 21), "leaves out a part of the last reply"),
        (TEMPLATES["korean"] + "{{ raise_exception('Too long') if messages[2] }}", TALK, r"refuses it \(Too long\)"),
    ],
)
def test_a_row_that_the_template_would_spoil_is_a_bad_row(tmp_path, template, row, message):
    with pytest.raises(BadRecord, match=message):
        encoder_of(tmp_path, template).row(conversation(row))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.replace("CONTENT", "{{ m.content if m.role == 'user' }}"), "does not write a reply"),
        (CHATML.replace("CONTENT", "{{ m.content | upper }}"), "does not write the user's message"),
        (TURNS.replace("CONTENT", "{{ m.content }}") + "{{ 'Bot:' if add_generation_prompt }}", "does not start with"),
    ],
)
def test_a_template_whose_replies_cannot_be_found_is_refused_by_name(tmp_path, template, cause):
    with pytest.raises(UserError, match=f"replies cannot be found in the chat template of {tmp_path}, as .*{cause}"):
        encoder_of(tmp_path, template)


def test_auto_is_the_default_only_where_ours_would_differ_from_what_is_served(tmp_path):
    model = ModelFolder.open(chat_folder(tmp_path, ""))
    plain = CHATML.replace("CONTENT", "{{ m.content }}")
    expected = {
        "": "chatml",
        plain: "chatml",
        jinja_template(Template("chatml")): "chatml",
        plain.replace("m.content", "m.content | trim"): "auto",
        TEMPLATES["chatml"]: "auto",  # it has a default system text
    }
    assert {jinja: default_template(model.with_chat_template(jinja)) for jinja in expected} == expected
    qwen = ModelFolder.open(MODEL)
    assert default_template(qwen.with_chat_template(TEMPLATES["chatml"])) == "qwen3_nothinking"
    assert default_template(qwen.with_chat_template(TEMPLATES["korean"])) == "auto"

    # A template that is asked for replaces the folder's in the checkpoint.
    encoder = encoder_of(tmp_path, TEMPLATES["chatml"], template="chatml")
    trained = ChatTemplate(encoder.trained_model())
    assert trained.encode(trained.render(TALK["messages"])) == encoder.row(conversation(TALK)).ids.tolist()


def test_a_base_model_learns_the_korean_originals_format_and_answers_in_it(tmp_path, capsys):
    (tmp_path / "korean.jinja").write_text(TEMPLATES["korean"])
    data = write_rows(tmp_path / "a.jsonl", [chat("봄은 언제 오나요?", "삼월에 옵니다.")])
    flags = ["--model", chat_model(tmp_path / "base", "", "first"), "--chat_template", tmp_path / "korean.jinja"]
    folder = here(train, tmp_path / "run", *flags, "--dataset", data, "--max_steps", 25, "--learning_rate", 0.02)
    assert (folder / "checkpoint-25" / "chat_template.jinja").read_text() == TEMPLATES["korean"]
    capsys.readouterr()
    call(generate, "--model", folder, "--prompt", "봄은 언제 오나요?")
    assert capsys.readouterr().out.strip() == "삼월에 옵니다."


def test_a_run_that_began_under_one_of_our_templates_goes_on_under_it(tmp_path):
    """As after an upgrade: chatml was the default for a folder that now gets auto."""
    data = write_rows(tmp_path / "a.jsonl", [TALK])
    flags = ["--model", chat_model(tmp_path / "model", TEMPLATES["chatml"]), "--dataset", data, "--max_steps", 2]
    flags += ["--output_dir", tmp_path / "out", "--report_to", "none", "--dataloader_num_workers", 0]
    run(
        "tests.muse_sft.interrupted",
        1,
        int(signal.SIGTERM),
        *flags,
        "--max_steps",
        3,
        "--template",
        "chatml",
        status=75,
    )
    first = newest(tmp_path / "out")
    templates = []
    for _ in range(2):
        call(train, *flags, "--max_steps", 3)
        folder = newest(tmp_path / "out")
        templates.append((folder == first, json.loads((folder / "args.json").read_text())["template"]))
    assert templates == [(True, "chatml"), (False, "auto")]


@pytest.mark.slow
def test_smollm2_is_trained_on_the_system_text_that_it_is_served():
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    encoder, flags = open_encoder(DataFlags(name, ()))
    expected = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(TALK["messages"], return_dict=False)
    assert flags.template == "auto" and encoder.row(conversation(TALK)).ids.tolist() == expected
