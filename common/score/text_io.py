"""How a scored model reads and writes text: its tokenizer, its context, its chat template and its sampling."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from common.cli.errors import UserError
from common.models.chat_template import ChatTemplate, template_sources
from common.models.hf_folder import ModelFolder
from common.score.inputs import Message


@dataclass(frozen=True)
class TextIO:
    encode: Callable[[str], list[int]]  # without special tokens, whose spellings stay text
    decode: Callable[[Sequence[int]], str]
    known_ids: Collection[int]  # the embedding may have more rows
    start_id: int | None  # the token that the tokenizer puts before every text, as Llama's do
    prefix_id: int  # the context of a text that has none: the start token, or else the end of the document before
    stop_ids: Collection[int]
    context: int
    sampling: Mapping[str, Any]  # the model's own, as arguments of `Sampling`
    chat_prompt: Callable[[Sequence[Message]], list[int]] | None = None

    @staticmethod
    def of(model: ModelFolder) -> TextIO:
        """As transformers and lm-eval would use this folder."""
        tokenizer = model.tokenizer()
        tokenizer.encode_special_tokens = True
        end_id = tokenizer.token_to_id(model.end_token) if model.end_token else None
        stop_ids = [*model.stop_ids, *([] if end_id is None else [end_id])]
        if not stop_ids:
            raise UserError(f"{model.path} names no eos_token, in tokenizer_config.json or generation_config.json.")
        return TextIO(
            encode=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
            decode=lambda ids: tokenizer.decode(list(ids)),
            known_ids=[token for token in tokenizer.get_vocab().values() if token < model.size("vocab_size")],
            start_id=tokenizer.token_to_id(model.start_token) if model.start_token else None,
            prefix_id=model.role_ids(tokenizer).get("bos_token", stop_ids[-1]),
            stop_ids=stop_ids,
            context=model.size("max_position_embeddings"),
            sampling=model.sampling,
            chat_prompt=ChatTemplate(model).prompt_ids if template_sources(model) else None,
        )

    def context_ids(self, text: str) -> list[int]:
        """The ids of a text that is to be continued. They are never empty."""
        start = [] if self.start_id is None else [self.start_id]
        return start + self.encode(text) or [self.prefix_id]

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """A model without a chat template continues the messages' text."""
        if self.chat_prompt:
            return self.chat_prompt(messages)
        return self.context_ids("\n".join(message["content"] for message in messages))
