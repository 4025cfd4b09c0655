"""Jobs that are killed, frozen or pre-empted."""

import re
import signal
import sys

import pytest

from tests.cluster.test_jobs import LAUNCHERS, free_port
from tests.support.commands import ROOT, finish, needs_mpirun, output_of, run, script, start
from tests.support.warm import warm


def test_a_short_fault_run():
    out = output_of(sys.executable, "benchmarks/faults.py", "--kills", 12)
    assert "killed inside a save: 6" in out
    for fault in ("freeze_a_rank", "flip_a_byte", "lose_a_file"):
        assert f"{fault}: resumed and ended right" in out


PREEMPTED = """
import os, signal, sys, torch, metaopt
cluster = metaopt.init(handle_signals=True, timeout=60)
strategy = metaopt.DistributedStrategy(bmuf=True, gradient_accumulation=True)
strategy.gradient_accumulation_configs = {"k_steps": 2}
model = torch.nn.Linear(2, 2)
_, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
cluster.print("ready")
while not optimizer.should_stop:
    if sys.argv[1:] and (cluster.rank, optimizer.windows) == (1, 3):
        os.kill(os.getpid(), signal.SIGTERM)
    optimizer.minimize(model(torch.ones(2)).sum())
cluster.print("stopped at", cluster.gather(torch.tensor(optimizer.updates)).unique().tolist())
"""


def test_a_signal_to_one_rank_stops_all_at_the_same_update(tmp_path):
    out = output_of("launch/torchrun.sh", 3, *warm(script(tmp_path, PREEMPTED), "by itself"))
    assert out.splitlines() == ["ready", "stopped at [4]"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
def test_the_launch_scripts_pass_signals_on(tmp_path, launcher, number):
    job = start(f"launch/{launcher}.sh", 2, *warm(script(tmp_path, PREEMPTED)))
    assert job.stdout.readline() == "ready\n"
    job.send_signal(number)
    assert re.fullmatch(r"stopped at \[\d+\]\n", finish(job).stdout)


def test_a_frozen_rank_0_that_keeps_the_store_is_named_in_time(tmp_path):
    frozen = """
import os, signal, time, metaopt
cluster = metaopt.init(timeout=12)
cluster.barrier()
start = time.monotonic()
if cluster.is_main:
    os.kill(os.getpid(), signal.SIGSTOP)
try:
    cluster.barrier()
except metaopt.ClusterError as error:
    print(time.monotonic() - start < 12, error, flush=True)
"""
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    path, variables["LOCAL_WORLD_SIZE"] = script(tmp_path, frozen), "2"
    ranks = [start(sys.executable, path, RANK=rank, **variables) for rank in "01"]
    try:
        out = finish(ranks[1], limit=60).stdout
    finally:
        ranks[0].kill()
        finish(ranks[0])
    assert out.startswith("True Lost contact")
    assert "Dead or frozen: rank 0" in out


@needs_mpirun
def test_an_exception_ends_a_job_that_uses_mpi_itself(tmp_path):
    text = """
from mpi4py import MPI
import metaopt
assert metaopt.init().is_main, "rank 1 gives up"
MPI.COMM_WORLD.recv(source=1)
"""
    result = run("launch/mpirun.sh", 2, script(tmp_path, text))
    assert result.returncode != 0
    assert "rank 1 gives up" in result.stderr


def test_the_digits_example_resumes_by_itself_after_a_restart(tmp_path):
    crashing = f"""
import os, runpy, sys, metaopt
step = metaopt.ComposedOptimizer.step
def crash_once(self):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and self.windows == 40:
        os._exit(1)
    step(self)
metaopt.ComposedOptimizer.step = crash_once
sys.path.insert(0, {str(ROOT / "examples")!r})
runpy.run_module("digits", run_name="__main__")
"""
    launch, arguments = ROOT / "launch/torchrun.sh", ["--epochs", 6]
    out = output_of(
        launch, 2, *warm(script(tmp_path, crashing), *arguments), cwd=tmp_path, MAX_RESTARTS="1"
    )
    assert re.search("resuming after (22|33) windows", out)
    assert (
        out.splitlines()[-1]
        == output_of(launch, 2, *warm("examples/digits.py", *arguments)).splitlines()[-1]
    )
