"""`clip_grad_norm_` in the loop gives what the oracle gets from `gradient_clip`."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import metaopt
from metaopt.model.batch import Batch
from metaopt.runtime.optimizer import driver_of
from tests.axes import jobs as axes
from tests.comm.test_deadlock import outputs
from tests.less_work import jobs as less_work
from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, Job, accumulate, toggle

each_backward = pytest.mark.parametrize("plain", [True, False], ids=["plain", "optimizer.backward"])


def clips_as_the_oracle(cluster, job, plain, tolerance=1e-9):
    job, weighted = copy.copy(job), job.loss
    if plain:
        job.loss = lambda *place: (weighted(*place)[0], 1)
    model, optimizer = jobs.compose(cluster, job)
    k_steps = job.strategy.get("gradient_accumulation_configs", {}).get("k_steps", 1)
    for step in range(job.steps):
        loss, weight = job.loss(model, step, optimizer.topology.data_rank)
        loss.backward() if plain else optimizer.backward(loss, weight)
        if (step + 1) % k_steps == 0:
            clip_grad_norm_(model.parameters(), CLIP["gradient_clip_configs"]["max_norm"])
        optimizer.step()
    job.strategy = job.strategy | CLIP
    expected = jobs.oracle_ending(cluster, job)["weights"]
    jobs.assert_close(jobs.on_cpu(jobs.weights(optimizer)), expected, tolerance)


def llama(*names, **fields):
    return axes.job(axes.axes(axes.llama, *names) | fields, axes.llama, optimizer=axes.gentle_sgd)


def mixtral(**fields):
    fields |= axes.expert(axes.mixtral)
    return axes.job(fields, axes.mixtral, optimizer=axes.gentle_sgd)


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, fused=True)


STAGE_3, MASTERS = axes.STAGES["stage3"], toggle("amp", dtype="bfloat16", mode="master")
MIXES = {
    "tensor": (2, llama("tensor"), 2e-6),
    "context": (2, llama("context"), 2e-6),
    "context and stage 3": (4, llama("context", **STAGE_3), 2e-6),
    "experts": (2, mixtral(), 2e-6),
    "experts and stage 2": (4, mixtral(**axes.STAGES["stage2"]), 2e-6),
    "recompute in slices": (3, llama(**STAGE_3, **toggle("recompute", slices=2)), 2e-6),
    "less work": (2, less_work.job(less_work.LESS_WORK | STAGE_3), 2e-6),
    "auto": (2, less_work.job({"auto": True, "amp": False}), 2e-6),
    "lars": (3, Job(ENGINES["stage1"] | jobs.LARS | accumulate(2)), 1e-9),
    "bmuf": (2, Job(jobs.BMUF), 1e-9),
    "powersgd": (2, Job(toggle("powersgd", start_step=1)), 1e-9),
    "fp16_allreduce": (2, Job({"fp16_allreduce": True}), 1e-9),
    "masters": (2, Job(ENGINES["stage2"] | MASTERS, lambda: jobs.mlp().float(), steps=1), 1e-6),
    "fused": (3, Job(ENGINES["stage1"], lambda: jobs.mlp().float(), fused_adamw), 1e-6),
    "whole tensors": (
        3,
        Job(STAGE_3, optimizer=lambda m: torch.optim.Adafactor(m.parameters())),
        1e-9,
    ),
}


@pytest.mark.parametrize(
    ("name", "plain"),
    # The context axis takes `train_batch` in the place of `optimizer.backward`.
    [(name, plain) for name in MIXES for plain in (True, False) if plain or "context" not in name],
)
def test_under_other_toggles(on_ranks, name, plain):
    size, job, tolerance = MIXES[name]
    on_ranks(size, clips_as_the_oracle, job=job, plain=plain, tolerance=tolerance)


@pytest.mark.ranks(2)
@jobs.each_engine
def test_the_norm_is_unscaled_under_float16(cluster, engine):
    job = Job(engine | jobs.FLOAT16 | accumulate(2), jobs.casting_mlp)
    clips_as_the_oracle(cluster, job, plain=False)


@pytest.mark.ranks(2)
def test_inside_a_compiled_step(cluster):
    def step(model, optimizer, number):
        jobs.regression(model, number, cluster.rank)[0].backward()
        clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()

    jobs.reset_compiler()
    runs = [jobs.compose(cluster, Job(ENGINES["stage1"])) for _ in range(2)]
    for run, call in zip(runs, (step, torch.compile(step, backend="eager")), strict=True):
        for number in range(3):
            call(*run, number)
    jobs.assert_close(*(jobs.weights(optimizer) for _, optimizer in runs))


@pytest.mark.slow
@each_backward
def test_under_deepspeed_it_is_an_error_that_loses_nothing(on_ranks, plain):
    def loop(model, optimizer, loss, _):
        loss.backward() if plain else optimizer.backward(loss)
        with pytest.raises(metaopt.MetaoptError, match=r"DeepSpeed.*gradient_clip"):
            clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()

    fields = {"engine": "deepspeed", "sharding": True}
    job = Job(fields, lambda: jobs.mlp().float(), loss=lambda *at: (jobs.regression(*at)[0], 1))
    on_ranks(2, jobs.check, job=job, loop=loop, tolerance=1e-6)


@pytest.mark.parametrize("stage", [0, pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_rank_that_skips_backward_for_another_collective_is_no_hang(tmp_path, stage):
    text = f"""
model = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(4)))
configs = dict(stage={stage or 1}, bucket_mb=1e-4)
strategy = metaopt.DistributedStrategy(sharding={stage > 0}, sharding_configs=configs)
model, optimizer = metaopt.compose(model, torch.optim.SGD(model.parameters()), strategy)
loss = model(torch.ones(9)).sum()
try:
    loss.backward() if cluster.is_main else cluster.mean(1.0)
except metaopt.ClusterError as error:
    print(error)
"""
    for output in outputs(tmp_path, 2, text):
        assert "Rank 0 needs" in output
        assert "Rank 1 waits in Cluster.mean" in output


@pytest.mark.ranks(2)
def test_under_a_pipeline_it_is_an_error(cluster):
    model, optimizer = jobs.compose(cluster, axes.job(axes.pipeline()))
    driver_of(optimizer).run_batch(Batch.of(model, *axes.batch(model, 0, 0)))  # As a trainer does.
    with pytest.raises(metaopt.MetaoptError, match="under a pipeline"):
        clip_grad_norm_(model.parameters(), 0.2)
    optimizer.step()
    assert optimizer.last_step.applied
