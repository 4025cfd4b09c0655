import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from metaopt.comm.backends.gloo import GlooGroup
from metaopt.comm.group import Group

pytestmark = pytest.mark.ranks(2, 3)

# `Group` is the class that runs on NCCL. gloo has the same calls.
each_kind = pytest.mark.parametrize("kind", [Group, GlooGroup])
each_split = pytest.mark.parametrize("sizes", [[5, 5, 5], [0, 40_000, 3], [7, 0, 0]], ids=str)


def make(cluster, kind, sizes):
    group = cluster.process_groups.private([range(cluster.world_size)], torch.device("cpu"))
    group.__class__ = kind
    return group, [sum(sizes[:rank]) for rank in range(group.size + 1)]


@each_kind
@each_split
def test_reduce_scatter(cluster, kind, sizes):
    group, bounds = make(cluster, kind, sizes)
    start, stop = bounds[group.rank : group.rank + 2]
    for unit, is_in_place in itertools.product([1.0, 1 + 2j], [True, False]):
        flat = torch.arange(bounds[-1]) * 10.0**group.rank * unit
        out = flat[start:stop] if is_in_place else flat.new_zeros(stop - start)
        group.start_reduce_scatter(flat, bounds, None if is_in_place else out).wait()
        assert torch.equal(out, torch.arange(start, stop) * float("1" * group.size) * unit)


@each_kind
@each_split
def test_all_gather(cluster, kind, sizes):
    group, bounds = make(cluster, kind, sizes)
    own = slice(*bounds[group.rank : group.rank + 2])
    for unit, cuts, padding in itertools.product([1.0, 1 + 2j], [[], [1, 1, 6]], [0, 1]):
        expected = (1 + torch.arange(bounds[-1] - padding)) * unit
        ours = torch.zeros_like(expected)
        ours[own] = expected[own]
        group.start_all_gather(ours.tensor_split(cuts), bounds).wait()
        assert torch.equal(ours, expected)


def test_nccl_is_given_no_complex_numbers(cluster):
    group, bounds = make(cluster, Group, [5, 5, 5])
    flat = torch.ones(bounds[-1], dtype=torch.complex64)
    with mock.patch.object(group, "_start") as start:
        group.start_reduce_scatter(flat, bounds)
    assert [tensor.dtype for tensor in start.call_args.args[1:]] == [torch.float32] * 2


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
@pytest.mark.parametrize(
    ("own", "is_allowed", "expected"),
    [
        ("SCHED_OTHER", True, "SCHED_BATCH"),
        ("SCHED_OTHER", False, "SCHED_OTHER"),
        ("SCHED_BATCH", True, "SCHED_BATCH"),
    ],
)
def test_only_the_threads_of_gloo_stop_preempting(cluster, own, is_allowed, expected):
    def make_and_look():
        os.sched_setscheduler(0, getattr(os, own), os.sched_param(0))
        before = set(Path("/proc/self/task").iterdir())
        allowed = os.sched_setscheduler if is_allowed else mock.Mock(side_effect=PermissionError)
        with mock.patch.object(os, "sched_setscheduler", allowed):
            group, _ = make(cluster, GlooGroup, [])
        assert group.all_reduce(torch.ones(1)) == group.size
        new = set(Path("/proc/self/task").iterdir()) - before
        assert {os.sched_getscheduler(int(task.name)) for task in new} == {getattr(os, expected)}
        assert os.sched_getscheduler(0) == getattr(os, own)

    with ThreadPoolExecutor(1) as thread:  # The rank's own policy stays for later tests.
        thread.submit(make_and_look).result()
