import copy
import math

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs, reference
from tests.support.jobs import BMUF, ENGINES, Job, check, regression, toggle
from tests.support.oracle import Oracle


def follow_reference(cluster, case, replica_size=1, **fields):
    config, model = case["config"], reference.model_with(case["weights"])
    settings = dict(config["optimizer"])
    inner = getattr(torch.optim, settings.pop("class"))(model.parameters(), **settings)
    bmuf = toggle("bmuf", replica_size=replica_size, **config["bmuf_configs"])
    model, optimizer = metaopt.compose(model, inner, metaopt.DistributedStrategy(**bmuf, **fields))
    replica = cluster.rank // replica_size
    for gradients, expected in zip(case["gradients"], case["expected"], strict=True):
        optimizer.minimize(reference.loss_with(model, gradients[replica]))
        wanted = reference.tensors(expected[replica])
        jobs.assert_close(dict(model.state_dict()), wanted, case["tolerance"])


@pytest.mark.ranks(2)
@reference.cases("bmuf", world_size=2)
def test_the_reference_numbers_for_two_replicas(cluster, case):
    follow_reference(cluster, case)


@pytest.mark.ranks(3)
@reference.cases("bmuf", world_size=3)
def test_the_reference_numbers_for_three_replicas(cluster, case):
    follow_reference(cluster, case)


@pytest.mark.ranks(4)
@jobs.each_engine
@reference.cases("bmuf", world_size=2)
def test_the_reference_numbers_with_two_ranks_in_a_replica(cluster, case, engine):
    follow_reference(cluster, case, replica_size=2, **engine)


@pytest.mark.ranks(2, 3)
def test_replicas_keep_one_clock_when_one_overflows(cluster):
    def loss(model, step, rank):
        value, weight = regression(model, step, rank)
        return value * (math.inf if rank == 1 and step in (0, 2) else 1), weight

    job = Job(BMUF | jobs.FLOAT16, jobs.casting_mlp, loss=loss, scheduler=jobs.halving, steps=6)
    model, optimizer = check(cluster, job)
    assert optimizer.updates == (4 if cluster.rank == 1 else 6)
    rate = torch.tensor(optimizer.param_groups[0]["lr"])
    jobs.assert_same_on_all_ranks(cluster, [rate, *model.parameters()])


@pytest.mark.ranks(2, 3, 4)
def test_one_replicas_error_is_raised_on_all_ranks_at_the_block_step(cluster):
    size = 2 if cluster.world_size == 4 else 1
    strategy = toggle("bmuf", global_sync_iter=3, replica_size=size)
    model, optimizer = jobs.compose(
        cluster, Job(strategy | toggle("skip_nonfinite", max_in_a_row=2))
    )

    def step():
        optimizer.minimize(regression(model, 0, 0)[0] * (math.nan if cluster.rank == 1 else 1))

    step()
    if cluster.rank // size == 1 // size:
        with pytest.warns(metaopt.StrategyWarning, match="When the replicas next meet"):
            step()
    else:
        step()
    with pytest.raises(metaopt.NonFiniteError, match="2 windows in a row"):
        step()


def normalised():
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).double()
    model.register_buffer("mask", torch.tensor([0.1, -math.inf, torch.finfo().min]))
    return model


@pytest.mark.ranks(2, 3)
def test_batch_norm_statistics_are_averaged_at_a_block_step(cluster):
    model, _ = check(cluster, Job(BMUF, normalised, steps=3))
    apart = Oracle(Job(BMUF, normalised, steps=3), cluster.world_size).run().replicas
    for name in ("running_mean", "running_var"):
        mean = sum(getattr(replica.model[1], name) for replica in apart) / len(apart)
        jobs.assert_close(getattr(model[1], name), mean, 1e-14)
    jobs.assert_same_on_all_ranks(cluster, model.buffers())
    assert torch.equal(model.mask, normalised().mask)


@pytest.mark.ranks(2, 3)
def test_synchronize_is_one_block_step_however_often_it_is_called(cluster):
    job = Job(toggle("bmuf", global_sync_iter=3, use_nbm=True), steps=5)
    _, optimizer = check(cluster, job)
    oracle = Oracle(job, cluster.world_size).run()
    oracle.block_step()
    for _ in range(2):
        optimizer.synchronize()
        jobs.assert_equals_oracle(cluster, optimizer, oracle)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("replica_size", [1, 2])
@pytest.mark.parametrize("sharding", [False, True])
def test_a_rank_stores_its_share_of_anchor_and_velocity(cluster, replica_size, sharding):
    job = Job(toggle("bmuf", replica_size=replica_size) | {"sharding": sharding})
    model, optimizer = jobs.compose(cluster, job)
    pieces = optimizer.state_dict()["metaopt"]["pieces"]["bmuf"]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in pieces}
    share = sum(p.numel() for p in model.parameters()) / 4
    assert [size / 8 for size in storages.values()] == pytest.approx([share, share], abs=1)


@pytest.mark.ranks(4)
@jobs.each_engine
def test_nodes_are_replicas_in_whatever_order_ranks_were_placed(cluster, engine):
    def job(replica_size, data_of):
        strategy = engine | toggle("bmuf", global_sync_iter=2, replica_size=replica_size)
        return Job(strategy, loss=lambda model, step, rank: regression(model, step, data_of[rank]))

    real, cluster.hosts = cluster.hosts, ("a", "b", "a", "b")
    round_robin = job("node", [0, 2, 1, 3])
    model, optimizer = jobs.compose(cluster, round_robin)
    cluster.hosts = real
    jobs.train(cluster, round_robin, model, optimizer, range(round_robin.steps))
    expected = Oracle(job(2, range(4)), 4).run().replicas[0].optimizer
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(expected))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "inner", [jobs.sgd, lambda m: torch.optim.Adagrad(m.parameters(), 0.1, 0.1, 0, 0.5)]
)
def test_warm_up_ends_in_a_fresh_start_from_replica_0(cluster, inner):
    strategy = ENGINES["stage1"] | toggle("bmuf", global_sync_iter=2, replica_size=2)
    warm = Job(copy.deepcopy(strategy), optimizer=inner)
    warm.strategy["bmuf_configs"]["warmup_iterations"] = 4
    model, optimizer = jobs.compose(cluster, warm)
    jobs.train(cluster, warm, model, optimizer, range(50, 54))
    jobs.train(cluster, warm, model, optimizer, range(warm.steps))

    alone = Job(optimizer=inner, loss=lambda m, step, rank: regression(m, 50 + step, rank), steps=4)
    start = Oracle(alone, 2).run().replicas[0].model
    after = Oracle(Job(strategy, lambda: copy.deepcopy(start), inner), 4).run()
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(after.replicas[0].optimizer))


@pytest.mark.ranks(3)
def test_average_sync_where_a_replica_has_no_state_for_a_parameter(cluster):
    job = Job(
        toggle("bmuf", global_sync_iter=1, average_sync=True),
        lambda: nn.ParameterList([torch.ones(()), torch.ones(2)]),
        lambda model: torch.optim.Adam(model.parameters(), betas=(0.5, 0.5)),
    )
    model, optimizer = jobs.compose(cluster, job)
    optimizer.minimize(
        model[0] * cluster.rank + (model[1].sum() * cluster.rank if cluster.rank else 0)
    )
    assert optimizer.state[model[0]]["exp_avg"] == 0.5
    if cluster.rank:
        assert optimizer.state[model[1]]["exp_avg"].tolist() == [0.75, 0.75]


@pytest.mark.ranks(2, 3)
def test_a_repeated_batch_leaves_no_trace_in_buffers_but_a_block_step_does(cluster):
    def run(replayed):
        model, optimizer = jobs.compose(cluster, Job(BMUF, normalised))
        steps = list(range(2 if cluster.rank == 1 else 4))
        for step in cluster.iterate(steps) if replayed else range(4):
            if replayed or step in steps:
                optimizer.backward(*regression(model, step, cluster.rank))
            optimizer.step()
        return dict(model.state_dict())

    jobs.assert_close(run(replayed=True), run(replayed=False), 0)
