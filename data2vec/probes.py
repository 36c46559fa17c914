"""How good frozen features are: a vote of the nearest neighbours, and a linear classifier."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
BLOCK = 2**26  # similarities or logits held at a time


class Labelled(NamedTuple):
    features: Tensor  # [images, D]
    labels: Tensor


def standardised(train: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Both by the mean and deviation of `train`: a few channels with large values would outvote the rest."""
    mean, std = train.mean(0), train.std(0, unbiased=False).clamp_min(1e-6)
    return (train - mean) / std, (other - mean) / std


def knn_votes(bank: Labelled, queries: Tensor, classes: int, neighbours: int = NEIGHBOURS) -> Tensor:
    """[queries, classes]: a vote from each nearest image by cosine. Nearer ones weigh a hair more, to break ties."""
    known, asked = (F.normalize(x, dim=1) for x in standardised(bank.features, queries))
    votes = []
    for block in asked.split(max(1, BLOCK // len(known))):
        closeness, nearest = (block @ known.T).topk(min(neighbours, len(known)))
        weights = 1 + closeness / (4 * neighbours)
        votes.append(block.new_zeros(len(block), classes).scatter_add_(1, bank.labels[nearest], weights))
    return torch.cat(votes)


def linear_logits(train: Labelled, queries: Tensor, classes: int, iterations: int = 300) -> Tensor:
    """[queries, classes] from multinomial logistic regression with an L2 penalty (C = 1), fitted by L-BFGS."""
    known, asked = standardised(train.features, queries)
    weight, bias = (known.new_zeros(shape).requires_grad_() for shape in ((classes, known.shape[1]), (classes,)))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, history_size=20, line_search_fn="strong_wolfe")
    rows = max(1, BLOCK // classes)

    def backward(loss: Tensor) -> float:
        (loss / len(known)).backward()
        return loss.item() / len(known)

    def objective() -> float:
        optimizer.zero_grad()
        blocks = zip(known.split(rows), train.labels.split(rows))
        errors = (F.cross_entropy(F.linear(x, weight, bias), labels, reduction="sum") for x, labels in blocks)
        return sum(map(backward, errors)) + backward(weight.square().sum() / 2)

    optimizer.step(objective)
    return F.linear(asked, weight, bias).detach()


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """In percent. A label that only ties with the classes below the top is a miss."""
    rivals = (scores >= scores.gather(1, labels[:, None])).sum(1)
    return 100 * ((rivals <= top) & scores.isfinite().all(1)).double().mean().item()
