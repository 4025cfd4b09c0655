import math

import pytest
import torch
from torch import nn

from tests.support import jobs
from tests.support.jobs import CLIP, FLOAT16, Job, accumulate, check, each_engine, toggle

pytestmark = [pytest.mark.ranks(1, 2, 3), each_engine]


def vector_job(strategy, dtype=torch.float32):
    return Job(
        strategy,
        lambda: nn.ParameterList([torch.zeros(4, dtype=dtype)]),
        lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
    )


def test_the_clip_acts_once_for_each_window_on_the_unscaled_mean(cluster, engine):
    model, optimizer = jobs.compose(cluster, vector_job(engine | CLIP | FLOAT16 | accumulate(2)))
    for gradient in ([6.0, 50, 0, 0], [0.0, -50, 0, 8]):
        outcome = optimizer.minimize(model[0] @ torch.tensor(gradient))
    assert outcome.grad_norm == pytest.approx(5)
    assert model[0].tolist() == pytest.approx([-0.12, 0, 0, -0.16])


@pytest.mark.parametrize("configs", [{"max_value": 0.05}, {"max_norm": 1e3}], ids=str)
def test_clipping_by_value_and_a_norm_that_is_never_reached(cluster, engine, configs):
    check(cluster, Job(engine | toggle("gradient_clip", **configs) | accumulate(2)))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e200)])
def test_a_finite_gradient_whose_square_overflows_is_applied(cluster, engine, dtype, size):
    model, optimizer = jobs.compose(cluster, vector_job(engine | CLIP, dtype))
    outcome = optimizer.minimize(model[0].sum() * size)
    assert outcome.applied
    assert outcome.grad_norm == pytest.approx(2 * size)
    assert model[0].tolist() == pytest.approx([-0.1] * 4)


def test_a_skip_leaves_weights_and_state_as_they_were_and_a_good_window_ends_the_run(
    cluster, engine
):
    def loss(model, step, rank):
        value, weight = jobs.regression(model, step, rank)
        return value * (math.nan if step % 2 and rank == 0 else 1), weight

    strategy = engine | toggle("skip_nonfinite", max_in_a_row=2)
    _, optimizer = check(cluster, Job(strategy, optimizer=jobs.adamw, loss=loss))
    assert optimizer.updates == 4
    assert math.isnan(optimizer.last_step.grad_norm)


def test_without_skip_nonfinite_nan_gets_through(cluster, engine):
    model, optimizer = jobs.compose(cluster, vector_job(engine | {"skip_nonfinite": False}))
    assert optimizer.minimize(model[0].sum() * math.nan).applied
    assert model[0].isnan().all()
