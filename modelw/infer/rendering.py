"""Rendering a song as sound, with the program fluidsynth."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.cli.errors import UserError
from common.cli.flags import option
from common.io.files import atomic
from common.io.outputs import starts_with
from modelw.data.midi_read import read_midi

SUFFIXES = (".wav", ".flac")
SAMPLE_RATE = 44100
FRAME_BYTES = 8  # two channels of 32-bit floats
TAIL_SECONDS = 5  # after the last note, for it to die away; fluidsynth may go on for ever under a pedal
MAX_SECONDS = 1800
PEAK = 0.89  # -1 dB
INSTALL = "`apt install fluidsynth`, which brings a soundfont, or `conda install -c conda-forge fluidsynth`"
is_sound = starts_with(b"RIFF", b"fLaC")


@dataclass(frozen=True)
class Sound:
    """Sound."""

    wav: bool = option(False, "Also render each song as a WAV, with fluidsynth.")
    soundfont: Path | None = option(None, "An .sf2 or .sf3 file of General MIDI sounds. Default: fluidsynth's default.")

    def check(self, renders: bool) -> None:
        """Refuses what would fail, before any song is composed."""
        if self.soundfont and not renders:
            raise UserError("--soundfont has no effect without --wav, or an --output that ends in .wav.")
        if renders and not shutil.which("fluidsynth"):
            raise UserError(f"sound needs the program fluidsynth: {INSTALL}.")
        if self.soundfont:  # fluidsynth would pass over another kind of file, and play its default
            with open(self.soundfont, "rb") as file:
                header = file.read(12)
            if header[:4] != b"RIFF" or header[8:] != b"sfbk":
                raise UserError(f"--soundfont {self.soundfont} is not a SoundFont (.sf2 or .sf3).")


SILENT = Sound()


def _synthesise(midi: Path, soundfont: Path | None, seconds: float) -> tuple[np.ndarray, str]:
    """Up to `seconds` of stereo samples [frames, 2], and fluidsynth's messages."""
    command = ["fluidsynth", "--no-shell", "--no-midi-in", "--quiet", f"--sample-rate={SAMPLE_RATE}"]
    command += ["--fast-render=-", "--audio-file-type=raw", "--audio-file-format=float"]
    command += [str(path.absolute()) for path in (soundfont, midi) if path]  # so that no name is taken for a flag
    with tempfile.TemporaryFile("w+", errors="replace") as messages:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages) as process:
            assert process.stdout
            data = process.stdout.read(int(seconds * SAMPLE_RATE) * FRAME_BYTES)
            process.kill()
        messages.seek(0)
        samples = np.frombuffer(data, np.float32, count=len(data) // FRAME_BYTES * 2)
        return samples.reshape(-1, 2), messages.read()


def render(midi: Path, output: Path, soundfont: Path | None = None) -> None:
    """Writes 16-bit stereo at a peak of -1 dB, in the format that the suffix of `output` names."""
    import soundfile

    song = read_midi(midi)
    seconds = song.clock()(max((note.end for note in song.notes), default=0))
    if seconds > MAX_SECONDS:
        raise UserError(f"{output}: the song lasts {seconds:,.0f} s, over the limit of {MAX_SECONDS:,} s for sound.")
    samples, messages = _synthesise(midi, soundfont, seconds + TAIL_SECONDS)

    # fluidsynth ends with status 0 even if it could load no soundfont.
    errors = [line for line in messages.splitlines() if line.startswith("fluidsynth: error")]
    peak = float(np.abs(samples).max(initial=0))
    if (soundfont and any("Failed to load SoundFont" in line for line in errors)) or peak < 1e-5:
        cause = errors[0] if errors else "it played only silence"
        raise UserError(f"{output} is not written ({cause}). Name a General MIDI soundfont with --soundfont.")
    with atomic(output) as temporary, open(temporary, "wb") as file:
        soundfile.write(file, samples * (PEAK / peak), SAMPLE_RATE, "PCM_16", format=output.suffix[1:].upper())
