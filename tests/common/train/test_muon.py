"""Muon's update is torch's, and reaches the matrices that it should."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from common.cli.errors import UserError
from common.dist import World
from common.train.engine import Engine
from common.train.muon import Muon, MuonSettings
from common.train.optim import AdamW
from quintet_kernels import Plan
from tests.common.train.test_effects import train
from tests.effects import last_state
from tests.support import losses

MUON = ("--optimizer", "muon", "--accumulation", 2)


@pytest.mark.parametrize("rows", [[24], [48], [32, 8, 8]])
def test_steps_equal_torchs_on_the_matrices_that_a_weight_stands_for(rows):
    fused = nn.Parameter(torch.randn(sum(rows), 40))
    start = fused.detach().clone()
    apart = [nn.Parameter(part.clone()) for part in start.split(rows)]
    adam = AdamW(lambda done: 0.02, lambda name, param: 0.1)
    ours = Muon(MuonSettings(0.9, torch.bfloat16), adam, {"w": fused}, {"w": rows}, sharded=False)
    theirs = torch.optim.Muon(apart, lr=0.02, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for done in range(3):
        grad = torch.randn_like(fused)
        fused.grad = 4 * grad
        for param, part in zip(apart, grad.split(rows)):
            param.grad = part
        ours.step(done, divisor=4)
        theirs.step()
    torch.testing.assert_close(fused, torch.cat(apart), atol=1e-6, rtol=0)
    assert (fused - start).abs().mean() > 1e-3


def test_clipping_unscaling_and_a_weights_own_lr_reach_the_update():
    """Muon ignores a constant scale, so the gradient's norm and the loss scale differ from step to step."""

    def own_lr(done):
        return 0.01 * (done + 1)

    block = nn.ModuleDict({name: nn.Linear(12, 8, bias=False) for name in ("own", "plain")})
    expected = copy.deepcopy(block)
    adam = AdamW(
        lambda done: 0.05, lambda name, param: 0.1, max_grad_norm=1.0, own_lr_schedule={"own.weight": own_lr}.get
    )
    group = SimpleNamespace(world=World(), device=torch.device("cpu"))
    engine = Engine(block, [block], adam, group, "ddp", Plan(), MuonSettings(0.9, torch.bfloat16))
    groups = [{"params": layer.parameters()} for layer in expected.values()]
    theirs = torch.optim.Muon(groups, lr=0.05, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for done, (size, loss_scale) in enumerate([(4.0, 1), (0.01, 1024), (0.5, 64)]):  # the second is not clipped
        for ours, param in zip(block.parameters(), expected.parameters()):
            param.grad = size * torch.randn_like(param)
            ours.grad = loss_scale * param.grad
        norm = nn.utils.get_total_norm([param.grad for param in expected.parameters()]).item()
        engine.optimizer_step(done, norm, loss_scale)
        for param in expected.parameters():
            param.grad /= max(1, norm + 1e-6)  # `clip_grad_norm_` multiplies, and bf16 could magnify the last bit
        theirs.param_groups[0]["lr"] = own_lr(done)
        theirs.step()
    for name, param in expected.named_parameters():
        torch.testing.assert_close(engine.muon.momentum[name], theirs.state[param]["momentum_buffer"])
        torch.testing.assert_close(block.get_parameter(name), param)


def test_the_blocks_matrices_get_muon_and_checkpoints_the_weights_alone(tmp_path):
    muon = train(tmp_path / "muon", *MUON, "--steps", 2)
    state = last_state(muon)
    matrices = {name for name, x in state.weights.items() if x.ndim == 2 and name.startswith("layers")}
    assert set(state.momentum) == matrices and set(state.exp_avg) == state.weights.keys() - matrices
    assert all(x.norm() > 0 for x in state.momentum.values())
    checkpoint = torch.load(muon / "2.pt", weights_only=True)
    assert checkpoint["weights"].keys() == state.weights.keys() and not checkpoint["exp_avg"]
    assert "checkpoints get the weights" in (muon / "train.log").read_text()

    adam = train(tmp_path / "adam", "--accumulation", 2, "--steps", 2)
    assert not last_state(adam).momentum and losses(adam)[1] != losses(muon)[1]
    with pytest.raises(UserError, match="holds the state of --optimizer muon"):
        train(muon, "--accumulation", 2)
    train(tmp_path / "switched", *MUON, "--steps", 3, "--resume", adam / "2.pt")
    assert "Muon's starts at 0" in (tmp_path / "switched" / "train.log").read_text()


def test_the_momentum_is_a_flag_and_survives_a_resume(tmp_path):
    whole = train(tmp_path / "whole", *MUON, "--steps", 4)
    train(tmp_path / "broken", *MUON, "--steps", 2)
    assert losses(train(tmp_path / "broken", *MUON, "--steps", 4)) == losses(whole)
    assert losses(train(tmp_path / "other", *MUON, "--steps", 4, "--muon_momentum", 0.5))[-1] != losses(whole)[-1]
