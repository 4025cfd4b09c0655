"""Ranks that share one GPU over gloo, which gives them real streams and pinned memory."""

import functools

import pytest
import torch
from torch import nn

import metaopt
from tests import test_accelerator_path
from tests.gpu.ranks import equals_the_oracle, on_gpu, on_one_gpu
from tests.reduce import test_overlap_gather, test_run_ahead
from tests.scripts import test_plain_backward as plain_backward
from tests.scripts.test_clipping_by_hand import clips_as_the_oracle
from tests.support import jobs
from tests.support.jobs import toggle


def queued_update(fields, optimizer):
    loss = test_run_ahead.times({0: torch.inf, 3: torch.inf})
    return 2, jobs.Job(fields, test_run_ahead.model, optimizer, loss), test_run_ahead.TOLERANCE


SHARED = {
    **{name: (*case, 1e-9) for name, case in test_accelerator_path.CASES.items()},
    **{f"queued {name}": queued_update(*case) for name, case in test_run_ahead.UPDATES.items()},
    "overlap_gather": (3, jobs.Job(test_overlap_gather.sharding(2, True)), 1e-9),
}


@pytest.mark.parametrize("name", SHARED)
def test_ranks_that_share_a_gpu_equal_the_oracle(name):
    size, job, tolerance = SHARED[name]
    on_one_gpu(size, equals_the_oracle, job=job, tolerance=tolerance)


def test_offload_takes_a_capturable_optimizer_whose_rate_is_on_the_gpu():
    on_one_gpu(2, test_accelerator_path.offloads_capturable, place=on_gpu)


def first_backward_at_stage_2(cluster):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(32))).cuda()
    strategy = metaopt.DistributedStrategy(**toggle("sharding", stage=2, bucket_mb=4))
    _, optimizer = metaopt.compose(model, jobs.sgd(model), strategy)
    loss, held = model(torch.ones(1, 1024, device=cluster.device)).sum(), []
    model[0].weight.register_hook(lambda _: held.append(torch.cuda.memory_allocated()))
    before = torch.cuda.memory_allocated()
    optimizer.minimize(loss)
    assert held[0] - before < sum(p.nbytes for p in model.parameters()) / 2


def test_stage_2_never_has_all_of_the_first_gradient_on_the_gpu():
    on_one_gpu(2, first_backward_at_stage_2)


def clipping_by_hand(cluster):
    for engine in jobs.ENGINES.values():
        for plain in (True, False):
            clips_as_the_oracle(cluster, on_gpu(jobs.Job(engine, steps=3)), plain)
        job = on_gpu(jobs.Job(engine, lambda: jobs.mlp().float()))
        scaling = functools.partial(plain_backward.train_with_scaler, device="cuda")
        plain_backward.check(cluster, job, scaling, 1e-6)
        plain_backward.check(
            cluster, job, plain_backward.looping(plain_backward.USES["centre"]), 1e-6
        )


def test_a_plain_loop_clips_and_scales_on_the_gpu():
    on_one_gpu(2, clipping_by_hand)
