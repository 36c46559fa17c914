"""Flags, YAML, text and tensor files as users really have them."""

import gzip
import lzma
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from common.cli.errors import UserError
from common.cli.flags import Parser, build, keys_of, option, refuse_unknown
from common.cli.yaml_file import parse_yaml
from common.io import files, text
from common.io.tensors import load_pt, unwrapped


@dataclass(frozen=True)
class Settings:
    """Flags."""

    peak_lr: float = option(0.1, "", least=0)
    steps: int = option(5, "", key="max_steps")
    fast: bool = option(False, "")
    kind: str = option("cosine", "", choices=("cosine", "linear"))
    out: Path | None = option(None, "")
    span: tuple[int, int] = option((0, 1), "")


def settings(flags="", yaml="{}"):
    section = parse_yaml(yaml, "a.yaml")
    refuse_unknown(section, keys_of(Settings))
    return build(Settings, Parser("x", "", Settings).read(flags.split()), section)


def test_flag_then_yaml_then_default():
    found = settings("--steps 1 --steps=7 --fast --out ~/한글", "peak_lr: 3e-4\nmax_steps: 9\nspan: [-6, 6]")
    assert found == Settings(3e-4, 7, True, "cosine", Path.home() / "한글", (-6, 6))
    assert settings("--peak-lr 2 --fast false", "fast: yes\nmax_steps: 1e5") == Settings(2.0, 100000)


def test_anchors_and_merges_work():
    assert parse_yaml("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}", "a")["b"] == {"p": 1, "q": 3}


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("flags", "yaml", "message"),
    [
        ("--peek_lr 1", "{}", "unknown flag --peek_lr. Did you mean --peak_lr"),
        ("--kind cosin", "{}", "Did you mean cosine"),
        ("--steps 1.5", "{}", "--steps is '1.5', but must be a whole number"),
        ("--peak_lr nan", "{}", "must be a number"),
        ("--peak_lr -1", "{}", "at least 0"),
        ("--span 1", "{}", "must be 2 values"),
        ("", "fast: true\nmax_step: 1", "a.yaml:2: unknown key max_step. Did you mean max_steps"),
        ("", "max_steps: true", "a.yaml:1: max_steps is True"),
        ("", "max_steps:", "max_steps is empty"),
        ("", "fast: 1\nfast: 0", "a.yaml:2: fast is already set on line 1"),
        ("", "kind: a\n\tfast: 1", "a.yaml:2: not valid YAML"),
        ("", "kind: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "kind: &a [*a]", "over the limit"),
        ("", ALIASES, "over the limit"),
        ("", "[" * 2000 + "]" * 2000, "over the limit"),
    ],
)
def test_mistakes_are_named(flags, yaml, message):
    with pytest.raises(UserError, match=message):
        settings(flags, yaml)


CLEAN = '{"a": "가\u2028나"}\n\n{"a": 2}\n'.encode()
SAVED = {
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "open end.jsonl": CLEAN[:-1],
    "a.jsonl.GZ": gzip.compress(CLEAN, mtime=0),
    "a.jsonl.xz": lzma.compress(CLEAN),
}
BROKEN = {
    "syntax.jsonl": (b'{}\n\n{"a": }', ":3: not valid JSON"),
    "cp949.jsonl": ('{}\n"가"'.encode("cp949"), ":2: this is not UTF-8"),
    "utf16.jsonl": ("{}".encode("utf-16-le"), ":1: this line holds a NUL, as UTF-16 does"),
    "twice.jsonl": (b'{"a": 1, "a": 2}', "appears twice"),
    "half.jsonl": (rb'"\ud83d"', "half of a character"),
    "deep.jsonl": (b"[" * 200_000, ":1: this JSON is nested too deeply"),
    "cut.jsonl.gz": (gzip.compress(CLEAN, mtime=0)[:-9], "damaged or cut short"),
    "plain.jsonl.xz": (CLEAN, "damaged or cut short"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_users_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert list(text.read_json_lines(tmp_path / name)) == [(1, {"a": "가\u2028나"}), (3, {"a": 2})]


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(UserError, match=f"{name}.*{BROKEN[name][1]}"):
        list(text.read_json_lines(tmp_path / name))


@pytest.mark.parametrize("content", ["x" * 11, "x\n" * 6])
def test_size_limits(tmp_path, content):
    (tmp_path / "a").write_text(content)
    with pytest.raises(UserError, match="over the limit of 10"):
        text.read_text(tmp_path / "a", 10)


def test_a_pickle_is_never_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": MakesFolder()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="more than tensors"):
        load_pt(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_wrapper_prefixes_are_dropped():
    assert unwrapped({"module._orig_mod.a._orig_mod.b": 1}, Path()) == {"a.b": 1}


def test_a_failed_write_leaves_the_old_folder(tmp_path):
    for content in ("first", "second"):
        with files.atomic(tmp_path / "a", folder=True) as aside:
            (aside / content).touch()
    with pytest.raises(OSError, match="full"), files.atomic(tmp_path / "a", folder=True):
        raise OSError("full")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "second"]


def test_tidy_mends_a_kill_between_two_renames(tmp_path):
    for name in (".replaced-a", ".replaced-b", "b", ".partial-1-a", ".mine"):
        (tmp_path / name).mkdir()
    files.tidy(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine", "a", "b"]


def test_walking_follows_links_and_meets_each_folder_once(tmp_path):
    for folder in ("root/b", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    for link, target in (("root/a", "root/b"), ("root/c", "elsewhere"), ("elsewhere/back", "root")):
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [Path(folder).name for folder, _, _ in files.walk(tmp_path / "root", pytest.fail)] == ["root", "a", "c"]


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_no_name_or_text_can_crash_a_line_of_the_log(encoding):
    code = r"from common.cli import errors, log; errors.run_command(lambda: log.say('\ubd04 caf\udce9.png'))"
    env = {**os.environ, "PYTHONIOENCODING": f"{encoding}:strict"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).decode() == "봄 caf\\udce9.png\n"
