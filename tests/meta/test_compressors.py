"""tests/test_pairs.py has each of them beside every other meta-optimizer."""

import math

import pytest
import torch
from torch import nn

import metaopt
from tests.checkpoint.test_resume import check_stops, go_on, start
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, check, regression, toggle

POWERSGD = toggle("powersgd", start_step=1)
DGC = toggle("dgc", rampup_begin_step=1, rampup_step=4, sparsity=[0.5, 0.9], min_numel=20)
with_feedback = pytest.mark.parametrize("fields", [POWERSGD, DGC], ids=["powersgd", "dgc"])


@pytest.mark.ranks(3)
@with_feedback
def test_feedback_outlives_a_skip_and_a_change_of_loss_scale(cluster, fields):
    def loss(model, step, rank):
        value, weight = regression(model, step, rank)
        return value * (math.inf if (step, rank) == (3, 1) else 1), weight

    job = Job(fields | jobs.FLOAT16, jobs.casting_mlp, loss=loss)
    _, optimizer = check(cluster, job)
    assert (optimizer.updates, optimizer.last_step.loss_scale) == (7, 512)


@pytest.mark.ranks(2)
@with_feedback
def test_branches_that_one_rank_or_none_takes(cluster, fields):
    def loss(model, step, rank):
        x, y = jobs.batch(step, rank)
        hidden = model[:2](x)
        hidden = model[2](hidden) if rank == 0 and step % 2 else hidden
        return (model[4](hidden) - y).square().mean(), 0 if (step, rank) == (4, 1) else len(y)

    check(cluster, Job(fields | ENGINES["stage1"], loss=loss))


@pytest.mark.ranks(2, 3)
def test_dgc_with_nesterov(cluster):
    def nesterov(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01, nesterov=True)

    check(cluster, Job(DGC | accumulate(2), optimizer=nesterov))


@pytest.mark.ranks(2)
def test_dgc_sends_the_largest_entry_and_keeps_the_rest(cluster):
    job = Job(
        toggle("dgc", min_numel=1),
        lambda: nn.ParameterList([torch.zeros(3)]),
        lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
    )
    model, optimizer = jobs.compose(cluster, job)
    gradient = torch.tensor([[6.0, 4.0, 0.0], [0.0, 0.0, -2.0]])[cluster.rank]
    optimizer.minimize(model[0] @ gradient)
    assert model[0].tolist() == [-3, 0, 1]
    optimizer.minimize(model[0] @ gradient)
    assert model[0].tolist() == [-3, -4, 2]


@pytest.mark.ranks(2, 3)
def test_powersgd_of_rank_2_on_a_channels_last_convolution(cluster):
    def model():
        return nn.Conv2d(3, 12, 3).double().to(memory_format=torch.channels_last)

    def loss(net, step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        return net(torch.randn(2, 3, 5, 5, generator=generator).double()).tanh().square().mean(), 2

    fields = toggle("powersgd", rank=2, start_step=0) | ENGINES["stage1"]
    check(cluster, Job(fields, model, jobs.adamw, loss))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("fields", "tolerance"),
    # Between copies the sum is rounded once more, which the oracle does not do.
    [(POWERSGD, 1e-9), (DGC, 1e-9), (toggle("fp16_allreduce"), 2**-11)],
    ids=["powersgd", "dgc", "fp16"],
)
def test_with_sharding_degree_2(cluster, fields, tolerance):
    check(
        cluster, Job(fields | toggle("sharding", sharding_degree=2), steps=4), tolerance=tolerance
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [POWERSGD, DGC, toggle("fp16_allreduce")], ids=str)
def test_it_resumes_bit_for_bit(cluster, tmp_path, fields):
    check_stops(cluster, Job(fields | ENGINES["stage1"] | accumulate(2), steps=9), tmp_path, [2, 5])


@pytest.mark.ranks(2)
@with_feedback
def test_feedback_comes_back_at_another_stage_but_never_to_another_rank(cluster, tmp_path, fields):
    before, after = Job(fields | ENGINES["stage1"]), Job(fields)
    run = start(cluster, before)
    go_on(cluster, before, run, range(4))
    metaopt.save(tmp_path, *run[:2])
    run = start(cluster, after)
    metaopt.load(tmp_path, *run[:2])
    go_on(cluster, after, run, range(4, after.steps))
    jobs.assert_ends_as(run[1], jobs.oracle_ending(cluster, after), 1e-9)

    others = cluster.everyone.gather_objects(run[1].state_dict())[1 - cluster.rank]
    with pytest.raises(metaopt.CheckpointError, match="another rank"):
        run[1].load_state_dict(others)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["fp16_allreduce", "powersgd", "dgc"])
def test_one_rank_has_nothing_to_compress(cluster, name):
    with pytest.warns(metaopt.StrategyWarning, match="sends no gradient"):
        jobs.compose(cluster, Job({name: True}))


@pytest.mark.parametrize("sparsity", [[], [1.0], [0.5, -0.1]])
def test_a_sparsity_out_of_range(sparsity):
    with pytest.raises(metaopt.StrategyError, match="from 0 to below 1"):
        metaopt.DistributedStrategy(dgc_configs={"sparsity": sparsity})
