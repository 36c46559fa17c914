"""Settings for the whole suite. They are made before any test imports torch or triton."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.getenv("PYTHONPATH")])])
for name in [name for name in os.environ if name.startswith(("SLURM_JOB", "SLURM_STEP", "ARNOLD_"))]:
    del os.environ[name]
# The trackers stay offline. Their error reports would still go out, and their system probes ask for cloud metadata.
for name in [name for name in os.environ if name.startswith(("WANDB_", "COMET_"))]:
    del os.environ[name]
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    COMET_START_ONLINE="false",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_AUTO_LOG_ENV_DETAILS="false",
    COMET_AUTO_LOG_CO2="false",
)


def _interpret_without_a_gpu():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported, by whichever test


_interpret_without_a_gpu()  # not in a hook: a folder's own conftest.py may be imported before those run


def pytest_make_parametrize_id(val, argname):
    """Bytes and long text are named by their argument.

    Parallel workers must collect the same ids, and such values can differ between them: gzip stamps in the time.
    """
    return argname if isinstance(val, bytes) or (isinstance(val, str) and len(val) > 60) else None


def pytest_collection_modifyitems(items):
    """Files of a few long tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_compile.py", "test_docs.py"))


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
