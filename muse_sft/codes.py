"""Writes each song's audio codes for the codec's decoder.

A song becomes a [1, 1, T] tensor in a .pt file. A JSON line on stdout gives its file and its malformed sections.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.errors import Halt, UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import text_encoding_option
from common.io import files
from common.io.outputs import check_output, overwrite_option
from muse_sft.data.music import CODEBOOK_SIZE, CODES_PER_SECOND, codes_in, section_faults
from muse_sft.infer.prompts import Song, is_slot, read_songs


@dataclass(frozen=True)
class CodesFlags:
    """Flags."""

    input_path: Path = option(REQUIRED, "The output of muse_sft.generate, or songs in the training form.")
    output_dir: Path = option(REQUIRED, "Gets NAME_000000.pt and so on, numbered by the song's place in the input.")
    codebook_size: int = option(CODEBOOK_SIZE, "A song with a code from this one on gets no file.", least=1)
    strict: bool = option(False, "A song with a malformed section gets no file.")
    overwrite: bool = overwrite_option("a song's file")
    text_encoding: str = text_encoding_option()


def song_codes(song: Song, codebook_size: int) -> tuple[list[int], list[str]]:
    """All codes in order, and what is wrong with the sections."""
    codes = []
    remarks = []
    for section, message in enumerate(filter(is_slot, song["messages"]), 1):
        reply = str(message.get("content") or "")
        section_codes = codes_in(reply)
        faults = section_faults(reply)
        highest = max(section_codes, default=0)
        if highest >= codebook_size:
            faults.append(f"the code {highest} is outside the codebook of {codebook_size}")
        if faults:
            remarks.append(f"section {section} is malformed: {'; '.join(faults)}")
        codes += section_codes
    if not codes:
        remarks.append("the song has no codes")
    return codes, remarks


def _holds_codes(path: Path) -> bool:
    from common.io.tensors import load_pt

    try:
        return tuple(getattr(load_pt(path), "shape", ()))[:-1] == (1, 1)
    except UserError:
        return False


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(CodesFlags, "muse_sft.codes", __doc__, argv)
    total = sum(
        1 for _ in read_songs(flags.input_path, flags.text_encoding)
    )  # a bad line stops it before any file is written
    if not total:
        raise UserError(f"{flags.input_path} holds no song.")
    paths = [flags.output_dir / f"{flags.input_path.stem}_{index:06}.pt" for index in range(total)]
    for target in paths:
        check_output(target, "--output_dir", _holds_codes, overwrite=flags.overwrite, inputs=[flags.input_path])

    import torch

    written = 0
    for index, (line, song) in enumerate(read_songs(flags.input_path, flags.text_encoding)):
        codes, remarks = song_codes(song, flags.codebook_size)
        decodable = codes and max(codes) < flags.codebook_size
        refused = flags.strict and remarks
        path = None
        if decodable and not refused:
            path = paths[index]
            with files.atomic(path) as temporary:
                torch.save(torch.tensor(codes).view(1, 1, -1), temporary)
            written += 1
        else:
            paths[index].unlink(missing_ok=True)  # under --overwrite, an older file must not pass for this song
        for remark in remarks:
            log.note(f"{flags.input_path}:{line}: {remark}.")
        summary = {
            "line": line,
            "file": str(path) if path else None,
            "codes": len(codes),
            "seconds": len(codes) / CODES_PER_SECOND,
            "faults": remarks,
        }
        print(json.dumps(summary, ensure_ascii=False))
    if written < total:
        raise Halt(f"{total - written} of {total} songs got no file.")


if __name__ == "__main__":
    run_command(main)
