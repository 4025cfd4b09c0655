"""An export is the mean of the ranks' views, and leaves the run as it was."""

import pytest
import safetensors.torch
import torch
from torch import nn

import metaopt
from metaopt.cli import main
from metaopt.parameters.placement import gathered
from tests.export.test_modules import read
from tests.scripts.plain import from_all_ranks
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, toggle


def normalised():
    model = nn.Sequential(nn.BatchNorm1d(5, affine=False), nn.Linear(5, 4), nn.BatchNorm1d(4))
    model.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
    return model.append(nn.Linear(4, 3)).double()


def own_view(model):
    return {name: gathered(value) for name, value in model.state_dict(keep_vars=True).items()}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "fields",
    [{}, ENGINES["stage3"], jobs.BMUF, toggle("diloco", inner_steps=4, fragments=2, delay=1)],
    ids=["data parallel", "stage 3", "bmuf", "streaming"],
)
def test_statistics_and_replicas_are_exported_as_their_mean(cluster, tmp_path, fields):
    job = Job(fields, normalised)
    (model, optimizer), twin = jobs.compose(cluster, job), jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(5))
    views = from_all_ranks(own_view(model))
    assert not views[0]["2.running_var"].equal(views[1]["2.running_var"])
    expected = {
        name: torch.stack([view[name] for view in views]).double().mean(0).to(value.dtype)
        for name, value in views[0].items()
    }

    metaopt.save_pretrained(model, tmp_path)
    metaopt.save(tmp_path / "checkpoint", model, optimizer)
    file = tmp_path / f"{cluster.rank}.safetensors"
    assert main(["export", str(tmp_path / "checkpoint"), str(file)]) == 0
    for found in (
        read(tmp_path),
        from_all_ranks(metaopt.full_state_dict(model, main_only=True))[0],
        safetensors.torch.load_file(file),
    ):
        jobs.assert_close(found, expected, 1e-15)
        assert found["mask"].equal(model.mask)

    jobs.assert_close(metaopt.full_state_dict(model), views[cluster.rank], 0)
    jobs.train(cluster, job, model, optimizer, range(5, 8))
    jobs.train(cluster, job, *twin, range(8))
    jobs.assert_close(own_view(model), own_view(twin[0]), 0)


@pytest.mark.ranks(2)
def test_a_repeated_batch_leaves_no_trace_in_an_export(cluster):
    model, optimizer = jobs.compose(cluster, Job(model=normalised))
    for step in cluster.iterate(range(2 - cluster.rank)):
        before = model[0].running_mean.clone()
        optimizer.minimize(*jobs.regression(model, step, cluster.rank))
        own = before if cluster.replaying else model[0].running_mean.clone()
        found = from_all_ranks(metaopt.full_state_dict(model, main_only=True))[0]["0.running_mean"]
        jobs.assert_close(found, torch.stack(from_all_ranks(own)).mean(0))


@pytest.mark.ranks(2)
def test_a_buffer_that_is_each_ranks_own_has_no_mean(cluster):
    def build():
        model = jobs.mlp()
        model._ddp_params_and_buffers_to_ignore = ["own"]
        model.register_buffer("own", torch.tensor(float(cluster.rank)))
        model.register_buffer("cache", torch.zeros(1))
        return model

    model, _ = jobs.compose(cluster, Job(model=build))
    model.cache = torch.ones(1 + cluster.rank)
    state = from_all_ranks(metaopt.full_state_dict(model, main_only=True))[0]
    assert (state["own"], len(state["cache"])) == (0, 1)
