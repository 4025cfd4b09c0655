"""What only a GPU can show. `make gpu-check` runs these, and they skip with too few GPUs."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.comm.group import Group
from tests import test_accelerator_path, test_pairs, test_peak
from tests.reduce import test_overlap_gather, test_run_ahead
from tests.support import jobs
from tests.support.fresh import elsewhere, fake_group
from tests.support.jobs import toggle
from tests.support.pool import Pool
from tests.tensor_parallel import models
from tests.test_mixes import FLAVOURS, MIXES, job_for

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
GPU = torch.device("cuda", 0)


def on_gpu(job):
    return dataclasses.replace(job, model=lambda: job.model().cuda(), device="cuda")


def run(size, backend, test, **arguments):
    pool = Pool(size, backend=backend)
    failure = pool.run(test, arguments)
    pool.close()
    assert not failure, failure


# One GPU


@contextlib.contextmanager
def sharing_one_gpu(cluster):
    """NCCL refuses two ranks on one GPU. gloo takes their tensors through host memory."""
    with (
        mock.patch.object(cluster, "device", GPU),
        mock.patch("metaopt.comm.process_groups.backend_for", return_value="gloo"),
    ):
        yield


def equals_the_oracle(cluster, job, tolerance):
    with sharing_one_gpu(cluster):
        jobs.check(cluster, on_gpu(job), tolerance=tolerance)


def queued_update(fields, optimizer):
    loss = test_run_ahead.times({0: torch.inf, 3: torch.inf})
    return 2, jobs.Job(fields, test_run_ahead.model, optimizer, loss), test_run_ahead.TOLERANCE


SHARED = {
    **{name: (*case, 1e-9) for name, case in test_accelerator_path.CASES.items()},
    **{f"queued {name}": queued_update(*case) for name, case in test_run_ahead.UPDATES.items()},
    "overlap_gather": (3, jobs.Job(test_overlap_gather.sharding(2, True)), 1e-9),
}


@needs_gpu
@pytest.mark.parametrize("name", SHARED)
def test_ranks_that_share_a_gpu_equal_the_oracle(name):
    size, job, tolerance = SHARED[name]
    run(size, "gloo", equals_the_oracle, job=job, tolerance=tolerance)


def first_backward_at_stage_2(cluster):
    with sharing_one_gpu(cluster):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32))).cuda()
        strategy = metaopt.DistributedStrategy(**toggle("sharding", stage=2, bucket_mb=4))
        _, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
        loss, held = model(torch.ones(1, 1024, device=GPU)).sum(), []
        model[0].weight.register_hook(lambda _: held.append(torch.cuda.memory_allocated()))
        before = torch.cuda.memory_allocated()
        optimizer.minimize(loss)
    assert held[0] - before < sum(p.nbytes for p in model.parameters()) / 2


@needs_gpu
def test_stage_2_never_has_all_of_the_first_gradient_on_the_gpu():
    run(2, "gloo", first_backward_at_stage_2)


def collectives_of_one_rank(cluster):
    group = Group([0], 0, cluster.device, dist.group.WORLD)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64):
        values = torch.arange(2**20, device=cluster.device).remainder(100).to(dtype)
        summed, gathered = torch.empty_like(values), torch.empty_like(values)
        group.start_reduce_scatter(values, [0, len(values)], summed).wait()
        bits = [each.view(torch.uint8) for each in (summed, gathered)]
        group.start_gather_columns(bits[0], [bits[1].view(1, -1)]).wait()
        assert torch.equal(gathered, values)


@needs_gpu
def test_nccl_takes_every_dtype():
    run(1, "nccl", collectives_of_one_rank)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)) for _ in range(2))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(input=x)
        return x


def dropout_under_recompute(cluster):
    def weights(**fields):
        torch.manual_seed(0)
        model = ByKeyword().to(cluster.device)
        _, optimizer = metaopt.compose(
            model, jobs.sgd(model), metaopt.DistributedStrategy(**fields)
        )
        optimizer.minimize(model(torch.ones(8, 64, device=cluster.device)).sum())
        return jobs.weights(optimizer)

    jobs.assert_close(weights(recompute=True), weights(), 0)


@needs_gpu
def test_recompute_draws_the_same_dropout_in_a_block_that_is_called_by_keyword():
    run(1, "nccl", dropout_under_recompute)


def rehearsed_peak(fields, rows, length):
    """Of one of 8 ranks. A step after the first may not wait until the GPU has nothing to do."""
    with fake_group(8):
        model = test_peak.transformer().cuda()
        inner = torch.optim.AdamW(model.parameters(), fused=True)
        model, optimizer = metaopt.compose(model, inner, metaopt.DistributedStrategy(**fields))
        ids = torch.zeros(rows, length, dtype=torch.long, device=GPU)
        torch.cuda.reset_peak_memory_stats()
        try:
            for _ in range(4):
                optimizer.minimize(F.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten()))
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.cuda.max_memory_allocated()


@needs_gpu
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_step_never_drains_the_gpu_and_peaks_where_the_plan_says(tmp_path, stage):
    fields, rows, length = test_peak.stage(stage) | toggle("amp", mode="master"), 128, 512
    options = ["--procs-per-node", 8, "--batch-size", rows, "--sequence-length", length]
    planned = test_peak.plan(tmp_path, fields, *options, "--device", "cuda", "--json")
    measured = elsewhere(rehearsed_peak, fields, rows, length)
    assert planned["peak_memory_per_rank"] == pytest.approx(measured, rel=0.1)


# A GPU for each rank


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
    run(size, "nccl", test, **{"folder": tmp_path} if test is checkpoints else {})
