"""Stop signals, which launchers send to a rank's children too."""

import os
import signal
import sys

import pytest

from tests.cluster.test_jobs import free_port
from tests.launch.test_running import launch
from tests.support.commands import ROOT, finish, needs_mpirun, script, start, wait_until
from tests.support.warm import warm

# The manual's loop. The test's signal comes while the workers have most of the epoch ahead of them.
TRAIN = """
import atexit, os, sys, time
atexit.register(print, "exit handlers ran", flush=True)
import torch, metaopt
from torch.utils.data import DataLoader

def collate(items):
    time.sleep(0.02)
    return torch.stack(items)

if __name__ == "__main__":
    cluster = metaopt.init(handle_signals=True, timeout=60)
    model = torch.nn.Linear(2, 1)
    sgd = torch.optim.SGD(model.parameters())
    model, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
    data = torch.ones(20_000, 2)
    loader = DataLoader(data, 2, sampler=cluster.sampler(data), num_workers=2, collate_fn=collate)
    checkpoints = metaopt.Checkpoints("saved")
    log = open(f"log-{cluster.rank}", "w")
    for x in cluster.iterate(loader):
        optimizer.minimize(model(x).mean(), weight=len(x))
        if optimizer.windows == 3:
            open("ready", "w").close()
        if optimizer.should_stop:
            time.sleep(0.3)  # By now a worker's death would have been noticed.
            checkpoints.save(model, optimizer)
            open(f"saved-{cluster.rank}", "w").close()
            log.write("stopped")
            atexit.register(id, log)  # It is still open at the exit.
            sys.exit()
"""


def assert_saved(folder, ranks):
    assert len(list(folder.glob("saved/*/manifest.json"))) == 1
    assert len(list(folder.glob("saved-*"))) == ranks


@pytest.mark.parametrize(
    ("launcher", "ranks", "status"),
    [
        (["python.sh"], 1, 0),
        (["torchrun.sh", 2], 2, 1),
        pytest.param(["mpirun.sh", 2], 2, 0, marks=needs_mpirun),
        (["--procs-per-node=3"], 3, 143),
        pytest.param(["--via=mpirun", "--procs-per-node=2"], 2, 143, marks=needs_mpirun),
    ],
    ids=["python", "torchrun", "mpirun", "launch", "launch via mpirun"],
)
def test_sigterm_saves_a_job_whose_loader_has_workers(tmp_path, launcher, ranks, status):
    first, *rest = launcher
    command = [ROOT / "launch" / first, *rest] if first.endswith(".sh") else launch(*launcher)
    job = start(*command, *warm(script(tmp_path, TRAIN)), cwd=tmp_path)
    wait_until(lambda: (tmp_path / "ready").exists() or job.poll() is not None)
    (os.killpg if ranks == 1 else os.kill)(job.pid, signal.SIGTERM)
    ended = finish(job)
    assert "DataLoader worker" not in ended.stderr
    assert_saved(tmp_path, ranks)
    assert ended.returncode == status


@pytest.mark.parametrize("nodes_run", ["metaopt launch", "python"])
def test_every_node_fails_when_one_is_pre_empted(tmp_path, nodes_run):
    train, port = warm(script(tmp_path, TRAIN)), free_port()
    job = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    if nodes_run == "python":
        command, ranks = [sys.executable, *train], 2
        job |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    else:
        command, ranks = launch("--procs-per-node=2", *train), 4
    nodes = [start(*command, cwd=tmp_path, PET_NODE_RANK=node, **job) for node in "01"]
    wait_until(lambda: (tmp_path / "ready").exists() or nodes[0].poll() is not None)
    nodes[1].terminate()
    ended = [finish(node) for node in nodes]
    assert [each.returncode for each in ended] == [143, 143], ended
    assert_saved(tmp_path, ranks)
    assert [path.read_text() for path in tmp_path.glob("log-*")] == ["stopped"] * ranks
    assert sum(each.stdout.count("exit handlers ran") for each in ended) == ranks


def run_alone(folder, text, *arguments):
    """In a process group of its own, which the script signals as a launcher would."""
    return finish(start(sys.executable, *warm(script(folder, text), *arguments)), limit=90)


def test_children_survive_the_launchers_signal_and_obey_their_parent(tmp_path):
    text = """
import multiprocessing, os, signal, subprocess, sys, time, metaopt
from concurrent.futures import ProcessPoolExecutor

def signal_as_a_launcher(name):
    subprocess.run(["sh", "-c", f"kill -{name} -{os.getpgrp()}"], start_new_session=True)
    time.sleep(0.2)

def terminate_a_program(_):
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    return program.wait()

def clean_up_on_sigterm(ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    ready.set()
    time.sleep(60)

cluster = metaopt.init(handle_signals=True)
with multiprocessing.Pool(3) as pool:
    print(pool.map(terminate_a_program, [0]), terminate_a_program(0))

with multiprocessing.Manager() as manager, ProcessPoolExecutor(1) as executor:
    cache = manager.dict(a=executor.submit(abs, -1).result())
    signal_as_a_launcher("TERM")
    signal_as_a_launcher("USR1")
    print(cluster.signalled, cache["a"], executor.submit(abs, -2).result())

ready = multiprocessing.Event()
children = [
    multiprocessing.Process(target=clean_up_on_sigterm, args=[ready]),
    multiprocessing.Process(target=time.sleep, args=[60]),
]
for child in children:
    child.start()
    ready.wait()
    child.terminate()
    child.join()
print([child.exitcode for child in children])

if (pid := os.fork()) == 0:
    time.sleep(60)
os.kill(pid, signal.SIGTERM)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    ended = run_alone(tmp_path, text)
    assert ended.stdout.splitlines() == ["[-15] -15", "True 1 2", "[7, -15]", "-15"], ended.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_survives_a_signal_as_it_starts_and_ends_with_its_rank(tmp_path, method):
    text = """
import os, subprocess, sys, metaopt
from torch.utils.data import DataLoader

if __name__ == "__main__":
    metaopt.init(handle_signals=True)
    loader = DataLoader(range(9), num_workers=1, multiprocessing_context=sys.argv[1])
    batches = iter(loader)
    subprocess.run(["sh", "-c", f"kill -TERM -{os.getpgrp()}"], start_new_session=True)
    print([next(batches).item() for _ in range(5)])
    sys.keeps_the_worker_running = batches
"""
    ended = run_alone(tmp_path, text, method)
    assert (ended.returncode, ended.stdout) == (0, "[0, 1, 2, 3, 4]\n"), ended.stderr
    assert "DataLoader worker" not in ended.stderr


def test_signals_are_handled_from_the_main_thread_and_for_a_later_job_too(tmp_path):
    text = """
import signal, torch, metaopt
from concurrent.futures import ThreadPoolExecutor
print(repr(ThreadPoolExecutor().submit(metaopt.init, handle_signals=True).exception()))
metaopt.init(handle_signals=True)
torch.distributed.destroy_process_group()
model = torch.nn.Linear(2, 1)
sgd = torch.optim.SGD(model.parameters())
_, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
signal.raise_signal(signal.SIGTERM)
optimizer.minimize(model(torch.ones(2)).sum())
print(optimizer.should_stop)
"""
    error, stopped = run_alone(tmp_path, text).stdout.splitlines()
    assert error.startswith("ClusterError('Python handles signals on the main thread only")
    assert stopped == "True"
