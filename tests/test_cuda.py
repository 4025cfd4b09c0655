"""The oracle's results on GPUs, over NCCL. These skip where there are too few GPUs."""

import dataclasses

import pytest
import torch

from tests.support import jobs
from tests.support.pool import Pool
from tests.test_mixes import FLAVOURS, MIXES, job_for


def on_gpu(job):
    return dataclasses.replace(job, model=lambda: job.model().cuda(), device="cuda")


def every_mix(cluster):
    assert cluster.device == torch.device("cuda", cluster.rank)
    for flavour in FLAVOURS.values():
        for mix in MIXES:
            if cluster.world_size > 1 or "bmuf" not in mix:
                jobs.check(
                    cluster, on_gpu(job_for(mix, flavour, 2 if cluster.world_size == 4 else 1))
                )


def whole_tensors(cluster):
    job = jobs.Job(
        jobs.ENGINES["stage1"], optimizer=lambda m: torch.optim.Adafactor(m.parameters())
    )
    jobs.check(cluster, on_gpu(job))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("test", [every_mix, whole_tensors])
def test_on_gpus(test, size):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    pool = Pool(size, backend="nccl")
    failure = pool.run(test, {})
    pool.close()
    assert not failure, failure
