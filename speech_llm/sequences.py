"""The unistream and bistream layouts, packed into a batch on the host so that the model never waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.feed import Batch
from quintet_kernels import Rows
from speech_llm.recipe import Lm

SOS, TASK, IGNORED = 0, 1, -1


class Example(NamedTuple):
    text: Sequence[int]
    speech: Sequence[int]
    mels: Sequence[Tensor] = ()  # [bands, frames] for each crop; all examples of a batch have as many
    bistream: bool = False  # a wish, met only if there is enough speech for the text


def arrange(example: Example, lm: Lm, text_at: int, speech_at: int) -> tuple[list[int], list[int]]:
    """The inputs after SOS and SPK, as places in the batch's table of vectors, and their targets."""
    (n, m), eos, speech = lm.mix_ratio, lm.speech_token_size, list(example.speech)
    words, sounds = range(text_at, text_at + len(example.text)), range(speech_at, speech_at + len(speech))
    blocks = len(words) // n if example.bistream and len(speech) * n > len(words) * m else 0
    inputs, targets = [], []
    for block in range(blocks):
        inputs += [*words[block * n : (block + 1) * n], *sounds[block * m : (block + 1) * m]]
        targets += [IGNORED] * (n - 1) + speech[block * m : (block + 1) * m] + [eos + 2]  # FILL
    inputs += [*words[blocks * n :], TASK, *sounds[blocks * m :]]
    targets += [IGNORED] * len(words[blocks * n :]) + speech[blocks * m :] + [eos]
    return inputs, targets


def collate(examples: Sequence[Example], lm: Lm) -> Batch:
    """The table that `order` indexes is SOS, TASK, each row's SPK if any, all text, then all speech."""
    text, speech = [x for one in examples for x in one.text], [x for one in examples for x in one.speech]
    text_at = 2 + len(examples) * lm.use_speaker_encoder
    speech_at = text_at + len(text)
    order, targets, lengths = [], [], []
    for row, example in enumerate(examples):
        start = [SOS, 2 + row] if lm.use_speaker_encoder else [SOS]
        inputs, wanted = arrange(example, lm, text_at, speech_at)
        order += start + inputs
        targets += [IGNORED] * len(start) + wanted
        lengths.append(len(start) + len(inputs))
        text_at, speech_at = text_at + len(example.text), speech_at + len(example.speech)
    at = [place for place, target in enumerate(targets) if target != IGNORED]
    lists = {"text": text, "speech": speech, "order": order, "at": at, "targets": [targets[place] for place in at]}
    tensors = {name: torch.tensor(values, dtype=torch.long) for name, values in lists.items()}
    if lm.use_speaker_encoder:
        tensors["mels"], tensors["frames"] = pad_mels([example.mels for example in examples])
    weight = len(at) if lm.length_normalized_loss else len(examples)
    return Batch({**tensors, "rows": Rows.of(lengths)}, weight, len(order))


def pad_mels(rows: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Each row's crops as [rows, crops, frames, bands], and their lengths [rows, crops]."""
    padded = pad_sequence([mel.T for crops in rows for mel in crops], batch_first=True)
    return padded.unflatten(0, (len(rows), -1)), torch.tensor([[mel.shape[1] for mel in crops] for crops in rows])
