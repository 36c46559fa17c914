"""Gives an MP3 without a length header one. libsndfile would guess its length, and read no further than the guess."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

MPEG_1 = 3
LAYER_3 = 1
SAMPLE_RATES = {MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by version
MPEG_1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
MPEG_2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
MONO = 3
ID3_HEADER = 10  # bytes
XING_HAS_FRAMES = 1


class Frame(NamedTuple):
    size: int  # bytes
    samples: int
    tag_offset: int  # where a length header would lie, after the side information


def _frame(header: bytes) -> Frame | None:
    """The layer 3 frame that starts with these four bytes, if one does."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version = (header[1] >> 3) & 3
    layer = (header[1] >> 1) & 3
    bit_rate = header[2] >> 4
    sample_rate = (header[2] >> 2) & 3
    padding = (header[2] >> 1) & 1
    if version not in SAMPLE_RATES or layer != LAYER_3 or bit_rate in (0, 15) or sample_rate == 3:
        return None
    is_mono = header[3] >> 6 == MONO
    if version == MPEG_1:
        samples = 1152
        kbits = MPEG_1_KBITS[bit_rate]
        side_information = 17 if is_mono else 32
    else:
        samples = 576
        kbits = MPEG_2_KBITS[bit_rate]
        side_information = 9 if is_mono else 17
    size = samples * kbits * 125 // SAMPLE_RATES[version][sample_rate] + padding
    return Frame(size, samples, tag_offset=4 + side_information)


def _after_id3(data: bytes, offset: int) -> int:
    while data.startswith(b"ID3", offset):
        size = 0
        for byte in data[offset + 6 : offset + ID3_HEADER]:
            size = (size << 7) | byte
        offset += ID3_HEADER + size
    return offset


def _length_frame(header: bytes, count: int) -> bytes:
    """A silent frame like the one of `header`, with a Xing tag that announces `count` frames."""
    no_checksum = header[1] | 1
    roomy = (header[2] & 0x0C) | 0xE0  # the same sample rate, at the highest bit rate
    header = bytes([header[0], no_checksum, roomy, header[3]])
    frame = _frame(header)
    assert frame
    tag = b"Xing" + XING_HAS_FRAMES.to_bytes(4, "big") + count.to_bytes(4, "big")
    return (header.ljust(frame.tag_offset, b"\0") + tag).ljust(frame.size, b"\0")


def with_length(file: BinaryIO, guessed: int) -> bytes | None:
    """The file behind a length header. None if it has one, or if the `guessed` number of samples is right.

    A last frame that is cut short counts, so that such a file decodes to less than it promises.
    """
    data = file.read()
    start = _after_id3(data, 0)
    first = _frame(data[start : start + 4])
    if not first or data.startswith((b"Xing", b"Info"), start + first.tag_offset):
        return None
    count = 0
    offset = start
    while frame := _frame(data[offset : offset + 4]):
        count += 1
        offset = _after_id3(data, offset + frame.size)
    if count * first.samples == guessed:
        return None
    return _length_frame(data[start : start + 4], count) + data[start:]
