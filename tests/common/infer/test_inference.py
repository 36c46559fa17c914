"""Opening a model, and the decoding loop."""

import math

import pytest
import torch

from common.cli.errors import UserError
from common.data.sampler import pack
from common.infer.generation import DecodingLoop, open_decoder
from common.infer.inference import sum_losses
from common.infer.kv_cache import KVCache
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


def test_the_loop_equals_whole_passes_as_its_cache_grows():
    model = FusedDecoder(CONFIG).eval()
    ids = [1, 2, 3]
    loop = DecodingLoop(model, KVCache(model, 1, 3), GREEDY, vocab_size=20)
    loop.prefill(0, ids)
    for capacity in (4, 300, 300):
        chosen = loop.sample(torch.zeros(1))
        assert chosen == model(torch.tensor([ids]))[0, -1, :20].argmax()
        ids.append(int(chosen))
        loop.cache.reserve(capacity)
        loop.append(chosen)
        torch.testing.assert_close(model.logits(loop.hidden), model(torch.tensor([ids]))[:, -1])


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=2)])
@pytest.mark.parametrize("row", [[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3])
def test_logits_that_allow_no_choice_are_an_error(row, sampling):
    with pytest.raises(UserError, match="not finite"):
        sample(torch.tensor([[0.0, 1.0, -math.inf], row]), sampling, torch.zeros(2))
