"""Plain PyTorch in one process, to compare a script on the ranks with."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import metaopt
from tests.support import jobs


def at_stages(*stages):
    """For a variant that need not run at all four."""
    names = [list(jobs.ENGINES)[stage] for stage in stages]
    return pytest.mark.parametrize("engine", [jobs.ENGINES[name] for name in names], ids=names)


def build(job):
    """The model that rank 0 starts from, and its optimizer."""
    torch.manual_seed(0)
    model = job.model()
    return model, job.optimizer(model)


def update(optimizer, terms):
    """One step on the weighted mean of `(loss, weight)` pairs."""
    terms = [(loss, weight) for loss, weight in terms if weight]
    total = sum(weight * loss for loss, weight in terms)
    (total / sum(weight for _, weight in terms)).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(cluster, job, model, optimizer, steps):
    """One update for each step, on the batches of all ranks."""
    for step in steps:
        job.before(model, optimizer, step)
        update(optimizer, [job.loss(model, step, rank) for rank in range(cluster.world_size)])


def assert_same_weights(model, plain_model, tolerance=1e-9):
    jobs.assert_close(metaopt.full_state_dict(model), dict(plain_model.state_dict()), tolerance)


def check(cluster, job):
    """Run the job on the ranks and in one process, and require the same weights."""
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    plain_model, plain_optimizer = build(job)
    train(cluster, job, plain_model, plain_optimizer, range(job.steps))
    assert_same_weights(model, plain_model)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def may_be_refused():
    """The body either passes on every rank, or raises a `MetaoptError` on every rank."""
    refused = False
    try:
        yield
    except metaopt.MetaoptError:
        refused = True
    assert set(from_all_ranks(refused)) == {refused}
