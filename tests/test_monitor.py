import math
import re

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity

from tests.support import jobs
from tests.support.commands import ROOT
from tests.support.jobs import ENGINES, LARS, Job, accumulate, each_engine, regression, toggle
from tests.support.measure import bytes_written, needs_proc, over_sockets
from tests.support.oracle import Oracle


@pytest.mark.ranks(1, 3)
@each_engine
def test_layer_norms_are_those_of_whole_tensors(cluster, engine):
    job = Job(engine | LARS | accumulate(2), steps=2)
    _, optimizer = jobs.check(cluster, job)
    before, after = (Oracle(job, cluster.world_size).replicas[0], Oracle(job, cluster.world_size))
    after = after.run().replicas[0]
    norms = optimizer.layer_norms()
    assert list(norms) == list(after.names.values())
    for old, (new, name) in zip(before.parameters(), after.names.items(), strict=True):
        w, g = old.norm().item(), after.gradient_norms[new]
        ratio = (
            0.05 * w / ((w * 0.01) + (old * 0.01 + gradient_of(job, cluster, name)).norm().item())
        )
        expected = {"weight_norm": new.norm().item(), "grad_norm": g, "trust_ratio": ratio}
        assert norms[name] == pytest.approx(expected, rel=1e-9)


def gradient_of(job, cluster, name):
    torch.manual_seed(0)
    model = job.model()
    terms = [regression(model, s, r) for s in range(2) for r in range(cluster.world_size)]
    (sum(loss * weight for loss, weight in terms) / sum(weight for _, weight in terms)).backward()
    return model.get_parameter(name).grad


@pytest.mark.ranks(2)
def test_with_no_rule_the_trust_ratio_is_the_plain_one_and_clipping_comes_later(cluster):
    job = Job(ENGINES["stage1"] | jobs.CLIP, steps=1)
    _, optimizer = jobs.check(cluster, job)
    norms = optimizer.layer_norms().values()
    assert math.hypot(*(n["grad_norm"] for n in norms)) == pytest.approx(
        optimizer.last_step.grad_norm
    )
    assert all(n["trust_ratio"] == n["weight_norm"] / n["grad_norm"] for n in norms)


@needs_proc
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("sharding", [False, True])
def test_stats(cluster, sharding):
    fields = {"sharding": sharding} | toggle("gradient_clip", max_norm=1000.0) | jobs.FLOAT16
    with over_sockets():
        model, optimizer = jobs.compose(
            cluster, Job(fields, lambda: nn.ParameterList([torch.ones(10**6)]))
        )
    written = bytes_written()
    for factor in (0.5, 2, math.inf, 0.25, 0.5):
        optimizer.minimize(model[0].sum() * factor, weight=4)
    written, stats = bytes_written() - written, optimizer.stats()
    assert all(type(value) is float for value in stats.values())
    expected = {"updates": 4, "skipped_windows": 1, "clipped_share": 0.25, "loss_scale": 512}
    assert {key: stats[key] for key in expected} == expected
    assert stats["grad_norm"] == pytest.approx(500)
    assert stats["items_per_second"] / stats["updates_per_second"] == pytest.approx(
        5 * cluster.world_size
    )
    assert stats["bytes_sent_per_window"] == pytest.approx(written / 5, rel=0.02)
    assert stats["seconds_waiting"] > 0
    again = optimizer.stats()
    assert (again["updates"], again["updates_per_second"], again["bytes_sent_per_window"]) == (
        4,
        0,
        0,
    )


@pytest.mark.ranks(4)
def test_spans_show_by_name_in_the_profiler(cluster):
    job = Job(jobs.ENGINES["stage3"] | jobs.toggle("bmuf", global_sync_iter=1, replica_size=2))
    model, optimizer = jobs.compose(cluster, job)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], acc_events=True) as profile:
        jobs.train(cluster, job, model, optimizer, range(1))
    names = {event.name for event in profile.events() if event.name.startswith("metaopt::")}
    assert names == set(re.findall(r"metaopt::\w+", (ROOT / "docs/training.md").read_text()))
    assert len(names) == 9
