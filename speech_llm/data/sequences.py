"""The unistream and bistream layouts, packed into a batch on the host so that the model never waits for the device."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.data.sampler import Batch
from quintet_kernels import Rows
from speech_llm.compat.config import Lm

# SOS and TASK are the first two rows of a batch's table of input vectors.
SOS = 0
TASK = 1
IGNORED = -1  # the target of a position without loss


class Example(NamedTuple):
    text: Sequence[int]
    speech: Sequence[int]
    mels: Sequence[Tensor] = ()  # [bands, frames] for each crop; all examples of a batch have as many
    bistream: bool = False  # interleave text and speech, if there is enough speech for the text
    dropped: Collection[int] = ()  # the speech tokens at these indices are MASK as inputs, and stay as targets


def arrange(example: Example, lm: Lm, text_at: int, speech_at: int) -> tuple[list[int], list[int]]:
    """One sequence's inputs after SOS and SPK, as indices into the batch's table of vectors, and their targets.

    Its text starts at `text_at` in that table, and its speech at `speech_at`. With a `mix_ratio` of (n, m):

        unistream:  text TASK speech
        bistream:   (n text, m speech)*, then the rest as in unistream
    """
    text_per_block, speech_per_block = lm.mix_ratio
    eos = lm.speech_token_size
    fill = eos + 2  # asks for the next block of text
    speech = list(example.speech)
    text_indices = range(text_at, text_at + len(example.text))
    speech_indices = range(speech_at, speech_at + len(speech))
    enough_speech = len(speech) * text_per_block > len(example.text) * speech_per_block
    blocks = len(example.text) // text_per_block if example.bistream and enough_speech else 0

    # A block's last text token predicts its first speech token, and its last speech token predicts FILL.
    inputs: list[int] = []
    targets: list[int] = []
    for block in range(blocks):
        text_span = slice(block * text_per_block, (block + 1) * text_per_block)
        speech_span = slice(block * speech_per_block, (block + 1) * speech_per_block)
        inputs += [*text_indices[text_span], *speech_indices[speech_span]]
        targets += [IGNORED] * (text_per_block - 1) + speech[speech_span] + [fill]

    # In the rest, TASK predicts the first speech token, and the last one predicts EOS.
    text_rest = slice(blocks * text_per_block, None)
    speech_rest = slice(blocks * speech_per_block, None)
    inputs += [*text_indices[text_rest], TASK, *speech_indices[speech_rest]]
    targets += [IGNORED] * len(text_indices[text_rest]) + speech[speech_rest] + [eos]
    return inputs, targets


def collate(examples: Sequence[Example], lm: Lm) -> Batch:
    """Packs the examples without padding. The model embeds `text` and `speech`, and gathers its inputs by `order`.

    The table that `order` indexes is SOS, TASK, each sequence's speaker vector (SPK) if any, all text, then all speech.
    """
    text = [token for example in examples for token in example.text]
    speech = []
    for example in examples:
        speech += [lm.mask_token if index in example.dropped else token for index, token in enumerate(example.speech)]
    speakers_at = TASK + 1
    speakers = len(examples) if lm.use_speaker_encoder else 0
    text_at = speakers_at + speakers
    speech_at = text_at + len(text)

    order = []
    targets = []
    lengths = []
    for row, example in enumerate(examples):
        prefix = [SOS, speakers_at + row] if lm.use_speaker_encoder else [SOS]
        row_inputs, row_targets = arrange(example, lm, text_at, speech_at)
        order += prefix + row_inputs
        targets += [IGNORED] * len(prefix) + row_targets
        lengths.append(len(prefix) + len(row_inputs))
        text_at += len(example.text)
        speech_at += len(example.speech)

    labelled = [index for index, target in enumerate(targets) if target != IGNORED]
    inputs: dict[str, Tensor | Rows] = {
        "text": torch.tensor(text, dtype=torch.long),
        "speech": torch.tensor(speech, dtype=torch.long),
        "order": torch.tensor(order, dtype=torch.long),
        "labelled": torch.tensor(labelled, dtype=torch.long),
        "targets": torch.tensor([targets[index] for index in labelled], dtype=torch.long),
    }
    if lm.use_speaker_encoder:
        inputs["mels"], inputs["frames"] = pad_mels([example.mels for example in examples])
    inputs["sequences"] = Rows.of(lengths)
    denominator = len(labelled) if lm.length_normalized_loss else len(examples)
    return Batch(inputs, denominator=denominator, items=len(order))


def pad_mels(rows: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Each row's crops as [rows, crops, frames, bands], and their lengths [rows, crops]."""
    padded = pad_sequence([mel.T for crops in rows for mel in crops], batch_first=True)
    frames = torch.tensor([[mel.shape[1] for mel in crops] for crops in rows])
    return padded.unflatten(0, (len(rows), -1)), frames
