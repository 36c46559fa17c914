"""A template as Jinja text, so that a checkpoint is served in the format that it was trained in."""

from __future__ import annotations

import json

from muse_sft.data.template import EMPTY_THINK, Template


def _literal(*parts: str) -> str:
    """A Jinja string. Whatever a system prompt holds, it stays text."""
    return json.dumps("".join(parts), ensure_ascii=False)


def jinja_template(template: Template) -> str:
    chat = template.format
    statements = ["{{- " + _literal(*chat.start) + " -}}"]
    system = chat.system if template.system is None else template.system
    if system:
        turn = _literal(*chat.header("system"), system, *chat.closing)
        statements += ["{%- if messages[0].role != 'system' -%}", "{{- " + turn + " -}}", "{%- endif -%}"]
    statements += [
        "{%- for message in messages -%}",
        "{{- " + _literal(*chat.opening) + " + message.role + " + _literal(*chat.colon) + " -}}",
    ]
    if template.adds_think:
        statements += [
            "{%- if message.role == 'assistant' and not message.content.startswith('<think>') -%}",
            "{{- " + _literal(EMPTY_THINK) + " -}}",
            "{%- endif -%}",
        ]
    statements += [
        "{{- message.content + " + _literal(*chat.closing) + " -}}",
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        "{{- " + _literal(*chat.header("assistant")) + " -}}",
        "{%- endif -%}",
    ]
    return "\n".join(statements)
