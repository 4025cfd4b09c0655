"""A rank that is alive and does not arrive is named, after a second in the place of a minute."""

import contextlib
import re
import socket
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce as functional_all_reduce
from torch.utils.data import DataLoader

from metaopt.comm import faults, heartbeat, roll_call, stacks
from metaopt.comm.roll_call import Answer, describe
from tests.axes import jobs as axes
from tests.cluster.test_jobs import LAUNCHERS, start_by_hand
from tests.support import jobs
from tests.support.commands import finish, run, script, wait_until
from tests.support.spread import on_sizes
from tests.support.warm import warm

HOST = socket.gethostname()


@contextlib.contextmanager
def impatience(cluster, log):
    """Collective. All ranks' stderr goes to `log`, which exists once something is written."""

    def write(text):
        if text:
            with log.open("a") as file:
                file.write(text)

    cluster.barrier()
    with (
        mock.patch.multiple(roll_call, NOTICE_SECONDS=1.0, _ANSWER_BEATS=100),
        mock.patch.object(heartbeat, "beat_seconds", return_value=0.1),
        mock.patch.object(sys, "stderr", mock.Mock(write=write)),
    ):
        faults.heartbeat.set_timeout(faults.heartbeat.timeout)
        yield
        cluster.barrier()


def hang(log):
    wait_until(log.exists, limit=25)


def only_notice(log):
    """The lines after the first."""
    first, *lines = log.read_text().splitlines()
    assert re.fullmatch(r"metaopt: Rank \d has waited \d+ seconds .* goes on waiting.*", first)
    assert not [line for line in lines if line.startswith("metaopt:")]
    return lines


def assert_named(log, rank, function):
    heading, *frames = only_notice(log)
    assert heading == f"Not arrived: rank {rank} on {HOST}, at"
    assert all(frame.startswith("  File") for frame in frames), frames
    assert len(frames) <= 6
    assert re.search(rf'"{__file__}", line \d+, in \S*{function}$', "\n".join(frames), re.M), frames


STRATEGIES = {
    "data": lambda size: {},
    "stage3": lambda size: axes.STAGES["stage3"],
    "tensor": lambda size: axes.tensor(axes.plain),
    "pipeline": axes.pipeline,
    "context": lambda size: axes.context(),
    "expert": lambda size: axes.expert(axes.plain, size),
    "tensor-pipeline": lambda size: axes.axes(axes.plain, "tensor", "pipeline"),
}
CASES = [
    (3, "data", 1, "backward"),
    (2, "stage3", 0, "forward"),
    (4, "tensor", 2, "forward"),
    (3, "pipeline", 2, "backward"),
    (2, "context", 1, "backward"),
    (3, "expert", 0, "forward"),
    (4, "tensor-pipeline", 1, "forward"),
]


@on_sizes(["name", "stuck", "phase"], [(size, case[0], *case) for size, *case in CASES])
def test_only_the_stuck_rank_is_named_under_each_axis(cluster, tmp_path, name, stuck, phase):
    job, log = axes.job(STRATEGIES[name](cluster.world_size)), tmp_path / "log"
    model, optimizer = jobs.compose(cluster, job)
    axes.train(job, model, optimizer, range(1))

    def in_forward(module, inputs, output):
        if (cluster.rank, phase) == (stuck, "forward"):
            hang(log)
        if output.requires_grad:
            output.register_hook(in_backward)

    def in_backward(gradient):
        if (cluster.rank, phase) == (stuck, "backward"):
            hang(log)

    for block in model.modules():
        if isinstance(block, axes.SparseBlock):
            block.register_forward_hook(in_forward)
    with impatience(cluster, log):
        axes.train(job, model, optimizer, range(1, 3))
    assert_named(log, stuck, f"in_{phase}")


class Items:
    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 1

    def __getitem__(self, index):
        hang(self.log)
        return index


@on_sizes(["workers"], [(2, "no workers", 0), (3, "a worker", 1)])
def test_a_rank_in_its_loader_is_named(cluster, tmp_path, workers):
    def read():
        context = "fork" if workers else None
        list(DataLoader(Items(log), num_workers=workers, multiprocessing_context=context))

    # The pool's ranks are daemons, which may otherwise have no children.
    as_parent = mock.patch.dict("multiprocessing.process._current_process._config", daemon=False)
    with as_parent, impatience(cluster, log := tmp_path / "log"):
        if cluster.rank == 1:
            read()
    assert_named(log, 1, "read" if workers else "Items.__getitem__")
    assert ("dataloader.py" in only_notice(log)[-1]) == bool(workers)


@pytest.mark.ranks(3)
def test_ranks_that_wait_in_frames_of_torch_or_their_own_are_not_named(cluster, tmp_path):
    def evaluate():
        hang(log)
        time.sleep(1.5)  # Long enough for a second notice.

    with impatience(cluster, log := tmp_path / "log"):
        if cluster.is_main:
            evaluate()
        if cluster.rank == 1:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        else:
            functional_all_reduce(torch.ones(1), "sum", dist.group.WORLD).tolist()
    assert_named(log, 0, "evaluate")


@pytest.mark.ranks(2, 3)
def test_a_collective_of_the_programs_own_comes_first(cluster, tmp_path):
    """A thread on each of the other ranks joins it once the notice is out."""
    log = tmp_path / "log"
    rescue = threading.Thread(target=lambda: (hang(log), dist.all_reduce(torch.ones(1))))
    with impatience(cluster, log):
        if cluster.rank == 1:
            line = sys._getframe().f_lineno + 1
            dist.all_reduce(torch.ones(1))
        else:
            rescue.start()
    lines = only_notice(log)
    assert lines[1] == f"In a torch.distributed call of the program's own: rank 1 on {HOST}, at"
    if cluster.rank == 1:
        assert f'"{__file__}", line {line},' in "".join(lines[2:6])
    else:
        rescue.join()


@pytest.mark.ranks(3)
def test_ranks_that_all_work_long_or_often_wait_briefly_print_nothing(cluster, tmp_path):
    with impatience(cluster, log := tmp_path / "log"):
        time.sleep(1.5)
        for _ in range(10):
            time.sleep(0.15 * cluster.is_main)
            dist.barrier()
    assert not log.exists()


STUCK = """
import sys, time, torch, torch.distributed as dist, metaopt
cluster = metaopt.init()
model = torch.nn.Linear(2, 2)
sgd = torch.optim.SGD(model.parameters())
_, optimizer = metaopt.compose(model, sgd, metaopt.DistributedStrategy())
cluster.barrier()
metaopt.init(timeout=6)
def load():
    time.sleep(6)
if cluster.rank == 1:
    load() if sys.argv[1] == "loader" else dist.barrier()
optimizer.minimize(model(torch.ones(2)).sum())
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_error_of_a_short_timeout_names_the_rank(tmp_path, launcher):
    path = script(tmp_path, STUCK)
    error = run(f"launch/{launcher}.sh", 2, *warm(path, "loader")).stderr
    assert re.search(rf"LostContact: .*\n.*Not arrived: rank 1 on {HOST}, at\n", error), error
    assert f'File "{path}", line 10, in load' in error


@pytest.mark.slow
def test_the_error_names_a_rank_in_a_collective_of_its_own(tmp_path):
    ranks = start_by_hand(3, path := script(tmp_path, STUCK), "barrier")
    for error in [finish(rank).stderr for rank in ranks][::2]:
        error = error.partition("LostContact")[2]
        assert re.search(rf'own: rank 1 on {HOST}, at\n(.*\n)*.*"{path}", line 12,', error), error


AS_ON_NCCL = """
import time, torch, torch.distributed as dist, metaopt
c10d = torch._C._distributed_c10d
c10d._dump_nccl_trace = c10d._dump_fr_trace
cluster = metaopt.init(timeout=8)
try:
    if cluster.rank == 1:
        work = dist.all_reduce(torch.ones(1), async_op=True)
    else:
        work = cluster.everyone.start_all_reduce(torch.ones(1))
    while True:
        time.sleep(0.05)
except metaopt.ClusterError as error:
    print(error)
"""


@pytest.mark.slow
def test_on_nccl_the_job_ends_before_the_watchdog_with_the_line_of_the_launch(tmp_path):
    """gloo's recorder stands for NCCL's, and a loop for the later wait for the device."""
    ranks = start_by_hand(3, path := script(tmp_path, AS_ON_NCCL))
    results = [finish(rank, limit=60) for rank in ranks]
    for result in results:
        launch, _, later = result.stdout.partition("The host has gone on to")
        assert f"own: rank 1 on {HOST}, at" in launch
        assert f'"{path}", line 8,' in launch
        assert f"Waiting: rank 0 on {HOST}, rank 2 on {HOST}, at" in later
    assert sum(result.stderr.count("may soon time out") for result in results) == 1


def test_a_thousand_ranks_take_a_few_lines():
    answers = {r: Answer(f"h{r // 8}", [f"line {r % 100}"], is_waiting=r < 10) for r in range(1000)}
    assert len(describe(answers, {}).splitlines()) == 9


def test_ranks_in_one_slow_collective_or_in_a_long_transfer_are_not_reported():
    waiting = Answer("h", ["line 1"], is_waiting=True)
    elsewhere = waiting._replace(stack=["line 2"])
    assert not describe({0: waiting, 1: waiting}, {})
    assert not describe({0: waiting, 1: elsewhere._replace(is_sending=True)}, {})
    assert "not in the same call" in describe({0: waiting, 1: elsewhere}, {})


def test_a_rank_that_holds_the_gil_is_named_with_its_host():
    store = dist.HashStore()
    with mock.patch("socket.gethostname", side_effect=["first", "second"]):
        asker, _ = (roll_call.RollCall(store, r, 2, roll_call.waits.Traffic()) for r in range(2))
    with (
        mock.patch.object(roll_call, "NOTICE_SECONDS", 0),
        mock.patch.object(roll_call.waits, "current_wait", return_value=roll_call.waits.Wait(9)),
        mock.patch.object(roll_call, "_print") as printed,
    ):
        for _ in range(7):
            asker.beat(timedelta(hours=1))
    assert "\nNo answer from rank 1 on second: " in printed.call_args.args[0]


def test_backward_on_a_gpu_is_followed_into_the_thread_of_autograd():
    def frame(module, file, caller=None):
        code = mock.Mock(co_filename=file, co_qualname="f")
        return mock.Mock(f_globals={"__name__": module}, f_code=code, f_lineno=1, f_back=caller)

    frames = {
        threading.main_thread().ident: frame("torch.autograd.graph", "graph.py"),
        1: frame("metaopt", "heartbeat.py", frame("threading", threading.__file__)),
        2: frame("__main__", "hook.py"),
    }
    with mock.patch("sys._current_frames", return_value=frames):
        assert [each.file for each in stacks.main_stack()] == ["graph.py", "hook.py"]
