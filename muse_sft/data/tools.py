"""Tools, their calls and their results as text, in the Hermes format that Qwen's models are trained on."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from common.data.records import BadRecord
from muse_sft.data.columns import Fields, is_empty

CALL = re.compile(r"(<tool_call>.+?</tool_call>)", re.DOTALL)
CALL_START = "<tool_call>\n"
CALL_END = "\n</tool_call>"
RESULT_START = "<tool_response>\n"
RESULT_END = "\n</tool_response>"
# The system prompt lists the tools between these two texts. Every character is part of the format.
BEFORE_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
AFTER_TOOLS = (
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
    "</tool_call>"
)


def parsed(value: Any) -> Any:
    """A cell may hold a list or an object as text: as JSON, or as Python prints it. Other values stay as they are."""
    for parse in (json.loads, ast.literal_eval):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
    return value


def _as_json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise BadRecord(f"{what} is not JSON") from None


def _items(value: Any) -> list[Any]:
    """A list of objects. A single object stands for a list of one."""
    value = parsed(value)
    items = value if isinstance(value, list | tuple) else [value]
    return [parsed(item) for item in items]


def signatures(tools: Any) -> tuple[str, ...]:
    """A `tools` column as a line of JSON for each tool, in OpenAI's form."""
    if is_empty(tools):
        return ()
    lines = []
    for tool in _items(tools):
        if not isinstance(tool, dict):
            raise BadRecord("a tool is not an object")
        if "type" not in tool and "function" not in tool:
            tool = {"type": "function", "function": tool}
        lines.append(_as_json(tool, "a tool"))
    return tuple(lines)


def tools_prompt(lines: Sequence[str]) -> str:
    return BEFORE_TOOLS + "\n".join(lines) + AFTER_TOOLS


def calls_text(calls: Any) -> str:
    """One call or several, each as `{"name", "arguments"}` or as OpenAI's `{"function": {"name", "arguments"}}`."""
    texts = []
    for call in _items(calls):
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord("a tool call has no name")
        arguments = Fields(function).take(("arguments", "parameters"), "arguments")
        arguments = {} if is_empty(arguments) else parsed(arguments)
        if not isinstance(arguments, dict):
            raise BadRecord("a tool call's arguments are not a JSON object", repr(arguments)[:40])
        texts.append(CALL_START + _as_json({"name": function["name"], "arguments": arguments}, "a call") + CALL_END)
    return "\n".join(texts)


def result_text(content: Any) -> str:
    text = content if isinstance(content, str) else _as_json(content, "a tool's result")
    return RESULT_START + text + RESULT_END


def is_result(query: str) -> bool:
    """Whether a user turn holds the results of tools, and not the user's own words."""
    return query.startswith(RESULT_START) and query.endswith(RESULT_END)


def split_calls(reply: str) -> tuple[str, list[dict[str, Any]]]:
    """The inverse of `calls_text`: a reply's words, and the calls that end it. What is no such call stays text."""
    words, start, rest = reply.partition(CALL_START)
    texts = (start + rest).removeprefix(CALL_START).removesuffix(CALL_END).split(CALL_END + "\n" + CALL_START)
    with contextlib.suppress(BadRecord, ValueError, RecursionError):
        calls = [json.loads(text) for text in texts]
        if calls_text(calls) == start + rest:
            return words, calls
    return reply, []


def split_results(query: str) -> list[str]:
    """The results in a user turn that `is_result`."""
    return query.removeprefix(RESULT_START).removesuffix(RESULT_END).split(RESULT_END + "\n" + RESULT_START)


def results_in_call_order(items: Sequence[Any]) -> list[Any]:
    """OpenAI's results name their calls by id, and may come in any order. In the text, only the order pairs them."""
    items = list(items)
    for index, item in enumerate(items):
        calls = item.get("tool_calls") if isinstance(item, dict) else None
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            continue
        call_ids = [str(call.get("id")) for call in calls]
        following = slice(index + 1, index + 1 + len(calls))
        results = {str(one.get("tool_call_id")): one for one in items[following] if isinstance(one, dict)}
        if "None" not in call_ids and sorted(results) == sorted(call_ids):
            items[following] = [results[call_id] for call_id in call_ids]
    return items
