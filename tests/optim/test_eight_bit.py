"""Adam's moments in one byte each."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import metaopt
from metaopt.optim import eight_bit
from tests.support import jobs
from tests.support.jobs import ENGINES, toggle
from tests.tensor_parallel import models


def adamw(model):
    return metaopt.optim.AdamW(model.parameters(), lr=0.01, state_dtype=torch.int8)


@given(size=st.integers(0, 700), power=st.integers(-30, 30), is_square=st.booleans())
def test_rounding_is_close_at_any_scale_and_right_on_average(size, power, is_square):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0)) * 10.0**power
    values = values.abs() if is_square else values
    thresholds = [(step + 0.5) / 16 for step in range(16)]
    rounded = [eight_bit.decode(*eight_bit.encode(values, is_square, t)) for t in thresholds]
    torch.testing.assert_close(rounded[0], values, rtol=0.2, atol=1e-3 * 10.0**power)
    torch.testing.assert_close(sum(rounded) / 16, values, rtol=0.01, atol=1e-4 * 10.0**power)


def test_it_follows_float32_in_a_quarter_of_the_memory():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(64, 64), torch.randn(300, 32, 64)
    twin = copy.deepcopy(model)
    optimizers = adamw(model), torch.optim.AdamW(twin.parameters(), lr=0.01)
    losses = []
    for each, optimizer in zip((model, twin), optimizers, strict=True):
        for batch in x:
            optimizer.zero_grad()
            (loss := (each(batch) - batch.flip(1).tanh()).square().mean()).backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    ours, theirs = (
        sum(v.nbytes for state in o.state.values() for k, v in state.items() if k != "step")
        for o in optimizers
    )
    assert ours <= 0.27 * theirs


def test_a_mean_square_decays_though_its_neighbour_holds_the_scale():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = metaopt.optim.Adam([weight], state_dtype="int8")
    for step in range(2000):
        weight.grad = torch.tensor([1.0, step < 1000])
        optimizer.step()
    state = optimizer.state[weight]
    found = eight_bit.decode(state["exp_avg_sq"], state["exp_avg_sq_scale"])[1]
    assert found == pytest.approx((1 - 0.999**1000) * 0.999**1000, rel=0.1)


@pytest.mark.ranks(4)
def test_blocks_are_those_of_whole_tensors_on_a_tensor_axis(cluster):
    jobs.check(cluster, models.job(models.split() | ENGINES["stage1"], optimizer=adamw, steps=3))


@pytest.mark.ranks(2)
def test_what_would_cut_or_average_its_blocks_is_refused(cluster):
    model, strategy = jobs.mlp(), metaopt.DistributedStrategy(sharding=True)
    _, optimizer = metaopt.compose(model, metaopt.optim.Adam(model[0].parameters()), strategy)
    with pytest.raises(metaopt.MetaoptError, match="8-bit state needs whole tensors"):
        optimizer.add_param_group({"params": model[2].parameters(), "state_dtype": torch.int8})
    strategy = metaopt.DistributedStrategy(strict=True, **toggle("bmuf", average_sync=True))
    with pytest.raises(metaopt.StrategyError, match="can't average 8-bit state"):
        metaopt.compose(model := jobs.mlp(), adamw(model), strategy)


def test_other_optimizers_refuse_it():
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        metaopt.optim.Lion(jobs.mlp().parameters(), state_dtype=torch.int8)
