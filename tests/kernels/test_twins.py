import pytest
import torch

from quintet_kernels import twins


@pytest.mark.parametrize("classes", [5, 256, 300, 1000])
def test_a_prediction_is_right_where_the_first_largest_logit_is_the_target(classes):
    logits = torch.randint(classes // 2, (400, classes)).float()  # with ties
    logits[0, -1] = classes
    first = logits.argmax(1)
    last = classes - 1 - logits.flip(1).argmax(1)
    for targets in (first, last):
        _, right = twins.cross_entropy_(logits.clone(), targets, classes, 0.0, True)
        assert torch.equal(right.bool(), targets == first)
    assert not torch.equal(first, last)


def test_the_loss_is_exact_where_the_targets_probability_underflows():
    logits = torch.tensor([[300.0, 0.0, -200.0], [1.0, 2.0, 3.0], [1.0, 2.0, 3.0]])
    targets = torch.tensor([2, -1, 0])
    expected = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    losses, _ = twins.cross_entropy_(logits, targets, 3, 0.0, True)
    assert torch.allclose(losses, expected) and losses[0] == 500
    assert logits[:2].tolist() == [[1, 0, -1], [0, 0, 0]]
