"""The two things that a scorecard asks of a model, log-likelihoods and replies, in batches that the ranks share."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from common.cli import log
from common.cluster.group import Group
from common.data import sampler
from common.infer.generation import Engine, Request
from common.infer.kv_cache import on_device
from common.infer.sampling import NOT_FINITE, Automaton, Sampler, Sampling, not_finite_error
from common.models.fused_decoder import FusedDecoder
from common.train.engine import Engine as TrainingEngine
from quintet_kernels import Rows, sdpa

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # a CPU wants its activations near its caches
SHARED_TOKENS = 2048  # of the continuations that follow one copy of their context
MAX_LOGIT_ROWS = 512


class Continuation(NamedTuple):
    """The `targets` are scored after the `context`. Neither is empty."""

    context: tuple[int, ...]
    targets: tuple[int, ...]


class Decoding(NamedTuple):
    sampling: Sampling
    stop_ids: Collection[int]
    known_ids: Collection[int]
    batch_size: int


class Runner(Protocol):
    """All ranks make the same calls, and get the whole result."""

    def log_likelihoods(self, items: Sequence[Continuation]) -> list[float]: ...

    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[list[int]]: ...


def _batches(numbers: Iterable[int], sizes: Sequence[int], limit: int) -> Iterator[list[int]]:
    """Runs of the numbers whose sizes add up to at most `limit`. A larger one is a batch by itself."""
    batch: list[int] = []
    total = 0
    for number in numbers:
        if batch and total + sizes[number] > limit:
            yield batch
            batch = []
            total = 0
        batch.append(number)
        total += sizes[number]
    if batch:
        yield batch


def _in_order(group: Group, own: dict[int, float], count: int) -> list[float]:
    results = {number: value for of_rank in group.gather(own) for number, value in of_rank.items()}
    return [results[number] for number in range(count)]


class WholeModel:
    """Each rank has the whole fused decoder. A question's context runs once for all of its choices."""

    def __init__(self, decoder: FusedDecoder, group: Group) -> None:
        self.decoder = decoder
        self.group = group
        self.device = decoder.norm.weight.device

    def log_likelihoods(self, items: Sequence[Continuation]) -> list[float]:
        by_context = defaultdict(list)
        for number, item in enumerate(items):
            by_context[item.context].append(number)
        lengths = [len(item.targets) - 1 for item in items]  # the last target is no input
        trees = [tree for numbers in by_context.values() for tree in _batches(numbers, lengths, SHARED_TOKENS)]
        sizes = [len(items[tree[0]].context) + sum(lengths[number] for number in tree) for tree in trees]
        batches = list(_batches(range(len(trees)), sizes, BATCH_TOKENS[self.device.type]))

        world = self.group.world
        own_batches = batches[world.rank :: world.size]
        own: dict[int, float] = {}
        for batch in log.progress(own_batches, "Batches", len(own_batches)) if world.main else own_batches:
            numbers = [number for index in batch for number in trees[index]]
            own.update(zip(numbers, self._score([[items[number] for number in trees[index]] for index in batch])))
        return _in_order(self.group, own, len(items))

    def _tree_mask(self, tree: Sequence[Continuation]) -> Tensor | None:
        """A token attends to the context, and to what comes before it in its own continuation."""
        if len(tree) == 1:
            return None
        lengths = [len(tree[0].context), *(len(item.targets) - 1 for item in tree)]
        branch = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(self.device)
        return ((branch == 0) | (branch == branch[:, None])).tril()

    def _score(self, trees: Sequence[Sequence[Continuation]]) -> list[float]:
        """One packed pass. Each tree is laid out as its context, and then its continuations one after the other."""
        ids: list[int] = []
        positions: list[int] = []
        predicting: list[int] = []  # the index of the input before each target
        sizes = []
        for tree in trees:
            context = tree[0].context
            start = len(ids)
            ids += context
            positions += range(len(context))
            for item in tree:
                inputs = item.targets[:-1]
                predicting += [start + len(context) - 1, *range(len(ids), len(ids) + len(inputs))]
                ids += inputs
                positions += range(len(context), len(context) + len(inputs))
            sizes.append(len(ids) - start)
        masks = [self._tree_mask(tree) for tree in trees]
        config = self.decoder.config

        def attend(layer: int, qkv: Tensor) -> Tensor:
            outputs = []
            for tree_qkv, mask in zip(qkv.split(sizes), masks):
                heads = tree_qkv.unflatten(1, (-1, config.head_size)).transpose(0, 1)[None]  # [1, H + 2G, T, K]
                q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
                outputs.append(sdpa(q, k, v, mask, causal=mask is None)[0].transpose(0, 1).flatten(1))
            return torch.cat(outputs)

        hidden = self.decoder.run_blocks(on_device(ids, self.device), on_device(positions, self.device), attend)
        items = list(itertools.chain.from_iterable(trees))
        targets = on_device([token for item in items for token in item.targets], self.device)
        _, losses, _ = self.decoder.cross_entropy(hidden[on_device(predicting, self.device)], targets, None)
        return [-float(part.sum()) for part in losses.cpu().double().split([len(item.targets) for item in items])]

    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[list[int]]:
        world = self.group.world
        own = requests[world.rank :: world.size]
        known = Automaton.of_ids(decoding.known_ids, self.decoder.config.vocab_size)
        rows = min(decoding.batch_size, len(own))
        engine = Engine(self.decoder, rows, decoding.sampling, decoding.stop_ids, automaton=known)
        by_rank = self.group.gather(list(engine.complete(own)))
        return [by_rank[number % world.size][number // world.size] for number in range(len(requests))]


class ThroughForward:
    """Any model in training, also a sharded one: FSDP2 gathers the weights only inside `forward`.

    So there is no KV cache, and each new token costs a pass over its whole sequence.
    """

    def __init__(self, engine: TrainingEngine) -> None:
        self.engine = engine
        self.group = engine.group

    def _inputs(self, sequences: Sequence[Sequence[int]], predicted: Sequence[int]) -> dict[str, object]:
        """Packed sequences, of which only the last `predicted` positions go through the head."""
        device = self.group.device
        ends = itertools.accumulate(map(len, sequences))
        labelled = [place for end, count in zip(ends, predicted) for place in range(end - count, end)]
        return {
            "ids": on_device([token for sequence in sequences for token in sequence], device),
            "sequences": Rows.of([len(sequence) for sequence in sequences]).to(device),
            "labelled": on_device(labelled, device),
        }

    def _score(self, items: Sequence[Continuation]) -> list[float]:
        counts = [len(item.targets) for item in items]
        inputs = self._inputs([item.context + item.targets[:-1] for item in items], counts)
        targets = on_device([token for item in items for token in item.targets], self.group.device)
        if len(items) == 1:  # it may be long, and with labels its logits never exist at once
            loss, _ = self.engine.forward({**inputs, "labels": targets})
            return [-float(loss)]
        chosen = self.engine.forward(inputs).log_softmax(1).gather(1, targets[:, None])
        return [float(part.sum()) for part in chosen.cpu().double().split(counts)]

    def log_likelihoods(self, items: Sequence[Continuation]) -> list[float]:
        # A target counts so much that a batch of several items has at most MAX_LOGIT_ROWS.
        limit = BATCH_TOKENS[self.group.device.type]
        sizes = [len(item.context) + len(item.targets) * limit // MAX_LOGIT_ROWS for item in items]
        batches = list(_batches(range(len(items)), sizes, limit))
        own: dict[int, float] = {}
        for batch, _ in sampler.shard(batches, self.group.world) if batches else ():
            own.update(zip(batch, self._score([items[number] for number in batch])))
        return _in_order(self.group, own, len(items))

    def _replies_of_batch(self, requests: Sequence[Request], decoding: Decoding) -> list[list[int]]:
        """A rank whose replies are whole goes on with one token as a dummy, as long as any other needs it."""
        device = self.group.device
        rngs = [random.Random(request.seed) for request in requests]
        replies: list[list[int]] = [[] for _ in requests]
        running = list(range(len(requests)))
        choose = None
        while self.group.sum(len(running))[0]:
            sequences = [[*map(int, requests[row].prompt), *replies[row]] for row in running] or [[0]]
            logits = self.engine.forward(self._inputs(sequences, [1] * len(sequences)))
            if not running:
                continue
            if choose is None:
                known = Automaton.of_ids(decoding.known_ids, logits.shape[1])
                choose = Sampler(decoding.sampling, len(requests), decoding.stop_ids, known, device)
                for row, sequence in enumerate(sequences):
                    choose.begin(row, sequence, state=0)
            uniforms = on_device([[rngs[row].random()] for row in running], device, torch.float64)
            tokens = choose(on_device(running, device), logits, uniforms, may_stop=None).tolist()
            if NOT_FINITE in tokens:
                raise not_finite_error()
            for row, token in zip(list(running), tokens):
                replies[row].append(token)
                if token in decoding.stop_ids or len(replies[row]) == requests[row].max_new_tokens:
                    running.remove(row)
        return replies

    def replies(self, requests: Sequence[Request], decoding: Decoding) -> list[list[int]]:
        world = self.group.world
        results = []
        for batch in sampler.chunks(requests, decoding.batch_size * world.size):
            by_rank = self.group.gather(self._replies_of_batch(batch[world.rank :: world.size], decoding))
            results += [by_rank[number % world.size][number // world.size] for number in range(len(batch))]
        return results
