"""DPO's reference model. Its log-probabilities never change, so they are computed before training, and cached.

The reference leaves the device before the model that trains is built. The cache has a folder for each reference, named
by a checksum of its weights, and in it a file for each part of the pairs, named by their tokens and the precision.
"""

from __future__ import annotations

import gc
import hashlib
import json
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.cli import log
from common.cli.errors import Stopped, UserError
from common.cli.flags import as_data
from common.cluster.signals import requeue
from common.data.cache import DiskCache
from common.data.held_out import file_digest
from common.data.sampler import chunks
from common.io import files
from common.models import hf, peft
from common.models.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFolder, weights_checksum
from common.models.lora import Lora
from common.models.model_folder import open_model
from common.models.weights import decoder_config
from common.train.engine import Engine
from common.train.job import Job
from common.train.run import Run
from common.train.setup import Setup, frozen_engine
from common.train.validation import forward_passes
from muse_sft.compat.korean_run import as_hf_folder
from muse_sft.data.pair_sampler import Pairs, Replies
from muse_sft.data.sampler import make_packs
from muse_sft.settings import Flags
from muse_sft.tuning import Tuning

PART_PAIRS = 256  # a stopped pass goes on after its last whole part
CHECK_BYTES = 8


def _require_same_tokens(reference: ModelFolder, policy: ModelFolder) -> None:
    ours = policy.tokenizer().get_vocab()
    for token, token_id in reference.tokenizer().get_vocab().items():
        if ours.get(token) != token_id:
            raise UserError(
                f"the reference {reference.adapter or reference.path} has another tokenizer than --model: its token "
                f"{token_id} is {token!r}. DPO compares the two models' probabilities of the same ids."
            )


def _reference_folder(policy: ModelFolder, flags: Flags) -> ModelFolder:
    """As in swift, the default is the model that training starts from, but without the adapter of --adapters."""
    assert flags.rlhf
    if not (flags.rlhf.ref_model or flags.rlhf.ref_adapters or flags.data.adapters):
        return policy
    reference = open_model(as_hf_folder(flags.rlhf.ref_model or str(policy.path)), flags.rlhf.ref_adapters)
    _require_same_tokens(reference, policy)
    assert flags.data.max_length
    hf.require_within_window(reference.config, flags.data.max_length, "--max_length", reference.path)
    # It gets rows for new tokens, as the policy did.
    return reference.with_json("config.json", vocab_size=max(reference.size("vocab_size"), policy.size("vocab_size")))


@dataclass(frozen=True)
class Reference:
    tuning: Tuning  # built as the policy is, so that both round alike, and the first loss is ln 2

    @staticmethod
    def of(policy: Tuning, flags: Flags) -> Reference:
        model = _reference_folder(policy.model, flags)
        config = decoder_config(model)
        adapters = None
        if policy.lora:
            adapters = peft.read_adapter(model.adapter, config)[0] if model.adapter else Lora(targets=())
        return Reference(Tuning(model, config, policy.seed, adapters))

    @property
    def name(self) -> str:
        model = self.tuning.model
        return str(model.adapter or model.hub_id or model.path)

    @cached_property
    def checksum(self) -> str:
        """Of every weight, and of all else that decides its output. The seed draws the rows of new tokens."""
        model = self.tuning.model
        adapter = [file_digest(model.adapter / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if model.adapter]
        has_new_rows = self.tuning.config.vocab_size > hf.read_config(model.path)[0].vocab_size
        facts = [weights_checksum(model.path), adapter, as_data(self.tuning.config), has_new_rows and self.tuning.seed]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def _sealed(values: bytes) -> bytes:
    return values + hashlib.sha256(values).digest()[:CHECK_BYTES]


def _is_whole(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return len(content) > CHECK_BYTES and content == _sealed(content[:-CHECK_BYTES])


def _log_probs(replies: Replies) -> tuple[Tensor, dict[str, Tensor]]:
    return replies.log_probs, {}


@dataclass
class ReferencePass:
    """All ranks must make the same calls."""

    run: Run
    job: Job  # whose model is the reference
    setup: Setup
    folder: Path
    batch_tokens: int
    engine: Engine | None = None  # built only if a part is missing

    def _compute(self, pairs: Pairs, part: Sequence[int]) -> NDArray[np.float32]:
        """The log-probabilities [2, len(part)]. The batches do not depend on the number of ranks."""
        self.engine = self.engine or frozen_engine(self.run, self.job, self.setup)
        world = self.run.world
        batches = make_packs(pairs.rows.lengths[part].tolist(), self.batch_tokens)
        load = replace(pairs, loss=_log_probs, nll_on_prompt=False).load
        outputs = forward_passes(self.engine, [[part[at] for at in batch] for batch in batches], load, max_workers=0)
        own = [log_probs.cpu().numpy() for _, (log_probs, _) in outputs]

        values = np.zeros((2, len(part)), "<f4")
        for rank, results in enumerate(self.run.group.gather(own)):
            for batch, log_probs in zip(batches[rank :: world.size], results):
                values[:, batch] = log_probs
        if not np.isfinite(values).all():
            raise UserError("the reference's log-probabilities are not finite. Try --precision bf16 or fp32.")
        return values

    def _stop_if_asked(self) -> None:
        """Slurm's warning of the time limit is the one signal that is caught before training starts."""
        if any(self.run.group.gather(self.run.launch.signals.received)):
            how_to_go_on = self.run.group.on_main(lambda: requeue(signal.SIGUSR1))
            raise Stopped(f"Stopped by SIGUSR1; the reference's log-probabilities so far are saved. {how_to_go_on}")

    def _part(self, pairs: Pairs, part: Sequence[int], key: str) -> NDArray[np.float32]:
        cache = DiskCache(self.folder, _is_whole)
        on_main = self.run.group.on_main

        def write(values: NDArray[np.float32]) -> None:
            with cache.locked(), files.atomic(cache.path(key)) as temporary:
                temporary.write_bytes(_sealed(values.tobytes()))

        if not on_main(lambda: _is_whole(cache.path(key))):
            self._stop_if_asked()
            on_main(partial(write, self._compute(pairs, part)))
        content = on_main(cache.path(key).read_bytes)
        return np.frombuffer(content[:-CHECK_BYTES], "<f4").reshape(2, -1)

    def log_probs(self, pairs: Pairs) -> NDArray[np.float32]:
        """The reference's log-probability of each reply, [2, pairs]. Neither order nor repeats change the parts."""
        digests, firsts, copies = np.unique(pairs.rows.pairs["digest"], return_index=True, return_inverse=True)
        precision = f"{self.setup.plan.dtype} {self.setup.plan.fp8}".encode()
        parts = list(zip(chunks(firsts.tolist(), PART_PAIRS), chunks(list(digests), PART_PAIRS)))
        values = [np.zeros((2, 0), np.float32)]
        for part, part_digests in log.progress(parts, "Reference", len(parts)) if self.run.world.main else parts:
            key = hashlib.sha256(precision + np.array(part_digests, "<u8").tobytes()).hexdigest()[:24]
            values.append(self._part(pairs, part, key))
        return np.concatenate(values, axis=1)[:, copies]

    def free(self) -> None:
        self.engine = None
        gc.collect()  # FSDP2's hooks and the model hold each other
        torch.cuda.empty_cache()
