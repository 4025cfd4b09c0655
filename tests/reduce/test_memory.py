"""The bytes that a rank holds between updates, and those that half precision saves."""

import pytest
import torch
from torch import nn

import metaopt
from tests.support import jobs
from tests.support.jobs import Job, accumulate, toggle
from tests.support.measure import bytes_written, needs_proc, over_sockets, tensor_bytes

BUCKET_BYTES = 2**16
MASTER = toggle("amp", mode="master")


def start(cluster, stage, fields):
    job = Job(
        toggle("sharding", stage=stage, bucket_mb=BUCKET_BYTES / 2**20) | fields,
        lambda: nn.Sequential(*(nn.Linear(120, 120) for _ in range(16))),
        jobs.adamw,
    )
    with over_sockets():
        return jobs.compose(cluster, job)


def train(model, optimizer):
    for _ in range(2):
        optimizer.minimize(model(torch.ones(120)).sum())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("stage", "fields", "whole", "shared"),
    [
        (1, {}, 8, 8),
        (2, {}, 4, 8),
        (3, {}, 0, 12),
        (1, MASTER, 4, 12),
        (1, MASTER | accumulate(2), 6, 12),
        (1, toggle("amp", mode="memory_efficient"), 4, 8),
        (1, {"ema": True}, 8, 12),
    ],
)
def test_a_rank_holds_what_the_formula_says(cluster, stage, fields, whole, shared):
    before = tensor_bytes()
    run = start(cluster, stage, fields)
    train(*run)
    formula = 16 * 120 * 121 * (whole + shared / cluster.world_size)
    assert 0.9 * formula <= tensor_bytes() - before <= 1.1 * formula + 2 * BUCKET_BYTES


@needs_proc
@pytest.mark.ranks(2, 3)
def test_master_mode_sends_half_the_bytes(cluster):
    sent = []
    for fields in ({}, MASTER):
        run = start(cluster, 1, fields)
        before = bytes_written()
        train(*run)
        sent.append(cluster.mean(bytes_written() - before))
    assert sent[1] / sent[0] == pytest.approx(0.5, abs=0.01)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("layers", "bucket_mb", "mib"), [(8, 16, 2), (32, 16, 4), (32, 3, 3)])
def test_a_bucket_holds_at_most_an_eighth_of_a_small_model(cluster, layers, bucket_mb, mib):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(layers)))  # 1 MiB each
    strategy = metaopt.DistributedStrategy(sharding=True, sharding_configs={"bucket_mb": bucket_mb})
    _, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
    assert max(map(len, optimizer._job.reducer.layout())) == mib
