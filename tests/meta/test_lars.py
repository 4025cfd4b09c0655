import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs, reference
from tests.support.jobs import Job, check, each_stage, toggle


@pytest.mark.ranks(1, 2, 3)
@reference.cases("lars")
def test_the_reference_numbers(cluster, case):
    config, model = case["config"], reference.model_with(case["weights"])
    strategy = metaopt.DistributedStrategy(
        lars=True, lars_configs=config["lars_configs"], sharding=cluster.world_size > 1
    )
    sgd = torch.optim.SGD(model.parameters(), **config["optimizer"])
    model, optimizer = metaopt.compose(model, sgd, strategy)
    for step, (gradients, expected) in enumerate(
        zip(case["gradients"], case["expected"], strict=True)
    ):
        if "lrs" in config:
            sgd.param_groups[0]["lr"] = config["lrs"][step]
        optimizer.minimize(reference.loss_with(model, gradients))
        jobs.assert_close(dict(model.state_dict()), reference.tensors(expected), case["tolerance"])


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(("start", "length"), [((3.0, 4.0), 0.005), ((0.0, 0.0), 1.0)])
def test_the_length_of_a_step(cluster, start, length):
    start, gradient = torch.tensor([start, (0.6, 0.8)], dtype=torch.float64)
    job = Job(
        toggle("lars", lars_weight_decay=0) | {"sharding": True},
        lambda: nn.ParameterList([start.clone()]),
        lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
    )
    model, optimizer = jobs.compose(cluster, job)
    optimizer.minimize(model[0] @ gradient)
    jobs.assert_close(start - model[0], length * gradient, 1e-15)


@pytest.mark.ranks(2, 3)
@each_stage
def test_one_tensor_that_holds_most_parameters_is_still_spread_evenly(cluster, engine):
    def model():
        return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 101, bias=False), Trim()).double()

    class Trim(nn.Module):
        def forward(self, x):
            return x[:, :99].unflatten(1, (3, 33)).sum(2) / 10

    _, optimizer = check(cluster, Job(engine | jobs.LARS, model))
    assert jobs.state_size(optimizer) == pytest.approx(535 / cluster.world_size, abs=3)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "configs",
    [
        {"lars_weight_decay": None},
        {"exclude_1d": True},
        {"lars_weight_decay": None, "exclude_1d": True},
    ],
    ids=str,
)
def test_options_with_several_groups(cluster, configs):
    def optimizer(model):
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3, "lr": 0.02, "momentum": 0}]
        return torch.optim.SGD(
            [*groups, {"params": model[2:].parameters()}], 0.1, 0.9, weight_decay=0.01
        )

    check(
        cluster,
        Job(toggle("lars", lars_coeff=0.1, **configs) | {"sharding": True}, optimizer=optimizer),
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "setting", [{"nesterov": True}, {"dampening": 0.1}, {"maximize": True}], ids=str
)
def test_forms_of_sgd_that_are_refused(cluster, setting):
    (key,) = setting
    job = Job(jobs.LARS, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, **setting))
    with pytest.warns(metaopt.StrategyWarning, match=f"lars is left out: .*{key}"):
        jobs.compose(cluster, job)

    model, optimizer = jobs.compose(cluster, Job(jobs.LARS))
    optimizer.param_groups[0].update(setting)
    with pytest.raises(metaopt.StrategyError, match=key):
        optimizer.minimize(*jobs.regression(model, 0, 0))
