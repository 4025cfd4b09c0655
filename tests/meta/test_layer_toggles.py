"""What `asp`, `qat`, `float8`, `compile` and 8-bit state share: one process's result in any mix."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import metaopt
from tests.axes import jobs as axes
from tests.reduce.test_deepspeed import zero
from tests.support import jobs
from tests.support.jobs import ENGINES, LARS, Job, accumulate, toggle
from tests.support.spread import half, spread
from tests.test_pairs import FORMS


def wide():
    """float8 takes the two layers in the middle."""
    sizes = [(5, 16), (16, 32), (32, 16), (16, 3)]
    layers = [each for size in sizes for each in (nn.Linear(*size), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def eight_bit(model):
    return metaopt.optim.AdamW(model.parameters(), lr=0.01, state_dtype=torch.int8)


RULE = LARS | accumulate(2)
JOBS = {
    "asp": Job(toggle("asp", mask_algo="mask_2d_greedy") | RULE, wide),
    "qat": Job(toggle("qat", weight_bits=4) | RULE, wide),
    "float8": Job(toggle("float8") | RULE, wide),
    "compile": Job(toggle("compile", backend="aot_eager") | RULE, wide),
    "int8": Job(accumulate(2), wide, eight_bit),
}


def check(cluster, job, fields, **changes):
    jobs.reset_compiler()
    job = replace(job, strategy=job.strategy | fields | {"strict": True}, **changes)
    return jobs.check(cluster, job)


@spread(name=list(JOBS), engine=ENGINES)
def test_it_equals_one_process(cluster, name, engine):
    check(cluster, JOBS[name], engine, steps=5)


@spread(name=list(JOBS), engine=dict(reversed(ENGINES.items())))  # Each on the other size.
def test_it_equals_one_process_in_mixed_precision(cluster, name, engine):
    check(cluster, JOBS[name], engine | toggle("amp", mode="master"), steps=4)


@half(name=list(JOBS), stages=["stage3-stage1", "stage2-stage3", "stage1-data_parallel"])
def test_it_goes_on_from_a_checkpoint_at_another_size(on_ranks, tmp_path, name, stages):
    before, after = stages.split("-")
    on_ranks(3, train_and_save, job=same_on_all_ranks(name, before), folder=tmp_path)
    on_ranks(2, load_and_check, job=same_on_all_ranks(name, after), folder=tmp_path)


def one_batch(model, step, rank):
    return jobs.regression(model, step, 0)


def same_on_all_ranks(name, engine):
    return replace(JOBS[name], strategy=JOBS[name].strategy | ENGINES[engine], loss=one_batch)


def train_and_save(cluster, job, folder):
    jobs.reset_compiler()
    model, optimizer = jobs.compose(cluster, job)
    jobs.train(cluster, job, model, optimizer, range(4))
    metaopt.save(folder, model, optimizer)


def other_weights():
    torch.rand(1)
    return wide()


def load_and_check(cluster, job, folder):
    jobs.reset_compiler()
    model, optimizer = jobs.compose(cluster, replace(job, model=other_weights))
    metaopt.load(folder, model, optimizer)
    jobs.train(cluster, job, model, optimizer, range(4, job.steps))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), 1e-9)


def wide_llama():
    return axes.llama(hidden_size=48, intermediate_size=16, num_hidden_layers=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "axis"),
    [
        *itertools.product(["asp", "qat"], ["pipeline", "context", "expert"]),
        *[("float8", "pipeline"), ("compile", "expert")],
    ],
)
def test_it_equals_one_process_on_another_axis(cluster, name, axis):
    jobs.reset_compiler()
    model = axes.mixtral if axis == "expert" else wide_llama
    own = toggle(name, backend="eager") if name == "compile" else toggle(name)
    job = axes.job(axes.axes(model, axis) | own, model, 1, optimizer=axes.gentle_sgd)
    model, optimizer = jobs.compose(cluster, job)
    axes.train(job, model, optimizer, range(1))
    jobs.assert_ends_as(optimizer, jobs.oracle_ending(cluster, job), axes.tolerance_of(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "stage"), [("asp", 2), ("qat", 3), ("float8", 3), ("compile", 1)])
def test_it_runs_with_deepspeed_as_the_engine(cluster, name, stage):
    jobs.reset_compiler()
    job = replace(JOBS[name], model=lambda: wide().float(), steps=2)
    jobs.check(cluster, replace(job, strategy=job.strategy | zero(stage)), tolerance=1e-6)


OTHERS = [name for name in FORMS if name not in ("sharding", "data_parallel", "skip_nonfinite")]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", OTHERS)
def test_float8_and_compile_beside_each_other_toggle(cluster, other):
    fields = toggle("float8", recipe="rowwise") | toggle("compile", backend="eager")
    optimizer = jobs.adamw if other == "lamb" else jobs.sgd
    check(cluster, Job(fields, wide, optimizer, steps=4), FORMS[other][-1])


@pytest.mark.parametrize("name", ["qat", "float8"])
def test_without_torchao_the_plan_names_the_remedy(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "torchao", None)
    model = wide()
    with pytest.warns(metaopt.StrategyWarning, match=r"pip install 'torch-metaopt\[torchao\]'"):
        metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(**{name: True}))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (toggle("compile", backend="inducter"), "'inducter' is no backend.*'inductor'"),
        (toggle("compile", backend="eager", mode="default"), "mode is for the backend"),
        (toggle("compile"), "needs a C\\+\\+ compiler"),
        (toggle("asp", exclude=["Linear"]), "no linear or 2-D convolution layer"),
        (toggle("qat", exclude=["9"]), "exclude has '9', but no module does"),
        (toggle("float8", exclude=["2", "4"]), "multiples of 16"),
        (toggle("sync_batch_norm"), "no BatchNorm"),
    ],
)
def test_a_refusal_has_its_reason(monkeypatch, fields, reason):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = wide()
    with pytest.raises(metaopt.StrategyError, match=reason):
        metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(strict=True, **fields))


def test_float8_says_that_it_is_emulated():
    model = wide()
    _, optimizer = metaopt.compose(model, jobs.sgd(model), metaopt.DistributedStrategy(float8=True))
    assert "2 linear layers; this device has no float8" in str(optimizer.plan)
