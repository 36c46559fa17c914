"""A template as Jinja text, so that a checkpoint is served in the format that it was trained in."""

from __future__ import annotations

import json

from muse_sft.data import tools
from muse_sft.data.template import EMPTY_THINK, Template


def _literal(*parts: str) -> str:
    """A Jinja string. Whatever a system prompt holds, it stays text."""
    return json.dumps("".join(parts), ensure_ascii=False)


def _system_turn(template: Template) -> list[str]:
    """The system prompt: the conversation's own or the default one, and then the tools."""
    chat = template.format
    default = chat.system if template.system is None else template.system
    gap = _literal("\n\n")
    if template.layout == "model":
        gap = f"({gap} if system else '')"
    return [
        "{%- set system = messages[0].content if messages[0].role == 'system' else " + _literal(default) + " -%}",
        "{%- if system or tools -%}",
        "{{- " + _literal(*chat.header("system")) + " + system -}}",
        "{%- if tools -%}",
        "{{- " + gap + " + " + _literal(tools.BEFORE_TOOLS) + " -}}",
        "{{- tools | map('tojson') | join(" + _literal("\n") + ") -}}",
        "{{- " + _literal(tools.AFTER_TOOLS) + " -}}",
        "{%- endif -%}",
        "{{- " + _literal(*chat.closing) + " -}}",
        "{%- endif -%}",
    ]


def _results(template: Template) -> list[str]:
    """Neighbouring results of tools share one user turn."""
    chat = template.format
    newline = _literal("\n")
    continues = "loop.previtem is defined and loop.previtem.role == 'tool'"
    is_continued = "loop.nextitem is defined and loop.nextitem.role == 'tool'"
    return [
        "{{- " + f"{newline} if {continues} else {_literal(*chat.header('user'))}" + " -}}",
        "{{- " + _literal(tools.RESULT_START) + " + message.content + " + _literal(tools.RESULT_END) + " -}}",
        "{{- " + f"'' if {is_continued} else {_literal(*chat.closing)}" + " -}}",
    ]


def _turn(template: Template) -> list[str]:
    """Any other message, with its reasoning and its calls of tools."""
    chat = template.format
    starts_line = "not loop.first or text" if template.layout == "model" else "not loop.first"
    statements = [
        "{%- set text = message.content or '' -%}",
        "{{- " + _literal(*chat.opening) + " + message.role + " + _literal(*chat.colon) + " -}}",
        "{%- if message.reasoning_content -%}",
        "{{- " + _literal("<think>\n") + " + message.reasoning_content + " + _literal("\n</think>\n\n") + " -}}",
    ]
    if template.adds_think:
        statements += [
            "{%- elif message.role == 'assistant' and not text.startswith('<think>') -%}",
            "{{- " + _literal(EMPTY_THINK) + " -}}",
        ]
    return [
        *statements,
        "{%- endif -%}",
        "{{- text -}}",
        "{%- for call in message.tool_calls or [] -%}",
        "{%- set function = call.function or call -%}",
        "{%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson -%}",
        "{{- " + _literal("\n") + f" if {starts_line} else ''" + " -}}",
        "{{- " + _literal(tools.CALL_START, '{"name": ') + " + function.name | tojson -}}",
        "{{- " + _literal(', "arguments": ') + " + arguments + " + _literal("}", tools.CALL_END) + " -}}",
        "{%- endfor -%}",
        "{{- " + _literal(*chat.closing) + " -}}",
    ]


def jinja_template(template: Template) -> str:
    chat = template.format
    reply_start = "<think>\n" if chat.always_thinks else ""
    statements = [
        "{{- " + _literal(*chat.start) + " -}}",
        *_system_turn(template),
        "{%- for message in messages -%}",
        "{%- if message.role == 'tool' -%}",
        *_results(template),
        "{%- elif message.role != 'system' or not loop.first -%}",
        *_turn(template),
        "{%- endif -%}",
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        "{{- " + _literal(*chat.header("assistant"), reply_start) + " -}}",
        "{%- endif -%}",
    ]
    return "\n".join(statements)
