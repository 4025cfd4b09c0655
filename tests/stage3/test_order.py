"""Ranks may run other blocks than each other, whether or not their order has been recorded."""

import contextlib
import random

import pytest
import torch

import metaopt
from tests.reduce.test_stage3 import Tower, stage3
from tests.reduce.test_uneven_ranks import routed
from tests.support import jobs
from tests.support.jobs import CLIP, Job, accumulate, check, regression
from tests.support.measure import on_accelerator_path, over_sockets

pytestmark = pytest.mark.ranks(2, 3)

PATHS = [contextlib.nullcontext, over_sockets, on_accelerator_path]


def random_routes(seed):
    """Mostly one route, so that it is recorded. Then some ranks, or all, take others."""

    def route(step, rank):
        is_odd = random.Random(f"{seed} {step}").random()
        rng = random.Random(f"{seed} {step} {rank if is_odd < 0.2 else 0}")
        strays = step > 2 and is_odd < 0.3 and rng.random() < 0.7
        return rng.choices(range(4), k=rng.randrange(6)) if strays else [0, 1, 2, 2]

    return route


@pytest.mark.parametrize("seed", range(6))
def test_any_routes_through_the_blocks_give_one_process(cluster, seed):
    strategy = stage3(reshard_after_forward=seed < 4) | CLIP | accumulate(1 + seed % 2)
    job = routed(strategy, random_routes(f"{seed} {cluster.world_size}"))
    job.steps = 20
    with PATHS[seed % 3]():
        check(cluster, job)


@pytest.mark.parametrize("other", [[1, 0], [0], [0, 1, 2], []], ids=str)
def test_one_rank_may_stray_from_a_recorded_order(cluster, other):
    with on_accelerator_path():
        check(cluster, routed(stage3(), lambda step, rank: other if rank * step == 5 else [0, 1]))


def test_a_recorded_step_votes_three_times(cluster):
    job = Job(stage3(), Tower)
    model, optimizer = jobs.compose(cluster, job)
    group, counts = optimizer._job.reducer._order._group, []
    largest = group.largest
    group.largest = lambda numbers: counts.append(step) or largest(numbers)
    for step in range(4):
        jobs.train(cluster, job, model, optimizer, [step])
    assert counts.count(1) > 10
    assert counts.count(2) == counts.count(3) == 3


def test_a_rank_that_goes_on_to_train_serves_one_that_still_evaluates(cluster):
    seen = []

    @torch.no_grad()
    def evaluate(model, optimizer, step):
        seen.extend(regression(model, 99, 0)[0] for _ in range(1 + cluster.rank * (step % 3)))

    for strategy in ({}, stage3()):
        job = Job(strategy, Tower, before=evaluate)
        jobs.train(cluster, job, *jobs.compose(cluster, job), range(5))
    jobs.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :])


@pytest.mark.ranks(2, 3, 4)
def test_shares_with_different_edits_are_not_put_together(cluster):
    degree = {4: 2}.get(cluster.world_size, cluster.world_size)  # The other copy must hear too.
    model, _ = jobs.compose(cluster, Job(stage3(sharding_degree=degree), Tower))
    if cluster.is_main:
        model.head.weight.data.zero_()
    with pytest.raises(metaopt.ClusterError, match=r"differ in the values of head\.weight"):
        regression(model, 0, 0)


@pytest.mark.ranks(4)
def test_ranks_that_shard_different_copies_may_take_other_routes(cluster):
    job = routed(stage3(sharding_degree=2) | CLIP, random_routes("copies"))
    job.steps = 15
    check(cluster, job)


def test_a_forward_that_raises_on_one_rank_leaves_the_ranks_in_step(cluster):
    def stumble(model, optimizer, step):
        if step == 5 and hasattr(optimizer, "plan"):
            with contextlib.suppress(IndexError), torch.enable_grad():
                regression(model, 0, 0, 7 * cluster.rank)

    with over_sockets():
        check(cluster, Job(stage3(), Tower, before=stumble))
