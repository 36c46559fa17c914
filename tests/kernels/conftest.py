"""The kernels run on the GPU if there is one, else in the interpreter. Without triton these tests fail, not skip."""

import pytest
import torch

from tests.kernels import accumulator
from tests.kernels.interpreter import mend


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        mend()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        yield device


@pytest.fixture
def hopper_sums(monkeypatch):
    """Without a GPU, FP8 matmuls sum as Hopper's tensor cores do."""
    monkeypatch.setattr(accumulator, "enabled", True)


@pytest.fixture(params=["sm_90", "sm_100", "other"])
def each_table(request, monkeypatch):
    """In the interpreter, the tiles of each architecture in turn."""
    from quintet_kernels.gpu import tiles

    if not torch.cuda.is_available():
        monkeypatch.setattr(tiles, "tile", lambda name, device: tiles.TABLE[request.param][name])
