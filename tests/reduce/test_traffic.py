"""When collectives happen, as torch's own profiler sees them."""

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function

from tests.support import jobs
from tests.support.jobs import ENGINES, Job, accumulate, each_engine, regression

pytestmark = pytest.mark.ranks(2, 3)


def collectives(profiler):
    return [event for event in profiler.events() if event.name.startswith("c10d::")]


@pytest.mark.parametrize("name", ["data_parallel", "stage1"])
def test_nothing_is_sent_inside_a_window(cluster, name):
    job = Job(ENGINES[name] | accumulate(4))
    model, optimizer = jobs.compose(cluster, job)
    with profile(acc_events=True) as inside:
        jobs.train(cluster, job, model, optimizer, range(3))
    with profile(acc_events=True) as closing:
        jobs.train(cluster, job, model, optimizer, [3])
    assert not collectives(inside)
    assert collectives(closing)


@each_engine
def test_buckets_leave_while_backward_runs(cluster, engine):
    def mark(gradient):
        with record_function("backward reaches the first layer"):
            pass

    model, optimizer = jobs.compose(
        cluster, Job(engine, lambda: jobs.mlp().insert(2, nn.Linear(7, 7).double()))
    )
    model[1].register_full_backward_pre_hook(lambda module, gradients: mark(gradients))
    with profile(acc_events=True) as profiler:
        optimizer.minimize(*regression(model, 0, cluster.rank))
    sends = [e for e in collectives(profiler) if "alltoall" in e.name] or collectives(profiler)
    (reached,) = (e for e in profiler.events() if e.name.startswith("backward reaches"))
    assert min(e.time_range.start for e in sends) < reached.time_range.start


@pytest.mark.parametrize("sharding", [False, True])
def test_the_number_of_collectives_does_not_follow_the_number_of_tensors(cluster, sharding):
    def count(tensors):
        job = Job(
            {"sharding": sharding} | jobs.LARS | jobs.CLIP,
            lambda: nn.ParameterList(torch.randn(600 // tensors) for _ in range(tensors)),
        )
        model, optimizer = jobs.compose(cluster, job)
        with profile(acc_events=True) as profiler:
            optimizer.minimize(sum(p.square().sum() for p in model))
        return len(collectives(profiler))

    assert count(200) == count(2)


@pytest.mark.parametrize("skip_last", [False, True])
def test_stage_2_never_holds_all_gradients(cluster, skip_last):
    def model():
        return nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(20))).double()

    net, optimizer = jobs.compose(cluster, Job(ENGINES["stage2"], model))
    engine, held = optimizer._job.reducer, []
    for layer in net:
        layer.weight.register_hook(
            lambda _: held.append(
                len(engine._transfers) + sum(b.pending is not None for b in engine._buckets)
            )
        )
    optimizer.minimize(net[: 19 if skip_last else 20](torch.ones(7).double()).sum())
    assert len(engine._buckets) == 20
    assert 0 < max(held) <= 3
