"""Whole jobs, under the real launchers."""

import socket
import sys

import pytest

import metaopt
from tests.support.commands import finish, needs_mpirun, output_of, run, script, start
from tests.support.warm import warm

LAUNCHERS = ["torchrun", pytest.param("mpirun", marks=needs_mpirun)]

WHO = """
import sys, metaopt
c = metaopt.init(timeout=60)
c.print(c.launcher, c.world_size, c.local_world_size, c.mean(c.local_rank), sys.argv[1:])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_know_who_they_are_and_arguments_stay_text(tmp_path, launcher):
    arguments = ["two words", "$(id)", "--n", "'"]
    out = output_of(f"launch/{launcher}.sh", 3, script(tmp_path, WHO), *arguments)
    assert out == f"{launcher} 3 3 1.0 {arguments}\n"


@needs_mpirun
def test_torchrun_started_by_mpirun_wins(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    out = output_of("launch/mpirun.sh", 1, *torchrun, "--nproc-per-node", 2, script(tmp_path, WHO))
    assert out == "torchrun 2 2 0.5 []\n"


def test_sruns_variables_are_enough(tmp_path):
    step = {"JOB_ID": "9", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_NUM_NODES": "1"}
    variables = {f"SLURM_{name}": value for name, value in step.items()}
    variables |= {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": free_port()}
    ranks = [
        start(sys.executable, script(tmp_path, WHO), SLURM_PROCID=r, **variables) for r in "01"
    ]
    assert [finish(rank).stdout for rank in ranks] == ["srun 2 2 0.5 []\n", ""]


def start_by_hand(ranks, path, *arguments):
    job = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, *warm(path, *arguments)]
    return [start(*command, RANK=str(rank), **job) for rank in range(ranks)]


SRUN = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}
SRUN |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
OWN_GROUP = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""


@pytest.mark.parametrize(
    ("variables", "before", "message"),
    [
        ({"PMI_RANK": "3", "PMI_SIZE": "32"}, "", "PMI_SIZE says that this job has 32 ranks"),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, "", "srun started 2 tasks, but WORLD_SIZE is 1"),
        (SRUN, OWN_GROUP, "srun started 2 ranks, but the process group that exists has one"),
    ],
    ids=["no MPI to match", "a stale RANK", "a library's own group"],
)
def test_one_of_several_ranks_never_trains_alone(tmp_path, variables, before, message):
    path = script(tmp_path, before + WHO)
    result = run(sys.executable, *warm(path), GLOO_SOCKET_IFNAME="lo", **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"ClusterError: {message}" in result.stderr


def test_a_torchrun_of_one_node_in_each_task_warns(tmp_path):
    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "1"}
    result = run(sys.executable, *warm(script(tmp_path, WHO)), **SRUN, **torchrun)
    assert result.stdout == "torchrun 1 1 0.0 []\n"
    assert "train.py:3: StrategyWarning: srun started 2 tasks, but this torchrun" in result.stderr


@needs_mpirun
def test_copies_of_metaopt_launch_under_mpirun_make_one_job(tmp_path):
    launch = warm("-m", "metaopt", "launch", *warm(script(tmp_path, WHO)))
    assert output_of("launch/mpirun.sh", 3, *launch, WORLD_SIZE="3") == "mpirun 3 3 1.0 []\n"


@pytest.mark.parametrize("via", [*LAUNCHERS, "by hand"])
def test_a_job_on_one_machine_listens_on_loopback_only(tmp_path, via):
    text = """
import os, psutil, metaopt
cluster = metaopt.init(timeout=60)
port = int(os.environ.get("MASTER_PORT", 0))
# MPI has been finalized. Under torchrun, the store is the launcher's.
listening = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
owners = {os.getpid(), *(each.pid for each in listening if each.laddr.port == port)}
cluster.print({each.laddr.ip for each in listening if each.pid in owners})
cluster.barrier()
"""
    path = script(tmp_path, text)
    if via == "by hand":
        out, _ = (finish(rank).stdout for rank in start_by_hand(2, path))
    else:
        launch = warm("-m", "metaopt", "launch", "--via", via, "--procs-per-node=2", *warm(path))
        out = output_of(sys.executable, *launch)
    assert out == "{'127.0.0.1'}\n"


def test_ranks_join_again_after_the_process_group_is_destroyed(tmp_path):
    again = f"{WHO}\nc.barrier(); import torch; torch.distributed.destroy_process_group()\n{WHO}"
    ended = [finish(rank) for rank in start_by_hand(2, script(tmp_path, again))]
    assert ended[0].stdout == "torchrun 2 2 0.5 []\n" * 2, ended


@pytest.mark.ranks(2)
def test_a_later_backend_is_a_warning(cluster):
    assert metaopt.init("GLOO") is cluster
    with pytest.warns(metaopt.StrategyWarning, match="already runs on gloo"):
        assert metaopt.init("nccl") is cluster


def test_a_process_group_that_exists_is_adopted(tmp_path):
    own = f"""
import os, torch.distributed as dist
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(os.environ["R"]), world_size=2)
{WHO}
dist.destroy_process_group()
"""
    ranks = [
        start(sys.executable, script(tmp_path, own), R=r, GLOO_SOCKET_IFNAME="lo") for r in "01"
    ]
    assert [finish(rank).stdout for rank in ranks] == ["external 2 2 0.5 []\n", ""]


def test_a_rank_that_never_joins_is_named(tmp_path):
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    result = run(
        sys.executable, "-c", "import metaopt; metaopt.init(timeout=1)", RANK="0", **variables
    )
    assert "ClusterError: Ranks [1] did not join within 1 seconds" in result.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_exception_on_one_rank_ends_the_job(tmp_path, launcher):
    failing = """
import torch, metaopt
model = torch.nn.Linear(2, 2)
sgd = torch.optim.SGD(model.parameters())
_, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
optimizer.backward(model(torch.ones(2)).sum())
assert metaopt.init().is_main, "rank 1 gives up"
optimizer.step()
"""
    result = run(f"launch/{launcher}.sh", 2, script(tmp_path, failing))
    assert result.returncode != 0
    assert "rank 1 gives up" in result.stderr


def test_restarts_find_each_other(tmp_path):
    flaky = """
import os, metaopt
cluster = metaopt.init(timeout=30)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
cluster.print(attempt, cluster.mean(cluster.rank))
cluster.barrier()
if attempt < 3:
    os._exit(1)
"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts", 3]
    out = output_of(
        *torchrun,
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
        *warm(script(tmp_path, flaky)),
    )
    assert out.splitlines() == ["0 0.5", "1 0.5", "2 0.5", "3 0.5"]
