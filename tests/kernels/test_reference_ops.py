import pytest
import torch

from quintet_kernels import reference, sdpa


@pytest.mark.parametrize("classes", [5, 256, 300, 1000])
def test_a_prediction_is_right_where_the_first_largest_logit_is_the_target(classes):
    logits = torch.randint(classes // 2, (400, classes)).float()  # with ties
    logits[0, -1] = classes
    first = logits.argmax(1)
    last = classes - 1 - logits.flip(1).argmax(1)
    for targets in (first, last):
        _, right = reference.cross_entropy_(logits.clone(), targets, classes, 0.0, True)
        assert torch.equal(right.bool(), targets == first)
    assert not torch.equal(first, last)


def test_the_loss_is_exact_where_the_targets_probability_underflows():
    logits = torch.tensor([[300.0, 0.0, -200.0], [1.0, 2.0, 3.0], [1.0, 2.0, 3.0]])
    targets = torch.tensor([2, -1, 0])
    expected = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    losses, _ = reference.cross_entropy_(logits, targets, 3, 0.0, True)
    assert torch.allclose(losses, expected) and losses[0] == 500
    assert logits[:2].tolist() == [[1, 0, -1], [0, 0, 0]]


@pytest.mark.parametrize(("rows", "key_heads"), [(1, 4), (2, 1)])
def test_a_cpus_attention_has_a_key_head_for_each_thread(rows, key_heads, monkeypatch):
    plain = torch.nn.functional.scaled_dot_product_attention
    seen = []

    def watched(q, k, *args, **kwargs):
        seen.append(k.shape[1])
        return plain(q, k, *args, **kwargs)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    q, k = (torch.randn(rows, heads, 5, 8, device="cpu", requires_grad=True) for heads in (4, 1))
    assert torch.allclose(sdpa(q, k, k, causal=True), plain(q, k, k, is_causal=True, enable_gqa=True), atol=1e-6)
    assert seen == [key_heads]


def test_a_matmul_added_in_place_has_the_bits_that_autograd_gives():
    generator = torch.Generator("cpu").manual_seed(0)
    a, b, grad = (torch.randn(shape, generator=generator, device="cpu") for shape in ((16, 5000), (5000, 8), (16, 8)))
    assert torch.equal(reference.add_matmul(a, b, grad.clone()), grad + a @ b)
