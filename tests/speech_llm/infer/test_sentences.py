import random

import pytest

from speech_llm.infer.sentences import split_text


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Short. It stays.", ["Short. It stays."]),
        ('Dr. J. Lee paid 3.5. "Why?" So did I. Yes', ["Dr. J. Lee paid 3.5.", '"Why?"', "So did I.", "Yes"]),
        ("One, two, three, four, five and six.", ["One, two, three,", "four, five and six."]),
        ("今天天气很好。我们一起去公园散步吧！好不好？", ["今天天气很好。", "我们一起去公园散步吧！", "好不好？"]),
    ],
)
def test_where_text_is_cut(text, pieces):
    assert split_text(text, fits=lambda piece: len(piece) <= 20) == pieces


def test_every_piece_fits_and_nothing_is_lost():
    rng = random.Random(0)
    for _ in range(200):
        text = "a" + "".join(rng.choices(["a", "bcdefgh", " ", ". ", ", ", "Mr. ", "。"], k=30))
        pieces = split_text(text, fits=lambda piece: len(piece) <= 9)
        assert all(0 < len(piece) <= 9 for piece in pieces)
        assert "".join(pieces).replace(" ", "") == text.replace(" ", "")
