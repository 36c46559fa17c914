"""The error that Hopper's FP8 accumulator makes in each matmul of the decoder, on its real operands.

`python -m tests.kernels.sum_errors --text FILE.jsonl.xz` trains a small decoder on the file's characters, and prints
the worst layer's error against the exact sum of the same FP8 operands, before the first step and after the last.
"""

import collections
import json
import lzma
from dataclasses import dataclass
from unittest import mock

import torch

from common.cli.errors import run_command
from common.cli.flags import option, parse
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder
from quintet_kernels import Plan, reference
from quintet_kernels.choices import INPUT_GRAD, OUTPUT, WEIGHT_GRAD
from quintet_kernels.matmul import RowScaled
from quintet_kernels.operand import Operand
from tests.kernels import accumulator
from tests.kernels.oracle import error

VOCABULARY = 1024
LENGTH = 256
SAMPLE = 32  # rows and columns of each result


@dataclass(frozen=True)
class Settings:
    """Flags."""

    text: str = option("", "A compressed JSONL file with a `text` in each line.")
    width: int = option(256, "The model's width, which most outputs and input gradients sum over.")
    hidden: int = option(704, "The feed-forward width. The input gradient of gate_up sums over twice as many terms.")
    heads: int = option(4, "Query heads of size 80, a multiple of 4.")
    tokens: tuple[int, ...] = option((16384, 65536), "The micro-batches that a weight gradient sums over.")
    steps: int = option(60, "Steps of training between the two measurements.")
    rows: int = option(4, "Rows of 256 characters in a step.")
    lr: float = option(1e-3, "Adam's learning rate.")
    every: int = option(128, "The terms between two promotions.")


def read_rows(path, count):
    """`count` shuffled rows of character ids. Rare characters share id 0."""
    text = ""
    with lzma.open(path, "rt", encoding="utf-8") as lines:
        while len(text) < count * LENGTH:
            text += json.loads(next(lines))["text"] + "\n"
    common = collections.Counter(text).most_common(VOCABULARY - 1)
    ids = {character: index for index, (character, _) in enumerate(common, 1)}
    rows = torch.tensor([ids.get(character, 0) for character in text[: count * LENGTH]]).view(count, LENGTH)
    return rows[torch.randperm(count)]


def backward(model, rows):
    labels = rows.roll(-1, 1)
    labels[:, -1] = -1
    model(rows, labels)[0].backward()


def train(model, rows, steps, lr):
    model.plan = Plan()
    optimizer = torch.optim.AdamW(model.parameters(), lr, betas=(0.9, 0.95), fused=True)
    for batch in rows.chunk(steps):
        optimizer.zero_grad()
        backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _spread(size):
    """The indices of a sample."""
    return torch.linspace(0, size - 1, SAMPLE).long()


def _joined(parts):
    return Operand(torch.cat([part.data for part in parts]), torch.cat([part.scale for part in parts]))


def real_operands(model, rows):
    """A sample of the two FP8 operands of each matmul in a micro-batch, by role and by the weight's name."""
    names = {weight: name.removesuffix(".weight") for name, weight in model.named_parameters()}
    dys = collections.defaultdict(list)
    xs = collections.defaultdict(list)
    operands = {}

    def record(layer, dy, x, weight, bias):
        name = names[weight]
        dys[name].append(Operand(dy.data[:, _spread(weight.shape[0])], dy.scale))
        xs[name].append(Operand(x.data[:, _spread(weight.shape[1])], x.scale))
        if (OUTPUT, name) not in operands:
            plain, transposed = (one.data for one in reference.quantize_weight(weight.detach()))
            operands[OUTPUT, name] = (x.data[_spread(len(x.data))], plain[_spread(len(plain))])
            operands[INPUT_GRAD, name] = (dy.data[_spread(len(dy.data))], transposed[_spread(len(transposed))])
        return None, None

    model.plan = Plan(fp8="rows")
    with mock.patch.object(RowScaled, "weight_grads", record):
        for batch in rows.split(8):
            backward(model, batch)
    for name in dys:
        left, right = reference.transpose_pair(_joined(dys[name]), _joined(xs[name]))
        operands[WEIGHT_GRAD, name] = (left.data, right.data)
    return operands


def worst_errors(model, rows, settings):
    """The errors of fast and of promoted sums, by role, matrix and number of terms."""
    worst = collections.defaultdict(lambda: (0.0, 0.0))
    for (role, name), (a, b) in real_operands(model, rows).items():
        for terms in settings.tokens if role == WEIGHT_GRAD else [a.shape[1]]:
            left = a[:, :terms]
            right = b[:, :terms]
            exact = left.double() @ right.double().T
            errors = [error(accumulator.matmul(left, right, every), exact) for every in (None, settings.every)]
            key = (role, name.split(".")[-1], terms)
            worst[key] = tuple(map(max, worst[key], errors))
    return worst


def main(argv=None):
    s = parse(Settings, "tests.kernels.sum_errors", __doc__, argv)
    torch.manual_seed(0)
    measured = max(s.tokens) // LENGTH
    rows = read_rows(s.text, measured + s.steps * s.rows)
    model = FusedDecoder(DecoderConfig(VOCABULARY, s.width, 2, s.heads, s.heads // 4, 80, s.hidden))
    before = worst_errors(model, rows[:measured], s)
    train(model, rows[measured:], s.steps, s.lr)
    after = worst_errors(model, rows[:measured], s)
    print(f"| Matmul | Terms | At initialisation: fast | promoted | After {s.steps} steps: fast | promoted |")
    print("|---|---|---|---|---|---|")
    for key in sorted(before):
        role, name, terms = key
        figures = " | ".join(f"{one:.4f}" for one in (*before[key], *after[key]))
        print(f"| {role} of {name} | {terms:,} | {figures} |")


if __name__ == "__main__":
    run_command(main)
