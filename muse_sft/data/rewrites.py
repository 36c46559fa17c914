"""What swift changes in rows before it reads them: the model's name and author, and the forms of some data sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

EMPTY_THINK = "<think>\n\n</think>\n\n"
NAME = "{{NAME}}"
AUTHOR = "{{AUTHOR}}"
SELF_COGNITION_SUBSETS = ("qwen3", "empty_think")  # swift makes them from the one file that the data set has
FUNCTION_CALLING = "function-calling-chatml"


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
