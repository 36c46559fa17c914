"""The model as a GPU would run it."""

import importlib.util

import pytest
import torch

from data2vec.data.masking import draw_cells
from data2vec.models.pretrainer import Pretrainer
from data2vec.settings import Decoding, Dropouts, Masking, Network, Objective
from data2vec.train import read_command_line
from quintet_kernels import Plan, old_torch
from tests.data2vec.runs import IMAGE, SMALL


def loss_and_grads(plan, device):
    [(config, _)] = read_command_line(["-cn", "tiny", *SMALL, "model.num_heads=1", f"{IMAGE}mask_noise_std=0"])[1]
    torch.manual_seed(0)
    model = Pretrainer(*(config[group] for group in (Network, Dropouts, Masking, Decoding, Objective)), plan)
    net, masking = model.eval().to(device).net, model.masking
    images = torch.randint(256, (1, 3, net.size, net.size), dtype=torch.uint8).to(device)
    model.noise = lambda *_: torch.zeros(masking.clones, net.patches, net.hidden_size, dtype=plan.dtype, device=device)
    loss, _ = model(images, draw_cells(masking, net.side, [1]).to(device), [1])
    loss.backward()
    return loss.detach(), torch.cat([param.grad.flatten() for param in model.parameters() if param.requires_grad])


@pytest.mark.skipif(old_torch.IS_OLD, reason="torch 1.13 lacks some ops on meta tensors")
def test_a_pass_never_asks_the_device_for_a_value():
    """Meta tensors have no values, so any op that needs one raises."""
    assert all(x.is_meta for x in loss_and_grads(Plan(), "meta"))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="the oldest supported torch comes without Triton")
def test_the_triton_path_agrees_with_the_reference_ops():
    from tests.kernels.interpreter import mend

    if (device := "cuda" if torch.cuda.is_available() else "cpu") == "cpu":
        mend()
    ours, exact = loss_and_grads(Plan(torch.bfloat16, True), device), loss_and_grads(Plan(), device)
    assert all(0 < (x - y).norm() < 0.03 * y.norm() for x, y in zip(ours, exact))
