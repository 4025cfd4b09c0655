"""The hooks by which a plugin does what the built-in members do."""

import pytest
import torch
from torch import nn

import metaopt
from metaopt import plugin as api
from tests.support import jobs
from tests.support.jobs import CLIP, Job, each_engine
from tests.support.plugins import plugin, registered


@pytest.mark.ranks(2, 3)
@each_engine
@pytest.mark.parametrize("tier", ["average", "replica", "rule"])
def test_a_skipped_update_drops_its_gradient_in_any_tier(cluster, engine, tier):
    def step(self):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 2:
            self.outcome.reason = "mine"
        else:
            self.inner.step()

    job = Job(engine | {"skips": True})
    with registered(plugin("skips", tier, step=step)):
        model, optimizer = jobs.compose(cluster, job)
        jobs.train(cluster, job, model, optimizer, [0, 5, 1, 2])
    assert (optimizer.updates, optimizer.windows) == (3, 4)
    jobs.assert_close(jobs.weights(optimizer), jobs.oracle_ending(cluster, Job(steps=3))["weights"])


@pytest.mark.ranks(2, 3)
@each_engine
def test_one_rank_may_look_at_its_shards_without_deciding_a_collective(cluster, engine):
    def step(self):
        if cluster.rank == 1:
            assert all(shard.gradient.isfinite().all() for shard in self.shards())
        self.inner.step()

    with registered(plugin("logs", step=step, order=-1)):
        jobs.check(cluster, Job(engine | CLIP | {"logs": True}))


class Scaled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(torch.rand(7, dtype=torch.float64))

    def forward(self, x):
        return self.layer(x) * self.scale


def with_scale(model):
    model[0] = Scaled(model[0])
    return model


@pytest.mark.ranks(2, 3)
@each_engine
def test_a_parameter_that_a_plugin_adds_starts_from_rank_0_and_is_trained(cluster, engine):
    transform = classmethod(lambda cls, model, topology, context: with_scale(model))
    job = Job(engine | {"scales": True})
    with registered(plugin("scales", "model", transform_model=transform)):
        model, optimizer = jobs.compose(cluster, job)
        jobs.train(cluster, job, model, optimizer, range(job.steps))
    expected = jobs.oracle_ending(cluster, Job(model=lambda: with_scale(jobs.mlp())))["weights"]
    jobs.assert_close(list(metaopt.full_state_dict(model).values()), expected)
    with pytest.raises(metaopt.MetaoptError, match="Build the model anew"):
        metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy())


class SplitRows(api.ModelTier):
    """Each rank of the context axis runs the model on a part of the batch's rows."""

    name = "split_rows"

    @classmethod
    def claim_axis(cls, context):
        return "context", 2

    @classmethod
    def transform_model(cls, model, topology, context):
        group = topology.collectives("context")

        class OnRows(api.WrappedForward):
            def __call__(self, x):
                sizes = [len(part) for part in x.tensor_split(group.size)]
                own = api.autograd.scatter(x, group, 0, sizes, replicated=True)
                parameters = self.module.named_parameters()
                summed = {name: api.autograd.sum_gradient(p, group) for name, p in parameters}
                with api.substituted(self.module, summed):
                    y = self.__wrapped__(own)
                return api.autograd.all_gather(y, group, 0, sizes, replicated=True)

        for layer in model[::2]:
            OnRows(layer)


@pytest.mark.ranks(4)
@each_engine
def test_a_plugin_claims_an_axis(cluster, engine):
    job = Job(engine | CLIP | jobs.LARS | {"split_rows": True}, steps=4)
    with registered(SplitRows):
        model, optimizer = jobs.compose(cluster, job)
        jobs.train(cluster, job, model, optimizer, range(job.steps))
    assert optimizer.topology.size("context") == optimizer.topology.data_size == 2
    expected = jobs.ending_of(jobs.Oracle(job, 2).run(), 0)
    jobs.assert_ends_as(optimizer, expected, 1e-9)
