"""Every on/off mix of the five toggles against the one-process oracle."""

import itertools

import pytest
import torch

from tests.support import jobs
from tests.support.jobs import CLIP, ENGINES, LARS, Job, accumulate, check, toggle
from tests.support.oracle import Oracle
from tests.support.spread import on_sizes

FIVE = ("gradient_accumulation", "bmuf", "sharding", "amp", "lars")
MIXES = [on for count in range(6) for on in itertools.combinations(FIVE, count)]
SHARDED = [mix for mix in MIXES if "sharding" in mix]

# Between them, the two flavours cover both stages, both dtypes and both kinds of inner optimizer.
FLAVOURS = {
    "plain": {"engine": "stage1", "amp": {"dtype": "bfloat16"}, "extra": {}, "inner": jobs.sgd},
    "clipped": {
        "engine": "stage2",
        "amp": {"dtype": "float16", "init_loss_scaling": 2.0**17, "incr_every_n_steps": 2},
        "extra": CLIP,
        "inner": jobs.adamw,
    },
}
each_flavour = pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)


def job_for(mix, flavour, replica_size):
    fields = {
        "gradient_accumulation": accumulate(3),
        "bmuf": toggle("bmuf", global_sync_iter=3, block_lr=0.9, replica_size=replica_size),
        "sharding": ENGINES[flavour["engine"]],
        "amp": toggle("amp", **flavour["amp"]),
        "lars": LARS,
    }
    strategy = {**ENGINES["data_parallel"], **flavour["extra"]}
    for name in mix:
        strategy |= fields[name]
    return Job(
        strategy,
        model=jobs.casting_mlp if "amp" in mix else jobs.mlp,
        optimizer=jobs.sgd if "lars" in mix else flavour["inner"],
        scheduler=jobs.halving,
        steps=41 if "gradient_accumulation" in mix else 14,  # 14 windows, the last one short
    )


def label(mix):
    return "+".join(mix) or "none"


def sizes_for(mix, turn):
    """The sizes take turns. Only on 4 ranks is there anything to shard inside a replica."""
    return [4, 2 + turn % 2] if {"bmuf", "sharding"} <= set(mix) else [2 + turn % 3]


@on_sizes(
    ["mix", "flavour"],
    [
        (size, f"{label(mix)}-{name}", mix, FLAVOURS[name])
        for index, mix in enumerate(MIXES)
        for turn, name in enumerate(FLAVOURS, index)
        for size in sizes_for(mix, turn)
    ],
)
def test_mix_equals_the_oracle(cluster, mix, flavour):
    replica_size = 2 if cluster.world_size == 4 else 1
    _, optimizer = check(cluster, job_for(mix, flavour, replica_size))

    alone = "bmuf" in mix and replica_size == 1
    left_out = {"sharding"} & set(mix) if alone else set()
    assert set(optimizer.plan.disabled) == left_out
    assert [name for name in optimizer.plan.applied if name in FIVE] == [
        name for name in mix if name not in left_out
    ]
    assert optimizer.windows == 14
    assert optimizer.updates >= 6


@on_sizes(
    ["mix"],
    [(size, label(mix), mix) for turn, mix in enumerate(SHARDED) for size in sizes_for(mix, turn)],
)
def test_mix_equals_the_oracle_at_stage_3(cluster, mix):
    flavour = FLAVOURS["plain" if cluster.world_size == 3 else "clipped"]
    replica_size = 2 if cluster.world_size == 4 else 1
    _, optimizer = check(cluster, job_for(mix, flavour | {"engine": "stage3"}, replica_size))
    assert ("sharding" in optimizer.plan.applied) == ("bmuf" not in mix or replica_size == 2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("mix", "stage"),
    [
        pytest.param(mix, f"stage{stage}", id=f"{label(mix)}-stage{stage}")
        for index, mix in enumerate(SHARDED)
        # Under bmuf the degree is the whole replica, as in the tests above.
        for stage in ([1 + index % 3] if "bmuf" in mix else [1, 2, 3])
    ],
)
def test_mix_equals_the_oracle_with_sharding_degree_2(cluster, mix, stage):
    job = job_for(mix, FLAVOURS["clipped"] | {"engine": stage}, 2)
    job.strategy["sharding_configs"] = {**job.strategy["sharding_configs"], "sharding_degree": 2}
    _, optimizer = check(cluster, job)
    copies = 1 if "lars" in mix else 2
    assert cluster.mean(jobs.state_size(optimizer)) == copies * 122 / 2


@pytest.mark.ranks(1)
@each_flavour
@pytest.mark.parametrize("mix", [mix for mix in MIXES if "bmuf" not in mix], ids="+".join)
def test_mix_equals_the_oracle_in_one_process(cluster, mix, flavour):
    check(cluster, job_for(mix, flavour, 1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mix", [mix for mix in MIXES if "amp" in mix], ids="+".join)
def test_mix_with_amp_equals_the_oracle_on_an_ordinary_float32_model(cluster, mix):
    job = job_for(mix, FLAVOURS["plain"], 1)
    job.model = lambda: jobs.mlp().float()
    # A float32 sum in another order can tip a weight's rounding to bfloat16, which is 2⁻⁸ of it.
    check(cluster, job, tolerance=1e-3)


@each_flavour
@pytest.mark.parametrize("name", [name for name in FIVE if name != "sharding"])
def test_the_oracle_tells_each_toggle_from_its_absence(name, flavour):
    with_it, without = job_for(FIVE, flavour, 2), job_for(FIVE, flavour, 2)
    without.strategy[name] = False
    ends = [jobs.weights(Oracle(job, 4).run().replicas[0].optimizer) for job in (with_it, without)]
    assert max(torch.dist(a, b) for a, b in zip(*ends, strict=True)) > 1e-6


def test_the_float16_flavour_both_overflows_and_updates():
    oracle = Oracle(job_for(("amp",), FLAVOURS["clipped"], 1), 2).run()
    assert 0 < oracle.replicas[0].updates < oracle.windows
