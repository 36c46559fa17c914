"""The flags that `generate` and `api` share: what to ask for, and how to sample it."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, nearest
from common.cli.flags import Parser, option
from common.cli.options import device_option
from common.io.files import user_path
from modelw.data.encoding_infill import Infill
from modelw.data.encoding_multitrack import Multitrack
from modelw.data.encoding_original import Original
from modelw.data.labels import CHOICES, Labels, label, name_of, programs_named
from modelw.data.midi_append import free_channels, open_to_append
from modelw.data.midi_read import read_midi
from modelw.data.midi_rewrite import Gap
from modelw.data.song import COMMON_TIME, DRUMS, MAX_BARS, Song, Unusable
from modelw.infer.controls import EVERYONE, Controls, require_playable
from modelw.infer.form import Form, Player, family_of, leader, read_band, read_bars, read_metre, read_players

if TYPE_CHECKING:
    from modelw.data.encoding import Encoding

NO_CONTROLS = Controls()


@dataclass(frozen=True)
class Decoding:
    """Sampling."""

    temperature: float = option(0.9, "0 is greedy.", least=0)
    top_p: float = option(0.92, "Keep the likeliest tokens up to this mass.", least=0, most=1, value="MASS")
    top_k: int = option(50, "Keep this many tokens; 0 is all.", least=0, value="TOKENS")
    repetition_penalty: float = option(1.15, "On pitches, velocities and durations already used.", least=0.01)
    max_length: int = option(
        1024, "Tokens, with the prompt but without a continued song.", least=32, most=10**6, value="TOKENS"
    )
    min_length: int = option(0, "No song ends before this many new tokens.", least=0, value="TOKENS")
    instruments: str = option(
        "lead",
        "lead: the instrument plays half of the pitched notes or more; solo: all notes; free: the model decides.",
        choices=("lead", "solo", "free"),
    )
    seed: int | None = option(None, "The same seed gives the same songs. Default: a new one.", least=0)
    piano_roll: bool = option(False, "Also draw each song as a PNG.")
    tokenizer_path: Path | None = option(None, "A tokenizer folder. Default: the checkpoint's own.", value="DIR")
    device: str | None = device_option()
    precision: str = option("auto", "auto is 16 bits on a GPU, else fp32.", choices=("auto", "bf16", "fp16", "fp32"))


def _any_of(kind: str) -> Any:
    return option(None, f"One of {', '.join(CHOICES[kind])}.")


def _each_alone(programs: Collection[int]) -> tuple[Player, ...]:
    return tuple(frozenset({program}) for program in sorted(programs))


def _names(programs: Collection[int]) -> str:
    return ", ".join(name_of(one) if one == DRUMS else f"{name_of(one)} ({one})" for one in sorted(programs))


@dataclass(frozen=True)
class Prompt:
    """The prompt."""

    tempo: float | None = option(None, "In BPM.", least=20, most=320, value="BPM")
    instrument: str | None = _any_of("instrument")
    mood: str | None = _any_of("mood")
    style: str | None = _any_of("style")
    key: str | None = option(None, "Such as 'A minor' or Bb_major. It also sets --scale.")
    role: str | None = _any_of("role")
    section: str | None = _any_of("section")
    continue_from: Path | None = option(
        None,
        "A MIDI file to go on from, add tracks to, or rewrite. It sets the tempo and the band.",
        aliases=["--piece"],
    )
    band: str | None = option(None, "Who plays, as violin,cello,drums or 40,42; `any` frees a continuation.")
    bars: int | None = option(None, "Exactly so many new bars, in place of --max_length.", least=1, most=MAX_BARS)
    metre: str | None = option(None, "Such as 3/4, for all new bars.", aliases=["--meter", "--time_signature"])
    from_bar: int | None = option(None, "The piece's bar at which the new music starts, from 1.", least=1)
    add_track: str | None = option(
        None, "Write parts against --piece, and no new bars, such as bass,drums.", value="INSTRUMENTS"
    )
    rewrite: str | None = option(
        None, "Write these bars of --piece anew, such as 5-6, and keep the rest.", value="BARS"
    )
    tracks: str | None = option(None, "Rewrite only these instruments of the piece.", value="INSTRUMENTS")

    def __post_init__(self) -> None:
        for kind, choices in CHOICES.items():
            text = getattr(self, kind)
            if text is not None and not label(kind, text):
                raise UserError(f"--{kind} {text} is not a choice.{nearest(text.lower(), choices)}")
        if self.tempo and self.continue_from:
            raise UserError("--tempo cannot go with --continue_from, whose file sets the tempo.")
        if (self.from_bar or self.add_track is not None or self.rewrite is not None) and not self.continue_from:
            raise UserError("--from_bar, --add_track and --rewrite need a MIDI file, in --piece or --continue_from.")
        if self.tracks is not None and self.rewrite is None:
            raise UserError("--tracks names the instruments to rewrite, so it needs --rewrite, such as --rewrite 5-6.")
        if self.add_track is not None:
            read_players(self.add_track, "--add_track")
            if self.band is not None or self.metre is not None or self.instrument:
                raise UserError("--add_track follows its piece, so --band, --metre and --instrument cannot go with it.")
        if self.rewrite is not None:
            read_bars(self.rewrite)
            for flag in ("band", "bars", "metre", "from_bar", "add_track", "instrument"):
                if getattr(self, flag) is not None:
                    raise UserError(f"--rewrite keeps the piece's bars and instruments, so --{flag} cannot go with it.")
        if self.metre is not None:
            read_metre(self.metre)
        families = [family_of(player) for player in self.players or ()]
        if families and self.instrument and label("instrument", self.instrument) not in families:
            raise UserError(f"--instrument {self.instrument} is to lead, but --band has only {', '.join(families)}.")

    @property
    def players(self) -> tuple[Player, ...] | None:
        """The players of --band."""
        return None if self.band is None else read_band(self.band)

    def form(self, encoding: Encoding, piece: Song | None, controls: Controls = NO_CONTROLS) -> Form:
        """The form that the flags and the `piece` fix. It refuses what the encoding or the piece has no room for."""
        if isinstance(encoding, Original):
            self._refuse_for_original(piece)
        if piece and self.rewrite:
            form = self._rewriting(encoding, piece)
        elif piece and self.add_track:
            form = self._adding(encoding, piece)
        else:
            form = self._appending(encoding, piece)
        rules = controls.rules(label("key", self.key or ""), form.programs)
        require_playable(rules, form.programs or EVERYONE, encoding.pitches)
        return replace(form, rules=rules)

    def _refuse_for_original(self, piece: Song | None) -> None:
        if self.players or self.add_track or (self.metre and read_metre(self.metre) != COMMON_TIME):
            raise UserError(
                "this checkpoint has the original encoding, with one instrument in 4/4. --band, --add_track and "
                "--metre need one of multitrack-v1 or multitrack-v2."
            )
        has_other_metres = piece and any(metre != COMMON_TIME for _, metre in piece.metres)
        if piece and self.from_bar and (len(piece.tempos) > 1 or has_other_metres):
            raise UserError("with the original encoding, --from_bar needs a piece in 4/4 at one tempo.")
        if self.rewrite and has_other_metres:
            raise UserError("with the original encoding, --rewrite needs a piece in 4/4.")

    def _appending(self, encoding: Encoding, piece: Song | None) -> Form:
        if piece and self.from_bar:
            count = len(encoding.bars(piece))
            if not 2 <= self.from_bar <= count + 1:
                raise UserError(f"--from_bar must be 2 to {count + 1}, as {self.continue_from} has {count} bars.")
            if self.from_bar <= count:
                log.note(
                    f"In the output, the new bars take the place of bars {self.from_bar} to {count}. "
                    "--rewrite keeps the later bars."
                )
        band = self.players
        if piece and self.band is None and not isinstance(encoding, Original):
            band = _each_alone({note.program for note in piece.notes})
            lead = label("instrument", self.instrument or "")
            if lead and lead not in map(family_of, band):
                band += read_players(lead, "--instrument")
        metre = read_metre(self.metre) if self.metre else None
        return Form(band=band, all_play=bool(self.players), bars=self.bars, metre=metre, from_bar=self.from_bar)

    def _adding(self, encoding: Encoding, piece: Song) -> Form:
        count = len(encoding.bars(piece))
        first = self.from_bar or 1
        last = first + (self.bars or 1) - 1
        if last > count:
            raise UserError(f"--from_bar and --bars reach bar {last}, but {self.continue_from} has {count} bars.")
        players = read_players(self.add_track or "", "--add_track")
        free = len(free_channels(piece))
        if sum(DRUMS not in player for player in players) > free:
            used = f"{15 - free} of the" if free else "all"
            raise UserError(f"{self.continue_from} uses {used} 15 melodic channels, and each new track needs its own.")
        in_piece = {note.program for note in piece.notes}
        band = tuple(player - in_piece or player for player in players)  # of a family, a sound that the piece lacks
        return Form(band=band, all_play=True, bars=self.bars or count - first + 1, from_bar=first, adds=True)

    def _rewriting(self, encoding: Encoding, piece: Song) -> Form:
        first, last = read_bars(self.rewrite or "")
        count = len(Multitrack().bars(piece))
        if last > count:
            raise UserError(f"--rewrite reaches bar {last}, but {self.continue_from} has {count} bars.")
        gap = Gap.of(piece, first, last - first + 1, EVERYONE)
        in_piece = {note.program for note in piece.notes}
        in_gap = {note.program for note in piece.notes if gap.holds(note)}
        programs = (in_gap or in_piece) if self.tracks is None else set()
        for name in [] if self.tracks is None else self.tracks.split(","):
            named = programs_named(name, "--tracks")
            if named.isdisjoint(in_piece):
                raise UserError(f"--tracks {name.strip()}: {self.continue_from} has only {_names(in_piece)}.")
            programs |= named & in_gap or named & in_piece
        if last < count and not isinstance(encoding, Infill):
            log.note(
                f"A model of the encoding {encoding.name} does not see what follows bar {last}, so it rewrites from "
                "the earlier bars alone. One that is trained with --encoding multitrack-v2 sees both sides."
            )
        all_play = self.tracks is not None or bool(in_gap)
        return Form(_each_alone(programs), all_play, bars=last - first + 1, from_bar=first, rewrites=True)

    def over(self, labels: Labels) -> Labels:
        """`labels`, overridden by whatever this prompt sets."""
        words: dict[str, Any] = {}
        if self.players:
            words["instrument"] = leader(self.players)
        for kind in CHOICES:
            text = getattr(self, kind)
            if text:
                words[kind] = label(kind, text)
        return replace(labels, tempo=self.tempo or labels.tempo, **words)

    def opening(self, encoding: Encoding) -> tuple[Song, Labels] | None:
        """The song to continue, with its labels."""
        if not self.continue_from:
            return None
        try:
            song = read_midi(self.continue_from, encoding.as_played)
            bars = encoding.bars(song)
            if not bars:
                raise Unusable("it has no notes")
        except Unusable as reason:
            raise UserError(f"--continue_from {self.continue_from}: {reason}.") from None
        for warning in song.warnings:
            log.note(f"{self.continue_from}: {warning}")
        try:
            open_to_append(self.continue_from)
        except Unusable as reason:
            log.note(
                f"{self.continue_from}: {reason}, so the output has its notes as the model reads them, without "
                "controllers, bends or names. To keep those, save it again as a type 1 file."
            )
        labels = encoding.labels(song, self.continue_from.name)
        return song, replace(labels, tempo=round(song.bpm, 2), instrument=encoding.instrument(song, bars))

    def tell_players(self, programs: Collection[int]) -> None:
        """Names the `programs` of the new notes, and those of --band that got none."""
        if self.players or self.add_track or self.rewrite:
            log.note(f"The new notes are for: {_names(programs) or 'nobody'}.")
        for name, player in zip((self.band or "").split(","), self.players or ()):
            if player.isdisjoint(programs):
                log.note(f"--band {name.strip()} got no note. Leave out --instruments solo, or raise --max_length.")

    def tell_untrained_players(self, form: Form, trained: Sequence[int] | None) -> None:
        """Warns about each player who has no program among the `trained`."""
        if trained is None:
            return
        for player in form.band or ():
            if player.isdisjoint(trained):
                name = name_of(min(player)) if len(player) == 1 else family_of(player)
                remedy = "" if DRUMS in player else " Its part is written as for a like instrument, in its own range."
                log.note(f"{name}: the model never trained on this instrument.{remedy}")

    def tell_untrained(self, trained: Mapping[str, Sequence[str]] | None) -> None:
        """Warns about each label that is not among the `trained` words of its kind."""
        asked = self.over(Labels())
        for kind, words in (trained or {}).items():
            word = getattr(asked, kind)
            if word and word not in words:
                text = getattr(self, kind)
                what = f"--{kind} {text}" if text else f"--band is led by {word}"
                others = f"only {', '.join(words)}" if words else f"no {kind} at all"
                log.note(f"{what}: the model never trained on this label. Its data had {others}.")

    def tell_limits(self, encoding: Encoding) -> None:
        """Warns about the parts of the prompt that the encoding drops or rounds."""
        for kind in ("tempo", *CHOICES):
            prefix = "INST" if kind == "instrument" else kind.upper()
            if getattr(self, kind) and not encoding.block(prefix):
                log.note(f"--{kind} has no effect: this checkpoint's vocabulary has no such tokens.")
        if not self.tempo or not encoding.block("TEMPO"):
            return
        bpm = encoding.bpm(encoding.tempo_id(self.tempo))
        if abs(bpm - self.tempo) > 0.5:
            log.note(f"--tempo {self.tempo:g} becomes {bpm:.2f} in the encoding {encoding.name}.")


def read_with_model(parser: Parser, argv: Sequence[str] | None) -> tuple[Path, argparse.Namespace]:
    """The checkpoint, given first or as --model_path, and the other flags."""
    parser.usage = "%(prog)s CHECKPOINT [flags]"
    parser.add_argument("checkpoint", nargs="?", help="A .pt file, or the folder of a run.")
    parser.add_argument("--model_path", "--model-path", metavar="CHECKPOINT", help="The same, as a flag.")
    flags = parser.read(argv)
    given = [path for path in (flags.checkpoint, flags.model_path) if path]
    if len(given) != 1:
        raise UserError("give one checkpoint, as the first argument or as --model_path.")
    if {"bars", "add_track", "rewrite"} & vars(flags).keys() and {"max_length", "min_length"} & vars(flags).keys():
        raise UserError("--bars, --add_track and --rewrite set the length, so --max_length and --min_length cannot.")
    return user_path(given[0]), flags
