"""A rank that fails while others wait for it ends them with an error that says why."""

import pytest

from tests.cluster.test_jobs import start_by_hand
from tests.support.commands import finish, script

JOB = """
import os, signal, time, torch, metaopt
from torch import nn
from tests.axes import jobs
cluster = metaopt.init(timeout={timeout})
{model}
strategy = metaopt.DistributedStrategy(**{strategy})
model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
start = time.monotonic()
try:
    for step in range(3): optimizer.train_batch(*jobs.batch(model, step, 0))
except Exception as error:
    print(time.monotonic() - start < 20, type(error).__name__, error, flush=True)
    time.sleep(3 * (not isinstance(error, metaopt.ClusterError)))  # It is not its exit that tells.
"""

FAILING = """
model = jobs.plain(blocks=3)
def fail(*_):
    if cluster.rank == 1 and optimizer.updates:
        {fault}
model.blocks[1].router.register_forward_hook(fail)
"""


def endings(tmp_path, size, model, strategy, timeout=30):
    text = JOB.format(model=model, strategy=strategy, timeout=timeout)
    ranks = start_by_hand(size, script(tmp_path, text))
    return [finish(rank, limit=90).stdout for rank in ranks]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["jobs.pipeline(3)", "jobs.expert(jobs.plain, 3)"])
def test_a_rank_that_raises_is_quoted(tmp_path, strategy):
    model = FAILING.format(fault="raise ValueError('no such token')")
    first, failed, last = endings(tmp_path, 3, model, strategy)
    assert failed == "True ValueError no such token\n"
    for ending in (first, last):
        assert ending.startswith(("True JobEnded", "True LostContact"))
        assert "Rank 1 raised ValueError: no such token" in ending


@pytest.mark.parametrize("strategy", ["jobs.pipeline(3)", "jobs.expert(jobs.plain, 3)"])
def test_a_rank_that_dies_is_named(tmp_path, strategy):
    model = FAILING.format(fault="os.kill(os.getpid(), signal.SIGKILL)")
    for ending in endings(tmp_path, 3, model, strategy)[::2]:
        assert ending.startswith("True LostContact")
        assert "Dead or frozen: rank 1." in ending


@pytest.mark.slow
def test_a_hook_that_reads_a_split_activation_on_one_rank_ends_the_job(tmp_path):
    model = "model = jobs.plain()\nif cluster.is_main:\n"
    model += "    model.blocks[1].q.register_forward_hook(lambda *io: print(io[2].max().item()))"
    for ending in endings(tmp_path, 2, model, "jobs.tensor(jobs.plain)", timeout=300):
        assert "a hook must not depend on the rank" in ending
