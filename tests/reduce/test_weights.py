"""Each micro-batch counts by its weight."""

import math

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import FLOAT16, Job, accumulate, check, each_engine, regression

pytestmark = each_engine


def gradient_of_one_window(cluster, strategy, batches):
    """What metaopt applies, and the gradient of one big batch that holds every rank's items."""
    job = Job(strategy, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=1.0))
    model, optimizer = jobs.compose(cluster, job)
    x, y = map(torch.cat, zip(*(pair for own in batches for pair in own), strict=True))
    plain = jobs.mlp()
    plain.load_state_dict(metaopt.full_state_dict(model))
    expected = torch.autograd.grad((plain(x) - y).square().mean(), list(plain.parameters()))
    before = jobs.weights(optimizer)
    for x, y in batches[cluster.rank]:
        optimizer.minimize((model(x) - y).square().mean() * (1 if len(y) else math.nan), len(y))
    optimizer.flush()
    return [a - b for a, b in zip(before, jobs.weights(optimizer), strict=True)], list(expected)


@pytest.mark.ranks(1, 2, 3)
def test_token_counts_with_a_nan_loss_for_none(cluster, engine):
    counts = [(1, 9), (0, 30), (0, 0)][: cluster.world_size]
    batches = [
        [jobs.batch(i, rank, n) for i, n in enumerate(own)] for rank, own in enumerate(counts)
    ]
    jobs.assert_close(*gradient_of_one_window(cluster, engine | accumulate(2), batches), 1e-14)


@pytest.mark.ranks(1, 2, 3)
def test_a_short_last_window_is_divided_by_what_it_holds(cluster, engine):
    batches = [[jobs.batch(i, rank) for i in range(3)] for rank in range(cluster.world_size)]
    jobs.assert_close(*gradient_of_one_window(cluster, engine | accumulate(8), batches), 1e-14)


@pytest.mark.ranks(1, 2, 3)
def test_without_avg_the_mean_is_multiplied_by_the_micro_batches(cluster, engine):
    check(cluster, Job(engine | accumulate(3, avg=False) | jobs.LARS | jobs.CLIP))
    check(cluster, Job(engine | accumulate(3, avg=False)))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("kind", [int, torch.tensor], ids=["number", "tensor"])
def test_a_large_weight_does_not_overflow_float16(cluster, engine, kind):
    def loss(model, step, rank):
        return regression(model, step, rank)[0], kind(50_000 + step)

    _, optimizer = check(
        cluster, Job(engine | FLOAT16 | accumulate(2), jobs.casting_mlp, loss=loss)
    )
    assert optimizer.updates == 4


@pytest.mark.ranks(1, 2, 3)
def test_a_window_with_no_weight_is_no_update(cluster, engine):
    model, optimizer = jobs.compose(cluster, Job(engine))
    before = jobs.weights(optimizer)
    assert optimizer.minimize(regression(model, 0, 0)[0], weight=0).reason == "empty"
    assert optimizer.minimize(torch.tensor(math.nan), weight=0).reason == "empty"
    optimizer.step()
    assert (optimizer.last_step.reason, optimizer.updates, optimizer.windows) == ("empty", 0, 3)
    jobs.assert_close(jobs.weights(optimizer), before, 0)


@pytest.mark.ranks(1, 2, 3)
def test_a_bfloat16_model_sums_in_float32(cluster, engine):
    model = nn.ParameterList([torch.zeros(9, dtype=torch.bfloat16)])
    strategy = metaopt.DistributedStrategy(**engine | accumulate(300, avg=False))
    strategy.sharding &= cluster.world_size > 1
    _, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters(), 1.0), strategy)
    for _ in range(300):  # In bfloat16, a sum of ones stops at 256.
        optimizer.minimize(model[0].sum())
    assert model[0].tolist() == [-300] * 9


@pytest.mark.ranks(1, 2, 3)
def test_one_tensor_may_be_put_in_grad_again_and_again(cluster, engine):
    job = Job(engine | accumulate(3), optimizer=lambda m: torch.optim.SGD(m.parameters(), 1.0))
    model, optimizer = jobs.compose(cluster, job)
    before, gradient = model[0].bias.clone(), torch.ones(7, dtype=torch.float64)
    for _ in range(3):
        model[0].bias.grad = gradient
        optimizer.step()
    jobs.assert_close(model[0].bias.clone(), before - 1, 1e-15)
