"""Ollama's Modelfile. Ollama runs no Jinja, so the chat template is restated as a Go template."""

from __future__ import annotations

import json
import re

from common.cli import log
from common.models.chat_template import ChatTemplate, TemplateFailed, template_sources
from common.models.hf_folder import ModelFolder

MARK = "QUINTET0MESSAGE"  # stands for a message's text, to find what the template writes around it
LONGEST_CONTEXT = 8192  # by default; Ollama allocates all of it at once


def _between(template: ChatTemplate, *roles: str) -> list[str]:
    """What the template writes before, between and after messages of these roles. Empty if it does not write each."""
    messages = [{"role": role, "content": MARK} for role in roles]
    try:
        parts = template.render(messages, add_generation_prompt=True).split(MARK)
    except TemplateFailed:
        return []
    start = template.model.start_token or ""  # Ollama adds it by itself
    return [parts[0].removeprefix(start), *parts[1:]] if len(parts) == len(roles) + 1 else []


def _literal(text: str) -> str:
    """A Go string constant, so that no text is read as an action or as the end of the Modelfile's quotes."""
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}"


def go_template(model: ModelFolder) -> str | None:
    """The system text and the turns of a conversation, without tools. None if the template has no such form."""
    template = ChatTemplate(model)
    turns = _between(template, "user", "assistant", "user")
    if not turns:
        return None
    start, after_user, after_reply, generation_prompt = map(_literal, turns)
    with_system = _between(template, "system", "user")
    if with_system:
        before, after = map(_literal, with_system[:2])
        start = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + start + "{{ end }}"
    lines = [
        start,
        "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "user" }}{{ .Content }}',
        "{{- if $last }}" + generation_prompt + "{{ else }}" + after_user + "{{ end }}",
        '{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + after_reply + "{{ end }}",
        "{{- end }}{{ end }}",
    ]
    return "\n".join(lines)


def modelfile(model: ModelFolder, gguf_name: str) -> str:
    """It states every sampling setting, since Ollama's own defaults are not transformers'."""
    sampling = model.sampling
    parameters = {
        "num_ctx": min(model.size("max_position_embeddings"), LONGEST_CONTEXT),
        "temperature": sampling["temperature"],
        "top_k": sampling["top_k"],
        "top_p": sampling["top_p"],
        "repeat_penalty": sampling["repetition_penalty"],
    }
    lines = [f"FROM ./{gguf_name}", *(f"PARAMETER {name} {value}" for name, value in parameters.items())]
    tokenizer = model.tokenizer()
    for token in map(tokenizer.id_to_token, model.stop_ids):
        if token and not re.search(r'["\n\r]', token):
            lines.append(f'PARAMETER stop "{token}"')

    template = go_template(model) if template_sources(model) else "{{ .Prompt }}"
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    else:
        log.note("The chat template could not be restated for Ollama. Add a TEMPLATE to the Modelfile before using it.")
    return "\n".join(lines) + "\n"
