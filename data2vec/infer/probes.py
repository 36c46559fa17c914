"""Probes of frozen features: a k-nearest-neighbour (k-NN) vote and a linear classifier."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
QUERY_SHARE = 0.2  # of the images of the probe that runs during pretraining
BLOCK = 2**26  # similarities or logits held at a time


class Labelled(NamedTuple):
    features: Tensor  # [images, D]
    labels: Tensor


def standardised(train: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Standardises both by the mean and deviation of `train`. Else a few large channels would outweigh the rest."""
    mean = train.mean(0)
    std = train.std(0, unbiased=False).clamp_min(1e-6)
    return (train - mean) / std, (other - mean) / std


def knn_votes(bank: Labelled, queries: Tensor, classes: int, neighbours: int = NEIGHBOURS) -> Tensor:
    """[queries, classes]: a vote from each nearest image by cosine. Nearer ones weigh a hair more, to break ties."""
    keys, queries = standardised(bank.features, queries)
    keys = F.normalize(keys, dim=1)
    queries = F.normalize(queries, dim=1)
    votes = []
    for block in queries.split(max(1, BLOCK // len(keys))):
        similarity, nearest = (block @ keys.T).topk(min(neighbours, len(keys)))
        weights = 1 + similarity / (4 * neighbours)
        block_votes = block.new_zeros(len(block), classes)
        block_votes.scatter_add_(1, bank.labels[nearest], weights)
        votes.append(block_votes)
    return torch.cat(votes)


def linear_logits(train: Labelled, queries: Tensor, classes: int, iterations: int = 300) -> Tensor:
    """[queries, classes] from multinomial logistic regression with an L2 penalty (C = 1), fitted by L-BFGS."""
    features, queries = standardised(train.features, queries)
    weight = features.new_zeros(classes, features.shape[1]).requires_grad_()
    bias = features.new_zeros(classes).requires_grad_()
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, history_size=20, line_search_fn="strong_wolfe")
    rows = max(1, BLOCK // classes)

    def backward(loss: Tensor) -> float:
        """Adds one term of the objective to the gradients, and returns its value."""
        (loss / len(features)).backward()
        return loss.item() / len(features)

    def objective() -> float:
        optimizer.zero_grad()
        losses = []
        for block, labels in zip(features.split(rows), train.labels.split(rows)):
            logits = F.linear(block, weight, bias)
            losses.append(backward(F.cross_entropy(logits, labels, reduction="sum")))
        penalty = backward(weight.square().sum() / 2)
        return sum(losses) + penalty

    optimizer.step(objective)
    return F.linear(queries, weight, bias).detach()


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """Top-k accuracy in percent. Ties count against the label, and a row with a non-finite score is a miss."""
    label_scores = scores.gather(1, labels[:, None])
    rank = (scores >= label_scores).sum(1)  # from 1
    correct = (rank <= top) & scores.isfinite().all(1)
    return 100 * correct.double().mean().item()
