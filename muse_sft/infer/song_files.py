"""Saves a song: as sound, or as the [1, 1, T] tensor of codes that MuCodec's decoder takes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from common.cli.errors import UserError
from common.cluster.hardware import inference_device
from common.data import audio
from common.data.token_files import Origin, save_tokens
from common.io.outputs import check_output
from common.io.tensors import load_pt
from common.models.codec import CodecSpec, open_codec


def _holds_codes(path: Path) -> bool:
    try:
        return tuple(getattr(load_pt(path), "shape", ()))[:-1] == (1, 1)
    except UserError:
        return False


class SongWriter:
    """Checks the `paths`, which have one suffix, and loads the codec if they are sound. So make it before the work."""

    def __init__(
        self,
        spec: CodecSpec,
        paths: Sequence[Path],
        flag: str,
        overwrite: bool,
        inputs: Sequence[Path],
        device: str | None,
    ) -> None:
        is_sound = paths[0].suffix.lower() in audio.WRITTEN_SUFFIXES
        if not is_sound and paths[0].suffix.lower() != ".pt":
            raise UserError(f"{flag} {paths[0]} must end in .wav or .flac for sound, or in .pt for the codes.")
        for path in paths:
            check_output(path, flag, audio.is_sound if is_sound else _holds_codes, overwrite=overwrite, inputs=inputs)
        self.spec = spec
        self.codec = open_codec(spec, inference_device(device), str(paths[0])) if is_sound else None

    def write(self, path: Path, codes: Sequence[int]) -> None:
        if self.codec:
            audio.write(path, [self.codec.decode(codes)], self.codec.sample_rate)
        else:
            save_tokens(path, torch.tensor(codes).view(1, 1, -1), Origin("", self.spec.checksum, self.spec.label))
