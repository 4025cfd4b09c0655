"""A rank that fails while others wait for it ends them with an error that says why."""

import pytest

from tests.cluster.test_jobs import start_by_hand
from tests.support.commands import finish, script

JOB = """
import os, signal, time, torch, metaopt
from torch import nn
from tests.axes import jobs
cluster = metaopt.init(timeout=30)
{model}
strategy = metaopt.DistributedStrategy(**{strategy})
model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
start = time.monotonic()
try:
    {loop}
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
LOOP = "for step in range(3): optimizer.train_batch(*jobs.batch(model, step, 0))"


def endings(tmp_path, size, model, strategy, loop=LOOP):
    text = JOB.format(model=model, strategy=strategy, loop=loop)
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


BLOCKS = """
class Block(nn.Linear):
    def forward(self, x):
        {block}
class Model(nn.Sequential):
    def forward(self, x):
        {forward}
model, x = Model(Block(4, 4), Block(4, 4), Block(4, 4), Block(4, 4)), torch.randn(2, 6, 4)
"""
LINEAR = CHAIN = "return super().forward(x)"


@pytest.mark.parametrize(
    ("strategy", "block", "forward", "message"),
    [
        ("context", f"{LINEAR}.cumsum(1)", CHAIN, "gives another result on a part of the sequence"),
        (
            "pipeline",
            LINEAR,
            "return self[3](self[2](self[1](skip := self[0](x)))) + skip",
            "needs values that come from 0, which another stage",
        ),
        (
            "pipeline",
            "self.aux = self.weight.sum(); " + LINEAR,
            f"{CHAIN} + sum(getattr(block, 'aux', 0) for block in self)",
            "needs values that come from 0.aux, which another stage",
        ),
        ("pipeline", LINEAR, "return self[0](super().forward(x))", "runs after a block of stage 1"),
    ],
    ids=["a scan", "a long skip", "a loss in an attribute", "a block that runs again"],
)
def test_a_model_that_can_not_be_split_exactly_is_refused(
    tmp_path, strategy, block, forward, message
):
    model = BLOCKS.format(block=block, forward=forward)
    loop = "optimizer.train_batch(x, x, jobs.squared_error)"
    for ending in endings(tmp_path, 2, model, f"jobs.{strategy}()", loop):
        assert ending.startswith("True")
        assert message in ending
