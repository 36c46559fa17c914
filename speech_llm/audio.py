"""From an audio file to reference mels. Only the samples that a crop needs are read and resampled."""

from __future__ import annotations

import functools
import io
import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from speech_llm.recipe import Crop, Mel

ZERO_CROSSINGS, ROLL_OFF = 6, 0.99
MAX_FILTER = 2**24  # values of a resampling filter; rates with no large common divisor pass it
LINEAR_HZ, KNEE_MEL, LOG_STEP = 200 / 3, 15, math.log(6.4) / 27  # Slaney's scale


@contextmanager
def opened(name: str | Path, data: bytes | None = None) -> Iterator[soundfile.SoundFile]:
    """The file `name`, or the bytes of one. A fault in opening or reading it is a UserError."""
    try:
        with soundfile.SoundFile(os.fsencode(name) if data is None else io.BytesIO(data)) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", error) if data is not None or os.path.exists(name) else "no such file"
        raise UserError(f"{name}: cannot be read as audio: {str(cause).rstrip('.')}.") from None


def is_whole(sound: soundfile.SoundFile) -> bool:
    """Whether every sample that the header promises decodes to a finite number."""
    count = 0
    while len(block := sound.read(2**18, "float32")) and np.isfinite(block).all():
        count += len(block)
    return count == sound.frames > 0


def can_resample(old: int, new: int) -> bool:
    return old * new // math.gcd(old, new) ** 2 <= MAX_FILTER


@functools.lru_cache(16)
def _sinc_filters(old: int, new: int) -> tuple[Tensor, int]:
    """A Hann-windowed sinc for each of the `new` outputs of `old` inputs, and its reach to either side."""
    cutoff = min(old, new) * ROLL_OFF
    reach = math.ceil(ZERO_CROSSINGS * old / cutoff)
    inputs, outputs = np.arange(-reach, reach + old) / old, np.arange(new)[:, None] / new
    t = np.clip((inputs - outputs) * cutoff, -ZERO_CROSSINGS, ZERO_CROSSINGS)
    filters = np.sinc(t) * np.cos(t * np.pi / ZERO_CROSSINGS / 2) ** 2 * cutoff / old
    return torch.from_numpy(filters).float(), reach


def length_at(sound: soundfile.SoundFile, rate: int) -> int:
    return -(-sound.frames * rate // sound.samplerate)


def _mono(sound: soundfile.SoundFile, start: int, end: int) -> Tensor:
    """Samples start to end, with zeros outside the file."""
    sound.seek(first := max(start, 0))
    wave = torch.from_numpy(sound.read(end - first, "float32", always_2d=True)).mean(1)
    return F.pad(wave, (first - start, end - first - len(wave)))


def read(sound: soundfile.SoundFile, rate: int, start: int = 0, count: int | None = None) -> Tensor:
    """`count` samples from `start` of what resampling the whole file to `rate` would give."""
    count = length_at(sound, rate) - start if count is None else count
    if sound.samplerate == rate:
        return _mono(sound, start, start + count)
    if not can_resample(sound.samplerate, rate):
        raise UserError(f"{sound.name!r}: {sound.samplerate} Hz is too unusual a rate. Convert it to {rate} Hz.")
    old, new = (x // math.gcd(sound.samplerate, rate) for x in (sound.samplerate, rate))
    (filters, reach), first, last = _sinc_filters(old, new), start // new, -(-(start + count) // new)
    windows = _mono(sound, first * old - reach, last * old + reach).unfold(0, filters.shape[1], old)
    return (windows @ filters.T).flatten()[start - first * new :][:count]


@functools.lru_cache(4)
def _mel_filters(m: Mel) -> Tensor:
    def to_mel(hz: float) -> float:
        return hz / LINEAR_HZ if hz < 1000 else KNEE_MEL + math.log(hz / 1000) / LOG_STEP

    mels = np.linspace(to_mel(m.fmin), to_mel(m.fmax or m.sampling_rate / 2), m.num_mels + 2)[:, None]
    edges = np.where(mels < KNEE_MEL, mels * LINEAR_HZ, 1000 * np.exp((mels - KNEE_MEL) * LOG_STEP))
    low, middle, high, hz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(m.n_fft, 1 / m.sampling_rate)
    triangles = np.minimum((hz - low) / (middle - low), (high - hz) / (high - middle)).clip(0)
    return torch.from_numpy(triangles * 2 / (high - low)).float()


def log_mel(wave: Tensor, m: Mel) -> Tensor:
    """[samples] -> [bands, frames], after division by the peak."""
    peak, margin = wave.abs().max(), (m.n_fft - m.hop_size) // 2
    wave = F.pad(wave / peak if peak > 0 else wave, (0, max(0, margin + 1 - len(wave), m.hop_size - len(wave))))
    wave, window = F.pad(wave[None], (margin, margin), "reflect")[0], torch.hann_window(m.win_size)
    spectrum = torch.stft(wave, m.n_fft, m.hop_size, m.win_size, window, center=False, return_complex=True)
    magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
    return (_mel_filters(m) @ magnitude).clamp_min(1e-5).log()


def reference_mels(sound: soundfile.SoundFile, crop: Crop, m: Mel, dice: random.Random | None = None) -> list[Tensor]:
    """Random crops, or without `dice` the one centre crop. A short clip is used whole."""
    rate, total = m.sampling_rate, length_at(sound, m.sampling_rate)
    shortest, longest = int(crop.min_length * rate), int(crop.max_length * rate)
    if dice is None or not crop.training:
        waves = [read(sound, rate, max(0, total - longest) // 2, min(total, longest))]
    elif total <= longest:
        waves, noise = [read(sound, rate)], torch.Generator().manual_seed(dice.getrandbits(63))
        waves += [waves[0] + 0.001 * torch.randn(total, generator=noise) for _ in range(crop.num_crops - 1)]
    else:
        counts = [dice.randint(shortest, longest) for _ in range(crop.num_crops)]
        waves = [read(sound, rate, dice.randint(0, total - count), count) for count in counts]
    return [log_mel(wave, m) for wave in waves]
