"""The branches that a GPU takes, on CPU ranks over gloo, against the oracle."""

import pytest
import torch
from torch import nn

from metaopt.comm.group import Group
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, FLOAT16, LARS, Job, accumulate, toggle
from tests.support.measure import on_accelerator_path

MASTER = toggle("amp", mode="master")
LAMB = toggle("lamb")


def offloaded(stage):
    return toggle("sharding", stage=stage, offload=True, **jobs.TINY_BUCKETS)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def complex_model():
    return nn.Linear(5, 3, dtype=torch.complex128)


def complex_loss(model, step, rank):
    x, y = (each.to(model.weight.device) for each in jobs.batch(step, rank))
    return (model(x * (1 + 2j)) - y).abs().square().mean(), len(y)


def one_rank_skips_a_layer(model, step, rank):
    x, y = (each.to(model[0].weight.device) for each in jobs.batch(step, rank))
    hidden = model[0](x) if rank == step % 2 else model[:3](x)
    return (model[3:](hidden) - y).square().mean(), len(y)


# Like NCCL, gloo's own collectives round at every hop, so half precision is exact on 2 ranks only.
CASES = {
    "data parallel": (3, Job(ENGINES["data_parallel"] | accumulate(2) | CLIP)),
    "stage 1": (3, Job(ENGINES["stage1"] | LARS | CLIP)),
    "stage 2": (3, Job(ENGINES["stage2"] | LAMB | accumulate(3), optimizer=jobs.adamw)),
    "stage 3": (3, Job(ENGINES["stage3"] | CLIP | accumulate(2), optimizer=jobs.adamw)),
    "one bucket": (2, Job(toggle("sharding") | toggle("ema", decay=0.7))),
    "unused": (3, Job(ENGINES["stage2"], loss=one_rank_skips_a_layer)),
    "whole tensors": (3, Job(ENGINES["stage1"], optimizer=adafactor)),
    "whole tensors, stage 2": (2, Job(ENGINES["stage2"] | accumulate(2), optimizer=adafactor)),
    "complex": (3, Job(ENGINES["stage2"], complex_model, loss=complex_loss)),
    "float16": (2, Job(ENGINES["stage1"] | FLOAT16, jobs.casting_mlp)),
    "casts": (3, Job(ENGINES["stage3"], jobs.casting_mlp)),
    "masters": (2, Job(ENGINES["data_parallel"] | MASTER | LARS)),
    "masters, stage 1": (2, Job(ENGINES["stage1"] | MASTER | accumulate(2))),
    "masters, stage 2": (2, Job(ENGINES["stage2"] | MASTER | accumulate(2) | CLIP)),
    "masters, stage 3": (2, Job(ENGINES["stage3"] | MASTER)),
    "no masters": (2, Job(ENGINES["stage1"] | toggle("amp", mode="memory_efficient"))),
    "offload": (3, Job(offloaded(1) | CLIP, optimizer=jobs.adamw)),
    "offload, LARS": (2, Job(offloaded(3) | LARS)),
    "offload, masters": (2, Job(offloaded(2) | MASTER | LAMB, optimizer=jobs.adamw)),
    "offload, masters, ema": (2, Job(offloaded(1) | MASTER | toggle("ema", decay=0.7))),
    "replicas": (3, Job(ENGINES["data_parallel"] | jobs.BMUF)),
}


def equals_the_oracle(cluster, job):
    with on_accelerator_path():
        _, optimizer = jobs.check(cluster, job)
    assert type(optimizer._job.reducer.group) is Group
    assert optimizer._job.shards.offload == optimizer.plan.strategy.sharding_configs["offload"]


@pytest.mark.parametrize("name", CASES)
def test_a_job_equals_the_oracle(on_ranks, name):
    size, job = CASES[name]
    on_ranks(size, equals_the_oracle, job=job)


def offloads_capturable(cluster, place=lambda job: job):
    def capturable(model):
        like = next(model.parameters())
        rates.append(torch.tensor(0.01, dtype=like.dtype, device=like.device))
        settings = {"weight_decay": 0.1, "capturable": True, "foreach": True}
        return torch.optim.AdamW(model.parameters(), rates[-1], **settings)

    rates, expected = [], place(Job(offloaded(1), optimizer=jobs.adamw))
    job = place(Job(offloaded(1), optimizer=capturable))
    with on_accelerator_path():
        model, optimizer = jobs.compose(cluster, job)
        jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, expected), 1e-9)
    (group,) = optimizer.param_groups
    assert (group["capturable"], id(group["lr"])) == (True, id(rates[0]))


def test_offload_takes_a_capturable_optimizer_and_leaves_its_settings(on_ranks):
    on_ranks(3, offloads_capturable)
