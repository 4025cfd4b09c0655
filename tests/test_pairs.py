"""Every pair of meta-optimizers, and a seeded sample of larger sets, against the oracle."""

import itertools
import random
import re

import pytest
import torch

import metaopt
from metaopt.planning.plan import make_plan
from metaopt.plugin import registry
from tests.support import jobs
from tests.support.commands import ROOT
from tests.support.jobs import CLIP, ENGINES, LARS, Job, accumulate, toggle
from tests.tensor_parallel import models

# Each has settings under which it acts within a few windows. Several are tried in several forms.
FORMS = {
    "recompute": [toggle("recompute")],
    "qat": [toggle("qat", weight_bits=4), toggle("qat", activation_bits=None)],
    "gradient_accumulation": [accumulate(2)],
    "ema": [toggle("ema", decay=0.7)],
    "bmuf": [toggle("bmuf", global_sync_iter=2, comm_dtype=d) for d in (None, "bfloat16")],
    "localsgd": [toggle("localsgd", k_steps=3, comm_dtype=d) for d in (None, "float16")],
    "adaptive_localsgd": [toggle("adaptive_localsgd", init_k_steps=2)],
    "diloco": [toggle("diloco", inner_steps=2, comm_dtype=d) for d in (None, "bfloat16")],
    "sharding": [ENGINES[f"stage{stage}"] for stage in (1, 2, 3)],
    "data_parallel": [{"data_parallel": True}],
    "fp16_allreduce": [toggle("fp16_allreduce", dtype=d) for d in ("float16", "bfloat16")],
    "powersgd": [toggle("powersgd", start_step=1)],
    "dgc": [toggle("dgc", rampup_begin_step=1, rampup_step=4, sparsity=[0.5, 0.8], min_numel=20)],
    "amp": [
        toggle("amp", dtype="float16", init_loss_scaling=2.0**17, incr_every_n_steps=2),
        toggle("amp", mode="master"),
        toggle("amp", mode="memory_efficient"),
    ],
    "skip_nonfinite": [{"skip_nonfinite": True}],
    "gradient_clip": [CLIP],
    "asp": [toggle("asp", mask_algo=f"mask_{name}") for name in ("1d", "2d_greedy", "2d_best")],
    "lars": [LARS],
    "lamb": [toggle("lamb")],
}
TIER = {member.name: member.tier for member in registry.members()}


def refusal_for(fields):
    """Why a set is refused. These are all the causes that there may be."""
    names = [name for name in FORMS if fields.get(name)]
    for tier in ("replica", "parallel", "compression", "rule"):
        if sum(TIER[name] == tier for name in names) > 1:
            return f"both of the {tier} tier|needs .* inside|has no form for"
    if "dgc" in names and {"lars", "lamb"} & set(names):
        return "no other rule can follow|has no form for AdamW"
    if {"dgc", "powersgd"} & set(names) and fields.get("sharding_configs", {}).get("stage", 1) > 1:
        return "which no rank has once gradients are sharded"
    return None


def job_for(forms):
    fields = dict(ENGINES["data_parallel"])
    for form in forms:
        fields |= form
    tiers = {TIER[name] for name in FORMS if fields.get(name)}
    # Within a replica of one rank there would be nothing to shard or compress.
    pairs = "replica" in tiers and bool("compression" in tiers or fields.get("sharding"))
    for name in FORMS:
        if pairs and TIER.get(name) == "replica" and fields.get(name):
            fields[f"{name}_configs"] = {**fields[f"{name}_configs"], "replica_size": 2}
    autocast = fields.get("amp") and "mode" not in fields["amp_configs"]
    job = Job(
        fields,
        model=jobs.casting_mlp if autocast else jobs.mlp,
        optimizer=jobs.adamw if fields.get("lamb") else jobs.sgd,
        scheduler=jobs.halving,
        steps=11 if fields.get("gradient_accumulation") else 6,
    )
    return job, pairs


def label(forms):
    values = [(k, v) for form in forms for k, v in form.items()]
    details = ("stage", "mode", "dtype", "comm_dtype")
    return "+".join(
        k if v is True else ",".join(str(v[d]) for d in details if v.get(d)) for k, v in values
    ).replace("++", "+")


def pairs():
    """Each pair meets once, and a member's forms take turns. Each stage meets every member."""
    turns = {name: itertools.cycle(forms) for name, forms in FORMS.items()}
    for pair in itertools.combinations(FORMS, 2):
        # Every job has these two, so all the other pairs cover them.
        is_implied = {"data_parallel", "skip_nonfinite"} & set(pair)
        if "sharding" in pair or not is_implied:
            for _ in range(3 if "sharding" in pair else 1):
                yield tuple(next(turns[name]) for name in pair)


def larger_sets():
    generator = random.Random(0)
    while True:
        names = generator.sample(sorted(FORMS), generator.randint(3, 8))
        forms = [generator.choice(FORMS[name]) for name in names]
        if not refusal_for(job_for(forms)[0].strategy):
            yield forms


SETS = [*pairs(), *itertools.islice(larger_sets(), 25)]
ACCEPTED = [forms for forms in SETS if not refusal_for(job_for(forms)[0].strategy)]
REFUSED = [forms for forms in SETS if forms not in ACCEPTED]


def test_every_registered_meta_optimizer_takes_part():
    """The others need models of their own, and meet the rest in folders of their own."""
    axes = {"tensor_parallel", "pipeline", "context_parallel", "expert_parallel"}
    others = {"sync_batch_norm", "float8", "compile", "elastic"}
    assert {*FORMS, *axes, *others, "fused_loss", "remove_padding", "shared_prefix"} == set(TIER)


BESIDE_A_TENSOR_AXIS = [
    forms[-1]
    for name, forms in FORMS.items()
    if TIER[name] in ("replica", "compression") and name not in ("powersgd", "dgc")
]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("form", BESIDE_A_TENSOR_AXIS, ids=lambda form: label([form]))
def test_tensor_parallel_with_what_changes_the_traffic(cluster, form):
    """It needs a model of its own. Its pairs with the other tiers are in tests/tensor_parallel."""
    jobs.check(cluster, models.job(models.split() | form, steps=5))


@pytest.mark.parametrize("name", ["powersgd", "dgc"])
def test_tensor_parallel_stays_and_a_compressor_of_whole_tensors_goes(name):
    plan = plan_of(models.job(models.split() | FORMS[name][0]))
    assert "tensor_parallel" in plan.applied
    assert "the tensor axis splits them" in plan.disabled[name]


@pytest.mark.parametrize("number", range(len(ACCEPTED)), ids=lambda n: label(ACCEPTED[n]))
def test_an_accepted_set_equals_the_oracle(on_ranks, number):
    job, needs_four = job_for(ACCEPTED[number])
    on_ranks(4 if needs_four else 3 if number % 3 == 0 else 2, equals_the_oracle, job=job)


def equals_the_oracle(cluster, job):
    _, optimizer = jobs.check(cluster, job)
    assert {name for name in FORMS if job.strategy.get(name)} <= set(optimizer.plan.applied)
    assert optimizer.updates >= 2


def test_the_manuals_table_has_these_pairs_as_they_run():
    page = (ROOT / "docs/options.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| \d+ \[`(\w+)`\]\S+ \| \S+ \|(.*)\|$", page)
    table = {name: dict(zip(TIER, cells.split("|"), strict=True)) for name, cells in rows}
    assert list(table) == list(TIER)
    for one, other in itertools.permutations(FORMS, 2):
        assert ("✓" in table[one][other]) == (not refusal_for({one: True, other: True}))


def plan_of(job):
    model, strategy = job.model(), metaopt.DistributedStrategy(**job.strategy)
    context = metaopt.Context.of(
        model, [job.optimizer(model)], strategy, hosts="aaaa", device=torch.device("cpu")
    )
    return make_plan(context)


@pytest.mark.parametrize("forms", REFUSED, ids=label)
def test_a_refused_set_has_its_reason(forms):
    job, _ = job_for(forms)
    plan = plan_of(job)
    (reason,) = [*plan.disabled.values(), *plan.lowered.values()]
    assert re.search(refusal_for(job.strategy), reason)
