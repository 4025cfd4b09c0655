"""The oracle's results on GPUs, over NCCL. These skip where there are too few GPUs."""

import dataclasses

import pytest
import torch

import metaopt
from tests import test_pairs
from tests.support import jobs
from tests.support.pool import Pool
from tests.tensor_parallel import models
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


def every_pair(cluster):
    for job, needs_four in map(test_pairs.job_for, test_pairs.ACCEPTED):
        if needs_four == (cluster.world_size == 4):
            jobs.check(cluster, on_gpu(job))


def tensor_parallel(cluster):
    for stage in jobs.ENGINES.values() if cluster.world_size == 4 else [{}]:
        split = models.split(sequence_parallel=True, loss_parallel=True)
        jobs.check(cluster, on_gpu(models.job(split | stage | jobs.LARS | jobs.CLIP)))


def checkpoints(cluster, folder):
    for name, engine in jobs.ENGINES.items():
        job = on_gpu(jobs.Job(engine | jobs.accumulate(2), optimizer=jobs.adamw))
        first, second = jobs.compose(cluster, job), jobs.compose(cluster, job)
        jobs.train(cluster, job, *first, range(3))
        metaopt.save(folder / name, *first)
        metaopt.load(folder / name, *second)
        jobs.train(cluster, job, *second, range(3, job.steps))
        jobs.assert_ends_as(second[1], jobs.oracle_ending(cluster, job), 1e-9)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "test", [every_mix, whole_tensors, every_pair, tensor_parallel, checkpoints]
)
def test_on_gpus(test, size, tmp_path):
    if test is every_pair and size == 1:
        pytest.skip("most pairs need two ranks")
    if test is tensor_parallel and size % 2:
        pytest.skip("a degree of 2 needs an even number of ranks")
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    pool = Pool(size, backend="nccl")
    failure = pool.run(test, {"folder": tmp_path} if test is checkpoints else {})
    pool.close()
    assert not failure, failure
