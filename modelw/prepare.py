"""Tokenises a folder ahead of training.

It prints what the folder holds as JSON. Give it the trainer's size or config.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import Parser, build, option
from common.io.outputs import check_output, overwrite_option
from common.io.process_map import ordered_map
from modelw.settings import Data, Presets, Settings

if TYPE_CHECKING:
    from modelw.data.encoding import Encoding


@dataclass(frozen=True)
class Listening:
    """Listening."""

    roundtrip_dir: Path | None = option(None, "Write each readable MIDI file here, as the model will see it.")
    overwrite: bool = overwrite_option("a song in --roundtrip_dir")


def write_round_trips(data: Data, encoding: Encoding, into: Path, overwrite: bool) -> int:
    """Encodes and decodes each MIDI file, and returns how many it wrote. Tokenising names the unusable ones."""
    from modelw.data.cache import find_files
    from modelw.data.midi_read import SUFFIXES, read_midi
    from modelw.data.midi_write import is_midi, write_midi
    from modelw.data.song import Unusable

    names = find_files(data.data_dir, SUFFIXES, "--data_dir")
    data_dir = data.data_dir.resolve()
    for name in names:
        target = (into / name).resolve()
        if target.is_relative_to(data_dir) or target == (data_dir / name).resolve():
            raise UserError(f"--roundtrip_dir {into} would write into --data_dir {data.data_dir}. Choose another.")
        check_output(into / name, "--roundtrip_dir", is_midi, overwrite=overwrite, inputs=[data_dir / name])

    def write(name: str) -> bool:
        try:
            song = read_midi(data.data_dir / name, encoding.as_played)
            ids = encoding.encode(song, encoding.labels(song, name))
            write_midi(encoding.decode(ids), into / name)
        except Unusable:
            return False
        return True

    workers = min(data.num_workers, os.cpu_count() or 1)
    results = ordered_map(write, names, workers, chunk=4)
    written = list(log.progress(results, f"Writing {into}", len(names)))
    return written.count(True)


def main(argv: Sequence[str] | None = None) -> None:
    flags = Parser("modelw.prepare", __doc__, Presets, Data, Listening).read(argv)
    settings = Settings(flags)
    listening = build(Listening, flags)
    from modelw.data.cache import SongCache, Tokenising, cached
    from modelw.data.tokenizer import ENCODINGS, with_reading

    for warning in settings.warnings:
        log.note(warning)
    data = settings.data
    encoding = with_reading(ENCODINGS[data.encoding](), data.midi_reading)
    report: dict[str, Any] = {"encoding": encoding.name, "vocabulary": len(encoding)}
    if listening.roundtrip_dir:
        report["round_trips"] = write_round_trips(data, encoding, listening.roundtrip_dir, listening.overwrite)
    for kind, folder in data.folders.items():
        began = time.perf_counter()
        tokenising = Tokenising(kind, encoding, data.max_seq_len, data.min_seq_len, data.text_encoding)
        songs = SongCache(cached(folder, tokenising, data.cache_dir, data.num_workers))
        songs.tell_warnings(log.note)
        songs.require_enough_usable(folder, data.max_bad_share, may_be_short=True)
        index = songs.index
        report[kind] = {
            **{key: index[key] for key in ("files", "skipped", "notes", "windows", "tokens")},
            "tokens_per_note": round(index["tokens"] / index["notes"], 3) if index["notes"] else None,
            "files_per_s": round(index["files"] / (time.perf_counter() - began), 1),
            "cache": str(songs.cache),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    run_command(main)
