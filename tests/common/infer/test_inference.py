"""Opening a model, and sampling."""

import math

import pytest
import torch

from common.cli.errors import UserError
from common.data.sampler import pack
from common.infer.inference import open_decoder, sum_losses
from common.infer.sampling import Sampling, sample
from common.models.config import DecoderConfig
from common.models.fused_decoder import FusedDecoder

CONFIG = DecoderConfig(31, 32, 2, 2, 1, 16, 48)
GREEDY = Sampling(temperature=0)


def test_weights_are_converted_once_for_all_batches():
    model = open_decoder(CONFIG, FusedDecoder(CONFIG).state_dict(), "cpu", "bf16")
    assert model.plan.dtype == torch.bfloat16 and not model.training
    batch = pack([torch.arange(8)], [torch.arange(1, 9)])
    once = sum_losses(model, [batch], 1)

    def batches():
        yield batch
        model.layers[0].down.weight.data.zero_()  # unseen by a converted copy
        yield batch

    assert sum_losses(model, batches(), 2) == {name: 2 * value for name, value in once.items()}
    assert sum_losses(model, [batch], 1)["loss"] != once["loss"]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=2)])
@pytest.mark.parametrize("row", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
def test_logits_that_allow_no_choice_are_an_error(row, sampling):
    with pytest.raises(UserError, match="not finite"):
        sample(torch.tensor([[0.0, 1.0, -math.inf], row]), sampling, torch.zeros(2))
