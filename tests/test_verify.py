import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import ENGINES, accumulate, toggle
from tests.support.plugins import plugin, registered

pytestmark = pytest.mark.ranks(2, 3)


def build():
    """Attention has a bias whose gradient is rounding noise, and Adam makes full steps of that."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2) for _ in range(2)]
    model = nn.Sequential(nn.Linear(5, 8), *layers, nn.Linear(8, 3), nn.BatchNorm1d(3))
    return model, jobs.adamw(model)


def loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean(), len(batch[1])


def verify(rank, fields, loss=loss, **options):
    batches = ([t.float() for t in jobs.batch(step, rank, 4 + rank + step)] for step in range(9))
    return metaopt.verify(build, metaopt.DistributedStrategy(**fields), batches, loss, **options)


@pytest.mark.parametrize(
    "fields",
    [
        ENGINES["stage1"] | accumulate(2, avg=False) | jobs.CLIP,
        ENGINES["stage3"] | toggle("lamb") | toggle("amp", mode="master"),
        jobs.BMUF,
    ],
    ids=["stage1", "stage3", "bmuf"],
)
def test_a_sound_job_passes_and_the_generator_is_left_alone(cluster, fields):
    before = torch.get_rng_state()
    report = verify(cluster.rank, fields)
    assert report, str(report)
    assert report.unchecked == ["bmuf"] * ("bmuf" in fields)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loss_divided_by_k_steps_in_the_loop_or_in_the_loss(cluster):
    def divided(model, batch):
        value, weight = loss(model, batch)
        return value / 3, weight

    def step(model, optimizer, batch):
        optimizer.minimize(*divided(model, batch))

    for options in ({"step": step}, {"loss": divided}):
        report = verify(cluster.rank, accumulate(3), updates=1, **options)
        assert not report
        assert "divided by k_steps (3)" in str(report)


def test_ranks_that_read_the_same_data(cluster):
    report = verify(min(cluster.rank, cluster.world_size - 2), {}, updates=1)
    assert not report
    assert f"and {cluster.world_size - 1} read the same data" in str(report)


def test_a_loop_that_forgets_the_weights(cluster):
    def step(model, optimizer, batch):
        optimizer.minimize(loss(model, batch)[0])

    assert "0.weight" in verify(cluster.rank, {}, step=step).differing


def test_a_plugin_that_is_wrong_on_slices_is_traced_to_its_parameter(cluster):
    def step(self):
        for shard in self.shards():
            if shard.name == "0.weight":
                shard.gradient = shard.gradient.flatten().flip(0).view_as(shard.gradient)
        self.inner.step()

    with registered(plugin("reverse", step=step)):
        fields = toggle("sharding", bucket_mb=1e-6) | {"reverse": True}
        assert list(verify(cluster.rank, fields, updates=1).differing) == ["0.weight"]


def test_too_few_batches_on_one_rank_is_an_error_on_all(cluster):
    batches = [[t.float() for t in jobs.batch(0, 0)]] * (2 if cluster.rank == 1 else 3)
    with pytest.raises(metaopt.MetaoptError, match="3 batches on each rank, but there are 2"):
        metaopt.verify(build, metaopt.DistributedStrategy(), batches, loss)
