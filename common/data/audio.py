"""Reads, checks, resamples and writes audio files. Only the samples that are asked for are read and resampled."""

from __future__ import annotations

import functools
import hashlib
import io
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from common.cli.errors import UserError
from common.data import mp3
from common.io import files
from common.io.outputs import starts_with

# The windowed-sinc resampling filter.
ZERO_CROSSINGS = 6
ROLL_OFF = 0.99
MAX_FILTER = 2**24  # values; sample rates with no large common divisor would need more

# In libsndfile's log: the bytes of sound that a WAV, RF64, W64 or AIFF header states, and those that the file has.
STATED_SIZE = re.compile(r"^ *(?:data|Riff size|riff|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
UNKNOWN_SIZE = 0x7F000000  # and larger: what programs state when they write to a pipe
OGG_WITHOUT_END = "lacks an end-of-stream bit"
WRITTEN_SUFFIXES = (".wav", ".flac")
is_sound = starts_with(b"RIFF", b"fLaC")  # as `write` saves it


def _readable_copy(sound: soundfile.SoundFile, name: str | Path, data: bytes | None) -> bytes | None:
    """A file to read in place of this one, if libsndfile cannot tell its length or cannot seek in it, as in GSM."""
    if sound.format == "MP3":
        with open(name, "rb") if data is None else io.BytesIO(data) as file:
            return mp3.with_length(file, guessed=sound.frames)
    if sound.seekable() or _is_cut(sound):
        return None
    copy = io.BytesIO()
    soundfile.write(copy, sound.read(sound.frames, "float32"), sound.samplerate, "FLOAT", format="WAV")
    return copy.getvalue()


@contextmanager
def opened(name: str | Path, data: bytes | None = None) -> Iterator[soundfile.SoundFile]:
    """Opens the file `name`, or the bytes `data` of one. An error in opening or reading it becomes a UserError."""
    source = os.fsencode(name) if data is None else io.BytesIO(data)
    try:
        with soundfile.SoundFile(source) as sound:
            copy = _readable_copy(sound, name, data)
            if copy is None:
                yield sound
                return
        with soundfile.SoundFile(io.BytesIO(copy)) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        if data is None and not os.path.exists(name):
            cause = "no such file"
        raise UserError(f"{name}: cannot be read as audio: {cause}.") from None


class Scan(NamedTuple):
    """The result of decoding a whole file."""

    is_whole: bool  # it is as long as its header says, and all of it decodes to finite numbers
    digest: int  # of its samples at 16 bits, so that a copy in another lossless format has the same
    peak: float


def scan(sound: soundfile.SoundFile) -> Scan:
    hasher = hashlib.blake2b(str(sound.samplerate).encode(), digest_size=8)
    count = 0
    peak = 0.0
    is_cut = _is_cut(sound)
    while not is_cut and sound.tell() < sound.frames:  # in a damaged MP3, the position may pass the end
        block = sound.read(2**18, "float32")
        if len(block) == 0 or not np.isfinite(block).all():
            break
        count += len(block)
        peak = max(peak, float(np.abs(block).max()))
        hasher.update(np.rint(block.astype(np.float64) * 2**15).clip(-(2**31), 2**31 - 1).astype("<i4").tobytes())
    return Scan(
        0 < count == sound.frames == sound.tell() and not _is_cut(sound), int.from_bytes(hasher.digest(), "big"), peak
    )


def _is_cut(sound: soundfile.SoundFile) -> bool:
    """libsndfile takes a cut WAV or Ogg file for a shorter one, and says so only in its log."""
    sizes = STATED_SIZE.findall(sound.extra_info)
    return OGG_WITHOUT_END in sound.extra_info or any(int(has) < int(stated) < UNKNOWN_SIZE for stated, has in sizes)


def is_whole(sound: soundfile.SoundFile) -> bool:
    return scan(sound).is_whole


def can_resample(old: int, new: int) -> bool:
    """Checks that the filter between these two sample rates is small enough."""
    return old * new // math.gcd(old, new) ** 2 <= MAX_FILTER


@functools.lru_cache(16)
def _sinc_filters(old: int, new: int) -> tuple[Tensor, int]:
    """A Hann-windowed sinc for each of the `new` outputs of `old` inputs, and its reach to either side."""
    cutoff = min(old, new) * ROLL_OFF
    reach = math.ceil(ZERO_CROSSINGS * old / cutoff)
    input_times = np.arange(-reach, reach + old) / old
    output_times = np.arange(new)[:, None] / new
    t = np.clip((input_times - output_times) * cutoff, -ZERO_CROSSINGS, ZERO_CROSSINGS)  # [new, old + 2 * reach]
    window = np.cos(t * np.pi / ZERO_CROSSINGS / 2) ** 2
    filters = np.sinc(t) * window * cutoff / old
    return torch.from_numpy(filters).float(), reach


def length_at(sound: soundfile.SoundFile, rate: int) -> int:
    """The number of samples after resampling to `rate`."""
    return math.ceil(sound.frames * rate / sound.samplerate)


def cancels(channels: Tensor) -> bool:
    """Checks if the mean of these channels [samples, channels] has under half the power that unrelated ones give."""
    unrelated = channels.square().mean() / channels.shape[1]
    return bool(channels.mean(1).square().mean() < unrelated / 2)


def _mono(sound: soundfile.SoundFile, start: int, end: int) -> Tensor:
    """The samples from `start` to `end`, with zeros outside the file.

    They are the channels' mean or, where that would cancel, as from a miswired cable, the loudest channel.
    """
    first = max(start, 0)
    sound.seek(first)
    channels = torch.from_numpy(sound.read(end - first, "float32", always_2d=True))
    wave = channels.mean(1)
    if sound.channels > 1 and cancels(channels):
        wave = channels[:, channels.square().sum(0).argmax()]
    return F.pad(wave, (first - start, end - first - len(wave)))


def read(sound: soundfile.SoundFile, rate: int, start: int = 0, count: int | None = None) -> Tensor:
    """`count` samples from `start` of what resampling the whole file to `rate` would give."""
    if count is None:
        count = length_at(sound, rate) - start
    if sound.samplerate == rate:
        return _mono(sound, start, start + count)
    if not can_resample(sound.samplerate, rate):
        raise UserError(f"{sound.name!r}: {sound.samplerate} Hz is too unusual a rate. Convert it to {rate} Hz.")

    # Polyphase resampling: each block of `old` input samples gives `new` output samples.
    divisor = math.gcd(sound.samplerate, rate)
    old = sound.samplerate // divisor
    new = rate // divisor
    filters, reach = _sinc_filters(old, new)
    first_block, skipped = divmod(start, new)
    end_block = math.ceil((start + count) / new)
    wave = _mono(sound, first_block * old - reach, end_block * old + reach)
    windows = wave.unfold(dimension=0, size=filters.shape[1], step=old)
    resampled = (windows @ filters.T).flatten()
    return resampled[skipped:][:count]


def write(path: Path, waves: Iterable[Tensor], rate: int) -> None:
    """Mono waves, one after another, as a 16-bit file of the format that the suffix names."""
    file_format = path.suffix[1:].upper()
    with files.atomic(path) as temporary, open(temporary, "wb") as file:
        sound = soundfile.SoundFile(file, "w", rate, channels=1, subtype="PCM_16", format=file_format)
        with sound:
            for wave in waves:
                sound.write(wave.clamp(-1, 1).numpy())
