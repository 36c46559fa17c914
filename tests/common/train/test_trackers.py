"""A tracker that is missing, fails or hangs costs a line."""

import os
import signal
import socket
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import soundfile

from common.cli.log import Log
from common.cli.options import Service, Tracking, chosen_trackers
from common.train import trackers
from common.train.trackers import Trackers
from tests.support import wait_for
from tests.trackers import StandIns, board_tags, wandb_records

BOTH = [Service("wandb"), Service("comet")]


def started(folder):
    sinks = Trackers(Log())
    sinks.add_tensorboard(folder / "board", step=0)
    sinks.add_services(BOTH, folder=folder, run_id="a" * 32, config={"out": folder})
    return sinks


@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        (None, ["wandb"]),
        (["none"], []),
        (["comet_ml", "tensorboard"], ["tensorboard", "comet"]),
        (["all"], ["tensorboard", "wandb", "comet"]),
    ],
)
def test_what_report_to_means(flag, meant):
    assert chosen_trackers(flag, default=["wandb"]) == meant


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise ConnectionError('it went away')", "it went away"), ("os._exit(9)", "its process ended with status 9")],
)
def test_a_failing_service_is_one_warning_and_spares_the_other_sinks(fault, cause, tmp_path, monkeypatch, capsys):
    StandIns(tmp_path, monkeypatch, fault)
    sinks = started(tmp_path)
    for step in (1, 2, 3):
        sinks.scalars(step, {f"tag{step}": 1.0})
    sinks.close()
    out = capsys.readouterr().out
    for title in ("Weights & Biases", "Comet"):
        assert out.count(f"{title} failed, and training goes on without it: {cause}") == 1
    assert board_tags(tmp_path / "board") == {"tag1", "tag2", "tag3"}


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_hanging_service_is_killed(tmp_path, monkeypatch, capsys):
    libraries = StandIns(tmp_path, monkeypatch, "time.sleep(3600)")
    sinks = started(tmp_path)
    for step in range(100):  # more than a pipe holds
        sinks.scalars(step, {"x" * 2000: 1.0})
    wait_for(lambda: libraries.calls("wandb", "log") and libraries.calls("comet_ml", "log"))
    sinks.close(seconds=0)
    out = capsys.readouterr().out
    assert "Weights & Biases did not answer" in out and "Comet did not answer" in out and "failed" not in out
    pids = [libraries.calls(library, "log")[0]["pid"] for library in ("wandb", "comet_ml")]
    wait_for(lambda: not any(map(is_running, pids)))


def test_the_signal_that_stops_a_job_loses_no_row(tmp_path, monkeypatch):
    libraries = StandIns(tmp_path, monkeypatch)
    sinks = started(tmp_path)
    wait_for(lambda: libraries.calls("wandb", "start"))
    os.kill(libraries.calls("wandb", "start")[0]["pid"], signal.SIGTERM)
    sinks.scalars(1, {"loss": 2.0})
    sinks.close()
    assert libraries.tags("wandb") == {"loss"} and libraries.calls("wandb", "finish")


def test_a_board_that_cannot_be_written_is_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    sinks = Trackers(Log())
    sinks.add_tensorboard(tmp_path / "file" / "board", step=0)
    sinks.scalars(1, {"loss": 2.0})
    sinks.close()
    assert "TensorBoard failed, and training goes on" in capsys.readouterr().out


def test_a_missing_or_disabled_service_gets_a_line(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setitem(sys.modules, "comet_ml", None)
    trackers.announce(Tracking(services=tuple(BOTH)), Log())
    out = capsys.readouterr().out
    assert "Trackers: none" in out
    assert "Weights & Biases is off (WANDB_MODE is disabled)" in out
    assert "Comet is off (comet_ml is not installed)" in out


@pytest.mark.exhaustive
def test_sound_reaches_the_real_libraries_offline(tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", np.linspace(-1, 1, 800), 8000)
    sinks = started(tmp_path)
    sinks.scalars(3, {"loss": 2.0})
    sinks.audio(3, {"CV/sample": tmp_path / "a.wav"})
    sinks.close(seconds=120)
    assert "WARN" not in capsys.readouterr().out
    sound = (tmp_path / "a.wav").read_bytes()
    assert [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/files/media/**/*.wav")] == [sound]
    [archive] = tmp_path.glob("comet/*.zip")
    with zipfile.ZipFile(archive) as comet:
        assert sound in map(comet.read, comet.namelist())


def test_the_libraries_are_told_to_send_nothing_but_metrics_and_settings(tmp_path, monkeypatch):
    stand_ins = StandIns(tmp_path, monkeypatch)
    started(tmp_path).close()
    wandb = stand_ins.calls("wandb", "start")[0]["settings"]
    comet = stand_ins.calls("comet_ml", "start")[0]["experiment_config"]
    assert all(wandb[key] for key in ("disable_git", "disable_code", "x_disable_meta", "x_disable_stats"))
    assert [comet[key] for key in ("log_git_patch", "log_git_metadata", "log_env_details", "log_code")] == [False] * 4


@pytest.mark.exhaustive
def test_the_real_libraries_record_no_git_diff_and_no_host(tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "a.py").write_text("")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["remote", "add", "origin", "/private-remote"], ["add", "."], ["commit", "-m", "a"]):
        subprocess.run(["git", *author, *words], cwd=repository, check=True, capture_output=True)
    (repository / "a.py").write_text("private = 1")
    monkeypatch.chdir(repository)
    sinks = started(tmp_path)
    sinks.scalars(1, {"loss": 2.0})
    sinks.close(seconds=120)

    [wandb] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    with zipfile.ZipFile(next(tmp_path.glob("comet/*.zip"))) as comet:
        sent = [wandb.read_bytes(), b"".join(map(comet.read, comet.namelist()))]
    for content in sent:
        assert b"loss" in content
        assert not [word for word in (b"private-remote", b"git-patch", b"git_patch", b"diff.patch") if word in content]
    assert socket.gethostname() not in [record.run.host for record in wandb_records(wandb)]
    assert not list(tmp_path.glob("wandb/offline-run-*/files/*"))
