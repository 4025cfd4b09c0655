"""BatchNorm across ranks, against torch's own layers on all the rows."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import ENGINES, LARS, Job, accumulate, toggle
from tests.support.oracle import Oracle

SYNC = {"sync_batch_norm": True}
SIZES = {2: [(5, 11), (0, 16), (15, 1)], 3: [(3, 0, 13), (1, 7, 8), (16, 0, 0)]}


class Net(nn.Module):
    def __init__(self, second=nn.SyncBatchNorm):
        super().__init__()
        self.linears = nn.ModuleList(jobs.CastingLinear(*size) for size in [(5, 8), (8, 8), (8, 3)])
        self.norms = nn.ModuleList([nn.BatchNorm1d(8), second(8, momentum=None)])
        self.double()

    def forward(self, x, sizes=None):
        """With `sizes`, the linear layers round for each rank's rows by themselves."""
        for linear, norm in zip(self.linears, [*self.norms, nn.Identity()], strict=True):
            parts = [of_own_mean(linear, rows) for rows in x.split(sizes)] if sizes else [linear(x)]
            x = norm(torch.cat(parts).double())
        return x


def of_own_mean(linear, rows):
    """A rank rounds the gradient of the mean over its own rows, and not over all 16."""

    def with_gradient_times(factor, tensor):
        (copy := tensor.double() * 1).requires_grad_().register_hook(lambda g: g * factor)
        return copy

    share = (len(rows) or 16) / 16
    inputs = [with_gradient_times(share, t).float() for t in (rows, linear.weight, linear.bias)]
    return with_gradient_times(1 / share, nn.functional.linear(*inputs))


def rows_of(step, ranks):
    return *jobs.batch(step, 0, 16), list(SIZES[ranks][step % 3])


def own_rows(model, step, rank):
    *tensors, sizes = rows_of(step, metaopt.init().world_size)
    x, y = (tensor.split(sizes)[rank] for tensor in tensors)
    return (model(x) - y).square().mean(), len(y)


def all_rows(ranks, model, step, rank):
    x, y, sizes = rows_of(step, ranks(step))
    return (model(x, sizes) - y).square().mean(), len(y)


def assert_equals_one_process(model, optimizer, job, ranks):
    alone = replace(job, model=lambda: Net(nn.BatchNorm1d), loss=functools.partial(all_rows, ranks))
    oracle = Oracle(alone, 1).run()
    jobs.assert_close(metaopt.full_state_dict(model), oracle.replicas[0].model.state_dict())
    assert optimizer.updates == oracle.replicas[0].updates > 0


@pytest.mark.ranks(2, 3)
@jobs.each_engine
@pytest.mark.parametrize(
    "more",
    [{}, toggle("amp"), toggle("recompute", checkpoints=["BatchNorm1d", "SyncBatchNorm"])],
    ids=["plain", "amp", "recompute"],
)
def test_unequal_and_empty_batches_equal_one_process(cluster, engine, more):
    job = Job(SYNC | engine | LARS | accumulate(2) | more, Net, loss=own_rows, steps=6)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    assert_equals_one_process(model, optimizer, job, lambda step: cluster.world_size)


def test_it_goes_on_from_a_checkpoint_at_another_size(on_ranks, tmp_path):
    on_ranks(3, train_half, engine="stage3", folder=tmp_path)
    on_ranks(2, train_half, engine="stage1", folder=tmp_path)


def train_half(cluster, engine, folder):
    job = Job(SYNC | ENGINES[engine], Net, loss=own_rows, steps=6)
    model, optimizer = jobs.compose(cluster, job)
    if cluster.world_size == 3:
        jobs.train(cluster, job, model, optimizer, range(3))
        metaopt.save(folder, model, optimizer)
    else:
        metaopt.load(folder, model, optimizer)
        jobs.train(cluster, job, model, optimizer, range(3, 6))
        assert_equals_one_process(model, optimizer, job, lambda step: 3 if step < 3 else 2)


def convolutions():
    return nn.Sequential(
        *(nn.BatchNorm2d(2, affine=False), nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Tanh()),
        *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False), nn.Tanh()),
    ).double()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("more", [{}, toggle("compile", backend="aot_eager")], ids=["", "compile"])
def test_rows_that_a_rank_repeats_do_not_count(cluster, more):
    jobs.reset_compiler()
    torch.manual_seed(0)
    images, alone = torch.randn(4, 3, 2, 3, 3, dtype=torch.float64), convolutions()
    model = copy.deepcopy(alone)
    strategy = metaopt.DistributedStrategy(**SYNC, **more)
    model, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
    for x in cluster.iterate(list(images[cluster.rank :: 3])):
        optimizer.minimize(model(x).exp().mean(), len(x))
    plain = jobs.sgd(alone)
    for x in (images[:3].flatten(0, 1), images[3]):
        plain.zero_grad()
        alone(x).exp().mean().backward()
        plain.step()
    jobs.assert_close(model.state_dict(), alone.state_dict())
    if cluster.is_main:  # Evaluation, and a copy, involve no other rank.
        jobs.assert_close(model.eval()(images[0]), alone.eval()(images[0]))
        jobs.assert_close(copy.deepcopy(model).train()(images[0]), alone.train()(images[0]))
