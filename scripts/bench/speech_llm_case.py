"""Qwen2-0.5B with the speaker encoder, at the config's batch of 5,000 frames, on clips of 2 to 12 seconds."""

from __future__ import annotations

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from common.data.sampler import load_batches, steps_from, to_device
from scripts.bench.case import Case, Contender, Stepper
from scripts.demos.speech_llm_data import LETTERS, TINY, write_qwen, write_utterance
from speech_llm.compat.report import utterances
from speech_llm.data.cache import Indexer, open_index
from speech_llm.data.sampler import BucketSampler
from speech_llm.data.selection import Utterances
from speech_llm.data.sources import expand
from speech_llm.infer.loading import Setup
from speech_llm.models.model import SpeechModel
from speech_llm.recipe import train
from speech_llm.settings import Settings, read_settings

QWEN2 = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
COPIES = 20  # of each clip, as links: no epoch may end, with its validation and checkpoint, while the clock runs


@dataclass(frozen=True)
class Size:
    qwen: Mapping[str, Any]
    config: str
    clips: int
    speech_tokens: tuple[int, int]
    workers: int


def _settings(size: Size, folder: Path, *more: str) -> Settings:
    rng = random.Random(0)
    for number in range(size.clips):
        tokens = rng.choices(range(64), k=rng.randint(*size.speech_tokens))
        text = "".join(rng.choices(LETTERS, k=max(1, len(tokens) // 7)))
        write_utterance(folder / "corpus" / f"low_{number}.wav", text, tokens, "low", number)
    for path, copy in itertools.product(list((folder / "corpus").iterdir()), range(1, COPIES)):
        path.with_name(f"{copy}{path.name}").symlink_to(path.name)
    write_qwen(folder / "qwen", size.qwen)
    values = {
        "config": size.config,
        "train_data": folder / "corpus",
        "cv_data": folder / "corpus" / "low_0.wav",
        "qwen_pretrain_path": folder / "qwen",
        "model_dir": folder / "run",
        "num_workers": size.workers,
        "comet_disabled": True,
    }
    return read_settings([*(word for name, x in values.items() for word in (f"--{name}", str(x))), *more])


def _ours(size: Size, more: tuple[str, ...], device: torch.device, folder: Path) -> Stepper:
    steps = train(_settings(size, folder, *more))
    return lambda: utterances(next(steps))


def _transformers(
    size: Size, device: torch.device, folder: Path, tuned: bool = False, compiled: bool = False
) -> Stepper:
    """It gets our loader and speaker encoder. `tuned` leaves out the text head, and fuses the optimizer."""
    from transformers import AutoModelForCausalLM

    setup = Setup.of(_settings(size, folder).config)
    paths = Indexer(setup.tokenizer, True, folder / "cache").build(expand(str(folder / "corpus"), "the case"))
    data = BucketSampler(Utterances(open_index(paths), setup.hparams, setup.qwen.vocab_size), setup.hparams, 1)
    batches = load_batches(
        data.load, ((step.micro_batches[0], False) for step in steps_from(data, 0)), size.workers, device
    )
    qwen = AutoModelForCausalLM.from_pretrained(folder / "qwen", dtype=torch.float32, attn_implementation="sdpa")
    rest = SpeechModel(replace(setup.qwen, layers=0, vocab_size=1), setup.hparams.lm)
    model = torch.nn.ModuleList([qwen, rest]).to(device).train()
    for block in qwen.model.layers if compiled else ():
        block.compile(dynamic=True)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=tuned or None)

    def step() -> float:
        batch = to_device(next(batches), device)
        lengths = list(batch["sequences"].lengths)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            voices = rest.voices(batch["mels"], batch["frames"]).float()
            text = qwen.model.embed_tokens(batch["text"])
            packed = torch.cat([rest.llm_embedding.weight, voices, text, rest.speech_embedding(batch["speech"])])[
                batch["order"]
            ]
            targets = torch.full_like(batch["order"], -1).index_copy(0, batch["labelled"], batch["targets"])
            x, targets = (pad_sequence(list(one.split(lengths)), True, -1) for one in (packed, targets))
            mask = torch.arange(x.shape[1], device=device) < batch["sequences"].starts.diff()[:, None]
            if tuned:  # padding on the right needs no mask under causal attention
                h = qwen.model(inputs_embeds=x, use_cache=False).last_hidden_state
            else:
                h = qwen(inputs_embeds=x, attention_mask=mask, output_hidden_states=True).hidden_states[-1]
            loss = F.cross_entropy(rest.llm_decoder(h).flatten(0, 1).float(), targets.flatten(), ignore_index=-1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return len(lengths)

    return step


def cases(tiny: bool) -> dict[str, Case]:
    size = Size(TINY, "tiny", 50, (20, 60), 0) if tiny else Size(QWEN2, "config", 200, (50, 300), 4)
    peer = partial(_transformers, size)
    contenders = {
        "quintet": Contender(partial(_ours, size, ())),
        "transformers as the original runs it": Contender(peer),
        "transformers, no text head, fused AdamW": Contender(partial(peer, tuned=True)),
        "the same + compile": Contender(partial(peer, tuned=True, compiled=True)),
    }
    if not tiny:
        contenders["quintet, --cuda_graphs false"] = Contender(partial(_ours, size, ("--cuda_graphs", "false")))
        contenders["quintet, --precision fp8"] = Contender(partial(_ours, size, ("--precision", "fp8")))
    what = f"{'a tiny Qwen2' if tiny else 'Qwen2-0.5B'} and the speaker encoder, one batch of the preset {size.config}"
    return {"speech_llm": Case(what, "utterances", contenders)}
