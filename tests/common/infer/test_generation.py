"""The generation engine, against whole passes of the plain model."""

import random
from dataclasses import replace

import pytest
import torch

from common.cli.errors import UserError
from common.infer.cpu_step import CpuStep
from common.infer.generation import Engine, Request
from common.infer.kv_cache import KVCache
from common.infer.sampling import Automaton, Sampling, sample
from common.models.config import DecoderConfig, Yarn
from common.models.fused_decoder import FP32, load_decoder
from common.models.reference import Decoder
from quintet_kernels import cpu

CONFIG = DecoderConfig(31, 32, 2, 4, 2, 8, 48, init_std=0.2, qkv_bias=True, tied=False)
GREEDY = Sampling(temperature=0)
STOP = 5


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32 weights", "16-bit weights"])
def models(request):
    torch.manual_seed(0)
    weights = {name: torch.randn_like(w).mul(0.3).to(request.param) for name, w in Decoder(CONFIG).state_dict().items()}
    return load_decoder(CONFIG, weights), load_decoder(CONFIG, weights, plan=FP32)


@pytest.fixture(params=[1, 16], ids=["a sync a step", "as on a GPU"])
def steps_per_sync(request, monkeypatch):
    monkeypatch.setattr(Engine, "steps_per_sync", request.param)


def requests(count=9):
    rng = random.Random(1)
    prompts = [[rng.randrange(31) for _ in range(rng.randint(1, 12))] for _ in range(count)]
    return [Request(prompt, rng.randint(1, 40), seed, rng.choice([0, 7])) for seed, prompt in enumerate(prompts)]


@torch.no_grad()
def one_by_one(plain, request, sampling):
    rng, new = random.Random(request.seed), []
    while len(new) < request.max_new_tokens and STOP not in new:
        ids = torch.tensor([[*request.prompt, *new]])
        logits = plain(ids)[:, -1]
        if len(new) < request.min_new_tokens:
            logits[0, STOP] = -torch.inf
        seen = torch.zeros(1, 31, dtype=torch.bool).scatter_(1, ids, True)
        new.append(int(sample(logits, sampling, torch.tensor([rng.random()], dtype=torch.float64), seen)))
    return new


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.9, 10, 0.9, repetition_penalty=1.3)])
def test_each_reply_is_that_of_whole_passes_in_any_batch(models, steps_per_sync, sampling):
    plain, fused = models
    expected = [one_by_one(plain, request, sampling) for request in requests()]
    for rows in (1, 4):
        assert list(Engine(fused, rows, sampling, [STOP]).complete(requests())) == expected
    engine = Engine(fused, 2, sampling, [STOP])
    assert [list(engine.stream(request)) for request in requests()] == expected


@pytest.mark.parametrize("form", ["ids", "embeddings", "chosen on the host"])
def test_a_dialogue_goes_on_from_its_cached_prefix(models, steps_per_sync, form):
    plain, fused = models

    def dialogue(ids):
        for _ in range(3):
            ids = [*ids, 7, 8]
            request = Request(ids, 6, choose=(lambda logits: int(logits.argmax())) if "host" in form else None)
            expected = one_by_one(plain, request, GREEDY)
            if form == "embeddings":
                request = Request(fused.embed(torch.tensor(ids)).detach(), 6, reused=len(ids) - 2)
            assert (yield request) == expected
            ids += expected
        return ids[0]

    assert list(Engine(fused, 2, GREEDY, [STOP]).run_in_order(dialogue([n]) for n in range(5))) == list(range(5))


def test_an_automaton_makes_codebooks_take_turns(models, steps_per_sync):
    books = torch.arange(31) // 10  # the last id belongs to none
    allowed = books == torch.arange(3)[:, None]
    automaton = Automaton(allowed, next_state=((torch.arange(3) + 1) % 3)[:, None].expand(3, 31))
    engine = Engine(models[1], 2, Sampling(), [], automaton=automaton)
    for start, ids in enumerate(engine.complete(Request([1], 20, state=start) for start in range(3))):
        assert [token // 10 for token in ids] == [(start + place) % 3 for place in range(20)]


def test_a_repeated_token_is_drawn_again_from_all_tokens(models):
    logits = torch.tensor([0.5, 0.3, 0.2] + [1e-20] * 28).log()
    sampling = Sampling(top_k=1, repetition_window=1, repetition_share=1)
    engine = Engine(models[1], 50, sampling, [], head=lambda hidden: logits.expand(len(hidden), -1))
    replies = torch.tensor(list(engine.complete(Request([1], 40, seed, seen=[]) for seed in range(50))))
    before, after = replies[:, :-1], replies[:, 1:]
    assert not replies[:, 0].any() and not after[before != 0].any()
    shares = after[before == 0].bincount() / (before == 0).sum()
    torch.testing.assert_close(shares, torch.tensor([0.5, 0.3, 0.2]), atol=0.04, rtol=0)


def test_outputs_that_are_not_finite_are_an_error(models, steps_per_sync):
    models[1].norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        list(Engine(models[1], 1, Sampling(), []).stream(Request([1], 20)))


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="FBGEMM needs x86")
def test_only_a_weight_that_loses_nothing_is_packed():
    weight, x = torch.randn(40, 24) * 0.02, torch.randn(3, 24)
    assert cpu.packed_in_16_bits(weight) is None
    weight = weight.bfloat16().float()
    assert cpu.packed_in_16_bits(weight * 2**30) is None
    assert cpu.packed_in_16_bits(weight) is not None
    torch.testing.assert_close(cpu.decoding_linear(weight, None)(x), x @ weight.T)


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True},
        {"out_bias": True, "ffn_bias": True, "ffn_eps": 0.1},
        {"layers_without_rope": (1,), "yarn": Yarn(4, 8, 1.2)},
    ],
    ids=["qk norm", "biases", "rope"],
)
def test_the_cpus_own_step_is_the_plain_model(options):
    config = replace(CONFIG, **options)
    weights = {name: torch.randn_like(weight) * 0.3 for name, weight in Decoder(config).state_dict().items()}
    fused, ids = load_decoder(config, weights, plan=FP32), torch.randint(31, (2, 9))
    cache = KVCache(fused, 2, 9)
    stepped = torch.stack([cache.step(column) for column in ids.T], dim=1)
    assert isinstance(cache.run_step, CpuStep)
    with torch.no_grad():
        torch.testing.assert_close(fused.logits(stepped), load_decoder(config, weights)(ids))
