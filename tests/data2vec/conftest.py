import pickle
import shutil
from types import SimpleNamespace

import pytest
import torch

from data2vec.compat import pt_file
from scripts.demos import data2vec_data
from tests.data2vec.runs import pretrain
from tests.support import reference


class TensorUnpickler(pickle.Unpickler):
    """In place of `weights_only`, which in torch 1.13 cannot read a float."""

    def find_class(self, module, name):
        assert f"{module}.{name}" in ("torch._utils._rebuild_tensor_v2", "collections.OrderedDict"), (module, name)
        return super().find_class(module, name)


TENSORS_ONLY = SimpleNamespace(__name__="pickle", Unpickler=TensorUnpickler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("caches")))
        yield


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """The reference case. For an old torch, its files get the copies that `convert` would write on a newer one."""
    if not pt_file.needs_copy():
        return reference("data2vec")
    folder = shutil.copytree(reference("data2vec"), tmp_path_factory.mktemp("case") / "data2vec")
    for path in folder.glob("*.pt"):
        pt_file.write_copy(pt_file.copy_of(path), torch.load(path, pickle_module=TENSORS_ONLY), path)
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Five classes: 20 training images, 5 for validation."""
    folder = tmp_path_factory.mktemp("images") / "도형 shapes"
    data2vec_data.main(["--out", str(folder), "--count", "4"])
    return folder


@pytest.fixture(scope="session")
def pretrained(shapes, tmp_path_factory):
    """The output folder of an unbroken run in one process."""
    out = tmp_path_factory.mktemp("pretrained")
    pretrain(shapes, out)
    return out
