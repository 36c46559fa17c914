"""Measures a model as a musician's tool, and prints as JSON what its masks, its controls and its rewriting do.

onsets     new songs in three metres, beside the folder's own bars of that metre
controls   new notes that break a range, a polyphony, a density, a scale or a chord, as read from the MIDI files
rewriting  two bars in the middle of each song: the other events that are lost or moved
infilling  on the held-out songs, the loss of the true bars of a gap, with the following bars and without
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from common.cli import log
from common.data import held_out
from modelw.compat.checkpoint import Checkpoint
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.labels import Labels, family, name_of
from modelw.data.midi_read import read_midi
from modelw.data.song import DRUMS, Note, Song
from modelw.infer.controls import Controls, most_sounding
from modelw.infer.decoding import Composer, Request
from modelw.infer.distributions import Distributions
from modelw.infer.form import read_metre
from modelw.infer.prompts import NO_CONTROLS, Decoding, Prompt
from modelw.infer.saving import write_song
from modelw.infer.writer import following_ids, model_input
from scripts.demos.modelw_measure import events

SEEDS = range(10, 26)
BAND = "guitar,bass,drums"
CONTROLS = Controls(
    range="guitar=E3-E5,bass=E1-E2",
    max_polyphony="guitar=3,bass=1,drums=2",
    density="4-12,bass=4",
    chords="Am F C G",
)
# The same ranges, polyphonies and densities, spelled out, so that the check does not rest on the flags' parser.
EXPECTED = {
    "guitar": (range(52, 77), 3, range(4, 13)),
    "bass": (range(28, 41), 1, range(4, 5)),
    "drums": (range(35, 82), 2, range(4, 13)),
}
CHORDS = ({9, 0, 4}, {5, 9, 0}, {0, 4, 7}, {7, 11, 2})
F_SHARP_MAJOR = {6, 8, 10, 11, 1, 3, 5}


def write(composer: Composer, prompt: Prompt, controls: Controls, seeds: Sequence[int], into: Path) -> list[Path]:
    """A file for each seed, as `modelw.api` writes it."""
    opening, labels = prompt.opening(composer.encoding) or (None, Labels(120, "piano"))
    form = prompt.form(composer.encoding, opening, controls)
    requests = [Request(prompt.over(composer.trained_only(labels)), seed, opening, form) for seed in seeds]
    paths = [into / f"{seed}.mid" for seed in seeds]
    for piece, path in zip(composer.compose(requests), paths):
        write_song(piece, composer.encoding, form, prompt.continue_from, path)
    return paths


def onsets(composer: Composer, paths: Sequence[Path], scratch: Path) -> dict[str, Any]:
    data: dict[Any, Distributions] = defaultdict(Distributions)
    for path in paths:
        for bar in Multitrack().bars(read_midi(path)):
            data[bar.metre].add(bar)
    report = {}
    for metre in ("4/4", "3/4", "2/4"):
        written = write(composer, Prompt(band=BAND, bars=4, metre=metre), NO_CONTROLS, SEEDS, scratch)
        generated = Distributions.of(map(read_midi, written))
        report[metre] = {"generated": generated.summary(), "data": data[read_metre(metre)].summary()}
    return report


def _broken_controls(notes: Sequence[Note], bar_ticks: int, bars: int) -> Counter[str]:
    broken = Counter(notes=len(notes))
    for name, (pitches, polyphony, density) in EXPECTED.items():
        own = [note for note in notes if family(note.program) == name]
        by_bar = Counter(note.start // bar_ticks for note in own)
        broken["range"] += sum(note.pitch not in pitches for note in own)
        broken["polyphony"] += most_sounding(own) > polyphony
        broken["density"] += sum(by_bar[bar] not in density for bar in range(bars))
    for note in notes:
        sounds_in = range(note.start // bar_ticks, (note.end - 1) // bar_ticks + 1)
        broken["chords"] += note.program != DRUMS and any(note.pitch % 12 not in CHORDS[bar % 4] for bar in sounds_in)
    return broken


def controls(composer: Composer, paths: Sequence[Path], scratch: Path) -> dict[str, Any]:
    broken: Counter[str] = Counter()
    for path in write(composer, Prompt(band=BAND, bars=8, metre="4/4"), CONTROLS, SEEDS, scratch):
        broken.update(_broken_controls(read_midi(path).notes, bar_ticks=1920, bars=8))

    in_key = write(composer, Prompt(band=BAND, bars=4, key="F# major"), NO_CONTROLS, SEEDS, scratch)
    pitches = [note.pitch for path in in_key for note in read_midi(path).notes if note.program != DRUMS]
    key = {"notes": len(pitches), "outside_scale": sum(pitch % 12 not in F_SHARP_MAJOR for pitch in pitches)}

    trios = write(composer, Prompt(band="violin,cello,drums", bars=4, metre="3/4"), NO_CONTROLS, SEEDS, scratch)
    counts = [Counter(name_of(note.program) for note in read_midi(path).notes) for path in trios]
    trio = {name: sorted(count[name] for count in counts) for name in ("violin", "cello", "drums")}
    return {"broken": broken, "key": key, "notes_of_each_song": trio}


def _changes(source: Path, output: Path, song: Song, ticks: tuple[float, float], programs: set[int]) -> Counter[str]:
    """What a rewrite changed, other than the note-ons and note-offs of the notes that start within `ticks`."""

    def is_rewritten(note: Note) -> bool:
        return ticks[0] <= note.start < ticks[1] and note.program in programs

    def note_events(of: Song, rewritten: bool) -> Counter[tuple[int, ...]]:
        pairs = [pair for pair in zip(of.notes, of.origins) if is_rewritten(pair[0]) == rewritten]
        return Counter((*origin, note.start, note.pitch, note.velocity, note.program) for note, origin in pairs)

    after = read_midi(output)
    own = events(source)
    written = events(output)
    differing = (own - written) + (written - own)
    ends = [origin.released for note, origin in zip(song.notes, song.origins) if is_rewritten(note)]
    last_tick = max([ticks[1] + 1, *ends])
    others = [
        tick
        for _, tick, data in differing.elements()
        if data[0] >> 4 not in (8, 9) or not ticks[0] <= tick <= last_tick
    ]
    kept = note_events(song, False)
    kept_after = note_events(after, False)
    return Counter(
        files=1,
        events=own.total(),
        other_events_changed=len(others),
        other_notes_changed=((kept - kept_after) + (kept_after - kept)).total(),
        old_notes=note_events(song, True).total(),
        new_notes=note_events(after, True).total(),
    )


def rewriting(composer: Composer, paths: Sequence[Path], scratch: Path) -> dict[str, Any]:
    """Each song gets another seed. The one track is the one with the most notes in those bars."""
    report: dict[str, Counter[str]] = {"all_tracks": Counter(), "one_track": Counter()}
    for seed, path in enumerate(log.progress(paths, "Rewriting", len(paths))):
        song = read_midi(path)
        lengths = [4 * song.division * bar.metre[0] / bar.metre[1] for bar in Multitrack().bars(song)]
        first = len(lengths) // 2
        ticks = (sum(lengths[:first]), sum(lengths[: first + 2]))
        in_gap = Counter(note.program for note in song.notes if ticks[0] <= note.start < ticks[1])
        busiest = in_gap.most_common(1)[0][0] if in_gap else song.notes[0].program
        prompt = Prompt(continue_from=path, rewrite=f"{first + 1}-{first + 2}")
        for name, tracks in (("all_tracks", None), ("one_track", "drums" if busiest == DRUMS else str(busiest))):
            [output] = write(composer, replace(prompt, tracks=tracks), NO_CONTROLS, [seed], scratch)
            report[name].update(_changes(path, output, song, ticks, {busiest} if tracks else set(range(DRUMS, 128))))
    return report


@torch.no_grad()
def _last_bar_loss(composer: Composer, ids: list[int], count: int) -> float:
    """The summed loss of the last `count` ids."""
    tensor = torch.tensor(ids)
    logits = composer.model(tensor[None, :-1])[0]
    return float(F.cross_entropy(logits[-count:], tensor[-count:], reduction="sum"))


def _gap_losses(composer: Composer, song: Song, labels: Labels) -> list[tuple[int, float, float, float]]:
    """For each bar as a gap: its tokens, and its loss alone, with the bars after it, and with bars from elsewhere."""
    encoding = composer.encoding
    bars = encoding.bars(song)
    header = encoding.header(replace(labels, tempo=song.bpm, instrument=encoding.instrument(song, bars)))
    losses = []
    for index in range(1, len(bars) - 1):
        count = len(encoding.spell(bars[index].events))
        if not 0 < count <= composer.window // 3:  # a longer bar might not fit beside the following ones
            continue
        ids = header + encoding.spell_bars(bars[: index + 1])
        elsewhere = (index + 1 + len(bars) // 2) % len(bars)
        sums = []
        for after in ((), bars[index + 1 :], bars[elsewhere:]):
            following = following_ids(encoding, after, composer.window)
            sums.append(_last_bar_loss(composer, model_input(encoding, ids, following, 1, composer.window), count))
        losses.append((count, sums[0], sums[1], sums[2]))
    return losses


def infilling(composer: Composer, paths: Sequence[Path], highest_digest: int) -> dict[str, Any]:
    songs = {path: read_midi(path) for path in paths}
    by_song = {}
    for path, song in songs.items():
        if held_out.digest(song.onsets()) <= highest_digest:
            by_song[path.name] = _gap_losses(composer, song, composer.encoding.labels(song, path.name))

    def summary(losses: Sequence[tuple[int, float, float, float]]) -> dict[str, float]:
        tokens, without, following, elsewhere = map(sum, zip(*losses))
        gains = [(one[1] - one[2]) / one[0] for one in losses]
        return {
            "bars": len(losses),
            "without": without / tokens,
            "with_following": following / tokens,
            "with_bars_from_elsewhere": elsewhere / tokens,
            "mean_gain_of_a_bar": statistics.mean(gains),
            "standard_error": statistics.stdev(gains) / len(gains) ** 0.5,
        }

    report = {name: summary(losses) for name, losses in by_song.items() if len(losses) > 1}
    return {"all": summary([one for losses in by_song.values() for one in losses]), **report}


def main() -> None:
    measures = {"onsets": onsets, "controls": controls, "rewriting": rewriting}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path, help="The songs of the model's run.")
    parser.add_argument("--only", nargs="+", choices=[*measures, "infilling"], default=[*measures, "infilling"])
    flags = parser.parse_args()
    composer = Composer.load(flags.checkpoint, Decoding(device="cpu"))
    paths = sorted(flags.folder.rglob("*.mid"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in measures if name in flags.only):
            print(json.dumps({name: measures[name](composer, paths, Path(scratch))}), flush=True)
    if "infilling" in flags.only and isinstance(composer.encoding, Infill):
        highest_digest = Checkpoint(flags.checkpoint).extra_state["held_out_up_to"]["midi"]
        print(json.dumps({"infilling": infilling(composer, paths, highest_digest)}))


if __name__ == "__main__":
    main()
