"""A model folder's own chat template, run in Jinja's sandbox as transformers runs it. It imports no torch.

    template = ChatTemplate(ModelFolder.open("HuggingFaceTB/SmolLM2-135M-Instruct"))
    ids = template.prompt_ids([{"role": "user", "content": "Hello"}])  # up to where the reply starts

Only the template writes special tokens. Their spellings inside a message stay text, so no message can close its turn.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Tokenizer

from common.cli.errors import UserError
from common.models.hf_folder import ModelFolder

Messages = Sequence[Mapping[str, Any]]
MAX_ADDED_CHARACTERS = 2**20  # that a template may write beyond a few copies of its input
# While the template runs, a special token inside a message is its id between two lone surrogates, which no text has.
ESCAPED = re.compile("\ud800(\\d+)\ud801")


class TemplateFailed(UserError):
    """The template raised an error for these messages."""

    def __init__(self, model: ModelFolder, cause: str) -> None:
        super().__init__(f"the chat template of {model.adapter or model.path} failed: {cause}")
        self.cause = cause


class _GenerationTag(Extension):
    """transformers' `{% generation %}` block, which writes its body as it is."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _sandbox() -> jinja2.Environment:
    extensions = [_GenerationTag, loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


def template_sources(model: ModelFolder) -> dict[str, str]:
    """The folder's templates by name. Most have only `default`; `tool_use` is for conversations with tools."""
    if "chat_template.jinja" in model.texts:
        for_tools = model.others.get("additional_chat_templates/tool_use.jinja")
        named = {"tool_use": for_tools.decode(errors="replace")} if for_tools else {}
        return {"default": model.texts["chat_template.jinja"], **named}
    listed = model.json("tokenizer_config.json").get("chat_template") or []
    if isinstance(listed, str):
        return {"default": listed}
    try:
        return {str(entry["name"]): str(entry["template"]) for entry in listed}
    except (KeyError, TypeError):
        path = model.path / "tokenizer_config.json"
        raise UserError(f"{path}: chat_template is neither a text nor a list of names and templates.") from None


class ChatTemplate:
    """Turns messages into text and ids. `tokenizer` replaces the folder's, to choose which tokens count as special."""

    def __init__(self, model: ModelFolder, tokenizer: Tokenizer | None = None) -> None:
        self.model = model
        sources = template_sources(model)
        if not sources.get("default"):
            raise UserError(f"{model.path} has no chat template, in chat_template.jinja or tokenizer_config.json.")
        try:
            self._templates = {name: _sandbox().from_string(source) for name, source in sources.items()}
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise UserError(f"the chat template of {model.path} is not valid Jinja: {error}") from None
        self.variables = model.token_roles()  # bos_token, eos_token and the like

        # This tokenizer reads special tokens as text. The template's own reach it under names that nobody can guess.
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str()) if tokenizer else model.tokenizer()
        self._tokenizer.encode_special_tokens = True
        added = self._tokenizer.get_added_tokens_decoder()
        self._specials = {token_id: token for token_id, token in added.items() if token.special}
        self.special_ids = {token.content: token_id for token_id, token in self._specials.items()}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self.special_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(8)
        aliases = {token_id: self._alias(token) for token_id, token in self._specials.items()}
        self._tokenizer.add_tokens(list(aliases.values()))
        self._real_ids = {self._tokenizer.token_to_id(alias.content): real for real, alias in aliases.items()}

    def _alias_text(self, spelling: str) -> str:
        return f"<{self._secret}:{self.special_ids[spelling]}>"

    def _alias(self, token: AddedToken) -> AddedToken:
        text = self._alias_text(token.content)
        return AddedToken(text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)

    def escape(self, value: Any) -> Any:
        """Text, or JSON data, with its special tokens' spellings hidden until `encode` reads them as text."""
        if isinstance(value, str):
            return self.special_pattern.sub(lambda match: f"\ud800{self.special_ids[match[0]]}\ud801", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return ESCAPED.sub(lambda match: self._specials[int(match[1])].content, text)

    def render(
        self, messages: Messages, tools: Messages | None = None, add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        """The text that transformers' `apply_chat_template` gives. Raises TemplateFailed."""
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        inputs = {"messages": messages, "tools": tools or None, "documents": None, **self.variables, **variables}
        room = MAX_ADDED_CHARACTERS + 8 * len(str(inputs))
        parts = []
        try:
            for part in template.generate(inputs, add_generation_prompt=add_generation_prompt):
                room -= len(part)
                if room < 0:
                    raise jinja2.TemplateError(f"it adds more than {MAX_ADDED_CHARACTERS:,} characters")
                parts.append(part)
        except Exception as error:  # a template is a program, and can raise anything
            cause = ESCAPED.sub("", str(error))[:300] or type(error).__name__
            raise TemplateFailed(self.model, cause) from None
        return "".join(parts)

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered text. Special tokens are tokens, except those that `escape` has hidden."""
        text = self.special_pattern.sub(lambda match: self._alias_text(match[0]), text)
        ids = self._tokenizer.encode_batch_fast([self.unescape(text)], add_special_tokens=False)[0].ids
        return [self._real_ids.get(token_id, token_id) for token_id in ids]

    def prompt_ids(self, messages: Messages, tools: Messages | None = None, **variables: Any) -> list[int]:
        """The ids after which the model writes its reply to `messages`."""
        text = self.render(self.escape(messages), self.escape(tools), add_generation_prompt=True, **variables)
        return self.encode(text)
