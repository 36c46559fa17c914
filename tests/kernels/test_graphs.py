"""Models under CUDA graphs: on a GPU the real ones, and on a CPU the tape."""

import copy
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from common.models.lora import Lora, adapted
from quintet_kernels import Plan, Rows, accumulate_in_place, cached_weights, graphs
from quintet_kernels.attention import ATTENTION_IN_A_GRAPH
from quintet_kernels.choices import CUDNN_PADDED, TRITON
from quintet_kernels.graphs import sections
from speech_llm.compat.config import Lm
from speech_llm.models.fused import build_model
from tests.kernels.oracle import BF16, error
from tests.kernels.tape import taped

CONFIG = DecoderConfig(31, 32, 1, 2, 1, 16, 48, qkv_bias=True, qk_norm=True, init_std=0.2)
KERNELS = Plan(BF16, True)


@pytest.fixture(autouse=True)
def _recorder(device):
    with taped() if device.type == "cpu" else nullcontext():
        yield


def train(model, used, steps, loss_of):
    """Each step's losses, and the last one's gradients. The weights change between steps."""
    model = copy.deepcopy(model)
    losses = []
    for number, micro_batches in enumerate(steps):
        torch.manual_seed(number)
        model.zero_grad(set_to_none=False)
        with cached_weights(), accumulate_in_place():
            for batch in micro_batches:
                with graphs.using(used):
                    loss = loss_of(model, batch)
                    loss.backward()
                losses.append(loss.item())
        for param in model.parameters():
            param.data.mul_(1.25)
    return losses, {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


def packed_loss(model, lengths):
    ids = (torch.arange(sum(lengths)) * lengths[0]) % 31
    return model(ids, ids.roll(1), Rows.of(lengths).to(ids.device))[0]


def assert_same(found, expected, limit):
    assert found[0] == pytest.approx(expected[0], rel=limit)
    assert found[1].keys() == expected[1].keys()
    for name, grad in expected[1].items():
        assert error(found[1][name], grad) <= limit, name


def test_padded_rows_hold_the_real_ones_and_come_in_few_sizes():
    rng = random.Random(0)
    sizes = set()
    for _ in range(300):
        lengths = [rng.randint(60, 350) for _ in range(rng.randint(7, 10))]
        padded, longest = graphs.padded_rows(Rows.of(lengths))
        assert list(padded.lengths[: len(lengths)]) == lengths and max(padded.lengths) <= longest
        assert sum(lengths) <= len(padded.positions) <= 1.125 * sum(lengths) + 64 + len(lengths)
        sizes.add((len(padded.positions), len(padded.lengths), longest))
    assert len(sizes) <= 30


@pytest.mark.parametrize(
    ("lengths", "longest"), [([2048] * 32, 2048), ([2048] * 24, 2048), ([4608], 4608), ([1000, 1048], 2048)]
)
def test_rows_of_a_round_size_get_no_filler(lengths, longest):
    padded, bound = graphs.padded_rows(Rows.of(lengths))
    assert (list(padded.lengths), bound) == (lengths, longest)


@pytest.mark.parametrize(
    "lengths", [(5, 3), *(pytest.param(one, marks=pytest.mark.exhaustive) for one in [(8,), (5, 2)])]
)
def test_a_graph_runs_its_own_attention_where_cudnn_was_chosen(lengths):
    plan = Plan(BF16, choices={"attention": CUDNN_PADDED, ATTENTION_IN_A_GRAPH: TRITON}, triton=True)
    model = FusedDecoder(CONFIG, plan).to(torch.get_default_device())
    used = graphs.Graphs()
    assert_same(train(model, used, [[lengths]], packed_loss), train(model, None, [[lengths]], packed_loss), 3e-2)
    assert used.replayed == 1


@pytest.mark.exhaustive
def test_one_graph_serves_other_rows_new_weights_and_accumulation():
    model = FusedDecoder(CONFIG, KERNELS).to(torch.get_default_device())
    steps = [[(5, 2)], [(1, 6), (2, 5)]]
    used = graphs.Graphs()
    assert_same(train(model, used, steps, packed_loss), train(model, None, steps, packed_loss), 1e-2)
    assert used.replayed == 3
    assert [len(section.captures) for section in used._sections.values()] == [1]


@pytest.mark.exhaustive
def test_each_replay_draws_the_dropout_that_plain_launches_would():
    model = FusedDecoder(replace(CONFIG, attention_dropout=0.5, ffn_dropout=0.5), KERNELS).to(
        torch.get_default_device()
    )
    steps = [[(5, 2), (5, 2)]]
    found = train(model, graphs.Graphs(), steps, packed_loss)
    assert_same(found, train(model, graphs.Graphs(replays=False), steps, packed_loss), 1e-5)
    assert found[0][0] != found[0][1]


def test_adapters_train_beside_frozen_weights():
    lora = Lora(("model.layers.0.self_attn.v_proj", "model.layers.0.mlp.down_proj"), rank=2, dropout=0.5)
    model = adapted(CONFIG, lora, KERNELS, False).to(torch.get_default_device())
    for param in model.parameters():
        param.data.normal_(std=0.2)
    steps = [[(3, 2)], [(1, 4)]]
    found = train(model, graphs.Graphs(), steps, packed_loss)
    assert_same(found, train(model, graphs.Graphs(replays=False), steps, packed_loss), 1e-5)
    assert len(found[1]) == 4


def test_padded_crops_give_the_same_voices():
    model = build_model(
        CONFIG, Lm(speech_token_size=8, use_speaker_encoder=True, speaker_width=32, speaker_blocks=1), Plan()
    )
    model.to(torch.get_default_device())
    torch.nn.init.normal_(model.speaker_encoder.attn[0].proj_out.weight)
    pull = torch.randn(CONFIG.hidden_size)

    def batch(*frames):
        return torch.randn(len(frames), 1, max(frames), 80), torch.tensor(frames)[:, None]

    def loss_of(model, batch):
        return (model.voices(*batch) * pull).square().sum()

    steps = [[batch(9, 4, 7)], [batch(3, 20), batch(70), batch(5)]]
    used = graphs.Graphs()
    assert_same(train(model, used, steps, loss_of), train(model, None, steps, loss_of), 1e-4)
    assert used.replayed == 4


def layer_loss(model, x):
    return graphs.section([model], lambda x: [F.gelu(model(x))], x)[0].square().sum()


def test_a_section_that_runs_twice_in_a_pass_keeps_its_first_activations():
    def twice(model, x):
        return layer_loss(model, x) + layer_loss(model, 3 * x)

    model, steps = torch.nn.Linear(4, 4), [[torch.randn(3, 4)]] * 2
    assert_same(train(model, graphs.Graphs(), steps, twice), train(model, None, steps, twice), 1e-6)


def test_gradients_that_move_are_followed():
    def after_moving(model, x):
        model.weight.grad = None if model.weight.grad is None else model.weight.grad.clone()
        return layer_loss(model, x)

    model, steps = torch.nn.Linear(4, 4), [[torch.randn(3, 4), torch.randn(3, 4)]]
    assert_same(train(model, graphs.Graphs(), steps, after_moving), train(model, None, steps, after_moving), 1e-6)


def test_past_the_limit_of_sizes_a_section_runs_plainly(monkeypatch):
    monkeypatch.setattr(sections, "MOST_CAPTURES", 2)
    model, steps = torch.nn.Linear(4, 4), [[torch.randn(rows, 4) for rows in (4, 3, 2, 4)]]
    used = graphs.Graphs()
    assert_same(train(model, used, steps, layer_loss), train(model, None, steps, layer_loss), 1e-6)
    assert used.replayed == 3


def test_a_recording_that_fails_is_reported_once_and_costs_no_result():
    def waiting(model, x):
        return graphs.section([model], lambda x: [F.dropout(model(x)) * x.sum().item()], x)[0].square().sum()

    model, steps = torch.nn.Linear(4, 4), [[torch.randn(3, 4)]] * 2
    failures = []
    used = graphs.Graphs(on_failure=failures.append)
    assert_same(train(model, used, steps, waiting), train(model, None, steps, waiting), 1e-6)
    assert len(failures) == 1 and used.replayed == 0
