"""The form of a section as an automaton for the engine, so that every generated section is well formed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from common.cli.errors import UserError
from common.infer.sampling import Automaton
from muse_sft.data.codec_record import CodecRecord
from muse_sft.data.columns import EMPTY_THINK
from muse_sft.data.music import END, MARKERS, START, music_tokens, section_reply
from muse_sft.infer.prompts import Prompter


class SectionForm:
    """An empty think block or none, then [SOA], then a code of each codebook in turn, and then an end.

    The mask takes no way of ending from the model, as that probability would go to more codes. So the end of a turn
    ends a section as [EOA] does, and either may come inside a frame, which is then dropped.
    """

    def __init__(self, prompter: Prompter, record: CodecRecord) -> None:
        encoder = prompter.encoder
        vocabulary = encoder.tokenizer.get_vocab()
        tokens = [token for token in music_tokens(record.codebook_size) if token not in MARKERS]
        self.code_of = {vocabulary[token]: code for code, token in enumerate(tokens) if token in vocabulary}
        needed = [*MARKERS, *(tokens if record.spec.is_mimi else tokens[:1])]
        missing = [token for token in needed if token not in vocabulary]
        if missing:
            raise UserError(f"{encoder.model.path} has no token {missing[0]}, so it cannot sing.")
        self.books = record.books
        self.book_size = record.codebook_size // record.books
        self.vocab_size = len(encoder.is_code)
        self.start_id = vocabulary[START]
        self.stop_ids = {vocabulary[END], *encoder.stop_ids}
        self.must_think = bool(prompter.reply_start)  # the prompt has opened the block
        rest_of_block = EMPTY_THINK.removeprefix(prompter.reply_start)
        self.think_ids = encoder.tokenizer.encode(rest_of_block, add_special_tokens=False).ids

    def automaton(self) -> Automaton:
        """Its states are one for each token of the think block, one for [SOA], and one for each codebook."""
        opening = [*self.think_ids, self.start_id]
        first_book = len(opening)
        allowed = torch.zeros(first_book + self.books, self.vocab_size, dtype=torch.bool)
        next_state = torch.zeros(allowed.shape, dtype=torch.long)

        def allow(state: int, ids: Sequence[int], following: int) -> None:
            allowed[state, ids] = True
            next_state[state, ids] = following

        for state, token in enumerate(opening):
            allow(state, [token], state + 1)
        if not self.must_think:
            allow(0, [self.start_id], first_book)
        for book in range(self.books):
            codes = [token for token, code in self.code_of.items() if code // self.book_size == book]
            allow(first_book + book, codes, first_book + (book + 1) % self.books)
            allow(first_book + book, list(self.stop_ids), first_book)
        return Automaton(allowed, next_state)

    def reply(self, new_ids: Sequence[int]) -> str:
        """The text of a section, with its whole frames. One that was cut short is closed too."""
        codes = [self.code_of[token] for token in new_ids if token in self.code_of]
        think = "" if new_ids[0] == self.start_id else EMPTY_THINK
        return think + section_reply(codes[: len(codes) - len(codes) % self.books])
