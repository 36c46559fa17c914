"""Listening tests: the model speaks a corpus's texts, for the trackers' samples or for Whisper's word error rate."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.cli import log
from common.data import audio
from common.io import files
from common.io.outputs import check_output, starts_with
from common.models.codec import Codec, open_codec
from common.models.pretrained import loading
from common.train.loop import Trainer
from common.train.run import Run
from quintet_kernels import Plan
from speech_llm.compat.config import Hyperparameters, Sampling
from speech_llm.data.mels import reference_mels
from speech_llm.data.selection import Utterances
from speech_llm.data.sequences import pad_mels
from speech_llm.infer.decoding import Prompt, Speaker, Speech, rules_of
from speech_llm.infer.loading import Setup, model_with
from speech_llm.infer.voices import Voices, voiceprint
from speech_llm.models import whisper
from speech_llm.models.fused import FusedSpeechModel
from speech_llm.models.lora import Adaptation


def spread(corpus: Utterances, count: int) -> list[int]:
    """Up to `count` utterances, evenly spaced, so that a corpus that is sorted by speaker gives many voices."""
    return np.linspace(0, len(corpus), min(count, len(corpus)), endpoint=False).astype(int).tolist()


def references(corpus: Utterances, numbers: Sequence[int]) -> list[int]:
    """For each utterance, the next one of its speaker, or itself if there is no other.

    Its own recording would tell the model what it is to say, which no user's reference does.
    """
    by_speaker = defaultdict(list)
    for number, speaker in enumerate(corpus.speakers):
        by_speaker[speaker].append(number)
    following: dict[int, int] = {}
    for own in by_speaker.values():
        following.update(zip(own, own[1:] + own[:1]))
    return [following[number] for number in numbers]


def respeak(
    model: FusedSpeechModel,
    hparams: Hyperparameters,
    corpus: Utterances,
    numbers: Sequence[int],
    sampling: Sampling,
    seed: int,
    batch_size: int,
) -> Iterator[Speech]:
    """Generates these utterances from their texts, each in the voice of its reference."""
    device = model.llm_decoder.weight.device

    @torch.no_grad()
    def prompt(reference: int) -> Prompt:
        if not model.lm.use_speaker_encoder:
            return Prompt()
        row = corpus[reference]
        with audio.opened(row["wav"], row["audio"]) as sound:
            mels, frames = pad_mels([reference_mels(sound, hparams.crop, hparams.mel)])
        return Prompt(voice=model.voices(mels.to(device), frames.to(device))[0])

    speaker = Speaker(model, sampling, rules_of(hparams), seed, rows=min(batch_size, len(numbers)))
    texts = (corpus[number]["text"] for number in numbers)
    return speaker.say_all(zip(texts, map(prompt, references(corpus, numbers))))


def reference_voices(corpus: Utterances, numbers: Sequence[int]) -> Voices | None:
    """The voices of these utterances' references, if there are several to tell apart."""
    speakers = corpus.speakers
    voiceprints = defaultdict(list)
    for reference in references(corpus, numbers):
        row = corpus[reference]
        voiceprints[speakers[reference]].append(voiceprint(row["wav"], row["audio"]))
    return Voices(voiceprints) if len(voiceprints) > 1 else None


class SampleWriter:
    """Speaks the same `count` validation texts at each validation, into samples/ and the trackers.

    Rank 0 does so with a copy of the model on the CPU, which leaves training alone.
    """

    def __init__(self, run: Run, setup: Setup, corpus: Utterances, count: int, adaptation: Adaptation | None) -> None:
        self.setup = setup
        self.corpus = corpus
        self.numbers = spread(corpus, count)
        self.adaptation = adaptation
        if count:
            run.group.on_main(self._open_codec)  # all ranks stop if it cannot be loaded

    def _open_codec(self) -> None:
        setup = self.setup
        self.codec = open_codec(setup.codec, torch.device("cpu"), "--audio_samples")

    def write(self, trainer: Trainer, loss: float) -> None:
        if self.numbers and math.isfinite(loss):
            with trainer.logger.off_the_clock():
                weights = trainer.engine.on_host(trainer.model.state_dict())
                trainer.run.group.on_main(lambda: self._speak(trainer, weights))

    def _speak(self, trainer: Trainer, weights: Mapping[str, Tensor]) -> None:
        hparams = self.setup.hparams
        step = trainer.progress.step
        paths = {}
        with torch.random.fork_rng([]):
            model = model_with(self.adaptation.merged(weights) if self.adaptation else weights, self.setup, Plan())
            seed = hparams.train.seed
            spoken = respeak(model, hparams, self.corpus, self.numbers, hparams.sampling, seed, len(self.numbers))
            for number, speech in enumerate(spoken):
                path = trainer.run.folder / "samples" / f"step_{step}_{number}.wav"
                audio.write(path, [self.codec.decode(speech.tokens)], self.codec.sample_rate)
                paths[f"CV/sample_{number}"] = path
        trainer.logger.trackers.audio(step, paths)


def check_scorer_folder(folder: Path, count: int, overwrite: bool, inputs: Sequence[str]) -> None:
    """Raises unless a `Scorer` may write `count` utterances there."""
    check_output(folder / "transcripts.jsonl", "--output_dir", starts_with(b'{"file": '), overwrite=overwrite)
    for number in range(1, count + 1):
        for name in (f"{number:04}.wav", f"{number:04}_floor.wav"):
            same_name = [path for path in inputs if path.endswith(name)] if (folder / name).exists() else []
            check_output(folder / name, "--output_dir", audio.is_sound, overwrite=overwrite, inputs=same_name)


class Scorer:
    """Collects what Whisper hears in each utterance: in the model's tokens, and in the recording's own, the floor."""

    def __init__(self, codec: Codec, recogniser: whisper.Whisper, folder: Path) -> None:
        with loading("The word error rate", "--wer"):
            import jiwer
        self.jiwer = jiwer
        self.codec = codec
        self.recogniser = recogniser
        self.folder = folder  # gets the sound and transcripts.jsonl
        self.voices: Voices | None = None  # with them, it also notes whose voice each clip has
        self.rows: list[dict[str, str]] = []

    def _listen(self, tokens: Sequence[int], name: str, suffix: str) -> dict[str, str]:
        """The words and the voice in the very file that a listener would hear. `suffix` goes after each key."""
        path = self.folder / name
        audio.write(path, [self.codec.decode(tokens)], self.codec.sample_rate)
        with audio.opened(path) as sound:
            found = {f"heard{suffix}": self.recogniser.transcribe(audio.read(sound, whisper.SAMPLE_RATE))}
        if self.voices:
            found[f"voice{suffix}"] = self.voices.nearest(voiceprint(path))
        return found

    def add(self, text: str, generated: Sequence[int], recorded: Sequence[int] | None, speaker: str = "") -> None:
        stem = f"{len(self.rows) + 1:04}"
        row = {"file": f"{stem}.wav", "text": text, "speaker": speaker}
        row |= self._listen(generated, f"{stem}.wav", "")
        if recorded:
            row |= self._listen(recorded, f"{stem}_floor.wav", "_in_floor")
        self.rows.append(row)

    def _normalized(self, key: str) -> list[str]:
        return [self.recogniser.normalize(row[key]) for row in self.rows]

    def _rates(self, texts: list[str], suffix: str) -> dict[str, float]:
        """The error rates over all words together, and the share of the clips that have their reference's voice."""
        heard = self._normalized(f"heard{suffix}")
        rates = {"wer": self.jiwer.wer(texts, heard), "cer": self.jiwer.cer(texts, heard)}
        if self.voices:
            rates["voice_accuracy"] = sum(row[f"voice{suffix}"] == row["speaker"] for row in self.rows) / len(texts)
        return rates

    def finish(self) -> dict[str, Any]:
        """Writes transcripts.jsonl, and returns the scores. Inserted words count, so an error rate can pass 1."""
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in self.rows]
        files.write_text(self.folder / "transcripts.jsonl", "".join(lines))
        texts = self._normalized("text")
        if not all(texts):
            log.note(f"{texts.count('')} transcripts have no words; what is heard there counts as inserted.")
        scores = self._rates(texts, "")
        if "heard_in_floor" in self.rows[0]:
            scores |= {f"{name}_floor": rate for name, rate in self._rates(texts, "_in_floor").items()}
        if self.voices:
            scores["voices"] = len(self.voices.names)
        return {
            **scores,
            "wer_utterances": len(texts),
            "wer_words": sum(len(text.split()) for text in texts),
            "wer_words_right": self.jiwer.process_words(texts, self._normalized("heard")).hits,
        }
