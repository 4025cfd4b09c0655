"""Elastic replicas that stay alive. Each rank of the pool plays a job of its own."""

import contextlib
import itertools
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import metaopt
from metaopt.cluster.sampler import Samplers
from metaopt.cluster.seat import Seat, seat_in
from metaopt.elastic.lighthouse import Lighthouse
from metaopt.options.job_key import JobKey
from metaopt.runtime import healing
from metaopt.runtime.compose import compose_on
from tests.meta.test_streaming import FORMS, job_of
from tests.support import jobs
from tests.support.jobs import CLIP, FLOAT16, LARS, Job, accumulate, toggle
from tests.support.oracle import Oracle

KEY = JobKey("the key of these tests")


@contextlib.contextmanager
def replicas(cluster, key=KEY):
    """Yields this rank's `compose`. Rank 0 serves the lighthouse."""
    lighthouse = cluster.is_main and Lighthouse("127.0.0.1:0", KEY, 1.0)
    port, alone = (
        cluster.everyone.gather_objects(lighthouse and lighthouse.port)[0],
        cluster.alone(),
    )
    alone.seat = Seat(cluster.rank, cluster.world_size, f"127.0.0.1:{port}", key)

    def compose(job, seed=cluster.rank, **configs):
        torch.manual_seed(seed)
        model = job.model()
        strategy = metaopt.DistributedStrategy(**job.strategy, **toggle("elastic", **configs))
        return compose_on(alone, model, job.optimizer(model), strategy, seat=alone.seat)

    try:
        yield compose
        cluster.barrier()
    finally:
        if membership := healing._memberships.get(alone):
            membership.close()
        if lighthouse:
            lighthouse.close()


def uneven(model, step, rank):
    """Now and then a replica has no data, or does not use the last layer's bias."""
    loss, weight = jobs.regression(model, step, rank)
    if (step + rank) % 3 == 0:
        loss = model[:3](jobs.batch(step, rank)[0]).square().mean()
    return loss, weight * ((step + rank) % 4 > 0)


JOBS = {
    "gradients": Job(LARS | CLIP | accumulate(2), loss=uneven),
    "bmuf": Job(toggle("bmuf", global_sync_iter=3)),
    **{f"streaming {form}": job_of(form) for form in FORMS},
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", JOBS)
def test_they_equal_one_process(cluster, name):
    job = replace(JOBS[name], scheduler=jobs.halving)
    with replicas(cluster) as compose:
        model, optimizer = compose(job)
        topology = optimizer.topology
        assert (topology.rank("replica"), topology.data_size) == (cluster.rank, cluster.world_size)
        assert optimizer.stats()["replicas"] == cluster.world_size
        scheduler = optimizer.wrap_scheduler(job.scheduler(optimizer))
        jobs.train(cluster, job, model, optimizer, range(job.steps), scheduler=scheduler)
        jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())
        optimizer.synchronize()
        jobs.assert_same_on_all_ranks(cluster, model.parameters())


@pytest.mark.ranks(2)
def test_an_overflow_in_one_replica_skips_the_window_in_all(cluster):
    with replicas(cluster) as compose:
        model, optimizer = compose(Job(FLOAT16, jobs.casting_mlp))
        loss, _ = jobs.regression(model, 0, cluster.rank)
        outcome = optimizer.minimize(loss * 1e9**cluster.rank)
        assert (outcome.reason, outcome.loss_scale) == ("nonfinite", 512)


def normalised():
    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)).double()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fields", [{}, toggle("diloco", inner_steps=4, delay=1)])
def test_synchronize_takes_the_mean_of_buffers(cluster, fields):
    job = Job(fields, normalised)
    with replicas(cluster) as compose:
        model, optimizer = compose(job)
        jobs.train(cluster, job, model, optimizer, range(6))
        expected = cluster.mean(model[0].running_var)
        optimizer.synchronize()
        jobs.assert_close(model[0].running_var, expected)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("form", ["delayed", "int4", "bmuf"])
def test_one_that_is_behind_takes_all_that_a_donor_has(cluster, form):
    """Replica 0 loads other weights, so it is not in the others' position."""
    job = replace(job_of(form, **toggle("amp", mode="master")), optimizer=jobs.adamw)
    with replicas(cluster) as compose:
        model, optimizer = compose(job)
        scheduler = optimizer.wrap_scheduler(jobs.halving(optimizer))
        for step in range(14):
            if step == 6 and cluster.rank == 0:
                model.load_state_dict(job.model().state_dict())
                scheduler.scheduler.step()
            jobs.micro_batch(model, optimizer, *jobs.regression(model, step, 0))
            scheduler.step()
        assert cluster.rank or optimizer._job.membership.donor.number == 1
        assert optimizer.stats()["replicas"] == 3
        rate = torch.tensor(optimizer.param_groups[0]["lr"])
        jobs.assert_same_on_all_ranks(cluster, [rate, *jobs.weights(optimizer)])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("lateness", [0, 0.5])
def test_one_that_differs_is_refused_and_the_others_go_on(cluster, lateness):
    job = Job(toggle("localsgd", k_steps=2 + (cluster.rank == 0)))
    with replicas(cluster) as compose:
        time.sleep(lateness * (cluster.rank == 2))  # Until it comes, neither side is the majority.
        if cluster.rank == 0:
            with pytest.raises(metaopt.ClusterError, match=r"\['k_steps'\]: 3 here, 2 there"):
                compose(job, timeout=4)
        else:
            model, optimizer = compose(job, timeout=4)
            jobs.train(cluster, job, model, optimizer, range(3))
            assert optimizer.stats()["replicas"] == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("delay", [0, 1])
def test_too_few_wait_and_then_raise(cluster, delay):
    job = Job(toggle("diloco", inner_steps=2, delay=delay))
    with replicas(cluster) as compose:
        model, optimizer = compose(job, min_replicas=2, timeout=1.5)
        cluster.barrier()
        if cluster.rank == 0:
            optimizer._job.membership.close()
        else:
            with pytest.raises(metaopt.ClusterError, match=r"only 1 .* but min_replicas is 2"):
                jobs.train(cluster, job, model, optimizer, range(2))
            assert optimizer.state_dict()["metaopt"]["windows"] == 2
            assert optimizer._job.membership.is_lowest()


@pytest.mark.ranks(2)
def test_what_elastic_cannot_do_is_an_error(cluster):
    with replicas(cluster) as compose:
        for fields in ({"adaptive_localsgd": True}, toggle("bmuf", average_sync=True)):
            with pytest.raises(metaopt.StrategyError, match="needs all replicas to be there"):
                compose(Job(fields | {"strict": True}))
        with pytest.raises(metaopt.StrategyError, match="min_replicas is 3, but there can be only"):
            compose(Job(), min_replicas=3)
    with pytest.warns(metaopt.StrategyWarning, match="Start it with metaopt launch --replicas"):
        jobs.compose(cluster, Job({"elastic": True}))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("done", range(4))
def test_a_replica_that_joins_has_as_many_windows_left_as_its_donor(cluster, done):
    """The donor's share of 7 items has a batch more."""
    data, passes = torch.arange(7), []
    donor, joiner = cluster.alone(), cluster.alone()
    for number, replica in enumerate((donor, joiner)):
        replica.samplers = Samplers(number, 2, replicas=2)
        loader = torch.utils.data.DataLoader(data, sampler=replica.sampler(data, shuffle=False))
        passes.append(replica.iterate(loader))
    list(itertools.islice(passes[0], done))
    joiner.samplers.saved_replicas = 2
    joiner.samplers.restore([donor.samplers.positions()])
    items = [None if joiner.replaying else x.item() for x in passes[1]]
    assert items == [1, 3, 5, None][done:]
    assert len(items) == len(list(passes[0]))


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (("0", "", "a:1"), "METAOPT_REPLICAS is not set"),
        (("2", "2", "a:1"), "METAOPT_REPLICA must be a whole number from 0 to 1"),
        (("0", "2", "a:70000"), "must be HOST:PORT"),
        (("0", "2", "a b:1"), "must be HOST:PORT"),
    ],
)
def test_variables_that_are_wrong(values, problem):
    names = "METAOPT_REPLICA", "METAOPT_REPLICAS", "METAOPT_LIGHTHOUSE"
    with pytest.raises(metaopt.ClusterError, match=problem):
        seat_in(dict(zip(names, values, strict=True)))
    variables = dict(zip(names, ("1", "2", "http://[::1]:9"), strict=True))
    assert seat_in(variables | {"METAOPT_JOB_KEY": "a key"})[:3] == (1, 2, "[::1]:9")
