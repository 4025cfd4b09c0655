"""A fact that only one rank knows must never decide a collective."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import metaopt
from tests.support import jobs
from tests.support.jobs import CLIP, FLOAT16, LARS, Job, accumulate, check, each_engine, regression
from tests.support.oracle import Oracle

pytestmark = pytest.mark.ranks(2, 3)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.double()

    def forward(self, x, route):
        x = self.first(x)
        for index in route:
            x = self.blocks[index](x).tanh()
        return self.last(x)


def routed(strategy, route):
    return Job(
        strategy, Routed, loss=lambda m, step, rank: regression(m, step, rank, route(step, rank))
    )


@pytest.mark.parametrize("element", [0, -1])  # Whichever rank owns it, one is not rank 1's.
@each_engine
def test_inf_on_one_rank_in_mid_window_makes_all_skip(cluster, engine, element):
    def loss(model, step, rank):
        picked = []
        with model[element].register_forward_pre_hook(
            lambda m, _: picked.append(m.bias[element] * 1)
        ):
            value, weight = regression(model, step, rank)
        if (step, rank) == (4, 1):
            value = value + math.inf * picked.pop()
        return value, weight

    job = Job(engine | FLOAT16 | accumulate(3), jobs.casting_mlp, loss=loss, steps=9)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    before = jobs.weights(optimizer)
    jobs.train(cluster, job, model, optimizer, range(3, 6))

    outcome = optimizer.last_step
    assert (outcome.applied, outcome.reason, outcome.loss_scale) == (False, "nonfinite", 512)
    jobs.assert_close(jobs.weights(optimizer), before, 0)
    jobs.train(cluster, job, model, optimizer, range(6, 9))
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())


@pytest.mark.parametrize("rule", [{}, LARS], ids=["sgd", "lars"])
@pytest.mark.parametrize(
    "route",
    [
        pytest.param(lambda step, rank: [0, 3] if rank == 0 else [0], id="on rank 0 only"),
        pytest.param(lambda step, rank: [0, 1] if step == 2 else [0], id="in one micro-batch"),
        pytest.param(lambda step, rank: [2, 1, 0] if rank else [0, 1, 2], id="in another order"),
        pytest.param(lambda step, rank: [(step + rank) % 4] * rank, id="all over the place"),
    ],
)
@each_engine
def test_layers_that_run(cluster, engine, route, rule):
    check(cluster, routed(engine | rule | CLIP | accumulate(2), route))


@pytest.mark.parametrize("rule", [{}, LARS], ids=["sgd", "lars"])
@each_engine
def test_an_unused_parameter_gets_no_momentum_and_no_decay(cluster, engine, rule):
    job = routed(engine | rule, lambda step, rank: [0, 1] if step < 2 else [0])
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(2))
    resting, moving = model.blocks[1].weight.clone(), model.blocks[0].weight.clone()
    jobs.train(cluster, job, model, optimizer, range(2, 4))
    assert torch.equal(model.blocks[1].weight, resting)
    assert not torch.equal(model.blocks[0].weight, moving)


@jobs.below_stage_3
def test_rank_0_alone_may_validate_and_take_state_dicts(cluster, engine):
    def loop(model, optimizer, loss, weight):
        jobs.micro_batch(model, optimizer, loss, weight)
        if cluster.is_main:
            with torch.no_grad():
                regression(model, 99, 0)
            assert list(model.state_dict()) == list(jobs.mlp().state_dict())
            assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.1

    check(cluster, Job(engine | accumulate(3)), loop)


@each_engine
def test_ranks_may_mix_plain_backward_with_ours(cluster, engine):
    def loop(model, optimizer, loss, weight):
        (optimizer.backward if cluster.is_main else torch.Tensor.backward)(loss)
        optimizer.step()

    check(cluster, Job(engine | accumulate(2), loss=lambda *a: (regression(*a)[0], 1)), loop)


@pytest.mark.parametrize("batches_on_rank_1", [4, 0])
@pytest.mark.parametrize("sized", [True, False])
@each_engine
def test_a_rank_that_runs_out_of_data_early(cluster, engine, batches_on_rank_1, sized):
    lengths = [7, batches_on_rank_1, 6]

    def loss(model, step, rank):
        x, y = jobs.batch(step, rank, size=4)
        return (model(x) - y).square().mean(), 4 if step < lengths[rank] else 0

    job = Job(engine | accumulate(2), loss=loss, scheduler=jobs.halving, steps=7)
    x, y = map(torch.cat, zip(*(jobs.batch(s, cluster.rank, 4) for s in range(7)), strict=True))
    items = 4 * lengths[cluster.rank]
    loader = DataLoader(TensorDataset(x[:items], y[:items]), batch_size=4)

    model, optimizer = jobs.compose(cluster, job)
    scheduler = optimizer.wrap_scheduler(jobs.halving(optimizer))
    for x, y in cluster.iterate(loader if sized else iter(loader)):
        optimizer.minimize((model(x) - y).square().mean(), weight=len(y))
        scheduler.step()
    optimizer.flush()
    jobs.assert_equals_oracle(cluster, optimizer, Oracle(job, cluster.world_size).run())


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
@each_engine
def test_a_bad_weight_on_one_rank_is_an_error_on_all_and_costs_one_window(cluster, engine, weight):
    job = Job(engine | accumulate(2))
    model, optimizer = jobs.compose(cluster, job)
    optimizer.minimize(regression(model, 0, 0)[0], weight if cluster.rank == 1 else 1)
    with pytest.raises(metaopt.MetaoptError, match=f"weight must be .* but got {weight}"):
        optimizer.minimize(*regression(model, 1, 0))

    jobs.train(cluster, job, model, optimizer, range(job.steps))
    expected = Oracle(job, cluster.world_size).run().replicas[0].optimizer
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(expected))


@each_engine
def test_a_backward_that_fails_half_way_on_one_rank_drops_the_window_on_all(cluster, engine):
    def fail(gradient):
        raise MemoryError("no room")

    model, optimizer = jobs.compose(cluster, Job(engine))
    before = jobs.weights(optimizer)
    hidden = model[:2](jobs.batch(0, 0)[0])
    if cluster.rank == 1:
        hidden.register_hook(fail)
        with pytest.raises(MemoryError):
            optimizer.backward(model[2:](hidden).sum())
    else:
        optimizer.backward(model[2:](hidden).sum())
    with pytest.raises(metaopt.MetaoptError, match=r"window is dropped.*no room"):
        optimizer.step()
    jobs.assert_close(jobs.weights(optimizer), before, 0)
    assert optimizer.minimize(*regression(model, 0, cluster.rank)).applied


@each_engine
def test_unfreezing_on_one_rank_is_an_error_on_all(cluster, engine):
    def model():
        net = jobs.mlp()
        net[0].requires_grad_(False)
        return net

    net, optimizer = jobs.compose(cluster, Job(engine, model))
    net[0].weight.requires_grad_(cluster.rank == 1)
    with pytest.raises(metaopt.ClusterError, match=r"trainable parameter 0\.weight"):
        optimizer.minimize(*regression(net, 0, cluster.rank))


@each_engine
def test_loading_other_weights_on_one_rank_is_an_error_on_all(cluster, engine):
    model, optimizer = jobs.compose(cluster, Job(engine))
    same = metaopt.full_state_dict(model)
    if cluster.is_main or engine == jobs.ENGINES["stage3"]:
        model.load_state_dict(same)  # Where the ranks can tell, the same weights do no harm.
    assert optimizer.minimize(*regression(model, 0, cluster.rank)).applied
    if cluster.is_main:
        model[2].load_state_dict(jobs.mlp()[2].state_dict())
    with pytest.raises(metaopt.ClusterError, match=r"the values of 2\.(weight|bias)"):
        optimizer.minimize(*regression(model, 1, cluster.rank))
