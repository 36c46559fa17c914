"""Whose voice a clip has, among a few known ones, by its long-term average spectrum.

That needs no weights and owes nothing to the model that is judged. It hears the microphone and the room as well as
the speaker, so read its accuracy beside that on the recordings' own tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from common.data import audio
from speech_llm.compat.config import Mel
from speech_llm.data.mels import log_mel

MEL = Mel(fmax=4000)  # which recordings of any sample rate have
MAX_SECONDS = 30  # of a clip


def voiceprint(path: str | Path, data: bytes | None = None) -> Tensor:
    """The mean log-mel spectrum [bands] of the louder half of a clip's frames, without its overall level."""
    with audio.opened(path, data) as sound:
        count = min(audio.length_at(sound, MEL.sampling_rate), MAX_SECONDS * MEL.sampling_rate)
        mel = log_mel(audio.read(sound, MEL.sampling_rate, count=count), MEL)  # [bands, frames]
    loudness = mel.logsumexp(0)
    spectrum = mel[:, loudness >= loudness.median()].mean(1)
    return spectrum - spectrum.mean()


class Voices:
    """Each speaker's mean voiceprint."""

    def __init__(self, voiceprints: Mapping[str, Sequence[Tensor]]) -> None:
        self.names = list(voiceprints)
        self.means = torch.stack([torch.stack(list(prints)).mean(0) for prints in voiceprints.values()])

    def nearest(self, voiceprint: Tensor) -> str:
        return self.names[int((self.means - voiceprint).norm(dim=1).argmin())]
