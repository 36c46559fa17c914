"""The shared rules for held-out data, dropped data and outputs."""

import numpy as np
import pytest

from common.cli.errors import UserError
from common.data.dropped import require_enough_kept
from common.data.held_out import digest, not_held_out, refuse_shared_files, split_by_hash
from common.io.outputs import check_output, is_png, next_free
from common.io.text import read_text

DIGESTS = [digest(str(number).encode()) for number in range(4000)]


def test_a_split_has_its_share_and_never_holds_out_what_a_smaller_corpus_trained_on():
    assert split_by_hash(DIGESTS, 0.1).mean() == pytest.approx(0.1, abs=0.015)
    trained = np.zeros(0, bool)
    for size in range(2, 300):
        held_out = split_by_hash(DIGESTS[:size], 0.05)
        assert 0 < held_out.sum() < size and not (trained & held_out[: len(trained)]).any()
        trained = ~held_out
    assert split_by_hash([5, 9, 5], 0.5).tolist() == [True, False, True]
    assert [split_by_hash(DIGESTS[:9], share).sum() for share in (0, 1)] == [0, 9]


def test_items_and_files_in_both_sets_are_found_by_content(tmp_path):
    lines = []
    assert not_held_out([1, 2**63, 3], [2**63, 7], "rows", lines.append).tolist() == [True, False, True]
    assert lines == ["1 of 3 training rows are also in the validation set, and are left out."]
    for name, text in {"a": "one", "b": "two", "copy": "two"}.items():
        (tmp_path / name).write_text(text)
    refuse_shared_files([tmp_path / "a"], [tmp_path / "b"], "--train", "--val")
    with pytest.raises(UserError, match="copy has the contents of .*b, which is also in --val"):
        refuse_shared_files([tmp_path / "a", tmp_path / "copy"], [tmp_path / "b"], "--train", "--val")


@pytest.mark.parametrize(("most", "total", "share"), [(50, 1000, None), (5, 20, None), (2, 4, None), (30, 100, 0.3)])
def test_the_most_that_may_be_dropped(most, total, share):
    require_enough_kept(most, total, "rows", "a:1 is bad", share)
    with pytest.raises(UserError, match=f"{most + 1} of {total:,} rows .* a:1 is bad") as error:
        require_enough_kept(most + 1, total, "rows", "a:1 is bad", share)
    advised = float(str(error.value).partition("--max_bad_share ")[2].split()[0])
    require_enough_kept(most + 1, total, "rows", "a:1 is bad", advised)


def test_an_output_is_no_input_under_any_name(tmp_path):
    picture = tmp_path / "in" / "a.png"
    picture.parent.mkdir()
    picture.write_bytes(b"\x89PNG")
    (tmp_path / "link.png").symlink_to(picture)
    (tmp_path / "second.png").hardlink_to(picture)
    for name in ("in/a.png", "link.png", "second.png", "in"):
        with pytest.raises(UserError, match="which this command reads"):
            check_output(tmp_path / name, "--output", is_png, overwrite=True, inputs=[picture])


def test_a_default_name_takes_the_next_free_number(tmp_path):
    for name in ("song.mid", "song-2.png"):
        (tmp_path / name).touch()
    assert next_free(tmp_path / "song.mid", ".png").name == "song-3.mid"
    assert next_free(tmp_path / "other.mid").name == "other.mid"


@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_another_encoding_is_read_when_named_and_else_the_flag_is_named(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("봄이 온다\r\n여름".encode(encoding))
    assert read_text(tmp_path / "a.txt", encoding=encoding) == "봄이 온다\n여름"
    with pytest.raises(UserError, match="a.txt:1: this is not UTF-8 text .* --text_encoding"):
        read_text(tmp_path / "a.txt", encoding="utf-8")
