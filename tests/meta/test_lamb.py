import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs, reference
from tests.support.jobs import Job, each_engine, toggle

LAMB = toggle("lamb", lamb_weight_decay=None, exclude_1d=True, max_weight_norm=1.2)


class ByTheFormula(torch.optim.Optimizer):
    """`LAMB` above, on whole tensors and with no use of metaopt."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01, "weight_decay": 0.1})

    def step(self):
        for group in self.param_groups:
            for w in (p for p in group["params"] if p.grad is not None):
                m, v, n = self.state[w].get("all", (0, 0, 0))
                m, v, n = 0.9 * m + 0.1 * w.grad, 0.999 * v + 0.001 * w.grad**2, n + 1
                self.state[w]["all"] = m, v, n
                u = m / (1 - 0.9**n) / ((v / (1 - 0.999**n)).sqrt() + 1e-8)
                if w.ndim > 1:
                    u = u + group["weight_decay"] * w
                    u = u * min(w.norm(), 1.2) / u.norm()
                w -= group["lr"] * u


@pytest.mark.ranks(1, 2, 3)
@reference.cases("lamb")
def test_the_reference_numbers(cluster, case):
    config, model = case["config"], reference.model_with(case["weights"])
    strategy = metaopt.DistributedStrategy(
        lamb=True, lamb_configs=config["lamb_configs"], sharding=cluster.world_size > 1, strict=True
    )
    adam = torch.optim.AdamW(model.parameters(), weight_decay=0.5, **config["optimizer"])
    model, optimizer = metaopt.compose(model, adam, strategy)
    for step, (gradients, expected) in enumerate(
        zip(case["gradients"], case["expected"], strict=True)
    ):
        if "lrs" in config:
            adam.param_groups[0]["lr"] = config["lrs"][step]
        optimizer.minimize(reference.loss_with(model, gradients))
        jobs.assert_close(dict(model.state_dict()), reference.tensors(expected), case["tolerance"])


def groups(model):
    first = {"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.0}
    return [first, {"params": model[2:].parameters()}]


def adam(model):
    return torch.optim.Adam(groups(model), lr=0.01, weight_decay=0.1)


def freeze_for_a_while(model, optimizer, step):
    model[2].requires_grad_(step not in (2, 3))


@pytest.mark.ranks(3)
@each_engine
def test_groups_and_a_layer_that_misses_an_update(cluster, engine):
    strategy = engine | jobs.accumulate(2) | jobs.CLIP
    job = Job(strategy | LAMB, optimizer=adam, before=freeze_for_a_while)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    plain = Job(strategy, optimizer=lambda m: ByTheFormula(groups(m)), before=freeze_for_a_while)
    jobs.assert_equals_oracle(cluster, optimizer, jobs.Oracle(plain, cluster.world_size).run())


@pytest.mark.ranks(3)
def test_awkward_tensors(cluster):
    def model():
        filters = torch.randn(2, 3, 2, 2).double().to(memory_format=torch.channels_last)
        return nn.ParameterList([filters, torch.tensor(0.5).double(), torch.zeros(0).double()])

    def loss(model, step, rank):
        return sum((p * (step + rank + 1)).sin().sum() for p in model), 1

    job = Job(LAMB | jobs.ENGINES["stage1"], model, jobs.adamw, loss)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    plain = Job({}, job.model, lambda m: ByTheFormula(m.parameters()), loss)
    jobs.assert_equals_oracle(cluster, optimizer, jobs.Oracle(plain, cluster.world_size).run())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", ["stage1", "stage3"])
def test_it_resumes_bit_for_bit(cluster, stage, tmp_path):
    job = Job(LAMB | jobs.ENGINES[stage], optimizer=adam)
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(3))
    metaopt.save(tmp_path / "saved", model, optimizer)
    jobs.train(cluster, job, model, optimizer, range(3, 6))

    model, resumed = jobs.compose(cluster, job)
    metaopt.load(tmp_path / "saved", model, resumed)
    jobs.train(cluster, job, model, resumed, range(3, 6))
    jobs.assert_close(jobs.weights(resumed), jobs.weights(optimizer), 0)


@pytest.mark.ranks(1)
def test_what_is_refused(cluster):
    with pytest.warns(metaopt.StrategyWarning, match=r"got SGD.*strategy\.lars"):
        jobs.compose(cluster, Job(LAMB))
    with pytest.warns(metaopt.StrategyWarning, match=r"got AdamW.*strategy\.lamb"):
        jobs.compose(cluster, Job(jobs.LARS, optimizer=jobs.adamw))
    with pytest.warns(metaopt.StrategyWarning, match="lamb is left out: .*amsgrad"):
        jobs.compose(
            cluster, Job(LAMB, optimizer=lambda m: torch.optim.Adam(m.parameters(), amsgrad=True))
        )

    model, optimizer = jobs.compose(cluster, Job(LAMB, optimizer=adam))
    optimizer.param_groups[1]["amsgrad"] = True
    with pytest.raises(metaopt.StrategyError, match="amsgrad"):
        optimizer.minimize(*jobs.regression(model, 0, 0))
