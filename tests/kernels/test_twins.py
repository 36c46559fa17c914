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
