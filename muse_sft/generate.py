"""Generates songs section by section, or chats.

It has the flags of Muse's batch_multi_generate.py. Each assistant slot is filled from the messages before it, and a
rerun generates what is still missing. With --lyrics it sings one song into --output. With --prompt or --interactive
it chats instead, and streams each reply.
"""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from common.cli import log
from common.cli.errors import Halt, UserError, run_command
from common.cli.flags import REQUIRED, Parser, as_data, build, keys_of, option
from common.cli.options import PRECISIONS, device_option, text_encoding_option
from common.io import files
from common.io.outputs import check_output, overwrite_option
from common.io.text import read_json_object
from common.models.hf_folder import ModelFolder
from common.models.model_folder import open_model
from muse_sft.data.codec_record import CodecRecord, record_of_model
from muse_sft.data.lyrics import read_lyrics
from muse_sft.data.music import codes_in, section_faults, section_requests
from muse_sft.infer.prompts import Prompter, Song, blank, finished_songs, is_slot, read_songs

if TYPE_CHECKING:
    from common.infer.generation import Dialogue
    from common.models.fused_decoder import FusedDecoder
    from muse_sft.infer.singing import SectionForm

FORMAT = 1
# The flags that change the songs, so that a rerun must keep them.
DECISIVE = ("repetition_penalty", "temperature", "top_p", "top_k", "seed", "max_new_tokens", "history")
SECTION_SECONDS = 120  # as Muse's 3,000 tokens are
# Mimi repeats a code for as long as a sound lasts, so a penalty harms it, and greedy decoding holds one sound forever.
MIMI_SAMPLING = {"repetition_penalty": 1.0, "temperature": 0.8}


@dataclass(frozen=True)
class GenerateFlags:
    """Flags."""

    input_path: Path = option(REQUIRED, "JSON lines of `messages`, with an assistant slot for each section.")
    output_dir: Path = option(REQUIRED, "Gets generate_multi_NAME.jsonl, where NAME is the last part of --ckpt_dir.")
    ckpt_dir: str = option(REQUIRED, "A checkpoint, a run folder or a hub id.", aliases=["--model"])
    repetition_penalty: float = option(
        1.1, "Weakens the context's tokens; 1 is off, and the default with Mimi.", least=0.01
    )
    batch_size: int = option(8, "Songs at a time.", least=1)
    log_path: Path = option(Path("error.log"), "Where failed songs and malformed sections are listed.")
    temperature: float = option(0.0, "0 is greedy. With Mimi the default is 0.8.", least=0)
    top_p: float = option(0.9, "Samples from the likeliest tokens that add up to this share.", least=0, most=1)
    top_k: int = option(0, "Samples from this many tokens; 0 is all.", least=0)
    seed: int = option(0, "Seeds sampling. A song does not depend on its batch.")
    max_new_tokens: int = option(
        3000, "Tokens in a section; with Mimi, 120 s of them.", least=1, aliases=["--max_tokens"]
    )
    max_model_len: int = option(20000, "Tokens in a whole song, its prompts included.", least=2, value="TOKENS")
    history: str = option(
        "auto",
        "Earlier replies as training saw them, or without think blocks as in the chat template. "
        "auto is trained if the checkpoint's args.json records how.",
        choices=("auto", "trained", "template"),
    )
    well_formed: bool | None = option(
        None, "Allow only the tokens that can come next in a section. Default: with --lyrics, or a recorded codec."
    )
    text_encoding: str = text_encoding_option()
    device: str | None = device_option()
    precision: str = option("fp32", "bf16 halves the KV cache, and is faster on a GPU.", choices=PRECISIONS)
    adapters: str | None = option(
        None, "A LoRA checkpoint to put on the model. It may stand in for --ckpt_dir.", value="DIR"
    )


@dataclass(frozen=True)
class ChatFlags:
    """A chat needs no --input_path or --output_dir. Its context and sampling are by default the model's own."""

    prompt: str | None = option(None, "Prints the reply to this message.")
    interactive: bool = option(False, "Answers each line that is typed, after --prompt if that is given.")
    system: str | None = option(None, "The system text. Default: as in training.", value="TEXT")


@dataclass(frozen=True)
class LyricsFlags:
    """One song from its lyrics needs no --input_path or --output_dir."""

    lyrics: Path = option(REQUIRED, "A text with a mark such as [Verse] before each section, or an LRC or JSON file.")
    style: str = option(REQUIRED, "Tags, parted by commas, such as: Pop, Piano, Female Vocal.", value="TEXT")
    output: Path = option(REQUIRED, "A .wav or .flac file for sound, or a .pt file for the codes.")
    overwrite: bool = overwrite_option("the output")
    phonemes: bool | None = option(None, "Add the lyrics' phonemes. Default: as in training, and for Muse's weights.")
    codec_model: str | None = option(None, "Mimi's hub id or folder, in place of the recorded one.", value="MODEL")

    def __post_init__(self) -> None:
        if not self.style.strip():
            raise UserError("--style is empty.")


class Outcome(NamedTuple):
    place: int  # the song's index in the input
    song: Song | None  # None if it failed
    remarks: list[str]


def _open_decoder(model: ModelFolder, flags: GenerateFlags) -> FusedDecoder:
    from common.infer.inference import open_decoder
    from common.models.weights import decoder_config, read_weights

    return open_decoder(decoder_config(model), read_weights(model), flags.device, flags.precision)


def _generate_song(
    index: int, song: Song, prompter: Prompter, form: SectionForm | None, flags: GenerateFlags
) -> Dialogue[Outcome]:
    """Yields a request for each section in turn, and is sent the generated ids."""
    from common.data.sampler import seed_of
    from common.infer.generation import Request

    messages = list(song["messages"])
    slots = [slot for slot, message in enumerate(messages) if is_slot(message)]
    stop_ids = form.stop_ids if form else prompter.encoder.stop_ids
    remarks: list[str] = []
    for section, slot in enumerate(slots, 1):
        prompt = prompter.prompt(song, messages[:slot])
        max_tokens = min(flags.max_new_tokens, flags.max_model_len - len(prompt))
        if max_tokens < 1:
            cause = f"its context has {len(prompt):,} tokens, and --max_model_len is {flags.max_model_len:,}"
            return Outcome(index, None, [*remarks, f"section {section} failed: {cause}"])

        new_ids = yield Request(prompt, max_tokens, seed_of(flags.seed, index, section))
        reply = form.reply(new_ids) if form else (prompter.reply_start + prompter.encoder.decode(new_ids)).strip()
        messages[slot] = messages[slot] | {"content": reply}

        faults = section_faults(reply) if prompter.encoder.is_code.any() else []  # a chat model's replies have no form
        if new_ids[-1] not in stop_ids:
            limit = "max_new_tokens" if max_tokens == flags.max_new_tokens else "max_model_len"
            if form:
                remarks.append(f"section {section} did not end by itself, and was closed at --{limit}")
            else:
                faults.insert(0, f"it was cut at --{limit}")
        if faults:
            remarks.append(f"section {section} is malformed: {'; '.join(faults)}")
    return Outcome(index, song | {"messages": messages}, remarks)


def _outcomes(model: ModelFolder, songs: Mapping[int, Song], flags: GenerateFlags) -> Iterator[Outcome]:
    """Generates the songs, and yields them in input order, so that the output tells equal requests apart."""
    import torch

    from common.infer.generation import Engine
    from common.infer.sampling import Automaton, Sampling
    from muse_sft.infer.singing import SectionForm

    prompter = Prompter.of(model, flags.history)
    encoder = prompter.encoder
    sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.repetition_penalty)
    form = SectionForm(prompter, record_of_model(model) or CodecRecord()) if flags.well_formed else None
    stop_ids = form.stop_ids if form else encoder.stop_ids
    try:
        decoder = _open_decoder(model, flags)
        rows = min(flags.batch_size, len(songs))
        automaton = form.automaton() if form else Automaton.of_ids(encoder.known, decoder.config.vocab_size)
        engine = Engine(decoder, rows, sampling, stop_ids, automaton=automaton, capacity=flags.max_model_len)
        dialogues = (_generate_song(index, song, prompter, form, flags) for index, song in songs.items())
        yield from engine.run_in_order(dialogues)
    except torch.cuda.OutOfMemoryError:
        raise Halt("the GPU ran out of memory. Go on with a lower --batch_size, or with --precision bf16.") from None


def _state_folder(output: Path) -> Path:
    """The folder for an output file's lock and settings."""
    return output.with_name(f".{output.stem}")


def _check_and_save_settings(output: Path, model: ModelFolder, flags: GenerateFlags, begun: bool) -> None:
    """One file must not mix the songs of two models or settings."""
    path = _state_folder(output) / "settings.json"
    values = as_data(flags)
    now = {"format": FORMAT, "the model": model.fingerprint()}
    for name in DECISIVE:
        now[f"--{name}"] = values[name]
    if flags.well_formed:
        now["--well_formed"] = True
    before = read_json_object(path) if begun and path.exists() else now
    changed = [f"{key} was {before.get(key)}" for key in now | before if before.get(key) != now.get(key)]
    if changed:
        raise UserError(f"{output} was begun with other settings ({'; '.join(changed)}). Choose another --output_dir.")
    files.write_json(path, now)


def _is_log(path: Path) -> bool:
    """Whether lines may be appended to this file. A device, such as /dev/null, takes them too."""
    return not path.is_dir() and (not path.is_file() or path.suffix.lower() in ("", ".log", ".txt", ".err", ".out"))


def _line(song: Song) -> str:
    return json.dumps(song, ensure_ascii=False) + "\n"


def _append(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


def _chat_flags(given: Namespace, *fallbacks: Mapping[str, Any]) -> tuple[ModelFolder, GenerateFlags]:
    """A chat is what the model's users will get: it has the model's own context and sampling, unless flags differ."""
    flags = build(GenerateFlags, given, *fallbacks)
    model = open_model(flags.ckpt_dir, flags.adapters)
    own = {**model.sampling, "max_model_len": model.size("max_position_embeddings")}
    return model, build(GenerateFlags, given, *fallbacks, own)


def _chat(model: ModelFolder, flags: GenerateFlags, chat_flags: ChatFlags) -> None:
    prompter = Prompter.of(model, flags.history)

    from common.infer.sampling import Sampling
    from muse_sft.infer.chat import Chat

    chat = Chat(
        _open_decoder(model, flags),
        prompter,
        Sampling(flags.temperature, flags.top_k, flags.top_p, flags.repetition_penalty),
        system=chat_flags.system,
        max_new_tokens=flags.max_new_tokens,
        max_length=flags.max_model_len,
        seed=flags.seed,
    )
    if chat_flags.prompt is not None:
        chat.answer(chat_flags.prompt)
    if chat_flags.interactive:
        chat.interact()


def _song_flags(given: Namespace, *fallbacks: Mapping[str, Any]) -> tuple[ModelFolder, GenerateFlags]:
    """The defaults are Muse's, unless the model records another codec."""
    flags = build(GenerateFlags, given, *fallbacks)
    model = open_model(flags.ckpt_dir, flags.adapters)
    record = record_of_model(model)
    own: dict[str, Any] = {"well_formed": record is not None}
    if record and record.spec.is_mimi:
        own |= MIMI_SAMPLING
        own["max_new_tokens"] = round(SECTION_SECONDS * record.spec.tokens_per_second)
        own["max_model_len"] = model.size("max_position_embeddings")
    return model, build(GenerateFlags, given, *fallbacks, own)


def _sing(model: ModelFolder, flags: GenerateFlags, lyrics_flags: LyricsFlags) -> None:
    path = lyrics_flags.lyrics
    output = lyrics_flags.output
    record = record_of_model(model) or CodecRecord()
    spec = replace(record.spec, model=lyrics_flags.codec_model or record.model)
    phonemes = record.phonemes if lyrics_flags.phonemes is None else lyrics_flags.phonemes
    sections = read_lyrics(path, flags.text_encoding)
    messages = []
    for request in section_requests(lyrics_flags.style, sections, phonemes, path):
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": ""}]
    from muse_sft.infer.song_files import SongWriter

    writer = SongWriter(spec, [output], "--output", lyrics_flags.overwrite, [path], flags.device)
    [(_, song, remarks)] = _outcomes(model, {0: {"messages": messages}}, flags)
    for remark in remarks:
        log.note(f"{path}: {remark}.")
    if song is None:
        raise Halt(f"{output} is not written. Shorten the lyrics, or raise --max_model_len.")

    codes: list[int] = []
    timeline = []
    for section, reply in zip(sections, filter(is_slot, song["messages"])):
        start = len(codes) / spec.tokens_per_second
        codes += codes_in(reply["content"])
        timeline.append({"name": section.name, "start": start, "end": len(codes) / spec.tokens_per_second})
    if not codes:
        raise Halt(f"the model left every section empty, so {output} is not written. Try another --seed.")
    writer.write(output, codes)
    print(json.dumps({"file": str(output), "seconds": timeline[-1]["end"], "sections": timeline}, ensure_ascii=False))


def _fill_songs(model: ModelFolder, flags: GenerateFlags) -> None:
    numbered_songs = list(read_songs(flags.input_path, flags.text_encoding))
    if not numbered_songs:
        raise UserError(f"{flags.input_path} holds no song.")
    line_numbers = [number for number, _ in numbered_songs]
    wanted = [blank(song) for _, song in numbered_songs]
    name = Path(os.path.abspath(flags.adapters or flags.ckpt_dir)).name
    output = flags.output_dir / f"generate_multi_{name}.jsonl"
    if output.exists() and output.samefile(flags.input_path):
        raise UserError(f"--input_path is {output}, where the result would go. Choose another --output_dir.")
    check_output(flags.log_path, "--log_path", _is_log, overwrite=True, inputs=[flags.input_path])
    if flags.log_path.resolve() == output.resolve():
        raise UserError(f"--log_path is {output}, where the result would go. Choose another name.")

    with files.locked(_state_folder(output)):
        # Keep the songs that an earlier start finished.
        done = finished_songs(output, wanted, was_begun=(_state_folder(output) / "settings.json").exists())
        _check_and_save_settings(output, model, flags, begun=bool(done))
        if done:
            log.note(f"{output} has {len(done)} of {len(wanted)} songs already.")
        files.write_text(output, "".join(_line(song) for song in done.values()))

        # Generate the others, and append each at once.
        missing = {index: song for index, song in enumerate(wanted) if index not in done}
        outcomes = _outcomes(model, missing, flags) if missing else iter(())
        malformed = 0
        for index, song, remarks in log.progress(outcomes, "Songs", len(missing)):
            if song is not None:
                done[index] = song
                malformed += sum("malformed" in remark for remark in remarks)
                _append(output, _line(song))
            for remark in remarks:
                message = f"{flags.input_path}:{line_numbers[index]}: {remark}."
                log.note(message)
                _append(flags.log_path, message + "\n")

        # Put the file in input order.
        files.write_text(output, "".join(_line(done[index]) for index in sorted(done)))

    log.say(f"{output}: {len(done)} of {len(wanted)} songs; {malformed} malformed sections among the new ones.")
    if len(done) < len(wanted):
        raise Halt(f"{len(wanted) - len(done)} songs failed (see {flags.log_path}). A rerun tries only those again.")


def _refuse(given: Namespace, names: Iterable[str], cause: str) -> None:
    for name in sorted(names):
        if name in given:
            raise UserError(f"--{name} {cause}.")


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.generate", __doc__, GenerateFlags, LyricsFlags, ChatFlags).read(argv)
    chat_flags = build(ChatFlags, given)
    fallbacks = {"ckpt_dir": given.adapters} if "adapters" in given else {}
    no_files = {"input_path": "-", "output_dir": "-"}
    if "lyrics" in given:
        others = [*no_files, *keys_of(ChatFlags), "well_formed", "log_path"]
        _refuse(given, others, "does not go with --lyrics, which writes one well-formed song to --output")
        lyrics_flags = build(LyricsFlags, given)
        _sing(*_song_flags(given, fallbacks, no_files, {"well_formed": True}), lyrics_flags)
        return
    _refuse(given, keys_of(LyricsFlags), "needs --lyrics")
    if chat_flags.prompt is None and not chat_flags.interactive:
        _refuse(given, ["system"], "is for --prompt and --interactive. A song has its own system message")
        _fill_songs(*_song_flags(given, fallbacks))
    elif "input_path" in given or "output_dir" in given:
        raise UserError("--prompt and --interactive print their replies, and take no --input_path or --output_dir.")
    else:
        _refuse(given, ["well_formed"], "is for songs, and not for a chat")
        _chat(*_chat_flags(given, fallbacks, no_files), chat_flags)


if __name__ == "__main__":
    run_command(main)
