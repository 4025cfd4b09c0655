"""Streaming DiLoCo, and a block's change in 8 or 4 bits."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import metaopt
from metaopt.plugin.tiers import codes
from tests.axes import jobs as axes
from tests.support import jobs, streaming
from tests.support.jobs import ENGINES, LARS, Job, accumulate, toggle
from tests.support.oracle import Oracle


def wide():
    """Its matrices have several blocks of 256, which shards cut."""
    sizes = [(5, 23), (23, 29), (29, 23), (23, 3)]
    return nn.Sequential(*(x for size in sizes for x in (nn.Linear(*size), nn.Tanh()))).double()


def diloco(**configs):
    return toggle("diloco", **{"inner_steps": 4, "fragments": 3, "delay": 2} | configs)


FORMS = {
    "delayed": diloco(),
    "int4": diloco(local_share=0.5, comm_dtype="int4"),
    "int8, all in flight": diloco(delay=3, comm_dtype="int8"),
    "bfloat16, at once": diloco(delay=0, local_share=0.25, comm_dtype="bfloat16"),
    "bmuf": toggle("bmuf", global_sync_iter=3, comm_dtype="int4"),
    "localsgd": toggle("localsgd", k_steps=2, comm_dtype="int8"),
}


def job_of(form, replica_size=1, **more):
    (name,) = (key for key in FORMS[form] if not key.endswith("_configs"))
    fields = toggle(name, **FORMS[form][f"{name}_configs"], replica_size=replica_size)
    return Job(fields | more, wide, steps=11)


def check(cluster, job):
    """As it stands after the last window, and then after `synchronize`."""
    model, optimizer = jobs.check(cluster, job)
    oracle = Oracle(job, cluster.world_size).run()
    for _ in range(2):
        optimizer.synchronize()
        oracle.stream.synchronize()
        jobs.assert_close(jobs.weights(optimizer), jobs.weights(oracle.replicas[0].optimizer))
    jobs.assert_same_on_all_ranks(cluster, model.parameters())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("form", FORMS)
def test_it_equals_one_process(cluster, form):
    check(cluster, job_of(form))


@pytest.mark.ranks(4)
@jobs.each_engine
@pytest.mark.parametrize("form", ["delayed", "int4"])
def test_it_equals_one_process_with_sharded_replicas(cluster, form, engine):
    job = job_of(form, 2, **engine, **LARS, **accumulate(2), **toggle("ema", decay=0.5))
    check(cluster, dataclasses.replace(job, steps=18))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "pipeline", "expert"])
def test_blocks_are_those_of_whole_tensors_on_any_axis(cluster, axis):
    fields = axes.axes(axes.plain, axis) | diloco(comm_dtype="int4", replica_size=2)
    axes.check(cluster, axes.job(fields, steps=8, optimizer=axes.gentle_sgd))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("engine", ["data_parallel", "stage3"])
@pytest.mark.parametrize("form", ["delayed", "int4"])
def test_it_resumes_bit_for_bit_with_fragments_in_flight(cluster, tmp_path, form, engine):
    job = job_of(form, 2, **ENGINES[engine])
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(9))
    assert len(optimizer.state_dict()["metaopt"]["members"]["diloco"]["in_flight"]) == 2
    metaopt.save(tmp_path, model, optimizer)
    saved = copy.deepcopy((metaopt.full_state_dict(model), optimizer.state_dict()))
    jobs.train(cluster, job, model, optimizer, range(9, 16))

    for way in ("checkpoint", "state_dict", "other shards"):
        other = job_of(form, 2, **ENGINES["stage1"]) if way == "other shards" else job
        resumed = jobs.compose(cluster, other)
        if way == "state_dict":
            for each, state in zip(resumed, saved, strict=True):
                each.load_state_dict(state)
        else:
            metaopt.load(tmp_path, *resumed)
        jobs.train(cluster, job, *resumed, range(9, 16))
        jobs.assert_close(
            jobs.weights(resumed[1]), jobs.weights(optimizer), 1e-12 * (other is not job)
        )


@pytest.mark.ranks(2)
def test_a_frozen_layer_stays_as_it_is(cluster):
    job = job_of("int4")
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(5))
    optimizer.synchronize()
    before = model[2].weight.requires_grad_(False).clone()
    jobs.train(cluster, job, model, optimizer, range(5, 15))
    assert torch.equal(model[2].weight, before)


@given(size=st.integers(1, 256), comm_dtype=st.sampled_from(list(codes.BITS)))
def test_codes_take_their_bits_and_give_the_nearest_value(size, comm_dtype):
    values = torch.randn(size, generator=torch.Generator().manual_seed(size))
    values, bits = values / values.abs().max(), codes.BITS[comm_dtype]
    message = codes.encode(values, bits)
    assert message.nbytes == -(-size * bits // 8)
    assert torch.equal(codes.decode(message, bits, values), streaming.rounded(values, comm_dtype))


@pytest.mark.ranks(2)
def test_options_that_cannot_work(cluster):
    with pytest.raises(metaopt.StrategyError, match="delay must be below inner_steps"):
        metaopt.DistributedStrategy(**diloco(delay=4))
    with pytest.warns(metaopt.StrategyWarning, match="4 fragments, but the model repeats 3 blocks"):
        jobs.compose(cluster, Job(diloco(fragments=4)))
