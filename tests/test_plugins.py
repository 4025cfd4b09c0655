"""Meta-optimizers written outside the package, with its public names alone."""

import sys
from dataclasses import dataclass

import pytest
import torch

import metaopt
from tests.support import jobs
from tests.support.commands import output_of
from tests.support.jobs import CLIP, ENGINES, LARS, Job, accumulate, each_engine, regression, toggle
from tests.support.oracle import Oracle
from tests.support.plugins import plugin, registered


class HalveGradients(metaopt.MetaOptimizer):
    name = "halve"
    tier = "gradient"
    white_list = {"gradient", "rule"}
    black_list = {"lamb"}
    needs = "elementwise"

    @dataclass
    class Config:
        factor: float = 0.5

    @classmethod
    def can_apply(cls, context):
        return True

    def step(self):
        for shard in self.shards():
            shard.gradient.mul_(self.config.factor)
        self.inner.step()


def run_beside(cluster, job, twin):
    """Require that `job`, with its plugin, does what the oracle does for `twin`."""
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    optimizer.flush()
    expected = Oracle(twin, cluster.world_size).run().replica_of(cluster.rank)
    jobs.assert_close(jobs.weights(optimizer), jobs.weights(expected.optimizer))
    assert optimizer.updates == expected.updates
    return optimizer


@pytest.mark.ranks(4)
@jobs.each_stage
def test_a_plugin_composes_with_all_five(cluster, engine):
    def quarter(*arguments):
        value, weight = regression(*arguments)
        return value / 4, weight

    five = engine | LARS | toggle("amp") | accumulate(2)
    five |= toggle("bmuf", replica_size=2, global_sync_iter=3)
    with registered(HalveGradients):
        job = Job(five | toggle("halve", factor=0.25), jobs.casting_mlp, steps=24)
        optimizer = run_beside(cluster, job, Job(five, jobs.casting_mlp, loss=quarter, steps=24))
    assert optimizer.plan.applied == [
        *("gradient_accumulation", "bmuf", "sharding", "amp", "skip_nonfinite", "halve", "lars")
    ]


def test_a_plugins_options_are_checked_and_its_absence_costs_other_files_nothing(tmp_path):
    with registered(HalveGradients):
        with pytest.raises(metaopt.StrategyError, match="finite number"):
            metaopt.DistributedStrategy(halve_configs={"factor": "half"})
        metaopt.DistributedStrategy(lars=True).save(tmp_path / "s.yaml")
    assert metaopt.DistributedStrategy.load(tmp_path / "s.yaml").lars


@pytest.mark.ranks(1, 2, 3)
@each_engine
def test_a_rule_on_whole_tensor_norms(cluster, engine):
    def step(self):
        shards = self.shards()
        squares = self.sum_per_tensor([shard.gradient.square().sum() for shard in shards])
        for shard, square in zip(shards, squares, strict=True):
            shard.weight.sub_(shard.group["lr"] * shard.gradient / square.sqrt())

    class Normalised(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p -= 0.1 * p.grad / p.grad.norm()

    with registered(plugin("unit", "rule", step=step)):
        twin = Job(optimizer=lambda model: Normalised(model.parameters(), lr=0.1))
        run_beside(cluster, Job(engine | {"unit": True}), twin)


@pytest.mark.ranks(1, 2, 3)
@each_engine
def test_a_window_that_only_overrides_step(cluster, engine):
    def step(self):
        if self.micro_batches == 3:
            self.inner.step()

    with registered(plugin("thirds", "window", step=step)):
        run_beside(cluster, Job(engine | {"thirds": True}), Job(accumulate(3)))


@pytest.mark.ranks(2, 3)
@each_engine
def test_the_clip_sees_what_an_outer_plugin_did(cluster, engine):
    def step(self):
        for shard in self.shards():
            shard.gradient = shard.gradient * 8
        self.inner.step()

    def loss(*arguments):
        value, weight = regression(*arguments)
        return value * 8, weight

    with registered(plugin("boost", order=5, step=step)):
        run_beside(cluster, Job(engine | CLIP | {"boost": True}), Job(CLIP, loss=loss))


@pytest.mark.ranks(2, 3)
def test_an_outer_plugin_publishes_its_weights(cluster):
    def step(self):
        self.inner.step()
        for shard in self.shards():
            shard.weight.clamp_(-0.1, 0.1)
        self.publish()

    with registered(plugin("bound", "average", step=step)):
        model, optimizer = jobs.compose(cluster, Job(ENGINES["stage1"] | {"bound": True}))
    optimizer.minimize(*regression(model, 0, cluster.rank))
    assert max(p.abs().max() for p in model.parameters()) == 0.1


@pytest.mark.ranks(2)
def test_a_plugin_skips_updates_and_keeps_state(cluster):
    class EveryOther(metaopt.MetaOptimizer):
        name, tier, rest = "every_other", "gradient", False

        def step(self):
            self.rest = not self.rest
            if self.rest:
                self.outcome.reason = "resting"
            else:
                self.inner.step()

        def state_dict(self):
            return {"rest": self.rest}

        def load_state_dict(self, state):
            self.rest = state["rest"]

    with registered(EveryOther):
        (model, first), (other, second) = (
            jobs.compose(cluster, Job({"every_other": True})) for _ in "12"
        )
    outcome = first.minimize(*regression(model, 0, 0))
    assert (outcome.applied, outcome.reason, first.updates) == (False, "resting", 0)
    second.load_state_dict(first.state_dict())
    assert second.minimize(*regression(other, 0, 0)).applied


def test_an_installed_package_adds_members_and_a_broken_one_only_warns(tmp_path, monkeypatch):
    (tmp_path / "their_plugins.py").write_text(
        "import metaopt\n"
        "metaopt.DistributedStrategy().to_dict()\n"
        "class Theirs(metaopt.MetaOptimizer):\n"
        "    name, tier = 'theirs', 'gradient'\n"
    )
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[metaopt.meta_optimizers]\ngood = their_plugins:Theirs\nbad = no_such_module:Member\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with registered():
        metaopt.plugin.registry._undiscovered.cache_clear()
        with pytest.warns(metaopt.StrategyWarning, match="plugin bad .* does not load"):
            assert metaopt.DistributedStrategy(theirs=True).theirs


@pytest.mark.parametrize("name", ["ema", "gradient_merge"])
def test_a_plugin_cannot_take_the_name_of_a_built_in_member(name):
    with pytest.raises(metaopt.StrategyError, match=f"'{name}' belongs to metaopt.meta"):
        metaopt.register(plugin(name))


def test_a_plugin_that_takes_such_a_name_first_is_an_error_as_the_built_in_members_load():
    code = """
import metaopt
@metaopt.register
class Mine(metaopt.MetaOptimizer):
    name, tier = "ema", "average"
try:
    metaopt.DistributedStrategy()
except metaopt.StrategyError as error:
    print(error)
"""
    assert "'ema' belongs to __main__.Mine. Give" in output_of(sys.executable, "-c", code)
