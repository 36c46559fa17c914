"""The driver of scripts/prove_gpu.sh, with made-up parts. The null GPU's tests run the real ones."""

import json
import time

import pytest

from common.cli.errors import UserError
from scripts.prove import __main__ as prove
from scripts.prove.parts import Finding, Part


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setattr(prove.signal, "signal", lambda *_: None)
    monkeypatch.setattr(prove, "PARTS", {})
    return prove.PARTS


def results(folder):
    return {name: part["result"] for name, part in json.loads((folder / "results.json").read_text())["parts"].items()}


def test_no_part_stops_the_rest_and_a_rerun_goes_on(parts, tmp_path, capsys):
    (tmp_path / "sleeper.py").write_text("import time; time.sleep(600)")
    hangs = [True]

    def slow(shop):
        assert "| broken |" in (tmp_path / "report.md").read_text(), "the report is written as it goes"
        if hangs:
            shop.run("trace", "--count", "-C", tmp_path, tmp_path / "sleeper.py")
        return Finding(True, "woke")

    parts["broken"] = Part("A missing module", 60, lambda shop: shop.require("no_such_module"))
    parts["slow"] = Part("A hang", 1, slow)
    parts["raises"] = Part("A bug", 60, lambda shop: 1 / 0)
    parts["wrong"] = Part("A bad value", 60, lambda shop: Finding(False, "two checks", "error 0.5"))
    parts["fine"] = Part("A good value", 60, lambda shop: Finding(True, "a | b"))
    assert prove.main([str(tmp_path), "--tiny"]) == 1
    expected = {"broken": "FAILED", "slow": "out of time", "raises": "FAILED", "wrong": "FAILED", "fine": "ok"}
    assert results(tmp_path) == expected
    out, err = capsys.readouterr()
    assert "No module named no_such_module" in out and "two checks; error 0.5" in out and "Run the same command" in err
    assert out.strip().splitlines()[-1].startswith("| fine | A good value | ok | a / b |")

    hangs.clear()
    parts["fine"] = Part("Not run again", 60, lambda shop: Finding(False, ""))
    prove.main([str(tmp_path), "--tiny"])
    assert results(tmp_path) == expected | {"slow": "ok"}


def test_no_part_starts_or_runs_past_the_limit(parts, tmp_path, monkeypatch):
    now = [0.0]
    deadlines = []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def takes_all_its_time(shop):
        deadlines.append(shop.deadline)
        now[0] = shop.deadline
        return Finding(True, "")

    parts.update({name: Part("", 300, takes_all_its_time) for name in "abc"})
    assert prove.main([str(tmp_path), "--tiny"]) == 0
    assert deadlines == [300, 530] and "| c |  | not run |" in (tmp_path / "report.md").read_text()


def test_results_of_another_machine_are_not_mixed_in(parts, tmp_path):
    (tmp_path / "results.json").write_text('{"machine": "another"}')
    with pytest.raises(UserError, match="another machine"):
        prove.main([str(tmp_path), "--tiny"])
