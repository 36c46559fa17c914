"""Nothing is left running or listening, and launchers restart a run as their own docs say."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from common.resume.state import saved_states
from tests.support import Ranks, free_port, losses, rows, run, start, wait_for

TOY = "tests.common.toy"
ENDLESS = ("--steps", 10**6, "--accumulation", 1, "--save_every", 5)
MAPPING = """
import time
from common.io.process_map import ordered_map
list(ordered_map(time.sleep, [1000] * 4, workers=2))
"""
LEAVING = """
import sys
from korean_llm import recipe
from korean_llm.settings import read_settings
job = recipe.Job
recipe.Job = lambda **fields: job(**fields | {"loader_workers": 1})
steps = recipe.train(read_settings(sys.argv[2:]))
for step in steps:
    exec(sys.argv[1])
    break
"""


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or stat.read_text().rpartition(")")[2].split()[0] == "Z"


def steps_done(folder):
    return len(rows(folder)) if (folder / "metrics.jsonl").exists() else 0


def listening_addresses(pid):
    """The local addresses of a process's listening TCP sockets, in the hexadecimal form of /proc."""
    own = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()}
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [fields[1].partition(":")[0] for fields in sockets if fields[3] == "0A" and f"socket:[{fields[9]}]" in own]


def test_mapping_workers_end_with_a_parent_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", MAPPING]) as parent:
        wait_for(lambda: len(children(parent.pid)) == 2)
        workers = children(parent.pid)
        parent.kill()
    wait_for(lambda: all(map(is_gone, workers)), seconds=20)


def test_ranks_on_one_machine_listen_on_loopback_and_save_when_the_launcher_dies(tmp_path):
    launcher = start("common.workers", "--nproc_per_node", 2, "-m", TOY, "--out", tmp_path, *ENDLESS)
    wait_for(lambda: steps_done(tmp_path) >= 2)
    ranks = children(launcher.processes[0].pid)
    addresses = [address for rank in ranks for address in listening_addresses(rank)]
    launcher.processes[0].kill()
    wait_for(lambda: all(map(is_gone, ranks)), seconds=60)
    assert len(ranks) == 2 and set(addresses) == {"0100007F"}
    assert max(saved_states(tmp_path).values()) == steps_done(tmp_path)


@pytest.mark.parametrize(("statement", "status"), [("", 0), ("raise ValueError", 1)])
def test_a_program_that_leaves_the_loop_exits_with_its_checkpoint_written(tmp_path, statement, status):
    (tmp_path / "a.bin").write_bytes(b"".join(number.to_bytes(2, "little") for number in range(500)))
    flags = [
        "--config",
        "tiny",
        "--max_seq_len",
        "16",
        "--train_data",
        "a.bin",
        "--save_interval",
        "1",
        "--report_to",
        "none",
    ]
    result = subprocess.run(
        [sys.executable, "-c", LEAVING, statement, *flags], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == status and result.stderr.count("Traceback") == status, result.stderr
    assert (tmp_path / "checkpoints/checkpoint-0000001/model.pt").exists()


def agent(port, nodes, folder, *flags, **variables):
    """One node's torchrun, with one worker."""
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=last_call_timeout=1"]
    options = [f"--nnodes={nodes}", "--local-addr=127.0.0.1", "--max-restarts=3", *rendezvous]
    return Ranks("torch.distributed.run", [*options, "-m", TOY, "--out", folder, *flags], [variables])


@pytest.mark.exhaustive
def test_after_a_kill_torchrun_restarts_two_nodes_to_the_unbroken_runs_losses(tmp_path):
    flags = ("--steps", 150, "--accumulation", 1, "--save_every", 5, "--join_seconds", 60)
    port = free_port()
    agents = [agent(port, 2, tmp_path / "broken", *flags) for _ in range(2)]
    wait_for(lambda: steps_done(tmp_path / "broken") >= 8)
    os.kill(children(agents[1].processes[0].pid)[0], signal.SIGKILL)
    results = [one.wait() for one in agents]
    assert [result.codes for result in results] == [[0], [0]], results[0].text + results[1].text
    assert "Resuming from" in results[0].out + results[1].out
    run(TOY, "--out", tmp_path / "whole", *flags, ranks=2)
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")


@pytest.mark.exhaustive
def test_a_node_that_joins_does_not_make_fresh_start_over_again(tmp_path):
    port = free_port()
    arguments = (port, "1:2", tmp_path, *ENDLESS, "--fresh")
    agents = [agent(*arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")]
    try:
        wait_for(lambda: steps_done(tmp_path) >= 8)
        agents.append(agent(*arguments, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"))
        wait_for(lambda: " step " in (tmp_path / "train.log").read_text().partition("2 x CPU")[2].partition("Estim")[2])
    finally:
        for one in agents:
            one.processes[0].terminate()
            one.wait()
    assert "Resuming from" in (tmp_path / "train.log").read_text()
    assert not (tmp_path / "superseded").exists()
