"""What the names in a row mean: which columns hold the prompt and the reply, and which fields a message may have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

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

LEFT_OUT = "_"  # `--columns` renames a column to this to say that it is not needed
PLAIN_TEXT = ("text", "content")  # replies that need no prompt
PASSAGES = (*QUERY, "context", "passage")  # a reply may depend on them
LABELS = ("id", "uid", "uuid", "source", "url", "category", "language", "lang", "split")  # never a prompt

# A message's fields.
WEIGHTS = ("weight", "loss_weight", "loss_scale")
CALLS = ("tool_calls", "function_call")
REASONING = ("reasoning_content", "reasoning", "thinking")
NOT_IMPLEMENTED: tuple[str, ...] = ()  # fields for which a row is dropped


def plain_name(name: object) -> str:
    return str(name).strip().lower()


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
        """What holds a value that nothing has read."""
        return {
            name: value
            for name, value in self.values.items()
            if name not in self.used and name != LEFT_OUT and not is_empty(value)
        }
