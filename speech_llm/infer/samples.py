"""Has a model speak the texts of a corpus, for the word error rate and for the trackers' samples of sound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.infer.inference import frozen_weights
from speech_llm.data import audio
from speech_llm.data.selection import Corpus
from speech_llm.data.sequences import pad_mels
from speech_llm.formats.config import Recipe, Sampling
from speech_llm.infer.decoding import Speaker, rules_of, say_together
from speech_llm.infer.loading import Setup, model_with
from speech_llm.models.codec import Codec
from speech_llm.models.model import SpeechModel


def spread(corpus: Corpus, count: int) -> list[int]:
    """Up to `count` utterances, evenly spaced, so that a corpus that is sorted by speaker gives many voices."""
    return np.linspace(0, len(corpus), min(count, len(corpus)), endpoint=False).astype(int).tolist()


def respeak(
    model: SpeechModel, recipe: Recipe, corpus: Corpus, numbers: Sequence[int], sampling: Sampling, seed: int
) -> list[Speaker]:
    """Generates these utterances from their texts, in one batch. As in validation, each recording gives the voice."""
    device = model.llm_decoder.weight.device
    rows = [corpus[number] for number in numbers]
    speakers = []
    with frozen_weights():
        for row in rows:
            voice = None
            if model.lm.use_speaker_encoder:
                with audio.opened(row["wav"], row["audio"]) as sound:
                    mels, frames = pad_mels([audio.reference_mels(sound, recipe.crop, recipe.mel)])
                voice = model.voices(mels.to(device), frames.to(device))[0]
            speakers.append(Speaker(model, voice, sampling, seed, rules=rules_of(recipe)))
        say_together(speakers, [row["text"] for row in rows])
    return speakers


def write_samples(
    weights: Mapping[str, Tensor], setup: Setup, codec: Codec, corpus: Corpus, paths: Sequence[Path]
) -> None:
    """Speaks an utterance into each of `paths`, with a copy of the model on the CPU that leaves training alone."""
    recipe = setup.recipe
    with torch.random.fork_rng([]):
        model = model_with(weights, setup)
        speakers = respeak(model, recipe, corpus, spread(corpus, len(paths)), recipe.sampling, recipe.train.seed)
        for path, speaker in zip(paths, speakers):
            audio.write(path, [codec.decode(speaker.tokens)], codec.sample_rate)
