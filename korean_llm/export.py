"""Writes a checkpoint as a Llama folder, for transformers, vLLM and llama.cpp's converter."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.cli import log
from common.cli.errors import UserError, run_command
from common.cli.flags import REQUIRED, option, parse
from common.io.files import atomic, write_json
from korean_llm.data.tokenizer import BOS, EOS, PAD, SPECIAL, UNK, Pieces, Vocabulary, open_vocabulary
from korean_llm.formats.hf_tokenizer import write_tokenizer

if TYPE_CHECKING:
    from common.models.decoder import DecoderConfig

IDS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}


@dataclass(frozen=True)
class Settings:
    """Flags."""

    checkpoint: Path = option(REQUIRED, "A checkpoint, or a run's folder for its newest.")
    output: Path = option(REQUIRED, "A new or empty folder.")
    tokenizer: Path | None = option(None, "The tokenizer.model or its folder (default: tokenizer/korean_sp).")
    dtype: str = option("float32", "The type of the saved weights.", choices=("float32", "bfloat16"))


def llama_config(c: DecoderConfig, length: int, dtype: str) -> dict[str, Any]:
    """The contents of config.json for the decoder config `c` and a context of `length` tokens."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": c.vocab_size,
        "hidden_size": c.width,
        "intermediate_size": c.hidden,
        "num_hidden_layers": c.layers,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": length,
        "rms_norm_eps": c.eps,
        "rope_theta": c.rope_theta,
        "attention_bias": c.qkv_bias,
        "mlp_bias": c.ffn_bias,
        "tie_word_embeddings": c.tied,
        "torch_dtype": dtype,
        **IDS,
    }


def export_tokenizer(vocabulary: Vocabulary, folder: Path, length: int) -> int:
    """Writes the tokenizer's files, and returns its vocabulary size, which byte pieces may have grown."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": length,
        "pad_token": SPECIAL[PAD],
        "bos_token": SPECIAL[BOS],
        "eos_token": SPECIAL[EOS],
        "unk_token": SPECIAL[UNK],
        "add_bos_token": False,
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", config)
    if isinstance(vocabulary, Pieces):
        return write_tokenizer(vocabulary, folder)
    log.note(f"{vocabulary.path} is copied as it is. llama.cpp needs byte pieces: for those, pass the tokenizer.model.")
    shutil.copyfile(vocabulary.path, folder / "tokenizer.json")
    return vocabulary.size


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(Settings, "korean_llm.export", __doc__, argv)
    output = settings.output
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {output} exists and is not an empty folder.")
    vocabulary = open_vocabulary(settings.tokenizer)

    import torch

    from common.models import hf
    from korean_llm.formats.checkpoint import read_model

    config, weights, length = read_model(settings.checkpoint)
    if vocabulary.size > config.vocab_size:
        raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but the model has {config.vocab_size}.")
    if config.ffn_eps:
        log.note(
            f"This model's feed-forward norms use epsilon {config.ffn_eps:g} and the others {config.eps:g}. Llama has "
            f"one, so {config.eps:g} is written, and logits will differ slightly."
        )

    with atomic(output.resolve(), folder=True) as folder:
        added = export_tokenizer(vocabulary, folder, length) - config.vocab_size
        if added > 0:
            log.note(f"{added} untrained rows, each the mean embedding, are added for llama.cpp's byte pieces.")
            config = replace(config, vocab_size=config.vocab_size + added)
            for name in weights.keys() & {"embedding.weight", "head.weight"}:
                new_rows = weights[name].mean(0).expand(added, -1)
                weights[name] = torch.cat([weights[name], new_rows])
        dtype = getattr(torch, settings.dtype)
        hf.write_weights(folder, config, {name: tensor.to(dtype) for name, tensor in weights.items()})
        write_json(folder / "config.json", llama_config(config, length, settings.dtype))
        write_json(folder / "generation_config.json", {**IDS, "do_sample": True, "temperature": 0.8, "top_p": 0.9})
    log.say(f"Wrote {output}.")


if __name__ == "__main__":
    run_command(main)
