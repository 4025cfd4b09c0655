"""The oracle's mixes and checkpoints over NCCL, with a GPU for each rank."""

import pytest

import metaopt
from tests import test_pairs
from tests.gpu.ranks import equals_the_oracle, on_gpu, on_own_gpus
from tests.scripts.test_clipping_by_hand import clips_as_the_oracle, each_backward
from tests.support import jobs
from tests.test_accelerator_path import adafactor
from tests.test_mixes import FLAVOURS, MIXES, job_for

each_size = pytest.mark.parametrize("size", [1, 2, 3, 4])


@each_size
@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
def test_every_mix_of_the_five_toggles(size, flavour):
    for mix in MIXES:
        if size > 1 or "bmuf" not in mix:
            on_own_gpus(size, equals_the_oracle, job=job_for(mix, flavour, 2 if size == 4 else 1))


@each_size
def test_an_optimizer_of_whole_tensors(size):
    job = jobs.Job(jobs.ENGINES["stage1"], optimizer=adafactor)
    on_own_gpus(size, equals_the_oracle, job=job)


def sums_in_half(fields):
    """NCCL rounds at every hop, and the oracle once. That is the same only for two terms."""
    configs = [each for each in fields.values() if isinstance(each, dict)]
    return "fp16_allreduce" in fields or any(c.get("mode") or c.get("comm_dtype") for c in configs)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("quantised", [False, True])
def test_every_pair(size, quantised):
    if quantised:
        pytest.importorskip("torchao")
    for job, needs_four in map(test_pairs.job_for, test_pairs.ACCEPTED):
        sizes = [4] if needs_four else [2] if sums_in_half(job.strategy) else [2, 3]
        if size in sizes and quantised == ("qat" in job.strategy):
            on_own_gpus(size, equals_the_oracle, job=job)


def resume(cluster, folder):
    for name, engine in jobs.ENGINES.items():
        job = on_gpu(jobs.Job(engine | jobs.accumulate(2), optimizer=jobs.adamw))
        first, second = jobs.compose(cluster, job), jobs.compose(cluster, job)
        jobs.train(cluster, job, *first, range(3))
        metaopt.save(folder / name, *first)
        metaopt.load(folder / name, *second)
        jobs.train(cluster, job, *second, range(3, job.steps))
        jobs.assert_ends_as(second[1], jobs.oracle_ending(cluster, job), 1e-9)


@each_size
def test_checkpoints(size, tmp_path):
    on_own_gpus(size, resume, folder=tmp_path)


@each_size
@each_backward
def test_clipping_by_hand(size, plain):
    for engine in jobs.ENGINES.values():
        on_own_gpus(size, clips_as_the_oracle, job=on_gpu(jobs.Job(engine)), plain=plain)
