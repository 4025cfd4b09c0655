"""The release packed buckets in another way, and so gave a rank other shards."""

import copy
from unittest import mock

import pytest
from torch import nn

import metaopt
from metaopt.reduce.data_parallel import DataParallelReducer
from metaopt.runtime.stored_packings import FirstPacking
from tests.axes.jobs import muon
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle
from tests.support.spread import on_sizes


def model():
    """It is large enough for several buckets, and its first layer starts out frozen."""
    sizes = [(5, 521), (521, 520), (520, 521), (521, 3)]
    layers = nn.Sequential(*(nn.Linear(*size) for size in sizes)).double()
    layers[0].requires_grad_(False)
    return layers


def unfreeze(model, optimizer, step):
    model[0].requires_grad_(step > 1)


def job_with(fields, optimizer=jobs.adamw):
    return Job(fields | accumulate(2), model, optimizer, before=unfreeze)


def as_released(cluster, job):
    """A run in the middle of its third window."""
    with mock.patch.object(DataParallelReducer, "packing", FirstPacking()):
        run = jobs.compose(cluster, job)
    run[1]._job.reducer.packing = FirstPacking()
    jobs.train(cluster, job, *run, range(5))
    return run


JOBS = {
    "stage0": job_with(toggle("ema")),
    "stage1": job_with(toggle("sharding") | toggle("ema") | toggle("amp", mode="master")),
    "stage2": job_with(toggle("sharding", stage=2)),
    "stage3": job_with(toggle("sharding", stage=3)),
    "whole": job_with(toggle("sharding", stage=3), muon),
}


@on_sizes(["name"], [(2 + i % 2, name, name) for i, name in enumerate(JOBS)])
@pytest.mark.parametrize("way", ["checkpoint", "state dicts"])
def test_a_load_takes_over_the_packing_and_goes_on_bit_for_bit(cluster, tmp_path, name, way):
    job = JOBS[name]
    old, new = as_released(cluster, job), jobs.compose(cluster, job)
    jobs.train(cluster, job, *new, range(4))
    assert new[1]._job.reducer.layout() != old[1]._job.reducer.layout()
    if way == "checkpoint":
        metaopt.save(tmp_path, *old)
        metaopt.load(tmp_path, *new)
    else:
        state = copy.deepcopy(old[1].state_dict())
        del state["metaopt"]["place"]["packing"]
        new[0].load_state_dict(metaopt.full_state_dict(old[0]))
        new[1].load_state_dict(state)
    endings = []
    for run in (old, new):
        jobs.train(cluster, job, *run, range(5, 8))
        endings.append([jobs.weights(run[1])])
        if "ema" in job.strategy:
            with run[1].averaged_weights():
                endings[-1].append(jobs.weights(run[1]))
    jobs.assert_close(*endings, 0)


@pytest.mark.ranks(2)
def test_a_state_that_does_not_fit_leaves_the_shards_as_they_are(cluster):
    state = as_released(cluster, job_with(toggle("sharding", bucket_mb=1)))[1].state_dict()
    net, optimizer = jobs.compose(cluster, job := job_with(toggle("sharding")))
    jobs.train(cluster, job, net, optimizer, range(4))
    with pytest.raises(metaopt.CheckpointError, match="another layout"):
        optimizer.load_state_dict(state)
    jobs.train(cluster, job, net, optimizer, range(4, job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)
