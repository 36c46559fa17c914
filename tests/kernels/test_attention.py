import pytest
import torch

from quintet_kernels import Plan, Rows, attention
from tests.kernels.oracle import BF16, assert_agrees, awkward

KERNELS = Plan(BF16, True)


def definition(qkv, lengths, heads, kv_heads, causal, kept=None):
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, -1).transpose(0, 1).split([heads, kv_heads, kv_heads])
    k, v = (x.repeat_interleave(heads // kv_heads, 0) for x in (k, v))
    visible = torch.block_diag(*(torch.ones(n, n).tril() if causal else torch.ones(n, n) for n in lengths))
    p = (q @ k.mT / q.shape[2] ** 0.5 + visible.log()).softmax(2)
    return [((p if kept is None else p * kept) @ v).transpose(0, 1).flatten(1)]


def check(device, plan, lengths, heads, kv_heads, size, causal, limit=6e-3):
    qkv, rows = awkward(sum(lengths), (heads + 2 * kv_heads) * size, plan.dtype), Rows.of(lengths).to(device)
    assert_agrees(
        lambda x: [attention(x, rows, heads, kv_heads, plan, causal)],
        lambda x: definition(x, lengths, heads, kv_heads, causal),
        [qkv.clamp(-8, 8)],
        limit,
    )


@pytest.mark.usefixtures("each_table")
@pytest.mark.parametrize("size", [64, 80, 128])
@pytest.mark.parametrize("causal", [True, False])
def test_packed_rows_of_unequal_length(device, size, causal):
    check(device, KERNELS, (131, 1, 40), 2, 1, size, causal)


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "size"),
    [((2,), 1, 1, 16), ((128, 128), 1, 1, 32), ((33, 5), 6, 2, 48), ((70,), 2, 2, 96), ((9, 9), 2, 1, 24)],
)
def test_other_shapes(device, lengths, heads, kv_heads, size):
    check(device, KERNELS, lengths, heads, kv_heads, size, True)


def test_one_token_attends_to_itself(device):
    qkv = torch.randn(1, 3 * 64).to(BF16)
    assert torch.equal(attention(qkv, Rows.of([1]).to(device), 1, 1, KERNELS), qkv[:, 128:])


@pytest.mark.parametrize("causal", [True, False])
def test_the_reference(device, causal):
    check(device, Plan(), (7, 7, 1, 20, 7), 4, 2, 8, causal, 1e-5)


def test_the_vendors_route(device):
    check(device, Plan(BF16, True, cudnn=True), (512,), 2, 1, 64, True)


def test_dropout_has_its_rate_and_the_same_mask_in_backward(device):
    length, rate, rows = 128, 0.25, Rows.of([128]).to(device)

    def op(qkv, seed=1):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            return [attention(qkv, rows, 2, 1, KERNELS, causal=False, dropout=rate)]

    # With equal scores and one-hot values, the output is the mask.
    probe = torch.cat([torch.zeros(length, 3 * 128), torch.eye(length)], 1).to(BF16)
    kept, other = (op(probe, seed)[0].view(length, 2, length).transpose(0, 1) > 0 for seed in (1, 2))
    assert float(kept.float().mean()) == pytest.approx(1 - rate, abs=0.01)
    for a, b in ((kept, other), (kept[0], kept[1]), (kept[:, 1:], kept[:, :-1]), (kept[..., 1:], kept[..., :-1])):
        assert float((a & b).float().mean()) == pytest.approx((1 - rate) ** 2, abs=0.015)
    qkv = torch.randn(length, 4 * 128).to(BF16)
    assert_agrees(op, lambda x: definition(x, [length], 2, 1, False, kept / (1 - rate)), [qkv], 6e-3)


@pytest.mark.parametrize("causal", [True, False])
def test_nothing_is_read_that_was_not_written(device, causal, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
    try:
        check(device, KERNELS, (130, 128, 3), 2, 1, 16, causal)
    finally:
        torch.use_deterministic_algorithms(False)
