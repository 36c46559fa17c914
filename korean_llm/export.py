"""Writes a checkpoint as a Llama folder, for transformers and vLLM, and with --gguf for llama.cpp and Ollama."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, Parser, build, option
from common.export.folder import FILES, GgufFlags, add_gguf, check_gguf
from common.io.files import atomic, write_json
from common.io.outputs import check_output, overwrite_option
from common.models.hf_folder import TEXT_FILES, TOKENIZER_FILES
from korean_llm.compat.hf_tokenizer import BYTES, write_tokenizer
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.tokenizer import EOS, PAD, SPECIAL, UNK, Pieces, TokenizerJson, Vocabulary, open_vocabulary
from korean_llm.settings import SAMPLING

if TYPE_CHECKING:
    from torch import Tensor

    from common.models.config import DecoderConfig

DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "fp32": "float32", "bf16": "bfloat16"}
# In training a document starts after </s>, and <s> never occurs.
IDS = {"bos_token_id": EOS, "eos_token_id": EOS, "pad_token_id": PAD}


@dataclass(frozen=True)
class ExportSettings:
    """Flags."""

    checkpoint: Path = option(
        REQUIRED, "A checkpoint, or a run's folder for its newest.", value="DIR", aliases=["--model"]
    )
    output: Path = option(REQUIRED, "A new or empty folder.", value="DIR", aliases=["--output_dir"])
    tokenizer: Path | None = option(None, "The tokenizer.model or its folder. Default: as for generate.")
    dtype: str = option("float32", "The type of the saved weights.", choices=DTYPES)
    overwrite: bool = overwrite_option("an earlier export")


def _is_export(path: Path) -> bool:
    """A folder that holds anything else, such as a model card, is not replaced."""
    patterns = ("model.safetensors", *TEXT_FILES, *TOKENIZER_FILES, "additional_chat_templates", *FILES)
    has_weights = (path / "model.safetensors").is_file()
    return has_weights and all(any(map(file.match, patterns)) for file in path.iterdir())


def llama_config(config: DecoderConfig, length: int, dtype: str) -> dict[str, Any]:
    """The contents of config.json for a context of `length` tokens."""
    from common.models import hf

    return {**hf.config_json(config), "max_position_embeddings": length, "torch_dtype": dtype, **IDS}


def _start_id(vocabulary: Vocabulary) -> int:
    return vocabulary.eos if vocabulary.bos is None else vocabulary.bos


def _special_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """The token of each role that the tokenizer has one for."""
    roles = {"pad_token": PAD, "unk_token": UNK}
    pieces = vocabulary.pieces()
    tokens = {role: SPECIAL[index] for role, index in roles.items() if SPECIAL[index] in pieces}
    return {**tokens, "bos_token": pieces[_start_id(vocabulary)], "eos_token": pieces[vocabulary.eos]}


def _special_ids(vocabulary: Vocabulary) -> dict[str, int | None]:
    """`IDS` for this tokenizer, as a tokenizer.json may number its special tokens in another way."""
    pieces = vocabulary.pieces()
    pad = pieces.index(SPECIAL[PAD]) if SPECIAL[PAD] in pieces else None
    return {"bos_token_id": _start_id(vocabulary), "eos_token_id": vocabulary.eos, "pad_token_id": pad}


def export_tokenizer(vocabulary: Vocabulary, folder: Path, length: int) -> int:
    """Writes the tokenizer's files, and returns its vocabulary size, which byte pieces may have grown."""
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": length,
        "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 would add token_type_ids
        **_special_tokens(vocabulary),
        "add_bos_token": vocabulary.bos is not None,
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
    }
    if isinstance(vocabulary, TokenizerJson) and vocabulary.size > vocabulary.own_size:
        added = vocabulary.model.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added.items()}
    write_json(folder / "tokenizer_config.json", config)
    if isinstance(vocabulary, Pieces):
        return write_tokenizer(vocabulary, folder)
    log.note(f"{vocabulary.path} is copied as it is. llama.cpp needs byte pieces: for those, pass the tokenizer.model.")
    shutil.copyfile(vocabulary.path, folder / "tokenizer.json")
    return vocabulary.size


def _with_byte_rows(table: Tensor, first: int) -> Tensor:
    """The table with rows for the byte pieces, whose ids start at `first`, as far as it has none to spare.

    A new row is the mean row. But nearly every <unk> of training was a newline, so the newline gets that row.
    """
    import torch

    rows = table.mean(0).repeat(BYTES, 1)
    rows[ord("\n")] = table[UNK]
    return torch.cat([table, rows[len(table) - first :]])


def main(argv: Sequence[str] | None = None) -> None:
    given = Parser("korean_llm.export", __doc__, ExportSettings, GgufFlags).read(argv)
    settings = build(ExportSettings, given)
    gguf_flags = build(GgufFlags, given)
    output = settings.output
    inputs = [settings.checkpoint, settings.tokenizer]
    check_output(output, "--output", _is_export, overwrite=settings.overwrite, inputs=inputs)

    import torch

    from common.models import hf
    from korean_llm.compat import names
    from korean_llm.compat.checkpoint import describe, locate, read_model, tokenizer_of, with_context

    source = locate(settings.checkpoint)
    vocabulary = open_vocabulary(settings.tokenizer, source, settings.checkpoint)
    check_output(output, "--output", _is_export, overwrite=True, inputs=[vocabulary.path])
    require_same(Fingerprint.of_tokenizer(vocabulary), tokenizer_of(settings.checkpoint), log.note)
    config, weights, length = read_model(settings.checkpoint)
    if vocabulary.size > config.vocab_size:
        raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but the model has {config.vocab_size}.")
    if config.ffn_eps:
        log.note(
            f"This model's feed-forward norms use epsilon {config.ffn_eps:g} and the others {config.eps:g}. Llama has "
            f"one, so {config.eps:g} is written, and logits will differ slightly."
        )

    # A model from Hugging Face keeps its own config, and with its own tokenizer all of that tokenizer's files.
    _, _, hf_config = describe(source)
    has_own_files = hf_config is not None and (source / "tokenizer_config.json").is_file()
    dtype_name = DTYPES[settings.dtype]
    with atomic(output.resolve(), folder=True) as folder:
        size = vocabulary.size if has_own_files else export_tokenizer(vocabulary, folder, length)
        if size > vocabulary.size:
            log.note(f"{BYTES} byte pieces are added, which spell the text that was <unk> in training.")
            config = replace(config, vocab_size=max(config.vocab_size, size))
            for name in weights.keys() & {"embedding.weight", "head.weight"}:
                weights[name] = _with_byte_rows(weights[name], vocabulary.size)
        dtype = getattr(torch, dtype_name)
        cast = {name: tensor.to(dtype) for name, tensor in weights.items()}
        hf.write_weights(folder, config, cast, whole=True)  # as the original's loader needs it
        ids = _special_ids(vocabulary)
        if hf_config:
            write_json(folder / "config.json", names.updated_config(hf_config, config, length, dtype_name))
        else:
            write_json(folder / "config.json", {**llama_config(config, length, dtype_name), **ids})
        if has_own_files:
            with_context(source, length).write_tokenizer(folder)
        else:
            write_json(folder / "generation_config.json", {**ids, "do_sample": True, **SAMPLING})
        add_gguf(folder, gguf_flags)
    log.say(f"Wrote {output}.")
    check_gguf(output, gguf_flags)


if __name__ == "__main__":
    run_command(main)
