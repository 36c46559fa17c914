"""Generates songs section by section, or chats.

It has the flags of Muse's batch_multi_generate.py. Each assistant slot is filled from the messages before it, and a
rerun generates what is still missing. With --prompt or --interactive it chats instead, and streams each reply.
"""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from common.cli import log
from common.cli.errors import Halt, UserError, run_command
from common.cli.flags import REQUIRED, Parser, as_data, build, option
from common.cli.options import PRECISIONS, device_option, text_encoding_option
from common.io import files
from common.io.outputs import check_output
from common.io.text import read_json_object
from common.models.hf_folder import ModelFolder
from common.models.model_folder import open_model
from muse_sft.data.music import section_faults
from muse_sft.infer.prompts import Prompter, Song, blank, finished_songs, is_slot, read_songs

if TYPE_CHECKING:
    from common.infer.generation import Dialogue
    from common.models.fused_decoder import FusedDecoder

FORMAT = 1
# The flags that change the songs, so that a rerun must keep them.
DECISIVE = ("repetition_penalty", "temperature", "top_p", "top_k", "seed", "max_new_tokens", "history")


@dataclass(frozen=True)
class GenerateFlags:
    """Flags."""

    input_path: Path = option(REQUIRED, "JSON lines of `messages`, with an assistant slot for each section.")
    output_dir: Path = option(REQUIRED, "Gets generate_multi_NAME.jsonl, where NAME is the last part of --ckpt_dir.")
    ckpt_dir: str = option(REQUIRED, "A checkpoint, a run folder or a hub id.", aliases=["--model"])
    repetition_penalty: float = option(1.1, "Weakens the context's tokens; 1 is off.", least=0.01)
    batch_size: int = option(8, "Songs at a time.", least=1)
    log_path: Path = option(Path("error.log"), "Where failed songs and malformed sections are listed.")
    temperature: float = option(0.0, "0 is greedy.", least=0)
    top_p: float = option(0.9, "Samples from the likeliest tokens that add up to this share.", least=0, most=1)
    top_k: int = option(0, "Samples from this many tokens; 0 is all.", least=0)
    seed: int = option(0, "Seeds sampling. A song does not depend on its batch.")
    max_new_tokens: int = option(3000, "Tokens in a section.", least=1, aliases=["--max_tokens"])
    max_model_len: int = option(20000, "Tokens in a whole song, its prompts included.", least=2, value="TOKENS")
    history: str = option(
        "auto",
        "Earlier replies as training saw them, or without think blocks as in the chat template. "
        "auto is trained if the checkpoint's args.json records how.",
        choices=("auto", "trained", "template"),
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


class Outcome(NamedTuple):
    place: int  # the song's index in the input
    song: Song | None  # None if it failed
    remarks: list[str]


def _open_decoder(model: ModelFolder, flags: GenerateFlags) -> FusedDecoder:
    from common.infer.inference import open_decoder
    from common.models.weights import decoder_config, read_weights

    return open_decoder(decoder_config(model), read_weights(model), flags.device, flags.precision)


def _generate_song(
    index: int, song: Song, prompter: Prompter, stop_ids: set[int], flags: GenerateFlags
) -> Dialogue[Outcome]:
    """Yields a request for each section in turn, and is sent the generated ids."""
    from common.data.sampler import seed_of
    from common.infer.generation import Request

    messages = list(song["messages"])
    slots = [slot for slot, message in enumerate(messages) if is_slot(message)]
    remarks: list[str] = []
    for section, slot in enumerate(slots, 1):
        prompt = prompter.prompt(song, messages[:slot])
        max_tokens = min(flags.max_new_tokens, flags.max_model_len - len(prompt))
        if max_tokens < 1:
            cause = f"its context has {len(prompt):,} tokens, and --max_model_len is {flags.max_model_len:,}"
            return Outcome(index, None, [*remarks, f"section {section} failed: {cause}"])

        new_ids = yield Request(prompt, max_tokens, seed_of(flags.seed, index, section))
        reply = (prompter.reply_start + prompter.encoder.decode(new_ids)).strip()
        messages[slot] = messages[slot] | {"content": reply}

        faults = section_faults(reply) if prompter.encoder.is_code.any() else []  # a chat model's replies have no form
        if new_ids[-1] not in stop_ids:
            limit = "max_new_tokens" if max_tokens == flags.max_new_tokens else "max_model_len"
            faults.insert(0, f"it was cut at --{limit}")
        if faults:
            remarks.append(f"section {section} is malformed: {'; '.join(faults)}")
    return Outcome(index, song | {"messages": messages}, remarks)


def _outcomes(model: ModelFolder, songs: Mapping[int, Song], flags: GenerateFlags) -> Iterator[Outcome]:
    """Generates the songs, and yields them in input order, so that the output tells equal requests apart."""
    import torch

    from common.infer.generation import Engine
    from common.infer.sampling import Automaton, Sampling

    prompter = Prompter.of(model, flags.history)
    encoder = prompter.encoder
    sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.repetition_penalty)
    stop_ids = encoder.stop_ids
    try:
        decoder = _open_decoder(model, flags)
        rows = min(flags.batch_size, len(songs))
        known = Automaton.of_ids(encoder.known, decoder.config.vocab_size)
        engine = Engine(decoder, rows, sampling, stop_ids, automaton=known, capacity=flags.max_model_len)
        dialogues = (_generate_song(index, song, prompter, stop_ids, flags) for index, song in songs.items())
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
    before = read_json_object(path) if begun and path.exists() else now
    changed = [f"{key} was {before.get(key)}" for key in now if before.get(key) != now[key]]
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


def _fill_songs(flags: GenerateFlags) -> None:
    numbered_songs = list(read_songs(flags.input_path, flags.text_encoding))
    if not numbered_songs:
        raise UserError(f"{flags.input_path} holds no song.")
    line_numbers = [number for number, _ in numbered_songs]
    wanted = [blank(song) for _, song in numbered_songs]
    model = open_model(flags.ckpt_dir, flags.adapters)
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
                malformed += len(remarks)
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


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("muse_sft.generate", __doc__, GenerateFlags, ChatFlags).read(argv)
    chat_flags = build(ChatFlags, given)
    fallbacks = {"ckpt_dir": given.adapters} if "adapters" in given else {}
    if chat_flags.prompt is None and not chat_flags.interactive:
        if chat_flags.system is not None:
            raise UserError("--system is for --prompt and --interactive. A song has its own system message.")
        _fill_songs(build(GenerateFlags, given, fallbacks))
    elif "input_path" in given or "output_dir" in given:
        raise UserError("--prompt and --interactive print their replies, and take no --input_path or --output_dir.")
    else:
        model, flags = _chat_flags(given, fallbacks, {"input_path": "-", "output_dir": "-"})
        _chat(model, flags, chat_flags)


if __name__ == "__main__":
    run_command(main)
