"""The plugin in the release's manual, unchanged, and every hook that the manual lists."""

import dataclasses
import runpy

import pytest
import torch

import metaopt
from metaopt import DistributedStrategy, StrategyError, StrategyWarning
from tests.release import FIXTURES
from tests.scripts import plain
from tests.support import jobs
from tests.support.jobs import Job, accumulate, each_engine, toggle
from tests.support.plugins import registered


@pytest.mark.ranks(2)
@each_engine
def test_the_plugin_of_the_manual(cluster, engine):
    def quartered(model, step, rank):
        loss, weight = jobs.regression(model, step, rank)
        return loss / 4, weight

    with registered():
        runpy.run_path(str(FIXTURES / "halve.py"))
        job = Job(engine | toggle("halve", factor=0.25) | {"strict": True})
        model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(4))
    plain_model, plain_optimizer = plain.build(job)
    plain.train(cluster, Job(loss=quartered), plain_model, plain_optimizer, range(4))
    plain.assert_same_weights(model, plain_model)


class Normalised(metaopt.MetaOptimizer):
    """A rule: each tensor's gradient, over its norm, is added to a velocity."""

    name = "normalised"
    tier = "rule"
    needs = "elementwise"
    order = 150
    white_list = frozenset()
    black_list = frozenset({"ema"})
    clash_reason = "it keeps no average"

    @dataclasses.dataclass
    class Config:
        momentum: float = 0.5

        def __post_init__(self):
            if self.momentum >= 1:
                raise ValueError("momentum must be below 1")

    @classmethod
    def can_apply(cls, context):
        assert context.strategy.normalised
        assert (context.device_type, context.replica_size) == ("cpu", context.world_size)
        assert context.parameter_shapes["0.weight"] == (7, 5)
        return context.optimizer_class is torch.optim.SGD or metaopt.Refusal("use SGD")

    @classmethod
    def notes(cls, context):
        return ["every tensor moves as far"]

    @classmethod
    def to_deepspeed(cls, config):
        return {"steps_per_print": round(10 * config.momentum)}

    def setup(self):
        self.shapes = {name: p.shape for name, p in self.model.named_parameters()}

    def loss_scale(self):
        return 8.0

    def step(self):
        assert not torch.is_grad_enabled()
        assert self.context.world_size > 1
        assert self.gradient_is_finite()
        self.scale_gradient(1 / self.gradient_norm())
        assert self.gradient_norm() == pytest.approx(1)
        shards = self.shards()
        norms = self.sum_per_tensor([shard.gradient.square().sum() for shard in shards]).sqrt()
        self.report_trust_ratios(torch.full_like(norms, 7.0))
        for shard, norm in zip(shards, norms, strict=True):
            assert shard.shape == self.shapes[shard.name]
            velocity = shard.state.setdefault("velocity", torch.zeros_like(shard.weight))
            velocity.mul_(self.config.momentum).add_(shard.gradient / norm)
            shard.weight.sub_(velocity, alpha=shard.group["lr"])


class Skipping(metaopt.MetaOptimizer):
    """Counts windows, and skips the second."""

    name = "skipping"
    tier = "gradient"
    needs = "elementwise"

    def setup(self):
        self.calls, self.loaded = 0, set()

    def weights_loaded(self, names):
        self.loaded |= set(names)

    def stats(self):
        return {"calls": self.calls, "loaded": len(self.loaded)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]

    def step(self):
        self.calls += 1
        if self.calls == 2:
            self.outcome.reason = "second"
        else:
            self.inner.step()


class Shrinking(metaopt.MetaOptimizer):
    """Changes the weights from outside the `parallel` tier, after each window."""

    name = "shrinking"
    tier = "average"
    needs = "elementwise"

    @classmethod
    def advice(cls, context):
        return "smaller weights would do"

    def step(self):
        assert self.micro_batches == 2
        windows = self.windows
        self.inner.step()
        assert self.windows == windows + 1
        for shard in self.shards():
            shard.weight.mul_(0.9)
        self.publish()


def normalised_and_shrunk(cluster, windows):
    model, velocities = plain.build(Job())[0], {}
    for window in range(windows):
        batches = [(2 * window + i, rank) for i in range(2) for rank in range(cluster.world_size)]
        total = sum(loss * n for loss, n in (jobs.regression(model, *each) for each in batches))
        gradients = torch.autograd.grad(total, list(model.parameters()))
        with torch.no_grad():
            for p, gradient in zip(model.parameters(), gradients, strict=True):
                if window != 1:
                    velocities[p] = 0.5 * velocities.get(p, 0) + gradient / gradient.norm()
                    p -= 0.1 * velocities[p]
                p *= 0.9
    return model


@pytest.mark.ranks(3)
@each_engine
def test_the_hooks_of_a_running_plugin(cluster, engine, tmp_path):
    with registered(Normalised, Skipping, Shrinking):
        fields = dict.fromkeys(["normalised", "skipping", "shrinking", "strict"], True)
        job = Job(engine | accumulate(2) | fields)
        first, (model, optimizer) = jobs.compose(cluster, job), jobs.compose(cluster, job)
        assert "every tensor moves as far" in str(optimizer.plan)
        jobs.train(cluster, job, *first, range(4))
        assert (first[1].last_step.applied, first[1].last_step.reason) == (False, "second")
        first[0].load_state_dict(metaopt.full_state_dict(first[0]))
        jobs.train(cluster, job, *first, range(4, 5))
        assert first[1].stats()["loaded"] == 6
        metaopt.save(tmp_path, *first)
        metaopt.load(tmp_path, model, optimizer)
        jobs.train(cluster, job, model, optimizer, range(5, 8))
    assert (optimizer.stats()["calls"], optimizer.updates, optimizer.windows) == (4, 3, 4)
    assert optimizer.last_step.loss_scale == 8
    assert {norms["trust_ratio"] for norms in optimizer.layer_norms().values()} == {7}
    plain.assert_same_weights(model, normalised_and_shrunk(cluster, 4))


@pytest.mark.ranks(2)
def test_the_hooks_that_planning_asks(cluster):
    with registered(Normalised, Shrinking):
        with pytest.raises(StrategyError, match="below 1"):
            DistributedStrategy(normalised_configs={"momentum": 1.0})
        strategy = DistributedStrategy(**toggle("normalised", momentum=0.7))
        assert strategy.to_deepspeed()["steps_per_print"] == 7
        Normalised.disable(strategy)
        assert (strategy.normalised, strategy.normalised_configs["momentum"]) == (False, 0.5)
        with pytest.raises(StrategyError, match="shrinking"):
            DistributedStrategy(shrinking=True).to_deepspeed()

        with pytest.warns(StrategyWarning, match="use SGD"):
            jobs.compose(cluster, Job({"normalised": True}, optimizer=jobs.adamw))
        with pytest.warns(StrategyWarning, match="it keeps no average"):
            _, optimizer = jobs.compose(cluster, Job({"normalised": True, "ema": True}))
        assert list(optimizer.plan.disabled) == ["ema"]
        _, optimizer = jobs.compose(cluster, Job({"auto": True}))
        assert optimizer.plan.suggested["shrinking"] == "smaller weights would do"
