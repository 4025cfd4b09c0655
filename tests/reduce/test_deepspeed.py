"""Real DeepSpeed against our own engine, in float32."""

import dataclasses
import math
import sys

import pytest
import torch
from torch import nn

import metaopt
from metaopt import DistributedStrategy
from metaopt.reduce.deepspeed import import_deepspeed
from tests.reduce.test_autograd import Recomputed
from tests.reduce.test_awkward_parameters import Tied
from tests.reduce.test_uneven_ranks import Routed, routed
from tests.support import jobs
from tests.support.jobs import CLIP, LARS, Job, accumulate, regression, toggle
from tests.support.spread import on_sizes, spread
from tests.test_mixes import FLAVOURS, MIXES, job_for, label

DEEPSPEED = {"engine": "deepspeed"}
each_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def zero(stage):
    return toggle("sharding", stage=stage, **jobs.TINY_BUCKETS) if stage else {}


def in_float32(job, **fields):
    return dataclasses.replace(
        job, strategy=job.strategy | fields, model=lambda: job.model().float()
    )


def run(cluster, job, loop=jobs.micro_batch):
    model, optimizer = jobs.compose(cluster, job)
    scheduler = job.scheduler and optimizer.wrap_scheduler(job.scheduler(optimizer))
    jobs.train(cluster, job, model, optimizer, range(job.steps), loop, scheduler)
    optimizer.flush()
    return metaopt.full_state_dict(model), optimizer


def compare(cluster, job, tolerance=2e-6):
    theirs, optimizer = run(cluster, in_float32(job, **DEEPSPEED))
    ours, native = run(cluster, in_float32(job))
    jobs.assert_close(theirs, ours, tolerance)
    assert optimizer.plan.applied == native.plan.applied
    assert (optimizer.updates, optimizer.last_step.loss_scale) == (
        native.updates,
        native.last_step.loss_scale,
    )
    return optimizer


class Exact(nn.Module):
    """Its gradient does not depend on its weights.

    In half precision, a difference in a weight's last float32 bit can tip its rounding, and two
    right runs then drift apart. Here they can't, so amp is held to float32 rounding too.
    """

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 3) for _ in range(3))

    def forward(self, x):
        return sum(layer(x * index).float() for index, layer in enumerate(self.layers, 1))


def linear_loss(model, step, rank):
    x, y = (t.float() for t in jobs.batch(step, rank))
    return (model(x) * y).mean(), len(y)


@on_sizes(
    ["mix", "stage"],
    [
        (2 + (turn + stage) % 2, f"{label(mix)}-{stage}", mix, stage)
        for turn, mix in enumerate(mix for mix in MIXES if "bmuf" not in mix)
        for stage in ([1, 2, 3] if "sharding" in mix else [0])
    ],
)
def test_every_accepted_mix_agrees_with_our_engine(cluster, mix, stage):
    job = job_for(mix, FLAVOURS["clipped" if cluster.world_size == 2 else "plain"], 1)
    job.strategy |= zero(stage)
    if "amp" in mix:
        job.model, job.loss = Exact, linear_loss
    optimizer = compare(cluster, job)
    assert type(optimizer._job.reducer._deepspeed).__name__ == "DeepSpeedEngine"
    assert optimizer._job.reducer._deepspeed.zero_optimization_stage() == stage


@pytest.mark.ranks(1)
def test_one_process(cluster):
    compare(cluster, Job(LARS | CLIP | accumulate(2)))


@spread(stage=[0, 1, 2, 3])
def test_unused_parameters_empty_windows_and_nan_for_no_weight(cluster, stage):
    def loss(model, step, rank):
        value, weight = regression(model, step, rank, [0, 1] if step in (0, 7) else [0])
        idle = step in (2, 3) or (step, rank) == (4, 1)
        return (value * math.nan, 0) if idle else (value, weight)

    assert (
        compare(cluster, Job(zero(stage) | accumulate(2), Routed, loss=loss, steps=10)).updates == 4
    )


@pytest.mark.ranks(2)
@each_stage
@pytest.mark.parametrize("model", [Tied, lambda: Recomputed(False)], ids=["tied", "recomputed"])
def test_parameters_that_are_used_twice(cluster, stage, model):
    def loss(net, step, rank):
        return regression(net, step, rank, *([] if model is Tied else [2]))

    compare(cluster, Job(zero(stage) | CLIP | accumulate(2), model, jobs.adamw, loss))


@pytest.mark.ranks(2)
@each_stage
def test_loaded_weights_and_state_go_on(cluster, stage):
    job = in_float32(Job(zero(stage), optimizer=jobs.adamw), **DEEPSPEED)
    saved, first = run(cluster, dataclasses.replace(job, steps=3))
    model, optimizer = jobs.compose(cluster, job)
    model.load_state_dict(saved)
    optimizer.load_state_dict(first.state_dict())
    jobs.train(cluster, job, model, optimizer, range(3, job.steps))
    jobs.assert_close(metaopt.full_state_dict(model), run(cluster, job)[0], 0)


@spread(stage=[0, 1, 2, 3], other={"order": [1, 0], "skips": [0]})
def test_ranks_that_part_ways_are_right_or_all_get_an_error(cluster, stage, other):
    job = routed(zero(stage), lambda step, rank: other if rank else [0, 1])
    if stage < 2:
        compare(cluster, job)
    else:
        with pytest.raises(metaopt.ClusterError, match=r"blocks\.\d.* No update was made"):
            run(cluster, in_float32(job, **DEEPSPEED))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (Job(jobs.BMUF), "bmuf is left out: DeepSpeed averages"),
        (Job(zero(1), optimizer=lambda m: torch.optim.Adafactor(m.parameters())), "DeepSpeed cuts"),
    ],
)
def test_what_the_plan_refuses(cluster, job, reason):
    with pytest.warns(metaopt.StrategyWarning, match=reason):
        jobs.compose(cluster, in_float32(job, **DEEPSPEED))


@pytest.mark.ranks(2)
def test_the_exceptions_are_errors_that_name_them(cluster):
    with pytest.raises(metaopt.StrategyError, match=r"0\.weight is torch\.float64"):
        jobs.compose(cluster, Job(DEEPSPEED))

    def half_frozen():
        model = jobs.mlp().float()
        model[2].requires_grad_(False)
        return model

    model, optimizer = jobs.compose(cluster, Job(DEEPSPEED | zero(2) | accumulate(2), half_frozen))
    optimizer.minimize(*regression(model, 0, 0))
    with pytest.raises(metaopt.CheckpointError, match="open window"):
        optimizer.state_dict()
    with pytest.raises(metaopt.MetaoptError, match=r"own optimizer\.backward"):
        regression(model, 0, 0)[0].backward()
    model.requires_grad_()
    for _ in range(2):
        with pytest.raises(metaopt.MetaoptError, match="became trainable after compose"):
            optimizer.step()


@pytest.mark.ranks(2)
def test_without_deepspeed_the_error_gives_the_install_command(cluster):
    with pytest.MonkeyPatch.context() as patch:
        if cluster.rank == 1:
            patch.setitem(sys.modules, "deepspeed", None)
        with pytest.raises(metaopt.StrategyError, match="pip install deepspeed"):
            jobs.compose(cluster, in_float32(Job(), **DEEPSPEED))


@pytest.mark.ranks(2)
@each_stage
def test_deepspeed_by_itself_does_the_same_with_to_deepspeed(cluster, stage):
    job = in_float32(
        Job(zero(stage) | CLIP | accumulate(2), loss=lambda *a: (regression(*a)[0], 1))
    )
    config = DistributedStrategy(**job.strategy).to_deepspeed()
    torch.manual_seed(0)
    model = job.model()
    engine, *_ = import_deepspeed(cluster.device).initialize(
        model=model,
        optimizer=jobs.sgd(model),
        config=config | {"train_micro_batch_size_per_gpu": 1},
    )
    for step in range(job.steps):
        engine.backward(job.loss(engine, step, cluster.rank)[0])
        engine.step()
    jobs.assert_close(metaopt.full_state_dict(model), run(cluster, job)[0], 2e-6)


def test_to_deepspeed_always_says_whether_to_clip():
    config = DistributedStrategy(amp=True).to_deepspeed()
    assert config["gradient_clipping"] == 0
    assert config["torch_autocast"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "fields",
    [LARS, jobs.BMUF, accumulate(2, avg=False), toggle("gradient_clip", max_value=1)],
    ids=str,
)
def test_to_deepspeed_drops_nothing_in_silence(fields):
    with pytest.raises(metaopt.StrategyError, match=f"can't hold {next(iter(fields))}"):
        DistributedStrategy(**fields).to_deepspeed()
