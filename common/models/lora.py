"""LoRA on the decoder: a frozen weight W acts as W + scale * B A, where only the thin A and B train.

Modules are chosen by their Hugging Face names. q, k and v each get an adapter of their own, although their frozen
weights are the rows of one matrix here; so do gate and up. r rank, D hidden size, V vocabulary.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quintet_kernels as qk
from common.cli.errors import UserError, nearest
from common.cli.options import LoraOptions
from common.models import hf
from common.models.config import DecoderConfig
from common.models.fused_decoder import build_decoder
from common.models.reference import Decoder
from quintet_kernels import Plan

FLOPS_SHARE = 2 / 3  # of full training: a frozen weight needs two of its three matmuls
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
# swift's names for kinds of modules.
GROUPS = {"all-linear": r".*_proj", "all-embedding": re.escape(EMBEDDING), "all-norm": r".*norm"}


@dataclass(frozen=True)
class Lora:
    """What trains beside the frozen base."""

    targets: tuple[str, ...]  # the linear layers that get an adapter, such as model.layers.0.self_attn.q_proj
    rank: int = 8
    alpha: float = 32.0
    dropout: float = 0.05  # on each adapter's input
    rslora: bool = False
    saved: tuple[str, ...] = ()  # the modules that train whole
    tokens: tuple[int, ...] = ()  # the ids whose rows of the embedding and the head train

    @staticmethod
    def of(options: LoraOptions, config: DecoderConfig) -> Lora:
        """The adapters that the flags ask for."""
        return Lora(
            targets=find_modules(config, options.target_modules, "--target_modules"),
            rank=options.lora_rank,
            alpha=options.lora_alpha,
            dropout=options.lora_dropout,
            rslora=options.use_rslora,
        )

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def token_tables(self, config: DecoderConfig) -> list[str]:
        """The tables of which only the rows of `tokens` train."""
        tables = [EMBEDDING] if config.tied else [EMBEDDING, HEAD]
        return [table for table in tables if self.tokens and table not in self.saved]

    def describe(self) -> str:
        parts = [f"rank {self.rank}, scale {self.scale:g}, dropout {self.dropout:g}, on {len(self.targets)} layers"]
        if self.saved:
            parts.append(f"trained whole: {', '.join(dict.fromkeys(map(short_name, self.saved)))}")
        if self.tokens:
            parts.append(f"the rows of {len(self.tokens):,} tokens train")
        return "; ".join(parts)


class Place(NamedTuple):
    """Where a Hugging Face module's weight lies: from row `start` of our module `ours`."""

    ours: str
    start: int
    shape: tuple[int, ...]


def short_name(module: str) -> str:
    return module.rpartition(".")[2]


def places(config: DecoderConfig) -> dict[str, Place]:
    """The place of each module that has a weight."""
    found = {}
    for name, parts in hf.layout(config).pieces.items():
        start = 0
        for part, shape in parts.items():
            if part.endswith(".weight"):
                found[part.removesuffix(".weight")] = Place(name.removesuffix(".weight"), start, shape)
            start += shape[0]
    return found


def find_modules(config: DecoderConfig, names: Sequence[str], flag: str) -> tuple[str, ...]:
    """The modules whose names end in one of `names`, or that are of one of the GROUPS."""
    modules = list(dict.fromkeys([*places(config), HEAD]))
    chosen: set[str] = set()
    for name in names:
        pattern = GROUPS.get(name, rf"(.*\.)?{re.escape(name)}")
        matches = [module for module in modules if re.fullmatch(pattern, module)]
        if not matches:
            known = {*GROUPS, *map(short_name, modules)}
            raise UserError(f"{flag}: the model has no module {name}.{nearest(name, known)}")
        chosen.update(matches)
    return tuple(module for module in modules if module in chosen)


def require_whole_matrices(config: DecoderConfig, modules: Sequence[str], what: object) -> None:
    """The rows of a stacked matrix cannot be frozen apart."""
    where = places(config)
    chosen = {where[module].ours: module for module in modules}
    for module, place in where.items():
        if place.ours in chosen and module not in modules:
            raise UserError(f"{what}: {chosen[place.ours]} shares one matrix with {module}. Name both, or neither.")


def check(config: DecoderConfig, lora: Lora, what: object) -> None:
    """Refuses what cannot be built. `what` names the flags or the file that asked for it."""
    for module in lora.targets:
        if not module.endswith("_proj"):
            advice = f"--modules_to_save {short_name(module)} trains it whole"
            raise UserError(f"{what}: an adapter on {module} is not implemented; {advice}.")
    require_whole_matrices(config, lora.saved, what)
    if any(not 0 <= token < config.vocab_size for token in lora.tokens) or len(set(lora.tokens)) < len(lora.tokens):
        raise UserError(f"{what}: the ids of trainable tokens must be distinct, and below {config.vocab_size:,}.")


class Adapter(nn.Module):
    """A [r, inputs] and B [outputs, r] of one linear layer. B starts at zero, so the model starts as its base."""

    def __init__(self, place: Place, lora: Lora) -> None:
        super().__init__()
        outputs, inputs = place.shape
        self.start = place.start
        self.lora = lora
        self.a = nn.Parameter(self.initial_weight(".a", torch.Size([lora.rank, inputs])))
        self.b = nn.Parameter(self.initial_weight(".b", torch.Size([outputs, lora.rank])))

    def initial_weight(self, name: str, shape: torch.Size) -> Tensor:
        bound = 1 / math.sqrt(shape[1])  # as torch starts a linear layer
        return torch.empty(shape).uniform_(-bound, bound) if name.endswith(".a") else torch.zeros(shape)

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(x, self.lora.dropout, self.training)
        return self.lora.scale * F.linear(F.linear(x, self.a), self.b)

    @property
    def operands(self) -> qk.Adapter:
        """For the fused decoder, whose ops compute the adapter themselves."""
        dropout = self.lora.dropout if self.training else 0.0
        return qk.Adapter(self.a, self.b, self.start, self.lora.scale, dropout)


class TokenRows(nn.Module):
    """Rows [tokens, D] that train, and stand in for those of a frozen embedding or head."""

    ids: Tensor
    slots: Tensor  # [V]: each token's row here, or -1

    def __init__(self, tokens: Sequence[int], config: DecoderConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(tokens), config.hidden_size))
        ids = torch.tensor(tokens, device="cpu")
        slots = torch.full((config.vocab_size,), -1, device="cpu")
        slots[ids] = torch.arange(len(ids), device="cpu")
        self.register_buffer("ids", ids, persistent=False)
        self.register_buffer("slots", slots, persistent=False)

    def forward(self, ids: Tensor, embedded: Tensor) -> Tensor:
        """`embedded` [N, D], with the rows of the tokens that train replaced."""
        slots = self.slots[ids]
        return torch.where(slots[..., None] >= 0, F.embedding(slots.clamp_min(0), self.weight), embedded)


def _add_adapters(layer: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """A linear layer's forward hook. Each adapter adds to its own columns of the output."""
    for adapter in layer.adapters.values():
        columns_after = y.shape[-1] - adapter.start - len(adapter.b)
        y = y + F.pad(adapter(inputs[0]), (adapter.start, columns_after))
    return y


def _replace_token_rows(embedding: Any, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
    """The embedding's forward hook."""
    return embedding.token_rows(inputs[0], embedded)


class _PlainDecoder(Decoder):
    """The plain decoder, whose head also uses the rows that train."""

    def logits(self, h: Tensor) -> Tensor:
        logits = super().logits(h)
        rows = getattr(self.embedding if self.head is None else self.head, "token_rows", None)
        return logits if rows is None else logits.index_copy(-1, rows.ids, F.linear(h, rows.weight).float())


def adapted(config: DecoderConfig, lora: Lora, plan: Plan, activation_checkpointing: bool = False) -> Decoder:
    """A decoder with new adapters, whose other weights are still to be loaded.

    The fused decoder holds its frozen matrices in the plan's type. The plain one holds all in fp32.
    """
    if plan.fp8:
        raise UserError("LoRA in FP8 is not implemented. Use --precision bf16.")
    with torch.device("meta"):  # a large base would not fit in fp32
        model = _PlainDecoder(config) if plan.plain else build_decoder(config, plan)
    model.activation_checkpointing = activation_checkpointing
    where = places(config)
    saved = {where[module].ours for module in lora.saved}
    for name, param in list(model.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        trains = owner in saved
        dtype = torch.float32 if trains or param.ndim == 1 or plan.plain else plan.dtype
        allocated = nn.Parameter(torch.empty(param.shape, dtype=dtype), requires_grad=trains)
        setattr(model.get_submodule(owner), attribute, allocated)

    layer: Any
    for module in lora.targets:
        layer = model.get_submodule(where[module].ours)
        if not hasattr(layer, "adapters"):
            layer.adapters = nn.ModuleDict()
            layer.register_forward_hook(_add_adapters)
        layer.adapters[short_name(module)] = Adapter(where[module], lora)
    for table in lora.token_tables(config):
        layer = model.get_submodule(where[table].ours)
        layer.token_rows = TokenRows(lora.tokens, config)
        if table == EMBEDDING:
            layer.register_forward_hook(_replace_token_rows)
    return model


def adapter_name(module: str, place: Place) -> str:
    """Ours for the adapter of a Hugging Face module. Its tensors are NAME.a and NAME.b."""
    return f"{place.ours}.adapters.{short_name(module)}"


def token_rows_name(place: Place) -> str:
    return f"{place.ours}.token_rows.weight"


def split_base(config: DecoderConfig, lora: Lora, base: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], ...]:
    """The base's weights that stay frozen, and the first values of the saved modules and the token rows."""
    where = places(config)
    saved = {where[module].ours for module in lora.saved}
    frozen = {name: tensor for name, tensor in base.items() if name.rpartition(".")[0] not in saved}
    trained = {name: tensor for name, tensor in base.items() if name not in frozen}
    for table in lora.token_tables(config):
        trained[token_rows_name(where[table])] = base[f"{where[table].ours}.weight"][list(lora.tokens)]
    return frozen, trained


def merged(
    config: DecoderConfig,
    lora: Lora,
    base: Mapping[str, Tensor],
    trained: Mapping[str, Tensor],
    dtype: torch.dtype = torch.float32,
) -> dict[str, Tensor]:
    """The plain model's weights that compute what the adapted one does. Sums are in fp32, and rounded once."""
    where = places(config)
    weights = {name: trained.get(name, tensor).to(dtype, copy=True) for name, tensor in base.items()}
    for module in lora.targets:
        place = where[module]
        adapter = adapter_name(module, place)
        rows = slice(place.start, place.start + place.shape[0])
        change = trained[f"{adapter}.b"].float() @ trained[f"{adapter}.a"].float()
        weights[f"{place.ours}.weight"][rows] = base[f"{place.ours}.weight"][rows].float() + lora.scale * change
    for table in lora.token_tables(config):
        weights[f"{where[table].ours}.weight"][list(lora.tokens)] = trained[token_rows_name(where[table])].to(dtype)
    return weights


def activation_bytes(config: DecoderConfig, lora: Lora, tokens: int, activation_checkpointing: bool) -> int:
    """What the adapters add to a micro-batch's peak: a byte for each input that dropout sees."""
    if not lora.dropout:
        return 0
    where = places(config)
    masks = tokens * sum(where[module].shape[1] for module in lora.targets)
    return masks // config.layers if activation_checkpointing else masks
