"""Each launcher's environment, first as a pure function and then with real ranks."""

import pytest
import torch

from common.cli.errors import UserError
from common.cluster.group import pick_device
from common.dist import Node, World, expand_hosts, find_node, find_world, is_one_machine
from tests.support import Ranks, free_port, losses, run, torchrun_envs

TOY = "tests.common.toy"


def env(text):
    return dict(pair.split("=") for pair in text.split())


TORCHRUN = env("RANK=3 LOCAL_RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=29502")
SRUN = env(
    "SLURM_JOB_ID=120034 SLURM_STEP_ID=0 SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2 SLURM_STEP_NUM_TASKS=5 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NODELIST=n[08-10] SLURM_JOB_NODELIST=n[01-10] NPROC_PER_NODE=4"
)
ARNOLD = env(
    "ARNOLD_WORKER_GPU=8 ARNOLD_WORKER_NUM=2 ARNOLD_ID=1 ARNOLD_WORKER_0_HOST=fd00::7 "
    "ARNOLD_WORKER_0_PORT=9001,9002 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8"
)


@pytest.mark.parametrize(
    ("variables", "address", "expected"),
    [
        ({}, None, World()),
        (env("MASTER_ADDR=n1 MASTER_PORT=1 WORLD_SIZE=8"), None, World()),
        (TORCHRUN, None, World("torchrun", 3, 4, 1, 2, "n1", 29502)),
        (SRUN | TORCHRUN, None, World("srun + torchrun", 3, 4, 1, 2, "n1", 29502)),
        (SRUN, None, World("srun", 4, 5, 0, 1, "n08", 20034)),
        (SRUN | env("MASTER_ADDR=m MASTER_PORT=7"), None, World("srun", 4, 5, 0, 1, "m", 7)),
        (SRUN | env("MASTER_ADDR=m"), "tcp://[::1]:34566", World("srun", 4, 5, 0, 1, "::1", 34566)),
    ],
)
def test_find_world(variables, address, expected):
    assert find_world(variables, address) == expected


def test_a_batch_script_without_srun_is_one_process_and_says_so():
    world = find_world(env("SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=8"))
    assert world.size == 1 and "srun" in world.launcher


def test_find_node():
    assert find_node(ARNOLD) == Node(8, 2, 1, "fd00::7", 9001, "Arnold")
    assert find_node(ARNOLD | env("NPROC_PER_NODE=4 WORLD_SIZE=8 MASTER_PORT=5,6")) == Node(
        4, 2, 1, "fd00::7", 5, "Arnold"
    )
    assert find_node(env("NPROC_PER_NODE=2")) == Node(2)
    assert [find_node(one) for one in ({}, ARNOLD | TORCHRUN, SRUN)] == [None] * 3


def test_one_srun_task_a_node_starts_that_nodes_workers():
    a_node = SRUN | env("SLURM_PROCID=1 SLURM_NODEID=1 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=1(x3)")
    assert find_node(a_node) == find_node(a_node | env("NNODES=3")) == Node(4, 3, 1, "n08", 20034)
    assert find_node(a_node | env("NPROC_PER_NODE=")) is None
    assert find_node(a_node | TORCHRUN) is None
    with pytest.raises(UserError, match="NNODES is 2, but srun runs on 3 nodes"):
        find_node(a_node | env("NNODES=2"))


def test_a_rank_without_a_local_rank_is_the_nodes():
    dlc = env("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=7 NPROC_PER_NODE=8")
    assert find_node(dlc) == find_node(dlc | env("NNODES=2 NODE_RANK=1")) == Node(8, 2, 1, "n1", 7)


def test_steps_of_one_job_get_ports_of_their_own():
    assert len({find_world(SRUN | {"SLURM_STEP_ID": str(step)}).port for step in range(100)}) == 100


def test_only_what_is_known_to_be_one_machine_counts_as_one():
    unsized = {name: value for name, value in TORCHRUN.items() if name != "LOCAL_WORLD_SIZE"}
    cases = [TORCHRUN, unsized, SRUN, TORCHRUN | env("LOCAL_WORLD_SIZE=4"), unsized | env("MASTER_ADDR=localhost")]
    assert [is_one_machine(one, find_world(one)) for one in cases] == [False, False, False, True, True]


def test_expand_hosts():
    assert expand_hosts("n[08-10,15],gpu7,r[1-2]c[01-02]") == [
        "n08",
        "n09",
        "n10",
        "n15",
        "gpu7",
        "r1c01",
        "r1c02",
        "r2c01",
        "r2c02",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_world(env("RANK=0")), "WORLD_SIZE is not set"),
        (lambda: find_world(TORCHRUN | env("RANK=4")), "RANK is 4, but WORLD_SIZE is 4"),
        (lambda: find_world(TORCHRUN | env("LOCAL_RANK=two")), "LOCAL_RANK is 'two'"),
        (lambda: find_world(TORCHRUN | env("MASTER_PORT=70000")), "at most 65535"),
        (lambda: find_world(TORCHRUN | env("MASTER_ADDR=")), "MASTER_ADDR is not set"),
        (lambda: find_world(SRUN, "tcp://::1:5"), "for IPv6"),
        (lambda: find_node(ARNOLD | env("ARNOLD_ID=2")), "ARNOLD_ID is 2"),
        (lambda: find_node(ARNOLD | env("WORLD_SIZE=12")), "WORLD_SIZE is 12"),
        (lambda: find_node(env("NNODES=2 NODE_RANK=0")), "MASTER_ADDR is not set"),
        (lambda: expand_hosts("n[1-"), "cannot be read"),
        (lambda: expand_hosts("n[1-99999999999]"), "over the limit"),
    ],
)
def test_contradictions_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pick_device(World("srun", 1, 2, 1, 2)) == torch.device("cuda", 1)
    with pytest.raises(UserError, match="4 ranks run on this node, but it shows 2 GPUs"):
        pick_device(World("torchrun", 3, 4, 3, 4))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert pick_device(World("srun", 3, 4, 3, 4)) == torch.device("cuda", 0)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    run(TOY, "--out", out, "--steps", 2)
    return losses(out)


@pytest.mark.parametrize("launcher", ["torchrun", "srun", "Arnold"])
def test_real_ranks_under_each_launcher(expected, tmp_path, launcher):
    flags, port = ["--out", tmp_path, "--steps", 2, "--accumulation", 3], free_port()
    if launcher == "torchrun":
        ranks = Ranks("torch.distributed.run", ["--nproc_per_node=2", f"--master_port={port}", "-m", TOY, *flags], [{}])
    elif launcher == "srun":
        step = f"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) MASTER_PORT={port}"
        tasks = [f"SLURM_STEP_NODELIST=127.0.0.[1-2] SLURM_PROCID={n} SLURM_NODEID={n} SLURM_LOCALID=0" for n in (0, 1)]
        ranks = Ranks(TOY, flags, [env(f"{step} {task}") for task in tasks])
    else:
        job = f"ARNOLD_WORKER_GPU=1 ARNOLD_WORKER_NUM=2 ARNOLD_WORKER_0_HOST=127.0.0.1 ARNOLD_WORKER_0_PORT={port},1"
        ranks = Ranks("common.workers", ["-m", TOY, *flags], [env(f"{job} WORLD_SIZE=2 ARNOLD_ID={n}") for n in (0, 1)])
    result = ranks.wait()
    assert set(result.codes) == {0}, result.text
    assert f"Launcher: {launcher}; 2 x CPU, at tcp://" in result.out and "Effective batch: 6 rows" in result.out
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("rank", "message"), [(0, "rank 1 of 2 did not reach"), (1, "for rank 0 at tcp://")])
def test_a_peer_that_never_comes(tmp_path, rank, message):
    result = Ranks(TOY, ["--out", tmp_path, "--join_seconds", 3], [torchrun_envs(2)[rank]]).wait()
    assert result.codes == [2] and message in result.err and "Traceback" not in result.err
