import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import CLIP, Job, accumulate, check, each_stage

pytestmark = pytest.mark.ranks(2, 3)

TORCH = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.parametrize("name", TORCH.split())
def test_each_of_torchs_optimizers(cluster, name):
    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters(), lr=0.01)

    _, composed = check(cluster, Job(jobs.ENGINES["stage1"], optimizer=optimizer))
    assert "sharding" in composed.plan.applied


@each_stage
@pytest.mark.parametrize("way", ["fused", "foreach"])
def test_fast_forms_of_adamw_with_groups(cluster, engine, way):
    def optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2:].parameters()}]
        return torch.optim.AdamW(groups, amsgrad=True, **{way: True})

    check(cluster, Job(engine | CLIP, optimizer=optimizer))


@each_stage
def test_muon_and_adamw_in_a_list_share_one_window_and_norm(cluster, engine):
    def optimizers(model):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        others = [p for p in model.parameters() if p.ndim != 2]
        return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others)]

    job = Job(engine | CLIP | accumulate(2), optimizer=optimizers)
    _, optimizer = check(cluster, job)
    assert "sharding" in optimizer.plan.applied
    assert cluster.gather(torch.tensor(len(optimizer.state))).sum() == 6


class UnitSteps(torch.optim.Optimizer):
    """Each tensor moves by `lr`. It assigns to `.data`, as old optimizers do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def direction(self, gradient):
        return gradient / gradient.norm()

    def step(self):
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            p.data = p.data - self.param_groups[0]["lr"] * self.direction(p.grad)


class SignSteps(UnitSteps):
    def direction(self, gradient):
        return gradient.sign()


metaopt.declare(UnitSteps, "per_tensor")
metaopt.declare(SignSteps, "elementwise")


@each_stage
@pytest.mark.parametrize("kind", [UnitSteps, SignSteps])
def test_a_declared_optimizer_is_sharded(cluster, engine, kind):
    _, optimizer = check(cluster, Job(engine, optimizer=lambda model: kind(model.parameters())))
    assert "sharding" in optimizer.plan.applied


class ClippingAdamW(torch.optim.AdamW):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


@each_stage
def test_an_undeclared_optimizer_is_not_sharded(cluster, engine):
    job = Job(engine, optimizer=lambda model: ClippingAdamW(model.parameters(), eps=0.1))
    with pytest.warns(metaopt.StrategyWarning, match=r"metaopt\.declare\(ClippingAdamW"):
        _, optimizer = check(cluster, job)
    assert "declare" in optimizer.plan.disabled["sharding"]
    assert "data_parallel" in optimizer.plan.applied


@each_stage
def test_a_rank_holds_its_share_of_the_state_and_whole_parameters(cluster, engine):
    model, optimizer = check(cluster, Job(engine, optimizer=jobs.adamw))
    whole = 2 * sum(p.numel() for p in model.parameters())
    assert jobs.state_size(optimizer) <= 1.1 * whole / cluster.world_size
    assert cluster.gather(torch.tensor(jobs.state_size(optimizer))).sum() == whole
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())
    jobs.assert_same_on_all_ranks(cluster, model.parameters())


@pytest.mark.parametrize("stage", [1, 2])
def test_tensors_large_enough_for_messages_of_their_own(cluster, stage):
    def model():
        return nn.Sequential(nn.Linear(5, 301), nn.Linear(301, 299), nn.Linear(299, 3)).double()

    check(cluster, Job(jobs.toggle("sharding", stage=stage) | CLIP | jobs.LARS, model, steps=3))
