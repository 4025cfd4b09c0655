import pytest
import torch

from metaopt.comm.backends.gloo import GlooGroup
from metaopt.comm.group import Group

pytestmark = pytest.mark.ranks(2, 3)

# `Group` is the class that runs on NCCL. gloo has the same calls, but only for even chunks.
each_kind = pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (Group, [5, 5, 5]),
        (GlooGroup, [5, 5, 5]),
        (GlooGroup, [0, 40_000, 3]),
        (GlooGroup, [7, 0, 0]),
    ],
)


def make(cluster, kind, sizes):
    group = cluster._groups.private([range(cluster.world_size)], torch.device("cpu"))
    group.__class__ = kind
    return group, [sum(sizes[:rank]) for rank in range(group.size + 1)]


@each_kind
def test_reduce_scatter(cluster, kind, sizes):
    group, bounds = make(cluster, kind, sizes)
    flat = torch.arange(bounds[-1]) * 10.0**group.rank
    group.start_reduce_scatter(flat, bounds).wait()
    start, stop = bounds[group.rank : group.rank + 2]
    assert torch.equal(flat[start:stop], torch.arange(start, stop) * float("1" * group.size))


@each_kind
def test_all_gather(cluster, kind, sizes):
    group, bounds = make(cluster, kind, sizes)
    expected = [torch.arange(sizes[rank]) + rank / 4 for rank in range(group.size)]
    ours = [
        t.clone() if rank == group.rank else torch.zeros_like(t) for rank, t in enumerate(expected)
    ]
    group.start_all_gather([t.tensor_split([1, 2]) for t in ours], bounds).wait()
    assert all(map(torch.equal, ours, expected))
