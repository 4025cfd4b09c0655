import collections
import dataclasses
import inspect
import math

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs, reference
from tests.support.jobs import Job, toggle


def scalar_job(**configs):
    strategy = toggle("amp", dtype="float16", **configs) | {"sharding": True}
    return Job(strategy, lambda: nn.ParameterList([torch.ones(4)]))


@pytest.mark.ranks(1, 2)
@reference.cases("loss_scale")
def test_the_reference_loss_scales(cluster, case):
    model, optimizer = jobs.compose(cluster, scalar_job(**case["config"]))
    for overflow, expected in zip(case["overflows"], case["expected"], strict=True):
        outcome = optimizer.minimize(
            model[0][0] * (math.inf if overflow and cluster.is_main else 1)
        )
        assert outcome.applied == (not overflow)
        assert outcome.loss_scale == pytest.approx(expected, rel=case["tolerance"])


@pytest.mark.ranks(1)
def test_the_scale_stops_at_its_ceiling(cluster):
    model, optimizer = jobs.compose(cluster, scalar_job(incr_every_n_steps=1))
    for _ in range(3000):
        optimizer.minimize(model[0].sum() * 0)
    assert (optimizer.last_step.loss_scale, optimizer.updates) == (2**24, 3000)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("skip_nonfinite", [True, False])
def test_a_loss_that_is_always_nan_ends_in_an_error(cluster, skip_nonfinite):
    job = scalar_job()
    job.strategy["skip_nonfinite"] = skip_nonfinite
    model, optimizer = jobs.compose(cluster, job)
    for _ in range(49):
        optimizer.minimize(model[0].sum() * math.nan)
    with pytest.raises(metaopt.NonFiniteError, match="50 windows in a row"):
        optimizer.minimize(model[0].sum() * math.nan)
    assert optimizer.last_step.loss_scale == 1
    assert model[0].tolist() == [1] * 4


@pytest.mark.ranks(1)
def test_a_fixed_scale_stays_and_still_skips(cluster):
    job = scalar_job(use_dynamic_loss_scaling=False, init_loss_scaling=128, incr_every_n_steps=1)
    model, optimizer = jobs.compose(cluster, job)
    outcomes = [optimizer.minimize(model[0].sum() * factor) for factor in (1, math.inf, 1)]
    assert [(o.applied, o.loss_scale) for o in outcomes] == [(True, 128), (False, 128), (True, 128)]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("scale", "norm"), [(1, 0), (2**15, 1e-9)])
def test_the_scale_saves_a_gradient_that_float16_would_lose(cluster, scale, norm):
    job = Job(
        toggle("amp", dtype="float16", init_loss_scaling=scale), lambda: nn.Linear(1, 1, False)
    )
    model, optimizer = jobs.compose(cluster, job)
    outcome = optimizer.minimize(model(torch.ones(1, 1)).sum() * 1e-9)
    assert outcome.grad_norm == pytest.approx(norm, rel=0.01, abs=0)


@dataclasses.dataclass(frozen=True)
class Result:
    logits: torch.Tensor


Pair = collections.namedtuple("Pair", "result label")


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(2, 2)
        self.tail = nn.Linear(2, 2)

    def forward(self, x, label="cat"):
        hidden = self.body(x)
        logits = self.tail(hidden)
        self.seen = (hidden.dtype, logits.dtype)
        return {"pair": Pair(Result(logits), label), "more": [hidden, hidden.argmax()]}


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("name", "dtype"), [("auto", torch.bfloat16), ("FP16", torch.float16)])
def test_forward_runs_in_half_precision_and_outputs_come_back_whole(cluster, name, dtype):
    model, _ = jobs.compose(cluster, Job(toggle("amp", dtype=name), Probe))
    output = model(torch.ones(2))
    assert model.seen == (dtype, dtype)
    assert output["pair"].result.logits.dtype == output["more"][0].dtype == torch.float32
    assert (output["pair"].label, output["more"][1].dtype) == ("cat", torch.int64)
    assert list(inspect.signature(model.forward).parameters) == ["x", "label"]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("label", "body"),
    [("tail", torch.bfloat16), ("Linear", torch.float32), (nn.Linear, torch.float32)],
)
def test_keep_fp32(cluster, label, body):
    model, _ = jobs.compose(cluster, Job(toggle("amp", keep_fp32=[label]), Probe))
    model(torch.ones(2))
    assert model.seen == (body, torch.float32)


@pytest.mark.ranks(1)
def test_keep_fp32_that_matches_nothing_is_refused(cluster):
    with pytest.warns(metaopt.StrategyWarning, match="Did you mean 'tail'"):
        jobs.compose(cluster, Job(toggle("amp", keep_fp32=["tial"]), Probe))


@pytest.mark.ranks(1)
def test_the_members_of_a_container_are_cast(cluster):
    model, _ = jobs.compose(cluster, Job(toggle("amp"), lambda: nn.ModuleDict({"probe": Probe()})))
    model["probe"](torch.ones(2))
    assert model["probe"].seen == (torch.bfloat16, torch.bfloat16)


@pytest.mark.ranks(1)
def test_the_latest_compose_decides_how_forward_runs(cluster):
    model, _ = jobs.compose(cluster, Job(toggle("amp"), Probe))
    jobs.compose(cluster, Job({}, lambda: model))
    model(torch.ones(2))
    assert model.seen == (torch.float32, torch.float32)
