"""`compose` gives up as little as it can, and leaves little behind."""

import gc
import weakref

import psutil
import pytest
from torch import nn

import metaopt
from metaopt import CheckpointError, MetaoptError, StrategyError, StrategyWarning
from tests.support import jobs
from tests.support.jobs import ENGINES, Job, toggle


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_composing_again_and_again_holds_little_with_the_collector_off(cluster):
    job, process, models = Job(ENGINES["stage3"]), psutil.Process(), []

    def trials(count):
        for _ in range(count):
            model, optimizer = jobs.compose(cluster, job)
            jobs.train(cluster, job, model, optimizer, range(1))
            models.append(weakref.ref(model))
        return process.num_fds(), process.num_threads()

    gc.disable()
    try:
        (descriptors, threads), later = trials(3), trials(9)
        held = sum(model() is not None for model in models)
    finally:
        gc.enable()
    assert held <= 3
    assert later[0] - descriptors < 9, "That is one or more for each call."
    assert later[1] - threads < 9, "That is one or more for each call."


@pytest.mark.ranks(2)
@pytest.mark.parametrize("replicas", [toggle("localsgd", k_steps=2), jobs.BMUF], ids=min)
@pytest.mark.parametrize("compressor", ["powersgd", "dgc", "fp16_allreduce"])
def test_toggles_that_only_save_never_displace_the_replica_tier(cluster, replicas, compressor):
    job = Job(replicas | {compressor: True} | ENGINES["stage1"])
    with pytest.warns(StrategyWarning):
        model, optimizer = jobs.compose(cluster, job)
    assert min(replicas) in optimizer.plan.applied
    assert set(optimizer.plan.disabled) == {"sharding", compressor}
    jobs.train(cluster, job, model, optimizer, range(job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, Job(replicas)), 1e-9)


def matrices():
    return jobs.mlp(lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False))


POWERSGD = toggle("powersgd", start_step=1)
DGC = toggle("dgc", sparsity=[0.5], min_numel=1)
too_high = pytest.mark.parametrize(
    ("fields", "asked", "highest"),
    [(POWERSGD, 3, 1), (DGC, 2, 1)],
    ids=["powersgd", "dgc"],
)


@pytest.mark.ranks(3)
@too_high
def test_sharding_takes_the_highest_stage_that_can_run(cluster, fields, asked, highest):
    job = Job(fields | ENGINES[f"stage{asked}"], matrices)
    with pytest.warns(StrategyWarning, match=f"[Ss]tage {highest}"):
        model, composed = jobs.compose(cluster, job)
    assert "sharding" in composed.plan.applied
    assert not composed.plan.disabled.keys() & fields
    assert composed.plan.strategy.sharding_configs["stage"] == highest
    jobs.train(cluster, job, model, composed, range(job.steps))
    unsharded = Job(fields, matrices)
    jobs.assert_ends_as(composed, jobs.oracle_ending(cluster, unsharded), 1e-9)


@pytest.mark.ranks(2)
@too_high
def test_under_strict_a_lower_stage_is_an_error(cluster, fields, asked, highest):
    job = Job(fields | ENGINES[f"stage{asked}"] | {"strict": True}, matrices)
    with pytest.raises(StrategyError, match=f"[Ss]tage {highest}"):
        jobs.compose(cluster, job)


@pytest.mark.ranks(2)
def test_arguments_in_the_wrong_order_are_named_on_all_ranks(cluster, tmp_path):
    model, optimizer = jobs.compose(cluster, Job())
    metaopt.save(tmp_path, model, optimizer)
    for call in (metaopt.full_state_dict, metaopt.quantize):
        with pytest.raises(MetaoptError, match=f"{call.__name__} needs .* got a ComposedOptimizer"):
            call(optimizer)
    for call in (metaopt.save, metaopt.load):
        with pytest.raises(CheckpointError, match="a path or a URL, but got a Sequential"):
            call(model, optimizer, tmp_path)
        with pytest.raises(CheckpointError, match="needs a model and an optimizer"):
            call(tmp_path, optimizer, optimizer)
