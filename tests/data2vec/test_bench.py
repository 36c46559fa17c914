"""The benchmark's peer computes our loss."""

import re

import pytest
import torch

from data2vec.data.masking import draw_cells
from data2vec.models.pretrainer import Pretrainer
from data2vec.settings import Decoding, Dropouts, Masking, Network, Objective
from data2vec.train import read_command_line
from quintet_kernels import Plan, old_torch
from scripts.bench import data2vec_case
from tests.data2vec.runs import IMAGE


@pytest.mark.parametrize(
    "sdpa", [False, pytest.param(True, marks=pytest.mark.skipif(old_torch.IS_OLD, reason="no SDPA"))]
)
def test_the_peer_is_the_same_model(sdpa):
    [(config, _)] = read_command_line(["-cn", "tiny", f"{IMAGE}mask_noise_std=0"])[1]
    ours = Pretrainer(*(config[group] for group in (Network, Dropouts, Masking, Decoding, Objective)), Plan())
    peer, net = data2vec_case.Eager(config, sdpa), config[Network]
    renamed = {
        re.sub(r"fc(\d)", lambda match: f"mlp.{2 * int(match[1]) - 2}", name.removeprefix("decoder.")): x
        for name, x in ours.state_dict().items()
    }
    assert peer.load_state_dict(renamed, strict=False).missing_keys == ["encoder.positions", "teacher.positions"]
    images, cells = torch.randn(2, 3, net.size, net.size), draw_cells(config[Masking], net.side, [1, 2])
    assert peer(images, cells).item() == pytest.approx(ours(images, cells, [1, 2])[0].item(), rel=1e-5)
