"""Turns recordings, with their lyrics and style, into Muse's rows.

Beside each recording X.wav lies X.lrc or X.json, with the times of its sections. It writes train.jsonl and val.jsonl,
and prints the numbers of songs and hours as JSON. The same command goes on after a stop.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.cli.options import device_option, text_encoding_option
from common.data.dropped import max_bad_share_option, require_enough_kept
from common.io import files
from common.io.folder_walk import find_files
from common.io.outputs import check_output, overwrite_option, starts_with
from common.models.codec import AUDIO_SUFFIXES, CodecSpec, absolute_model
from muse_sft.data.codec_record import KEY, CodecRecord
from muse_sft.data.lyrics import Section, read_timed
from muse_sft.data.music import CODEBOOK_SIZE, section_reply, section_requests

LYRICS_SUFFIXES = (".json", ".lrc", ".JSON", ".LRC")  # the first that exists counts
MIMI_BOOKS = 8  # which make Muse's 16,384 tokens
is_rows = starts_with(f'{{"{KEY}": '.encode())


@dataclass(frozen=True)
class PrepareFlags:
    """Flags."""

    data: tuple[Path, ...] = option(REQUIRED, "Recordings, or folders of them.")
    output_dir: Path = option(REQUIRED, "Gets train.jsonl and val.jsonl.")
    overwrite: bool = overwrite_option("a file of rows")
    style: str | None = option(None, "Tags, parted by commas, for a song whose own file names none.", value="TEXT")
    codec: str = option("mimi", "mucodec reads the X.pt that Muse's encoder has made.", choices=("mimi", "mucodec"))
    codebooks: int | None = option(None, "Mimi's books, each 12.5 codes a second. Default: 8.", least=1, most=32)
    codec_model: str | None = option(None, "Mimi's hub id or folder. Default: kyutai/mimi.", value="MODEL")
    token_dir: Path | None = option(
        None, "Where the token files are. Default: OUTPUT_DIR/tokens, and for mucodec the recordings'.", value="DIR"
    )
    phonemes: bool | None = option(None, "Add the phonemes of English and Chinese lyrics. Default: for mucodec.")
    val_share: float = option(0.02, "The share of the songs to validate on.", least=0, most=0.5)
    seed: int = option(42, "Seeds that choice.", least=0)
    batch_size: int = option(16, "Recordings that the codec takes at once, if they are short.", least=1)
    device: str | None = device_option()
    max_bad_share: float | None = max_bad_share_option()
    text_encoding: str = text_encoding_option()

    def __post_init__(self) -> None:
        if self.codec != "mimi" and (self.codebooks or self.codec_model):
            raise UserError("--codebooks and --codec_model are settings of Mimi. Leave them out.")

    @property
    def record(self) -> CodecRecord:
        if self.codec == "mucodec":
            return CodecRecord(phonemes=self.phonemes is not False)
        model = absolute_model(self.codec_model)
        return CodecRecord("mimi", self.codebooks or MIMI_BOOKS, model, phonemes=bool(self.phonemes))


class Song(NamedTuple):
    wav: str
    token_path: str
    sections: list[Section]
    requests: list[str]  # the user's message for each section


class Digests(NamedTuple):
    """Hashes of a song's content, by which it is held out."""

    lyrics: int  # of its words, so that all takes of a song stay together; for one without words, of its codes
    codes: int


def find_recordings(sources: Sequence[Path]) -> list[str]:
    paths: list[str] = []
    for source in sources:
        if source.is_dir():
            paths += find_files(source, lambda name: name.lower().endswith(AUDIO_SUFFIXES))
        elif source.is_file() and source.suffix.lower() in AUDIO_SUFFIXES:
            paths.append(str(source))
        else:
            raise UserError(f"--data {source} is neither a folder nor a recording ({', '.join(AUDIO_SUFFIXES)}).")
    if not paths:
        raise UserError(f"--data holds no recording ({', '.join(AUDIO_SUFFIXES)}).")
    return list(dict.fromkeys(map(os.path.abspath, paths)))


def _token_path(wav: str, flags: PrepareFlags) -> str:
    from common.data.token_files import path_under

    if flags.codec == "mucodec":
        return str((flags.token_dir or Path(wav).parent) / f"{Path(wav).stem}.pt")
    return path_under(flags.token_dir or flags.output_dir / "tokens", wav, flags.record.spec)


def read_song(wav: str, flags: PrepareFlags) -> Song:
    path = next(filter(Path.exists, map(Path(wav).with_suffix, LYRICS_SUFFIXES)), None)
    if not path:
        raise UserError(f"{wav} has no .lrc or .json file beside it.")
    style, sections = read_timed(path, flags.text_encoding)
    style = style or flags.style or ""
    if not style:
        raise UserError(f"{path} names no style. Add one there, or pass --style.")
    return Song(wav, _token_path(wav, flags), sections, section_requests(style, sections, flags.record.phonemes, path))


def encode(songs: Sequence[Song], flags: PrepareFlags) -> CodecRecord:
    """Writes Mimi's missing and outdated token files. Returns the record with the checksum of Mimi's weights."""
    from common.cluster.hardware import inference_device
    from common.data.token_files import TokenFile, write_token_files
    from common.models.codec import open_codec

    spec = flags.record.spec
    codec = open_codec(spec, inference_device(flags.device), "--codec")
    token_files = [TokenFile(song.wav, song.token_path) for song in songs]
    log.note(f"Made {write_token_files(token_files, spec, lambda: codec, flags.batch_size):,} token files.")
    return replace(flags.record, checksum=codec.checksum)


def read_codes(song: Song, spec: CodecSpec) -> list[int]:
    """All codes of a song. Raises unless they are this codec's, of the recording as it is now."""
    from common.data import audio
    from common.data.token_files import origin_of, recording_checksum, token_list
    from common.io.tensors import load_pt

    path = Path(song.token_path)
    if not path.exists():
        raise UserError(f"{song.wav} has no token file {path}.")
    saved = load_pt(path)
    codes = token_list(saved[0] if getattr(saved, "shape", ())[:-1] == (1, 1) else saved, path)
    origin = origin_of(path)
    if origin:
        is_other = origin.recording != recording_checksum(song.wav) or not origin.is_of(spec)
    else:
        with audio.opened(song.wav) as sound:
            is_other = spec.has_other_length(len(codes), sound.frames / sound.samplerate)
    if is_other or not spec.is_whole_frames(codes) or (not spec.is_mimi and max(codes, default=0) >= CODEBOOK_SIZE):
        raise UserError(f"{path} does not hold the {spec.label} codes of {song.wav} as it is now.")
    return codes


def section_codes(song: Song, codes: Sequence[int], spec: CodecSpec) -> Iterator[Sequence[int]]:
    """Each section's codes: the frames from floor(rate x start) up to floor(rate x end)."""

    def index(seconds: float) -> int:
        return spec.books * math.floor(round(seconds * spec.frames_per_second, 6))

    length = len(codes) / spec.tokens_per_second
    next_starts = [section.start for section in song.sections[1:]] + [length]
    for section, next_start in zip(song.sections, next_starts):
        if section.start > length:
            raise UserError(f"{song.wav} lasts {length:g} s, but its [{section.name}] starts at {section.start:g} s.")
        end = next_start if section.end is None else min(section.end, length)
        yield codes[index(section.start) : index(end)]


def song_row(song: Song, record: CodecRecord) -> dict[str, Any]:
    messages = []
    for request, codes in zip(song.requests, section_codes(song, read_codes(song, record.spec), record.spec)):
        messages.append({"role": "user", "content": request})
        messages.append({"role": "assistant", "content": section_reply(codes)})
    return {KEY: record.as_json(), "recording": Path(song.wav).name, "messages": messages}


def _digests(song: Song, codes: Sequence[int], seed: int) -> Digests:
    from common.data.held_out import digest

    text = "".join(line for section in song.sections for line in section.lines)
    letters = "".join(filter(str.isalnum, text.casefold()))
    of_codes = digest(f"{seed} {codes}".encode())
    return Digests(digest(f"{seed} {letters}".encode()) if letters else of_codes, of_codes)


def split(songs: Sequence[Song], digests: Sequence[Digests], share: float) -> tuple[list[Song], list[Song]]:
    """The songs to train on, and to validate on. A held-out recording does not train under other lyrics either."""
    from common.data.held_out import not_held_out, split_by_hash

    is_held_out = split_by_hash([one.lyrics for one in digests], share)
    train = [number for number in range(len(songs)) if not is_held_out[number]]
    val = [number for number in range(len(songs)) if is_held_out[number]]
    kept = not_held_out([digests[one].codes for one in train], [digests[one].codes for one in val], "songs", log.note)
    return [songs[number] for number, keep in zip(train, kept) if keep], [songs[number] for number in val]


def write_rows(path: Path, songs: Sequence[Song], record: CodecRecord) -> None:
    with files.atomic(path) as temporary, open(temporary, "w", encoding="utf-8") as file:
        for song in songs:
            file.write(json.dumps(song_row(song, record), ensure_ascii=False) + "\n")


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(PrepareFlags, "muse_sft.prepare", __doc__, argv)
    train_path = flags.output_dir / "train.jsonl"
    val_path = flags.output_dir / "val.jsonl"
    for path in (train_path, val_path):
        check_output(path, "--output_dir", is_rows, overwrite=flags.overwrite, inputs=flags.data)
    recordings = find_recordings(flags.data)
    problems: list[str] = []

    def skip(error: UserError) -> None:
        problems.append(str(error))
        log.note(f"Skipped: {error}")

    def require_enough(songs: Sequence[Song]) -> None:
        if problems:
            require_enough_kept(len(problems), len(recordings), "recordings", problems[0], flags.max_bad_share)
        if not songs:
            raise UserError(f"no song is left. {problems[0]}")

    # Read all lyrics first, so that a mistake shows before the slow part.
    songs = []
    for wav in recordings:
        try:
            songs.append(read_song(wav, flags))
        except UserError as error:
            skip(error)
    require_enough(songs)

    # Encode, and check each song's codes against its sections.
    record = encode(songs, flags) if flags.codec == "mimi" else flags.record
    usable = []
    digests = []
    total_codes = 0
    for song in log.progress(songs, "Checking", len(songs)):
        try:
            codes = read_codes(song, record.spec)
            total_codes += sum(len(section) for section in section_codes(song, codes, record.spec))
        except UserError as error:
            skip(error)
            continue
        usable.append(song)
        digests.append(_digests(song, codes, flags.seed))
    require_enough(usable)

    train, val = split(usable, digests, flags.val_share)
    write_rows(train_path, train, record)
    write_rows(val_path, val, record)
    if not val:
        log.note(f"No song is held out, so {val_path} is empty. Train without --val_dataset.")
    hours = total_codes / record.spec.tokens_per_second / 3600
    counts = {"found": len(recordings), "skipped": len(problems), "train": len(train), "val": len(val)}
    print(json.dumps({**counts, "hours": hours, KEY: record.as_json()}))


if __name__ == "__main__":
    run_command(main)
