"""The columns of a row: which hold the prompt and the reply, and what swift rewrites in them for some data sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from common.data.records import plain_name

MESSAGES = ("messages", "conversation", "conversations")
SYSTEM = ("system", "system_prompt")
QUERY = ("query", "prompt", "input", "instruction", "question", "problem")
REPLY = (
    "response",
    "answer",
    "output",
    "targets",
    "target",
    "answer_key",
    "answers",
    "solution",
    "text",
    "completion",
    "content",
)
# A user's and an assistant's turn side by side, as a row's columns or as one item of its messages.
USER_TURN = ("user", "human")
ASSISTANT_TURN = ("assistant", "gpt", "bot")
KNOWN = frozenset([*MESSAGES, *SYSTEM, *QUERY, *REPLY, *USER_TURN, *ASSISTANT_TURN, "history"])
PAIR = ("chosen", "rejected", "rejected_response", "rejected_messages")

LEFT_OUT = "_"  # `--columns` renames a column to this to say that it is not needed
PLAIN_TEXT = ("text", "content")  # replies that need no prompt
PASSAGES = (*QUERY, "context", "passage")  # a reply may depend on them
LABELS = ("id", "uid", "uuid", "source", "url", "category", "language", "lang", "split")  # never a prompt

# A message's fields.
WEIGHTS = ("weight", "loss_weight", "loss_scale")
CALLS = ("tool_calls", "function_call")
REASONING = ("reasoning_content", "reasoning", "thinking")

EMPTY_THINK = "<think>\n\n</think>\n\n"
NAME = "{{NAME}}"
AUTHOR = "{{AUTHOR}}"
SELF_COGNITION_SUBSETS = ("qwen3", "empty_think")  # swift makes them from the one file that the data set has
FUNCTION_CALLING = "function-calling-chatml"


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing, also where CSV or Parquet has it as text, and where pandas has written NaN."""
    if isinstance(value, str):
        return "".join(value.split()) in ("", "[]", "{}", "null", "None")
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or value != value


class Fields:
    """A row or a message, read by names in any case and with any padding. It remembers which names were read."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self.values = values
        self.spellings = {plain_name(name): name for name in values}
        self.spellings |= {name: name for name in values if name == plain_name(name)}  # the plain spelling wins
        self.used: dict[Any, str] = {}  # what each name became

    def has(self, *names: str) -> bool:
        return any(name in self.spellings for name in names)

    def peek(self, name: str) -> Any:
        return self.values[self.spellings[name]] if name in self.spellings else None

    def take(self, names: tuple[str, ...], meaning: str) -> Any:
        """The value of the first of these names that is not null."""
        for name in names:
            if self.peek(name) is not None:
                self.used[self.spellings[name]] = meaning
                return self.peek(name)
        return None

    def unused(self) -> dict[Any, Any]:
        """The fields that hold a value and were not read."""
        return {
            name: value
            for name, value in self.values.items()
            if name not in self.used and name != LEFT_OUT and not is_empty(value)
        }


def variant_of(dataset: str, subsets: Sequence[str]) -> str:
    """The rewrite that a data set needs, by the last part of its id or path; "" for none."""
    if dataset == "self-cognition" and len(subsets) == 1 and subsets[0] in SELF_COGNITION_SUBSETS:
        return subsets[0]
    return FUNCTION_CALLING if dataset == FUNCTION_CALLING else ""


def rewritten(row: dict[str, Any], variant: str) -> dict[str, Any]:
    """The row as its data set's `variant` has it. A row of another shape stays as it is."""
    query = row.get("query")
    response = row.get("response")
    if variant in SELF_COGNITION_SUBSETS and isinstance(query, str) and isinstance(response, str):
        switch = " /no_think" if variant == "qwen3" else ""
        return row | {"query": query + switch, "response": EMPTY_THINK + response}

    messages = row.get("conversations")
    if variant == FUNCTION_CALLING and isinstance(messages, list):
        # Its system message describes the tools in words of its own, which the template's take the place of.
        kept = [one for one in messages if not (isinstance(one, dict) and one.get("from") == "system")]
        descriptions = str(row.get("function_description") or "").split("\n\n")
        tools = [text for text in descriptions if text.strip()]
        return row | {"conversations": kept, "tools": tools, "function_description": None, "system_message": None}
    return row


def fill_placeholders(text: str, values: Mapping[str, Sequence[str]], tag: object) -> str:
    """Each placeholder has one value, or a Chinese and an English one, between which the row's `tag` chooses."""
    for placeholder, by_language in values.items():
        text = text.replace(placeholder, by_language[0] if tag == "zh" else by_language[-1])
    return text
