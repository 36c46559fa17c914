"""The driver of scripts/prove_gpu.sh, with made-up parts. The null GPU's tests run the real ones."""

import json
import math
import os
import sys
import tarfile
import time
import zipfile

import pytest

from common.cli.errors import UserError
from quintet_kernels import Hardware
from scripts.prove import __main__ as prove
from scripts.prove import parts as real
from scripts.prove.parts import Finding, Part
from scripts.prove.workshop import Failed, Skipped, Workshop


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.setattr(prove.signal, "signal", lambda *_: None)
    monkeypatch.setattr(prove, "PARTS", {})
    return prove.PARTS


def results(folder):
    return {name: part["result"] for name, part in json.loads((folder / "results.json").read_text())["parts"].items()}


def archived(folder):
    with tarfile.open(folder / "proof.tar.gz") as archive:
        return {one.name: archive.extractfile(one).read().decode() for one in archive if one.isfile()}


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


def test_the_archive_has_all_results_after_a_failure_a_timeout_and_a_signal(parts, tmp_path):
    def leaves_a_file(ending):
        def run(shop):
            shop.folder.mkdir(parents=True)
            (shop.folder / "table.md").write_text(f"figures of {shop.part}")
            shop.run("platform")
            raise ending

        return Part("", 60, run)

    (tmp_path / "corpus.txt").write_text("the user's own")
    endings = {"a": Failed("broke"), "b": prove.OutOfTime(), "c": Skipped("no text"), "d": KeyboardInterrupt()}
    parts.update({name: leaves_a_file(ending) for name, ending in endings.items()})
    with pytest.raises(KeyboardInterrupt):
        prove.main([str(tmp_path), "--tiny"])
    assert results(tmp_path) == {"a": "FAILED", "b": "out of time", "c": "skipped", "d": "out of time"}
    names = ["report.md", "results.json", "log.txt", *(f"parts/{name}/table.md" for name in "abcd")]
    assert archived(tmp_path) == {f"proof/{name}": (tmp_path / name).read_text() for name in names}

    parts["a"] = Part("", 60, lambda shop: Finding(True, ""))
    assert prove.main([str(tmp_path), "a", "--tiny"]) == 0
    report = archived(tmp_path)["proof/report.md"]
    assert "figures of b" in report and "figures of a" not in report


def test_the_parts_import_from_the_wheels(parts, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    monkeypatch.setattr(prove, "REQUIREMENTS", tmp_path / "requirements.txt")
    prove.REQUIREMENTS.write_text("carried==1.0")
    parts["a"] = Part("", 60, lambda shop: Finding(True, shop.require("carried").last_line))
    command = [str(tmp_path / "out"), "--tiny", "--wheels", str(tmp_path)]
    with pytest.raises(UserError, match="carried==1.0"):
        prove.main(command)

    with zipfile.ZipFile(tmp_path / "carried-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "print('from the wheel')")
        wheel.writestr("carried-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: carried\nVersion: 1.0\n")
        wheel.writestr("carried-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("carried-1.0.dist-info/RECORD", "")
    assert prove.main(command) == 0
    assert "| ok | from the wheel |" in (tmp_path / "out" / "report.md").read_text()


def timed(speeds):
    """A result of the step benchmark in which ours makes 600 tokens/s. A speed of None is a failure."""
    contenders = {"quintet": {"speed": 600, "peak_gib": None}}
    contenders |= {name: {"speed": speed} if speed else {"failure": "no module"} for name, speed in speeds.items()}
    return {"unit": "tokens", "contenders": contenders}


@pytest.mark.parametrize(("speeds", "faster"), [((500, 400), 0), ((400, 500), 1), ((None, 500), 1)])
def test_the_faster_fp8_peer_is_quoted(speeds, faster):
    finding = real.judge_steps(timed({**dict(zip(real.FP8_PEERS, speeds)), "bf16": 550}), real.FP8_PEERS)
    assert finding.ok and finding.measured == f"600 tokens/s; 1.20x {real.FP8_PEERS[faster]}"


def test_a_step_without_its_peer_is_not_ok():
    failed = dict.fromkeys(real.FP8_PEERS)
    finding = real.judge_steps(timed({**failed, "bf16": 300}), real.FP8_PEERS)
    assert not finding.ok and finding.text.startswith("no FP8 peer ran") and finding.measured == "600 tokens/s"
    with pytest.raises(Failed, match="no FP8 peer ran"):
        real.judge_steps(timed(failed), real.FP8_PEERS)
    with pytest.raises(Failed, match="no peer ran"):
        real.judge_steps(timed({"quintet, --cuda_graphs false": 500, "transformers": None}))


def test_both_losses_are_peers_of_the_real_case():
    from scripts.bench.step import find_case

    for tiny, peers in ((False, real.FP8_PEERS + real.BF16_PEERS), (True, real.TINY_FP8_PEERS + real.TINY_BF16_PEERS)):
        assert set(peers) <= find_case("korean_llm", tiny)[1].contenders.keys()
    assert ["Liger" in peer for peer in real.FP8_PEERS] == [False, True]


@pytest.mark.parametrize("kernel", ["triton", "scaled_mm"])
@pytest.mark.parametrize(("error", "ok"), [(0.0099, True), (0.0101, False), (math.inf, False)])
def test_only_the_accumulators_error_is_limited(kernel, error, ok):
    correct = {"tokens": 128, "rounding": 0.04, "accumulator": {"triton": 0.001, "scaled_mm": 0.001}}
    rows = [correct, {**correct, "accumulator": {**correct["accumulator"], kernel: error}}, correct]
    assert real.judge_gradients(rows).ok == ok


def test_convergence_is_skipped_on_a_repeated_text_and_without_fp8(tmp_path):
    shop = Workshop(tmp_path, tmp_path, prove.DEFAULT_TEXTS[-1:], tiny=True, hardware=Hardware(), deadline=math.inf)
    with pytest.raises(Skipped, match="needs real text"):
        real.compare_loss_curves(shop)
    shop.hardware = Hardware("cuda", "A100", 80)
    with pytest.raises(Skipped, match="A100 has no FP8"):
        real.compare_loss_curves(shop)
