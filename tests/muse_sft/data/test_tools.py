"""Tools, reasoning, weights and packs, against what ms-swift gives and what Qwen's templates write.

swift_checksums.json holds checksums of ms-swift 4.6.0's output: `Template.encode` with `is_binary_loss_scale=False`
on the rows of tool_rows.py, and `PackingDataset`'s packs.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from common.data.records import BadRecord, Record
from common.models.hf_folder import ModelFolder
from muse_sft.data.conversation import conversation
from muse_sft.data.sampler import make_packs
from muse_sft.data.template import FORMATS, Template, jinja_template
from muse_sft.data.tokenizer import Encoder
from tests.muse_sft.data.tool_rows import ASK, OPENAI_FORM, ROWS, SETTINGS, TOOLS, call, say
from tests.muse_sft.helpers import MODEL, inspected, write_rows

SWIFTS = json.loads(Path(__file__).with_name("swift_checksums.json").read_text())
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
REASONED = {
    "tools": TOOLS,
    "messages": [
        *(ASK, say("assistant", "No.", reasoning_content="Old."), say("user", "Look.")),
        say("assistant", "Wait.", reasoning_content="Now.", tool_calls=[{"function": call("Oslo")}]),
        *(say("tool", "wet"), say("tool", "cold"), say("assistant", "Yes.")),
    ],
}


def checksum(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def text(template, row):
    return "".join(piece.text for piece in template.pieces(conversation(row)))


@pytest.mark.parametrize(("name", "loss_scale"), SETTINGS)
def test_ids_labels_and_weights_are_swifts(name, loss_scale):
    encoder = Encoder(ModelFolder.open(str(MODEL)), Template(name, loss_scale=loss_scale))
    for key, values in ROWS.items():
        row = encoder.row(conversation(values))
        weights = np.where(row.labels >= 0, row.loss, 0).astype(float)
        found = checksum([row.ids.tolist(), row.labels.tolist(), weights.tolist()])
        assert found == SWIFTS[f"{name}, {loss_scale}: {key}"], key


def test_packs_are_swifts():
    rng = random.Random(0)
    lengths = [rng.randint(5, 900) for _ in range(2500)]
    packs = make_packs(lengths, 2048)
    assert sorted(sample for pack in packs for sample in pack) == list(range(2500))
    assert checksum([[lengths[sample] for sample in pack] for pack in packs]) == SWIFTS["packs"]


def test_the_models_layout_keeps_only_the_current_reasoning_and_starts_a_line_for_a_call():
    found = text(Template("qwen3", layout="model"), REASONED)
    assert found.startswith("<|im_start|>system\n# Tools\n")
    assert [turn.split("<|im_end|>")[0] for turn in found.split("<|im_start|>")[3:]] == [
        "assistant\nNo.",
        "user\nLook.",
        f"assistant\n<think>\nNow.\n</think>\n\nWait.\n{CALL}",
        "user\n<tool_response>\nwet\n</tool_response>\n<tool_response>\ncold\n</tool_response>",
        "assistant\n<think>\n\n</think>\n\nYes.",
    ]


@pytest.mark.parametrize(
    "template", [Template("qwen3"), Template("qwen2_5"), Template("llama3"), Template("chatml", layout="model")]
)
def test_a_checkpoints_chat_template_writes_what_was_trained(template):
    from transformers.utils.chat_template_utils import render_jinja_template

    served, _ = render_jinja_template([REASONED["messages"]], tools=TOOLS, chat_template=jinja_template(template))
    assert served == [text(template, REASONED)]


def test_parquets_padding_stays_out_of_the_calls(tmp_path, capsys):
    rows = []
    for arguments in ({"city": "Oslo"}, {"hour": 7}):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        rows.append({"messages": [ASK, say("assistant", "", tool_calls=calls)]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    wanted, _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", rows))
    found, _ = inspected(capsys, tmp_path / "a.parquet")
    assert [row["input_ids"] for row in found] == [row["input_ids"] for row in wanted]


def test_weights_come_back_from_the_cache(tmp_path, capsys):
    rows, _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", [ROWS["thoughts"], ROWS["weights"], OPENAI_FORM]))
    assert ["loss_scale" in row for row in rows] == [False, True, False]
    assert set(rows[1]["loss_scale"]) == {0, 0.5, 1, 2}


def test_llama_takes_tools_only_in_a_format_that_is_asked_for():
    controls = FORMATS["llama3"].controls
    model = ModelFolder.open(str(MODEL)).with_tokens(controls, special=controls)
    with pytest.raises(BadRecord, match="--agent_template hermes"):
        Encoder(model, Template("llama3")).read(OPENAI_FORM)
    talk, remarks = Encoder(model, Template("llama3"), agent_template="hermes").read(OPENAI_FORM)
    assert len(talk.tools) == 2 and not remarks


def mutated(value, rng):
    """`value` with one part, at any depth, replaced by one of another kind."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        changed = value.copy()
        changed[key] = mutated(value[key], rng)
        return changed
    others = [
        None,
        True,
        -1,
        0.5,
        "",
        "tool",
        "[1]",
        "{",
        "'\\ud800'",
        "<think>",
        b"x",
        [],
        {},
        [[]],
        [None],
        {"a": {}},
    ]
    return rng.choice([*others, repr(value), [value], ASK, CALL])


def test_any_row_gives_ids_or_a_reason():
    encoder = Encoder(ModelFolder.open(MODEL), Template("qwen3", loss_scale="hermes"))
    plain = {"instruction": "i", "input": "j", "output": "a", "history": [["q", "a"]], "system": "s"}
    rng = random.Random(0)
    refused = 0
    for row in [*ROWS.values(), OPENAI_FORM, REASONED, plain] * 40:
        changed = mutated(row, rng)
        try:
            talk, _ = encoder.read(encoder.values(Record(1, changed if isinstance(changed, dict) else "[]")))
            assert len(encoder.row(talk).ids) > 5
        except BadRecord as bad:
            refused += bool(bad.reason)
    assert refused > 100
