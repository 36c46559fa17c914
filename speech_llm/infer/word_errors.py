"""The word error rate: the model speaks, the codec decodes, and Whisper transcribes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.cli import log
from common.io import files
from speech_llm.data import audio
from speech_llm.models import whisper
from speech_llm.models.codec import Codec
from speech_llm.models.pretrained import loading


class Scorer:
    """Collects what Whisper hears in each utterance: in the model's tokens, and in the recording's own, the floor."""

    def __init__(self, codec: Codec, recogniser: whisper.Whisper, folder: Path) -> None:
        with loading("The word error rate", "--wer"):
            import jiwer
        self.jiwer = jiwer
        self.codec = codec
        self.recogniser = recogniser
        self.folder = folder  # gets the sound and transcripts.jsonl
        self.rows: list[dict[str, str]] = []

    def _heard(self, tokens: Sequence[int], name: str) -> str:
        """Whisper hears the very file that a listener would."""
        audio.write(self.folder / name, [self.codec.decode(tokens)], self.codec.sample_rate)
        with audio.opened(self.folder / name) as sound:
            return self.recogniser.transcribe(audio.read(sound, whisper.SAMPLE_RATE))

    def add(self, text: str, generated: Sequence[int], recorded: Sequence[int]) -> None:
        stem = f"{len(self.rows) + 1:04}"
        row = {"file": f"{stem}.wav", "text": text}
        row["heard"] = self._heard(generated, f"{stem}.wav")
        row["heard_in_floor"] = self._heard(recorded, f"{stem}_floor.wav")
        self.rows.append(row)

    def _normalized(self, key: str) -> list[str]:
        return [self.recogniser.normalize(row[key]) for row in self.rows]

    def finish(self) -> dict[str, Any]:
        """The error rates over all words together. Insertions count, so one can pass 1."""
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in self.rows]
        files.write_text(self.folder / "transcripts.jsonl", "".join(lines))
        texts = self._normalized("text")
        heard = self._normalized("heard")
        floor = self._normalized("heard_in_floor")
        if not all(texts):
            log.note(f"{texts.count('')} transcripts have no words; what is heard there counts as inserted.")
        counts = self.jiwer.process_words(texts, heard)
        return {
            "wer": counts.wer,
            "wer_floor": self.jiwer.wer(texts, floor),
            "cer": self.jiwer.cer(texts, heard),
            "cer_floor": self.jiwer.cer(texts, floor),
            "wer_utterances": len(texts),
            "wer_words": sum(len(text.split()) for text in texts),
            "wer_words_right": counts.hits,
        }
