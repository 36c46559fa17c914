"""Whether a model is served, by its folder's Jinja template, the text that one of our templates trains it on."""

from __future__ import annotations

from typing import Any

from common.cli.errors import UserError
from common.models.chat_template import ChatTemplate
from common.models.hf_folder import ModelFolder
from muse_sft.data.conversation import conversation
from muse_sft.data.template import AUTO, FORMATS, PLAIN, Template, jinja_template

# Templates differ in their default system prompt, in trimming, and in how they write earlier reasoning and tools.
CHAT = [
    {"role": "user", "content": " One \n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nTwo\n\n& <more> \n"},
    {"role": "user", "content": "Three"},
]
SAMPLES: list[dict[str, Any]] = [
    {"messages": CHAT},
    {"messages": [{"role": "system", "content": " Zero "}, *CHAT]},
    {"messages": [*CHAT, {"role": "assistant", "content": "Four"}]},
]
WITH_TOOLS = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "five"}}]}


def start_token(model: ModelFolder, name: str) -> str | None:
    """The token before a text or a ChatML conversation: the tokenizer's own, unless the model's template omits it."""
    if name == PLAIN:
        return model.start_token
    if name == AUTO or FORMATS[name].start:
        return None
    token = model.start_token
    chat = model.chat_template
    omits_it = token and FORMATS[name].opening[0] in chat and "bos_token" not in chat and token not in chat
    return None if omits_it else token


def is_qwen_chat(model: ModelFolder) -> bool:
    """Whether this is a Qwen model with a ChatML template. Those are trained on swift's text, whatever theirs is."""
    is_qwen = model.config.get("model_type") in ("qwen2", "qwen3")
    return is_qwen and FORMATS["qwen3"].opening[0] in model.chat_template


def is_served(model: ModelFolder, name: str) -> bool:
    """Whether the folder's template writes the very text of our template `name`, on sample conversations."""
    ours = Template(name, start_token=start_token(model, name))
    try:
        theirs = ChatTemplate(model)
        for sample in [*SAMPLES, WITH_TOOLS] if "tools" in model.chat_template else SAMPLES:
            is_prompt = sample["messages"][-1]["role"] == "user"
            text = "".join(piece.text for piece in ours.pieces(conversation(sample)))
            if text != theirs.render(sample["messages"], sample.get("tools"), add_generation_prompt=is_prompt):
                return False
    except UserError:
        return False
    return True


def served_model(model: ModelFolder, template: Template) -> ModelFolder:
    """The model with a Jinja template that writes what it is trained on."""
    keeps_its_own = is_qwen_chat(model) and template.format.opening[0] in model.chat_template
    if keeps_its_own or is_served(model, template.name):
        return model
    return model.with_chat_template(jinja_template(template))
