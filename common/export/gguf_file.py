"""A Hugging Face folder as one GGUF file, written by llama.cpp's own `gguf` package."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from common.cli.errors import UserError
from common.export.gguf_tokenizer import GgufTokenizer
from common.models.config import DecoderConfig, Yarn
from common.models.hf_folder import ModelFolder
from common.models.layout import decoder_layout
from common.models.reference import rope_frequencies

TYPES = {"f16": Type.F16, "bf16": Type.BF16, "q8_0": Type.Q8_0}
BLOCK = "blk.{n}."
NAMES: dict[str, str | list[str]] = {
    "embedding": "token_embd.{kind}",
    "attn_norm": BLOCK + "attn_norm.{kind}",
    "qkv": [BLOCK + f"attn_{part}.{{kind}}" for part in "qkv"],
    "q_norm": BLOCK + "attn_q_norm.{kind}",
    "k_norm": BLOCK + "attn_k_norm.{kind}",
    "out": BLOCK + "attn_output.{kind}",
    "ffn_norm": BLOCK + "ffn_norm.{kind}",
    "gate_up": [BLOCK + "ffn_gate.{kind}", BLOCK + "ffn_up.{kind}"],
    "down": BLOCK + "ffn_down.{kind}",
    "norm": "output_norm.{kind}",
    "head": "output.{kind}",
}


def architecture(config: DecoderConfig) -> str:
    """llama.cpp's name for the model. Raises for an option that it would lose."""
    name = "llama"
    if config.qk_norm:
        name = "qwen3"
    elif config.qkv_bias and not config.out_bias:
        name = "qwen2"
    yarn = config.yarn
    usual_yarn = yarn and Yarn(yarn.factor, yarn.original_max_position_embeddings, 0.1 * math.log(yarn.factor) + 1)
    lost = {
        "layers without RoPE": config.layers_without_rope,
        "Qwen3 with biases": name == "qwen3" and config.qkv_bias,
        "Qwen with Llama 3's RoPE scaling": name != "llama" and config.rope_scaling,
        "YaRN with other than its default settings": yarn != usual_yarn,
    }
    for option, is_used in lost.items():
        if is_used:
            raise UserError(f"--gguf is not implemented for {option}. llama.cpp's converter may take the folder.")
    return name


def _write_sizes(writer: gguf.GGUFWriter, config: DecoderConfig, context: int) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_linear_factor:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_linear_factor)
    if config.yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.yarn.factor)
        writer.add_rope_scaling_orig_ctx_len(config.yarn.original_max_position_embeddings)


def _write_sampling(writer: gguf.GGUFWriter, model: ModelFolder) -> None:
    sampling = model.sampling
    writer.add_sampling_temp(sampling["temperature"])
    writer.add_sampling_top_k(sampling["top_k"])
    writer.add_sampling_top_p(sampling["top_p"])
    writer.add_sampling_min_p(0.0)  # which llama.cpp would turn on
    writer.add_sampling_penalty_repeat(sampling["repetition_penalty"])


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """RoPE pairs value i of a head with value i + K / 2 here, and in llama.cpp's Llama with value i + 1."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _tensors(config: DecoderConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    is_llama = architecture(config) == "llama"
    for name, tensor in decoder_layout(config, NAMES).to_theirs(weights).items():
        is_rotated = ".attn_q." in name or ".attn_k." in name
        yield name, _interleaved(tensor, config.head_size) if is_llama and is_rotated else tensor
    if config.rope_scaling:  # what each frequency is divided by
        yield "rope_freqs.weight", rope_frequencies(replace(config, rope_scaling=None)) / rope_frequencies(config)


def _type_of(name: str, tensor: Tensor, wanted: Type) -> Type:
    """Vectors stay fp32. Q8_0 has a scale for each 32 values of a row, so a matrix of another width gets fp16."""
    if tensor.ndim == 1:
        return Type.F32
    if wanted != Type.BF16 and tensor.abs().max() > torch.finfo(torch.float16).max:
        raise UserError(f"--gguf: {name} has values too large for fp16. Use --gguf bf16.")
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.shape[1] % block_size else wanted


def write_gguf(path: Path, model: ModelFolder, config: DecoderConfig, weights: Mapping[str, Tensor], kind: str) -> None:
    """`kind` is a key of TYPES."""
    writer = gguf.GGUFWriter(path, architecture(config))
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_sizes(writer, config, model.size("max_position_embeddings"))
    _write_sampling(writer, model)
    GgufTokenizer(model).write(writer)
    for name, tensor in _tensors(config, weights):
        stored_as = _type_of(name, tensor, TYPES[kind])
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
