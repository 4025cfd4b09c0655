"""Jobs that are killed, frozen or pre-empted."""

import re
import signal
import sys
import time

import pytest

from benchmarks import s3_server
from tests.cluster.test_jobs import LAUNCHERS, free_port, start_by_hand
from tests.support.commands import ROOT, finish, needs_mpirun, output_of, run, script, start
from tests.support.warm import warm


@pytest.mark.slow
def test_a_short_fault_run():
    out = output_of(sys.executable, "benchmarks/faults.py", "--kills", 6)
    assert "killed inside a save: 3" in out
    for fault in ("freeze_a_rank", "flip_a_byte", "lose_a_file"):
        assert f"{fault}: resumed and ended right" in out


@pytest.mark.slow
@pytest.mark.skipif(not s3_server.WEED, reason=s3_server.MISSING)
def test_a_short_fault_run_against_s3():
    options = ["--s3", "--kills", 2, "--outages", 1, "--kills-only"]
    out = output_of(sys.executable, "benchmarks/faults.py", *options)
    assert "killed inside a save: 1" in out
    assert "server was killed inside a save and ended right: 1" in out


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


@pytest.mark.slow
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


COMPOSED = """
import os, signal, sys, time, torch, metaopt
cluster = metaopt.init(timeout=float(sys.argv[1]))
model = torch.nn.Linear(2, 2)
sgd = torch.optim.SGD(model.parameters())
_, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
def step():
    start = time.monotonic()
    try:
        optimizer.minimize(model(torch.ones(2)).sum())
    except (metaopt.ClusterError, KeyboardInterrupt) as error:
        print(round(time.monotonic() - start), repr(error), flush=True)
step()
cluster.barrier()
"""


def outcomes(ranks):
    """The seconds and the error that all ranks but the last one print. That one is then killed."""
    try:
        lines = [finish(rank, limit=60).stdout.split(" ", 1) for rank in ranks[:-1]]
    finally:
        ranks[-1].kill()
    return [(int(seconds), error) for seconds, error in lines]


STAGE_3 = {"sharding": True, "sharding_configs": {"stage": 3}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "composed",
    [COMPOSED, COMPOSED.replace("Strategy()", f"Strategy(**{STAGE_3})")],
    ids=["a collective", "a paired send"],
)
def test_a_later_timeout_holds_for_groups_that_exist(tmp_path, composed):
    text = composed + "metaopt.init(timeout=4)\ntime.sleep(60 * cluster.rank)\nstep()"
    [(seconds, error)] = outcomes(start_by_hand(2, script(tmp_path, text), 600))
    assert 3 <= seconds <= 5
    assert "Lost contact" in error


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_a_rank_that_stops_in_backward_is_named_through_shared_memory(tmp_path, fault):
    text = COMPOSED.replace(
        "Linear(2, 2)", "Sequential(*(torch.nn.Linear(n, 1024) for n in (2, 1024, 1024)))"
    )
    text += f"""
assert type(optimizer._job.reducer.group).__name__ == "SharedGroup"
metaopt.init(timeout=4)
if cluster.rank == 2:
    model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.{fault}))
step()
"""
    for seconds, error in outcomes(start_by_hand(3, script(tmp_path, text), 60)):
        assert seconds <= 5
        assert "Dead or frozen: rank 2." in error


@pytest.mark.slow
def test_a_later_timeout_can_be_longer(tmp_path):
    text = "time.sleep(4 * cluster.rank)\nstep()\nprint(optimizer.updates)"
    text = f"{COMPOSED}metaopt.init(timeout=4)\nmetaopt.init(timeout=60)\n{text}"
    ranks = start_by_hand(2, script(tmp_path, text), 60)
    assert [finish(rank).stdout for rank in ranks] == ["2\n"] * 2


@pytest.mark.parametrize("size", [2, 3])
def test_a_killed_rank_is_noticed_though_its_forked_child_lives(tmp_path, size):
    text = """
if cluster.rank == cluster.world_size - 1:
    if os.fork() == 0:
        os.closerange(0, 3)
        time.sleep(15)
    os.kill(os.getpid(), signal.SIGKILL)
step()
"""
    for seconds, error in outcomes(start_by_hand(size, script(tmp_path, COMPOSED + text), 20)):
        assert seconds < 10
        assert f"Dead or frozen: rank {size - 1}." in error


def test_threads_that_fail_together_all_name_the_dead_rank(tmp_path):
    text = """
from concurrent.futures import ThreadPoolExecutor
if cluster.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
background = ThreadPoolExecutor().submit(cluster.barrier)  # As a background save does.
step()
print(background.exception())
"""
    [(_, errors)] = outcomes(start_by_hand(2, script(tmp_path, COMPOSED + text), 20))
    assert errors.count("Dead or frozen: rank 1.") == 2


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_a_frozen_rank(tmp_path):
    text = """
if cluster.rank == 1:
    os.kill(os.getpid(), signal.SIGSTOP)
print("waiting", file=sys.stderr, flush=True)
step()
"""
    ranks = start_by_hand(2, script(tmp_path, COMPOSED + text), 600)
    assert "waiting\n" in iter(ranks[0].stderr.readline, "")
    time.sleep(1)
    ranks[0].send_signal(signal.SIGINT)
    [(seconds, error)] = outcomes(ranks)
    assert (seconds < 10, error) == (True, "KeyboardInterrupt()\n")


@pytest.mark.slow
def test_ranks_that_catch_ctrl_c_can_still_wait_for_each_other(tmp_path):
    text = """
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    time.sleep(4 * cluster.rank)
    print(cluster.mean(cluster.rank))
"""
    ranks = start_by_hand(2, script(tmp_path, COMPOSED + text), 60)
    assert [finish(rank).stdout for rank in ranks] == ["0.5\n"] * 2


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_rank_0_is_not_blamed_for_a_death_once_it_has_ended_with_the_store(tmp_path):
    late = """
import os, pathlib, signal, sys, time, metaopt
cluster, ended = metaopt.init(timeout=20), pathlib.Path(sys.argv[1], "ended")
cluster.barrier()
if cluster.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
while cluster.rank == 2 and not ended.exists():
    time.sleep(0.05)
cluster.barrier()
"""
    first, dead, last = start_by_hand(3, script(tmp_path, late), tmp_path)
    errors = [finish(first).stderr]
    (tmp_path / "ended").touch()
    errors.append(finish(last).stderr)
    assert finish(dead).returncode == -signal.SIGKILL
    assert all("Dead or frozen: rank 1." in error for error in errors), errors


LISTENING = """
import os, subprocess, psutil, torch.distributed as dist, metaopt
cluster = metaopt.init()
dist.barrier(group := dist.new_group())
processes = [psutil.Process(), psutil.Process(os.getppid())]
sockets = [each for p in processes for each in p.net_connections() if each.status == "LISTEN"]
inherited = subprocess.run(["printenv", "GLOO_SOCKET_IFNAME"], capture_output=True).stdout
cluster.print(sorted({each.laddr.ip for each in sockets}), inherited)
cluster.barrier()
"""


@pytest.mark.slow
def test_a_job_on_one_host_opens_only_loopback_and_leaves_its_children_free(tmp_path):
    """With ranks that are not forked, so that their parent is torchrun."""
    out = output_of("launch/torchrun.sh", 2, script(tmp_path, LISTENING))
    assert out == "['127.0.0.1'] b''\n"
