import json

import numpy as np
import pytest

from korean_llm import prepare, tokenizer
from tests.support import ROOT, reference

TEXT = ROOT / "scripts/demos/korean_llm.txt"


@pytest.fixture(scope="session")
def case():
    return reference("korean_llm")


@pytest.fixture(scope="session")
def expected(case):
    return json.loads((case / "expected.json").read_text())


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder with a tokenizer and train.bin, made from the demo's text, and val.bin, with its ids reversed."""
    folder = tmp_path_factory.mktemp("말 뭉치")
    tokenizer.main(["--input", str(TEXT), "--vocab_size", "520", "--output_dir", str(folder)])
    prepare.main(
        ["--input", str(TEXT), "--tokenizer", str(folder), "--output", str(folder / "train.bin"), "--val_split=0"]
    )
    np.fromfile(folder / "train.bin", "<u2")[::-1].tofile(folder / "val.bin")
    return folder
