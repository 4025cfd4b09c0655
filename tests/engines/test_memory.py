"""The tensor bytes that a rank holds between updates."""

import gc

import pytest
import torch
from torch import nn

from tests.support import jobs
from tests.support.jobs import Job

BUCKET_BYTES = 2**16


def tensor_bytes():
    gc.collect()
    storages = {}
    for thing in gc.get_objects():
        if type(thing) in (torch.Tensor, nn.Parameter) and thing.is_cpu and not thing.is_sparse:
            thing = thing.untyped_storage()
        if type(thing) is torch.UntypedStorage and thing.device.type == "cpu":
            storages[thing._cdata] = thing.nbytes() if real(thing) else 0
    return sum(storages.values())


def real(storage):
    try:
        return storage.data_ptr() != 0
    except RuntimeError:  # A DTensor's own, which has a size but no memory.
        return False


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(("stage", "whole", "shared"), [(1, 8, 8), (2, 4, 12), (3, 0, 16)])
def test_a_rank_holds_what_the_formula_says(cluster, stage, whole, shared):
    job = Job(
        jobs.toggle("sharding", stage=stage, bucket_mb=BUCKET_BYTES / 2**20),
        lambda: nn.Sequential(*(nn.Linear(120, 120) for _ in range(16))),
        jobs.adamw,
    )
    before = tensor_bytes()
    model, optimizer = jobs.compose(cluster, job)
    for _ in range(2):
        optimizer.minimize(model(torch.ones(120)).sum())
    formula = 16 * 120 * 121 * (whole + shared / cluster.world_size)
    assert 0.9 * formula <= tensor_bytes() - before <= 1.1 * formula + 2 * BUCKET_BYTES
