"""Whole jobs, under the real launchers."""

import socket
import sys

import pytest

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
