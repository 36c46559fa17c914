"""The fused ops against their textbook formulas."""

import pytest
import torch
import torch.nn.functional as F

import quintet_kernels as qk
from quintet_kernels import head
from tests.kernels.oracle import PLANS, assert_agrees, awkward, error, plan_named

EPS = 1e-5


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def layer(outputs, inputs, bias=False):
    return [torch.randn(outputs, inputs) * inputs**-0.5, torch.randn(outputs) if bias else None]


def gain(*shape):
    return 1 + 0.2 * torch.randn(shape)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(("tokens", "bias"), [(1, False), (37, True)])
def test_linear(name, tokens, bias):
    plan, limit = plan_named(name)
    inputs = [awkward(tokens, 123, plan.dtype), *layer(45, 123, bias)]
    assert_agrees(lambda *x: [qk.linear(*x, plan)], lambda *x: [F.linear(*x)], inputs, limit)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(("tokens", "size", "extras"), [(1, 16, False), (13, 80, False), (13, 24, True)])
def test_norm_qkv(name, tokens, size, extras):
    (plan, limit), width, heads, kv_heads = plan_named(name), 75, 3, 1
    angles = torch.randn(tokens, size // 2)
    rope = qk.Rope(angles.cos(), angles.sin(), heads, kv_heads)

    def op(x, branch, norm, weight, bias, gains):
        return qk.norm_qkv(x, branch, qk.Norm(norm, EPS), qk.Linear(weight, bias), rope, gains, plan)

    def turned(x):
        z = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones_like(angles), angles)[:, None]
        return torch.cat([z.real, z.imag], 2)

    def definition(x, branch, norm, weight, bias, gains):
        total = x * 1 if branch is None else x + branch
        q, k, v = F.linear(rms_norm(total, norm), weight, bias).view(tokens, -1, size).split([heads, 1, 1], 1)
        if gains is not None:
            q, k = rms_norm(q, gains[0]), rms_norm(k, gains[1])
        return [total, torch.cat([turned(q), turned(k), v], 1).flatten(1)]

    stream = [awkward(tokens, width), awkward(tokens, width, plan.dtype) if tokens > 1 else None]
    inputs = [*stream, gain(width), *layer(5 * size, width, extras), gain(2, size) if extras else None]
    assert_agrees(op, definition, inputs, limit)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "bias"), [(1, 75, 91, False), (35, 32, 85, True), (9, 32, 128, False)]
)
def test_block_tail(name, tokens, width, hidden, bias):
    plan, limit = plan_named(name)

    def op(x, mixed, norm, *w):
        return qk.block_tail(
            x, mixed, qk.Linear(*w[:2]), qk.Norm(norm, EPS), qk.Linear(*w[2:4]), qk.Linear(*w[4:]), plan
        )

    def definition(x, mixed, norm, *w):
        total = x + F.linear(mixed, *w[:2])
        gate, up = F.linear(rms_norm(total, norm), *w[2:4]).chunk(2, 1)
        return [total, F.linear(F.silu(gate) * up, *w[4:])]

    layers = [*layer(width, 48, bias), *layer(2 * hidden, width, bias), *layer(width, hidden, bias)]
    assert_agrees(
        op, definition, [awkward(tokens, width), awkward(tokens, 48, plan.dtype), gain(width), *layers], limit
    )


@pytest.mark.parametrize("name", ["reference", "bf16", "fp16"])
@pytest.mark.parametrize("tokens", [1, 21])
def test_final_norm_and_layer_norm(name, tokens):
    plan, limit = plan_named(name)
    inputs = [awkward(tokens, 123), awkward(tokens, 123, plan.dtype) if tokens > 1 else None, gain(123)]

    def total(x, branch):
        return x if branch is None else x + branch

    assert_agrees(
        lambda x, branch, w: [qk.add_norm(x, branch, qk.Norm(w, EPS), plan)],
        lambda x, branch, w: [rms_norm(total(x, branch), w)],
        inputs,
        limit,
    )
    assert_agrees(
        lambda *x: qk.add_layer_norm(*x, EPS, plan),
        lambda x, branch, w, b: [F.layer_norm(total(x, branch), (123,), w, b, EPS)] * 2,
        [*inputs, torch.randn(123)],
        limit,
    )


@pytest.mark.parametrize("name", ["reference", "bf16", "fp16"])
@pytest.mark.parametrize(("tokens", "classes", "smoothing"), [(1, 67, 0.0), (140, 301, 0.1), (5, 9001, 0.0)])
def test_head_loss(name, tokens, classes, smoothing, monkeypatch):
    plan, limit = plan_named(name)
    monkeypatch.setattr(head, "CPU_CHUNK", 1)
    monkeypatch.setattr(head, "GPU_CHUNK", 1)
    targets = torch.randint(classes, (tokens,))
    targets[1::3] = -100

    def definition(h, weight, bias):
        counted = targets >= 0
        q = torch.full((tokens, classes), smoothing / (classes - 1))[counted]
        q.scatter_(1, targets[counted, None], 1 - smoothing)
        return [F.kl_div(F.linear(h, weight, bias)[counted].log_softmax(1), q, reduction="sum")]

    inputs = [awkward(tokens, 40, plan.dtype) / 8, *layer(classes, 40, bias=smoothing > 0)]
    assert_agrees(lambda h, w, b: [qk.head_loss(h, targets, w, plan, b, smoothing).total], definition, inputs, limit)


@pytest.mark.parametrize("name", ["reference", "bf16"])
def test_the_head_counts_right_answers_among_real_classes_only(name):
    weight = -torch.ones(9001, 3)  # every real logit is below the padding's zero
    weight[8500, 0] = weight[7, 1] = -0.5
    loss = qk.head_loss(torch.eye(3)[[0, 1, 1, 1]], torch.tensor([8500, 7, 8, -1]), weight, plan_named(name)[0])
    assert loss.right.tolist() == [1, 1, 0, 0] and loss.each[3] == 0
    assert float(loss.each[2] - loss.each[1]) == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("name", ["reference", "reference-fp8", "bf16", "fp8", "mx"])
@pytest.mark.parametrize("width", [48, 51])
def test_cached_weights_and_gradients_in_place_change_nothing_over_several_steps(name, width):
    plan, batches, start = plan_named(name)[0], torch.randn(3, 2, 5, width), torch.randn(40, width)

    def trained(saving):
        weight = torch.nn.Parameter(start.clone())
        optimizer = torch.optim.SGD([weight], 0.01, fused=True)
        for step in batches:
            for x in step:
                with saving(), qk.accumulate_in_place(saving is qk.cached_weights):
                    qk.linear(x, weight, None, plan).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return weight.detach() - start

    assert error(trained(qk.cached_weights), trained(torch.enable_grad)) < 1e-3


def test_a_weight_is_converted_once_inside_the_cache_and_afresh_after_it():
    weight, x, plan = torch.nn.Parameter(torch.ones(4, 4)), torch.ones(1, 4), PLANS["reference-fp8"][0]
    with qk.cached_weights(), torch.no_grad():
        qk.linear(x, weight, None, plan)
        weight.mul_(2)
        assert qk.linear(x, weight, None, plan)[0].tolist() == pytest.approx([4] * 4)
    assert qk.linear(x, weight, None, plan)[0].tolist() == pytest.approx([8] * 4)


@pytest.mark.parametrize("name", ["reference", "bf16"])
def test_gains_and_biases_are_added_in_place(name):
    plan, _ = plan_named(name)
    params = [torch.nn.Parameter(gain(size)) for size in (48, 16, 16, 80, 80, 80)]
    before, q_gain, k_gain, weight, bias, after = params
    x, angles, qkv, pull = torch.randn(9, 48), torch.randn(9, 8), qk.Linear(*layer(80, 48)), torch.randn(9, 80)
    rope = qk.Rope(angles.cos(), angles.sin(), 3, 1)

    def backward():
        y = qk.norm_qkv(x, None, qk.Norm(before, EPS), qkv, rope, (q_gain, k_gain), plan)[1]
        y = qk.add_layer_norm(y.float(), None, weight, bias, EPS, plan)[0]
        (qk.add_norm(y, None, qk.Norm(after, EPS), plan) * pull).sum().backward()

    backward()
    once = [param.grad.clone() for param in params]
    through_autograd = []
    for param in params:
        param.register_hook(lambda grad: through_autograd.append(grad) if grad is not None else None)
    with qk.accumulate_in_place():
        backward()
    assert all(error(param.grad, 2 * grad) < 1e-6 for param, grad in zip(params, once))
    assert len(through_autograd) == (0 if plan.triton else 2)  # without Triton, LayerNorm is torch's own


@pytest.mark.parametrize(("count", "parts", "width"), [(1, 1, 1), (300, 2, 70)])
def test_partial_sums(count, parts, width):
    from quintet_kernels.gpu.rowwise import sum_partials

    partial, bucket = torch.randn(count, parts, width), torch.ones(1 + parts * width + 1)
    assert error(sum_partials(partial, None), partial.sum(0)) < 1e-6
    sum_partials(partial, bucket[1:-1].chunk(parts))
    assert error(bucket[1:-1], 1 + partial.sum(0).flatten()) < 1e-6
    assert bucket[0] == bucket[-1] == 1
