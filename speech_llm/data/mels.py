"""From a recording to the log-mel spectrograms that the speaker encoder hears."""

from __future__ import annotations

import functools
import math
import random

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.audio import length_at, read
from speech_llm.compat.config import Crop, Mel

# Slaney's mel scale: linear up to 1 kHz, which is KNEE_MEL, and logarithmic above.
LINEAR_HZ = 200 / 3
KNEE_MEL = 15
LOG_STEP = math.log(6.4) / 27


@functools.lru_cache(4)
def _mel_filters(config: Mel) -> Tensor:
    """The mel filterbank [bands, FFT bins]: triangles of equal area."""

    def to_mel(hz: float) -> float:
        return hz / LINEAR_HZ if hz < 1000 else KNEE_MEL + math.log(hz / 1000) / LOG_STEP

    fmax = config.fmax or config.sampling_rate / 2
    mels = np.linspace(to_mel(config.fmin), to_mel(fmax), config.num_mels + 2)[:, None]
    edges = np.where(mels < KNEE_MEL, mels * LINEAR_HZ, 1000 * np.exp((mels - KNEE_MEL) * LOG_STEP))
    low = edges[:-2]
    middle = edges[1:-1]
    high = edges[2:]
    hz = np.fft.rfftfreq(config.n_fft, 1 / config.sampling_rate)
    rising = (hz - low) / (middle - low)
    falling = (high - hz) / (high - middle)
    triangles = np.minimum(rising, falling).clip(0)
    return torch.from_numpy(triangles * 2 / (high - low)).float()


def log_mel(wave: Tensor, mel: Mel) -> Tensor:
    """The log-mel spectrogram, after peak normalisation: [samples] -> [bands, frames]."""
    peak = wave.abs().max()
    if peak > 0:
        wave = wave / peak

    # Reflection needs more samples than it adds, and a frame needs one hop.
    margin = (mel.n_fft - mel.hop_size) // 2
    shortest = max(margin + 1, mel.hop_size)
    wave = F.pad(wave, (0, max(0, shortest - len(wave))))
    wave = F.pad(wave[None], (margin, margin), mode="reflect")[0]

    spectrum = torch.stft(
        wave,
        n_fft=mel.n_fft,
        hop_length=mel.hop_size,
        win_length=mel.win_size,
        window=torch.hann_window(mel.win_size),
        center=False,
        return_complex=True,
    )
    magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
    return (_mel_filters(mel) @ magnitude).clamp_min(1e-5).log()


def reference_mels(sound: soundfile.SoundFile, crop: Crop, mel: Mel, rng: random.Random | None = None) -> list[Tensor]:
    """The speaker encoder's input: log-mels of random crops drawn with `rng`, or else of the centre crop."""
    sample_rate = mel.sampling_rate
    total = length_at(sound, sample_rate)
    shortest = int(crop.min_length * sample_rate)
    longest = int(crop.max_length * sample_rate)
    if rng is None or not crop.training:
        start = max(0, total - longest) // 2
        waves = [read(sound, sample_rate, start, min(total, longest))]
    elif total <= longest:
        # A short clip is used whole, and its further crops are copies with a little noise.
        whole = read(sound, sample_rate)
        noise_rng = torch.Generator().manual_seed(rng.getrandbits(63))
        waves = [whole]
        for _ in range(crop.num_crops - 1):
            waves.append(whole + 0.001 * torch.randn(total, generator=noise_rng))
    else:
        lengths = [rng.randint(shortest, longest) for _ in range(crop.num_crops)]
        waves = []
        for length in lengths:
            start = rng.randint(0, total - length)
            waves.append(read(sound, sample_rate, start, length))
    return [log_mel(wave, mel) for wave in waves]
