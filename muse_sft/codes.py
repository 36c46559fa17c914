"""Writes each song's audio codes for the codec's decoder, or with Mimi its sound.

A song becomes a [1, 1, T] tensor in a .pt file, or a wav. A JSON line on stdout gives its file, its seconds and its
malformed sections.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from common.cli import log
from common.cli.errors import Halt, UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import device_option, text_encoding_option
from common.io.outputs import overwrite_option
from common.models.codec import CodecSpec
from common.models.model_folder import open_model
from muse_sft.data.codec_record import CodecRecord, record_of_file, record_of_model
from muse_sft.data.music import codes_in, section_faults
from muse_sft.infer.prompts import Song, is_slot, read_songs


@dataclass(frozen=True)
class CodesFlags:
    """Flags."""

    input_path: Path = option(REQUIRED, "The output of muse_sft.generate, or songs in the training form.")
    output_dir: Path = option(REQUIRED, "Gets NAME_000000.pt and so on, numbered by the song's place in the input.")
    format: str = option("pt", "pt for the codes; the others are sound, from Mimi.", choices=("pt", "wav", "flac"))
    model: str | None = option(None, "The model that sang, for its codec. Default: the rows' codec, or else MuCodec.")
    codec_model: str | None = option(None, "Mimi's hub id or folder, in place of the recorded one.", value="MODEL")
    codebook_size: int | None = option(
        None, "A song with a code from this one on gets no file. Default: the codec's size.", least=1
    )
    strict: bool = option(False, "A song with a malformed section gets no file.")
    overwrite: bool = overwrite_option("a song's file")
    device: str | None = device_option()
    text_encoding: str = text_encoding_option()


def song_codes(song: Song, codebook_size: int, spec: CodecSpec) -> tuple[list[int], list[str]]:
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
        elif not spec.is_whole_frames(section_codes):
            faults.append(f"its codes are not whole frames of {spec.books} codebooks")
        if faults:
            remarks.append(f"section {section} is malformed: {'; '.join(faults)}")
        codes += section_codes
    if not codes:
        remarks.append("the song has no codes")
    return codes, remarks


def _codec_of(flags: CodesFlags) -> CodecRecord:
    of_rows = record_of_file(flags.input_path, flags.text_encoding)
    of_model = record_of_model(open_model(flags.model)) if flags.model else None
    if of_rows and of_model:
        of_rows.require_same_codec(of_model, flags.input_path, flags.model)
    record = of_model or of_rows or CodecRecord()
    return replace(record, model=flags.codec_model or record.model)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(CodesFlags, "muse_sft.codes", __doc__, argv)
    # A bad line stops the command before any file is written.
    total = sum(1 for _ in read_songs(flags.input_path, flags.text_encoding))
    if not total:
        raise UserError(f"{flags.input_path} holds no song.")
    record = _codec_of(flags)
    spec = record.spec
    codebook_size = flags.codebook_size or record.codebook_size
    from muse_sft.infer.song_files import SongWriter

    paths = [flags.output_dir / f"{flags.input_path.stem}_{index:06}.{flags.format}" for index in range(total)]
    writer = SongWriter(spec, paths, "--output_dir", flags.overwrite, [flags.input_path], flags.device)

    written = 0
    for index, (line, song) in enumerate(read_songs(flags.input_path, flags.text_encoding)):
        codes, remarks = song_codes(song, codebook_size, spec)
        decodable = codes and max(codes) < codebook_size and spec.is_whole_frames(codes)
        refused = flags.strict and remarks
        path = None
        if decodable and not refused:
            path = paths[index]
            writer.write(path, codes)
            written += 1
        else:
            paths[index].unlink(missing_ok=True)  # under --overwrite, an older file must not pass for this song
        for remark in remarks:
            log.note(f"{flags.input_path}:{line}: {remark}.")
        summary = {
            "line": line,
            "file": str(path) if path else None,
            "codes": len(codes),
            "seconds": len(codes) / spec.tokens_per_second,
            "faults": remarks,
        }
        print(json.dumps(summary, ensure_ascii=False))
    if written < total:
        raise Halt(f"{total - written} of {total} songs got no file.")


if __name__ == "__main__":
    run_command(main)
