import pytest

from scripts.demos import speech_llm_data
from tests.speech_llm.helpers import flags
from tests.support import run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A Qwen2 folder and an odd number of utterances. Tests do not change it."""
    folder = tmp_path_factory.mktemp("speech") / "말 data"
    speech_llm_data.main(["--output_dir", str(folder), "--utterances", "23"])
    return folder


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """An unbroken run of two epochs, on one rank with two batches a step."""
    folder = tmp_path_factory.mktemp("speech-run")
    run("speech_llm.train", *flags(data, folder), "--accum_grad", 2)
    return folder
