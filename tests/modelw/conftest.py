import pytest

from scripts.demos.modelw_data import write_songs
from tests.modelw.tiny import train


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    return write_songs(tmp_path_factory.mktemp("modelw") / "내 노래", count=12, bars=6)


@pytest.fixture(scope="session")
def trained(songs, tmp_path_factory):
    """The folder of an unbroken run of six steps, with dropout. Tests only read it."""
    folder = tmp_path_factory.mktemp("modelw") / "run"
    train(songs, folder)
    return folder
