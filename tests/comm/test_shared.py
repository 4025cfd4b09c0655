import functools
import math
import os
import time
from unittest import mock

import pytest
import torch
from torch import nn

from metaopt.comm.backends.shared_memory import SharedGroup
from metaopt.comm.backends.shm_buffer import SharedBuffer
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

SIZE = 2**17


def shared_group(cluster):
    return cluster.process_groups.private(
        [range(cluster.world_size)], torch.device("cpu"), bulky=True
    )


def values(round_, rank):
    return torch.arange(SIZE, dtype=torch.float64) * (rank + 1) + round_


@pytest.mark.ranks(2, 3)
def test_ranks_that_wait_at_different_times_read_the_right_messages(cluster):
    group, size = shared_group(cluster), cluster.world_size
    assert isinstance(group, SharedGroup)
    bounds = [0, 5, SIZE] if size == 2 else [0, SIZE - 7, SIZE - 7, SIZE]
    own, pending = slice(*bounds[cluster.rank :][:2]), []
    for round_ in range(30):
        flat = values(round_, cluster.rank)
        pending.append((round_, flat, group.start_reduce_scatter(flat, bounds)))
        while len(pending) > (0 if round_ == 29 else 2 * cluster.rank):
            number, flat, transfer = pending.pop(0)
            transfer.wait()
            assert torch.equal(flat[own], sum(values(number, rank) for rank in range(size))[own])
    assert max(each.span.stop for each in group.scratch._allocations) <= 10 * SIZE * 8


@pytest.mark.ranks(2, 3)
def test_a_buffer_is_not_lent_again_while_a_slow_rank_may_read_it(cluster):
    group, size = shared_group(cluster), cluster.world_size
    bounds = [SIZE * rank // size for rank in range(size + 1)]
    own, sums = slice(*bounds[cluster.rank :][:2]), torch.empty(SIZE, dtype=torch.float64)
    take = functools.partial(group.scratch.take, SIZE, torch.float64, group.device)

    flat = take().copy_(values(0, cluster.rank))
    address, transfer = flat.data_ptr(), group.start_reduce_scatter(flat, bounds, sums[own])
    if cluster.is_main:
        transfer.wait()
        del flat, transfer
        assert take().fill_(math.nan).data_ptr() != address
    cluster.barrier()
    if not cluster.is_main:
        transfer.wait()
        del flat, transfer
    assert torch.equal(sums[own], sum(values(0, rank) for rank in range(size))[own])
    cluster.barrier()
    assert take().data_ptr() == address


@pytest.mark.ranks(3)
def test_if_one_rank_cannot_share_memory_none_does(cluster):
    with mock.patch.dict(os.environ, METAOPT_SHARED_MEMORY=str(cluster.rank)):
        group = shared_group(cluster)
    assert not isinstance(group, SharedGroup)
    assert group.all_reduce(torch.ones(SIZE)).unique().tolist() == [3]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_training_through_it_equals_the_oracle(cluster, stage):
    def wide():
        inner = [nn.Linear(211, 211), nn.Tanh(), nn.Linear(211, 211)]
        return nn.Sequential(nn.Linear(5, 211), *inner, nn.Linear(211, 3)).double()

    sharding = toggle("sharding", stage=stage, bucket_mb=0.4) if stage else {}
    fields = sharding | {"data_parallel_configs": {"bucket_mb": 0.4}} | accumulate(2) | jobs.CLIP

    def dawdle(*arguments):
        time.sleep(0.003 * (cluster.rank == 1))  # The others get as far ahead as they can.
        return read(*arguments)

    read = SharedBuffer.read
    with mock.patch.object(SharedBuffer, "read", dawdle):
        _, optimizer = jobs.check(cluster, Job(fields, wide, steps=5))
    assert optimizer._job.reducer.group._rounds > 0
