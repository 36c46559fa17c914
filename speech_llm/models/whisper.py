"""Whisper's transcripts and its normal form of text, through transformers."""

from __future__ import annotations

import math
import re
import unicodedata

import torch
from torch import Tensor

from common.cli.errors import UserError
from common.models.pretrained import loading, whole_model

SAMPLE_RATE = 16000
WINDOW_SECONDS = 30
# On noise, Whisper may repeat a word until it is stopped. Other scripts take up to three tokens for a letter.
MAX_TOKENS_PER_SECOND = 60
MAX_ENGLISH_TOKENS_PER_SECOND = 12
MAX_NEW_TOKENS = 440


def basic_normal_form(text: str) -> str:
    """Lower case, without asides in brackets, punctuation or symbols.

    Whisper's own form also drops combining marks, which in Hindi, Thai and Tamil are a word's vowels.
    """
    text = re.sub(r"[<\[][^>\]]*[>\]]|\([^)]+\)", "", unicodedata.normalize("NFKC", text.lower()))
    text = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")  # joiners have no sound
    return "".join(" " if unicodedata.category(letter)[0] in "PS" else letter for letter in text).lower()


class Whisper:
    def __init__(self, name: str, language: str, device: torch.device) -> None:
        with loading(name, "--whisper"):
            from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

            self.model = whole_model(WhisperForConditionalGeneration, name, device)
            self.processor = WhisperProcessor.from_pretrained(name)
        logging.set_verbosity_error()  # `generate` warns of its own defaults at every clip
        known = getattr(self.model.generation_config, "lang_to_id", None) or ["<|en|>"]
        if f"<|{language}|>" not in known:
            raise UserError(f"--language {language}: {name} knows {', '.join(code[2:-2] for code in known)}.")
        self.language = language
        self.device = device

    @torch.no_grad()
    def transcribe(self, wave: Tensor) -> str:
        """Greedily, from mono samples at SAMPLE_RATE."""
        seconds = len(wave) / SAMPLE_RATE
        is_long = seconds > WINDOW_SECONDS  # then Whisper moves its window on by the timestamps that it predicts
        inputs = self.processor(
            wave.numpy(),
            sampling_rate=SAMPLE_RATE,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        options = {}
        if self.model.generation_config.is_multilingual:
            options = {"language": self.language, "task": "transcribe"}
        per_second = MAX_ENGLISH_TOKENS_PER_SECOND if self.language == "en" else MAX_TOKENS_PER_SECOND
        limit = min(MAX_NEW_TOKENS, math.ceil((seconds + 1) * per_second))
        ids = self.model.generate(**inputs.to(self.device), max_new_tokens=limit, return_timestamps=is_long, **options)
        return self.processor.tokenizer.decode(ids[0], skip_special_tokens=True).strip()

    def normalize(self, text: str) -> str:
        """Whisper's own normal form, in which each digit is then a word.

        That form writes "one two three" as 123 but "1, 2, 3" as "one 2 3", though both sound the same.
        """
        if self.language == "en":
            text = self.processor.tokenizer.normalize(text)
            text = re.sub(r"\bone\b", "1", text)
        else:
            text = basic_normal_form(text)
        text = re.sub(r"(?<=\d)\.(?=\d)", "", text)  # Whisper may part digits by full stops
        return " ".join(re.sub(r"(\d)", r" \1 ", text).split())
