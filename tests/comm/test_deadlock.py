"""Ranks that wait in different collectives, with a patience of one second in the place of 20."""

import pytest

from tests.cluster.test_jobs import start_by_hand
from tests.support.commands import finish, script

START = """
import os, signal, time, torch, torch.distributed as dist, metaopt
from metaopt.comm import deadlock, faults, heartbeat
deadlock.PATIENCE_SECONDS = 1.0
heartbeat.beat_seconds = lambda timeout: 0.2
cluster = metaopt.init(timeout=300)
group = cluster.process_groups.private([range(cluster.world_size)], cluster.device)
def expect():
    with deadlock.expecting_all(group, "needs a block. Evaluate alike."):
        group.largest([0])
"""


def outputs(tmp_path, size, text):
    ranks = start_by_hand(size, script(tmp_path, START + text))
    return [finish(rank, limit=60).stdout for rank in ranks]


def test_every_rank_learns_who_waited_where(tmp_path):
    text = """
try:
    [expect, lambda: cluster.mean(1.0), lambda: dist.all_reduce(torch.ones(1))][cluster.rank]()
except metaopt.ClusterError as error:
    print(error)
"""
    place = f"called at {tmp_path}/train.py:{START.count(chr(10)) + 3}"
    message = (
        "The ranks wait for each other in different places. Rank 0 needs a block. Evaluate alike. "
        f"Rank 1 waits in Cluster.mean, {place}. Rank 2 waits in all_reduce, {place}.\n"
    )
    assert outputs(tmp_path, 3, text) == [message] * 3


@pytest.mark.slow
def test_ranks_that_are_slow_or_busy_with_each_other_are_waited_for(tmp_path):
    text = """
pair = dist.new_group([1, 2])
if cluster.rank:
    time.sleep(2.5 * (cluster.rank - 1))
    end = time.monotonic() + 2.5 * (3 - cluster.rank)
    going_on = torch.ones(1)
    while going_on:
        dist.all_reduce(going_on.fill_(time.monotonic() < end), dist.ReduceOp.MIN, pair)
expect()
print("met")
"""
    assert outputs(tmp_path, 3, text) == ["met\n"] * 3


@pytest.mark.slow
def test_a_wait_in_which_bytes_flow_is_no_deadlock(tmp_path):
    text = """
import threading
def write_and_release():
    with open(os.devnull, "wb", buffering=0) as file:
        for _ in range(30):
            file.write(bytes(2**20))
            time.sleep(0.1)
    group.largest([0])
if cluster.rank:
    threading.Thread(target=write_and_release).start()
else:
    expect()
cluster.barrier()
print("met")
"""
    assert outputs(tmp_path, 2, text) == ["met\n"] * 2


@pytest.mark.parametrize("calls_a_collective", [False, True])
def test_a_death_ends_a_rank_that_waits_for_its_gpu(tmp_path, calls_a_collective):
    """A loop stands for the wait. If rank 1 finds the dead rank, nobody waits for the timeout."""
    text = f"""
faults.heartbeat._on_gpu = True
cluster.barrier()
metaopt.init(timeout={300 if calls_a_collective else 6})
if cluster.rank == 2:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    if cluster.rank == 1 and {calls_a_collective}:
        cluster.barrier()
    while True:
        time.sleep(0.05)
except metaopt.ClusterError as error:
    print("Dead or frozen: rank 2." in str(error))
"""
    assert outputs(tmp_path, 3, text) == ["True\n", "True\n", ""]


@pytest.mark.slow
def test_a_rank_that_evaluates_an_extra_batch_at_stage_3_is_named(tmp_path):
    text = """
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"stage": 3})
metaopt.compose(model, None, strategy)
try:
    with torch.no_grad():
        losses = [model(torch.ones(2)).sum() for _ in range(4 + cluster.rank)]
    cluster.mean(sum(losses))
except metaopt.ClusterError as error:
    print(error)
"""
    for output in outputs(tmp_path, 2, text):
        assert "Rank 0 waits in Cluster.mean" in output
        assert "Rank 1 needs sharded weights" in output
        assert "as many batches, in evaluation too" in output
