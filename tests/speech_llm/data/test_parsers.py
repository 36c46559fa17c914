"""Property tests: any MP3 or config gives a result or a clear error."""

import contextlib
import io
import random
import re

import pytest

from common.cli.errors import UserError
from common.data import mp3
from speech_llm.compat.config import PRESETS, read_config
from tests.speech_llm.test_nothing_silent import NOISE, encoded

VALUES = ["!ref ", "<sample_rate>", "<llm>", "[0]", " * ", "**", "//0", "!tuple ", "!new:a ", "[", "]", "{", "}", ": "]
VALUES += ["1e999", ".nan", "null", "!!bool ", "!!int ", "!!float ", "!!timestamp ", "? ", "(", ")", "2", "0", "3.5"]


def test_a_damaged_mp3_is_left_alone_or_gets_one_length_frame():
    data = encoded(NOISE[:6000], "MP3", 22050)
    bare = data[data.index(data[:2], 4) :]
    rng = random.Random(0)
    outcomes = set()
    for _ in range(2000):
        damaged = bytearray(bare[: rng.randrange(len(bare))])
        for _ in range(rng.randint(0, 3)):
            start = rng.choice([rng.randrange(4), rng.randrange(len(bare))])
            damaged[start : start + 1] = rng.choice([b"ID3", b"\xff", b"", rng.randbytes(1)])
        result = mp3.with_length(io.BytesIO(damaged), guessed=-1)
        outcomes.add(result is None)
        if result is not None:
            assert damaged.endswith(result[mp3._frame(result[:4]).size :])
            assert mp3.with_length(io.BytesIO(result), guessed=-1) is None
    assert outcomes == {True, False}


def test_any_value_in_a_config_is_read_or_named(tmp_path):
    text = (PRESETS / "tiny.yaml").read_text()
    places = list(re.finditer(r"(?<=: ).*", text))
    rng = random.Random(0)
    read = 0
    for _ in range(300):
        place = rng.choice(places)
        value = "".join(rng.choices(VALUES, k=rng.randint(1, 3)))
        (tmp_path / "a.yaml").write_text(text[: place.start()] + value + text[place.end() :])
        with contextlib.suppress(UserError):
            read_config(str(tmp_path / "a.yaml"))
            read += 1
    assert 0 < read < 300


@pytest.mark.parametrize(
    "line", ["a: !!bool maybe", "a: !!int ''", "a: !!timestamp x", "a: !!int [1]", "? !new:a\n: 1"]
)
def test_a_value_that_does_not_fit_its_tag_is_named(tmp_path, line):
    (tmp_path / "a.yaml").write_text(line)
    with pytest.raises(UserError, match="a.yaml: not valid YAML"):
        read_config(str(tmp_path / "a.yaml"))


def test_references_cannot_grow_without_limit(tmp_path):
    doubling = "".join(f"k{level}: [!ref <k{level + 1}>, !ref <k{level + 1}>]\n" for level in range(50))
    text = (PRESETS / "tiny.yaml").read_text().replace("lsm_weight: 0", "lsm_weight: !ref <k0>")
    (tmp_path / "a.yaml").write_text(f"{doubling}k50: 1\n{text}")
    with pytest.raises(UserError, match="expand to over 100,000 values"):
        read_config(str(tmp_path / "a.yaml"))
