import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as theirs

import metaopt
from metaopt.optim import Schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def sgd():
    groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.1, 0.025)]
    return torch.optim.SGD(groups, 0.1)


def rates(scheduler, steps=30):
    found = []
    for _ in range(steps):
        found += [group["lr"] for group in scheduler.optimizer.param_groups]
        scheduler.step()
    return found


def ramp(t):
    return min(1, t / 4)


PEERS = [
    ({"type": "StepLR", "step_size": 4, "gamma": 0.5}, lambda o: theirs.StepLR(o, 4, 0.5)),
    ({"type": "exponential", "gamma": 0.9}, lambda o: theirs.ExponentialLR(o, 0.9)),
    ({"type": "polynomial", "steps": 9, "power": 2}, lambda o: theirs.PolynomialLR(o, 9, 2)),
    ({"type": "cosine-annealing", "period": 8}, lambda o: theirs.CosineAnnealingLR(o, 8)),
    (
        {"type": "CosineAnnealingWarmRestarts", "period": 3, "period_factor": 2},
        lambda o: theirs.CosineAnnealingWarmRestarts(o, 3, 2),
    ),
    (
        {"type": "one_cycle", "max_lr": 1.0, "steps": 31},
        lambda o: theirs.OneCycleLR(o, [1.0, 0.25], 31, div_factor=10, cycle_momentum=False),
    ),
    ({"type": "lambda", "function": ramp}, lambda o: theirs.LambdaLR(o, ramp)),
    (
        {"type": "multi_step", "milestones": [6, 9], "warmup_steps": 4},
        lambda o: theirs.LambdaLR(o, lambda t: ramp(t) * 0.1 ** ((t >= 6) + (t >= 9))),
    ),
    (
        {"type": "linear", "steps": 20, "warmup_steps": 4},
        lambda o: theirs.LambdaLR(o, lambda t: min(ramp(t), max(0, (20 - t) / 16))),
    ),
    (
        [{"type": "constant", "steps": 5}, {"type": "multiplicative", "gamma": 0.5}],
        lambda o: theirs.LambdaLR(o, lambda t: 0.5 ** max(0, t - 5)),
    ),
]


@pytest.mark.parametrize(("spec", "peer"), PEERS, ids=range(len(PEERS)))
def test_it_follows_torch_in_every_group(spec, peer):
    assert rates(Schedule(sgd(), spec)) == pytest.approx(rates(peer(sgd())), abs=1e-12)


def test_a_group_that_is_added_later_is_scheduled_too():
    optimizer = sgd()
    schedule = Schedule(optimizer, {"type": "exponential", "gamma": 0.5})
    schedule.step()
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.4})
    schedule.step()
    assert schedule.get_last_lr() == pytest.approx([0.025, 0.00625, 0.1])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "cosin_decay"}, "Did you mean 'cosine_decay'"),
        ({"type": "linear"}, "needs steps"),
        ({"type": "linear", "step": 3}, "Did you mean 'steps'"),
        ({"type": "linear", "steps": 3, "warmup_steps": 4}, "includes the warm-up"),
        (["constant", "constant"], "but the last needs steps"),
        ([], "at least one"),
        ({"type": "lambda", "function": "lambda t: t"}, "function must be"),
        ({"type": "piecewise_constant", "values": [1], "boundaries": [2]}, "one fewer"),
    ],
    ids=str,
)
def test_what_is_refused(spec, message):
    with pytest.raises(metaopt.StrategyError, match=message):
        Schedule(sgd(), spec)
